"""Times int4 weights beside cuBLAS on the dense bf16 weight: python -m scripts.bench_quantised

Both run as CUDA graphs, whose launches take turns on more copies of the weight than L2 holds.
Values are checked first.
"""

import argparse
import copy
import itertools
from typing import Any

import torch
from tabulate import tabulate

import byoc
from examples.models.quantised import Int4Linear, dequantised
from scripts.lib.cold_timing import cold_microseconds

SHAPES = ((14336, 4096), (4096, 14336), (4096, 4096), (13824, 5120))
ROWS = (1, 16, 64, 256, 1024)
ROUNDS, COPIES = 5, 12
TOLERANCE = 4e-3


class Copies(torch.nn.ModuleList):
    def forward(self, inputs: list[Any]) -> list[Any]:
        """Each has an input of its own, or they would share a launch."""
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def measure(m: int, n: int, k: int) -> dict[str, float]:
    place = {"device": "cuda", "dtype": torch.bfloat16}
    packed, dense = Int4Linear(torch.randn(n, k, **place)), torch.nn.Linear(k, n, False, **place)
    dense.weight.copy_(dequantised(packed.codes, packed.scales))
    theirs, ours = (Copies(map(copy.deepcopy, [layer] * COPIES)) for layer in (dense, packed))
    inputs = [torch.randn(m, k, **place) for _ in range(COPIES)]
    models = {"cuBLAS": theirs, "byoc": byoc.from_torch(ours, (inputs,), fallback=False)}
    wanted, got = (torch.stack(model(inputs)).float() for model in models.values())
    if not (error := ((got - wanted).norm() / wanted.norm()).item()) < TOLERANCE:
        raise SystemExit(f"byoc is off by {error:.2g} at {m} x {n} x {k}")
    graphs = {name: torch.cuda.CUDAGraph() for name in models}
    for name, model in models.items():
        with torch.cuda.graph(graphs[name]):
            model(inputs)
    return cold_microseconds(graphs, COPIES, ROUNDS)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    torch.manual_seed(0)
    table = []
    for (n, k), m in itertools.product(SHAPES, args.rows):
        times = measure(m, n, k)
        table.append([f"{m}, {n}, {k}", *times.values(), times["cuBLAS"] / times["byoc"]])
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds")
    headers = ["M, N, K", "cuBLAS", "byoc", "speed"]
    print(tabulate(table, headers, "github", floatfmt=("", ".1f", ".1f", ".2f")))


if __name__ == "__main__":
    main()
