"""The back ends of grouped matmuls."""

from ..family import Family, Settings
from ..source import RegionCode
from .emit import emit
from .evaluate import evaluate
from .plan import plan
from .spec import GroupedSpec


def _emit(spec: GroupedSpec, settings: Settings) -> RegionCode:
    return emit(spec, plan(spec, settings.arch), settings.arch)


FAMILIES: dict[type, Family] = {GroupedSpec: Family(_emit, evaluate)}
