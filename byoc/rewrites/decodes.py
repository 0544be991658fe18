"""Turns a `call_tir` that decodes a matmul's weight into operators, by reading its arithmetic.

Anything that it does not know to the last bit stays the kernel that it was.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from tvm import IRModule, ir, relax, s_tir, tirx
from tvm.relax import op

from ..codegen.errors import Unsupported
from ..patterns.graph.nodes import Graph, Node, handle
from ..patterns.graph.views import VIEWS
from .bodies import reference, rewrite_bodies, with_values

prim = ir.prim
_CODES = ("int8", "uint8", "int32", "uint32")
_TYPES = (*_CODES, "float16", "bfloat16", "float32")
_LONGEST_PERIOD = 16
_ON_TENSORS: dict[type, Callable[..., Any]] = {
    prim.Add: op.add, prim.Sub: op.subtract, prim.Mul: op.multiply,
    prim.BitwiseAnd: op.bitwise_and, prim.RShift: op.right_shift,
}  # fmt: skip
_ON_INDICES: dict[type, Callable[..., Any]] = {
    prim.Add: operator.add, prim.Sub: operator.sub, prim.Mul: operator.mul,
    prim.FloorDiv: operator.floordiv, prim.FloorMod: operator.mod,
}  # fmt: skip


def _require(holds: object) -> None:
    if not holds:
        raise Unsupported("the kernel is no plain decode")


def _numbers(exprs: Any) -> list[int]:
    _require(all(isinstance(expr, prim.IntImm) for expr in exprs))
    return [expr.value for expr in exprs]


def _same(first: Any, second: Any) -> bool:
    return list(map(handle, first)) == list(map(handle, second))


class _Matrix:
    """One loop nest, which writes each element of a matrix. `tensors` are by their buffers."""

    def __init__(self, nest: Any, tensors: dict[int, tuple[Any, list[int]]]) -> None:
        loops = []
        while isinstance(nest, tirx.For):
            loops.append(nest)
            nest = nest.body
        _require(len(loops) == 2 and isinstance(nest, s_tir.SBlockRealize))
        block, self._tensors = nest.block, tensors
        _require(isinstance(block.body, tirx.BufferStore) and _numbers([nest.predicate]) == [1])
        _require(block.init is None and not (block.match_buffers or block.alloc_buffers))
        _require(all(loop.step is None and _numbers([loop.min]) == [0] for loop in loops))
        self.buffer, self._axes = block.body.buffer, [axis.var for axis in block.iter_vars]
        self.shape = _numbers([loop.extent for loop in loops])
        _require(_same(nest.iter_values, [loop.loop_var for loop in loops]))
        _require(_same(block.body.indices, self._axes) and min(self.shape) > 1)
        _require(self.shape == _numbers(self.buffer.shape) and str(self.buffer.dtype) != "uint32")
        self.value = op.broadcast_to(self._tensor(block.body.value), self.shape)

    def _counts(self, expr: Any) -> np.ndarray:
        """The values of arithmetic on one axis, as a row or a column."""
        if isinstance(expr, prim.IntImm):
            values = np.full((1, 1), expr.value)
        elif isinstance(expr, prim.Cast):
            values = self._counts(expr.value)
        elif type(expr) in _ON_INDICES:
            a, b = self._counts(expr.a), self._counts(expr.b)
            _require(1 in np.broadcast_shapes(a.shape, b.shape))
            _require(b.all() or not isinstance(expr, prim.FloorDiv | prim.FloorMod))
            values = _ON_INDICES[type(expr)](a, b)
        else:
            _require(found := [at for at, axis in enumerate(self._axes) if axis.same_as(expr)])
            values = np.expand_dims(np.arange(self.shape[found[0]]), 1 - found[0])
        _require("int" in str(expr.ty) and values.min() >= 0)
        _require(values.max() <= min(np.iinfo(str(expr.ty)).max, 2**31 - 1))
        return values

    def _listed(self, values: np.ndarray, dtype: str) -> Any:
        """As a short list that repeats."""
        flat, axis = values.ravel(), int(values.shape[1] > 1)
        periods = range(1, _LONGEST_PERIOD + 1)
        period = next((n for n in periods if (flat[n:] == flat[:-n]).all()), 0)
        _require(period and len(flat) % period == 0)
        repeats = [len(flat) // period if at == axis else 1 for at in (0, 1)]
        return op.tile(relax.const(values[:period, :period].astype(dtype)), repeats)

    def _load(self, expr: Any) -> Any:
        """Each index is an axis over a whole number."""
        _require(handle(expr.source) in self._tensors)
        (value, shape), axes, sizes = self._tensors[handle(expr.source)], [], [1, 1]
        for at, (index, size) in enumerate(zip(expr.indices, shape, strict=True)):
            counts = self._counts(index)
            axis, group, length = int(counts.shape[1] > 1), int((counts == 0).sum()), counts.size
            _require(length > 1 and group and axis not in axes and counts.max() < size)
            _require((counts.ravel() == np.arange(length) // group).all())
            value = op.repeat(value, group, at) if group > 1 else value
            value = op.strided_slice(value, [at], [0], [length]) if size * group > length else value
            axes.append(axis)
            sizes[axis] = length
        return op.permute_dims(value) if axes == [1, 0] else op.reshape(value, sizes)

    def _field(self, expr: Any) -> Any:
        """Bits of an unsigned word, which no sign reaches if it is read as signed."""
        _require(isinstance(expr, prim.BitwiseAnd))
        word, (mask,), shifts = expr.a, _numbers([expr.b]), np.zeros((1, 1), int)
        if isinstance(word, prim.RShift):
            word, shifts = word.a, self._counts(word.b)
        _require(isinstance(word, ir.TensorLoad) and 0 < mask < 2**31)
        _require(shifts.max() + mask.bit_length() <= 32)
        shifted = op.right_shift(self._load(word), self._listed(shifts, "int32"))
        return op.bitwise_and(shifted, relax.const(mask, "int32"))

    def _tensor(self, expr: Any) -> Any:
        _require((dtype := str(expr.ty)) in _TYPES and dtype != "uint32")
        if isinstance(expr, prim.FloatImm | prim.IntImm):
            return relax.const(np.array(expr.value).astype(dtype))
        with suppress(Unsupported):
            return self._listed(self._counts(expr), dtype)
        if isinstance(expr, ir.TensorLoad):
            return self._load(expr)
        if isinstance(expr, prim.Cast):
            read = self._field if str(expr.value.ty) == "uint32" else self._tensor
            return op.astype(read(expr.value), dtype)
        _require(type(expr) in _ON_TENSORS)
        return _ON_TENSORS[type(expr)](self._tensor(expr.a), self._tensor(expr.b))


def _spelled(call: Node, kernel: Any) -> Any:
    _require(isinstance(kernel, tirx.PrimFunc) and len(call.args) == 2 and call.shape)
    arguments, root = call.args[1].args, kernel.body
    _require(len(kernel.params) == len(arguments) + 1 and isinstance(root, s_tir.SBlockRealize))
    _require(any(node.dtype in _CODES for node in arguments) and not root.block.match_buffers)
    for node, buffer in zip((*arguments, call), kernel.params, strict=True):
        _require(node.shape and isinstance(buffer.ty, tirx.BufferType) and not buffer.strides)
        _require(_numbers(buffer.shape) == _numbers(node.ty.shape.values))
        _require(node.dtype == str(buffer.dtype) and _numbers([buffer.elem_offset]) == [0])
    tensors = {}
    for node, buffer in zip(arguments, kernel.params, strict=False):
        value = reference(node)
        value = op.memory.view(value, dtype="int32") if node.dtype == "uint32" else value
        tensors[handle(buffer)] = value, _numbers(buffer.shape)
    body = root.block.body
    for nest in body.seq if isinstance(body, tirx.SeqStmt) else [body]:
        matrix = _Matrix(nest, tensors)
        _require(handle(matrix.buffer) not in tensors)
        tensors[handle(matrix.buffer)] = matrix.value, matrix.shape
    _require(handle(kernel.params[-1]) in tensors)
    return tensors[handle(kernel.params[-1])][0]


def _is_weight(node: Node) -> bool:
    return bool(node.users) and all(
        _is_weight(user) if user.op in VIEWS else user.op == "matmul" and user.args[1] is node
        for user in node.users
    )


def rewrite(mod: IRModule) -> IRModule:
    def body(graph: Graph) -> Any:
        values = {}
        for call in filter(_is_weight, graph.by_op.get("call_tir", ())):
            with suppress(Unsupported):
                values[call] = _spelled(call, mod[call.args[0].value])
        return with_values(graph, values) if values else graph.body

    return rewrite_bodies(mod, body)
