"""Computes a top-k and a counting sort with NumPy."""

from collections.abc import Sequence

import numpy as np

from ..expr import scalars
from .spec import CountingSortSpec, TopKSpec


def _stable_order(x: np.ndarray, descending: bool) -> np.ndarray:
    """Along the last axis. NumPy too has a NaN above every number."""
    if not descending:
        return np.argsort(x, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def top_k(spec: TopKSpec, arrays: Sequence[np.ndarray], _symbols: Sequence[int]) -> None:
    x = scalars.widened(arrays[spec.scores], spec.tensors[spec.scores].dtype)
    x = x.reshape(-1, spec.width)
    with np.errstate(all="ignore"):
        if spec.softmax:
            x = np.exp(x - x.max(1, keepdims=True))
            x *= 1 / x.sum(1, keepdims=True)
        order = _stable_order(x, spec.descending)[:, : spec.k]
        values = np.take_along_axis(x, order, 1)
        if spec.normalised:
            values /= values.sum(1, keepdims=True)
    if spec.indices is not None:
        arrays[spec.indices].reshape(order.shape)[...] = order
    if spec.values is not None:
        arrays[spec.values].reshape(order.shape)[...] = scalars.evaluate(
            spec.epilogue, [values], []
        )


def counting_sort(
    spec: CountingSortSpec, arrays: Sequence[np.ndarray], _symbols: Sequence[int]
) -> None:
    keys = arrays[spec.keys].ravel().astype(np.int64).clip(spec.low, spec.high)
    order = _stable_order(keys, spec.descending)
    counts = np.bincount(keys - spec.low, minlength=spec.bins)
    for result in spec.results:
        out = arrays[result.tensor]
        match result.kind:
            case "keys":
                out[:] = keys[order]
            case "order":
                out[:] = order // result.detail
            case "carried":
                out[:] = arrays[result.detail].ravel()[order]
            case "inverse":
                out[order] = np.arange(len(order))
            case "counts":
                out[:] = counts[: len(out)]
            case "ends":
                terms = counts.astype(np.float32).astype(np.int64) if result.detail else counts
                out[:] = terms[: len(out)].cumsum()
