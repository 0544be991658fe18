"""A product that is cut in two along its rows, as where gate and up share one weight."""

from typing import NamedTuple

from ...codegen.errors import Unsupported
from ...codegen.expr.sizes import Layout, Size
from ..graph.nodes import Node
from ..graph.views import RESHAPES, Window, sliced
from ..region import known_shape


class Halves(NamedTuple):
    """`trunk` leads from the matmul to the two halves. `columns` has the first of each.

    `bias` is a vector that the trunk adds to the whole product.
    """

    trunk: list[Node]
    columns: dict[Node, int]
    width: Size
    bias: Node | None


def _bias_of(matmul: Node) -> Node | None:
    if [user.op for user in matmul.users] != ["add"] or not matmul.shape:
        return None
    others = (arg for arg in matmul.users[0].args if arg is not matmul)
    return next((arg for arg in others if arg.shape == matmul.shape[-1:]), None)


def halves_of(matmul: Node) -> Halves | None:
    """None unless the halves are all that is used of the product."""
    bias = _bias_of(matmul)
    trunk = [matmul, *(matmul.users if bias else ())]
    while len(users := trunk[-1].users) == 1 and users[0].op in RESHAPES | {"split"}:
        trunk.append(users[0])
    if [user.op for user in users] not in (["item"] * 2, ["strided_slice"] * 2):
        return None
    if any(node.escapes for node in trunk):
        return None
    shape = next(node for node in reversed(trunk) if node.op != "split").shape
    weight = known_shape(matmul.args[1])
    if not shape or len(weight) < 2 or shape[-1] != weight[-1] or shape[-1].symbols:
        return None
    if bias and bias.shape != shape[-1:]:
        return None
    half, odd = divmod(shape[-1].factor, 2)
    whole = Layout.contiguous(shape)
    try:
        windows = [sliced(user, Window((), whole)) for user in users]
    except Unsupported:
        return None
    # Each is a run of columns, of every row.
    for window in windows:
        *rows, columns = window.layout.axes()
        if window.layout.shape != (*shape[:-1], Size(half)) or rows != list(whole.axes()[:-1]):
            return None
        if [mode.stride for mode in columns] != [Size(1)]:
            return None
    starts = [sum(part.factor for part in window.offset) for window in windows]
    if odd or sorted(starts) != [0, half]:
        return None
    return Halves(trunk, dict(zip(users, starts, strict=True)), Size(half), bias)
