"""The `cutlass.matmul…` entries. Each matches one matmul, and grows a region around it."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from tvm.relax.dpl import is_op, wildcard

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.sizes import ONE, Size, coalesce, product, varies
from ...codegen.gemm.spec import MAX_WEIGHTS
from ...codegen.pointwise.schedule import TYPICAL_SIZE
from ...codegen.spec import Spec
from ..entry import PatternRegistryEntry
from ..graph.growth import largest_region, usable_chains
from ..graph.nodes import Graph, Node
from ..graph.views import free_chains
from ..match import Match
from ..offers import first_that_fits
from ..region import Lowering, Region, TensorTable, in_order, known_shape
from .halves import halves_of
from .lowering import side_of
from .norms import lower_matmuls, norm_before, with_norm
from .packed import expression_of, lower_packed, with_expressions

_SIBLINGS_TRIED = 6
_SHORT_RUN, _MANY_RUNS, _WIDE = 32, 64, 256
PACKED = "cutlass.matmul_packed"
_Offers = Callable[[Match], Iterator[Region]]


def _operand_views(matmul: Node) -> list[Node]:
    """The views in front of a matmul that its kernel can read through."""

    def chains(position: int) -> Iterator[list[Node]]:
        node = matmul.args[position]
        return usable_chains(node, matmul.segment, lambda chain: side_of(matmul, position, chain))

    left, right = (next(chains(position), []) for position in (0, 1))
    if left and right and left[-1].dtype != right[-1].dtype:
        # A cast can be skipped on both sides or on neither.
        left, right = (
            next((c for c in chains(i) if c[-1].dtype == matmul.args[i].dtype), []) for i in (0, 1)
        )
    if left[1:] and right and _scatters_rows(matmul, left, right):
        left = []
    return left[:-1] + right[:-1]


def _scatters_rows(matmul: Node, left: list[Node], right: list[Node]) -> bool:
    """Whether the views leave many short runs of rows, each of which would read the whole weight.

    A copy in front makes them one run.
    """
    rows, weight = side_of(matmul, 0, left), side_of(matmul, 1, right)
    if not rows.batch or varies(weight.batch) or len(coalesce((*rows.batch, *rows.extent))) < 2:
        return False
    runs, length = (product(mode.extent for mode in modes) for modes in (rows.batch, rows.extent))
    is_short = not length.symbols and length.factor <= _SHORT_RUN
    is_wide = _width(matmul).at(TYPICAL_SIZE) >= _WIDE and left[-1].dtype == left[0].dtype
    return is_short and is_wide and runs.at(TYPICAL_SIZE) >= _MANY_RUNS


def _width(matmul: Node) -> Size:
    weight = known_shape(matmul.args[1])
    return weight[-1] if len(weight) > 1 else ONE


def _largest_region(name: str, matmuls: list[Node]) -> Region:
    views = [view for node in matmuls for view in _operand_views(node)]
    return largest_region(name, matmuls, views, _width(matmuls[0]), lower_matmuls)


def _later_siblings(graph: Graph, matmul: Node) -> list[Node]:
    """The next free matmuls that read the same left tensor."""

    def source(node: Node) -> Node:
        return next(free_chains(node.args[0], node.segment))[-1]

    if "matmul siblings" not in graph.memo:
        by_source = defaultdict(list)
        for node in graph.by_op["matmul"]:
            by_source[source(node), node.segment].append(node)
        graph.memo["matmul siblings"] = {n: family for family in by_source.values() for n in family}
    family = graph.memo["matmul siblings"][matmul]
    start = bisect.bisect(family, matmul.index, key=lambda node: node.index)
    return [node for node in family[start : start + _SIBLINGS_TRIED] if node.owner is None]


def _require_plain_entry_takes(match: Match, matmuls: Iterable[Node]) -> None:
    """What a user's `cutlass.matmul` turns down must not come in through a larger region."""
    plain = [entry for entry in match.entries if entry.name == _PLAIN.name]
    for matmul in matmuls if plain and _PLAIN not in plain else ():
        if not any(match.ask(entry, matmul) for entry in plain):
            raise Unsupported(f"{_PLAIN.name} does not take {matmul.name}", Cause.OTHER_FORM)


