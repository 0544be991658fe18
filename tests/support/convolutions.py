"""Convolutions of every kind, and ways to run one region alone."""

from typing import NamedTuple
from unittest import mock

import numpy as np
from tvm.relax.op import nn

from byoc.codegen.conv.general.spec import GeneralConvSpec
from byoc.codegen.families import family_of
from tests.support import simulator
from tests.support.graphs import module, only_spec
from tests.support.reference import interpret, random_inputs

# What the warp's mma.sync does, as sm80/half_mma.cuh states it.
_MMA = """
static Element rows[16][4][4], columns[8][4][4];
const int lane = threadIdx.x % 32;
memcpy(rows[lane / 4][lane % 4], top, 8), memcpy(rows[lane / 4 + 8][lane % 4], bottom, 8);
memcpy(columns[lane / 4][lane % 4], b, 8);
__syncwarp();
for (int i = 0; i < 64; ++i) {
  const int own = i / 16, part = i / 4 % 4;
  sum[own] += rows[lane / 4 + own / 2 * 8][part][i % 4] *
              columns[lane % 4 * 2 + own % 2][part][i % 4];
}
__syncwarp();
"""


class Conv(NamedTuple):
    """`image` is (images, sizes...). `depth` and `filters` are those of a group."""

    image: tuple
    taps: tuple
    groups: int
    depth: int
    filters: int
    settings: dict = {}  # noqa: RUF012
    dtype: str = "float16"
    sizes: tuple = ({},)

    @property
    def space(self):
        return "DHW"[-len(self.taps) :]

    @property
    def transposed(self):
        return "output_padding" in self.settings

    def module(self, data, kernel, epilogue=lambda y, b: nn.relu(y + b)):
        """The layouts have `{}` for the axes of the window."""
        data, kernel = data.format(self.space), kernel.format(self.space)
        image = dict(zip("N" + self.space, self.image, strict=True), C=self.groups * self.depth)
        filters = dict(zip(self.space, self.taps, strict=True), O=self.filters, I=self.depth)
        filters["I" if self.transposed else "O"] *= self.groups
        build = getattr(nn, f"conv{len(self.taps)}d{'_transpose' * self.transposed}")
        settings = dict(self.settings, groups=self.groups, data_layout=data, kernel_layout=kernel)
        bias = [self.groups * self.filters if axis == "C" else 1 for axis in data]
        shapes = [image[axis] for axis in data], [filters[axis] for axis in kernel], bias
        return module(
            lambda x, w, b: epilogue(build(x, w, **settings), b), *shapes, dtype=self.dtype
        )

    def as_pytorch_has_it(self, **more):
        return self.module("NC{}", "IO{}" if self.transposed else "OI{}", **more)

    def as_the_kernel_has_it(self, **more):
        """A module that is one region and nothing else, and its spec."""
        spec = only_spec(mod := self.module("N{}C", "O{}I", **more))
        if isinstance(spec, GeneralConvSpec) and spec.taps_first:
            spec = only_spec(mod := self.module("N{}C", "{}IO", **more))
        return mod, spec


