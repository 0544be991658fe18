"""Times a Llama layer that DTensor shards, compiled by byoc and by Inductor.

    torchrun --standalone --nproc-per-node 8 -m scripts.bench_sharded
    torchrun --standalone --nproc-per-node 2 -m scripts.bench_sharded --cpu --width 256 --heads 4

Ranks that share a card, or run on the CPU, show launches, bytes and host time, but no link speed.
"""

import argparse
import functools
import gc
import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.profiler import ProfilerActivity, profile

from byoc.frontends.torch.report import summaries_of_call
from byoc.patterns.collective.lowering import collective_of, source_of
from byoc.patterns.graph.nodes import Graph
from byoc.runtime import Channel
from scripts.lib.ranks import has_own_cards, join_launch, race, say

KINDS = ("all_reduce", "reduce_scatter", "all_gather")
COLUMNS = ["", "launches", "on the card", "collectives", "bytes sent", "link us*", "host us", "us"]
# Each collective's kind, and how many elements this rank gives it.
Collectives = list[tuple[str, int]]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.depth = width // heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x: Any) -> Any:
        parts = (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(-1, (-1, self.depth)).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Any) -> Any:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = (nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.attention, self.mlp = Attention(width, heads), Mlp(width, width * 7 // 2)

    def forward(self, x: Any) -> Any:
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


def plan(by_sequence: bool) -> dict[str, Any]:
    columns = ("attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up")
    rows = RowwiseParallel(output_layouts=Shard(1) if by_sequence else Replicate())
    styles = dict.fromkeys(columns, ColwiseParallel()) | {"attention.out": rows, "mlp.down": rows}
    if not by_sequence:
        return styles
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    norms = dict.fromkeys(("first_norm", "second_norm"), SequenceParallel())
    return styles | norms | {"attention": gather, "mlp": gather}


def trace_of(call: Callable[[], Any], on_gpu: bool) -> list[dict[str, Any]]:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities, record_shapes=True) as profiler:
        call()
        if on_gpu:
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder) / "trace.json"))
        return json.loads(path.read_text())["traceEvents"]


def launches_in(events: list[dict[str, Any]]) -> tuple[int, int]:
    """The host's calls that start work on the card, and the kernels and copies that run there."""
    calls = (e["name"] for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver"))
    started = sum(any(word in name for word in ("Launch", "Memcpy", "Memset")) for name in calls)
    kinds = Counter(event.get("cat") for event in events)
    return started, kinds["kernel"] + kinds["gpu_memcpy"] + kinds["gpu_memset"]


def pytorchs_collectives(events: list[dict[str, Any]]) -> Collectives:
    calls = [e for e in events if e.get("cat") == "cpu_op"]
    return [
        (kind, math.prod(call["args"]["Input Dims"][0]))
        for call in calls
        for kind in KINDS
        if call["name"].startswith(f"_c10d_functional::{kind}")
    ]


def our_collectives(call: Callable[[], Any]) -> Collectives:
    modules = [mod for summary in summaries_of_call(call) for mod, _ in summary.modules]
    nodes = [node for mod in modules for node in Graph(mod["main"].body).collectives]
    return [
        (collective_of(node).kind, math.prod(size.value(()) for size in source_of(node).shape))
        for node in nodes
    ]


def traffic(collectives: Collectives, itemsize: int, channel: Channel, on_gpu: bool) -> list[Any]:
    """The count, the bytes that one rank sends in a ring, and the link's modelled time for them."""
    ranks, link = channel.count, channel.link(host=not on_gpu)
    shares = {"all_reduce": 2 / ranks, "reduce_scatter": 1 / ranks, "all_gather": 1}
    sent = round(sum(shares[kind] * (ranks - 1) * count * itemsize for kind, count in collectives))
    waits = sum(1 if kind == "all_reduce" else 0.5 for kind, _ in collectives)
    return [len(collectives), sent, waits * link.latency + sent / link.bandwidth if link else 0]


def compare(layer: Any, x: Any, channel: Channel, peer: str, rounds: int) -> str:
    calls, moved = {}, {}
    for backend in (peer, "byoc"):
        for mode in (None, "reduce-overhead")[: 1 + x.is_cuda]:
            name = backend + (", CUDA graph" if mode else "")
            fast = torch.compile(layer, backend=backend, mode=mode, dynamic=False, fullgraph=True)
            calls[name] = call = functools.partial(fast, x)
            for _ in range(4):  # A graph is recorded at the third.
                torch.testing.assert_close(
                    call(), layer(x), atol=0.1 if x.is_cuda else 1e-4, rtol=0.02
                )
            if mode is None:  # A replay calls no operator, and has the same collectives.
                found = pytorchs_collectives(trace_of(call, x.is_cuda)) + our_collectives(call)
            moved[name] = traffic(found, x.itemsize, channel, x.is_cuda)
    times = race(channel, calls, rounds, x.device.type)
    rows = [
        [
            name,
            *(launches_in(trace_of(call, True)) if x.is_cuda else "--"),
            *moved[name],
            *times[name],
        ]
        for name, call in calls.items()
    ]
    return tabulate(rows, COLUMNS, floatfmt=".0f")


def step(text: str) -> tuple[int, int]:
    lines, tokens = map(int, text.split("x"))
    return lines, tokens


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=64)
    parser.add_argument("--steps", type=step, nargs="+", default=[(8, 1), (2, 2048)], metavar="BxS")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--peer", default="inductor", help="a back end of torch.compile")
    parser.add_argument("--cpu", action="store_true", help="in fp32, over gloo")
    options = parser.parse_args()

    device, dtype = ("cpu", torch.float32) if options.cpu else ("cuda", torch.bfloat16)
    with join_launch(device) as channel:
        ranks = channel.count
        if options.heads % ranks or options.width % (2 * options.heads):
            parser.error("the ranks must divide the heads, and twice the heads the width")
        mesh = init_device_mesh(device, (ranks,))
        if link := channel.link(host=options.cpu):
            say(f"the link: {link.latency:.0f} us, {link.bandwidth / 1e3:.2f} GB/s")
        for lines, tokens in options.steps:
            for by_sequence in (False, True)[: 1 + (tokens % ranks == 0)]:
                torch.manual_seed(0)
                with torch.device(device):
                    layer = Layer(options.width, options.heads).to(dtype)
                    x = torch.randn(lines, tokens, options.width, dtype=dtype)
                parallelize_module(layer, mesh, plan(by_sequence), src_data_rank=None)
                x = x.chunk(ranks, 1)[channel.rank].contiguous() if by_sequence else x
                table = compare(layer, x, channel, options.peer, options.rounds)
                # NCCL does not shut down while Inductor's CUDA graphs live.
                torch._dynamo.reset()
                gc.collect()
                kind = "sequence" if by_sequence else "tensor"
                say(f"\n{lines} x {tokens} tokens, {kind} parallel, for each step\n{table}")
        say("\n* Only modelled: a ring's bytes and waits at the link's figures, with no overlap.")
        if options.cpu:
            say("The CPU back end is for checking, and launches nothing; its times show no speed.")
        elif not has_own_cards():
            say("These ranks share a card, so the link and the last column show no real link.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
