"""Our operators for collectives on a process group's channel.

A segment makes each a region. Where one is left between segments it runs from here, on the same
channel, so that it still meets the other ranks' regions.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ....runtime import Channel, named_channel, set_channel
from .marks import NAMESPACE

_LIBRARY = torch.library.Library(NAMESPACE, "DEF")
_opened: dict[str, tuple[Any, Channel]] = {}
_opening = threading.Lock()


def channel_name(group_name: str) -> str:
    return f"torch:{group_name}"


def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def _defined(signature: str) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        _LIBRARY.define(function.__name__ + signature)
        _LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        return getattr(getattr(torch.ops, NAMESPACE), function.__name__).default

    return define


@_defined("(str group_name, str device) -> ()")
def open_channel(group_name: str, device: str) -> None:
    """Ahead of each call, since a name may come to mean another group. It waits for no rank."""
    group = group_named(group_name)
    with _opening:
        earlier, channel = _opened.get(group_name, (None, None))
        if earlier is group:
            return
        if channel:
            channel.close()
        timeout = None
        if not os.environ.get("BYOC_COLLECTIVE_TIMEOUT"):
            timeout = group._get_backend(torch.device(device)).options._timeout.total_seconds()
        _opened[group_name] = group, (channel := Channel.from_torch(group, timeout=timeout))
        set_channel(channel_name(group_name), channel)


def _run(kind: str, channel: str, source: Any, target: Any, *settings: Any) -> Any:
    if target.numel():  # A segment skips these too.
        source = None if source is None else source.detach().contiguous()
        handle = named_channel(channel).collective(kind, source, target, *settings)
        if target.is_cpu:
            handle.wait()
    return target


@_defined("(Tensor x, str op, str channel) -> Tensor")
def all_reduce(x: Any, op: str, channel: str) -> Any:
    return _run("all_reduce", channel, x, x.new_empty(x.shape), op)


@_defined("(Tensor x, int ranks, str channel) -> Tensor")
def all_gather(x: Any, ranks: int, channel: str) -> Any:
    rows, *others = x.shape or (1,)
    return _run("all_gather", channel, x, x.new_empty(rows * ranks, *others))


@_defined("(Tensor x, str op, int ranks, str channel) -> Tensor")
def reduce_scatter(x: Any, op: str, ranks: int, channel: str) -> Any:
    return _run("reduce_scatter", channel, x, x.new_empty(len(x) // ranks, *x.shape[1:]), op)


@_defined("(Tensor x, int root, str channel) -> Tensor")
def broadcast(x: Any, root: int, channel: str) -> Any:
    source = x if named_channel(channel).rank == root else None
    return _run("broadcast", channel, source, x.new_empty(x.shape), None, root)


@_defined("(Tensor x, int gathered, int scattered, int ranks, str channel) -> Tensor")
def all_to_all(x: Any, gathered: int, scattered: int, ranks: int, channel: str) -> Any:
    """From a tensor that is sharded along the axis `gathered` to one along `scattered`."""
    pieces = torch.stack(x.tensor_split(ranks, scattered))
    return torch.cat([*_run("all_to_all", channel, pieces, x.new_empty(pieces.shape))], gathered)
