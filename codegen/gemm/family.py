"""The back ends of GEMM specs."""

from ..family import Family, Settings
from ..source import RegionCode
from .emit import emit
from .evaluate import evaluate
from .packed.emit import emit as emit_packed
from .packed.evaluate import evaluate as evaluate_packed
from .packed.spec import PackedSpec
from .plan import plan
from .spec import GemmSpec, Matrix, Norm, Operand, Output
from .tuning import MatmulTuning


def _emit(spec: GemmSpec, settings: Settings) -> RegionCode:
    return emit(spec, plan(spec, settings.arch, settings.tuned, plain=True), settings.arch)


FAMILIES: dict[type, Family] = {
    GemmSpec: Family(_emit, evaluate, (Matrix, Norm, Operand, Output), MatmulTuning()),
    PackedSpec: Family(emit_packed, evaluate_packed),
}
