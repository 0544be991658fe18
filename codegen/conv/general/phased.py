"""A general convolution on the GEMM kernels, whose batch runs over its groups and phases."""

import math
from dataclasses import dataclass, replace

from ...expr.sizes import ONE, Mode, Size, product
from ...expr.window import Sweep
from ...gemm import emit as gemm
from ...gemm.kernels import DEPTH_BYTES, Choice
from ...gemm.launches import SM_COUNT
from ...gemm.plan import Plan
from ...gemm.policies import BANDED, Policies, Scheduler, Source
from ...gemm.spec import GemmSpec, Matrix, Output
from ...gpu import HOPPER
from ...source import RegionCode
from ..plan import LEAST_FILL, WITHOUT_TMA
from .source import declaration
from .spec import UNIT, GeneralConvSpec, Geometry

MAX_PHASES = 64  # as in conv/phased/params.h
_FOLDER = "byoc/conv/phased"
_CORNER_BITS = {4: 8, 5: 5}  # of TMA's im2col mode, by the tensor's rank


@dataclass(frozen=True)
class _Interleaved(Scheduler):
    run: int

    def argument(self, choice: Choice) -> str:
        return f"{{{BANDED.argument(choice)}, {self.run}}}"


def _scheduler(shape: Geometry) -> Scheduler:
    """Matrices that run side by side share the image in L2, and fill the output's lines together.

    But a block then meets only a few of them, so phases of unequal depth take a wave each.
    """
    is_even = all(
        a.taps % a.stride == 0 and math.gcd(a.stride, a.dilation) == 1 for a in shape.axes
    )
    return _Interleaved("Interleaved", _FOLDER, 2 if is_even or not shape.transposed else SM_COUNT)


def can_run(shape: Geometry) -> bool:
    return not shape.transposed or sum(axis.stride for axis in shape.axes) <= MAX_PHASES


def _for_tma(shape: Geometry) -> Geometry:
    """The groups take the place of the images, which move to a spare axis if there is one."""
    if shape.groups == 1 or not shape.is_flat:
        return shape
    _, y, x = shape.axes
    spare = replace(UNIT, size=shape.images, outputs=shape.images)
    return replace(shape, images=ONE, axes=(UNIT, spare, x) if y == UNIT else (spare, y, x))


def _rank(shape: Geometry) -> int:
    return 4 if shape.is_flat else 5


def _more_rows(axis: Sweep) -> int:
    """How many more rows a phase of a transposed convolution has than the image has pixels."""
    return -(-(axis.reach + 1 - axis.before - axis.after) // axis.stride) - 1


def _im2col_reaches(axis: Sweep, transposed: bool, bits: int) -> bool:
    lower, upper, reach = -axis.before, axis.after - axis.reach, axis.reach
    if transposed:
        lower = min(axis.before - axis.reach, 0) // axis.stride
        upper, reach = lower + _more_rows(axis), -(-axis.before // axis.stride) - lower
    fits = all(-(1 << bits) <= 2 * corner < 1 << bits for corner in (lower, upper))
    return fits and reach < 1 << bits and (transposed or axis.stride <= 8)


def kernels_arch(spec: GeneralConvSpec, arch: str) -> str:
    """The architecture whose GEMM kernels can take the convolution."""
    shape = _for_tma(spec.geometry)
    depth_bytes, bits = shape.depth * spec.element_bytes, _CORNER_BITS[_rank(shape)]
    takes = (
        arch == HOPPER
        and (spec.element_bytes == 2 or spec.tf32)
        and depth_bytes % 16 == 0
        and depth_bytes >= LEAST_FILL * DEPTH_BYTES
        and (shape.groups == 1 or spec.geometry.is_flat or shape.images == ONE)
        and all(_im2col_reaches(axis, shape.transposed, bits) for axis in shape.axes)
    )
    return arch if takes else WITHOUT_TMA


def as_gemm(spec: GeneralConvSpec, arch: str) -> GemmSpec:
    """A GEMM with the same tiles and epilogue, and the phases' mean depth, to choose a kernel."""
    shape = spec.geometry

    def rows(axis: Sweep) -> Size:
        if not shape.transposed:
            return axis.outputs
        return axis.size if axis.size.symbols else Size(axis.size.factor + _more_rows(axis))

    phases = math.prod(axis.stride for axis in shape.axes) if shape.transposed else 1
    tile = DEPTH_BYTES // spec.element_bytes if kernels_arch(spec, arch) == HOPPER else 1
    k = Size(-(-shape.taps // phases) * -(-shape.depth // tile) * tile)
    m, n = product([shape.images, *map(rows, shape.axes)]), Size(shape.filters)
    batch = Size(shape.groups * phases)
    image = Matrix(spec.image, True, k, ())
    weights = Matrix(spec.filter, True, k, (Mode(batch, n * k),))
    output = Output(spec.result, n, (weights,), spec.operands)
    return GemmSpec(
        spec.tensors, spec.argument_count, batch, m, k, image, (output,), spec.epilogue,
        tf32=spec.tf32,
    )  # fmt: skip


def emit(spec: GeneralConvSpec, plan: Plan, arch: str) -> RegionCode:
    """All kernels of the plan use TMA, or none does."""
    tma = plan.choices[0][1].kernel.uses_tma
    shape = _for_tma(spec.geometry) if tma else spec.geometry
    piece = math.gcd(shape.depth * spec.element_bytes, 16)
    source = Source(f"Phased<{_rank(shape) if tma else 5}, {piece}>", _FOLDER, "source")
    statements = [
        *declaration(replace(spec, geometry=shape)),
        "if (!conv.check(call)) return;",
        f"const byoc::{source.type} source(conv);",
        "const byoc::Problem problem = source.problem();",
    ]
    policies = Policies("conv_phased", _scheduler(shape), source)
    return gemm.emit(as_gemm(spec, arch), plan, arch, policies, statements)
