"""A scatter that overwrites: a region's last step, which stores into its operand in place."""

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.indices import Axis, flattened
from ...codegen.expr.sizes import ONE, ZERO
from ..graph.nodes import Graph, Node
from ..graph.views import VIEWS
from ..region import known_shape
from .moves import indices_at
from .program import ProgramBuilder, whole_place

WRITE = "scatter_elements"
# As its `reduction`: it overwrites, and where indices repeat, any of the updates may stay.
ANY_ORDER = "any"


def _axis(node: Node) -> int:
    return int(node.attrs.axis) % len(known_shape(node))


def check(node: Node) -> None:
    """Threads write in no order."""
    reduction, (data, indices, _) = str(node.attrs.reduction), node.args
    is_single = reduction == "update" and known_shape(indices)[_axis(node)] == ONE
    if reduction != ANY_ORDER and not is_single:
        raise Unsupported("its updates must be applied in their order")
    if data.op == "constant" and data.scalar() is not None:
        raise Unsupported("it writes to a single constant")


def kept_out(node: Node) -> list[Node]:
    """The tensor that it writes, and what reads that. Read inside, it would have to be copied."""
    views = [node.args[0]]
    while views[0].op in VIEWS:
        views.insert(0, views[0].args[0])
    found = dict.fromkeys(views)
    for view in views:
        fresh = [user for user in view.users if user not in found and user is not node]
        found |= dict.fromkeys(fresh)
        views += (user for user in fresh if user.op in (*VIEWS, "strided_slice"))
    return list(found)


def deadlines(graph: Graph) -> dict[Node, int]:
    """The readers of a tensor that is later written, each with the index of that write."""
    if "deadlines" not in graph.memo:
        graph.memo["deadlines"] = {
            reader: write.index
            for write in reversed(graph.by_op.get(WRITE, ()))
            for reader in kept_out(write)
            if reader.index < write.index and reader.op not in VIEWS
        }
    return graph.memo["deadlines"]


def store(program: ProgramBuilder, node: Node) -> list[Axis]:
    """Adds its steps, and gives the axes that they run over."""
    _, indices, updates = node.args
    shape, axis = known_shape(node), _axis(node)
    axes, place = whole_place(known_shape(indices))
    bounds = [*enumerate(known_shape(updates)), *(p for p in enumerate(shape) if p[0] != axis)]
    if not all(place.at[other].is_within(size) for other, size in bounds):
        raise Unsupported("its indices cannot be shown to fit", Cause.SYMBOLIC_SIZE)
    given = indices_at(program, indices, place)
    is_negative = program.add("less", "bool", given, program.index(ZERO))
    from_the_end = program.add("add", "int64", given, program.index(shape[axis]))
    known = "" if shape[axis].symbols else f", of size {shape[axis]}"
    row = program.checked(
        program.add("select", "int64", is_negative, from_the_end, given),
        place,
        shape[axis],
        f"{WRITE}: an index is out of range for axis {axis}{known}",
    )
    index = flattened(place.along(axis, row).at, shape)
    program.stored(node, program.value(updates, place), index)
    return axes
