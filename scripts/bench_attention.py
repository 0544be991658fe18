"""Times attention beside SDPA's back ends and FlexAttention: python -m scripts.bench_attention

Every contender runs as a CUDA graph over the same inputs and masks, each launch on tensors of its
own and after the L2 cache was emptied. They take turns, and the median counts. Values are checked
first. Q, K and V lie as a model's projections leave them, (batch, length, heads, depth). SDPA's
masks and biases, and FlexAttention's block masks, are made ahead and are not timed.
"""

import argparse
import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import tvm
import tvm_ffi
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from tvm import relax

import byoc
from scripts.lib.attention_works import Problem, Work, module
from scripts.lib.cold_timing import cold_microseconds

ROUNDS = 11
GRAPH_OPERATIONS, GRAPH_ELEMENTS = 3e11, 4e9
BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
COLUMNS = (*BACK_ENDS, "flex", "byoc")
TOLERANCE = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-5}
Tensors = list[torch.Tensor]
Contender = Callable[[Tensors], torch.Tensor]

WORKS = [
    Work(32, 12, 512, 64),
    Work(4, 32, 4096, 128, "causal"),
    Work(32, 12, 512, 64, "padding"),
    Work(8, 12, 1024, 64, "causal"),
    Work(8, 12, 1024, 64, "triangle"),
    Work(2, 12, 128, 64, "padding"),
    Work(64, 12, 197, 64),
    Work(4, 16, 2048, 128, "", "bfloat16"),
    Work(32, 12, 256, 32, "padding", "float32"),
    Work(2, 4, 2048, 256, "causal", "bfloat16"),
    Work(2, 4, 2048, 256, "window", "bfloat16", span=512),
    Work(2, 16, 4096, 256, "causal", "bfloat16"),
    Work(2, 1, 4096, 512),
    Work(1, 32, 8192, 128, "window", span=1024),
    Work(8, 12, 2048, 64, "local", span=64),
    Work(2, 32, 4096, 128, "causal", "bfloat16", "soft cap"),
    Work(2, 32, 2048, 128, "causal", "bfloat16", "ALiBi"),
    Work(16, 12, 512, 64, "", "bfloat16", "bias"),
    Work(1, 64, 4096, 64, "window", "bfloat16", "sinks", 128),
    Work(1, 32, 8192, 128, "packed", "bfloat16"),
    Work(2, 32, 4096, 128, "documents", "bfloat16"),
    *(
        Work(batch, 32, keys, 128, mask, "bfloat16", group=4)
        for mask in ("", "padding")
        for batch, keys in ((1, 2048), (1, 32768), (16, 2048), (64, 8192))
    ),
]


def through_sdpa(addend: torch.Tensor | None, causal: bool, back_end: SDPBackend) -> Contender:
    def call(tensors: Tensors) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in tensors[:3])
        with sdpa_kernel(back_end):
            mixed = F.scaled_dot_product_attention(
                q, k, v, addend, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
            )
        return mixed.transpose(1, 2)

    return call


def through_flex(problem: Problem) -> Contender:
    """It counts a function's parameters, and would count a method's `self`."""

    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return problem.sees(batch, head, query, key)

    def changed(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return problem.changed(score, batch, head, query, key)

    work, length = problem.work, problem.work.length
    blocks = create_block_mask(sees, work.batch, None, length, length) if work.mask else None

    def attend(q: Any, k: Any, v: Any) -> torch.Tensor:
        if work.step != "sinks":
            return flex_attention(q, k, v, changed, blocks)  # type: ignore[return-value]
        mixed, more = flex_attention(q, k, v, None, blocks, return_aux=AuxRequest(lse=True))
        return (mixed * torch.sigmoid(more.lse[..., None] - problem.extra)).to(q.dtype)

    torch.compiler.reset()
    compiled = torch.compile(attend, dynamic=False, fullgraph=True)
    return lambda tensors: compiled(*(x.transpose(1, 2) for x in tensors[:3])).transpose(1, 2)


def through_library(function: Any) -> Contender:
    def call(tensors: Tensors) -> torch.Tensor:
        with tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream):
            return torch.from_dlpack(function(*map(tvm_ffi.from_dlpack, tensors)))

    return call


def peers(problem: Problem, flex: bool) -> dict[str, Contender]:
    """Those that take this work."""
    offered = {"flex": through_flex(problem)} if flex and not problem.work.group else {}
    if problem.work.step not in ("soft cap", "sinks"):
        addend = problem.addend()
        causal = addend is None and problem.work.mask == "causal"
        offered |= {name: through_sdpa(addend, causal, kind) for name, kind in BACK_ENDS.items()}
    found, tensors = {}, problem.arguments()
    for name, call in offered.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                call(tensors)
        except RuntimeError as error:
            if name == "flex":
                print(f"FlexAttention does not take {problem.work}: {str(error)[:200]}")
            continue
        found[name] = call
    return found


def measure(problem: Problem, contenders: dict[str, Contender]) -> dict[str, float]:
    most = min(16, GRAPH_ELEMENTS / math.prod(problem.work[:4]))
    count = int(max(min(GRAPH_OPERATIONS / problem.work.operations, most), 2))
    copies = [problem.arguments() for _ in range(count)]
    wanted = problem.corner(copies[0])
    graphs, results = {}, []
    for name, call in contenders.items():
        # This also fills TVM's memory pool, which must not grow during a capture.
        warm = [call(tensors) for tensors in copies]
        error = ((warm[0][-1, :, -1] - wanted).norm() / wanted.norm()).item()
        if not error < TOLERANCE[problem.work.dtype]:
            raise SystemExit(f"{name} is off by {error:.2g} on {problem.work}")
        del warm
        graphs[name] = torch.cuda.CUDAGraph()
        graphs[name].capture_begin()
        results.append([call(tensors) for tensors in copies])
        graphs[name].capture_end()
    return cold_microseconds(graphs, count, ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument(
        "--rows", type=int, nargs="+", choices=range(len(WORKS)), metavar="N", help="only these"
    )
    parser.add_argument("--no-flex", action="store_true", help="spare FlexAttention's builds")
    args = parser.parse_args()
    works = [WORKS[row] for row in args.rows] if args.rows else WORKS
    torch.manual_seed(0)
    machine = relax.VirtualMachine(byoc.compile(module(works)), tvm.cuda())
    torch.cuda.set_stream(torch.cuda.Stream())
    table, figures = [], []
    for number, work in enumerate(works):
        problem, ours = Problem(work), through_library(machine[f"work{number}"])
        times = measure(problem, {**peers(problem, not args.no_flex), "byoc": ours})
        figures.append({"work": work._asdict(), "times": times})
        fastest = min((time for name, time in times.items() if name != "byoc"), default=None)
        cells = [f"{times[name]:.1f}" if name in times else "" for name in COLUMNS]
        speed = f"{fastest / times['byoc']:.2f}" if fastest else ""
        step = f"one query, groups of {work.group}" if work.group else work.step
        features = ", ".join(filter(None, [f"{work.mask} {work.span or ''}".strip(), step]))
        table.append([", ".join(map(str, work[:4])), features, work.dtype, *cells, speed])
    if args.json:
        args.json.write_text(json.dumps({"card": torch.cuda.get_device_name(), "rows": figures}))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds")
    headers = ["batch, heads, length, depth", "mask and step", "dtype", *COLUMNS, "speed"]
    print(tabulate(table, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
