"""Tiny seeded decoders from PyTorch and ONNX, beside their own frameworks."""

import numpy as np
import onnx
import pytest
import torch
import transformers
import tvm
from safetensors.torch import save_file

import byoc
from byoc.frontends.torch.files import import_program
from byoc.runner import flattened
from examples.models import benchmarks
from examples.models.stepping import exported
from tests.support.onnx_nodes import onnxruntime_results, parsed
from tests.support.sharding import Sharded, assert_close

CONFIG = {
    "num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 6,
    "vocab_size": 123, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0,
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"n_positions": 16},
    "phi3": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "qwen3_moe": GROUPED | EXPERTS,
    "gemma": GROUPED,
    "gpt_neox": {},
    "phi": {},
    "olmo": {},
    "stablelm": GROUPED,
}


@pytest.mark.sweep(family=["llama", "gpt2", "phi3", "mixtral"], count=[2])
def test_a_decoder_generates_as_in_pytorch(family, count):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIG, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ranks = Sharded(import_program(exported(model, 8), {}), count)
    tokens, new = [], [122, 0, 61, 5]
    for _ in range(3):
        tokens += new
        wanted = model(torch.tensor([tokens])).logits[0, -1].detach().numpy()
        assert_close(ranks(np.array([new])), [wanted])
        new = [int(wanted.argmax())]
    assert ranks.kinds.count("all_gather") == 1
    assert ranks.kinds.count("all_reduce") == 3
    assert ranks.share * count <= (1.06 if count == 2 else 1.3)
    for regions in ranks.regions:
        assert regions.count("cutlass.attention") == 1
        has_experts = "cutlass.matmul_grouped" in regions
        assert has_experts == (family in ("mixtral", "qwen3_moe"))
        assert regions.count("nccl.matmul_all_reduce") == 2 - has_experts


@pytest.mark.sweep(name=["t5", "unet"], count=[3])
@torch.no_grad()
def test_the_shards_of_any_architecture_take_other_weights(name, count, tmp_path):
    model, inputs = benchmarks.seeded(name, tiny=True)
    inputs = tuple(x.float() if x.is_floating_point() else x for x in inputs)
    torch.export.save(torch.export.export(model.float(), inputs), tmp_path / "m.pt2")
    ranks = Sharded(byoc.load(tmp_path / "m.pt2", weights_outside=True), count)
    for weight in model.parameters():
        weight.mul_(1 + 0.2 * torch.randn_like(weight))
    state = {key: value.contiguous().clone() for key, value in model.state_dict().items()}
    save_file(state, tmp_path / "w.safetensors")
    for runner in ranks.runners:
        runner.load_weights(tmp_path / "w.safetensors")
    wanted = [result.numpy() for result in torch.utils._pytree.tree_leaves(model(*inputs))]
    assert_close(ranks(*(x.contiguous().numpy() for x in inputs)), wanted)


@pytest.mark.parametrize("share_caches", [False, True])
def test_the_caller_of_an_onnx_model_keeps_whole_caches(share_caches, tmp_path):
    cache = "float[1, 2, 8, 16]"
    model = parsed(
        f"(float[1, n, 48] x, {cache} keys, {cache} values, int32[1] last, int32 total)"
        f" => (float[1, n, 48] y, {cache} a, {cache} b)",
        "packed = MatMul (x, first) mixed, a, b = ms.GroupQueryAttention <num_heads = 4,"
        " kv_num_heads = 2> (packed, , , keys, values, last, total) y = MatMul (mixed, second)",
    )
    rng = np.random.default_rng(0)
    for name, shape in (("first", (48, 128)), ("second", (64, 48))):
        weight = rng.standard_normal(shape, "float32") / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, tmp_path / "g.onnx")
    ranks = Sharded(byoc.load(tmp_path / "g.onnx", share_caches=share_caches), 2)
    assert (ranks.kinds, round(ranks.share, 2)) == (["all_gather", "all_gather", "all_reduce"], 0.5)
    assert all("n" in row.shape for row in ranks.reports[0].collectives)

    def call(runner):
        tensors = list(map(tvm.runtime.tensor, given))
        return flattened([runner.vm["main"](*tensors), tensors[1:3] if share_caches else []])

    caches, total = np.zeros((2, 1, 2, 8, 16), "float32"), 0
    for count in (3, 1):
        total += count
        x = rng.standard_normal((1, count, 48), "float32")
        given = [x, *caches, np.int32([total - 1]), np.array(total, "int32")]
        (wanted,) = onnxruntime_results(model, [given])
        for future in ranks.each(call):
            assert_close(future.result(), wanted)
        caches = wanted[1:]
