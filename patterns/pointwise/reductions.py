"""The rules of the operators that combine the elements along some axes. Floats do so in fp32."""

from collections.abc import Iterable
from typing import Any

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.indices import Index, quotient, unflattened, within
from ...codegen.expr.sizes import ONE, Shape, product, static
from ..graph.nodes import Node
from ..region import known_shape
from .program import Place, ProgramBuilder, Rule, dtype_of, kind_of

F32 = "float32"


def floats_only(node: Node) -> None:
    if kind_of(node) != "float":
        raise Unsupported(f"no kernel computes {node.op} of {node.dtype}", Cause.DTYPE)


def _axes(node: Node, given: Iterable[Any] | None) -> list[int]:
    rank = len(known_shape(node.args[0]))
    return sorted({int(axis) % rank for axis in given}) if given is not None else [*range(rank)]


class Row:
    """The elements of a tensor of `shape` that share all of `place` but `axes`."""

    def __init__(
        self, program: ProgramBuilder, node: Node, place: Place, shape: Shape, axes: list[int]
    ) -> None:
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        sizes, others = (tuple(shape[axis] for axis in some) for some in (axes, kept))
        self._program, self.count = program, product(sizes)
        self.position = program.row_for(node, [place.at[a] for a in kept], place, others, sizes)
        own = dict(zip(axes, unflattened(self.position, sizes), strict=True))
        self.place = place.to([own.get(axis, index) for axis, index in enumerate(place.at)])

    def reduce(self, op: str, step: int, dtype: str = F32) -> int:
        return step if self.count == ONE else self._program.add(op, dtype, step)

    def mean(self, step: int, is_result: bool = True) -> int:
        """Within a norm, its last bit is not worth a division in each thread."""
        program, total = self._program, self.reduce("sum", step)
        count = program.cast(program.index(self.count), F32)
        if is_result:
            return program.add("divide", F32, total, count)
        share = program.add("divide", F32, program.constant(1, F32), count)
        return program.add("multiply", F32, total, share)

    def moments(self, x: int, is_result: bool = True) -> tuple[int, int, int]:
        """The mean, what rounding left of it, and the variance."""
        add, mean = self._program.add, self.mean(x, is_result)
        centred = add("subtract", F32, x, mean)
        excess = self.mean(centred, is_result)
        squares = self.mean(add("multiply", F32, centred, centred), is_result)
        variance = add("subtract", F32, squares, add("multiply", F32, excess, excess))
        return mean, excess, add("maximum", F32, variance, self._program.constant(0, F32))


def _row_of_result(program: ProgramBuilder, node: Node, place: Place) -> Row:
    given, shape = node.attrs.axis, known_shape(node.args[0])
    axes = _axes(node, [given] if isinstance(given, int) else given)
    if not axes and shape:
        raise Unsupported("it reduces over no axis", Cause.AXES)
    if not node.attrs.keepdims:
        at = iter(place.at)
        place = place.to([Index() if axis in axes else next(at) for axis in range(len(shape))])
    return Row(program, node, place, shape, axes)


def _wide_type(node: Node) -> str:
    return {"float": F32, "long": "int64"}.get(kind_of(node), "int32")


def _plain(program: ProgramBuilder, node: Node, place: Place) -> int:
    row, wide = _row_of_result(program, node, place), _wide_type(node)
    # Narrow integers have other extremes than the type that they are computed in.
    picks = node.op in ("max", "min")
    if kind_of(node) == "bool" and not picks:
        raise Unsupported(f"no kernel computes {node.op} of bools", Cause.DTYPE)
    if picks and kind_of(node) != "float" and wide != node.dtype and row.count.symbols:
        raise Unsupported(f"its rows of {node.dtype} may be empty", Cause.SYMBOLIC_SIZE)
    x = program.cast(program.value(node.args[0], row.place), wide)
    return program.cast(row.reduce(node.op, x, wide), dtype_of(node))


def _statistic(program: ProgramBuilder, node: Node, place: Place) -> int:
    floats_only(node)
    row = _row_of_result(program, node, place)
    x = program.cast(program.value(node.args[0], row.place), F32)
    found = row.mean(x) if node.op == "mean" else row.moments(x)[2]
    return program.cast(
        program.add("sqrt", F32, found) if node.op == "std" else found, dtype_of(node)
    )


def _position_of_extreme(program: ProgramBuilder, node: Node, place: Place) -> int:
    """The first, and that of a NaN if there is one."""
    row, wide, add = _row_of_result(program, node, place), _wide_type(node.args[0]), program.add
    x = program.cast(program.value(node.args[0], row.place), wide)
    is_it = add("equal", "bool", x, row.reduce(node.op.removeprefix("arg"), x, wide))
    if wide == F32:
        is_it = add("logical_or", "bool", is_it, add("isnan", "bool", x))
    count = program.index(row.count)
    first = row.reduce(
        "min", add("select", "int64", is_it, program.index(row.position), count), "int64"
    )
    in_none = add(
        "select", "int64", add("less", "bool", first, count), first, program.index(Index())
    )
    return program.cast(in_none, dtype_of(node))


