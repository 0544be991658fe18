"""The back ends of a top-k and of a counting sort."""

from ..family import Family
from . import emit, evaluate
from .spec import CountingSortSpec, SortResult, TopKSpec

FAMILIES: dict[type, Family] = {
    TopKSpec: Family(emit.top_k, evaluate.top_k),
    CountingSortSpec: Family(emit.counting_sort, evaluate.counting_sort, [SortResult]),
}
