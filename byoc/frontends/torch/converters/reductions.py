"""Converters of reductions, scans and sorts. Those of 16-bit numbers sum in fp32."""

import functools
import math
from typing import Any

from tvm.relax import op

from ....codegen.errors import Unsupported
from ...building import shape_of
from .site import Build, Call, Site, converts

_MOST_EXPERTS, _MOST_ROUTED = 512, 1 << 17
_MOST_IN_A_GROUP = 64  # of experts, where a router first chooses among groups


def _axes(x: Any, dim: Any) -> list[int]:
    """No axis means all of them, and a scalar has none."""
    given = [dim] if isinstance(dim, int) else list(dim or range(x.ty.ndim))
    return [axis % x.ty.ndim for axis in given] if x.ty.ndim else []


def _reduced(site: Site, build: Build, x: Any, axes: list[int]) -> Any:
    keeps = len(site.shape) == x.ty.ndim
    return site.emit(build(x, axes, keepdims=keeps)) if axes else x


def _reduce(build: Build, site: Site, x: Any, dim: Any = None, *_: Any, **__: Any) -> Any:
    # To these, an empty list means no axis.
    literal = site.name in ("any", "all") or site.call.operator.namespace == "prims"
    axes = [] if literal and dim in ([], ()) else _axes(x, dim)
    if site.dtype == "bool" or site.name in ("any", "all"):
        # The largest of no values is below zero, so nothing is found in an empty tensor.
        marked = site.typed(x, "bool")
        wants_all = build in (op.min, op.prod)
        marked = site.typed(site.emit(op.logical_not(marked)) if wants_all else marked, "int32")
        found = site.emit(_reduced(site, op.max, marked, axes) > site.typed(0, "int32"))
        return site.cast(site.emit(op.logical_not(found)) if wants_all else found)
    if build in (op.sum, op.mean, op.prod):
        x = site.typed(site.cast(x), site.wide_dtype)
    return site.cast(_reduced(site, build, x, axes))


for _names, _build in {
    "sum sum.dim_IntList prims.sum": op.sum,
    "mean mean.dim": op.mean,
    "prod prod.dim_int prims.prod": op.prod,
    "amax max any any.dim any.dims prims.amax": op.max,
    "amin min all all.dim all.dims prims.amin": op.min,
}.items():
    converts(_names)(functools.partial(_reduce, _build))


@converts("argmax argmin")
def _index_of_extreme(site: Site, x: Any, dim: int | None = None, _keepdim: bool = False) -> Any:
    if dim is None or not x.ty.ndim:
        x, dim = site.reshape(x, [math.prod(shape_of(x))]), 0
    index = getattr(op, f"arg{site.name.removeprefix('arg')}")(x, dim, True)
    return site.reshape(site.emit(index), site.shape)


@converts("max.dim min.dim")
def _extreme_and_index(site: Site, x: Any, dim: int, _keepdim: bool = False) -> Any:
    return [_reduce(getattr(op, site.name), site, x, dim), _index_of_extreme(site, x, dim)]


@converts("var.correction var_mean.correction")
def _variance(site: Site, x: Any, dim: Any = None, correction: Any = None, **_: Any) -> Any:
    wide, axes = site.wide_dtype, _axes(x, dim)
    x = site.typed(x, wide)
    mean = site.emit(op.mean(x, axes, keepdims=True)) if axes else x
    count = site.typed(math.prod(shape_of(x)[axis] for axis in axes), wide)
    freedom = count - site.typed(1 if correction is None else correction, wide)
    squares = _reduced(site, op.sum, site.emit(op.square(x - mean)), axes)
    variance = site.cast(site.emit(squares / op.maximum(freedom, site.typed(0, wide))))
    return variance if site.name == "var" else [variance, site.reshape(site.cast(mean), site.shape)]


@converts("prims.var")
def _variance_by_position(site: Site, x: Any, dims: Any, correction: Any = 1, **_: Any) -> Any:
    return _variance(site, x, dims, correction)


