"""What a converter builds with: the function so far, and what is known of its sizes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, relax, tirx
from tvm.relax import op
from tvm_ffi import StructuralKey

from ...codegen.errors import Unsupported
from ..building import (
    Emitter,
    data_of,
    dtype_of,
    has_shape,
    is_one,
    is_tensor,
    same_size,
    shape_of,
)
from ..sizes import (
    LARGEST_SIZE,
    as_expr,
    choice,
    either,
    equal,
    holds,
    is_static,
    lower_bound,
    simplest,
    unequal,
)
from .values import Symbolic, constant, elements_of, wide_dtype


def _key(size: Any) -> Any:
    return (size,) if is_static(size) else (None, StructuralKey(size))


def _spelled_alike(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Regions see that `n * 2` is `2 * n`, but not that `n + 2` is `2 + n`."""
    pairs = zip(a, b, strict=True)
    return all(same_size(x, y) if isinstance(x, tirx.Mul) else _key(x) == _key(y) for x, y in pairs)


def _caps(capped: Any, size: Any) -> bool:
    """Whether `capped` is `min(size, limit)`, and so is 1 just when `size` is."""
    return isinstance(capped, tirx.Min) and any(
        same_size(own, size) and holds(limit > 1)
        for own, limit in ((capped.a, capped.b), (capped.b, capped.a))
    )


