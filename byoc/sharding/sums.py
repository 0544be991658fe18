"""Places each sum over the ranks. It is put off through linear operators if less then travels."""

from collections.abc import Container

from ..codegen.expr.sizes import product
from ..patterns.graph.nodes import Node
from ..patterns.graph.views import RESHAPES
from ..patterns.graph.walks import upstream
from ..patterns.pointwise.writes import ANY_ORDER
from . import rules
from .bodies import Body
from .plans import Plan

_TYPICAL_SIZE = 1024


def _is_zero(node: Node) -> bool:
    if node.op == "broadcast_to":
        return _is_zero(node.args[0])
    return node.op == "zeros" or node.scalar() == 0


def _is_linear(node: Node, terms: Container[Node]) -> bool:
    """In its operands among `terms`, taken together."""
    are_terms = [arg in terms for arg in node.args]
    if node.op in RESHAPES or node.op in ("permute_dims", "sum", "take", "gather_elements"):
        return are_terms[0] and not any(are_terms[1:])
    if node.op in ("add", "subtract"):
        return all(are_terms)
    if node.op == "multiply":
        return sum(are_terms) == 1
    if node.op == "where":
        return not are_terms[0] and all(x in terms or _is_zero(x) for x in node.args[1:])
    if node.op == "scatter_elements" and str(node.attrs.reduction) in ("update", "add", ANY_ORDER):
        return are_terms == [False, False, True] and _is_zero(node.args[0])
    return False


def place_sums(body: Body, plan: Plan) -> None:
    # For each value that could stay a term: the sums that make it whole, at their cheapest.
    cheapest: dict[Node, list[Node]] = {}
    open_terms: set[Node] = set()

    def cost(nodes: list[Node]) -> int:
        return sum(product(node.shape or ()).at(_TYPICAL_SIZE) for node in nodes)

    for node in body.nodes:
        if node in plan.terms:
            cheapest[node] = [node]
        elif node not in plan.inside and rules.has_rule(node) and _is_linear(node, open_terms):
            sources = dict.fromkeys(arg for arg in node.args if arg in open_terms)
            if not sources:
                continue
            earlier = [place for source in sources for place in cheapest.pop(source)]
            cheapest[node] = [node] if cost([node]) < cost(earlier) else earlier
        else:
            continue
        if len(body.users(node)) == 1 and not node.escapes and node not in plan.pieces:
            open_terms.add(node)
    plan.sums = {place for places in cheapest.values() for place in places}

    def summands(node: Node) -> list[Node]:
        return [] if node in plan.terms else [arg for arg in node.args if arg in open_terms]

    plan.unsummed = upstream(plan.sums, summands)