def tensors_for(mod, spec, sizes):
    """The spec's arrays, with NaN in the last, its symbols' values, and the right result."""
    arrays = random_inputs(mod, sizes)
    (wanted,) = interpret(mod, arrays, sizes)
    arrays.append(np.full(wanted.shape, np.nan).astype(spec.tensors[-1].dtype))
    symbols = [arrays[at].shape[axis] // part for at, axis, part in spec.symbol_sources()]
    return [arrays[tensor.argument] for tensor in spec.tensors], symbols, wanted


def by_numpy(spec, arrays, symbols):
    family_of(spec).evaluate(spec, arrays, symbols)


def simulated(spec, arrays, symbols):
    with mock.patch.dict(simulator.STAND_INS, {r"(?s)#define BYOC_MMA.*?#undef BYOC_MMA": _MMA}):
        simulator.run(spec, arrays, symbols)


def _transposed(extra=0, **settings):
    return {"output_padding": extra, **settings}


SAME, HALVED = {"padding": 1}, {"padding": 1, "strides": 2}
UNEVEN = {"strides": (3, 2), "dilation": (2, 3), "padding": (1, 4, 2, 0)}
OPEN = ({"n": 2, "h": 5, "v": 12}, {"n": 1, "h": 1, "v": 1}, {"n": 0, "h": 3, "v": 3})
DIRECT = {
    "depthwise 7x7": Conv((2, 9, 15), (7, 7), 64, 1, 1, {"padding": 3}),
    "depthwise, any size": Conv(("n", "h", "v"), (3, 3), 24, 1, 1, HALVED, "bfloat16", OPEN),
    "multiplier, all different": Conv((2, 17, 19), (2, 3), 5, 1, 3, UNEVEN, "float32"),
    "causal": Conv((2, 37), (4,), 16, 1, 1, {"padding": (6, 0), "dilation": 2}),
    "waveform": Conv((2, 203), (10,), 1, 1, 32, {"strides": 5}),
    "depthwise 3-D": Conv((1, 4, 5, 6), (3, 3, 3), 6, 1, 1, {"padding": 1, "strides": (2, 1, 1)}),
    "long window, odd groups": Conv((1, 3, 70), (3, 66), 2, 12, 6, {"padding": (1, 2)}),
    "depthwise transposed": Conv(
        (2, 5, 6), (4, 5), 4, 1, 2, _transposed((1, 2), strides=(2, 3), padding=(1, 4, 2, 0))
    ),
    "narrow groups, transposed 3-D": Conv(
        (1, 3, 2, 4), (3, 2, 3), 2, 10, 4, _transposed((1, 0, 1), **HALVED, dilation=(3, 1, 1))
    ),
}
HALO = {
    "groups of 4": Conv((1, 9, 15), (3, 3), 18, 4, 4, SAME),
    "groups of 8, any size": Conv(("n", "h", "v"), (3, 3), 3, 8, 16, HALVED, "bfloat16", OPEN),
    "groups of 24, dilated": Conv((1, 7, 6), (3, 3), 5, 24, 24, {"padding": 2, "dilation": 2}),
    "positional": Conv((1, 21), (19,), 2, 48, 48, {"padding": 9}),
    "narrow": Conv((2, 19, 21), (3, 3), 1, 16, 16, SAME),
    "narrow, any size": Conv(("n", "h", "v"), (3, 3), 1, 8, 24, HALVED, "bfloat16", OPEN),
    "vocoder": Conv((2, 150), (7,), 1, 32, 64, {"padding": 9, "dilation": 3}),
    "narrow 3-D": Conv(
        (2, 5, 7, 9), (2, 3, 2), 1, 24, 40, {**SAME, "strides": (2, 1, 1), "dilation": (3, 2, 1)}
    ),
}
PHASED = {
    "wide groups": Conv((3, 14, 13), (3, 3), 3, 72, 88, HALVED),
    "wide groups 1-D": Conv((3, 90), (5,), 2, 80, 72, {"padding": 20, "dilation": 10}),
    "fp32 groups": Conv((2, 17, 19), (2, 3), 2, 21, 19, UNEVEN, "float32"),
    "3-D": Conv((2, 5, 9, 8), (3, 3, 3), 1, 64, 40, {"padding": 1, "strides": (2, 1, 2)}),
    "3-D groups": Conv((2, 4, 5, 6), (2, 3, 3), 2, 24, 16, SAME, "bfloat16"),
    "transposed, any size": Conv(
        ("n", "h", "v"), (3, 3), 1, 64, 32, _transposed(1, **HALVED), sizes=OPEN
    ),
    "transposed 1-D": Conv((2, 50), (16,), 1, 128, 19, _transposed(strides=8, padding=4)),
    "transposed, all different": Conv((2, 7, 9), (2, 3), 2, 40, 24, _transposed((2, 1), **UNEVEN)),
    "transposed 3-D, with gaps": Conv(
        (2, 3, 4, 5), (2, 1, 3), 1, 32, 16, _transposed(strides=2, dilation=(1, 1, 2))
    ),
}
AS_2D = {
    "1-D": Conv(("n", 50), (3,), 1, 80, 24, HALVED, sizes=OPEN),
    "3-D, flat": Conv((2, 3, 6, 7), (1, 3, 3), 1, 16, 8, {"padding": (0, 1, 1)}),
    "3-D, along time": Conv((2, 5, 3, 4), (3, 1, 1), 1, 16, 8, {"padding": (1, 0, 0)}),
}
