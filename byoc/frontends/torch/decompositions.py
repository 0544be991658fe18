"""How an operator without a converter is spelled in others.

PyTorch's table has most. It lacks the fused layers that `nn.MultiheadAttention` and
`nn.TransformerEncoderLayer` call in eval mode, and the products with packed weights. It has a slow
spelling of `nn.Fold`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .unrolled import UNROLLED

aten = torch.ops.aten
_PADDING_MASK = 1
# Their decompositions do not give eager's whole numbers. Between numbers, they are constants.
_ROUND_OTHERWISE = (aten.linspace, aten.logspace)


def _attention(
    query: Any, key: Any, value: Any, width: int, heads: int, weight: Any, bias: Any,
    out_weight: Any, out_bias: Any, mask: Any = None, need_weights: bool = True,
    average: bool = True, mask_type: int | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    parts = zip((query, key, value), weight.split(width), bias.split(width), strict=True)
    q, k, v = (aten.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    if mask is not None:
        # These layers hide a key wherever the mask is not zero, whatever its dtype.
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    if need_weights:
        scores = aten.matmul(q * (width // heads) ** -0.5, k.transpose(2, 3))
        weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
        mixed, weights = aten.matmul(weights, v), weights.mean(1) if average else weights
    else:
        mixed, weights = aten.scaled_dot_product_attention(q, k, v, mask), None
    return aten.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(
    x: Any, width: int, heads: int, weight: Any, bias: Any, out_weight: Any, out_bias: Any,
    use_gelu: bool, norm_first: bool, eps: float, scale_1: Any, shift_1: Any, scale_2: Any,
    shift_2: Any, up: Any, up_bias: Any, down: Any, down_bias: Any, mask: Any = None,
    mask_type: int | None = None,
) -> Any:  # fmt: skip
    def attend(y: Any) -> Any:
        projections = weight, bias, out_weight, out_bias
        return _attention(y, y, y, width, heads, *projections, mask, False, True, mask_type)[0]

    def feed_forward(y: Any) -> Any:
        activation = aten.gelu if use_gelu else aten.relu
        return aten.linear(activation(aten.linear(y, up, up_bias)), down, down_bias)

    for step, *affine in ((attend, scale_1, shift_1), (feed_forward, scale_2, shift_2)):
        if norm_first:
            x = x + step(aten.layer_norm(x, [width], *affine, eps))
        else:
            x = aten.layer_norm(x + step(x), [width], *affine, eps)
    return x


def _overlaid(x: Any, size: Any, gap: int, padding: int, stride: int) -> Any:
    """From (..., taps, windows), the sum of all that lies over each of `size` places."""
    taps, windows = x.shape[-2:]
    tap = torch.arange(taps, device=x.device)[:, None]
    start = torch.arange(size, device=x.device) + padding - tap * gap
    window = start // stride
    covers = (start % stride == 0) & (window >= 0) & (window < windows)
    found = x.flatten(-2).index_select(-1, (tap * windows + window.clamp(0, windows - 1)).flatten())
    return found.unflatten(-1, (taps, size)).where(covers, 0).sum(-2, dtype=x.dtype)


def _fold(x: Any, size: Any, taps: Any, gaps: Any, padding: Any, strides: Any) -> Any:
    """PyTorch's spelling scatters."""
    axes = list(zip(size, taps, gaps, padding, strides, strict=True))
    windows = [(n + 2 * pad - gap * (tap - 1) - 1) // step + 1 for n, tap, gap, pad, step in axes]
    parts = x.unflatten(-1, windows).unflatten(-3, (-1, *taps))
    if all(
        (gap, pad, step) == (1, 0, tap) and statically_known_true(n % tap == 0)
        for n, tap, gap, pad, step in axes
    ):
        return parts.movedim(-2, -4).movedim(-1, -2).reshape(*parts.shape[:-4], *size)
    rows, columns = ((n, gap, pad, step) for n, _, gap, pad, step in axes)
    wide = parts.to(torch.promote_types(x.dtype, torch.float32)).transpose(-2, -3)
    lines = _overlaid(wide, *columns).movedim(-1, -3)
    return _overlaid(lines, *rows).transpose(-1, -2).to(x.dtype)


def _int8_product(x: Any, codes: Any, scales: Any) -> Any:
    """The sums need not fit in 16 bits before they are scaled."""
    return (aten.mm.dtype(x, codes.to(x.dtype).T, torch.float32) * scales).to(x.dtype)


def _int4_product(x: Any, words: Any, group: int, factors: Any) -> Any:
    """A word has what one lane gives to two tensor-core instructions, as CUDA's packing lays it."""
    tiles, outer, _, inner = words.shape
    nibbles = words[..., None] >> torch.arange(0, 32, 4, dtype=words.dtype, device=x.device) & 15
    codes = nibbles.reshape(tiles, outer, 8, 4, inner, 2, 4).permute(0, 2, 1, 4, 6, 3, 5)
    scales, zeros = factors.transpose(0, 1).float().split(1, -1)
    steps = codes.reshape(8 * tiles, -1, group).float() - 8
    return aten.linear(x, (steps * scales + zeros).to(x.dtype).flatten(1))


_OURS: dict[Any, Callable[..., Any]] = {
    **UNROLLED,
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten.col2im.default: _fold,
    aten._weight_int4pack_mm.default: _int4_product,
    aten._weight_int8pack_mm.default: _int8_product,
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}


def decomposition_of(operator: Any) -> Any:
    """A function of the operator's arguments, or None."""
    if operator.overloadpacket in _ROUND_OTHERWISE and "Tensor" in operator.name():
        return None
    found = _OURS.get(operator) or decomposition_table.get(operator)
    return found or (operator.decompose if operator._can_decompose() else None)
