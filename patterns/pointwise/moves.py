"""The rules of the operators that take each element from another place."""

from collections.abc import Sequence

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.indices import (
    Given,
    Index,
    flattened,
    quotient,
    remainder,
    unflattened,
    within,
)
from ...codegen.expr.sizes import ONE, ZERO, Shape, Size, product, static, total
from ..graph.nodes import Node, listed
from ..graph.views import RESHAPES, permutation
from ..region import known_shape
from .program import Place, ProgramBuilder, Rule, broadcast_place, dtype_of, kind_of, size_of


def _reshaped(program: ProgramBuilder, place: Place, before: Shape, after: Shape) -> Place:
    if product(before) != product(after):
        raise Unsupported(
            "a reshape cannot be shown to keep the number of elements", Cause.SYMBOLIC_SIZE
        )
    if [size for size in before if size != ONE] == [size for size in after if size != ONE]:
        long = (index for index, size in zip(place.at, before, strict=True) if size != ONE)
        return place.to([Index() if size == ONE else next(long) for size in after])
    program.spans[product(after)] = None
    return place.to(unflattened(flattened(place.at, before), after))


def _reshape(program: ProgramBuilder, node: Node, place: Place) -> int:
    source = node.args[0]
    return program.value(source, _reshaped(program, place, known_shape(node), known_shape(source)))


def _permute(program: ProgramBuilder, node: Node, place: Place) -> int:
    order = permutation(node)
    return program.value(
        node.args[0], place.to([place.at[order.index(a)] for a in range(len(order))])
    )


def _start(node: Node, begin: Size, step: int, size: Size, count: Size) -> Size:
    """As in a Python slice, if that is not empty."""
    if node.attrs.assume_inbound and (begin.symbols or begin.factor >= 0):
        return begin
    if begin.symbols:
        raise Unsupported(f"{node.name} starts at an open place", Cause.SYMBOLIC_SIZE)
    if not size.symbols:
        return static(slice(begin.factor, None, step).indices(size.factor)[0])
    if step > 0 and begin.factor >= 0:
        return begin
    if step < 0 and begin.factor < 0:
        return size + begin
    if step == 1 and count == ZERO - begin:
        return size - count
    raise Unsupported(f"{node.name} starts at an open place", Cause.SYMBOLIC_SIZE)


def _slice(program: ProgramBuilder, node: Node, place: Place) -> int:
    source, *bounds = node.args
    if any(bound.op != "tuple" for bound in bounds):
        raise Unsupported("the bounds of a slice are known only at run time", Cause.RUN_TIME_VALUE)
    axes, begins = ([size_of(field) for field in bound.args] for bound in bounds[:2])
    steps = [size_of(field) for field in bounds[3].args] if len(bounds) > 3 else [ONE] * len(axes)
    shape, counts = known_shape(source), known_shape(node)
    for number, begin, step in zip(axes, begins, steps, strict=True):
        if step.symbols or step == ZERO:
            raise Unsupported(f"{node.name} has an open step", Cause.SYMBOLIC_SIZE)
        axis = number.factor % len(shape)
        start = _start(node, begin, step.factor, shape[axis], counts[axis])
        place = place.along(axis, within(place.at[axis] * step + start, shape[axis]))
    return program.value(source, place)


