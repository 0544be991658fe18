"""Kernels that write a tensor at the values of another, and check each of them.

Updates of one element are applied in their order, so every run gives the same result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from ..patterns.graph.nodes import Node
from ..patterns.pointwise.writes import ANY_ORDER
from . import checks, loops, sorts
from .indices import broadcast_index, broadcast_shape, count, unravelled

_MOST_STEPS_IN_A_ROW = 64
_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "update": lambda old, new: new,
    ANY_ORDER: lambda old, new: new,
    "add": lambda old, new: old + new,
    "mul": lambda old, new: old * new,
    "mean": lambda old, new: (old + new) / 2,
    "min": tirx.min,
    "max": tirx.max,
}
_OF_BOOLS = {"add": tirx.Or, "max": tirx.Or, "mul": tirx.And, "min": tirx.And}
# From a lane and a step, and the operands' buffers, to a place in the result and its update.
_Update = Callable[..., tuple[Sequence[Any], Any]]


class _Scatter(NamedTuple):
    """Different lanes never write the same element. The steps of a lane may."""

    name: str
    tensors: Sequence[Any]  # the data, then the operands of `update`
    lanes: Sequence[Any]
    steps: Sequence[Any]
    update: _Update
    reduction: str
    lanes_differ: bool = False  # in their indices

    def write(self, out: Any, lane: Sequence[Any], step: Sequence[Any], operands: Any) -> Any:
        combine = _REDUCTIONS[self.reduction]
        if str(out.dtype) == "bool":
            combine = _OF_BOOLS.get(self.reduction, combine)
        place, new = self.update(lane, step, *operands)
        # Bound first, so that an index is checked once.
        names = [ir.Var(f"place{axis}", "int64") for axis in range(len(place))]
        store = tirx.BufferStore(out, combine(out[tuple(names)], new), names)
        return tirx.stmt_seq(*map(tirx.Bind, names, place), store)

    def kernel(self, extra: Sequence[Any], writes: Callable[..., Any], for_gpu: bool) -> Any:
        """A copy of the data, and then what `writes` makes of it, the operands and `extra`."""
        data = self.tensors[0]

        def statements(source: Any, *buffers: Any) -> list[Any]:
            *operands, out = buffers

            def copy(*at: Any) -> Any:
                return tirx.BufferStore(out, source[at], list(at))

            return [loops.in_any_order(list(data.shape), copy, for_gpu), writes(out, *operands)]

        return loops.kernel(
            self.name, [*self.tensors, *extra], [(data.shape, data.dtype)], statements
        )


def _by_lanes(scatter: _Scatter, for_gpu: bool) -> Any:
    def writes(out: Any, *operands: Any) -> Any:
        def write_lane(*lane: Any) -> Any:
            return loops.in_order(scatter.steps, lambda *at: scatter.write(out, lane, at, operands))

        return loops.in_any_order(scatter.lanes, write_lane, for_gpu)

    return scatter.kernel([], writes, for_gpu)


def _places(scatter: _Scatter, for_gpu: bool) -> Any:
    """For each step, a number that stands for the element that it writes."""
    data, *operands = scatter.tensors
    shape = [count(scatter.steps), *(scatter.lanes if scatter.lanes_differ else ())]

    def statements(*buffers: Any) -> list[Any]:
        *given, out = buffers

        def number(step: Any, *lane: Any) -> Any:
            lanes = lane or [count([0])] * len(scatter.lanes)
            place, _ = scatter.update(lanes, unravelled(step, scatter.steps), *given)
            flat = count([0])
            for at, size in zip(place, data.shape, strict=True):
                flat = tirx.Add(tirx.Mul(flat, count([size])), at)
            return tirx.BufferStore(out, flat, [step, *lane])

        return [loops.in_any_order(shape, number, for_gpu)]

    return loops.kernel("places", operands, [(shape, "int64")], statements)


def _by_places(scatter: _Scatter, for_gpu: bool) -> list[Any]:
    """Sorts the steps by their places, so that one thread takes all those of an element."""
    total, places = count(scatter.steps), _places(scatter, for_gpu)
    in_order = sorts.sorted_with_order(0, False, for_gpu, places)

    def writes(out: Any, *buffers: Any) -> Any:
        *operands, keys, order = buffers

        def write_run(first: Any, *lane: Any) -> Any:
            own, at = lane if scatter.lanes_differ else (), loops.counter("at")

            def is_of_the_run(other: Any) -> Any:
                same = keys[(0, other, *own)] == keys[(0, first, *own)]
                return tirx.if_then_else(tirx.all(other >= 0, other < total), same, False)

            step = unravelled(order[(0, at[0], *own)], scatter.steps)
            advance = tirx.BufferStore(at, at[0] + 1, [0])
            run = tirx.stmt_seq(
                tirx.AllocBuffer(at),
                tirx.BufferStore(at, first, [0]),
                tirx.While(
                    is_of_the_run(at[0]),
                    tirx.stmt_seq(scatter.write(out, lane, step, operands), advance),
                ),
            )
            return tirx.IfThenElse(tirx.Not(is_of_the_run(first - 1)), run, None)

        return loops.in_any_order([total, *scatter.lanes], write_run, for_gpu)

    return [scatter.kernel(in_order, writes, for_gpu), places, *in_order]


def _within(tensor: Any, at: Sequence[Any], shape: Sequence[Any], name: str) -> Any:
    axes = enumerate(zip(at, shape, tensor.shape, strict=True))
    return tensor[tuple(checks.position(*sizes, name, axis) for axis, sizes in axes)]


def _scatter_elements(attrs: Any, *tensors: Any) -> _Scatter:
    name, sizes, shape = "scatter_elements", list(tensors[0].shape), list(tensors[1].shape)
    axis = int(attrs.axis) % len(sizes)

    def update(lane: Any, step: Any, indices: Any, updates: Any) -> tuple[Any, Any]:
        at = (*lane[:axis], *step, *lane[axis:])
        place = [
            checks.index(indices[at], size, name, axis, from_the_end=True)
            if other == axis
            else checks.position(at[other], shape[other], size, name, other)
            for other, size in enumerate(sizes)
        ]
        return place, _within(updates, at, shape, name)

    lanes = [*shape[:axis], *shape[axis + 1 :]]
    return _Scatter(name, tensors, lanes, [shape[axis]], update, str(attrs.reduction), True)


def _scatter_nd(attrs: Any, *tensors: Any) -> _Scatter:
    name, sizes = "scatter_nd", list(tensors[0].shape)
    *steps, indexed = tensors[1].shape
    lanes = sizes[int(indexed) :]

    def update(lane: Any, step: Any, indices: Any, updates: Any) -> tuple[Any, Any]:
        found = [checks.index(indices[(*step, a)], sizes[a], name, a) for a in range(int(indexed))]
        return [*found, *lane], _within(updates, (*step, *lane), [*steps, *lanes], name)

    return _Scatter(name, tensors, lanes, steps, update, str(attrs.reduction))


def _index_put(attrs: Any, data: Any, indices: Any, values: Any) -> _Scatter:
    name, indices = "index_put", indices if isinstance(indices, list) else [indices]
    shape = broadcast_shape(indices)
    # TVM reads the values in order, whatever their shape.
    total, given = count(shape), count(list(values.shape))
    is_flat = values.ndim > len(shape) or bool(tvm_ffi.structural_equal(total, given))

    def update(_lane: Any, step: Any, *buffers: Any) -> tuple[Any, Any]:
        *rows, new = buffers
        at = unravelled(step[0], shape)
        found = (row[broadcast_index(row, at, shape, name)] for row in rows)
        place = [checks.index(row, data.shape[a], name, a, True) for a, row in enumerate(found)]
        if is_flat:
            flat = checks.position(step[0], total, given, name, 0)
            return place, new[unravelled(flat, list(new.shape))]
        return place, new[broadcast_index(new, at, shape, name)]

    reduction = "add" if attrs.accumulate else "update"
    return _Scatter(name, [data, *indices, values], [], [total], update, reduction)


OPERATORS: dict[str, Callable[..., _Scatter]] = {
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
    "index_put": _index_put,
}


def call(builder: Any, node: Node, operands: Sequence[Any], for_gpu: bool) -> Any:
    def compute(*tensors: Any) -> Any:
        scatter = OPERATORS[node.op](node.attrs, *tensors)
        is_short = tvm.sym.Analyzer().can_prove(count(scatter.steps) <= _MOST_STEPS_IN_A_ROW)
        return (_by_lanes if is_short else _by_places)(scatter, for_gpu)

    results = builder.normalize(loops.call(builder, node.op, compute, *operands))
    return ir.TupleGetItem(results, 0) if isinstance(results.ty, relax.TupleType) else results
