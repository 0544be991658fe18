"""The back ends of convolution specs."""

from ..expr.window import Sweep, Window
from ..family import Family, Settings
from ..source import RegionCode
from . import narrow
from .emit import emit
from .evaluate import evaluate
from .general import choice
from .general.evaluate import evaluate as evaluate_general
from .general.spec import GeneralConvSpec, Geometry
from .plan import plan
from .spec import ConvSpec
from .tuning import ConvTuning


def _emit(spec: ConvSpec, settings: Settings) -> RegionCode:
    arch = settings.arch
    return narrow.emit(spec, settings) or emit(spec, plan(spec, arch, settings.tuned), arch)


FAMILIES: dict[type, Family] = {
    ConvSpec: Family(_emit, evaluate, (Sweep, Window), ConvTuning()),
    GeneralConvSpec: Family(choice.emit, evaluate_general, (Geometry,), choice.GeneralTuning()),
}
