"""What each of SymPy's operators on sizes is in TVM."""

import operator
from collections.abc import Callable
from typing import Any

from tvm import tirx


def _as_float(value: Any) -> Any:
    return tirx.Cast("float64", value)


def _as_integer(value: Any) -> Any:
    return tirx.Cast("int64", value)


BINARY: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": tirx.floordiv, "CleanDiv": tirx.floordiv,
    "Mod": tirx.floormod, "PythonMod": tirx.floormod, "Min": tirx.min, "Max": tirx.max,
    "Equality": tirx.EQ, "Unequality": tirx.NE, "StrictLessThan": tirx.LT, "LessThan": tirx.LE,
    "StrictGreaterThan": tirx.GT, "GreaterThan": tirx.GE, "And": tirx.And, "Or": tirx.Or,
    "IntTrueDiv": lambda a, b: _as_float(a) / _as_float(b), "FloatTrueDiv": operator.truediv,
}  # fmt: skip
UNARY: dict[str, Callable[..., Any]] = {
    "Not": tirx.Not, "Identity": lambda same: same, "ToFloat": _as_float, "TruncToInt": _as_integer,
    "FloorToInt": lambda x: _as_integer(tirx.floor(x)),
    "CeilToInt": lambda x: _as_integer(tirx.ceil(x)),
}  # fmt: skip
