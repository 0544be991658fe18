"""Operators whose loop is written out, for files. PyTorch's own kernel for each is faster."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...codegen.errors import Unsupported

aten = torch.ops.aten
_MOST_DOUBLINGS = 40  # no memory holds a longer axis
_MOST_UNKNOWNS = 256


def _doublings(size: Any) -> int:
    """How often 1 must double to reach the size, or the most that it can be."""
    enough = (n for n in range(_MOST_DOUBLINGS) if statically_known_true(size <= 1 << n))
    return next(enough, _MOST_DOUBLINGS)


def _running_extreme(is_as_good: Callable[[Any, Any], Any], x: Any, dim: int) -> tuple[Any, Any]:
    """Each step doubles how far a place looks back. Of equal values, and of NaNs, the last wins."""
    best = (x if x.ndim else x[None]).movedim(dim, -1)
    places = torch.arange(best.shape[-1], device=x.device)
    found = places.expand(best.shape)
    for step in range(_doublings(best.shape[-1])):
        back = (places - (1 << step)).clamp(min=0)
        earlier = best.index_select(-1, back)
        stays = best.isnan() | is_as_good(best, earlier)
        best, found = best.where(stays, earlier), found.where(stays, found.index_select(-1, back))
    return best.movedim(-1, dim).reshape(x.shape), found.movedim(-1, dim).reshape(x.shape)


def _search(
    rows: Any, values: Any, *, out_int32: bool = False, right: bool = False,
    side: str | None = None, sorter: Any = None,
) -> Any:  # fmt: skip
    """It probes the places that PyTorch probes, so a row with a NaN gives the same results."""
    dtype, length = torch.result_type(rows, values), rows.shape[-1]
    if not torch.is_tensor(values):
        values = rows.new_full((), values, dtype=dtype)
    rows = (rows if sorter is None else rows.gather(-1, sorter)).to(dtype)
    wanted = (values.flatten() if rows.ndim == 1 else values).to(dtype)
    is_behind = torch.gt if right or side == "right" else torch.ge
    start = torch.zeros_like(wanted, dtype=torch.int64)
    end = start + length
    for _ in range(_doublings(length + 1)):
        middle = (start + end) >> 1
        goes_left = is_behind(rows.gather(-1, middle.clamp(max=length - 1)), wanted) | (
            start == end
        )
        start, end = start.where(goes_left, middle + 1), middle.where(goes_left, end)
    return start.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


def _substituted(a: Any, b: Any, upper: bool, has_ones: bool) -> Any:
    """Solves one half of the rows, and takes its share off the other."""
    if (count := a.shape[-1]) == 1:
        return b if has_ones else b / a
    order = -1 if upper else 1
    first, second = (slice(count // 2), slice(count // 2, count))[::order]
    known = _substituted(a[..., first, first], b[..., first, :], upper, has_ones)
    rest = b[..., second, :] - aten.matmul(a[..., second, first], known)
    return torch.cat(
        [known, _substituted(a[..., second, second], rest, upper, has_ones)][::order], -2
    )


def _solve_triangular(
    a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    if not isinstance(a.shape[-1], int) or a.shape[-1] > _MOST_UNKNOWNS:
        raise Unsupported(f"its matrix must have a fixed size of at most {_MOST_UNKNOWNS}")
    b = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    if left:
        return _substituted(a, b, upper, unitriangular)
    return _substituted(a.mT, b.mT, not upper, unitriangular).mT


UNROLLED: dict[Any, Callable[..., Any]] = {
    aten.cummax.default: functools.partial(_running_extreme, torch.ge),
    aten.cummin.default: functools.partial(_running_extreme, torch.le),
    aten.searchsorted.Scalar: _search,
    aten.searchsorted.Tensor: _search,
    aten.linalg_solve_triangular.default: _solve_triangular,
}
