"""What an attention kernel can skip in front of an operand: views, slices, casts and constants."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ...codegen.attention.spec import FLOATS
from ...codegen.errors import Unsupported
from ...codegen.expr.scalars import convert
from ...codegen.expr.sizes import ONE, Layout, Size, product
from ..graph.elementwise import OF_FLOATS, computed
from ..graph.nodes import Node
from ..graph.views import VIEWS, Window, layout_of, sliced
from ..region import known_shape

# Whether a binding may become part of the region.
Usable = Callable[[Node], bool]
Role = Literal["scaled", "plain", "mask"]

_LONGEST_CHAIN = 24
_DEEPEST_CONSTANT = 8
_REPEATS = ("repeat", "tile")
_UNIFORM_DTYPES = (*FLOATS, "bool")
_FILLED = {"zeros": 0.0, "zeros_like": 0.0, "ones": 1.0, "ones_like": 1.0}


class Uniform(NamedTuple):
    """The value of all elements of a tensor, and the bindings that compute it."""

    value: float
    nodes: tuple[Node, ...] = ()


def has_static_arguments(node: Node) -> bool:
    """Whether the shape that the operator takes, if any, is written in place."""
    position = {"reshape": 1, "broadcast_to": 1, "full": 0, "zeros": 0, "ones": 0}.get(node.op)
    return position is None or node.args[position].op == "literal"


def uniform(node: Node, usable: Usable, depth: int = _DEEPEST_CONSTANT) -> Uniform | None:
    if (value := node.scalar()) is not None:
        return Uniform(value)
    if not (
        depth and usable(node) and has_static_arguments(node) and node.dtype in _UNIFORM_DTYPES
    ):
        return None
    if node.op in _FILLED:
        return Uniform(_FILLED[node.op], (node,))
    if computes := node.op in OF_FLOATS and node.dtype in FLOATS:
        args = node.args
    elif node.op in ("full", "full_like"):
        args = node.args[1:]
    elif node.op in VIEWS or node.op == "astype":
        args = node.args[:1]
    else:
        return None
    parts = []
    for arg in args:
        if (part := uniform(arg, usable, depth - 1)) is None:
            return None
        parts.append(part)
    values = [np.float64(part.value) for part in parts]
    with np.errstate(all="ignore"):
        result = computed(node, *values) if computes else values[0]
        rounded = float(convert(result, str(node.dtype)).item())
    return Uniform(rounded, (node, *(inner for part in parts for inner in part.nodes)))


def scaling(node: Node, usable: Usable) -> tuple[Node, Uniform] | None:
    """The operand and the factor, if the node multiplies or divides by a positive constant."""
    for position in {"multiply": (1, 0), "divide": (1,)}.get(node.op, ()):
        constant = uniform(node.args[position], usable)
        if constant is not None and 0 < constant.value < np.inf:
            factor = constant.value if node.op == "multiply" else 1 / constant.value
            return node.args[1 - position], constant._replace(value=factor)
    return None


def is_fill(value: float) -> bool:
    """Whether a boolean mask can carry the value."""
    return value < np.inf


def _repeated(node: Node, layout: Layout) -> Layout:
    """`repeat` copies each element along an axis, and `tile` the whole axis."""
    shape = known_shape(node)
    if node.op == "repeat" and node.attrs.axis is None:
        layout = layout.reshape((product(layout.shape),))
    single, copies = list[Size](), list[Size]()
    for size, whole in zip(
        (ONE,) * (len(shape) - len(layout.shape)) + layout.shape, shape, strict=True
    ):
        if (times := whole.over(size)) is None:
            raise Unsupported(f"no stride reads the copies in {node.name}")
        single += (size, ONE) if node.op == "repeat" else (ONE, size)
        copies += (size, times) if node.op == "repeat" else (times, size)
    return layout.reshape(tuple(single)).broadcast(tuple(copies)).reshape(shape)


@dataclass(frozen=True)
class Feed:
    """An operand as read from the end of `chain`, by a region that holds `nodes`.

    The operand is `factor` times that tensor; or, with a `fill`, that value where the tensor equals
    `drops_on` and zero elsewhere.
    """

    chain: tuple[Node, ...]
    nodes: tuple[Node, ...] = ()
    factor: float = 1.0
    fill: float | None = None
    drops_on: bool = False

    @property
    def base(self) -> Node:
        return self.chain[-1]

    def window(self, of_base: Window | None = None) -> Window:
        window = of_base or Window((), Layout.contiguous(known_shape(self.base)))
        for node, source in zip(self.chain[-2::-1], self.chain[::-1], strict=False):
            if node.op in ("item", "strided_slice", "take"):
                window = sliced(node, window)
            elif node.op in _REPEATS:
                window = window._replace(layout=_repeated(node, window.layout))
            elif node.op in VIEWS:
                window = window._replace(layout=layout_of([node, source], window.layout))
            else:
                window = window._replace(layout=window.layout.broadcast(known_shape(node)))
        return window

    def through(self, source: Node, *also: Node) -> "Feed":
        chain, nodes = (*self.chain, source), (*self.nodes, self.base, *also)
        return Feed(chain, nodes, self.factor, self.fill, self.drops_on)

    def _through_mask(self, usable: Usable) -> "Feed | None":
        node = self.base
        if node.op == "logical_not" and node.args[0].dtype == "bool":
            return replace(self.through(node.args[0]), drops_on=not self.drops_on)
        if node.op != "where" or self.fill is not None:
            return None
        if_true, if_false = (uniform(arg, usable) for arg in node.args[1:])
        if if_true is None or if_false is None or 0 not in (if_true.value, if_false.value):
            return None
        fill = if_true.value + if_false.value
        longer = self.through(node.args[0], *if_true.nodes, *if_false.nodes)
        return replace(longer, fill=fill, drops_on=if_true.value != 0) if is_fill(fill) else None

    def longer(self, role: Role, usable: Usable) -> "Feed | None":
        node = self.base
        if not usable(node):
            return None
        if node.op in VIEWS or node.op in ("strided_slice", "take", *_REPEATS):
            return self.through(node.args[0])
        if node.op == "item" and (split := node.args[0]).op == "split" and usable(split):
            return self.through(split.args[0], split)
        if node.op == "astype":
            source = node.args[0]
            widens = node.dtype == "float32" and source.dtype in FLOATS
            return self.through(source) if widens or source.dtype == node.dtype else None
        if role == "scaled" and (found := scaling(node, usable)):
            source, factor = found
            return replace(self.through(source, *factor.nodes), factor=self.factor * factor.value)
        return self._through_mask(usable) if role == "mask" else None


def feeds(start: Feed, role: Role, usable: Usable) -> list[Feed]:
    """Each way to read an operand; the one that skips most comes first."""
    found = [start]
    while len(found) < _LONGEST_CHAIN and (longer := found[-1].longer(role, usable)):
        found.append(longer)
    return found[::-1]
