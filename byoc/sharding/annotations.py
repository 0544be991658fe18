"""The plan that a body's own `annotate_sharding` calls state. The rest stays whole."""

import numpy as np
from tvm.relax.distributed import PlacementSpec

from ..codegen.collective.reductions import REDUCIBLE
from ..codegen.errors import ByocError
from ..patterns.graph.nodes import Node
from ..patterns.graph.walks import upstream
from . import rules
from .bodies import Body, can_look_up
from .cuts import even
from .plans import Cut, Pieces, Plan, can_gather, follows
from .selections import extent, shape_of
from .steps import tensors_of


def _stated(node: Node, count: int) -> Pieces | None:
    """None for a replica."""
    mesh, specs = node.attrs.device_mesh, list(node.attrs.placement.dim_specs)
    sizes, ranks = list(map(int, mesh.shape)), list(map(int, mesh.device_ids))
    about = f"annotate_sharding of {node.args[0].name}"
    if sorted(ranks) != list(range(count)):
        raise ByocError(f"{about} names the devices {ranks}, but the ranks are 0 to {count - 1}")
    if len(specs) != len(sizes):
        raise ByocError(f"{about} has {len(specs)} placements for a mesh of {len(sizes)} axes")
    replica = PlacementSpec.replica().kind
    cuts = [
        (int(s.axis), n) for s, n in zip(specs, sizes, strict=True) if s.kind != replica and n > 1
    ]
    if not cuts:
        return None
    axis, parts = cuts[0]
    if parts != count:
        raise ByocError(f"{about} needs groups of ranks; only a mesh of one axis is supported")
    if not rules.has_rule(node) or not 0 <= axis < len(shape_of(node)):
        raise ByocError(f"{about} splits axis {axis}, which its type does not show")
    if shape_of(node)[axis].symbols:
        raise ByocError(f"{about} splits axis {axis}, whose size is open; fix that size")
    if (size := extent(node, axis)) < count:
        raise ByocError(f"{about} splits an axis of {size} among {count} ranks")
    runs = even(size, count)
    return [{axis: runs[ranks.index(rank)]} for rank in range(count)]


def _cut(pieces: Pieces) -> tuple[int, Cut]:
    (axis,) = pieces[0]
    return axis, [piece[axis] for piece in pieces]


def _summed(node: Node, known: dict[Node, Pieces]) -> Cut | None:
    """The cut of a matmul or a look-up whose split operands are all cut along what it sums over."""
    if node.op == "matmul":
        inner = list(rules.inner_axes(node))
        if len({shape_of(x)[axis] for x, axis in zip(node.args, inner, strict=True)}) > 1:
            return None
    elif node.op == "take" and node.args[1] not in known and can_look_up(node):
        inner = [rules.taken_axis(node) or 0]
    else:
        return None
    cuts = [
        (axis, *_cut(known[x])) for x, axis in zip(node.args, inner, strict=False) if x in known
    ]
    is_inner = all(axis == own for axis, own, _ in cuts)
    are_equal = len({tuple(kept.tobytes() for kept in cut) for *_, cut in cuts}) == 1
    are_runs = all(kept[-1] - kept[0] < len(kept) for kept in cuts[0][2]) or node.op == "matmul"
    return cuts[0][2] if is_inner and are_equal and are_runs and node.dtype in REDUCIBLE else None


def _followed(node: Node, known: dict[Node, Pieces]) -> Pieces | None:
    """The pieces of a result that its operands' pieces give, along any of its axes."""
    source = next(x for x in tensors_of(node) if x in known)
    own, cut = _cut(known[source])
    for axis in range(len(node.shape or ())):
        old, new = extent(source, own), extent(node, axis)
        # A reshape or a repeat scales the positions.
        bounds = [(kept[0] * new // old, (kept[-1] + 1) * new // old) for kept in cut]
        pieces: Pieces = [{axis: np.arange(*run)} for run in bounds]
        is_cut = all(0 < end - start < new for start, end in bounds)
        if is_cut and can_gather(node, pieces) and follows(node, pieces, known):
            return pieces
    return None


def planned(body: Body, count: int) -> Plan:
    plan, known = Plan(count), dict[Node, Pieces]()
    for node in body.nodes:
        if node.op == rules.ANNOTATION:
            if pieces := _stated(node, count):
                known[node] = pieces
        elif rules.has_rule(node) and any(source in known for source in tensors_of(node)):
            if cut := _summed(node, known):
                plan.terms[node] = cut
            elif pieces := _followed(node, known):
                known[node] = pieces
    plan.pieces |= known
    for node, pieces in known.items():
        for user in body.users(node):
            is_kept = user in known and (
                user.op != rules.ANNOTATION or follows(user, known[user], known)
            )
            if not is_kept and user not in plan.terms:
                plan.gather(node, pieces, f"{user.name} ({user.op}) needs all of it")
        if node.escapes:
            plan.gather(node, pieces, "the caller gets it")

    def is_free(node: Node) -> bool:
        is_replica = node.op == rules.ANNOTATION and node not in known
        return not (is_replica or node in plan.terms or rules.is_state(node))

    # What only they read is computed in pieces too, back to the weights.
    plan.inside |= upstream([*known, *plan.terms], lambda n: filter(is_free, tensors_of(n)))
    plan.inside -= plan.terms.keys()
    plan.verdicts = dict.fromkeys(body.products, "as the annotations say")
    return plan
