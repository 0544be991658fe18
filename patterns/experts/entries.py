"""The `cutlass.matmul_grouped` entry. It matches the look-up of the weights, and grows from it."""

from collections.abc import Iterator
from contextlib import suppress

from tvm.relax.dpl import is_op, wildcard

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.sizes import ONE, product
from ..entry import PatternRegistryEntry
from ..gemm.entries import PACKED
from ..gemm.halves import halves_of
from ..gemm.lowering import side_of
from ..gemm.packed import expression_behind, with_expressions
from ..graph.growth import largest_region, usable_chains
from ..graph.nodes import Node
from ..graph.views import VIEWS, chain_within
from ..match import Match
from ..offers import first_that_fits
from ..region import Region, in_order, known_shape
from .lowering import gather_in, lookup_of, lower_experts


def _up_to_matmul(take: Node) -> list[Node]:
    trunk = [take]
    while trunk[-1] is take or trunk[-1].op in VIEWS:
        users = trunk[-1].users
        if trunk[-1].escapes or len(users) != 1 or users[0].segment != take.segment:
            raise Unsupported("it is not only for one matmul", Cause.OTHER_FORM)
        trunk.append(users[0])
    if trunk[-1].op != "matmul" or any(node.owner or node.copied for node in trunk):
        raise Unsupported("no free matmul reads it", Cause.OTHER_FORM)
    if trunk[-1].args[1] is not trunk[-2] or known_shape(trunk[-1])[1:-1] != (ONE,):
        raise Unsupported("its matrices do not each meet one row", Cause.OTHER_FORM)
    return trunk


def _dense(match: Match) -> Iterator[Region]:
    lookup, (*trunk, matmul) = lookup_of(match.root), _up_to_matmul(match.root)

    def attempt(chain: list[Node]) -> None:
        side = side_of(matmul, 0, chain)
        if len(side.batch) > 1 or side.base.dtype != match.root.dtype:
            raise Unsupported("the rows need a copy")
        if any(mode.stride != ONE for mode in side.depth):
            raise Unsupported("the rows are not contiguous")

    views = [*lookup, *next(usable_chains(matmul.args[0], matmul.segment, attempt), [])[:-1]]
    if halves := halves_of(matmul):
        with suppress(Unsupported):
            anchors, both = in_order(halves.columns), [*trunk, *halves.trunk]
            yield largest_region(match.name, anchors, views, halves.width, lower_experts, both)
    yield largest_region(match.name, [matmul], views, known_shape(matmul)[-1], lower_experts, trunk)


def _with_gather(region: Region) -> Region:
    matmul = next(node for node in region.core if node.op == "matmul")
    take = gather_in(chain_within(matmul.args[0], region.nodes))
    if take is None or take.owner is not None:
        raise Unsupported("its rows are not gathered")
    return Region(region.name, region.core, region.outputs, [take, *region.copies], region.notes)


def _offers(match: Match) -> Iterator[Region]:
    """Each region; ahead of it, the same with its packed weights' operators or its rows' gather."""
    weights, takes_packed = match.root.args[0], any(e.name == PACKED for e in match.entries)
    for region in _dense(match):
        count = product(known_shape(weights)).factor
        if takes_packed and (steps := expression_behind(weights, count, match.root.segment)):
            try:
                yield with_expressions(region, steps).lowered(lower_experts)
            except Unsupported as reason:
                region.notes.append(f"its weights are expanded in front: {reason}")
        with suppress(Unsupported):
            yield _with_gather(region)
        yield region


_ARGS = {"weights": wildcard(), "groups": wildcard()}
ENTRIES = (
    PatternRegistryEntry(
        "cutlass.matmul_grouped",
        is_op("relax.take")(*_ARGS.values()),
        _ARGS,
        first_that_fits(_offers, lower_experts),
        lower=lower_experts,
    ),
)