def _part(program: ProgramBuilder, node: Node, place: Place) -> int:
    split = node.args[0]
    if split.op != "split" or split not in program.values:
        raise Unsupported("it is no part of a split")
    shape = known_shape(split.args[0])
    axis = int(split.attrs.axis) % len(shape)
    cuts, number, own = split.attrs.indices_or_sections, node.value.index, known_shape(node)[axis]
    if not hasattr(cuts, "value"):
        # A part that starts past the end is empty, and is never read.
        starts = [0, *map(int, cuts)]
        start = static(starts[number]) if starts == sorted(starts) else None
    elif shape[axis].symbols:
        start = own * static(number) if own * static(int(cuts)) == shape[axis] else None
    else:
        start = static(-(-shape[axis].factor // int(cuts)) * number)
    if start is None:
        raise Unsupported(f"the parts of {split.name} cannot be told apart", Cause.SYMBOLIC_SIZE)
    index = within(place.at[axis] + start, shape[axis])
    return program.value(split.args[0], place.along(axis, index))


def _fields(program: ProgramBuilder, parts: Node) -> Sequence[Node]:
    if parts.op != "tuple" or not (parts.var is None or parts in program.values):
        raise Unsupported("its parts are a tuple from elsewhere")
    return parts.args


def _concatenate(program: ProgramBuilder, node: Node, place: Place) -> int:
    shape, parts = known_shape(node), _fields(program, node.args[0])
    axis, stacks = int(node.attrs.axis or 0) % len(shape), node.op == "stack"
    others = shape[:axis] + shape[axis + 1 :]
    shapes = [known_shape(part) for part in parts]
    lengths = [ONE if stacks else own[axis] for own in shapes]
    fits = all((own if stacks else own[:axis] + own[axis + 1 :]) == others for own in shapes)
    if not fits or total(lengths) != shape[axis]:
        raise Unsupported("the sizes of its parts cannot be shown to fit", Cause.SYMBOLIC_SIZE)
    program.spans[shape[axis]] = None
    value, index = None, place.at[axis]
    for part, length in zip(parts, lengths, strict=True):
        if not index.is_outside(length):
            own, guards = program.guarded(place, index, length)
            at = [*place.at[:axis], *[within(index, length)] * (not stacks), *place.at[axis + 1 :]]
            found = program.value(part, own.to(at))
            value = found if value is None else program.select(guards, found, value)
        index -= length
    return program.constant(0, dtype_of(node)) if value is None else value


def _checked(program: ProgramBuilder, node: Node, place: Place, step: int, axis: int) -> Index:
    size = known_shape(node.args[0])[axis]
    known = "" if size.symbols else f", of size {size}"
    message = f"{node.op}: an index is out of range for axis {axis}{known}"
    return program.checked(step, place, size, message)


def folded_in(
    program: ProgramBuilder, node: Node, place: Place, step: int, axis: int, mode: str
) -> Index:
    """An index that may lie past the ends. An open size may be too small for any."""
    size, add = known_shape(node.args[0])[axis], program.add
    last = program.index(size - ONE)
    if mode in ("clip", "replicate"):
        step = add("maximum", "int64", add("minimum", "int64", step, last), program.index(ZERO))
    elif mode in ("wrap", "circular"):
        step = add("floor_mod", "int64", step, program.index(size))
    else:
        for _ in range(2):
            step = add("subtract", "int64", last, add("abs", "int64", step))
    if size.symbols or (mode == "reflect" and max(node.attrs.pad_width) >= size.factor):
        return _checked(program, node, place, step, axis)
    return Index.of(Given(step, size))


def _pad(program: ProgramBuilder, node: Node, place: Place) -> int:
    widths, mode = list(map(int, listed(node.attrs.pad_width))), str(node.attrs.pad_mode)
    tests: tuple = ()
    for axis, size in enumerate(known_shape(node.args[0])):
        if not any(own := widths[2 * axis : 2 * axis + 2]):
            continue
        program.spans[known_shape(node)[axis]] = None
        if mode in ("reflect", "replicate", "circular"):
            before = program.index(static(own[0]))
            step = program.add("subtract", "int64", program.index(place.at[axis]), before)
            place = place.along(axis, folded_in(program, node, place, step, axis, mode))
            continue
        index = place.at[axis] - static(own[0])
        place, guards = program.guarded(place, index, size)
        place, tests = place.along(axis, within(index, size)), tests + guards
    padding = program.number(node.attrs.pad_value, dtype_of(node))
    return program.select(tests, program.value(node.args[0], place), padding)


def _flip(program: ProgramBuilder, node: Node, place: Place) -> int:
    shape = known_shape(node)
    axis = int(node.attrs.axis) % len(shape)
    return program.value(
        node.args[0], place.along(axis, Index() + (shape[axis] - ONE) - place.at[axis])
    )


def _repeat(program: ProgramBuilder, node: Node, place: Place) -> int:
    shape, times = known_shape(node.args[0]), int(node.attrs.repeats)
    if times < 1:
        raise Unsupported("it repeats nothing")
    program.spans[product(known_shape(node))] = None
    if node.attrs.axis is None:
        at = unflattened(quotient(place.at[0], static(times)), shape)
        return program.value(node.args[0], place.to(at))
    axis = int(node.attrs.axis) % len(shape)
    index = within(quotient(place.at[axis], static(times)), shape[axis])
    return program.value(node.args[0], place.along(axis, index))


def _tile(program: ProgramBuilder, node: Node, place: Place) -> int:
    shape = known_shape(node.args[0])
    program.spans[product(known_shape(node))] = None
    pairs = zip(place.at[len(place.at) - len(shape) :], shape, strict=True)
    return program.value(node.args[0], place.to([remainder(*pair) for pair in pairs]))


def _pixel_shuffle(program: ProgramBuilder, node: Node, place: Place) -> int:
    side, (*batch, channel, y, x) = static(int(node.attrs.upscale_factor)), place.at
    program.spans[product(known_shape(node))] = None
    channel = (channel * side + remainder(y, side)) * side + remainder(x, side)
    at = (*batch, channel, quotient(y, side), quotient(x, side))
    return program.value(node.args[0], place.to(list(map(within, at, known_shape(node.args[0])))))


def _row(program: ProgramBuilder, node: Node, place: Place, step: int, axis: int) -> Index:
    """Where a gather reads its table, for the index that `step` gives."""
    size, mode = known_shape(node.args[0])[axis], str(getattr(node.attrs, "mode", "fast"))
    given = program.steps[step]
    if given.op == "constant" and not size.symbols and 0 <= given.value < size.factor:
        return Index((), static(int(given.value)))
    if mode == "nan":
        raise Unsupported("no kernel gives a NaN for an index out of range")
    if mode == "fast":
        return _checked(program, node, place, step, axis)
    return folded_in(program, node, place, step, axis, mode)


def indices_at(program: ProgramBuilder, node: Node, place: Place) -> int:
    if node.op == "literal":
        return program.literal(node, "int64")
    if kind_of(node) not in ("int", "long"):
        raise Unsupported(f"{node.name} holds no integers", Cause.DTYPE)
    return program.cast(program.value(node, place), "int64")


def _take(program: ProgramBuilder, node: Node, place: Place) -> int:
    table, indices = node.args
    rank = len(known_shape(table))
    axis = int(node.attrs.axis or 0) % rank
    end = axis + len(place.at) - rank + 1
    row = _row(
        program, node, place, indices_at(program, indices, place.to(place.at[axis:end])), axis
    )
    return program.value(table, place.to([*place.at[:axis], row, *place.at[end:]]))


def _gather(program: ProgramBuilder, node: Node, place: Place) -> int:
    table, indices = node.args
    shape = known_shape(table)
    axis = int(node.attrs.axis) % len(shape)
    if not all(place.at[a].is_within(size) for a, size in enumerate(shape) if a != axis):
        raise Unsupported("its indices cannot be shown to fit the table", Cause.SYMBOLIC_SIZE)
    row = _row(program, node, place, indices_at(program, indices, place), axis)
    return program.value(table, place.along(axis, row))


def _index_tensor(program: ProgramBuilder, node: Node, place: Place) -> int:
    table, given = node.args[0], _fields(program, node.args[1])
    rank = len(place.at) - len(known_shape(table)) + len(given)
    outer, rows = known_shape(node)[:rank], []
    for axis, indices in enumerate(given):
        own = broadcast_place(place.to(place.at[:rank]), known_shape(indices), outer)
        rows.append(_row(program, node, place, indices_at(program, indices, own), axis))
    return program.value(table, place.to([*rows, *place.at[rank:]]))


def checks_indices(node: Node) -> bool:
    return node.op in GATHERS and getattr(node.attrs, "mode", "fast") == "fast"


GATHERS = frozenset({"take", "gather_elements", "index_tensor"})
# These may leave elements of their first argument unread.
PARTIAL = GATHERS | {"strided_slice", "split"}
RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("concat", "stack"), _concatenate),
    "broadcast_to": lambda program, node, place: program.broadcast(node.args[0], node, place),
    "flip": _flip,
    "gather_elements": _gather,
    "index_tensor": _index_tensor,
    "item": _part,
    "nn.pad": _pad,
    "nn.pixel_shuffle": _pixel_shuffle,
    "permute_dims": _permute,
    "repeat": _repeat,
    "strided_slice": _slice,
    "take": _take,
    "tile": _tile,
}
