"""Generates from a model that DTensor shards, and compares the tokens with the whole model's.

    torchrun --standalone --nproc-per-node 4 examples/dtensor_generate.py --tokens 8

It downloads SmolLM2-135M. With --gpu, ranks that outnumber the cards share them.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
import transformers
from models.tensor_parallel import parallelize
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import byoc  # noqa: F401  (it registers the back end)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("prompt", nargs="?", default="The history of the printing press")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--gpu", action="store_true")
args = parser.parse_args()

if "LOCAL_RANK" not in os.environ:
    sys.exit("run this with torchrun")
device = "cuda" if args.gpu else "cpu"
if args.gpu:
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL accepts several ranks on one card only if it takes them for separate hosts.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl" if args.gpu else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
settings = {
    "cache_implementation": "static",
    "disable_compile": True,
    "do_sample": False,
    "max_new_tokens": args.tokens,
}
wanted = model.to(device).generate(**prompt, **settings)
whole_bytes = sum(weight.nbytes for weight in model.parameters())
vars(model).pop("_cache", None)  # It has the whole model's heads.

parallelize(model, mesh)
model.forward = torch.compile(model.forward, backend="byoc", options={"cuda_graph": args.gpu})
tokens = model.generate(**prompt, **settings)

shares = (w.to_local() if isinstance(w, DTensor) else w for w in model.parameters())
share = sum(weight.nbytes for weight in shares) / whole_bytes
verdict = "the same tokens as" if torch.equal(tokens, wanted) else "OTHER TOKENS THAN"
print(f"rank {dist.get_rank()}, with {share:.1%} of the weights: {verdict} the whole model")
if dist.get_rank() == 0:
    print(tokenizer.decode(tokens[0]))
dist.destroy_process_group()
sys.exit(not torch.equal(tokens, wanted))
