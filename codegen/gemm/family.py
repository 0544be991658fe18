"""The back ends of GEMM specs."""

from ..family import Family, Settings
from ..source import RegionCode
from .emit import emit
from .evaluate import evaluate
from .plan import plan
from .spec import GemmSpec, Matrix, Norm, Operand, Output
from .tuning import MatmulTuning


def _emit(spec: GemmSpec, settings: Settings) -> RegionCode:
    return emit(spec, plan(spec, settings.arch, settings.tuned, plain=True), settings.arch)


FAMILIES: dict[type, Family] = {
    GemmSpec: Family(_emit, evaluate, (Matrix, Norm, Operand, Output), MatmulTuning())
}
