"""The `cutlass.top_k` and `cutlass.counting_sort` entries. Both start from an `argsort`."""

from collections.abc import Callable, Iterator

from tvm.relax.dpl import is_op, wildcard

from ...codegen.errors import Cause, Unsupported
from ..entry import PatternRegistryEntry
from ..graph.nodes import Node
from ..match import Match
from ..offers import first_that_fits
from ..pointwise.needs import Needs
from ..region import Lowering, Region
from . import counting_sort, top_k
from .users import Takes

Regions = Callable[[str, Node, Takes], Iterator[Region]]


def _entry(name: str, regions: Regions, lower: Lowering) -> PatternRegistryEntry:
    def offers(match: Match) -> Iterator[Region]:
        order, memo = match.root, match.graph.memo
        # The pointwise entries' own must wait until all others have chosen.
        if "constants" not in memo:
            memo["constants"] = Needs(match.graph).constant
        if order in memo["constants"]:
            raise Unsupported("it is folded", Cause.OTHER_FORM)

        def is_free(node: Node) -> bool:
            return node.owner is None and not node.copied and node.segment == order.segment

        return regions(match.name, order, is_free)

    args = {"data": wildcard()}
    pattern = is_op("relax.argsort")(*args.values())
    return PatternRegistryEntry(name, pattern, args, first_that_fits(offers, lower), lower=lower)


ENTRIES = (
    _entry("cutlass.top_k", top_k.regions, top_k.lower),
    _entry("cutlass.counting_sort", counting_sort.regions, counting_sort.lower),
)
