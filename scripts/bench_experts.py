"""Times grouped matmuls beside torch._grouped_mm: python -m scripts.bench_experts

Each row goes to one of 128 experts of 1536 x 2048 at random. Both run as CUDA graphs after the L2
cache was emptied. They take turns, and the median counts. Values are checked first.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import tvm
import tvm_ffi
from tabulate import tabulate
from tvm import relax
from tvm.relax import op

import byoc
from scripts.lib.cold_timing import cold_microseconds

EXPERTS, N, K = 128, 1536, 2048
ROWS = (8, 64, 512, 2048, 8192, 65536)
ROUNDS, LAUNCHES = 7, 4
TOLERANCE = 4e-3


def module() -> tvm.IRModule:
    """A function for each count of rows, named `rows8`, `rows64`..."""
    builder = relax.BlockBuilder()
    for rows in ROWS:
        x = relax.Var("x", relax.TensorType((rows, 1, K), "bfloat16"))
        w = relax.Var("w", relax.TensorType((EXPERTS, N, K), "bfloat16"))
        ends = relax.Var("ends", relax.TensorType((EXPERTS,), "int32"))
        with builder.function(f"rows{rows}", [x, w, ends]):
            with builder.dataflow():
                groups = op.bucketize(op.arange(0, rows, 1, "int32"), ends, right=True)
                own = op.permute_dims(op.take(w, groups, 0, "clip"), [0, 2, 1])
                result = builder.emit_output(op.matmul(x, own))
            builder.emit_func_output(result)
    return builder.get()


def measure(function: Callable[..., Any], rows: int, w: torch.Tensor) -> dict[str, float]:
    x = torch.randn(rows, K, device="cuda", dtype=w.dtype)
    # Each launch has its own routing, so that few rows do not find their weights in L2.
    chosen = torch.randint(EXPERTS, (LAUNCHES, rows), device="cuda")
    routings = [own.bincount(minlength=EXPERTS).cumsum(0, dtype=torch.int32) for own in chosen]

    def ours(ends: torch.Tensor) -> torch.Tensor:
        with tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream):
            tensors = map(tvm_ffi.from_dlpack, (x[:, None], w, ends))
            return torch.from_dlpack(function(*tensors))[:, 0]

    def theirs(ends: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(x, w.mT, ends)

    got, wanted = (call(routings[0]).float() for call in (ours, theirs))
    if not (error := ((got - wanted).norm() / wanted.norm()).item()) < TOLERANCE:
        raise SystemExit(f"byoc is off by {error:.2g} at {rows} rows")
    graphs, kept = {}, []
    for name, call in {"torch": theirs, "byoc": ours}.items():
        # This fills TVM's memory pool, which must not grow during a capture.
        list(map(call, routings))
        graphs[name] = graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        kept.append(list(map(call, routings)))
        graph.capture_end()
    return cold_microseconds(graphs, LAUNCHES, ROUNDS)


def main() -> None:
    torch.manual_seed(0)
    machine = relax.VirtualMachine(byoc.compile(module()), tvm.cuda())
    torch.cuda.set_stream(torch.cuda.Stream())
    w = torch.randn(EXPERTS, N, K, device="cuda", dtype=torch.bfloat16)
    table: list[list[Any]] = []
    for rows in ROWS:
        times = measure(machine[f"rows{rows}"], rows, w)
        table.append([rows, times["torch"], times["byoc"], times["torch"] / times["byoc"]])
    table.append(["geometric mean", None, None, statistics.geometric_mean(r[3] for r in table)])
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; bf16, microseconds")
    headers = ["rows", "torch._grouped_mm", "byoc", "speed"]
    print(tabulate(table, headers, "github", floatfmt=("", ".1f", ".1f", ".2f")))


if __name__ == "__main__":
    main()