def _is_read_narrow(program: ProgramBuilder, node: Node) -> bool:
    """Only a cast in the region counts, since equal regions share their kernel."""
    return node.dtype != F32 or (
        not node.escapes
        and all(
            user in program.values
            and not user.copied
            and user.op == "astype"
            and user.dtype in ("float16", "bfloat16")
            for user in node.users
        )
    )


def _softmax(program: ProgramBuilder, node: Node, place: Place) -> int:
    floats_only(node)
    row, add = (
        Row(program, node, place, known_shape(node), _axes(node, [node.attrs.axis])),
        program.add,
    )
    x, own = (program.cast(program.value(node.args[0], at), F32) for at in (row.place, place))
    largest, exp = row.reduce("max", x), "fast_exp" if _is_read_narrow(program, node) else "exp"
    x, own = (add("subtract", F32, step, largest) for step in (x, own))
    total = row.reduce("sum", add(exp, F32, x))
    if node.op == "nn.log_softmax":
        return add("subtract", dtype_of(node), own, add("log", F32, total))
    share = add("divide", F32, program.constant(1, F32), total)
    return add("multiply", dtype_of(node), add(exp, F32, own), share)


def _in_groups(
    program: ProgramBuilder, node: Node, place: Place, axes: list[int]
) -> tuple[Row, Place]:
    """A group's channels are one more axis of its row."""
    shape, (channel,) = known_shape(node), _axes(node, [node.attrs.channel_axis])
    groups = static(int(node.attrs.num_groups))
    if channel in axes or (width := shape[channel].over(groups)) is None:
        raise Unsupported("its groups cannot be shown to divide the channels", Cause.SYMBOLIC_SIZE)
    parted = (*shape[:channel], groups, width, *shape[channel + 1 :])
    group = within(quotient(place.at[channel], width), groups)
    at = [*place.at[:channel], group, Index(), *place.at[channel + 1 :]]
    row = Row(
        program,
        node,
        place.to(at),
        parted,
        sorted([channel + 1, *(a + (a > channel) for a in axes)]),
    )
    at = list(row.place.at)
    at[channel : channel + 2] = [at[channel] * width + at[channel + 1]]
    return row, place.to(at)


def _norm(program: ProgramBuilder, node: Node, place: Place) -> int:
    floats_only(node)
    attrs, shape, add = node.attrs, known_shape(node), program.add
    if node.op == "nn.group_norm":
        row, over_row = _in_groups(program, node, place, _axes(node, attrs.axes))
    else:
        row = Row(program, node, place, shape, _axes(node, attrs.axes))
        over_row = row.place
    x, result = (program.cast(program.value(node.args[0], at), F32) for at in (over_row, place))
    if node.op == "nn.rms_norm":
        variance, flags = row.mean(add("multiply", F32, x, x)), [True]
    else:
        mean, excess, variance = row.moments(x, is_result=False)
        flags = [attrs.scale, attrs.center]
    factor = add("rsqrt", F32, add("add", F32, variance, program.number(attrs.epsilon, F32)))
    if node.op == "nn.rms_norm":
        result = add("multiply", F32, result, factor)
    else:
        shift = add("negative", F32, add("multiply", F32, excess, factor))
        result = add("fast_multiply_add", F32, add("subtract", F32, result, mean), factor, shift)
    affine = {}
    along = [attrs.channel_axis] if hasattr(attrs, "channel_axis") else list(attrs.axes)
    for op, vector, is_on in zip(("multiply", "add"), node.args[1:], flags, strict=False):
        if is_on:
            if known_shape(vector) != tuple(shape[int(axis)] for axis in along):
                raise Unsupported(f"{vector.name} cannot be shown to fit", Cause.SYMBOLIC_SIZE)
            own = program.value(vector, place.to([place.at[int(axis)] for axis in along]))
            affine[op] = program.cast(own, F32)
    if affine:
        op = "fast_multiply_add" if len(affine) > 1 else next(iter(affine))
        result = add(op, F32, result, *affine.values())
    return program.cast(result, dtype_of(node))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("sum", "prod", "max", "min"), _plain),
    **dict.fromkeys(("mean", "variance", "std"), _statistic),
    **dict.fromkeys(("argmax", "argmin"), _position_of_extreme),
    **dict.fromkeys(("nn.softmax", "nn.log_softmax"), _softmax),
    **dict.fromkeys((f"nn.{kind}_norm" for kind in ("layer", "rms", "group", "instance")), _norm),
}
