"""The specs of a top-k and of a counting sort."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ..expr.scalars import Epilogue
from ..expr.sizes import Size
from ..spec import Spec

WARP = 32
# A warp holds a row in its registers, and goes through all of it for each value that it takes.
WIDEST_ROW, MOST_TAKEN = 1024, 128
MOST_KEYS = 1024  # a block has a thread for each


@dataclass(frozen=True)
class TopKSpec(Spec):
    """The first `k` of each row of `scores`, or of its `softmax`, in the order of a stable sort.

    `values` gets their `epilogue`. If `normalised`, they are first divided by their sum.
    """

    FIRST_FORMAT: ClassVar[int] = 4
    rows: Size
    width: int
    k: int
    descending: bool
    scores: int
    softmax: bool
    indices: int | None
    values: int | None
    normalised: bool
    epilogue: Epilogue

    def describe(self) -> str:
        steps = ["softmax"] * self.softmax + [f"the {'top' if self.descending else 'low'} {self.k}"]
        steps += ["normalised"] * self.normalised
        steps += [step.op.removeprefix("fast_") for step in self.epilogue if step.args]
        dtype = self.tensors[self.scores].dtype
        return f"{dtype}, {self.rows} rows of {self.width}; {', '.join(steps)}"


Kind = Literal["keys", "order", "carried", "inverse", "counts", "ends"]


@dataclass(frozen=True)
class SortResult:
    """One of these, as `kind` says:

    - keys: the sorted keys.
    - order: where each of those came from, over the divisor `detail`.
    - carried: the tensor `detail`, in that order.
    - inverse: where each key went.
    - counts: how often the lowest possible key occurs, and each next one, for the tensor's length.
    - ends: the cumulative sum of those, which are first rounded to fp32 if `detail` is set.
    """

    tensor: int
    kind: Kind
    detail: int = 0


@dataclass(frozen=True)
class CountingSortSpec(Spec):
    """A stable sort of the `count` integers in `keys`, each clipped to `low` and `high`."""

    FIRST_FORMAT: ClassVar[int] = 4
    count: Size
    keys: int
    low: int
    high: int
    descending: bool
    results: tuple[SortResult, ...]

    def bins_of(self, result: SortResult) -> int:
        is_by_key = result.kind in ("counts", "ends")
        return self.tensors[result.tensor].sizes()[0] if is_by_key else 0

    @property
    def bins(self) -> int:
        return max(self.high - self.low + 1, *map(self.bins_of, self.results))

    def describe(self) -> str:
        kinds = ", ".join(result.kind for result in self.results)
        dtype = self.tensors[self.keys].dtype
        return f"{dtype}, {self.count} keys from {self.low} to {self.high}; {kinds}"
