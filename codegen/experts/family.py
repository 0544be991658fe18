"""The back ends of grouped matmuls."""

from collections.abc import Sequence

import numpy as np

from ..family import Family, Settings
from ..gemm.packed.evaluate import with_dense_weights
from ..source import RegionCode
from .emit import emit
from .evaluate import evaluate
from .packed import GroupsEmitter, PackedGroupsSpec
from .plan import plan
from .spec import Gather, GroupedSpec


def _emit(spec: GroupedSpec, settings: Settings) -> RegionCode:
    return emit(spec, plan(spec, settings.arch), settings.arch)


def _emit_packed(spec: PackedGroupsSpec, settings: Settings) -> RegionCode:
    return GroupsEmitter(spec, settings).emit()


def _evaluate_packed(
    spec: PackedGroupsSpec, arrays: Sequence[np.ndarray], symbols: Sequence[int]
) -> None:
    evaluate(spec.gemm, with_dense_weights(spec, arrays), symbols)


FAMILIES: dict[type, Family] = {
    GroupedSpec: Family(_emit, evaluate, [Gather]),
    PackedGroupsSpec: Family(_emit_packed, _evaluate_packed),
}
