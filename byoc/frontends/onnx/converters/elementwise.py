"""Operators that map elements to elements."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import ml_dtypes
import numpy as np
import onnx
from tvm.relax import op

from ....codegen.errors import Unsupported
from ...building import data_of, dtype_of, is_one, shape_of
from ..site import Site
from ..table import Flag, Numbers, Value, converts
from ..values import FP8, constant, dtype_named, is_float, type_of

_SAME_NAMES = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Round
    Sigmoid Sin Sinh Sqrt Tan Tanh"""
_UNARY = {
    **{name: getattr(op, name.lower()) for name in _SAME_NAMES.split()},
    "Neg": op.negative, "Not": op.logical_not, "BitwiseNot": op.bitwise_not, "Relu": op.nn.relu,
}  # fmt: skip
_BINARY = {
    "Add": op.add, "Sub": op.subtract, "Mul": op.multiply, "Div": op.divide,
    "And": op.logical_and, "Or": op.logical_or, "Xor": op.logical_xor, "Equal": op.equal,
    "Less": op.less, "LessOrEqual": op.less_equal, "Greater": op.greater,
    "GreaterOrEqual": op.greater_equal, "BitwiseAnd": op.bitwise_and, "BitwiseOr": op.bitwise_or,
    "BitwiseXor": op.bitwise_xor,
}  # fmt: skip


def _unary(build: Callable[..., Any], _site: Site, x: Any) -> Any:
    return build(x)


def _operands(site: Site, a: Any, b: Any, axis: int | None) -> list[Any]:
    """Until opset 7, the second operand could be aligned with any axis of the first."""
    if axis is not None:
        later = a.ty.ndim - site.axis(axis, a.ty.ndim) - b.ty.ndim
        b = site.reshape(b, [*shape_of(b), *[1] * later])
    return site.agreeing(a, b)


def _binary(
    build: Callable[..., Any], site: Site, a: Any, b: Any, *, broadcast: Flag = 0,
    axis: int | None = None,
) -> Any:  # fmt: skip
    return build(*_operands(site, a, b, axis if broadcast else None))


def _variadic(build: Callable[..., Any], site: Site, first: Any, *others: Any) -> Any:
    return functools.reduce(build, site.agreeing(first, *others))


for _name, _build in _UNARY.items():
    converts(_name)(functools.partial(_unary, _build))
for _name, _build in _BINARY.items():
    converts(_name)(functools.partial(_binary, _build))
for _name, _build in {"Min": op.minimum, "Max": op.maximum, "Sum": op.add}.items():
    converts(_name)(functools.partial(_variadic, _build))


@converts("Mean")
def _mean(site: Site, first: Any, *others: Any) -> Any:
    total = site.emit(_variadic(op.add, site, *map(site.wide, (first, *others))))
    return site.like(site.emit(total / site.like(1 + len(others), total)), first)


@converts("Pow")
def _power(site: Site, x: Any, y: Any, *, broadcast: Flag = 0, axis: int | None = None) -> Any:
    if (data := data_of(y)) is not None and dtype_of(x) != dtype_of(y):
        with np.errstate(all="ignore"):
            narrow = data.astype(dtype_of(x))
        if np.array_equal(narrow.astype("float64"), data.astype("float64")):
            y = constant(narrow)
    a, b = _operands(site, x, y, axis if broadcast else None)
    # In the base's type, an exponent could lose its fraction, its parity or its size.
    dtype = dtype_of(x) if dtype_of(x) == dtype_of(y) else "float64"
    dtype = dtype if is_float(x) or is_float(y) or dtype == dtype_of(x) else "int64"
    return site.like(site.emit(op.power(site.typed(a, dtype), site.typed(b, dtype))), x)


@converts("Mod")
def _modulo(site: Site, a: Any, b: Any, *, fmod: Flag = 0) -> Any:
    a, b = site.agreeing(a, b)
    if not is_float(a):
        return (op.mod if fmod else op.floor_mod)(a, b)
    rest, zero = site.emit(op.mod(a, b)), site.like(0, a)
    other_sign = op.where(b < zero, rest > zero, rest < zero)
    return rest if fmod else op.where(other_sign, rest + b, rest)


