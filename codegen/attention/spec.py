"""The spec of an attention region."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import numpy as np

from ..errors import Cause, Unsupported
from ..expr.dtypes import DTYPES
from ..expr.scalars import Epilogue
from ..expr.sizes import ONE, ZERO, Mode, Modes, Shape, Size, coalesce
from ..floor import Demand
from ..gemm.spec import MAX_MODES
from ..pointwise.spec import PointwiseSpec, Program
from ..spec import OPTIONAL, Spec, Tensor

FLOATS = ("float16", "bfloat16", "float32")
MAX_DEPTH = 512
PART_DEPTH = 256  # the most columns of V whose sums fit in a warp's registers
FEW_QUERIES = 16  # up to here, the keys are split over blocks
WARP_ROWS = 16
# Only so few groups, with so many keys, leave parts for a second launch: one for each block.
_FEW_GROUPS, _MANY_KEYS, _MOST_PARTS = 64, 1024, 144
PAGE_STEP = 16  # a page holds whole tiles of keys
MAX_MASKS, MAX_STEP_OPERANDS, LARGEST_COUNT = 2, 4, 1 << 29  # as in attention/params.h
# The sum with a mask value this large is rounded as the graph rounds it, since that rounding
# decides what a fully masked row gives. The same number stands in attention/masks.cuh.
LARGE_MASK = 256.0

Causal = Literal["none", "TopLeft", "BottomRight"]
# Which rows of the result are zeros, where the softmax alone would give NaN.
Guard = Literal["none", "all_masked", "any_nan"]


@dataclass(frozen=True)
class View:
    """A matrix for each head of each sequence. The first starts at the sum of `offset`."""

    tensor: int
    offset: tuple[Size, ...]
    batch: Modes
    row_stride: Size
    column_stride: Size

    @property
    def sharing_heads(self) -> int:
        """The heads come in runs of this many that have one matrix."""
        return self.batch[-1].extent.factor if self.batch and self.batch[-1].stride == ZERO else 1


@dataclass(frozen=True)
class Mask:
    """A tensor over (query, key) that is added to the scores, in `sum_dtype`.

    Of a boolean one, the elements equal to `drops_on` add `fill`, or put it in the score's place.
    """

    view: View
    sum_dtype: str
    fill: float = 0.0
    drops_on: bool = False
    replaces: bool = False


@dataclass(frozen=True)
class Band:
    """Query i sees the keys from i + first to i + last, beyond a causal diagonal if there is one.

    An end that lies LARGEST_COUNT away is no limit.
    """

    FIRST_FORMAT: ClassVar[int] = 2
    first: int = -LARGEST_COUNT
    last: int = LARGEST_COUNT

    def __and__(self, other: "Band") -> "Band":
        return Band(max(self.first, other.first), min(self.last, other.last))


EVERY_KEY, CAUSAL = Band(), Band(last=0)


@dataclass(frozen=True)
class Bounds:
    """Columns of int32: each query's first key, and the one behind its last."""

    FIRST_FORMAT: ClassVar[int] = 2
    first: View | None
    end: View | None


@dataclass(frozen=True)
class Exemption:
    """A column of booleans: the queries whose scores the mask of that number leaves as they are."""

    FIRST_FORMAT: ClassVar[int] = 4
    mask: int
    view: View


@dataclass(frozen=True)
class Packed:
    """The tensors that say where each sequence starts, among the queries and among the keys."""

    FIRST_FORMAT: ClassVar[int] = 2
    queries: int
    keys: int


@dataclass(frozen=True)
class Pages:
    """Key j is row j % size of the page that column j // size of `table` names.

    The view of K or V is that of the first of `count` pages, which lie `stride` apart.
    """

    FIRST_FORMAT: ClassVar[int] = 2
    table: View
    size: int
    count: Size
    stride: Size


@dataclass(frozen=True)
class ScoreSteps:
    """A program of the product times `scale`. Its result is not rounded.

    Its first two operands are the positions of the query and of the key, and then come `operands`.
    """

    FIRST_FORMAT: ClassVar[int] = 2
    scale: float
    program: Epilogue
    operands: tuple[View, ...]


@dataclass(frozen=True)
class Sink:
    """A column of scores for a further key, whose value is zero. It joins right at the softmax."""

    FIRST_FORMAT: ClassVar[int] = 2
    view: View


