"""Finds how far a region can grow through the elementwise operators after its anchors."""

import heapq
from collections.abc import Callable, Iterator, Sequence

from ...codegen.errors import Unsupported
from ...codegen.expr.dtypes import CODES, DTYPES, is_narrow_float
from ...codegen.expr.sizes import ONE, Size, product
from ...codegen.gemm.spec import MAX_OPERANDS
from ..conv.reading import CONVOLUTIONS
from ..gemm.lowering import operand_modes
from ..region import Lowering, Region, known_dtype, known_shape
from .elementwise import ELEMENTWISE, check_step, data_args
from .nodes import Node
from .views import VIEWS, free_chains, layout_of, under_views

_MOST_STEPS = 96
_MOST_SIDE_STEPS = 8
_PRODUCTS = ("matmul", *CONVOLUTIONS)
_READ_AS_STORED = (*_PRODUCTS, "alias", "call", "ccl.", "match_cast", "scope", "tuple")


def _obstacle(user: Node, anchor: Node) -> str | None:
    """Why a user cannot join; an empty reason is not worth a line in the report."""
    if user.op not in ELEMENTWISE or user.owner is not None or user.copied:
        return ""
    if user.segment != anchor.segment:
        return f"{user.name} is in another block, or behind a call with side effects"
    try:
        check_step(user, anchor)
    except Unsupported as reason:
        return str(reason)
    return None


def _only_widens(node: Node) -> bool:
    """Whether the next kernel would do the cast as it reads, so that half as much is stored."""
    cast = under_views(node)
    is_wider = cast.op == "astype" and is_narrow_float(str(cast.args[0].dtype))
    is_stored = node.escapes or any(user.op.startswith(_READ_AS_STORED) for user in node.users)
    return is_wider and node.dtype == "float32" and not is_stored


def epilogue_ends(anchors: Sequence[Node]) -> tuple[list[list[Node]], str]:
    """Each possible core, the largest first, and why there is no larger one.

    A core ends in the only one of its values that is used outside. Its call then takes that
    value's place, behind all that it reads, so no cycle can form.
    """
    core: list[Node] = []
    ends: list[int] = []
    users_left: dict[Node, int] = {}
    queued = set(anchors)
    operands: set[Node] = set()
    pending = sorted((anchor.index, anchor) for anchor in anchors)
    reason = ""
    while pending and len(core) < _MOST_STEPS:
        _, node = heapq.heappop(pending)
        if node not in anchors:
            operands.update(a for a in data_args(node) if a not in queued and a.scalar() is None)
        if len(operands) > MAX_OPERANDS:
            reason = f"{node.name} is not fused: an epilogue reads at most {MAX_OPERANDS} tensors"
            break
        core.append(node)
        for arg in set(node.args):
            if arg in users_left:
                users_left[arg] -= 1
                if not users_left[arg]:
                    del users_left[arg]
        if not users_left and not pending and node.op != "alias" and not _only_widens(node):
            ends.append(len(core))
        obstacles = [_obstacle(user, anchors[0]) for user in node.users]
        if node.escapes or not node.users or any(found is not None for found in obstacles):
            reason = next(filter(None, obstacles), "")
            if not reason and ends and (users_left or None in obstacles):
                reason = f"{core[ends[-1] - 1].name} is needed in more than one place"
            break
        users_left[node] = len(node.users)
        for user in node.users:
            if user not in queued:
                queued.add(user)
                heapq.heappush(pending, (user.index, user))
    return [core[:end] for end in reversed(ends)], reason


def usable_chains(
    node: Node, segment: int, attempt: Callable[[list[Node]], object]
) -> Iterator[list[Node]]:
    for chain in free_chains(node, segment):
        try:
            attempt(chain)
        except Unsupported:
            continue
        yield chain


