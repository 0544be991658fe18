"""Decides how a convolution's patches are loaded, and by which kernel at which sizes."""

from collections.abc import Sequence
from dataclasses import replace

from ..expr.sizes import Size, product
from ..expr.window import Sweep
from ..family import Tuned
from ..gemm import plan as gemm
from ..gemm.kernels import DEPTH_BYTES, Choice, hopper_can_run
from ..gemm.spec import GemmSpec
from ..problems import at_sizes
from .spec import ConvSpec

WITHOUT_TMA = "sm_80"
# TMA pads each tap to whole tiles. With less of them filled, mma.sync on dense tiles is faster.
LEAST_FILL = 0.25


def _im2col_reaches(sweep: Sweep) -> bool:
    """The limits of TMA's im2col mode in four dimensions."""
    corners = (-sweep.before, sweep.after - sweep.reach)
    return sweep.stride <= 8 and sweep.reach < 256 and all(-128 <= c < 128 for c in corners)


def joined_taps(spec: ConvSpec) -> int:
    """How many taps of a line TMA loads as one: all, if they are contiguous and tiles have room."""
    x = spec.window.x
    contiguous = x.dilation == 1 and x.before == x.after == 0
    return x.taps if contiguous and spec.window.channels * spec.element_bytes % DEPTH_BYTES else 1


def uses_tma(spec: ConvSpec, arch: str) -> bool:
    window, joined = spec.window, joined_taps(spec)
    pixel_bytes = window.channels * spec.element_bytes
    # In pixels: to the next window, to the next line, and to the filter's next tap.
    strides = (window.x.stride if joined > 1 else 1, window.x.size.factor, joined)
    return (
        hopper_can_run(spec, arch)
        and all(stride * pixel_bytes % 16 == 0 for stride in strides)
        and pixel_bytes * joined >= LEAST_FILL * DEPTH_BYTES
        and _im2col_reaches(window.y)
        and (joined > 1 or _im2col_reaches(window.x))
    )


def kernels_arch(spec: ConvSpec, arch: str) -> str:
    """The architecture whose GEMM kernels can take the convolution."""
    return arch if uses_tma(spec, arch) else WITHOUT_TMA


def _fitted(sweep: Sweep) -> Sweep:
    """The image's size and the output's may be two symbols, whose values were chosen apart."""
    least = (sweep.outputs.factor - 1) * sweep.stride + sweep.reach + 1 - sweep.before - sweep.after
    fits = least <= sweep.size.factor < least + sweep.stride
    return sweep if fits else replace(sweep, size=Size(max(least, 0)))


def _problem(spec: ConvSpec, symbols: Sequence[int]) -> ConvSpec:
    plain, window = spec.concrete(symbols), at_sizes(spec.window, symbols)
    window = replace(window, y=_fitted(window.y), x=_fitted(window.x))
    elements = product([window.images, window.y.size, window.x.size, Size(window.channels)])
    tensors = list(plain.tensors)
    tensors[plain.a.tensor] = replace(tensors[plain.a.tensor], shape=(elements,))
    return ConvSpec(window=window, **vars(replace(plain, tensors=tuple(tensors))))


def problems(spec: ConvSpec) -> dict[int | None, ConvSpec]:
    """By the limits of their buckets. An image of open height and width grows along both."""
    sides = {*spec.window.y.outputs.symbols, *spec.window.x.outputs.symbols}
    return {limit: _problem(spec, symbols) for limit, symbols in gemm.buckets(spec, sides)}


def plan(spec: ConvSpec, arch: str, tuned: Tuned | None) -> gemm.Plan:
    """A bucket takes its own measurement, else that of the GEMM of its size, else the model's."""
    if tuned is None:
        return gemm.plan(spec, kernels_arch(spec, arch))
    own = dict(zip(gemm.problems(spec).values(), problems(spec).values(), strict=True))

    def measured(plain: GemmSpec) -> Choice | None:
        known = (c for c in map(tuned, (own[plain], plain)) if isinstance(c, Choice))
        return next((c for c in known if c.kernel.uses_tma == uses_tma(spec, arch)), None)

    return gemm.plan(spec, kernels_arch(spec, arch), measured)
