"""Brings a convolution over few or odd channels, such as a network's first, into a form for TMA.

The image of a first layer has to change layout anyway, and the work here joins that step.
"""

import math
from dataclasses import replace
from typing import Any

from tvm.relax import op

from ..codegen.conv.general import halo
from ..codegen.conv.general.spec import Geometry
from ..patterns.conv.reading import layouts_of, sizes_of, space_of
from ..patterns.graph.nodes import Node

_ALIGNED_ELEMENTS = 8  # 16 bytes of a 16-bit type
_MANY_FILTERS = 256
_MOST_HALO_FILTERS = 64  # its time grows with them, and soon outweighs the smaller copy


def given_sizes(node: Node, layout: str) -> dict[str, Any]:
    """TVM's expressions for the axes, by their letters."""
    return dict(zip(layout, node.ty.shape.values, strict=True))


def _taps(conv: Node) -> list[int]:
    return [sizes_of(conv)[1][axis].factor for axis in space_of(conv)]


def _is_shallow(shape: Geometry) -> bool:
    return shape.depth < _ALIGNED_ELEMENTS and shape.groups == 1 and not shape.transposed


def cuts_patches(conv: Node, shape: Geometry) -> bool:
    """Whether its windows tile a channels-first image exactly, as in a vision transformer."""
    attrs, space, taps, image = conv.attrs, space_of(conv), _taps(conv), sizes_of(conv)[0]
    return (
        layouts_of(conv)[:2] == (f"NC{space}", f"OI{space}")
        and _is_shallow(shape)
        and shape.taps > 1
        and list(map(int, attrs.strides)) == taps
        and set(map(int, attrs.dilation)) == {1}
        and not any(map(int, attrs.padding))
        and all(image[axis].factor % tap == 0 for axis, tap in zip(space, taps, strict=True))
    )


def as_patches(conv: Node, shape: Geometry, image: Any, filters: Any) -> tuple[Any, Any]:
    """The operands of an equal convolution of one tap, with one pixel for each patch."""
    sizes, space = given_sizes(conv, layouts_of(conv)[2]), space_of(conv)
    counts, depth = [sizes[axis] for axis in space], shape.depth * shape.taps
    parts = [size for pair in zip(counts, _taps(conv), strict=True) for size in pair]
    cut, rank = op.reshape(image, [sizes["N"], shape.depth, *parts]), 2 + len(parts)
    patches = op.permute_dims(cut, [*range(0, rank, 2), *range(1, rank, 2)])
    return with_more_channels(
        conv,
        lacking_channels(conv, shape, in_one_tap=True),
        op.reshape(patches, [sizes["N"], *counts, depth]),
        op.reshape(filters, [sizes["C"], *[1] * len(space), depth]),
    )


def _aligned_lines(depth: int, lines: int) -> int:
    return lines + -lines % (_ALIGNED_ELEMENTS // math.gcd(depth, _ALIGNED_ELEMENTS))


def _suits_halo(conv: Node, shape: Geometry) -> bool:
    """Whether 8 channels make neither the sum nor the copy longer than stacked lines do."""
    lines, wide = math.prod(_taps(conv)[:-1]), replace(shape, depth=_ALIGNED_ELEMENTS)
    z, y, x = shape.axes
    return (
        _is_shallow(shape)
        and lines > 1
        and shape.filters <= _MOST_HALO_FILTERS
        and wide.depth * max(lines, z.stride * y.stride)
        <= shape.depth * _aligned_lines(shape.depth, lines)
        and bool(halo.ranked_tiles(wide, 2))
        and halo.beats_gemm(wide, tma=True, joined=1 if x.before or x.after else x.taps)
    )


def is_narrow(conv: Node, shape: Geometry) -> bool:
    """Whether to stack its lines. fp32 runs without TMA, where that would only be more work."""
    image, _, result = sizes_of(conv)
    return (
        conv.args[0].dtype != "float32"
        and _is_shallow(shape)
        and math.prod(_taps(conv)[:-1]) > 1
        and not _suits_halo(conv, shape)
        and not any(image[axis].symbols or result[axis].symbols for axis in space_of(conv)[:-1])
    )


def _padded(tensor: Any, rank: int, extra: int) -> Any:
    return op.nn.pad(tensor, [0] * (2 * rank - 1) + [extra]) if extra else tensor


def with_stacked_lines(
    conv: Node, shape: Geometry, image: Any, filters: Any
) -> tuple[tuple[Any, Any], dict[str, Any]]:
    """From channels-last operands, those of an equal convolution one line high, and its settings.

    The lines under a window become channels, and the image takes its padding. A whole window is
    then one aligned run of memory. Only zeros meet the zeros that align it, so a NaN cannot spread.
    """
    space, (*heights, width) = space_of(conv), _taps(conv)
    strides, gaps, padding = (
        list(map(int, getattr(conv.attrs, name))) for name in ("strides", "dilation", "padding")
    )
    rank, lines = len(space) + 2, math.prod(heights)
    rows = [sizes_of(conv)[2][axis].factor for axis in space[:-1]]
    extra = _aligned_lines(shape.depth, lines) - lines

    def as_channels(stacked: Any, *leading: Any) -> Any:
        depth = shape.depth * (lines + extra)
        return op.reshape(_padded(stacked, rank + 1, extra), [*leading, depth])

    sides = [padding[axis :: len(space)] for axis in range(len(space))]
    image = op.expand_dims(op.nn.pad(image, [0, 0, *(n for s in sides for n in s), 0, 0]), rank)
    for axis in reversed(range(len(heights))):
        step, length = strides[axis], (rows[axis] - 1) * strides[axis] + 1
        firsts = range(0, heights[axis] * gaps[axis], gaps[axis])
        cuts = [op.strided_slice(image, [axis + 1], [at], [at + length], [step]) for at in firsts]
        image = op.concat(cuts, rank)
    sizes = given_sizes(conv.args[0], layouts_of(conv)[0])
    image = as_channels(image, sizes["N"], *rows, sizes["W"] + sum(sides[-1]))
    count, ones = given_sizes(conv, layouts_of(conv)[2])["C"], [1] * len(heights)
    filters = op.permute_dims(filters, [0, rank - 2, rank - 1, *range(1, rank - 2)])
    filters = op.reshape(filters, [count, *ones, width, shape.depth, lines])
    settings = {"strides": (*ones, strides[-1]), "dilation": (*ones, gaps[-1])}
    return (image, as_channels(filters, count, *ones, width)), settings


def lacking_channels(conv: Node, shape: Geometry, in_one_tap: bool = False) -> int:
    """How many channels of zeros are worth a copy of the image, for the wider loads they allow."""
    depth, taps = (shape.depth * shape.taps, 1) if in_one_tap else (shape.depth, shape.taps)
    if conv.args[0].dtype == "float32" or shape.groups > 1:
        return 0
    if not in_one_tap and _suits_halo(conv, shape):
        return _ALIGNED_ELEMENTS - depth
    # Pairs still move by cp.async, and with one tap and few filters that is as fast as memory.
    if depth % 2 == 0 and taps == 1 and shape.filters < _MANY_FILTERS:
        return 0
    return -depth % min(1 << (depth - 1).bit_length(), _ALIGNED_ELEMENTS)


def with_more_channels(conv: Node, extra: int, image: Any, filters: Any) -> tuple[Any, Any]:
    """Of channels-last operands. The zeros meet only each other."""
    rank = len(space_of(conv)) + 2
    return _padded(image, rank, extra), _padded(filters, rank, extra)
