"""Converters of elementwise operators, and of those that fill a tensor.

They work on their operands as these were before any broadcast, so that a mask stays as small as the
information in it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from tvm.relax import op

from ....codegen.errors import Unsupported
from ...building import data_of, dtype_of, is_one, is_tensor
from .site import Build, Call, Site, converts, dtype_name

_FP8_ROUNDS_TO_LARGEST = 464
_STAND_INS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _same(value: Any) -> Any:
    return value


def _operand(site: Site, value: Any, dtype: str) -> Any:
    return site.typed(site.conformed(site.compact(value), site.shape), dtype)


def _pointwise(site: Site, build: Build, operands: Sequence[Any], dtype: str) -> Any:
    result = site.emit(build(*(_operand(site, value, dtype) for value in operands)))
    return site.broadcast(site.cast(result), site.shape)


def _arithmetic(site: Site, build: Build, *operands: Any, scales: bool = False) -> Any:
    """PyTorch does not round a number to 16 bits before it computes with it.

    A factor in front of a smooth function may be rounded all the same, which keeps a spelled-out
    GELU or attention in the form that regions know.
    """

    def survives(value: Any) -> bool:
        if not isinstance(value, int | float):
            return is_tensor(value) and (value.ty.ndim > 0 or dtype_of(value) == site.dtype)
        limits = ml_dtypes.finfo(site.dtype)
        if not float(limits.tiny) <= abs(value) <= float(limits.max):
            return value == 0 or math.isinf(value)
        return float(np.asarray(value).astype(site.dtype)) == value or (
            scales and site.call.smoothed
        )

    narrow = site.dtype != site.wide_dtype and all(map(survives, operands))
    return _pointwise(site, build, operands, site.dtype if narrow else site.wide_dtype)


def _sum_of(site: Site, build: Build, a: Any, b: Any, alpha: Any = 1) -> Any:
    if site.dtype == "bool":
        return _pointwise(site, op.logical_or, (a, b if alpha else False), "bool")
    if not is_one(alpha):
        return _pointwise(site, lambda x, y, z: build(x, y * z), (a, b, alpha), site.wide_dtype)
    if isinstance(b, int) and b == 0 and "float" not in site.dtype:
        return site.cast(a)
    return _arithmetic(site, build, a, b)


@converts("add.Tensor add.Scalar prims.add")
def _add(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _sum_of(site, op.add, a, b, alpha)


@converts("sub.Tensor sub.Scalar prims.sub")
def _subtract(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _sum_of(site, op.subtract, a, b, alpha)


@converts("rsub.Tensor rsub.Scalar")
def _subtract_from(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _sum_of(site, op.subtract, b, a, alpha)


@converts("mul.Tensor mul.Scalar prims.mul")
def _multiply(site: Site, a: Any, b: Any) -> Any:
    if site.dtype == "bool":
        return _and(site, a, b)
    return _arithmetic(site, op.multiply, a, b, scales=True)


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode prims.div")
def _divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _pointwise(site, op.floor_divide, (a, b), site.wide_dtype)
    if "float" not in site.dtype:
        return _pointwise(site, op.divide, (a, b), site.dtype)
    if rounding_mode is None:
        return _arithmetic(site, op.divide, a, b, scales=True)
    # Between two 16-bit tensors, PyTorch rounds the quotient before it cuts it.
    exact = all(is_tensor(x) and x.ty.ndim for x in (a, b))
    dtype = site.dtype if exact else site.wide_dtype
    return _pointwise(site, lambda x, y: op.trunc(x / y), (a, b), dtype)


converts("floor_divide floor_divide.Scalar")(functools.partial(_divide, rounding_mode="floor"))


@converts("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor prims.remainder")
def _remainder(site: Site, a: Any, b: Any) -> Any:
    return _pointwise(site, op.floor_mod, (a, b), site.dtype)


@converts("fmod.Tensor fmod.Scalar prims.fmod")
def _fmod(site: Site, a: Any, b: Any) -> Any:
    return _pointwise(site, op.mod, (a, b), site.dtype)


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar prims.pow")
def _power(site: Site, a: Any, b: Any) -> Any:
    if site.dtype == "bool":
        raise Unsupported("TVM has no powers of bools")
    if isinstance(b, float) and abs(b) == 0.5:
        return _pointwise(site, op.sqrt if b > 0 else op.rsqrt, [a], site.dtype)
    if "float" in site.dtype:
        return _arithmetic(site, op.power, a, b)
    if isinstance(b, int) and 0 < b <= 64:
        return _pointwise(site, lambda x: functools.reduce(op.multiply, [x] * b), [a], site.dtype)
    return _pointwise(site, op.power, (a, b), site.dtype)


@converts("bitwise_and.Tensor bitwise_and.Scalar logical_and prims.bitwise_and")
def _and(site: Site, a: Any, b: Any) -> Any:
    if site.dtype != "bool":
        return _pointwise(site, op.bitwise_and, (a, b), site.dtype)
    for first, second in ((a, b), (b, a)):
        if (data := data_of(site.compact(first))) is not None and data.all():
            return _pointwise(site, _same, [second], "bool")
    return _pointwise(site, op.logical_and, (a, b), "bool")


def _bitwise(name: str, site: Site, *operands: Any) -> Any:
    build = getattr(op, f"{'logical' if site.dtype == 'bool' else 'bitwise'}_{name}")
    return _pointwise(site, build, operands, site.dtype)


def _shift(shift: Build, site: Site, a: Any, b: Any) -> Any:
    """A count that is negative or past the width shifts every bit out."""

    def build(x: Any, count: Any, zero: Any, one: Any, last: Any) -> Any:
        inside = op.logical_and(count >= zero, count <= last)
        shifted = shift(x, op.where(inside, count, last))
        return op.where(inside, shifted, shift(shifted, one))

    if "int" not in site.dtype:
        raise Unsupported("TVM shifts only integers")
    return _pointwise(site, build, (a, b, 0, 1, np.iinfo(site.dtype).bits - 1), site.dtype)


def _compare(name: str, site: Site, a: Any, b: Any) -> Any:
    if name == "greater_equal" and isinstance(b, int) and b <= 0 and site.counting_axis(a):
        return _pointwise(site, _same, [True], "bool")
    common = torch.result_type(*(_STAND_INS.get(type(arg), arg) for arg in site.call.args))
    return _pointwise(site, getattr(op, name), (a, b), dtype_name(common))


def _promoting(build: Build, site: Site, *operands: Any) -> Any:
    return _pointwise(site, build, operands, site.dtype)


def _to_whole_number(build: Build, site: Site, x: Any) -> Any:
    return _pointwise(site, build if "float" in site.dtype else _same, [x], site.dtype)


def _classify(build: Build, site: Site, x: Any) -> Any:
    if "float" not in dtype_of(x):
        return _pointwise(site, _same, [build is op.isfinite], "bool")
    return _pointwise(site, build, [x], dtype_of(x))


for _name in ("or", "xor"):
    converts(
        f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar logical_{_name} prims.bitwise_{_name}"
    )(functools.partial(_bitwise, _name))
converts("bitwise_not logical_not prims.bitwise_not")(functools.partial(_bitwise, "not"))
for _side, _build in (("left", op.left_shift), ("right", op.right_shift)):
    _old, _new = f"__{_side[0]}shift__", f"bitwise_{_side}_shift"
    converts(f"{_old}.Scalar {_old}.Tensor {_new}.Tensor {_new}.Tensor_Scalar")(
        functools.partial(_shift, _build)
    )
for _name, _ours in {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}.items():  # fmt: skip
    converts(f"{_name}.Tensor {_name}.Scalar prims.{_name}")(functools.partial(_compare, _ours))
_FUNCTIONS = """maximum minimum exp log sqrt rsqrt sin cos tan tanh sinh cosh asin acos atan erf
    asinh acosh atanh atan2"""
for _name in _FUNCTIONS.split():
    converts(f"{_name} prims.{_name}")(functools.partial(_promoting, getattr(op, _name)))
for _name, _build in {
    "sigmoid": op.sigmoid, "silu": op.nn.silu, "relu": op.nn.relu, "neg prims.neg": op.negative,
}.items():  # fmt: skip
    converts(_name)(functools.partial(_promoting, _build))
for _name in ("floor", "ceil", "round", "trunc"):
    converts(f"{_name} prims.{_name}")(functools.partial(_to_whole_number, getattr(op, _name)))
for _name, _build in {"isnan": op.isnan, "isinf": op.isinf, "prims.isfinite": op.isfinite}.items():
    converts(_name)(functools.partial(_classify, _build))


@converts("abs prims.abs")
def _magnitude(site: Site, x: Any) -> Any:
    return x if site.dtype in ("bool", "uint8") else _pointwise(site, op.abs, [x], site.dtype)


@converts("sign sgn prims.sign")
def _sign(site: Site, x: Any) -> Any:
    def build(x: Any, zero: Any, one: Any, minus_one: Any) -> Any:
        return op.where(x > zero, one, op.where(x < zero, minus_one, zero))

    return x if site.dtype == "bool" else _pointwise(site, build, (x, 0, 1, -1), site.dtype)


@converts("fmin fmax prims.fmin prims.fmax")
def _extreme_number(site: Site, a: Any, b: Any) -> Any:
    extreme = op.minimum if site.name == "fmin" else op.maximum

    def of_numbers(x: Any, y: Any) -> Any:
        return op.where(op.isnan(x), y, op.where(op.isnan(y), x, extreme(x, y)))

    return _pointwise(site, of_numbers if "float" in site.dtype else extreme, (a, b), site.dtype)


@converts("gelu")
def _gelu(site: Site, x: Any, approximate: str = "none") -> Any:
    return op.nn.gelu(x) if approximate == "none" else op.nn.gelu_tanh(x)


@converts("log2 log10 prims.log2 prims.log10")
def _logarithm(site: Site, x: Any) -> Any:
    if site.dtype == "float64":
        site.prefer_pytorch("a quotient of logarithms would miss whole numbers")
    # In fp32, the logarithm of a power of the base could fall just short of a whole number.
    base = int(site.name.removeprefix("log"))
    return _pointwise(site, lambda x, b: op.log(x) / op.log(b), (x, base), "float64")


@converts("exp2 prims.exp2")
def _power_of_two(site: Site, x: Any) -> Any:
    return _pointwise(site, op.power, (2, x), site.wide_dtype)


@converts("reciprocal prims.reciprocal")
def _reciprocal(site: Site, x: Any) -> Any:
    return _pointwise(site, op.divide, (1, x), site.dtype)


@converts("expm1 prims.expm1")
def _expm1(site: Site, x: Any) -> Any:
    return _pointwise(site, site.exp_less_one, [x], site.wide_dtype)


@converts("log1p prims.log1p")
def _log1p(site: Site, x: Any) -> Any:
    return _pointwise(site, site.log_one_plus, [x], site.wide_dtype)


@converts("where.self prims.where")
def _where(site: Site, condition: Any, a: Any, b: Any) -> Any:
    chosen = functools.partial(op.where, _operand(site, condition, "bool"))
    return _pointwise(site, chosen, (a, b), site.dtype)


@converts("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(site: Site, x: Any, mask: Any, value: Any) -> Any:
    return _where(site, mask, value, x)


@converts("clamp clamp.Tensor hardtanh")
def _clamp(site: Site, x: Any, min: Any = None, max: Any = None) -> Any:
    if site.name == "hardtanh":
        min, max = -1 if min is None else min, 1 if max is None else max
    if "int" in site.dtype:
        limits = np.iinfo(site.dtype)
        if any(isinstance(b, int) and not limits.min <= b <= limits.max for b in (min, max)):
            raise Unsupported(f"a bound does not fit in {site.dtype}")
    x = _operand(site, x, site.dtype)
    for bound, build in ((min, op.maximum), (max, op.minimum)):
        if bound is not None:
            x = site.emit(build(x, _operand(site, bound, site.dtype)))
    return site.broadcast(x, site.shape)


def _can_be_cast(call: Call, *sources: Any, **_: Any) -> None:
    source, dtype = [arg for arg in sources if torch.is_tensor(arg)][-1].dtype, call.result.dtype
    is_ours = dtype == torch.float8_e4m3fn and source in (torch.half, torch.bfloat16, torch.float)
    if "float8" in str(dtype) and source != dtype and not is_ours:
        raise Unsupported(f"our cast from {source} to {dtype} does not overflow as PyTorch's does")


@functools.cache
def _fp8_overflows_to_nan() -> bool:
    """Later versions of PyTorch saturate, as we do."""
    with _disable_current_modes():
        return bool(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isnan())


def _cast(site: Site, x: Any) -> Any:
    if site.dtype == "float8_e4m3fn" != dtype_of(x) and _fp8_overflows_to_nan():
        x = _operand(site, x, "float32")
        overflows = op.greater(op.abs(x), site.typed(_FP8_ROUNDS_TO_LARGEST, "float32"))
        x = site.emit(op.where(overflows, site.typed(math.nan, "float32"), x))
    return _pointwise(site, _same, [x], site.dtype)


@converts("_to_copy clone lift_fresh_copy prims.clone prims.convert_element_type", _can_be_cast)
def _converted(site: Site, x: Any, *_dtype: Any, **_placement: Any) -> Any:
    return x if dtype_of(x) == site.dtype else _cast(site, x)


@converts("copy", _can_be_cast)
def _copy(site: Site, _destination: Any, source: Any, _non_blocking: bool = False) -> Any:
    return _cast(site, source)


def _filled(value: Any, site: Site, *_: Any, **__: Any) -> Any:
    return site.broadcast(site.cast(value), site.shape)


_UNWRITTEN = """empty.memory_format empty_like empty_strided empty_permuted new_empty
    new_empty_strided prims.empty_strided prims.empty_permuted"""
converts(f"zeros zeros_like new_zeros zero {_UNWRITTEN}")(functools.partial(_filled, 0))
converts("ones ones_like new_ones")(functools.partial(_filled, 1))


@converts("full full_like new_full fill.Scalar fill.Tensor scalar_tensor prims.fill")
def _full(site: Site, *args: Any, **_placement: Any) -> Any:
    return _filled(args[-1], site)


@converts("arange.start_step")
def _arange(site: Site, start: Any, _end: Any, step: Any = 1, **_placement: Any) -> Any:
    counts = site.emit(op.arange(0, site.shape[0], 1, "int64"))
    if isinstance(start, int) and start == 0 and is_one(step):
        return site.cast(counts)
    wide = "float64" if "float" in site.dtype else "int64"
    return _pointwise(site, lambda i, by, first: i * by + first, (counts, step, start), wide)


@converts("prims.iota")
def _iota(site: Site, _length: Any, *, start: Any, step: Any, **_placement: Any) -> Any:
    return _arange(site, start, None, step)


@converts("arange arange.start")
def _count(site: Site, *bounds: Any, **_placement: Any) -> Any:
    return _arange(site, *(0, *bounds)[-2:])
