"""PyTorch's symbolic sizes, as SymPy's expressions and as TVM's.

Only `Sizes` imports TVM, which a build from the cache does without.
"""

import functools
import math
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from ...codegen.errors import Unsupported

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SOME_SIZE = 7


def example(node: Any) -> Any:
    return node.meta.get("val")


def expression(size: Any) -> Any:
    """A number or one of PyTorch's symbolic scalars, in SymPy."""
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size, strict=True)


def as_number(value: Any) -> Any:
    """Python's number for an expression without symbols."""
    if isinstance(value, sympy.logic.boolalg.BooleanAtom):
        return bool(value)
    return int(value) if value.is_Integer else float(value)


def settled(scalar: Any) -> Any:
    """A symbolic scalar that can have one value only becomes that number."""
    if isinstance(scalar, SYMBOLIC) and not (value := expression(scalar)).free_symbols:
        return scalar.node.pytype(as_number(value))
    return scalar


def example_size(size: Any) -> int:
    """Its value in the example, read without a guard on it."""
    if isinstance(size, int):
        return size
    value, known = expression(size), size.node.shape_env.backed_var_to_val
    return int(value.xreplace({s: known.get(s, _SOME_SIZE) for s in value.free_symbols}))


def symbols_of(example: Any) -> set[Any]:
    """Of the scalars, and of the shapes of the tensors, in a node's example value."""
    found: set[Any] = set()
    for leaf in pytree.tree_leaves(example):
        for size in leaf.shape if torch.is_tensor(leaf) else [leaf]:
            if isinstance(size, SYMBOLIC):
                found |= expression(size).free_symbols
    return found


def solved(size: Any, known: Container[Any]) -> tuple[Any, int, Any] | None:
    """`symbol, step, rest`, if the expression is `symbol * step + rest` in one unknown symbol."""
    unknown = [symbol for symbol in size.free_symbols if symbol not in known]
    if len(unknown) != 1:
        return None
    step = size.coeff(unknown[0])
    rest = size - step * unknown[0]
    return (unknown[0], int(step), rest) if step.is_Integer and not rest.has(*unknown) else None


def values_of_symbols(sizes: Mapping[Any, int]) -> dict[Any, Any]:
    """From the values of expressions. Raises Unsupported if the symbols can have none."""
    values: dict[Any, Any] = {}
    for size in sorted(sizes, key=lambda size: len(size.free_symbols)):
        if solution := solved(size, values):
            symbol, step, rest = solution
            values[symbol] = (sympy.Integer(sizes[size]) - rest.xreplace(values)) // step
    for size, number in sizes.items():
        if size.xreplace(values) != number or any(values[s] < 0 for s in size.free_symbols):
            raise Unsupported(f"a size that the model has as {size} cannot be {number}")
    return values


def as_function(value: Any, symbols: list[Any]) -> Callable[..., Any]:
    """Computes the expression from Python's numbers, or from PyTorch's symbolic ones."""
    return sympy.lambdify(symbols, value, [{"math": math, "torch": torch}], PythonPrinter())


class Sizes:
    """The symbols of one Relax function, each with the TVM expression that stands for it."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}
        self.conditions: list[Any] = []  # under which the symbols have whole values

    def define(self, size: Any, name: str) -> Any:
        """The size of an axis, which may be the one to give a symbol its value."""
        from tvm import ir, tirx

        if not self.knows(size):
            if (solution := solved(expression(size), self._known)) is None:
                raise Unsupported(f"nothing gives the symbols of the size {size} their values")
            symbol, step, rest = solution
            variable = ir.Var(name, "int64")
            multiple = variable - self._translated(rest)
            self.conditions.append(tirx.EQ(multiple % step, tirx.IntImm("int64", 0)))
            self._known[symbol] = multiple // step
            self._known[expression(size)] = variable
        return self(size)

    def knows(self, size: Any) -> bool:
        return isinstance(size, int) or expression(size).free_symbols <= self._known.keys()

    def __call__(self, size: Any) -> Any:
        """A Python number if the size is static, and else an expression."""
        if isinstance(size, int):
            return size
        value = expression(size)
        return self._translated(value) if value.free_symbols else as_number(value)

    def _translated(self, size: Any) -> Any:
        from tvm import tirx

        from .size_operators import BINARY, UNARY

        if size in self._known:
            return self._known[size]
        if size.is_Symbol:
            raise Unsupported("it needs a number that depends on the values in a tensor")
        if size.is_Integer:
            return tirx.IntImm("int64", int(size))
        if size.is_Float:
            return tirx.FloatImm("float64", float(size))
        kind, args = type(size).__name__, list(map(self._translated, size.args))
        if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            return functools.reduce(operator.mul, args[:1] * int(size.args[1]))
        if kind in UNARY:
            return UNARY[kind](*args)
        if kind not in BINARY:
            raise Unsupported(f"TVM has no size like {size}")
        return functools.reduce(BINARY[kind], args)
