"""A top-k: the first columns of an `argsort` of short rows, and the values that they name.

The region also takes a softmax in front, the division of the values by their sum, and the
elementwise steps behind those.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.dtypes import DTYPES
from ...codegen.expr.sizes import Layout, product
from ...codegen.routing.spec import MOST_TAKEN, WARP, WIDEST_ROW, TopKSpec
from ...codegen.spec import with_readable_symbols
from ..graph.elementwise import lower_epilogue
from ..graph.growth import epilogue_ends
from ..graph.nodes import Node, listed
from ..graph.walks import upstream
from ..region import Region, TensorTable, in_order, known_dtype, known_shape
from ..rows.lowering import widens
from .users import INDICES, Takes, check_outputs, is_along_rows, only_user, region_of, sort_in


class _Parts(NamedTuple):
    front: list[Node]  # a cast and a softmax, if it has them
    scores: Node
    indices: Node
    values: list[Node]  # the look-up; then their sum and the quotient, if it has those


def check_rows(data: Node, k: int) -> None:
    width = known_shape(data)[-1]
    if width.symbols or width.factor > WIDEST_ROW or k > MOST_TAKEN:
        why = f"a top-k takes up to {MOST_TAKEN} from rows of a static size up to {WIDEST_ROW}"
        raise Unsupported(why, Cause.TOO_LARGE)
    if DTYPES[known_dtype(data)].computes_as == "bool":
        raise Unsupported("a top-k takes no bools", Cause.DTYPE)


def _first_columns(order: Node, takes: Takes) -> Node:
    cut, shape = only_user(order, takes, "strided_slice"), known_shape(order)
    if cut is None or cut.shape is None or cut.shape[-1].symbols:
        return order
    axes, starts, _, *steps = ([x.scalar() for x in arg.args] for arg in cut.args[1:])
    is_first = axes in ([-1], [len(shape) - 1]) and starts == [0] and steps in ([], [[1]])
    return cut if is_first else order


def _normalisation(values: Node, takes: Takes) -> list[Node]:
    if [user.op for user in values.users] != ["sum", "divide"] or values.escapes:
        return []
    total, quotient = values.users
    shape = known_shape(values)
    axes = [] if total.attrs.axis is None else list(map(int, listed(total.attrs.axis)))
    is_by_row = axes in ([-1], [len(shape) - 1]) and total.attrs.keepdims
    divides = only_user(total, takes, "divide") and list(quotient.args) == [values, total]
    fits = values.dtype == "float32" and shape[-1].factor <= WARP
    return [total, quotient] if is_by_row and divides and fits and takes(total) else []


def _parts(order: Node, takes: Takes) -> _Parts:
    if not is_along_rows(order) or order.dtype not in INDICES:
        raise Unsupported("a top-k is along the last axis, in int32 or int64", Cause.AXES)
    data, indices = order.args[0], _first_columns(order, takes)
    check_rows(data, known_shape(indices)[-1].factor)
    gathers = (user for user in indices.users if user.op == "gather_elements" and takes(user))
    values = [n for n in gathers if list(n.args) == [data, indices] and is_along_rows(n)][:1]
    readers, front = {order, *values}, list[Node]()

    def joins(node: Node) -> bool:
        return takes(node) and not node.escapes and readers.issuperset(node.users)

    if data.op == "nn.softmax" and data.dtype == "float32" and is_along_rows(data) and joins(data):
        readers, front, data = {data}, [data], data.args[0]
    if widens(data) and joins(data):
        front, data = [data, *front], data.args[0]
    return _Parts(front, data, indices, values and values + _normalisation(values[0], takes))


def regions(name: str, order: Node, takes: Takes) -> Iterator[Region]:
    parts = _parts(order, takes)
    core = {*parts.front, order, parts.indices, *parts.values}
    for steps in epilogue_ends(parts.values[-1:])[0]:
        yield region_of(name, {*core, *steps})
    yield region_of(name, core)


def _no_tensors(node: Node, _layout: Layout) -> int:
    raise Unsupported(f"the steps behind a top-k cannot read {node.name}")


def lower(region: Region, table: TensorTable) -> TopKSpec:
    order, inside = sort_in(region), set(region.nodes)
    front, scores, indices, values = _parts(order, inside.__contains__)
    steps = in_order(inside - {*front, order, indices, *values})
    result = [*values, *steps][-1] if values else None
    check_outputs(region, [indices, result])
    if not upstream(values[-1:], lambda n: inside.intersection(n.users)).issuperset(steps):
        raise Unsupported("it has operators that do not follow the values", Cause.OTHER_FORM)
    epilogue = lower_epilogue(values[-1:], steps, inside, _no_tensors) if values else ()
    *rows, width = known_shape(order.args[0])
    source = table.number(scores)
    stored = [table.enter(n) if n and n in region.outputs else None for n in (indices, result)]
    spec = TopKSpec(
        tuple(table.tensors),
        table.argument_count,
        rows=product(rows),
        width=width.factor,
        k=known_shape(indices)[-1].factor,
        descending=bool(order.attrs.descending),
        scores=source,
        softmax=any(node.op == "nn.softmax" for node in front),
        indices=stored[0],
        values=stored[1],
        normalised=len(values) > 1,
        epilogue=epilogue,
    )
    return with_readable_symbols(spec)