@converts("linalg_vector_norm")
def _vector_norm(site: Site, x: Any, ord: Any = 2, dim: Any = None, *_: Any, **__: Any) -> Any:
    wide, x = site.wide_dtype, site.typed(x, site.wide_dtype)

    def reduced(build: Build, values: Any) -> Any:
        return _reduced(site, build, site.emit(values), _axes(x, dim))

    if math.isinf(ord):
        norm = reduced(op.max if ord > 0 else op.min, op.abs(x))
    elif ord == 0:
        norm = reduced(op.sum, op.astype(op.not_equal(x, site.typed(0, wide)), wide))
    elif ord == 2:
        norm = op.sqrt(reduced(op.sum, op.square(x)))
    else:
        powers = reduced(op.sum, op.power(op.abs(x), site.typed(ord, wide)))
        norm = op.power(powers, site.typed(1 / ord, wide))
    return site.cast(site.emit(norm))


@converts("cumsum cumprod")
def _scan(site: Site, x: Any, dim: int, **_: Any) -> Any:
    x = site.typed(site.cast(x), site.wide_dtype)
    scanned = getattr(op, site.name)(x, dim % x.ty.ndim, site.wide_dtype) if x.ty.ndim else x
    return site.cast(site.emit(scanned))


@converts("_softmax _log_softmax")
def _softmax(site: Site, x: Any, dim: int, _half_to_float: bool) -> Any:
    build = getattr(op.nn, site.name.removeprefix("_"))
    rows = site.reshape(site.cast(x), site.shape or [1])
    return site.reshape(site.emit(build(rows, dim)), site.shape)


def _has_an_axis(_call: Call, x: Any, *_: Any, **__: Any) -> None:
    if not x.ndim:
        raise Unsupported("TVM cannot sort a scalar")


def _routes(site: Site, dim: int) -> bool:
    """Whether it is as small as a router's choice of experts, or its sort of the tokens by those.

    Such a sort is a region, or a few short launches that are not worth cutting the graph for.
    """
    x = site.call.args[0]
    if site.name == "topk":
        # Narrower types often have ties, among which PyTorch's kernels choose otherwise.
        most = {2: _MOST_EXPERTS, 3: _MOST_IN_A_GROUP}.get(x.ndim, 0)
        is_scores = most and site.dtype == "float32" and dim % x.ndim == x.ndim - 1
        return bool(is_scores) and isinstance(x.shape[-1], int) and x.shape[-1] <= most
    if site.name != "sort" or x.ndim != 1 or x.dtype.is_floating_point:
        return False
    count = x.shape[0] if isinstance(x.shape[0], int) else x.shape[0].node.hint
    return count is not None and count <= _MOST_ROUTED


def _sorted(site: Site, x: Any, dim: int, descending: bool, count: Any = None) -> list[Any]:
    if not _routes(site, dim):
        site.prefer_pytorch("PyTorch sorts faster than TVM")
    order = site.emit(op.argsort(x, dim % x.ty.ndim, descending, "int64"))
    order = order if count is None else site.window(order, dim, 0, count)
    return [site.emit(op.gather_elements(x, order, dim % x.ty.ndim)), order]


@converts("sort sort.stable", _has_an_axis)
def _sort(site: Site, x: Any, dim: int = -1, descending: bool = False, **_stable: Any) -> Any:
    return _sorted(site, x, dim, descending)


@converts("topk", _has_an_axis)
def _top(site: Site, x: Any, _k: Any, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    return _sorted(site, x, dim, largest, site.shape[dim])


@converts("median median.dim", _has_an_axis)
def _median(site: Site, x: Any, dim: int | None = None, _keepdim: bool = False) -> Any:
    rows, axis = (site.reshape(x, [math.prod(shape_of(x))]), 0) if dim is None else (x, dim)
    middle = (shape_of(rows)[axis] - 1) // 2
    value, index = (site.window(part, axis, middle, 1) for part in _sorted(site, rows, axis, False))
    if "float" in site.dtype:
        # A NaN is the largest value, and wherever there is one, the median.
        top = site.emit(op.max(rows, axis, keepdims=True))
        value = op.where(op.isnan(top), top, value)
        index = op.where(op.isnan(top), op.argmax(rows, axis, keepdims=True), index)
    both = [site.reshape(site.emit(part), site.shape) for part in (value, index)]
    return both[0] if dim is None else both