def _alone(match: Match) -> Iterator[Region]:
    yield _largest_region(match.name, [match.root])


def _gated(match: Match) -> Iterator[Region]:
    if halves := halves_of(match.root):
        with suppress(Unsupported):
            anchors, views = in_order(halves.columns), _operand_views(match.root)
            region = largest_region(
                match.name, anchors, views, halves.width, lower_matmuls, halves.trunk
            )
            _require_plain_entry_takes(match, [match.root])
            yield region
    for sibling in _later_siblings(match.graph, match.root):
        with suppress(Unsupported):
            region = _largest_region(match.name, [match.root, sibling])
            _require_plain_entry_takes(match, [match.root, sibling])
            yield region


def _shared_input(match: Match) -> Iterator[Region]:
    name, siblings = match.name, _later_siblings(match.graph, match.root)
    if not siblings:
        return
    _require_plain_entry_takes(match, [match.root])
    first, others = _largest_region(name, [match.root]), []
    for sibling in siblings:
        with suppress(Unsupported):
            _require_plain_entry_takes(match, [sibling])
            others.append(_largest_region(name, [sibling]))
    for count in range(MAX_WEIGHTS - 1, 0, -1):
        for chosen in itertools.combinations(others, count):
            parts = [first, *chosen]
            core = [node for part in parts for node in part.core]
            views = [node for part in parts for node in part.copies]
            # Each must read nothing that another one computes.
            read = {arg for part in parts for arg in part.inputs()}
            if (
                len(set(core)) == len(core)
                and read.isdisjoint(core)
                and set(views).isdisjoint(core)
            ):
                outputs = in_order(part.outputs[0] for part in parts)
                notes = [note for part in parts for note in part.notes]
                yield Region(name, in_order(core), outputs, views, notes)


def _with_norms(match: Match, regions: Iterator[Region]) -> Iterator[Region]:
    """Each region, and ahead of it the same behind its norm, if that would be ours anyway."""
    for region in regions:
        if norm := norm_before(region):
            name = f"cutlass.{norm.op.removeprefix('nn.')}"
            if any(match.ask(entry, norm) for entry in match.entries if entry.name == name):
                with suppress(Unsupported):
                    yield with_norm(region, norm)
        yield region


def _packed(match: Match) -> Iterator[Region]:
    """The other entries' regions, with the operators that make their weights."""
    if not expression_of(match.root):
        return
    _require_plain_entry_takes(match, [match.root])
    for offers in (_gated, _shared_input, _alone):
        for region in offers(match):
            expressions = [expression_of(node) for node in region.core if node.op == "matmul"]
            if all(expressions):
                yield with_expressions(region, itertools.chain(*expressions))


def _lower_by_name(region: Region, table: TensorTable) -> Spec:
    """As the family's winner, the packed entry is also asked about the regions of users' names."""
    if region.name != PACKED:
        return lower_matmuls(region, table)
    return lower_packed(region, table)


def _entry(name: str, offers: _Offers, otherwise: str, lower: Lowering) -> PatternRegistryEntry:
    arg_patterns = {"lhs": wildcard(), "rhs": wildcard()}
    pattern = is_op("relax.matmul")(*arg_patterns.values())
    check = first_that_fits(offers, lower, otherwise)
    return PatternRegistryEntry(name, pattern, arg_patterns, check, lower=lower)


def _dense_entry(name: str, offers: _Offers, otherwise: str = "") -> PatternRegistryEntry:
    return _entry(name, lambda match: _with_norms(match, offers(match)), otherwise, lower_matmuls)


_PLAIN = _dense_entry("cutlass.matmul", _alone)
ENTRIES = (
    _PLAIN,
    _dense_entry(
        "cutlass.matmul_shared_input", _shared_input, "no other matmul can share its input"
    ),
    _dense_entry(
        "cutlass.matmul_gated", _gated, "no other matmul of its input meets it in one result"
    ),
    _entry(PACKED, _packed, "its weight is not packed", _lower_by_name),
)
