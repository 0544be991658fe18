"""Replays a function as one CUDA graph, and still gives results that are ordinary new tensors.

A result in a graph's own memory would be overwritten by the next replay, whoever still reads it on
whichever stream. So each call allocates its results. Small ones are copied there. Large ones are
written in place, by a graph that is recorded for their addresses, which soon repeat in a loop.

NCCL needs all ranks to record, and to replay, at the same call. So with collectives, nothing that
is decided may depend on the addresses that one rank's allocator happens to give.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from . import frozen
from .machine import allocations, is_watched

aten = torch.ops.aten
_MOST_SHAPES = 8
_MOST_GRAPHS = 512  # for one set of shapes: the blocks of a model share a function
_LEAST_BYTES_IN_PLACE = 4 << 20
# Besides pointwise ones, these are known never to wait for the GPU, nor to run Python.
_CAPTURABLE = """convolution mm bmm addmm baddbmm matmul linear scaled_dot_product_attention sort
    topk cummax cummin scatter scatter_add scatter_reduce index_add index_copy native_dropout rand
    rand_like randn randn_like randint uniform max_pool2d_with_indices avg_pool2d _to_copy clone"""
_OPERATORS = {getattr(aten, name) for name in _CAPTURABLE.split()}


def can_be_captured(node: Any) -> bool:
    kind = getattr(node.target, "overloadpacket", None)
    is_pointwise = kind is not None and torch.Tag.pointwise in node.target.tags
    return kind in _OPERATORS or (is_pointwise and node.target.namespace == "aten")


def _remembered(cache: "OrderedDict[Any, Any]", key: Any, value: Any, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        cache.popitem(last=False)


class _Recordings:
    """What was recorded for each set of addresses. With `shared`, other ranks must decide alike."""

    def __init__(self, shared: bool) -> None:
        self.graphs: OrderedDict[Any, Any] = OrderedDict()
        self._shared = shared
        self._seen: OrderedDict[Any, list[Any]] = OrderedDict()
        self._freed: list[Any] = []

    def get(self, key: Any, in_place: Iterable[Any], record: Callable[[], Any]) -> Any:
        """None for addresses that are new, and may never come again."""
        while self._freed:  # A new tensor is new on every rank, also where it got the old address.
            stale = self._freed.pop()
            self._seen.pop(stale, None)
            self.graphs.pop(stale, None)
        if key not in self.graphs:
            if key not in self._seen:
                freed, watched = self._freed, in_place if self._shared else ()
                watches = [
                    weakref.ref(t.untyped_storage(), lambda _: freed.append(key)) for t in watched
                ]
                _remembered(self._seen, key, watches, _MOST_GRAPHS)
                return None
            _remembered(self.graphs, key, (record(), self._seen[key]), _MOST_GRAPHS)
        self.graphs.move_to_end(key)
        return self.graphs[key][0]


class _Graphs:
    """For one set of shapes on one stream. They share their inputs and their memory."""

    def __init__(
        self,
        inputs: dict[int, Any],
        results: Sequence[Any],
        log: list[int],
        device: Any,
        communicates: bool,
    ) -> None:
        # Outside inference mode, so that calls inside and outside it may write to them.
        with torch.inference_mode(False):
            self._inputs = {at: torch.empty_like(t, device=device) for at, t in inputs.items()}
        self._device = device
        self._layouts = [(r.shape, r.stride(), r.dtype) for r in results]
        large = [at for at, r in enumerate(results) if r.nbytes >= _LEAST_BYTES_IN_PLACE]
        self._large = [] if communicates else large
        self._small = [at for at in range(len(results)) if at not in self._large]
        numbers = {address: number for number, address in enumerate(log)}
        self._allocations = {at: numbers.get(results[at].data_ptr()) for at in self._large}
        self._recordings = _Recordings(shared=communicates)

    def _empty(self, at: int) -> Any:
        shape, strides, dtype = self._layouts[at]
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def _record(self, function: Callable[..., Any], args: Sequence[Any], results: list[Any]) -> Any:
        offered = {
            number: results[at].new_empty(0, dtype=torch.uint8).set_(results[at].untyped_storage())
            for at, number in self._allocations.items()
            if number is not None
        }
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for (other, _), _ in self._recordings.graphs.values()), None)
        with torch.cuda.stream(torch.cuda.Stream(self._device)), allocations(offered):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                made = function(*(self._inputs.get(at, arg) for at, arg in enumerate(args)))
                for at in self._large:
                    if made[at].data_ptr() != results[at].data_ptr():
                        results[at].copy_(made[at])
            finally:
                graph.capture_end()
        return graph, [made[at] for at in self._small]

    def replay(self, function: Callable[..., Any], args: Sequence[Any], weights: Any) -> Any:
        """None for addresses that are new, and may never come again."""
        results: list[Any] = [None] * len(self._layouts)
        for at in self._large:
            results[at] = self._empty(at)
        in_place = [args[at] for at in weights]
        addresses = map(torch.Tensor.data_ptr, (*in_place, *(results[at] for at in self._large)))
        key = (frozen.dropped, *addresses)
        found = self._recordings.get(key, in_place, lambda: self._record(function, args, results))
        if found is None:
            return None
        graph, small = found
        for at, own in self._inputs.items():
            own.fill_(args[at]) if args[at].is_cpu else own.copy_(args[at])
        graph.replay()
        if len(small) == 1 and small[0].is_contiguous():
            results[self._small[0]] = small[0].clone()
        elif small:
            for at in self._small:
                results[at] = self._empty(at)
            torch._foreach_copy_([results[at] for at in self._small], small)
        return results


class Replayed:
    """`weights` and `written` number the arguments that stay where they lie, uncopied."""

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Sequence[int],
        written: Sequence[int],
        device: Any,
        communicates: bool = False,
    ) -> None:
        self.function, self.settings = function, (weights, written, device, communicates)
        self._device, self._communicates = device, communicates
        self._weights, self._written = sorted({*weights, *written}), written
        self._by_shape: OrderedDict[Any, _Graphs] = OrderedDict()
        self._others: list[int] | None = None
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Sequence[Any]:
        # A step waits for this, so the usual case enters no context and makes no `Stream`.
        if torch.is_grad_enabled() or torch._C._cuda_getDevice() != self._device.index:
            with torch.cuda.device(self._device), torch.no_grad():
                return self._run(args)
        return self._run(args)

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        if self._others is None:
            # A number on the CPU would be recorded with the value that it has now.
            self._weights = [at for at in self._weights if not args[at].is_cpu]
            self._others = sorted(set(range(len(args))).difference(self._weights))
        with self._lock:
            if torch.cuda.is_current_stream_capturing() or is_watched():
                return self.function(*args)
            others = [args[at] for at in (*self._others, *self._written)]
            stream = torch._C._cuda_getCurrentRawStream(self._device.index)
            key = (stream, *(arg.shape if torch.is_tensor(arg) else arg for arg in others))
            if (graphs := self._by_shape.get(key)) is None:
                # This also loads the kernels, which a capture must not.
                with allocations({}) as log:
                    results = self.function(*args)
                inputs = {at: args[at] for at in self._others if torch.is_tensor(args[at])}
                graphs = _Graphs(inputs, results, log, self._device, self._communicates)
                _remembered(self._by_shape, key, graphs, _MOST_SHAPES)
                return results
            self._by_shape.move_to_end(key)
            results = graphs.replay(self.function, args, self._weights)
            return self.function(*args) if results is None else results
