"""What a conversion to 16 bits takes for granted of weights whose values come later, from a file.

The library records these ranges, and a file beyond them is refused. A weight that is beyond its
range in the model itself has none: all that it affects stays in fp32, whatever its values.
"""

from collections.abc import Iterator

import ml_dtypes

from ..codegen.expr.sizes import ONE
from ..patterns.graph.nodes import Node
from .precision import FAR, LINEAR, MOVES, NORMS, SUMS, Expected


def _readers(weight: Node) -> Iterator[tuple[Node, Node]]:
    """Each binding that computes with it, and the view that this reads."""
    views = [weight]
    for view in views:
        for user in view.users:
            if user.op not in MOVES:
                yield user, view
            elif user not in views:
                views.append(user)


def _is_product(node: Node) -> bool:
    while node.op in MOVES and node.op not in ("concat", "stack", "tuple"):
        node = node.args[0]
    return node.op in LINEAR


def expected_of(weight: Node, dtype: str) -> Expected:
    limits, readers = ml_dtypes.finfo(dtype), list(_readers(weight))
    kinds = {reader.op for reader, _ in readers}
    if kinds <= {"nn.batch_norm", "shape_of"}:
        return Expected(None)
    if dtype != "float16" or kinds <= NORMS:
        return Expected((0.0, float(limits.max)), fits=True)
    if (axes := sum(size != ONE for size in weight.shape or ())) > 1:
        return Expected((float(limits.smallest_normal), float(limits.max)), fits=True)
    if kinds <= SUMS:
        # Beside a product, the loss of a tiny bias does not show.
        others = (arg for reader, view in readers for arg in reader.args if arg is not view)
        return Expected((0.0, FAR), fits=all(map(_is_product, others)))
    return Expected((1 / FAR, FAR), fits=bool(axes), scales=True)
