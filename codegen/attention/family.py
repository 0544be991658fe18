"""The back ends of attention specs."""

from ..family import Family, Settings
from ..source import RegionCode
from .emit import emit
from .evaluate import evaluate
from .plan import plan
from .spec import (
    AttentionSpec,
    Band,
    Bounds,
    Exemption,
    Mask,
    Packed,
    Pages,
    Prologue,
    ScoreSteps,
    Sink,
    View,
)
from .tuning import AttentionTuning


def _emit(spec: AttentionSpec, settings: Settings) -> RegionCode:
    return emit(spec, plan(spec, settings.arch, settings.tuned), settings.arch)


_PARTS = (View, Mask, Band, Bounds, Exemption, Packed, Pages, Prologue, ScoreSteps, Sink)
FAMILIES: dict[type, Family] = {AttentionSpec: Family(_emit, evaluate, _PARTS, AttentionTuning())}