def _epilogue_feeders(core: list[Node], n: Size, arithmetic: bool) -> list[Node]:
    """The views in front of an epilogue's operands; with `arithmetic`, cheap operators too."""
    feeders: list[Node] = []
    users = [node for node in core if node.op in ELEMENTWISE]
    of_codes = core[0].op == "matmul" and core[0].args[0].dtype in CODES
    for user in users:

        def attempt(chain: list[Node], user: Node = user) -> None:
            known_dtype(chain[-1])
            if any(map(_narrows_a_product, chain[:-1])):
                raise Unsupported("the cast belongs to another product")
            if of_codes and any(link.op == "astype" and link.users[1:] for link in chain[:-1]):
                raise Unsupported("the cast of a scale belongs to the region that quantises by it")
            layout = layout_of(chain).broadcast(known_shape(user))
            if user in core:
                operand_modes(layout, n)

        for arg in data_args(user):
            if arg not in core and arg.index >= 0:
                chain = next(usable_chains(arg, user.segment, attempt), [arg])
                feeders += chain[:-1]
                room = len(users) < len(core) + _MOST_SIDE_STEPS
                if arithmetic and room and _is_side_step(chain, user):
                    feeders.append(chain[-1])
                    users.append(chain[-1])
    return feeders


def _is_side_step(chain: list[Node], user: Node) -> bool:
    """Whether the chain ends in an elementwise operator that only `user` needs."""
    step = chain[-1]
    if step.op not in ELEMENTWISE - VIEWS or step.owner or step.segment != user.segment:
        return False
    if any(len(link.users) > 1 or link.escapes for link in chain):
        return False
    ancestors = _elementwise_ancestors(step)
    if any(map(_is_free_product, ancestors)):
        return False
    if step.shape is None or product(step.shape) in (ONE, product(known_shape(user))):
        return True
    # A vector is better left where it costs nothing: to constant folding, or to a kernel that TVM
    # runs anyway, such as the one for a batch norm's scale.
    steps = [node for node in ancestors if node.op in ELEMENTWISE and node.owner is None]
    shared = any(len(n.users) > 1 and n.op not in VIEWS and n.op != "astype" for n in steps)
    return not shared and any(n.op not in ("constant", "literal") for n in {*ancestors} - {*steps})


def _elementwise_ancestors(node: Node) -> list[Node]:
    """The node, the nearest free elementwise operators in front of it, and what those read."""
    ancestors = [node]
    for step in ancestors:
        if step.op in ELEMENTWISE and step.owner is None and len(ancestors) < 4 * _MOST_SIDE_STEPS:
            ancestors += step.args
    return ancestors


def _is_free_product(node: Node) -> bool:
    """What follows such a one belongs to its epilogue."""
    return node.op in _PRODUCTS and node.owner is None


def _narrows_a_product(link: Node) -> bool:
    """Whether it is a cast that another region should do before it stores its result."""
    if link.op != "astype":
        return False
    narrows = DTYPES[known_dtype(link)].bytes < DTYPES[known_dtype(link.args[0])].bytes
    return narrows and any(map(_is_free_product, _elementwise_ancestors(link)))


def _feeder_choices(core: list[Node], n: Size, operand_views: list[Node]) -> Iterator[list[Node]]:
    yield operand_views + _epilogue_feeders(core, n, arithmetic=True)
    yield operand_views + _epilogue_feeders(core, n, arithmetic=False)
    # A view can hide a symbolic size that the entry point needs.
    yield []


def largest_region(
    name: str,
    anchors: list[Node],
    operand_views: list[Node],
    n: Size,
    lower: Lowering,
    trunk: Sequence[Node] = (),
) -> Region:
    """The largest region that has a spec, around anchors whose results have rows of `n`.

    `trunk` are the bindings of its core that lead to the anchors.
    """
    cores, note = epilogue_ends(anchors)
    failure = Unsupported("the matmuls do not meet in one elementwise result")
    for core in cores:
        for views in _feeder_choices(core, n, operand_views):
            try:
                notes = [note] if note else []
                return Region(name, [*trunk, *core], core[-1:], views, notes).lowered(lower)
            except Unsupported as reason:
                failure = reason
        note = f"{core[-1].name} is not fused: {failure}"
    raise failure
