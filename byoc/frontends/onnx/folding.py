"""ONNX computes shapes with tensors. Those are worked out here, so that no shape is lost."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator
from tvm import tirx

from ..building import shape_of
from ..sizes import as_expr, cancelled, choice, equal, greatest, holds, is_static, least, unequal
from .site import Site
from .values import (
    SIZE_TYPES,
    Symbolic,
    constant,
    dtype_named,
    elements_of,
    known,
    small_data,
    type_of,
)

Convert = Callable[[Sequence[Any]], Any]  # the node's converter, on other inputs

# They move the elements of their first input, or for `Concat` of all.
MOVES = {"Concat", "Flatten", "Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
COMPUTES = {
    "Abs", "Add", "And", "Ceil", "Div", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less",
    "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Sqrt",
    "Sub", "Where",
}  # fmt: skip
_FIRST_OPSET = 7  # earlier ones broadcast by other rules


def _quotient(site: Site, a: Any, b: Any) -> Any:
    if not site.knows(b >= 0):
        return None
    site.check(b > 0, "it divides by zero")
    above, below = cancelled([a], [b])
    below = greatest(below, 1)  # it may be computed before the check
    if site.knows(above >= 0):
        return above // below
    return tirx.truncdiv(as_expr(above), as_expr(below))


def _rest(site: Site, a: Any, b: Any) -> Any:
    return a % b if site.knows(a >= 0) and holds(b > 0) else None


def _test(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: choice(compare(a, b), 1, 0)


def _where(chosen: Any, a: Any, b: Any) -> Any:
    return choice(unequal(chosen, 0), a, b)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul,
    "Neg": operator.neg, "Abs": lambda a: greatest(a, -a), "Where": _where,
    "Min": lambda *sizes: functools.reduce(least, sizes),
    "Max": lambda *sizes: functools.reduce(greatest, sizes),
}  # fmt: skip
_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": _test(equal), "Less": _test(operator.lt), "LessOrEqual": _test(operator.le),
    "Greater": _test(operator.gt), "GreaterOrEqual": _test(operator.ge),
    "And": least, "Or": greatest, "Not": lambda a: 1 - a,
}  # fmt: skip


def _evaluated(node: Any, opset: int, arrays: Sequence[Any]) -> np.ndarray:
    feeds = {f"input{at}": array for at, array in enumerate(arrays)}
    single = type(node)(op_type=node.op_type, attribute=node.attribute, input=feeds, output=["y"])
    with np.errstate(all="ignore"):
        return np.asarray(ReferenceEvaluator(single, opsets={"": opset}).run(None, feeds)[0])


def _moved(inputs: Sequence[Any], move: Callable[..., np.ndarray]) -> Any:
    dtype = type_of(inputs[0])[0]
    if not any(isinstance(value, Symbolic) for value in inputs):
        return constant(move(*map(small_data, inputs)), dtype)
    parts = [elements_of(value) for value in inputs]
    result = np.asarray(move(*parts), object)
    return known(list(result.flat), result.shape, dtype)


def _rearranged(
    site: Site, name: str, inputs: Sequence[Any], attrs: Mapping[str, Any], convert: Convert
) -> Any:
    """The converter checks the node, and tells the result's shape."""
    moved = inputs if name == "Concat" else inputs[:1]
    if any(isinstance(value, Symbolic) for value in inputs[len(moved) :]):
        return None
    blanks = [constant(np.zeros(type_of(value)[1]), type_of(value)[0]) for value in moved]
    shape = shape_of(site.emit(convert([*blanks, *inputs[len(moved) :]])))
    moves: dict[str, Any] = {
        "Concat": lambda *parts: np.concatenate(
            [p for p in parts if p.size] or parts, attrs.get("axis", 1)
        ),
        "Gather": lambda x: x.take(site.numbers(inputs[1]), attrs.get("axis", 0)).reshape(shape),
        "Transpose": lambda x: x.transpose(attrs.get("perm")),
    }
    return _moved(moved, moves.get(name, lambda x: x.reshape(shape)))


def _computed(site: Site, name: str, inputs: Sequence[Any]) -> Any:
    divisions = {"Div": functools.partial(_quotient, site), "Mod": functools.partial(_rest, site)}
    rule = (_ON_SIZES | _TESTS | divisions).get(name)
    arrays: list[Any] = [elements_of(value) for value in inputs]
    if rule is None or any(array is None for array in arrays):
        return None
    spread = np.broadcast_arrays(*arrays)
    groups = zip(*(array.flat for array in spread), strict=True)
    sizes = [rule(*group) for group in groups]
    if any(size is None for size in sizes):
        return None
    return known(sizes, spread[0].shape, "bool" if name in _TESTS else type_of(inputs[-1])[0])


def _cast(value: Any, dtype: str) -> Any:
    if isinstance(value, Symbolic) and dtype in SIZE_TYPES:
        sizes = [_where(size, 1, 0) if dtype == "bool" else size for size in value.elements.flat]
        return known(sizes, value.elements.shape, dtype)
    if (data := small_data(value)) is not None and not dtype.startswith("float8"):
        with np.errstate(all="ignore"):
            return constant(data.astype(dtype))
    return None


def folded(
    site: Site, node: Any, inputs: Sequence[Any], attrs: Mapping[str, Any], convert: Convert
) -> Any:
    """The result of a standard operator on small known tensors, or None if it cannot be told."""
    name, opset = node.op_type, site.opset
    is_known = [isinstance(x, Symbolic) or small_data(x) is not None for x in inputs]
    if name == "CastLike" and is_known[0]:
        return _cast(inputs[0], type_of(inputs[1])[0])
    if not (inputs and all(is_known)) or (name in COMPUTES and opset < _FIRST_OPSET):
        return None
    if name == "Cast" and is_static(attrs["to"]):
        return _cast(inputs[0], dtype_named(attrs["to"]))
    if name in MOVES:
        return _rearranged(site, name, inputs, attrs, convert)
    if any(isinstance(value, Symbolic) for value in inputs):
        return _computed(site, name, inputs)
    return (
        constant(_evaluated(node, opset, list(map(small_data, inputs))))
        if name in COMPUTES
        else None
    )
