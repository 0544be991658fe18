"""Converters of the operators in `distributed/operators.py`."""

from typing import Any

from tvm.relax import op

from .... import ccl
from ...building import shape_of
from .site import Site, converts


@converts("byoc_ccl::all_reduce")
def _all_reduce(site: Site, x: Any, how: str, channel: str) -> Any:
    return ccl.all_reduce(site.emit(x), how, channel=channel)


@converts("byoc_ccl::all_gather")
def _all_gather(site: Site, x: Any, ranks: int, channel: str) -> Any:
    return ccl.all_gather(site.reshape(x, shape_of(x) or [1]), ranks, channel=channel)


@converts("byoc_ccl::reduce_scatter")
def _reduce_scatter(site: Site, x: Any, how: str, ranks: int, channel: str) -> Any:
    rows, *others = site.shape
    return ccl.reduce_scatter(site.reshape(x, [rows * ranks, *others]), ranks, how, channel=channel)


@converts("byoc_ccl::broadcast")
def _broadcast(site: Site, x: Any, root: int, channel: str) -> Any:
    return ccl.broadcast(site.emit(x), root, channel=channel)


@converts("byoc_ccl::all_to_all")
def _all_to_all(site: Site, x: Any, gathered: int, scattered: int, ranks: int, channel: str) -> Any:
    shape, axes = shape_of(x), list(range(1, x.ty.ndim + 1))
    gathered, scattered = gathered % len(shape), scattered % len(shape)
    shape[scattered : scattered + 1] = [ranks, site.shape[scattered]]
    ranks_first = [scattered, *(axis for axis in range(len(shape)) if axis != scattered)]
    pieces = site.emit(op.permute_dims(site.reshape(x, shape), ranks_first))
    received = site.emit(ccl.all_to_all(pieces, channel=channel))
    beside = site.emit(op.permute_dims(received, [*axes[:gathered], 0, *axes[gathered:]]))
    return site.reshape(beside, site.shape)
