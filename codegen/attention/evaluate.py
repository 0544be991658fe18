"""Computes an attention spec with NumPy, through the same strides that the kernels get."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import ByocError
from ..expr import scalars
from ..expr.dtypes import DTYPES
from ..pointwise.evaluate import evaluate as evaluate_pointwise
from .spec import EVERY_KEY, LARGE_MASK, AttentionSpec, Mask, Pages, ScoreSteps, View

_SCORES_AT_ONCE = 1 << 24


def _masked(scores: np.ndarray, mask: Mask, values: np.ndarray) -> np.ndarray:
    if values.dtype == bool:
        dropped, fill = values == mask.drops_on, np.float32(mask.fill)
        if mask.replaces:
            return np.where(dropped, fill, scores)
        values = np.where(dropped, fill, np.float32(0))
    values = values.astype(np.float32)
    sums = scores + values
    rounded = sums.astype(DTYPES[mask.sum_dtype].numpy).astype(np.float32)
    return np.where(np.abs(values) >= LARGE_MASK, rounded, sums)


def _stepped(steps: ScoreSteps, products: np.ndarray, operands: list[np.ndarray]) -> np.ndarray:
    queries, keys = products.shape[-2:]
    *earlier, last = steps.program
    program = (*earlier, replace(last, dtype="float32"))
    operands = [np.arange(queries)[:, None], np.arange(keys), *operands]
    result = scalars.evaluate(program, [products * np.float32(steps.scale)], operands)
    return np.broadcast_to(result, products.shape)


def _within(scores: np.ndarray, first: np.ndarray | int, end: np.ndarray | int) -> np.ndarray:
    keys = np.arange(scores.shape[-1])
    return np.where((keys >= first) & (keys < end), scores, -np.inf)


def _weights(spec: AttentionSpec, scores: np.ndarray, sinks: np.ndarray | float) -> np.ndarray:
    if spec.reach != EVERY_KEY:
        scores = _within(scores, *(side[:, None] for side in spec.seen_keys(*scores.shape[-2:])))
    sinks = sinks / spec.late_scale
    peaks = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
    weights = np.exp((scores - peaks) * spec.late_scale)
    weights /= weights.sum(-1, keepdims=True) + np.exp((sinks - peaks) * spec.late_scale)
    zeros = {"none": False, "all_masked": peaks == -np.inf, "any_nan": ~np.isfinite(peaks)}
    return np.where(zeros[spec.guard], 0, weights)


def _sequences(starts: np.ndarray, total: int) -> list[slice]:
    """With what lies before the first start and behind the last, as in the kernels."""
    return [slice(*ends) for ends in itertools.pairwise([0, *np.clip(starts, 0, total), total])]


def evaluate(spec: AttentionSpec, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> None:
    """Fill the output among `arrays`, which stand for `spec.tensors`."""
    batch, queries, keys = (size.value(symbols) for size in (spec.batch, spec.queries, spec.keys))
    if spec.value_rows and (count := spec.value_rows.value(symbols)) != keys:
        raise ByocError(f"the inner sizes of a matmul differ: {keys} and {count}")
    if spec.prologue:
        evaluate_pointwise(spec.prologue.alone(spec), arrays, symbols)
    sequences = [(slice(0, queries), slice(0, keys))]
    if spec.packed:
        rows = _sequences(arrays[spec.packed.queries], queries)
        sequences = list(zip(rows, _sequences(arrays[spec.packed.keys], keys), strict=True))

    def locate(view: View, heads: np.ndarray, rows: slice, columns: slice) -> np.ndarray:
        """Each element's index in its tensor."""
        index = np.full_like(heads, sum(term.value(symbols) for term in view.offset))
        for mode in reversed(view.batch):
            heads, within = np.divmod(heads, mode.extent.value(symbols))
            index += within * mode.stride.value(symbols)
        for part, stride in ((rows, view.row_stride), (columns, view.column_stride)):
            index = np.add.outer(index, np.arange(part.start, part.stop) * stride.value(symbols))
        return index

    def attend(heads: np.ndarray, rows: slice, columns: slice) -> None:
        def read(view: View, rows: slice = rows, columns: slice = columns) -> np.ndarray:
            values = arrays[view.tensor].reshape(-1)[locate(view, heads, rows, columns)]
            return values if values.dtype.kind in "biu" else values.astype(np.float32)

        def cached(view: View, depth: slice, pages: Pages | None) -> np.ndarray:
            if not pages:
                return read(view, columns, depth)
            table = read(pages.table, one, slice(0, keys // pages.size)).astype(np.int64)
            if ((table < 0) | (table >= pages.count.value(symbols))).any():
                raise IndexError("attention: the index of a page is out of range")
            starts = table.mT[..., None] * pages.stride.value(symbols)
            index = starts + locate(view, heads, slice(0, pages.size), depth)[:, None]
            values = arrays[view.tensor].reshape(-1)[index.reshape(len(heads), keys, depth.stop)]
            return values.astype(np.float32)

        depth, value_depth, one = (slice(0, n) for n in (spec.depth, spec.value_depth, 1))
        key_pages, value_pages = spec.pages or (None, None)
        scores = read(spec.q, rows, depth) @ cached(spec.k, depth, key_pages).mT
        if spec.steps:
            scores = _stepped(spec.steps, scores, list(map(read, spec.steps.operands)))
        scores = scores * np.float32(spec.scale)
        for number, mask in enumerate(spec.masks):
            masked, exempt = _masked(scores, mask, read(mask.view)), spec.exempt_rows(number)
            scores = np.where(read(exempt, rows, one), scores, masked) if exempt else masked
        if bounds := spec.bounds:
            first = read(bounds.first, rows, one) if bounds.first else 0
            scores = _within(scores, first, read(bounds.end, rows, one) if bounds.end else keys)
        sinks = read(spec.sink.view, rows, one) if spec.sink else -np.inf
        result = _weights(spec, scores, sinks) @ cached(spec.v, value_depth, value_pages)
        arrays[spec.out.tensor].reshape(-1)[locate(spec.out, heads, rows, value_depth)] = result

    step = max(_SCORES_AT_ONCE // max(queries * keys, 1), 1)
    for first, sequence in itertools.product(range(0, batch, step), sequences):
        with np.errstate(all="ignore"):
            attend(np.arange(first, min(first + step, batch)), *sequence)
