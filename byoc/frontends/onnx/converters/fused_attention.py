"""The attention operators of onnxruntime's own domain."""

from typing import Any, Literal

from tvm.relax import op

from ....codegen.errors import Unsupported
from ....patterns.graph.nodes import handle
from ....patterns.pointwise.writes import ANY_ORDER
from ...building import same_size, shape_of
from ...sizes import choice, count, equal, greatest
from ..site import Site
from ..table import Flag, Sizes, microsoft
from ..values import wide_dtype
from .attention import (
    after_past,
    attended,
    band,
    by_head,
    by_position,
    rotary_embedding,
    rotated,
    rows_at,
)
from .products import product
from .views import padded, pieces, reshaped


def _seen_keys(site: Site, mask: Any, batch: Any, queries: Any, keys: Any) -> Any:
    """A mask has a flag for each key, or each row's end, or the ends and then the starts."""
    shape = site.rank(mask, 1, 2, 3)
    if len(shape) > 1:
        flags = site.reshape(mask, [shape[0], 1, count(shape[1:-1]), shape[-1]])
        return site.emit(flags > site.like(0, flags))
    bounds = site.typed(mask, "int64")
    has_starts = same_size(shape[0], 2 * batch)
    bounds = site.reshape(
        site.fitted(bounds, [batch * (1 + has_starts)]), [1 + has_starts, batch, 1, 1, 1]
    )
    ends, *starts = (
        site.reshape(site.window(bounds, 0, at, 1), [batch, 1, 1, 1])
        for at in range(1 + has_starts)
    )
    seen = site.iota(keys) < ends
    return site.emit(op.logical_and(seen, site.iota(keys) >= starts[0]) if starts else seen)


def _masked_attention(
    site: Site, q: Any, k: Any, v: Any, mask: Any, bias: Any, past: Any, causal: int, fill: float,
    scale: float,
) -> Any:  # fmt: skip
    """A masked key's score is only lowered by `fill`, so a row without keys is not zeros."""
    (batch, _, queries, _), keys = shape_of(q), shape_of(k)[2]
    masks = band(site, queries, keys, past, -1, 0) if causal else []
    if mask is not None:
        values = (site.typed(number, wide_dtype(q)) for number in (0, fill))
        masks.append(site.emit(op.where(_seen_keys(site, mask, batch, queries, keys), *values)))
    masks += [] if bias is None else [bias]
    return by_position(site, attended(site, q, k, v, masks, scale)[0])


