"""The `cutlass.reduce` and `cutlass.pointwise` entries: they take what other families leave."""

from collections.abc import Sequence
from typing import cast

from tvm.relax.dpl import CallPattern, DFPattern, TupleGetItemPattern, is_op

from ...codegen.errors import Cause, Unsupported
from ...codegen.pointwise.spec import PointwiseSpec
from ..entry import PatternRegistryEntry
from ..graph.nodes import Node
from ..match import Match, Rejection
from ..region import Region, is_stored
from . import writes
from .growth import GLUE, ends_behind, grown, is_computable
from .lowering import REDUCING, RULES, lower_pointwise, only_reshapes
from .needs import Needs
from .siblings import with_siblings

_ROOTS = RULES.keys() - REDUCING.keys() - {"alias"} | {writes.WRITE}
_NO_KERNEL = Rejection("it needs no kernel of its own", Cause.OTHER_FORM)


def _either(patterns: Sequence[DFPattern]) -> DFPattern:
    half = len(patterns) // 2
    return _either(patterns[:half]) | _either(patterns[half:]) if half else patterns[0]


def _calls(names: Sequence[str]) -> DFPattern:
    return CallPattern(
        _either([is_op(f"relax.{name}") for name in names]), [], varg_default_wildcard=True
    )


def _pointwise(match: Match) -> Region | Rejection:
    needs = Needs.of(match.graph)

    def alone(root: Node) -> Region | None:
        if root in needs.constant or not is_stored(root) or needs.is_work_on_weights(root):
            return None
        if root.op == writes.WRITE:
            writes.check(root)
            return grown(match.name, root, match.graph, False, writes.kept_out(root))
        region = grown(match.name, root, match.graph, reduces=False)
        if not only_reshapes(cast(PointwiseSpec, region.spec)):
            return region
        # Moves that cancel are one copy here, and would be two if the last were left to TVM.
        earlier = (node for node in region.nodes if node is not root and node.op not in GLUE)
        last = grown(match.name, root, match.graph, reduces=False, without=earlier)
        return None if only_reshapes(cast(PointwiseSpec, last.spec)) else region

    def sibling(root: Node) -> Region | None:
        return (
            alone(root)
            if root.op in _ROOTS and (root.op == writes.WRITE or is_computable(root))
            else None
        )

    region = alone(match.root)
    return with_siblings(region, match.graph, sibling) if region else _NO_KERNEL


def _reduce(match: Match) -> Region | Rejection:
    anchor, needs = match.root, Needs.of(match.graph)
    if anchor in needs.constant or not is_stored(anchor):
        return _NO_KERNEL
    for end in ends_behind(anchor):
        try:
            if anchor in (region := grown(match.name, end, match.graph, reduces=True)).core:
                return region
        except Unsupported:
            if end is anchor:
                raise
    raise AssertionError("a region holds its own result")


_PLAIN = sorted(_ROOTS - {"item"})
_PATTERNS = {
    "cutlass.pointwise": (_calls(_PLAIN) | TupleGetItemPattern(_calls(["split"])), _pointwise),
    "cutlass.reduce": (_calls(sorted(REDUCING)), _reduce),
}
ENTRIES = tuple(
    PatternRegistryEntry(name, pattern, {}, check, lower=lower_pointwise, backward=True)
    for name, (pattern, check) in _PATTERNS.items()
)
