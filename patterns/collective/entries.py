"""The `nccl.*` entries: a collective alone, in a group, or joined with a matmul."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm.relax.dpl import CallPattern, ExternFuncPattern, is_op, wildcard

from ...codegen.errors import Cause, Unsupported
from ...codegen.gemm.packed.spec import PackedSpec
from ...codegen.gemm.spec import GemmSpec
from ..entry import PatternRegistryEntry
from ..graph.elementwise import ELEMENTWISE
from ..graph.nodes import BUILDER_PREFIX, TRANSFERS, Node
from ..graph.views import VIEWS
from ..match import Match
from ..offers import first_that_fits
from ..region import Region, in_order
from .lowering import (
    BUILDER_FIELDS,
    TVM_OPERATORS,
    checked_collective,
    lower_collectives,
    source_of,
)

_KINDS = tuple({**TVM_OPERATORS, **BUILDER_FIELDS})
_TRANSFER_KINDS = ("send", "recv")
_MOST_NODES_SEARCHED = 96


def _pattern(kinds: Iterable[str], data: Any) -> Any:
    patterns = []
    for kind in kinds:
        if kind in TVM_OPERATORS:
            patterns.append(is_op(f"relax.{TVM_OPERATORS[kind]}")(data))
        if kind in BUILDER_FIELDS:
            callee = ExternFuncPattern(BUILDER_PREFIX + kind)
            args = [data] * (kind != "recv") + [wildcard() for _ in BUILDER_FIELDS[kind]]
            for given in (args, [*args, wildcard()]):  # without and with a channel
                call = is_op("relax.call_pure_packed")(callee, *given)
                patterns.append(CallPattern(callee, given) if kind in _TRANSFER_KINDS else call)
    return functools.reduce(operator.or_, patterns)


def _alone(match: Match) -> Iterator[Region]:
    yield Region(match.name, [match.root], [match.root])


def _independent_run(first: Node) -> list[Node]:
    """The collectives from `first` on that one call can run: behind all inputs, ahead of all uses.

    Transfers stay apart from the others, since only some ranks take part in them.
    """
    run: list[Node] = []
    last_input, first_use = -1, float("inf")
    node: Node | None = first
    while node and node.owner is None and node.segment == first.segment:
        try:
            if checked_collective(node).channel != checked_collective(first).channel:
                break
        except Unsupported:
            break
        last_input = max([last_input, *(arg.ready_at for arg in node.args)])
        first_use = min([first_use, *(user.reads_at for user in node.users)])
        places = (member.index for member in (node, *reversed(run)))
        dependent = any(arg in run for arg in node.args)
        if dependent or not any(last_input < place < first_use for place in places):
            break
        run.append(node)
        node = node.next_collective
    return run


def _group(match: Match) -> Iterator[Region]:
    run = _independent_run(match.root)
    for end in range(len(run), 1, -1):
        members = run[:end]
        # Transfers in one direction need no group, and in one they would have to wait for a peer
        # that works between them.
        if match.root.op not in TRANSFERS or len({node.op for node in members}) > 1:
            yield Region(match.name, members, members)


def _gemm_regions(match: Match, product: Node) -> Iterator[Region]:
    """What the partition's other entries offer at a matmul, the best first."""
    for entry in match.entries:
        region = match.ask(entry, product)
        if isinstance(region, Region) and isinstance(region.spec, PackedSpec):
            return  # a dense kernel would need its weights expanded
        if isinstance(region, Region) and isinstance(region.spec, GemmSpec):
            yield region


def _nearby_matmuls(start: Node, upstream: bool) -> list[Node]:
    """The free matmuls that only elementwise operators, or downstream views, part from `start`."""
    passable = ELEMENTWISE if upstream else VIEWS | {"astype"}
    reached = list(start.args if upstream else start.users)
    for node in reached:
        if node.op in passable and node.owner is None and len(reached) < _MOST_NODES_SEARCHED:
            reached += node.args if upstream else node.users
    return in_order(n for n in reached if n.op == "matmul" and n.owner is None)


def _reduction(match: Match) -> Iterator[Region]:
    """What follows the reduction stays outside: a bias may differ from rank to rank."""
    root, partial = match.root, source_of(match.root)
    for product in _nearby_matmuls(root, upstream=True):
        for gemm in _gemm_regions(match, product):
            if partial and gemm.outputs == [partial]:
                if partial.escapes or partial.users != [root]:
                    raise Unsupported(
                        f"{partial.name} is needed in more than one place", Cause.SHARED_VALUE
                    )
                yield Region(match.name, [*gemm.core, root], [root], gemm.copies)


def _gather(match: Match) -> Iterator[Region]:
    root, enclosed = match.root, False
    for product in _nearby_matmuls(root, upstream=False)[:1]:
        gemms = list(_gemm_regions(match, product))
        for gemm in gemms:
            gathered = [root]
            for view in in_order(gemm.copies):
                if any(arg in gathered for arg in view.args):
                    gathered.append(view)
            core = in_order([*gathered, *gemm.core])
            if not any(node.escapes or set(node.users) - set(core) for node in gathered):
                copies = [view for view in gemm.copies if view not in gathered]
                enclosed = True
                yield Region(match.name, core, gemm.outputs, copies, gemm.notes)
        if gemms and not enclosed:
            raise Unsupported(f"{root.name} is needed in more than one place", Cause.SHARED_VALUE)


def _entry(
    name: str,
    kinds: Sequence[str],
    offers: Callable[[Match], Iterator[Region]],
    otherwise: str = "",
) -> PatternRegistryEntry:
    data, check = wildcard(), first_that_fits(offers, lower_collectives, otherwise)
    arg_patterns = {} if set(kinds) == {"recv"} else {"data": data}
    return PatternRegistryEntry(
        f"nccl.{name}", _pattern(kinds, data), arg_patterns, check, lower=lower_collectives
    )


_NO_GROUP, _NO_MATMUL = "no other collective can run with it", "no matmul region can join it"
ENTRIES = (
    *(_entry(kind, [kind], _alone) for kind in _KINDS),
    _entry("group", [kind for kind in _KINDS if kind not in _TRANSFER_KINDS], _group, _NO_GROUP),
    _entry("exchange", _TRANSFER_KINDS, _group, _NO_GROUP),
    _entry("all_gather_matmul", ["all_gather"], _gather, _NO_MATMUL),
    _entry("matmul_reduce_scatter", ["reduce_scatter"], _reduction, _NO_MATMUL),
    _entry("matmul_all_reduce", ["all_reduce"], _reduction, _NO_MATMUL),
)
