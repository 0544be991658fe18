"""A tiny seeded Llama generates the whole model's tokens: decoder_checks.py host|device CHECK..."""

import copy
import os
import sys
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from harness import FOLDER, LAUNCH, MEMORIES, record
from torch.distributed.device_mesh import init_device_mesh

from byoc.frontends.torch import explaining, report
from examples.models.tensor_parallel import parallelize

DEVICE = "cuda" if MEMORIES[sys.argv[1]]().on_device else "cpu"
LAYERS, TOKENS = 1, 8


def llama(heads=8, key_heads=4):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS, hidden_size=8 * heads, num_attention_heads=heads,
        num_key_value_heads=key_heads, intermediate_size=96, vocab_size=120, eos_token_id=None,
        pad_token_id=0, initializer_range=0.2,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(DEVICE)


def generated(model):
    tokens = torch.randint(3, 120, (2, 7), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    settings = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
    return model.generate(tokens, **settings, max_new_tokens=TOKENS).tolist()


def collectives_of_a_step(whole, sharded, **options):
    """Having compared the tokens."""
    sharded.forward = torch.compile(sharded.forward, backend="byoc", options=options)
    tokens = []
    summaries = report.summaries_of_call(lambda: tokens.extend(generated(sharded)))
    assert tokens == generated(whole) and len(set(tokens[0][-TOKENS:])) > 2
    assert len(summaries) == 2, "one graph for the prompt, and one for every step"
    step = explaining.report_of(summaries[1:])
    assert step.in_pytorch == [] and len(summaries[1].modules) == 1, step
    return Counter(row.pattern for row in step.regions if row.pattern.startswith("nccl."))


def check_a_plan_by_heads():
    whole = llama()
    found = collectives_of_a_step(whole, parallelize(copy.deepcopy(whole), MESH))
    wanted = {"nccl.matmul_all_reduce": 2 * LAYERS, "nccl.all_reduce": 1, "nccl.all_gather": 1}
    assert found == (wanted if LAUNCH.count > 1 else {}), found


def check_heads_that_do_not_divide():
    whole = llama(heads=9, key_heads=3)
    found = collectives_of_a_step(whole, parallelize(copy.deepcopy(whole), MESH))
    assert found["nccl.matmul_all_reduce"] == 2 * LAYERS * (LAUNCH.count > 1), found


def check_transformers_own_plan():
    whole, folder = llama(), FOLDER / "llama"
    whole.save_pretrained(folder)  # Only the first rank writes.
    dist.barrier()
    plan = transformers.DistributedConfig(tp_plan="auto")
    sharded = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)
    found = collectives_of_a_step(whole, sharded)
    assert found["nccl.matmul_all_reduce"] == 2 * LAYERS, found


def check_on_gpu_a_step_is_one_graph():
    whole, replays, replay = llama(), [], torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g)
    ):
        collectives_of_a_step(whole, parallelize(copy.deepcopy(whole), MESH), cuda_graph=True)
    # The prompt gives the first token, and the first two steps launch one by one.
    assert (len(replays), len(set(replays))) == (TOKENS - 3, 1)


os.environ["LOCAL_RANK"] = str(torch.cuda.current_device() if DEVICE == "cuda" else LAUNCH.rank)
backend, store = "nccl" if DEVICE == "cuda" else "gloo", f"file://{FOLDER}/store"
dist.init_process_group(backend, store, rank=LAUNCH.rank, world_size=LAUNCH.count)
MESH = init_device_mesh(DEVICE, (LAUNCH.count,))
for name in sys.argv[2:]:
    torch._dynamo.reset()
    record(globals()[name])
dist.destroy_process_group()