class Site(Emitter):
    """One for each Relax function. `opset`, `wanted` and `scores` are those of the current node."""

    def __init__(self, builder: Any, symbols: Sequence[Any], functions: dict[Any, Any]) -> None:
        super().__init__(builder)
        self.symbols = list(symbols)  # all that are defined so far
        self.functions = functions  # the module's other functions, by their global variables
        self.shared: set[int] = set()  # the handles of the inputs that are written in place
        self.opset = 0
        self.wanted: list[bool] = []  # whether each output is read
        self.scores: list[Any] = []  # the inputs that are an attention's scores or weights
        self._memo: dict[Any, Any] = {}
        self._checked: set[Any] = set()
        self._lowest: dict[int, int] = {}
        self._covered: dict[Any, set[Any]] = {}  # the sizes that are known to broadcast to each

    def wants(self, output: int) -> bool:
        return any(self.wanted[output : output + 1])

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def tensor(self, value: Any) -> Any:
        if isinstance(value, Symbolic):
            return self._once(value, lambda: self._computed(value))
        if not has_shape(value):
            raise Unsupported(
                "has a rank that depends on an open size or on data"
                if is_tensor(value)
                else "must be a tensor"
            )
        return value

    def _computed(self, value: Symbolic) -> Any:
        parts = [op.reshape(self.typed(size, "int64"), [1]) for size in value.elements.flat]
        flat = self.emit(op.concat(parts) if len(parts) > 1 else parts[0])
        return self.typed(self.reshape(flat, value.elements.shape), value.dtype)

    def tensors(self, value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise Unsupported("must be a sequence")
        return value

    def numbers(self, value: Any) -> list[Any]:
        if (data := data_of(value)) is None:
            raise Unsupported("must be a constant")
        return data.ravel().tolist()

    def sizes(self, value: Any) -> list[Any]:
        """If they depend on data, the virtual machine waits for them and reads them."""
        if (elements := elements_of(value)) is not None:
            return list(elements.flat)
        if (data := data_of(value)) is not None:
            return data.astype("int64").ravel().tolist()
        flat = self.emit(op.flatten(self.typed(self.tensor(value), "int64")))
        if not is_static(length := shape_of(flat)[0]):
            raise Unsupported("must have a fixed number of elements")
        # No symbol may be negative, so each number is the difference of two.
        bounded = self.clipped(flat, -LARGEST_SIZE + 1, LARGEST_SIZE - 1)
        parts = op.maximum(op.concat([bounded, op.negative(bounded)]), self.typed(0, "int64"))
        read = [self.symbol("read") for _ in range(2 * length)]
        self.builder.match_cast(self.emit(op.tensor_to_shape(parts)), relax.ShapeType(read))
        return [above - below for above, below in zip(read, read[length:], strict=False)]

    def symbol(self, name: str = "size") -> Any:
        """A new one, which the caller defines."""
        self.symbols.append(ir.Var(f"{name}_{len(self.symbols)}", "int64"))
        return self.symbols[-1]

    def named(self, size: Any) -> Any:
        """A size that is not negative, as one symbol, so that the kernels need not compute it."""

        def define() -> Any:
            symbol = self.symbol()
            # If TVM saw what the symbol stands for, it would put that back in some places only.
            computed = self.builder.emit(relax.ShapeExpr([size]))
            hidden = self.builder.match_cast(computed, relax.ShapeType(ndim=1))
            self.builder.match_cast(hidden, relax.ShapeType([symbol]))
            return symbol

        size = simplest(size)
        return size if isinstance(size, int | ir.Var) else self._once(_key(size), define)

    def shaped(self, value: Any, sizes: Sequence[Any] | None = None) -> Any:
        """A tensor of known rank with a shape: `sizes`, and a new symbol for each None."""
        value = self.emit(value)
        if value.ty.ndim < 0 or (has_shape(value) and sizes is None):
            return value
        given = [None] * value.ty.ndim if sizes is None else sizes
        shape = [self.symbol() if size is None else size for size in given]
        if has_shape(value):
            if _spelled_alike(shape_of(value), shape):
                return value
            if is_static(*shape_of(value)):  # the machine cannot cast what folds to a constant
                return self.reshape(value, shape)
            # Or else TVM takes `n` to stand for `min(n, 512)`, and substitutes it without end.
            unshaped = relax.TensorType(None, dtype_of(value), ndim=len(shape))
            value = self.builder.match_cast(value, unshaped)
        return self.builder.match_cast(value, relax.TensorType(shape, dtype_of(value)))

    def knows(self, condition: Any) -> bool:
        """Whether it holds for all sizes that pass the checks so far."""
        return holds(condition, self._lowest)

    def check(self, condition: Any, fault: str) -> None:
        """Refuses the node if the condition is false, or has each call check it."""
        if self.knows(condition):
            return
        if condition is False or holds(tirx.Not(condition)):
            raise Unsupported(fault)
        if (key := StructuralKey(condition)) not in self._checked:
            self._checked.add(key)
            self.require(condition)
            for symbol, bound in lower_bound(condition).items():
                self._lowest[symbol] = max(bound, self._lowest.get(symbol, 0))

    def fitted(self, x: Any, shape: Sequence[Any]) -> Any:
        """`x`, which must have this shape, though under other names. None stands for any size."""
        own = shape_of(x)
        if len(own) != len(shape):
            raise Unsupported(f"an operand has {len(own)} axes where it needs {len(shape)}")
        wanted = [old if new is None else new for old, new in zip(own, shape, strict=True)]
        for old, new in zip(own, wanted, strict=True):
            if not same_size(old, new):
                self.check(equal(old, new), f"the sizes {old} and {new} must be equal")
                self._cover(old, new)
                self._cover(new, old)
        return self.shaped(x, wanted)

    def _cover(self, size: Any, by: Any) -> None:
        below = self._covered.get(_key(size), set())
        self._covered.setdefault(_key(by), set()).update({_key(size), *below})

    def _covers(self, by: Any, size: Any) -> bool:
        is_known = is_one(size) or _key(size) in self._covered.get(_key(by), ())
        return is_known or same_size(size, by) or self.knows(equal(size, by))

    def _common_size(self, a: Any, b: Any) -> Any:
        if self._covers(a, b):
            return a
        if self._covers(b, a):
            return b
        fault = f"the sizes {a} and {b} do not broadcast"
        if _caps(a, b) or _caps(b, a):
            size, other = (b, a) if _caps(a, b) else (a, b)
            self.check(equal(a, b), fault)
            self._cover(size, other)
        elif holds(unequal(a, 1)) or holds(unequal(b, 1)):
            size, other = (b, a) if is_static(b) or not holds(unequal(a, 1)) else (a, b)
            self.check(either(equal(other, size), equal(other, 1)), fault)
        else:
            self.check(either(equal(a, b), either(equal(a, 1), equal(b, 1))), fault)
            size, other = self.named(choice(equal(a, 1), b, a)), b
            self._cover(a, size)
        self._cover(other, size)
        return size

    def common_shape(self, *shapes: Sequence[Any]) -> list[Any]:
        rank = max(map(len, shapes))
        padded = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]
        return [functools.reduce(self._common_size, sizes) for sizes in zip(*padded, strict=True)]

    def stretched(self, x: Any, shape: Sequence[Any]) -> Any:
        """`x` in a shape that Relax broadcasts to `shape`, also if an open size turns out to be 1.

        None in `shape` leaves an axis alone.
        """
        if x.ty.ndim > len(shape):
            raise Unsupported(f"an operand has {x.ty.ndim} axes, and at most {len(shape)} fit")
        wanted = list(shape[len(shape) - x.ty.ndim :])
        for axis, (old, new) in enumerate(zip(shape_of(x), wanted, strict=True)):
            if new is None or is_one(old) or (self._is_scores(x) and same_size(old, new)):
                wanted[axis] = None
            elif not (self._is_whole(old, new) or self._is_scores(x)):
                fits = either(equal(old, new), equal(old, 1))
                self.check(fits, f"the size {old} does not broadcast to {new}")
                repeat = functools.partial(self.emit, op.take(x, self.iota(new), axis, mode="clip"))
                x = self._once((StructuralKey(x), axis, _key(new)), repeat)
        return self.fitted(x, wanted)

    def _is_whole(self, size: Any, common: Any) -> bool:
        """Whether a size can broadcast to `common` only by being equal to it."""
        return self._covers(size, common) or holds(unequal(size, 1))

    def _is_scores(self, x: Any) -> bool:
        return any(x.same_as(scores) for scores in self.scores)

    def agreeing(self, *tensors: Any, but_last: int = 0) -> list[Any]:
        """The operands of a broadcast. Scores set the sizes, as a copy would split an attention."""
        shapes = [shape_of(x)[: max(x.ty.ndim - but_last, 0)] for x in tensors]
        for x, shape in zip(tensors, shapes, strict=True):
            if self._is_scores(x):
                for other in shapes:
                    for own, size in zip(reversed(shape), reversed(other), strict=False):
                        if not (is_one(own) or is_static(size)):
                            self._cover(size, own)
        order = sorted(range(len(tensors)), key=lambda at: not self._is_scores(tensors[at]))
        common = [*self.common_shape(*(shapes[at] for at in order)), *[None] * but_last]
        return [self.stretched(x, common) for x in tensors]

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise Unsupported(f"there is no axis {axis} among {rank}")
        return axis % rank

    def rank(self, x: Any, *ranks: int) -> list[Any]:
        """The shape of `x`, which must have one of these ranks."""
        if x.ty.ndim not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise Unsupported(f"an operand has {x.ty.ndim} axes where it needs {wanted}")
        return shape_of(x)

    def static(self, size: Any, what: str) -> int:
        if not is_static(size):
            raise Unsupported(f"{what} must be fixed, and is {size}; give a shape that fixes it")
        return size

    def iota(self, size: Any, later_axes: int = 0) -> Any:
        counts = self.emit(op.arange(as_expr(0), as_expr(size), as_expr(1), "int64"))
        return self.reshape(counts, [size, *[1] * later_axes])

    def like(self, number: Any, x: Any) -> Any:
        return self.typed(number, dtype_of(x))

    def wide(self, x: Any) -> Any:
        return self.typed(x, wide_dtype(x))

    def filled(self, shape: Sequence[Any], number: Any, dtype: str) -> Any:
        return self.broadcast(constant(number, dtype), shape)

    def clipped(self, x: Any, low: Any, high: Any) -> Any:
        x = self.emit(x)
        return self.emit(op.minimum(op.maximum(x, self.like(low, x)), self.like(high, x)))

    def within(self, indices: Any, size: Any) -> Any:
        """The same indices, as int64. A call fails if one is not in [0, size)."""
        return self.emit(op.take(self.iota(size), self.typed(indices, "int64"), 0, mode="fast"))

    def permute(self, x: Any, axes: Sequence[int]) -> Any:
        return self.emit(x if list(axes) == sorted(axes) else op.permute_dims(x, list(axes)))

    def per_channel(self, vector: Any, x: Any, axis: int = 1) -> Any:
        """A vector in a shape that broadcasts along that axis of `x`."""
        vector = self.fitted(vector, [size := shape_of(x)[axis]])
        return self.reshape(vector, [size, *[1] * (x.ty.ndim - axis - 1)])

    def joined(self, parts: Sequence[Any], axis: int) -> Any:
        axis = self.axis(axis, parts[0].ty.ndim)
        kept = [x for x in parts if not same_size(shape_of(x)[axis], 0)] or parts[:1]
        if len(kept) == 1:
            return kept[0]
        shapes = [shape_of(self.fitted(x, [None] * kept[0].ty.ndim)) for x in kept]
        sizes = [next(filter(is_static, each), each[0]) for each in zip(*shapes, strict=True)]
        sizes[axis] = None
        result = self.emit(op.concat([self.fitted(x, sizes) for x in kept], axis))
        return self.shaped(result, list(map(simplest, shape_of(result))))
