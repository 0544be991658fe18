"""Converters of elementwise operators, and of those that fill a tensor.

They work on their operands as these were before any broadcast, so that a mask stays as small as the
information in it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from tvm.relax import op

from .building import data_of, dtype_of, is_number, is_one, is_tensor
from .torch_values import Converter, Converters, Site, dtype_name

CONVERTERS = Converters()
_converts = CONVERTERS.register


def _pointwise(site: Site, build: Converter, operands: Sequence[Any], dtype: str) -> Any:
    result = site.emit(build(*(site.typed(site.compact(value), dtype) for value in operands)))
    return _completed(site, result)


def _completed(site: Site, result: Any) -> Any:
    result = site.cast(result)
    known = all(map(site.sizes.knows, site.node.meta["val"].shape))
    return site.broadcast(result, site.shape) if known else result


def _arithmetic(site: Site, build: Converter, *operands: Any, scales: bool = False) -> Any:
    """PyTorch does not round a number to 16 bits. That is harmless only for a factor."""

    def survives(value: Any) -> bool:
        if not isinstance(value, int | float):
            return is_tensor(value) and (value.ty.ndim > 0 or dtype_of(value) == site.dtype)
        limits = torch.finfo(getattr(torch, site.dtype))
        rounded = torch.tensor(value, dtype=torch.float64).to(getattr(torch, site.dtype)).item()
        return rounded == value or (scales and limits.tiny <= abs(value) <= limits.max)

    narrow = site.dtype != site.wide_dtype and all(map(survives, operands))
    return _pointwise(site, build, operands, site.dtype if narrow else site.wide_dtype)


def _sum_of(site: Site, build: Converter, a: Any, b: Any, alpha: Any = 1) -> Any:
    if site.dtype == "bool":
        return _pointwise(site, op.logical_or, (a, b if alpha else False), "bool")
    if not is_one(alpha):
        return _pointwise(site, lambda x, y, z: build(x, y * z), (a, b, alpha), site.wide_dtype)
    if isinstance(b, int) and b == 0 and "float" not in site.dtype:
        return site.cast(a)
    return _arithmetic(site, build, a, b)


@_converts("add.Tensor add.Scalar")
def _add(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _sum_of(site, op.add, a, b, alpha)


@_converts("sub.Tensor sub.Scalar")
def _subtract(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _sum_of(site, op.subtract, a, b, alpha)


@_converts("mul.Tensor mul.Scalar")
def _multiply(site: Site, a: Any, b: Any) -> Any:
    if site.dtype == "bool":
        return _and(site, a, b)
    return _arithmetic(site, op.multiply, a, b, scales=True)


@_converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _arithmetic(site, op.divide, a, b, scales=True)
    if "float" not in site.dtype:
        build = op.floor_divide if rounding_mode == "floor" else op.divide
        return _pointwise(site, build, (a, b), site.dtype)

    def rounded(x: Any, y: Any) -> Any:
        # A quotient just under a whole number may round up to it; the remainder knows better.
        return op.round((x - _floor_remainder(site, x, y)) / y)

    build = rounded if rounding_mode == "floor" else lambda x, y: op.trunc(x / y)
    return _pointwise(site, build, (a, b), site.wide_dtype)


def _floor_remainder(site: Site, x: Any, y: Any) -> Any:
    rest, zero = site.emit(_truncated_remainder(site, x, y)), site.typed(0, dtype_of(x))
    differs = op.not_equal(op.less(rest, zero), op.less(y, zero))
    return op.where(op.logical_and(op.not_equal(rest, zero), differs), rest + y, rest)


def _truncated_remainder(site: Site, x: Any, y: Any) -> Any:
    if "float" not in dtype_of(x):
        return op.mod(x, y)
    wide_x, wide_y = site.typed(x, "float64"), site.typed(y, "float64")
    return op.astype(wide_x - op.trunc(wide_x / wide_y) * wide_y, dtype_of(x))


@_converts("remainder.Tensor remainder.Scalar")
def _remainder(site: Site, a: Any, b: Any) -> Any:
    build = functools.partial(_floor_remainder, site) if "float" in site.dtype else op.floor_mod
    return _pointwise(site, build, (a, b), site.wide_dtype)


@_converts("fmod.Tensor fmod.Scalar")
def _fmod(site: Site, a: Any, b: Any) -> Any:
    return _pointwise(site, functools.partial(_truncated_remainder, site), (a, b), site.wide_dtype)


@_converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(site: Site, a: Any, b: Any) -> Any:
    if "float" in site.dtype:
        return _arithmetic(site, op.power, a, b)
    if isinstance(b, int) and 0 < b <= 64:
        return _pointwise(site, lambda x: functools.reduce(op.multiply, [x] * b), [a], site.dtype)
    return _pointwise(site, op.power, (a, b), site.dtype)


@_converts("bitwise_and.Tensor bitwise_and.Scalar logical_and.default")
def _and(site: Site, a: Any, b: Any) -> Any:
    if site.dtype != "bool":
        return _pointwise(site, op.bitwise_and, (a, b), site.dtype)
    for first, second in ((a, b), (b, a)):
        if (data := data_of(site.compact(first))) is not None and data.all():
            return _pointwise(site, lambda x: x, [second], "bool")
    return _pointwise(site, op.logical_and, (a, b), "bool")


def _bitwise(name: str, site: Site, *operands: Any) -> Any:
    build = getattr(op, f"{'logical' if site.dtype == 'bool' else 'bitwise'}_{name}")
    return _pointwise(site, build, operands, site.dtype)


def _compare(name: str, site: Site, a: Any, b: Any) -> Any:
    if name == "greater_equal" and isinstance(b, int) and b <= 0 and site.counting_axis(a):
        return _completed(site, site.cast(True))
    if a is b and "float" in dtype_of(a) and name not in ("less", "greater"):
        return op.isnan(a) if name == "not_equal" else is_number(a)
    examples = [getattr(arg, "meta", {"val": arg})["val"] for arg in site.node.args]
    common = torch.result_type(*(0 if isinstance(e, torch.SymInt) else e for e in examples))
    return _pointwise(site, getattr(op, name), (a, b), dtype_name(common))


def _promoting(build: Converter, site: Site, *operands: Any) -> Any:
    return _pointwise(site, build, operands, site.dtype)


for _name in ("or", "xor", "not"):
    _converts(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.default")(
        functools.partial(_bitwise, _name)
    )
for _name, _ours in {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}.items():  # fmt: skip
    _converts(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compare, _ours))
# TVM's importer does not promote the operands of these.
_PROMOTING = """maximum minimum exp log sqrt rsqrt sin cos tan tanh sinh cosh asin acos atan erf
    asinh acosh atanh atan2 sigmoid"""
for _name in _PROMOTING.split():
    CONVERTERS[f"{_name}.default"] = functools.partial(_promoting, getattr(op, _name))


@_converts("log2.default log10.default")
def _logarithm(site: Site, x: Any) -> Any:
    # In fp32, the logarithm of a power of the base could fall just short of a whole number.
    base = 2 if site.node.target.__name__ == "log2.default" else 10
    return _pointwise(site, lambda x, b: op.log(x) / op.log(b), (x, base), "float64")


@_converts("reciprocal.default")
def _reciprocal(site: Site, x: Any) -> Any:
    return _pointwise(site, op.divide, (1, x), site.dtype)


def _near_zero(site: Site, x: Any, far: Converter, curvature: float) -> Any:
    """`far`, which cancels near zero; there, the start of its series."""
    x = site.typed(x, "float64")
    small = op.less(op.abs(x), site.typed(1e-6, "float64"))
    series = x + x * x * site.typed(curvature, "float64")
    return site.emit(op.where(small, series, far(x, site.typed(1, "float64"))))


@_converts("expm1.default")
def _expm1(site: Site, x: Any) -> Any:
    return site.cast(_near_zero(site, x, lambda x, one: op.exp(x) - one, 0.5))


@_converts("log1p.default")
def _log1p(site: Site, x: Any) -> Any:
    return site.cast(_near_zero(site, x, lambda x, one: op.log(x + one), -0.5))


@_converts("elu.default")
def _elu(site: Site, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    def build(x: Any, zero: Any, one: Any, inner: Any, below: Any, above: Any) -> Any:
        return op.where(op.greater(x, zero), x * above, (op.exp(x * inner) - one) * below)

    return _pointwise(site, build, (x, 0, 1, input_scale, alpha * scale, scale), site.wide_dtype)


@_converts("where.self")
def _where(site: Site, condition: Any, a: Any, b: Any) -> Any:
    chosen = functools.partial(op.where, site.typed(site.compact(condition), "bool"))
    return _pointwise(site, chosen, (a, b), site.dtype)


@_converts("clamp.default clamp.Tensor")
def _clamp(site: Site, x: Any, min: Any = None, max: Any = None) -> Any:
    x = site.cast(x)
    for bound, build in ((min, op.maximum), (max, op.minimum)):
        if bound is not None:
            x = site.emit(build(x, site.cast(bound)))
    return x


@_converts("_to_copy.default clone.default alias.default lift_fresh_copy.default")
def _converted(site: Site, x: Any, **_placement: Any) -> Any:
    return x if dtype_of(x) == site.dtype else _pointwise(site, lambda same: same, [x], site.dtype)


@_converts("copy.default")
def _copy(site: Site, _destination: Any, source: Any, _non_blocking: bool = False) -> Any:
    return _pointwise(site, lambda same: same, [source], site.dtype)


@_converts("full.default full_like.default fill.Scalar")
def _full(site: Site, _like: Any, value: Any, **_placement: Any) -> Any:
    return site.broadcast(site.cast(value), site.shape)


@_converts("scalar_tensor.default")
def _scalar(site: Site, value: Any, **_placement: Any) -> Any:
    return site.cast(value)


@_converts("arange.start_step")
def _arange(site: Site, start: Any, _end: Any, step: Any = 1, **_placement: Any) -> Any:
    counts = site.emit(op.arange(0, site.shape[0], 1, "int64"))
    if isinstance(start, int) and start == 0 and is_one(step):
        return site.cast(counts)
    wide = "float64" if "float" in site.dtype else "int64"
    return _pointwise(site, lambda i, by, first: i * by + first, (counts, step, start), wide)