@converts("BitShift")
def _shift(site: Site, x: Any, count: Any, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    """A count outside the type's width shifts every bit out."""
    x, count = site.agreeing(x, count)
    zero, last = site.like(0, x), site.like(np.iinfo(dtype_of(x)).bits - 1, x)
    inside = site.emit(op.logical_and(count >= zero, count <= last))
    build = op.left_shift if direction == "LEFT" else op.right_shift
    shifted = build(x, op.where(inside, count, last))
    keeps_sign = direction == "RIGHT" and dtype_of(x).startswith("int")
    return shifted if keeps_sign else op.where(inside, shifted, zero)


@converts("Where")
def _where(site: Site, condition: Any, x: Any, y: Any) -> Any:
    return op.where(*site.agreeing(condition, x, y))


@converts("Reciprocal")
def _reciprocal(site: Site, x: Any) -> Any:
    return site.like(1, x) / x


@converts("Sign")
def _sign(site: Site, x: Any) -> Any:
    zero = site.like(0, x)
    positive = op.where(x > zero, site.like(1, x), x)
    return positive if dtype_of(x)[0] == "u" else op.where(x < zero, site.like(-1, x), positive)


@converts("IsInf")
def _is_infinite(
    site: Site, x: Any, *, detect_negative: Flag = 1, detect_positive: Flag = 1
) -> Any:
    x = site.wide(x)
    signs = op.where(
        x < site.like(0, x), *map(constant, (detect_negative > 0, detect_positive > 0))
    )
    return op.logical_and(op.isinf(x), signs)


def cast(site: Site, x: Any, dtype: str, saturate: int = 1) -> Any:
    if dtype == "bool" and dtype_of(x) != "bool":
        return site.emit(op.not_equal(x, site.like(0, x)))
    if dtype in FP8 and dtype_of(x) != dtype:
        if not saturate:
            raise Unsupported("saturate = 0 is not supported")
        largest = float(ml_dtypes.finfo(dtype).max)
        x = site.clipped(site.typed(x, "float32"), -largest, largest)
    return site.typed(x, dtype)


# `round_mode` is for a type that is refused.
@converts("Cast")
def _cast(site: Site, x: Any, *, to: int | str, saturate: Flag = 1, round_mode: str = "") -> Any:
    number = onnx.TensorProto.DataType.Value(to) if isinstance(to, str) else to
    return cast(site, x, dtype_named(number), saturate)


@converts("CastLike")
def _cast_like(
    site: Site, x: Any, other: Value, *, saturate: Flag = 1, round_mode: str = ""
) -> Any:
    return cast(site, x, type_of(other)[0], saturate)


@converts("Clip", since=11)
def _clip(site: Site, x: Any, low: Any = None, high: Any = None) -> Any:
    """A bound that is left out is the type's largest finite number."""
    limits = (ml_dtypes.finfo if is_float(x) else np.iinfo)(dtype_of(x))
    low, high = (
        constant(limit, dtype_of(x)) if bound is None else site.reshape(bound, [])
        for bound, limit in ((low, limits.min), (high, limits.max))
    )
    return op.minimum(op.maximum(x, low), high)


@converts("Clip", until=10)
def _clip_by_attributes(site: Site, x: Any, *, min: Any = None, max: Any = None) -> Any:
    return _clip(site, x, *(None if bound is None else site.like(bound, x) for bound in (min, max)))


@converts("Dropout")
def _dropout(
    site: Site, x: Any, rate: Value = None, training_mode: Numbers = None, *, ratio: float = 0.5,
    seed: int = 0, is_test: Literal[1] = 1,
) -> Any:  # fmt: skip
    if any(training_mode or ()) and (data_of(rate) is None or data_of(rate) != 0):
        raise Unsupported("it drops values at random; export the model in evaluation mode")
    return x, site.filled(shape_of(x), 1, "bool" if site.opset >= 10 else dtype_of(x))


@converts("PRelu")
def _prelu(site: Site, x: Any, slope: Any) -> Any:
    if site.opset < 7 and slope.ty.ndim == 1 < x.ty.ndim and not is_one(shape_of(slope)[0]):
        slope = site.per_channel(slope, x)
    return op.where(x < site.like(0, x), x * site.stretched(slope, shape_of(x)), x)


# Activations, which the recurrent and the fused operators also name.
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    name: functools.partial(_unary, _UNARY[name]) for name in ("Relu", "Sigmoid", "Tanh")
}


def _activation(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function computes in fp32 at least."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def widely(site: Site, x: Any, **attrs: Any) -> Any:
            return site.like(site.emit(function(site, site.wide(x), **attrs)), x)

        ACTIVATIONS[name] = converts(name)(widely)
        return widely

    return register


@_activation("Expm1")
def _expm1(site: Site, x: Any) -> Any:
    return site.exp_less_one(x)


@_activation("Log1p")
def _log1p(site: Site, x: Any) -> Any:
    return site.log_one_plus(x)


@_activation("LeakyRelu")
def _leaky_relu(_site: Site, x: Any, *, alpha: float = 0.01) -> Any:
    return op.nn.leakyrelu(x, alpha)


@_activation("Elu")
def _elu(site: Site, x: Any, *, alpha: float = 1.0) -> Any:
    return op.where(x < site.like(0, x), site.like(alpha, x) * site.exp_less_one(x), x)


@_activation("Selu")
def _selu(site: Site, x: Any, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Any:
    return site.like(gamma, x) * _elu(site, x, alpha=alpha)


@_activation("HardSigmoid")
def _hard_sigmoid(site: Site, x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return site.clipped(x * site.like(alpha, x) + site.like(beta, x), 0, 1)


@_activation("HardSwish")
def _hard_swish(site: Site, x: Any) -> Any:
    return x * _hard_sigmoid(site, x, alpha=1 / 6)


@_activation("Softplus")
def _softplus(site: Site, x: Any) -> Any:
    return op.nn.relu(x) + site.log_one_plus(site.emit(op.exp(op.negative(op.abs(x)))))


@_activation("Mish")
def _mish(site: Site, x: Any) -> Any:
    return x * op.tanh(_softplus(site, x))


@_activation("Softsign")
def _softsign(site: Site, x: Any) -> Any:
    return x / (site.like(1, x) + op.abs(x))


@_activation("ThresholdedRelu")
def _thresholded_relu(site: Site, x: Any, *, alpha: float = 1.0) -> Any:
    return op.where(x > site.like(alpha, x), x, site.like(0, x))


@converts("Gelu")
def gelu(_site: Site, x: Any, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return op.nn.gelu(x) if approximate == "none" else op.nn.gelu_tanh(x)


@converts("Shrink")
def _shrink(site: Site, x: Any, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    y = site.wide(x) if is_float(x) else site.typed(x, "float64")
    limit, shift = site.like(lambd, y), site.like(bias, y)
    above = op.where(y > limit, y - shift, site.like(0, y))
    return site.like(site.emit(op.where(y < op.negative(limit), y + shift, above)), x)
