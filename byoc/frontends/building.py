"""What the importers build Relax with, and what they can tell about the values built so far."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_...)
import numpy as np
import tvm
from tvm import ir, relax, tirx
from tvm.relax import op

from ..codegen.errors import Unsupported


def dtype_of(value: Any) -> str:
    return str(value.ty.dtype)


def plain(size: Any) -> Any:
    """A static size as Python's number."""
    return size.value if isinstance(size, ir.prim.IntImm) else size


def has_shape(value: Any) -> bool:
    return is_tensor(value) and isinstance(value.ty.shape, relax.ShapeExpr)


def shape_of(value: Any) -> list[Any]:
    if not has_shape(value):
        raise Unsupported("the shape of its operand is not known")
    return list(map(plain, value.ty.shape.values))


def is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)


def is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def data_of(value: Any) -> np.ndarray | None:
    return value.value.numpy() if isinstance(value, ir.GenericConst) else None


def provable(condition: Any) -> bool:
    return condition if isinstance(condition, bool) else tvm.sym.Analyzer().can_prove(condition)


def same_size(a: Any, b: Any) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    a, b = (tirx.IntImm("int64", size) if isinstance(size, int) else size for size in (a, b))
    return bool(a.same_as(b) or tvm.sym.Analyzer().can_prove_equal(a, b))


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def never_negative(size: Any) -> bool:
    if isinstance(size, tirx.Add | tirx.Mul | tirx.FloorDiv | tirx.Min | tirx.Max):
        return never_negative(size.a) and never_negative(size.b)
    return isinstance(size, ir.Var) or provable(size >= 0)


def position(index: Any, size: Any) -> Any:
    """An index that may count from the end."""
    if isinstance(index, int):
        return index if index >= 0 else index + size
    return index if never_negative(index) else tirx.Select(index < 0, index + size, index)


def take(table: Any, indices: Any, axis: int) -> Any:
    """A call fails if an index is negative, or beyond the table."""
    return op.take(table, indices, axis % table.ty.ndim, mode="fast")


class Producer(NamedTuple):
    operator: str
    args: list[Any]


class Emitter:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def emit(self, expr: Any) -> Any:
        return expr if isinstance(expr, ir.Var | ir.GenericConst) else self.builder.emit(expr)

    def typed(self, value: Any, dtype: str) -> Any:
        """A tensor, number or symbolic size as a tensor of `dtype`."""
        if isinstance(value, int | float):
            with np.errstate(over="ignore"):
                return relax.const(np.asarray(value).astype(dtype), dtype)
        if not is_tensor(value):
            value = self.emit(op.reshape(op.arange(value, value + 1, 1, "int64"), []))
        return value if dtype_of(value) == dtype else self.emit(op.astype(value, dtype))

    def reshape(self, value: Any, shape: Sequence[Any]) -> Any:
        if has_shape(value) and same_shape(shape_of(value), shape):
            return value
        if any(isinstance(size, int) and size == 0 for size in shape):
            # `op.reshape` would take it to mean the operand's own size.
            return self.emit(ir.Call("relax.reshape", [value, relax.ShapeExpr(list(shape))]))
        return self.emit(op.reshape(value, list(shape)))

    def broadcast(self, value: Any, shape: Sequence[Any]) -> Any:
        if same_shape(shape_of(value), shape):
            return value
        return self.emit(op.broadcast_to(value, list(shape)))

    def window(self, value: Any, axis: int, begin: Any, length: Any, step: Any = 1) -> Any:
        """A slice that is known to lie inside `value`."""
        if same_size(length, shape_of(value)[axis]):
            return value
        if isinstance(length, int) and length == 0:
            begin, step = 0, 1
        end = begin + length if is_one(step) else begin + (length - 1) * step + 1
        bounds = [axis % value.ty.ndim], [begin], [end], [step]
        return self.emit(op.strided_slice(value, *bounds, assume_inbound=True))

    def from_the_end(self, indices: Any, size: Any) -> Any:
        """The indices with `size` added to those below zero."""
        indices = self.typed(indices, "int64")
        if (known := data_of(indices)) is not None and (known >= 0).all():
            return indices
        negative = op.less(indices, self.typed(0, "int64"))
        return self.emit(op.where(negative, indices + self.typed(size, "int64"), indices))

    def exp_less_one(self, x: Any) -> Any:
        """Keeps its precision near zero, where `exp(x) - 1` cancels."""
        half, one = (self.typed(number, dtype_of(x)) for number in (0.5, 1))
        return op.tanh(x * half) * (op.exp(x) + one)

    def log_one_plus(self, x: Any) -> Any:
        """Keeps its precision near zero, by giving back what `1 + x` rounds away."""
        one = self.typed(1, dtype_of(x))
        rounded = self.emit(one + x)
        plain = self.emit(op.log(rounded))
        return op.where(op.abs(x) < one, x - (rounded - one - plain), plain)

    def require(self, condition: Any) -> None:
        """Has the virtual machine check a condition on sizes; its error quotes the condition."""
        if condition is False:
            raise Unsupported("the model does not take inputs of these sizes")
        if not provable(condition):
            one, zero = tirx.IntImm("int64", 1), tirx.IntImm("int64", 0)
            holds = relax.ShapeType([tirx.Select(condition, one, zero)])
            self.builder.match_cast(relax.ShapeExpr([one]), holds, "assumption")

    def producer(self, value: Any, *operators: str) -> Producer | None:
        """The call that `value` is bound to, if it is of one of the operators."""
        call = self.builder.lookup_binding(value) if isinstance(value, ir.Var) else None
        if isinstance(call, ir.Call) and isinstance(call.op, ir.Op):
            name = call.op.name.removeprefix("relax.")
            return Producer(name, list(call.args)) if name in operators else None
        return None

    def compact(self, value: Any) -> Any:
        """`value` before it was broadcast."""
        while is_tensor(value) and (call := self.producer(value, "broadcast_to")):
            value = call.args[0]
        return value

    def counting_axis(self, value: Any) -> tuple[int, Any] | None:
        """If `value` is 0, 1, 2... along its one long axis: that axis, below 0, and its size."""
        shape = shape_of(value)
        long = [axis - len(shape) for axis, size in enumerate(shape) if not is_one(size)]
        while call := self.producer(value, "reshape"):
            value = call.args[0]
        if (data := data_of(value)) is not None:
            counts = np.array_equal(data.ravel(), np.arange(data.size))
        else:
            call = self.producer(value, "arange")
            counts = call is not None and same_shape([call.args[0], call.args[2]], [0, 1])
        if not counts or len(long) > 1 or dtype_of(value) not in ("int32", "int64"):
            return None
        return (long[0], shape[long[0]]) if long else (0, 1)
