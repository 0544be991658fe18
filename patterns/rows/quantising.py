"""Recognises rows that are quantised on the fly, each by a scale from its own extremes."""

from ...codegen.expr.dtypes import CODES
from ...codegen.expr.sizes import Size, product
from ..graph.nodes import Node
from ..graph.views import RESHAPES
from ..pointwise import arithmetic

_EXTREMES = ("max", "min")
_STEPS = arithmetic.RULES.keys() | RESHAPES | {*_EXTREMES}
_MOST_STEPS = 48


def is_only_quantised(rows: Node, width: Size) -> bool:
    """Whether nothing but that needs the rows, so that they need not be stored."""
    count, found = product(rows.shape or ()), [rows]
    for node in found:
        is_whole = product(node.shape or ()) == count
        if is_whole and node.dtype in CODES:
            continue
        steps = [
            user
            for user in node.users
            if user.op in _STEPS and user.shape and not user.owner and user.segment == rows.segment
        ]
        if len(found) > _MOST_STEPS or (is_whole and (node.escapes or steps != node.users)):
            return False
        found += (step for step in steps if step not in found)
    extremes = [product(node.shape or ()) * width for node in found if node.op in _EXTREMES]
    has_codes = any(node.dtype in CODES for node in found)
    return has_codes and set(extremes) == {count}
