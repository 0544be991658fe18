"""Gives a plain convolution of few channels to the halo kernel, which loads each pixel once."""

from ..family import Settings
from ..source import RegionCode
from .general import halo
from .general.spec import UNIT, GeneralConvSpec, Geometry
from .plan import joined_taps, problems, uses_tma
from .spec import ConvSpec


def as_general(spec: ConvSpec) -> GeneralConvSpec:
    window, (output,) = spec.window, spec.outputs
    axes = UNIT, window.y, window.x
    shape = Geometry(window.images, axes, 1, window.channels, output.n.factor, False)
    return GeneralConvSpec(
        spec.tensors, spec.argument_count, shape, spec.a.tensor, spec.weights[0].tensor, False,
        output.tensor, output.operands, spec.epilogue,
    )  # fmt: skip


def tiles(spec: ConvSpec) -> list[halo.HaloTile]:
    """The most promising first; none if the halo kernel cannot compute it."""
    if spec.outputs[0].n.symbols:
        return []
    return halo.ranked_tiles(as_general(spec).geometry, spec.element_bytes)


def gains(spec: ConvSpec, arch: str) -> bool:
    """Whether an untuned build takes the first tile."""
    tma = uses_tma(spec, arch)
    joined = joined_taps(spec) if tma else 1
    return bool(tiles(spec)) and halo.beats_gemm(as_general(spec).geometry, tma, joined)


def emit(spec: ConvSpec, settings: Settings) -> RegionCode | None:
    """None leaves it to the GEMM kernels. Of several buckets, the largest decides."""
    if not (offered := tiles(spec)):
        return None
    measured = settings.tuned and settings.tuned(problems(spec)[None])
    choice = measured or (offered[0] if gains(spec, settings.arch) else None)
    if not isinstance(choice, halo.HaloTile):
        return None
    return halo.emit(as_general(spec), choice, settings.arch)
