"""Greedy tokens from a decoder whose weights and cache are split among the launcher's ranks.

    mpiexec -n 4 python examples/sharded_text.py decoder.pt2 504 3575 282 4649 314

The file holds a function from the next tokens to logits, with its cache in buffers, as
`examples/models/stepping.py` exports one. `python -m scripts.check_sharding` does all the steps.
"""

import argparse
from pathlib import Path

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

import byoc
from byoc.runtime import default_channel


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates with one rank of a sharded decoder.")
    parser.add_argument("model", type=Path, help="a .pt2 file")
    parser.add_argument("prompt", type=int, nargs="+", help="its tokens")
    parser.add_argument("--tokens", type=int, default=8, help="how many to add")
    parser.add_argument("--gpu", action="store_true", help="one GPU for each rank")
    args, channel = parser.parse_args(), default_channel()
    rank, count = channel.rank, channel.count
    device = tvm.cuda(channel.connect()) if args.gpu else tvm.cpu()

    library = args.model.with_suffix(f".rank{rank}-of-{count}.so")
    own = byoc.shard(args.model, rank, count)
    byoc.compile(own, None if args.gpu else "cpu").export_library(str(library))

    step = VirtualMachine(tvm.runtime.load_module(str(library)), device)["main"]
    added, tokens = [], args.prompt
    for _ in range(args.tokens):
        logits = step(tvm.runtime.tensor(np.array([tokens], np.int64), device))
        tokens = [int(logits.numpy().argmax())]
        added += tokens
    # In one write, so that the ranks' lines stay apart.
    print(f"rank {rank}: {library.stat().st_size} bytes, tokens {added}\n", end="", flush=True)


if __name__ == "__main__":
    main()
