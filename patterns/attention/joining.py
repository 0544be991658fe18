"""Joins to attention the pointwise regions in front of it, such as rotary and the cache write."""

from contextlib import suppress

from ...codegen.attention.spec import AttentionSpec
from ...codegen.errors import Unsupported
from ...codegen.expr.sizes import ONE
from ..graph.nodes import Graph
from ..pointwise.lowering import lower_pointwise
from ..region import Region, in_order, readers
from .lowering import lower_attention


def _joined(region: Region, before: Region, graph: Graph) -> Region:
    """The call keeps attention's place, so the other readers of what it stores must lie behind."""
    for user, other in (pair for output in before.outputs for pair in readers(output)):
        place = user.index if other is None else other.place
        is_inside = user in region.nodes and other and other.place == region.place
        if other is not before and not is_inside and (place or 0) <= (region.place or 0):
            raise Unsupported("what it stores is needed earlier")
    if before.core[0].segment != region.core[0].segment:
        raise Unsupported("a side effect lies between them")
    core = in_order(region.core + before.core)
    copies = in_order({*region.copies, *before.copies}.difference(core))
    both = Region(region.name, core, in_order(region.outputs + before.outputs), copies)
    both.notes, both.place = region.notes, region.place
    # A model's layers repeat their regions, which then share one spec.
    specs, key = graph.memo.setdefault("joined specs", {}), both.structure(both.inputs())
    if key not in specs:
        specs[key] = both.lowered(lower_attention).spec
    both.spec, both.lowering = specs[key], lower_attention
    return both


def with_prologue(region: Region, graph: Graph) -> tuple[Region, list[Region]]:
    """The joined region and those that it replaces, if any."""
    spec, whole, parts = region.spec, region, list[Region]()
    if region.lowering is not lower_attention or not isinstance(spec, AttentionSpec):
        return whole, parts
    owners = dict.fromkeys(node.owner for node in region.inputs()) if spec.queries == ONE else {}
    for before in owners:
        if isinstance(before, Region) and before.lowering is lower_pointwise:
            with suppress(Unsupported):
                whole = _joined(whole, before, graph)
                parts.append(before)
    return whole, parts and [region, *parts]
