"""Times attention beside SDPA's back ends and FlexAttention: python -m scripts.bench_attention

Every contender runs as a CUDA graph over the same inputs and masks, each launch on tensors of its
own and after the L2 cache was emptied. They take turns, and the median counts. Q, K and V lie as a
model's projections leave them, (batch, length, heads, depth). SDPA's masks and biases, and
FlexAttention's block masks, are made ahead and are not timed.

All are compiled, and their values checked, before the first is timed. One that fails leaves its
cell empty. If it is ours, the exit status is 1.
"""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
            return flex_attention(q, k, v, changed, blocks)
        mixed, more = flex_attention(q, k, v, None, blocks, return_aux=AuxRequest(lse=True))
        return (mixed * torch.sigmoid(more.lse[..., None] - problem.extra)).to(q.dtype)

    compiled = torch.compile(attend, dynamic=False, fullgraph=True)
    return lambda tensors: compiled(*(x.transpose(1, 2) for x in tensors[:3])).transpose(1, 2)


def through_library(function: Any) -> Contender:
    def call(tensors: Tensors) -> torch.Tensor:
        with tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream):
            return torch.from_dlpack(function(*map(tvm_ffi.from_dlpack, tensors)))

    return call


@contextmanager
def surviving(what: str, work: Work | None = None) -> Iterator[None]:
    """Reports a failure, and goes on behind the block."""
    try:
        yield
    except Exception as error:
        print(f"{what} failed on {work or 'all rows at once'}: {error!r:.400}", file=sys.stderr)


def built(works: list[Work]) -> list[Contender]:
    machine = relax.VirtualMachine(byoc.compile(module(works)), tvm.cuda())
    return [through_library(machine[f"work{number}"]) for number in range(len(works))]


def checked(problem: Problem, ours: Contender | None, flex: bool) -> dict[str, Contender]:
    """Those that take this work and give its values. The first call compiles a peer."""
    work, tensors = problem.work, problem.arguments()
    wanted, found = problem.corner(tensors), {}

    def admit(name: str, call: Contender) -> None:
        with warnings.catch_warnings(action="ignore"):
            error = ((call(tensors)[-1, :, -1] - wanted).norm() / wanted.norm()).item()
        if not error < TOLERANCE[work.dtype]:
            raise ValueError(f"off by {error:.2g}")
        found[name] = call

    with surviving("byoc", work):
        admit("byoc", ours or built([work])[0])
    if work.step not in ("soft cap", "sinks"):
        addend = problem.addend()
        causal = addend is None and work.mask == "causal"
        for name, kind in BACK_ENDS.items():
            with surviving(name, work):
                admit(name, through_sdpa(addend, causal, kind))
    if flex and not work.group:
        with surviving("flex", work):
            admit("flex", through_flex(problem))
    return found


def prepare(works: list[Work], flex: bool) -> dict[Work, tuple[Problem, dict[str, Contender]]]:
    """Does all compiling, so that `measure` has none left."""
    # Each row is a recompilation of one function, and all of them must stay.
    torch._dynamo.config.recompile_limit = 2 * len(WORKS)
    ours, rows = {}, {}
    # Together they build in parallel. If that fails, each is built alone.
    with surviving("compiling"):
        ours = dict(zip(works, built(works), strict=True))
    for work in works:
        with surviving("preparing", work):
            problem = Problem(work)
            rows[work] = problem, checked(problem, ours.get(work), flex)
    return rows


def captured(call: Contender, copies: list[Tensors]) -> tuple[torch.cuda.CUDAGraph, Tensors]:
    """The graph, and the results that it writes."""
    # This fills TVM's pool. One more than the capture needs, since the VM may keep a result.
    warm = [call(tensors) for tensors in (*copies, copies[0])]
    del warm
    graph = torch.cuda.CUDAGraph()
    # Should the pool grow all the same, this mode allows it.
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        return graph, [call(tensors) for tensors in copies]
    finally:
        graph.capture_end()


def measure(problem: Problem, contenders: dict[str, Contender]) -> dict[str, float]:
    most = min(16, GRAPH_ELEMENTS / math.prod(problem.work[:4]))
    count = int(max(min(GRAPH_OPERATIONS / problem.work.operations, most), 2))
    copies = [problem.arguments() for _ in range(count)]
    graphs, results = {}, {}
    for name, call in contenders.items():
        with surviving(f"capturing {name}", problem.work):
            graphs[name], results[name] = captured(call, copies)
    return cold_microseconds(graphs, count, ROUNDS) if graphs else {}


def table_row(work: Work, times: dict[str, float]) -> list[str]:
    fastest = min((time for name, time in times.items() if name != "byoc"), default=None)
    cells = [f"{times[name]:.1f}" if name in times else "" for name in COLUMNS]
    speed = f"{fastest / times['byoc']:.2f}" if fastest and "byoc" in times else ""
    step = f"one query, groups of {work.group}" if work.group else work.step
    features = ", ".join(filter(None, [f"{work.mask} {work.span or ''}".strip(), step]))
    return [", ".join(map(str, work[:4])), features, work.dtype, *cells, speed]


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
    torch.cuda.set_stream(torch.cuda.Stream())
    card = torch.cuda.get_device_name()
    times: dict[Work, dict[str, float]] = {work: {} for work in works}
    for work, (problem, contenders) in prepare(works, not args.no_flex).items():
        with surviving("timing", work):
            times[work] = measure(problem, contenders)
        # After each row, since a fault on the card can end the process.
        if args.json:
            figures = [{"work": key._asdict(), "times": row} for key, row in times.items()]
            args.json.write_text(json.dumps({"card": card, "rows": figures}))
    print(f"{card}, PyTorch {torch.__version__}; microseconds")
    table = [table_row(work, row) for work, row in times.items()]
    headers = ["batch, heads, length, depth", "mask and step", "dtype", *COLUMNS, "speed"]
    print(tabulate(table, headers, "github", disable_numparse=True), flush=True)
    if not all("byoc" in row for row in times.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
