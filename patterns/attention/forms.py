"""What attention is made of, however a graph spells it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...codegen.attention.spec import EVERY_KEY, FLOATS, Band, Causal, Guard
from ...codegen.expr.sizes import ONE, Layout, Shape, product
from ..graph.nodes import Node
from ..graph.views import RESHAPES, permutation
from ..region import known_shape
from .feeds import Feed, has_static_arguments

LONGEST_PATH = 32


class Port(NamedTuple):
    """A tensor, and how its layout becomes that of (heads..., rows, columns)."""

    node: Node
    arrange: Callable[[Layout], Layout]


class MaskUse(NamedTuple):
    """`shape` is that of the scores where they meet the mask, which is in `node`."""

    node: Node
    feed: Feed
    shape: Shape
    sum_dtype: str
    replaces: bool = False


class Steps(NamedTuple):
    """What is done to the scores ahead of the masks, where they are `scale` times the product.

    `nodes` follow `source` in order; an operator has its `bias` instead. Tensors that would be as
    large as the scores are computed along with them, unless all are to be `read`.
    """

    scale: float
    source: Node
    nodes: tuple[Node, ...] = ()
    bias: MaskUse | None = None
    read: bool = False


@dataclass
class Form:
    """Attention without the views around it. `first` is the earliest of `nodes` to compute."""

    first: Node
    nodes: list[Node]
    q: Port
    k: Port
    v: Port
    out: Port
    steps: Steps | None = None
    scale: float = 1.0
    masks: list[MaskUse] = field(default_factory=list)
    late_scale: float = 1.0
    causal: Causal = "none"
    band: Band = EVERY_KEY
    starts: tuple[Node, Node] | None = None  # of packed sequences, among queries and among keys
    sink: Node | None = None
    guard: Guard = "none"


class Leeway(NamedTuple):
    """How many masks a form may have, and whether its steps may compute what they add."""

    masks: int = 4  # some turn out to be bands or bounds, which a kernel does not count
    computes: bool = True


def keeps_order(node: Node) -> bool:
    """Whether the node has its first argument's elements, in their order."""
    if node.op == "broadcast_to":
        sizes = (product(known_shape(tensor)) for tensor in (node, node.args[0]))
        return has_static_arguments(node) and next(sizes) == next(sizes)
    if node.op == "permute_dims" and node.shape is not None:
        # An einsum moves its axes of one element about.
        axes = [axis for axis, n in zip(permutation(node), node.shape, strict=True) if n != ONE]
        return axes == sorted(axes)
    return node.op in RESHAPES and has_static_arguments(node)


def is_float_cast(node: Node) -> bool:
    return node.op == "astype" and node.dtype in FLOATS and node.args[0].dtype in FLOATS
