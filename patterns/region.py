"""A set of bindings that one call replaces, and what turning one into a spec needs."""

import copy
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import tvm_ffi
from tvm import ir

from ..codegen.errors import Cause, Unsupported
from ..codegen.expr.dtypes import EPILOGUE_DTYPES
from ..codegen.expr.sizes import Shape
from ..codegen.spec import Spec, Tensor
from .graph.nodes import Node

# Gives a region's spec from its operators alone, or raises Unsupported.
Lowering: TypeAlias = Callable[["Region", "TensorTable"], Spec]


@dataclass(eq=False)
class Region:
    """`core` moves into the region; `copies`, such as views, also stay for their other users.

    `notes` say why the region is no larger. `place` is the index of the binding that its call
    replaces. Only a region that this package builds has a `spec`.
    """

    name: str
    core: list[Node]
    outputs: list[Node]
    copies: list[Node] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    spec: Spec | None = None
    lowering: Lowering | None = None  # what gave the spec
    place: int | None = None
    held: Container[Node] = ()  # constants that its spec has compiled in, as it has the scalars

    @property
    def backend(self) -> str:
        return backend_of(self.name)

    @property
    def communicates(self) -> bool:
        return any(node.communicates for node in self.core)

    @property
    def nodes(self) -> list[Node]:
        return in_order([*self.core, *self.copies])

    @property
    def operators(self) -> list[str]:
        return [node.op for node in self.nodes if node.op != "alias"]

    def inputs(self, bind_constants: bool = False, bind_scalars: bool = True) -> list[Node]:
        """In order of first use. A spec has the scalars compiled in."""
        nodes = self.nodes
        inside = set(nodes)
        found: dict[Node, None] = {}
        for node in nodes:
            for arg in node.leaves():
                kept = arg.op == "constant" and (
                    bind_constants
                    or (bind_scalars and (arg.scalar() is not None or arg in self.held))
                )
                if not (arg in inside or arg.op == "literal" or kept):
                    found[arg] = None
        return list(found)

    def structure(self, inputs: list[Node], attrs: object = None) -> Hashable:
        """Equal for regions that compute the same of `inputs`. Symbols compare by identity."""
        nodes = self.nodes
        numbers = {node: number for number, node in enumerate([*inputs, *nodes])}
        objects = [attrs, *(node.ty for node in numbers)]

        def operand(node: Node) -> Hashable:
            if node in numbers:
                return numbers[node]
            if node.op == "tuple":
                return tuple(map(operand, node.args))
            objects.append(node.value)
            return None

        wiring = tuple((node.op, *map(operand, node.args)) for node in nodes)
        for node in nodes:
            is_call = isinstance(node.value, ir.Call)
            objects.append(
                node.attrs if is_call else node.value.index if node.op == "item" else None
            )
        outputs = tuple(numbers[output] for output in self.outputs)
        return wiring, outputs, tvm_ffi.StructuralKey(tvm_ffi.Array(objects))

    def lowered(self, lower: Lowering) -> "Region":
        """The region, which has a spec from now on."""
        if self.lowering is not lower:
            self.spec, self.lowering = lower(self, TensorTable(self.inputs(), self.outputs)), lower
        return self


def backend_of(name: str) -> str:
    return name.partition(".")[0]


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(set(nodes), key=lambda node: node.index)


def readers(node: Node) -> Iterator[tuple[Node, Region | None]]:
    """The users that read a free binding from memory, each with the region in which it does."""
    for user in node.users:
        for region in (*user.copied, user.owner):
            if isinstance(region, Region) and node not in region.copies:
                yield user, region
        if user.owner is None and (not user.copied or is_stored(user)):
            yield user, None


def is_stored(node: Node) -> bool:
    return node.escapes or next(readers(node), None) is not None


def known_shape(node: Node) -> Shape:
    if node.shape is None:
        raise Unsupported(
            f"the shape of {node.name} is unknown; bind it with R.match_cast", Cause.UNKNOWN_TYPE
        )
    return node.shape


def known_dtype(node: Node) -> str:
    if node.dtype is None or node.dtype not in EPILOGUE_DTYPES:
        raise Unsupported(
            f"no kernel takes {node.name}'s dtype, {node.dtype or 'which is unknown'}", Cause.DTYPE
        )
    return node.dtype


class TensorTable:
    """The tensors of a spec. The entry point takes `inputs`, then the outputs."""

    def __init__(self, inputs: list[Node], outputs: list[Node]) -> None:
        self._arguments = {node: number for number, node in enumerate([*inputs, *outputs])}
        self._numbers: dict[Node, int] = {}
        self.tensors: list[Tensor] = []
        self.argument_count = len(inputs) + len(outputs)

    def unused(self) -> "TensorTable":
        """A table of the same arguments, in which none is entered yet."""
        table = copy.copy(self)
        table._numbers, table.tensors = {}, []
        return table

    def number(self, node: Node) -> int:
        """The number of a tensor that a kernel computes with."""
        number = self.enter(node)
        known_dtype(node)
        return number

    def enter(self, node: Node) -> int:
        """The number of a tensor of any dtype."""
        if node not in self._numbers:
            self.stand_in(node, node)
        return self._numbers[node]

    def is_argument(self, node: Node) -> bool:
        return node in self._arguments

    def computed(self, node: Node) -> int:
        """Give a number to a value that the kernel computes, and reads as if it were a tensor."""
        self._numbers[node] = len(self.tensors)
        self.tensors.append(Tensor(known_dtype(node), known_shape(node), None))
        return self._numbers[node]

    def stand_in(self, node: Node, tensor: Node) -> int:
        """Give `node` a new number, under which the entry point finds `tensor`.

        A value that the kernel computes keeps its one number.
        """
        argument = self._arguments.get(tensor)
        if argument is None and tensor.op != "constant" and tensor in self._numbers:
            return self._numbers.setdefault(node, self._numbers[tensor])
        if argument is None and tensor.op != "constant":
            raise Unsupported(f"no kernel computes {tensor.op} in front of this operator")
        data = tensor.value.value.numpy().tobytes() if argument is None else None
        self._numbers[node] = len(self.tensors)
        self.tensors.append(Tensor(str(tensor.dtype), known_shape(tensor), argument, data))
        return self._numbers[node]
