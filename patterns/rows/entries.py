"""The `cutlass.layer_norm` and `cutlass.rms_norm` entries.

A region has one norm, the elementwise operators after it, and the casts and the add before it.
"""

from collections.abc import Iterator
from contextlib import suppress

from tvm.relax.dpl import is_op, wildcard

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.sizes import Size
from ..entry import PatternRegistryEntry
from ..gemm.lowering import operand_modes
from ..graph.growth import largest_region, usable_chains
from ..graph.nodes import Node
from ..graph.views import free_chains, layout_of
from ..match import Match
from ..offers import first_that_fits
from ..region import Region, known_dtype, known_shape
from .lowering import ARGUMENTS, lower_norm, source_of, width_of
from .quantising import is_only_quantised


def _views_before(user: Node, args: list[Node], width: Size) -> list[Node]:
    """The views and casts in front of `args` that the kernel can read through."""

    def attempt(chain: list[Node]) -> None:
        known_dtype(chain[-1])
        operand_modes(layout_of(chain).broadcast(known_shape(user)), width)

    chains = (next(usable_chains(arg, user.segment, attempt), []) for arg in args)
    return [view for chain in chains for view in chain[:-1]]


def _adds_a_lookup(add: Node) -> bool:
    """TVM fuses such an add with the lookup, whose result it then never stores."""
    chains = (next(free_chains(arg, add.segment)) for arg in add.args)
    return any(c[-1].op == "take" and all(len(n.users) == 1 for n in c) for c in chains)


def _with_add(region: Region, norm: Node) -> Region:
    """The region with the add before its norm. If others read the sum too, it is an output."""
    add = source_of(norm, region.copies)
    free = add.op == "add" and add.owner is None and not add.copied
    if not free or add.segment != norm.segment or _adds_a_lookup(add):
        raise Unsupported("no add to take")
    link, shared = norm, False
    while link is not add:
        link = link.args[0]
        shared |= link.escapes or len(link.users) > 1
    copies = region.copies + _views_before(add, list(add.args), width_of(norm))
    outputs = [add] * shared + region.outputs
    return Region(region.name, [add, *region.core], outputs, copies, region.notes)


def _offers(match: Match) -> Iterator[Region]:
    norm, width = match.root, width_of(match.root)
    views = _views_before(norm, list(norm.args), width)
    region = largest_region(match.name, [norm], views, width, lower_norm)
    reduces = any(entry.name == "cutlass.reduce" for entry in match.entries)
    if reduces and is_only_quantised(region.outputs[-1], width):
        raise Unsupported("a reducing region takes it with its quantisation", Cause.OTHER_FORM)
    with suppress(Unsupported):
        yield _with_add(region, norm)
    yield region


def _entry(op: str) -> PatternRegistryEntry:
    arg_patterns = {argument: wildcard() for argument in ARGUMENTS[op]}
    pattern = is_op(f"relax.{op}")(*arg_patterns.values())
    name, check = f"cutlass.{op.removeprefix('nn.')}", first_that_fits(_offers, lower_norm)
    return PatternRegistryEntry(name, pattern, arg_patterns, check, lower=lower_norm)


ENTRIES = tuple(map(_entry, ARGUMENTS))
