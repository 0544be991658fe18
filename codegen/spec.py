"""What every region's spec has: its tensors, and a versioned JSON form."""

import base64
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from .errors import ByocError, Cause, Unsupported
from .expr.dtypes import numpy_type
from .expr.sizes import Shape, Size, Sum
from .expr.symbols import Basis
from .floor import Demand

FORMAT_VERSION = 4
# The metadata of a field that the JSON leaves out while it is None, so older texts stay the same.
OPTIONAL = {"optional": True}
T = TypeVar("T")
# `communicates`: with the other ranks. `external`: anything else that is not in its results.
Effect = Literal["communicates", "external"]


@dataclass(frozen=True)
class Tensor:
    """An argument of the region's entry point, or a constant with its `data`."""

    dtype: str
    shape: Shape
    argument: int | None
    data: bytes | None = None

    def sizes(self, symbols: Sequence[int] = ()) -> tuple[int, ...]:
        return tuple(size.value(symbols) for size in self.shape)

    def byte_count(self, symbols: Sequence[int] = ()) -> int:
        return math.prod(self.sizes(symbols)) * numpy_type(self.dtype).itemsize


@dataclass(frozen=True)
class Spec:
    """The only thing that passes from matching to code generation.

    `argument_count` counts the outputs, which come last, and shape arguments, which go unread.
    """

    tensors: tuple[Tensor, ...]
    argument_count: int

    def symbol_sources(self) -> list[tuple[int, int, int]]:
        """For each symbol: the argument and axis whose size it is, and what to divide that by."""
        found: dict[int, tuple[int, int, int]] = {}
        for tensor in self.tensors:
            for axis, size in enumerate(tensor.shape):
                if size.degree == len(size.terms) == 1 and tensor.argument is not None:
                    found.setdefault(size.symbols[0], (tensor.argument, axis, size.factor))
        return [found[symbol] for symbol in range(len(found))]

    def arguments(self) -> dict[int, Tensor]:
        """The tensors that the entry point is given, by their positions."""
        return {t.argument: t for t in self.tensors if t.argument is not None}

    def demand(self, symbols: Sequence[int] = ()) -> Demand:
        """What no kernel can avoid at these symbol values: by default, moving each tensor once."""
        return Demand(sum(tensor.byte_count(symbols) for tensor in set(self.tensors)))

    def with_tf32(self) -> "Spec":
        """The spec for a user who lets fp32 products round their operands."""
        return self

    def in_place(self) -> Mapping[int, int]:
        """For each output that is an input written in place: the numbers of the two tensors."""
        return {}

    def workspaces(self) -> tuple[Tensor, ...]:
        """Memory that lasts for one call, and holds anything at its start."""
        return ()

    def spare_bytes(self) -> int:
        """Of a workspace that a caller may add as a last argument, to make the call faster."""
        return 0

    def effects(self) -> frozenset[Effect]:
        """A call with an effect is never dropped or merged, and keeps its place among its like."""
        return frozenset()

    def describe(self) -> str:
        """One line for the report."""
        raise NotImplementedError


def map_sizes(value: T, change: Callable[[Size], Size]) -> T:
    """A copy of a spec, or of a part of one, with every symbolic size changed."""

    def visit(part: Any) -> Any:
        if isinstance(part, Size):
            return change(part) if part.symbols else part
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            return type(part)(*(visit(getattr(part, f.name)) for f in dataclasses.fields(part)))
        return part

    return visit(value)


AnySpec = TypeVar("AnySpec", bound=Spec)


def with_readable_symbols(spec: AnySpec, signed: bool = False) -> AnySpec:
    """The spec in symbols that an entry point can each read off one tensor's shape.

    If `signed`, its sizes may hold differences, as the start of a last row does.
    """
    axes = [size for tensor in spec.tensors for size in tensor.shape if size.symbols]
    if not (axes or signed):
        return spec
    basis = Basis(axes)

    @functools.cache
    def readable(size: Size) -> Size:
        if (written := basis.written(size, signed)) is None:
            raise Unsupported(
                "a symbolic size cannot be read from the shapes of the operands",
                Cause.SYMBOLIC_SIZE,
            )
        return written

    return map_sizes(spec, readable)


def to_json(spec: Spec) -> str:
    """In the earliest format that holds it, since tuning records have this text as their keys."""
    versions = {1}

    def plain(part: Any) -> Any:
        if isinstance(part, bytes):
            return {"bytes": base64.b64encode(part).decode()}
        versions.add(getattr(part, "FIRST_FORMAT", 1))
        names = (
            field.name
            for field in dataclasses.fields(part)
            if field.init and not (field.metadata == OPTIONAL and getattr(part, field.name) is None)
        )
        return {type(part).__name__: {name: getattr(part, name) for name in names}}

    content = json.dumps(spec, default=plain, separators=(",", ":"))
    return f"[{max(versions)},{content}]"


def from_json(text: str, classes: Sequence[type]) -> Spec:
    """`classes` are the dataclasses that the spec may be made of."""
    by_name = {known.__name__: known for known in (Sum, *classes)}

    def build(part: Any) -> Any:
        if isinstance(part, list):
            return tuple(map(build, part))
        if not isinstance(part, dict):
            return part
        ((name, content),) = part.items()
        if name == "bytes":
            return base64.b64decode(content)
        return by_name[name](**{field: build(value) for field, value in content.items()})

    version, content = json.loads(text)
    if version > FORMAT_VERSION:
        raise ByocError(f"this library has regions in format {version}; update tvm-byoc to run it")
    return build(content)