@dataclass(frozen=True)
class Prologue:
    """Pointwise programs that store Q, or a row of K or of V. The fields are a PointwiseSpec's."""

    FIRST_FORMAT: ClassVar[int] = 2
    programs: tuple[Program, ...]
    spans: Shape
    written: tuple[tuple[int, int], ...]

    def alone(self, spec: Spec) -> PointwiseSpec:
        parts = self.programs, self.spans, self.written
        return PointwiseSpec(spec.tensors, spec.argument_count, *parts)


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """`softmax(masked(steps(q @ k.T) * scale) * late_scale) @ v`, for `batch` heads in all.

    `causal`, `band`, `bounds` and `packed` each hide keys, whatever their scores.
    """

    batch: Size
    queries: Size
    keys: Size
    depth: int
    value_depth: int
    q: View
    k: View
    v: View
    out: View
    scale: float
    masks: tuple[Mask, ...] = ()
    late_scale: float = 1.0
    causal: Causal = "none"
    guard: Guard = "none"
    tf32: bool = False
    band: Band | None = field(default=None, metadata=OPTIONAL)
    bounds: Bounds | None = field(default=None, metadata=OPTIONAL)
    packed: Packed | None = field(default=None, metadata=OPTIONAL)
    steps: ScoreSteps | None = field(default=None, metadata=OPTIONAL)
    sink: Sink | None = field(default=None, metadata=OPTIONAL)
    pages: tuple[Pages, Pages] | None = field(default=None, metadata=OPTIONAL)  # of K and V
    # If their number is only known to be that of the keys when the call checks it.
    value_rows: Size | None = field(default=None, metadata=OPTIONAL)
    prologue: Prologue | None = field(default=None, metadata=OPTIONAL)
    exemption: Exemption | None = field(default=None, metadata=OPTIONAL)

    def in_place(self) -> Mapping[int, int]:
        return dict(self.prologue.written if self.prologue else ())

    def spare_bytes(self) -> int:
        few = self.queries.factor <= FEW_QUERIES and self.batch.factor <= _FEW_GROUPS * self.group
        many = self.keys != self.queries and (self.keys.symbols or self.keys.factor >= _MANY_KEYS)
        return _MOST_PARTS * self.part_bytes if few and many and not self.packed else 0

    @property
    def item_rows(self) -> int:
        """For few queries. Fewer rows need less shared memory, and up to 8 half of the softmax."""
        rows = WARP_ROWS if self.queries.symbols else self.group * self.queries.factor
        return next((count for count in (4, 8) if rows <= count), WARP_ROWS)

    @property
    def part_bytes(self) -> int:
        """Of an item's sums over some of its keys."""
        return self.item_rows * (self.value_depth + 10) * 4

    @property
    def step_operands(self) -> tuple[View, ...]:
        return self.steps.operands if self.steps else ()

    def exempt_rows(self, mask: int) -> View | None:
        return self.exemption.view if self.exemption and self.exemption.mask == mask else None

    @property
    def group(self) -> int:
        """How many heads in a row share their K and V."""
        views = (self.k, self.v, *(pages.table for pages in self.pages or ()))
        return math.gcd(*(view.sharing_heads for view in views)) or 1

    @property
    def reach(self) -> Band:
        """What the causal mask and the band leave, counted from the causal diagonal."""
        return (self.band or EVERY_KEY) & (EVERY_KEY if self.causal == "none" else CAUSAL)

    def seen_keys(self, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray]:
        """Within `reach`: each query's first key, and the one behind its last."""
        diagonal = np.arange(queries) + abs(queries - keys) * (self.causal == "BottomRight")
        first, end = (
            np.clip(diagonal + n, 0, keys) for n in (self.reach.first, self.reach.last + 1)
        )
        return first, np.maximum(first, end)

    def dtype_of(self, view: View) -> str:
        return self.tensors[view.tensor].dtype

    @property
    def dtype(self) -> str:
        return self.dtype_of(self.q)

    def alignment(self, view: View, columns: Size) -> int:
        """The power of two, up to 16, that divides the bytes to each row's start and end."""
        steps = (*view.offset, *(mode.stride for mode in view.batch), view.row_stride, columns)
        element = DTYPES[self.dtype_of(view)].bytes
        return math.gcd(16, *(step.factor * element for step in steps))

    def is_aligned(self, view: View, columns: int) -> bool:
        """Whether its rows can move 16 bytes at a time."""
        return view.column_stride == ONE and self.alignment(view, Size(columns)) == 16

    def with_views(self, change: Callable[[View, Size, Size], View]) -> "AttentionSpec":
        """`change` gets each view, with its rows and its columns."""
        queries, keys, depth = self.queries, self.keys, Size(self.depth)
        steps, bounds, sink, exemption = self.steps, self.bounds, self.sink, self.exemption
        if steps:
            steps = replace(steps, operands=tuple(change(v, queries, keys) for v in steps.operands))
        if bounds:
            bounds = Bounds(*(v and change(v, queries, ONE) for v in (bounds.first, bounds.end)))
        return replace(
            self,
            q=change(self.q, queries, depth),
            k=change(self.k, keys, depth),
            v=change(self.v, keys, Size(self.value_depth)),
            masks=tuple(replace(m, view=change(m.view, queries, keys)) for m in self.masks),
            steps=steps,
            bounds=bounds,
            sink=sink and Sink(change(sink.view, queries, ONE)),
            exemption=exemption and replace(exemption, view=change(exemption.view, queries, ONE)),
            out=change(self.out, queries, Size(self.value_depth)),
        )

    def matrices(self) -> list[tuple[View, Size, Size]]:
        """Each view, with its rows and its columns."""
        found = []

        def note(view: View, rows: Size, columns: Size) -> View:
            found.append((view, rows, columns))
            return view

        self.with_views(note)
        return found

    def in_parts(self) -> "AttentionSpec":
        """As the kernels compute it: a wide V is two heads, which may share a few columns."""
        if self.value_depth <= PART_DEPTH:
            return self
        step = self.value_depth // 2 if self.value_depth % 8 else self.value_depth // 16 * 8

        def halved(view: View, stride: Size) -> View:
            return replace(view, batch=coalesce([*view.batch, Mode(Size(2), stride)]))

        return replace(
            self.with_views(lambda view, *_: halved(view, ZERO)),
            batch=self.batch * Size(2),
            value_depth=self.value_depth - step,
            v=halved(self.v, self.v.column_stride * Size(step)),
            out=halved(self.out, self.out.column_stride * Size(step)),
        )

    def with_tf32(self) -> "AttentionSpec":
        return replace(self, tf32=self.dtype == "float32")

    def validate(self) -> None:
        """Raise Unsupported unless some kernel computes this spec."""
        q, k, v, out = map(self.dtype_of, (self.q, self.k, self.v, self.out))
        if not (q == k == v and q in FLOATS and out in FLOATS):
            raise Unsupported(
                f"no attention kernel takes Q, K, V in {q}, {k}, {v} to {out}", Cause.DTYPE
            )
        if max(self.depth, self.value_depth) > MAX_DEPTH:
            raise Unsupported(
                f"attention takes heads of at most {MAX_DEPTH} elements", Cause.HEAD_SIZE
            )
        scales = (self.scale, self.late_scale, self.steps.scale if self.steps else 1)
        if not all(1e-18 < scale < 1e18 for scale in scales):
            raise Unsupported("attention's scale must be positive, between 1e-18 and 1e18")
        # The ends of packed sequences take one of V's.
        most = MAX_MODES - bool(self.packed)
        if max(len(view.batch) for view, *_ in self.in_parts().matrices()) > most:
            raise Unsupported(f"an operand's leading axes need more than {most} strides")

    def demand(self, symbols: Sequence[int] = ()) -> Demand:
        """Scores outside `reach` do not count. Those that a tensor masks do.

        Packed sequences are taken to be of one length.
        """
        batch, queries, keys = (s.value(symbols) for s in (self.batch, self.queries, self.keys))
        count = max(self.tensors[self.packed.keys].sizes(symbols)[0] - 1, 1) if self.packed else 1
        first, end = self.seen_keys(queries // count, keys // count)
        scores = count * int((end - first).sum())
        if count == 1 and queries:
            keys = int(end[-1] - first[0])
        seen = replace(self, keys=Size(keys))
        matrices = [(v, rows.value(symbols), n.value(symbols)) for v, rows, n in seen.matrices()]
        # A view may repeat its tensor's elements, or leave some out, and views may share a tensor.
        read = Counter[Tensor]()
        for view, rows, columns in matrices:
            modes = [(mode.extent.value(symbols), mode.stride) for mode in view.batch]
            modes += [(rows, view.row_stride), (columns, view.column_stride)]
            count = math.prod(extent for extent, stride in modes if stride != ZERO)
            if self.pages and view in (self.k, self.v):
                count = batch // self.group * rows * columns
            read[self.tensors[view.tensor]] += count * DTYPES[self.dtype_of(view)].bytes
        moved = sum(min(size, tensor.byte_count(symbols)) for tensor, size in read.items())
        operations = 2 * batch * scores * (self.depth + self.value_depth)
        return Demand(moved, operations, self.dtype, self.tf32)

    def describe(self) -> str:
        depths = " and ".join(map(str, dict.fromkeys((self.depth, self.value_depth))))
        features = ["packed sequences"] * bool(self.packed) + ["causal"] * (self.causal != "none")
        if self.band:
            first, last = self.reach.first, self.reach.last
            ends = [f"from {first:+}"] * (first > -LARGEST_COUNT)
            ends += [f"to {last:+}"] * (last < LARGEST_COUNT)
            features.append(f"keys {' '.join(ends)} of each query")
        features += [f"pages of {self.pages[0].size} keys"] if self.pages else []
        features += ["bounds for each query"] * bool(self.bounds)
        if self.steps:
            ops = (step.op for step in self.steps.program if step.args and step.op != "cast")
            features.append(f"{' + '.join(dict.fromkeys(ops)) or 'steps'} on the scores")
        features += ["sinks"] * bool(self.sink)
        features += [f"{self.dtype_of(mask.view)} mask" for mask in self.masks]
        features += ["exempt rows"] * bool(self.exemption)
        features += ["zeros for masked rows"] * (self.guard != "none")
        if self.prologue:
            features.append("steps in front" + ", cache written in place" * bool(self.in_place()))
        text = (
            f"{self.dtype}, {self.batch} heads of {depths}, "
            f"{self.queries} queries, {self.keys} keys"
        )
        return f"{text}; {', '.join(features)}" if features else text
