"""Looks at the users of a sort. Growing a region and lowering it differ only in which count."""

from collections.abc import Callable, Collection

from ...codegen.errors import Cause, Unsupported
from ..graph.nodes import Node
from ..graph.views import RESHAPES
from ..region import Region, in_order

Takes = Callable[[Node], bool]
INDICES = ("int32", "int64")


def only_user(node: Node, takes: Takes, *ops: str) -> Node | None:
    """If it is one of these operators."""
    is_only = len(node.users) == 1 and not node.escapes and node.users[0].op in ops
    return node.users[0] if is_only and takes(node.users[0]) else None


def is_reshape(node: Node) -> bool:
    """To a shape that no tensor gives."""
    return node.op in RESHAPES and all(arg.op == "literal" for arg in node.args[1:])


def is_along_rows(node: Node) -> bool:
    """Whether its `axis` is the last one of its first operand."""
    rank = len(node.args[0].shape or ())
    return node.attrs.axis is not None and int(node.attrs.axis) in (-1, rank - 1) and rank > 0


def region_of(name: str, core: Collection[Node], copies: Collection[Node] = ()) -> Region:
    """Each value that is needed outside is an output."""
    nodes = in_order(core)
    outputs = [n for n in nodes if n.escapes or not n.users or any(u not in core for u in n.users)]
    return Region(name, nodes, outputs, in_order(copies))


def sort_in(region: Region) -> Node:
    if not (sorts := [node for node in region.nodes if node.op == "argsort"]):
        raise Unsupported("it has no argsort", Cause.OTHER_FORM)
    return sorts[0]


def check_outputs(region: Region, results: Collection[Node | None]) -> None:
    if any(output not in results for output in region.outputs):
        raise Unsupported("a value inside the region is also used outside it", Cause.SHARED_VALUE)
