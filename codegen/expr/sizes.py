"""Sizes that may be known only at run time, and strided layouts over them."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from ..errors import Cause, Unsupported


@dataclass(frozen=True, slots=True)
class Size:
    """`factor` times a product of numbered symbols; or, as a `Sum`, a sum of such terms.

    Of any size, `factor` is the largest number that is sure to divide it, and `symbols` are those
    that it depends on. So a size without symbols is static, and is its factor. Two sizes are equal
    if they are so whatever the symbols are.
    """

    factor: int
    symbols: tuple[int, ...] = ()

    @property
    def terms(self) -> tuple["Size", ...]:
        return (self,)

    @property
    def degree(self) -> int:
        """The most symbols that one of its terms multiplies."""
        return len(self.terms[0].symbols)

    def __add__(self, other: "Size") -> "Size":
        if not (self.symbols or other.symbols):
            return static(self.factor + other.factor)
        return total((self, other))

    def __sub__(self, other: "Size") -> "Size":
        return self + other * static(-1)

    def __mul__(self, other: "Size") -> "Size":
        if not (self.symbols or other.symbols):
            return static(self.factor * other.factor)
        if isinstance(self, Sum) or isinstance(other, Sum):
            return total(left * right for left in self.terms for right in other.terms)
        factor = self.factor * other.factor
        return Size(factor, tuple(sorted(self.symbols + other.symbols)) if factor else ())

    def over(self, divisor: "Size") -> "Size | None":
        """The quotient, if it is whole whatever the symbols are."""
        if not (self.symbols or divisor.symbols):
            return None if self.factor % divisor.factor else static(self.factor // divisor.factor)
        if isinstance(self, Sum) or isinstance(divisor, Sum):
            return _long_division(self, divisor)
        if self.factor % divisor.factor:
            return None
        remaining = list(self.symbols)
        for symbol in divisor.symbols:
            if symbol not in remaining:
                return None
            remaining.remove(symbol)
        return Size(self.factor // divisor.factor, tuple(remaining))

    def value(self, symbols: Sequence[int] | Mapping[int, int] = ()) -> int:
        return sum(t.factor * math.prod(symbols[s] for s in t.symbols) for t in self.terms)

    def at(self, value: int) -> int:
        """Where all symbols have this value."""
        return self.value(dict.fromkeys(self.symbols, value))

    def largest_within(self, limit: int, *free: int) -> int:
        """The largest value of the symbols `free`, from 1 on, at which the size is at most `limit`.

        The other symbols are 1, and no term may be negative.
        """

        def size_at(value: int) -> int:
            return self.value({s: value if s in free else 1 for s in self.symbols})

        return 1 + bisect.bisect(range(2, limit + 1), limit, key=size_at)

    def replaced(self, symbols: Mapping[int, "Size"]) -> "Size":
        """With these sizes in place of some of its symbols."""
        return total(
            product([Size(term.factor), *(symbols.get(s, symbol(s)) for s in term.symbols)])
            for term in self.terms
        )

    def __str__(self) -> str:
        """C++ that can stand as an operand of `*`."""
        factor = [] if self.factor == 1 and self.symbols else [str(self.factor)]
        return " * ".join([*(f"s{symbol}" for symbol in self.symbols), *factor])


@dataclass(frozen=True, slots=True)
class Sum(Size):
    """Two or more products that differ in their symbols, in the order that `total` gives them."""

    FIRST_FORMAT: ClassVar[int] = 2
    factor: int = field(init=False)
    symbols: tuple[int, ...] = field(init=False)
    products: tuple[Size, ...]

    def __post_init__(self) -> None:
        symbols = {symbol for term in self.products for symbol in term.symbols}
        object.__setattr__(self, "factor", math.gcd(*(term.factor for term in self.products)))
        object.__setattr__(self, "symbols", tuple(sorted(symbols)))

    @property
    def terms(self) -> tuple[Size, ...]:
        return self.products

    def __str__(self) -> str:
        return f"({' + '.join(map(str, self.products))})"


@functools.lru_cache(maxsize=4096)
def static(value: int) -> Size:
    """`Size(value)`, but quicker to make, and to compare within a tuple."""
    return Size(value)


ZERO, ONE = static(0), static(1)
Shape = tuple[Size, ...]


def symbol(number: int) -> Size:
    return Size(1, (number,))


def product(sizes: Iterable[Size]) -> Size:
    factor, result = 1, ONE
    for size in sizes:
        if size.symbols:
            result *= size
        else:
            factor *= size.factor
    return static(factor) if result is ONE else result * static(factor)


def total(sizes: Iterable[Size]) -> Size:
    factors: dict[tuple[int, ...], int] = defaultdict(int)
    for size in sizes:
        for term in size.terms:
            factors[term.symbols] += term.factor
    # Multiplying by a term keeps this order, so a product's first term is that of the first terms.
    order = sorted(factors, key=lambda symbols: (-len(symbols), symbols))
    terms = tuple(Size(factors[symbols], symbols) for symbols in order if factors[symbols])
    return Sum(terms) if len(terms) > 1 else terms[0] if terms else ZERO


def _long_division(rest: Size, divisor: Size) -> Size | None:
    parts = []
    while rest != ZERO:
        if (part := rest.terms[0].over(divisor.terms[0])) is None:
            return None
        parts.append(part)
        rest -= part * divisor
    # `3 - n` is no number of times `n - 3`.
    return None if parts and all(part.factor < 0 for part in parts) else total(parts)


@dataclass(frozen=True, slots=True)
class Mode:
    extent: Size
    stride: Size


Modes = tuple[Mode, ...]


def coalesce(modes: Iterable[Mode]) -> Modes:
    """The fewest modes, outermost first, that give the same offsets."""
    merged: list[Mode] = []
    for mode in modes:
        if mode.extent == ONE:
            continue
        if merged and merged[-1].stride == mode.extent * mode.stride:
            mode = Mode(merged.pop().extent * mode.extent, mode.stride)
        merged.append(mode)
    return tuple(merged)


def varies(modes: Modes) -> bool:
    return any(mode.stride != ZERO for mode in modes)


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a view's elements lie in the contiguous tensor under it.

    `modes` map the view's row-major index to an offset, so a reshape changes `shape` alone.
    """

    shape: Shape
    modes: Modes

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def contiguous(shape: Shape) -> "Layout":
        return Layout(shape, coalesce([Mode(product(shape), ONE)]))

    def axes(self) -> list[Modes]:
        """The modes of each axis."""
        pending = list(self.modes)
        axes: list[Modes] = []
        for missing in reversed(self.shape):
            taken: list[Mode] = []
            while missing != ONE:
                mode = pending.pop()
                if rest := missing.over(mode.extent):
                    taken.append(mode)
                    missing = rest
                elif rest := mode.extent.over(missing):
                    taken.append(Mode(missing, mode.stride))
                    pending.append(Mode(rest, mode.stride * missing))
                    missing = ONE
                else:
                    raise Unsupported("a reshape cuts across the axes of a strided operand")
            axes.append(tuple(reversed(taken)))
        return axes[::-1]

    def reshape(self, shape: Shape) -> "Layout":
        if product(shape) != product(self.shape):
            raise Unsupported(
                "a reshape cannot be shown to keep the number of elements", Cause.SYMBOLIC_SIZE
            )
        return Layout(shape, self.modes)

    def permute(self, order: Sequence[int]) -> "Layout":
        return _permuted(self, tuple(order))

    def broadcast(self, shape: Shape) -> "Layout":
        return self if shape == self.shape else _broadcast(self, shape)


# A model's layers repeat their views.
@functools.lru_cache(maxsize=1024)
def _permuted(layout: Layout, order: tuple[int, ...]) -> Layout:
    axes = layout.axes()
    modes = coalesce(mode for axis in order for mode in axes[axis])
    return Layout(tuple(layout.shape[axis] for axis in order), modes)


@functools.lru_cache(maxsize=1024)
def _broadcast(layout: Layout, shape: Shape) -> Layout:
    padded = Layout((ONE,) * (len(shape) - len(layout.shape)) + layout.shape, layout.modes)
    modes: list[Mode] = []
    for have, want, axis in zip(padded.shape, shape, padded.axes(), strict=True):
        if have not in (want, ONE):
            raise Unsupported(
                "two sizes of a broadcast cannot be shown to be equal", Cause.SYMBOLIC_SIZE
            )
        modes += axis if have == want else [Mode(want, ZERO)]
    return Layout(shape, coalesce(modes))