@microsoft("Attention")
def _attention(
    site: Site, x: Any, weights: Any, bias: Any = None, mask: Any = None, past: Any = None,
    attention_bias: Any = None, *, num_heads: int, unidirectional: Flag = 0, scale: float = 0.0,
    mask_filter_value: float = -10000.0, qkv_hidden_sizes: Any = None, do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0, rotary_embedding_dim: Literal[0] = 0,
) -> Any:  # fmt: skip
    site.rank(x, 3)
    packed, width = product(site, x, weights), site.rank(weights, 2)[1]
    packed = packed if bias is None else site.emit(packed + site.fitted(bias, [width]))
    parts = pieces(site, packed, 2, qkv_hidden_sizes or [width // 3] * 3)
    q, k, v = (by_head(site, part, num_heads) for part in parts)
    if past is not None:
        shape = shape_of(past := site.fitted(past, [2, None, None, None, None]))[1:]
        k, v = (
            after_past(site, site.reshape(site.window(past, 0, at, 1), shape), new)
            for at, new in enumerate((k, v))
        )
    before = 0 if past is None else shape_of(past)[3]
    result = _masked_attention(
        site, q, k, v, mask, attention_bias, before, unidirectional, mask_filter_value, scale
    )
    return result, op.stack([k, v]) if site.wants(1) else None


def _unpacked(site: Site, packed: Any, parts: int) -> list[Any]:
    """From (batch, length, heads, parts, size)."""
    batch, length, heads, _, size = shape_of(site.fitted(packed, [None, None, None, parts, None]))
    return [
        site.reshape(site.window(packed, 3, at, 1), [batch, length, heads * size])
        for at in range(parts)
    ]


@microsoft("MultiHeadAttention")
def _multi_head_attention(
    site: Site, query: Any, key: Any = None, value: Any = None, bias: Any = None, mask: Any = None,
    attention_bias: Any = None, past_key: Any = None, past_value: Any = None, *, num_heads: int,
    unidirectional: Flag = 0, scale: float = 0.0, mask_filter_value: float = -10000.0,
) -> Any:  # fmt: skip
    parts = [query, key, value]
    if key is None or value is None:
        parts = _unpacked(site, query, 3) if key is None else [query, *_unpacked(site, key, 2)]
    if bias is not None:
        widths = [count(shape_of(x)[2:] if x.ty.ndim == 3 else shape_of(x)[1::2]) for x in parts]
        # Keys and values that come by head have their bias already.
        parts = [
            site.emit(x + own) if x.ty.ndim == 3 else x
            for x, own in zip(parts, pieces(site, bias, 0, widths), strict=True)
        ]
    q, k, v = (by_head(site, x, num_heads) for x in parts)
    k, v = after_past(site, past_key, k), after_past(site, past_value, v)
    before, queries = 0 if past_key is None else shape_of(past_key)[2], shape_of(q)[2]
    # onnxruntime lets the last query see all keys, however many there are.
    if not same_size(before + queries, keys := shape_of(k)[2]):
        last, every, usual = (site.typed(size, "int64") for size in (queries - 1, keys, before))
        before = site.emit(op.where(site.iota(queries, 1) < last, usual, every))
    result = _masked_attention(
        site, q, k, v, mask, attention_bias, before, unidirectional, mask_filter_value, scale
    )
    return result, k, v


def _cached(site: Site, past: Any, new: Any, starts: Any, length: Any) -> Any:
    """Each row's cache: the past up to its start, then what is new, then zeros."""
    batch, heads, added, size = shape_of(new)
    if past is not None and handle(past) in site.shared:  # what lies behind then stays
        rows = site.broadcast(site.emit(starts + site.iota(added, 1)), shape_of(new))
        past = site.fitted(past, [batch, heads, None, size])
        return site.emit(op.scatter_elements(past, rows, new, 2, ANY_ORDER))
    stored = 0 if past is None else shape_of(past)[2]
    both = padded(site, after_past(site, past, new), 2, 0, 1, site.like(0, new))
    places = site.iota(length, 1)
    later = op.minimum(places - starts, site.typed(added, "int64")) + site.typed(stored, "int64")
    sources = site.emit(op.where(places < starts, places, later))
    return site.emit(
        op.gather_elements(both, site.broadcast(sources, [batch, heads, length, size]), 2)
    )


@microsoft("GroupQueryAttention")
def _group_query_attention(
    site: Site, query: Any, key: Any = None, value: Any = None, past_key: Any = None,
    past_value: Any = None, last_keys: Any = None, total: Sizes = None, cos: Any = None,
    sin: Any = None, positions: Any = None, attention_bias: Any = None, head_sink: Any = None, *,
    num_heads: int, kv_num_heads: int, scale: float = 0.0, softcap: float = 0.0,
    local_window_size: int = -1, do_rotary: Flag = 0, rotary_interleaved: Flag = 0,
    smooth_softmax: Literal[-1, 0, 1] = 0, qk_output: Literal[0] = 0, causal: Literal[1] = 1,
) -> Any:  # fmt: skip
    if last_keys is None or total is None:
        raise Unsupported("its input seqlens_k or total_sequence_length is missing")
    batch, queries, width = site.rank(query, 3)
    heads, parts = (num_heads, kv_num_heads, kv_num_heads), [query, key, value]
    if key is None:
        parts = pieces(site, query, 2, [width // sum(heads) * number for number in heads])
    parts = [site.fitted(x, [batch, queries, None]) for x in parts]
    q, k, v = (by_head(site, x, number) for x, number in zip(parts, heads, strict=True))
    stored = 0 if past_key is None else site.rank(past_key, 4)[2]
    site.check(total[0] >= queries, "its total length is less than that of its queries")
    if past_key is not None and handle(past_key) in site.shared:
        site.check(total[0] <= stored, "its total length is more than its shared cache holds")
        keys = stored
    else:
        keys = site.named(greatest(total[0], stored))
    ends = site.within(reshaped(site, last_keys, [batch, 1, 1, 1]), keys) + site.typed(1, "int64")
    # A first prompt starts at 0, and may be padded behind its end.
    goes_on = site.typed(choice(equal(total[0], queries), 0, 1), "int64")
    starts = site.within(site.emit((ends - site.typed(queries, "int64")) * goes_on), stored + 1)
    if do_rotary:
        counted = site.emit(site.reshape(starts, [batch, 1]) + site.iota(queries))
        cos, sin = rows_at(site, counted if positions is None else positions, cos, sin)
        q, k = (
            rotated(site, x, cos, sin, rotary_interleaved, 2 * shape_of(cos)[2]) for x in (q, k)
        )
    k, v = _cached(site, past_key, k, starts, keys), _cached(site, past_value, v, starts, keys)
    left = local_window_size - 1 if local_window_size > 0 else -1
    masks = [*band(site, queries, keys, starts, left, 0), site.emit(site.iota(keys) < ends)]
    if attention_bias is not None:
        missing = keys - site.rank(attention_bias, 4)[3]
        bias = padded(site, attention_bias, 3, 0, missing, site.like(0, attention_bias))
        masks.append(site.fitted(bias, [None, None, None, keys]))
    sink = site.like(0, q) if smooth_softmax == 1 else None
    if head_sink is not None:
        sink = reshaped(site, head_sink, [num_heads, 1, 1])
    return by_position(site, attended(site, q, k, v, masks, scale, softcap, sink)[0]), k, v


@microsoft("RotaryEmbedding")
def _rotary_embedding(
    site: Site, x: Any, positions: Any, cos: Any, sin: Any, *, interleaved: Flag = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0, is_packed_batching: Literal[0] = 0,
    scale: Literal[1] = 1,
) -> Any:  # fmt: skip
    """One position stands for the first of each row."""
    length = site.rank(x, 3, 4)[-2]
    if positions.ty.ndim < 2:
        positions = site.emit(reshaped(site, positions, [1, 1]) + site.iota(length))
    heads = num_heads or shape_of(x)[-1] // (2 * site.rank(cos, 2)[1])
    return rotary_embedding(
        site, x, cos, sin, site.fitted(positions, [None, length]), interleaved=interleaved,
        num_heads=heads, rotary_embedding_dim=rotary_embedding_dim,
    )  # fmt: skip
