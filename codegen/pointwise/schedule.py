"""Spreads a program's axes over blocks, threads and registers."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..expr.dtypes import DTYPES
from ..expr.indices import Axis, Given, Index, flattened
from ..expr.operators import OPERATORS
from ..expr.scalars import instruction_count
from ..expr.sizes import ONE, Size, product, static
from .loops import Loops
from .spec import REDUCTIONS, Program

TYPICAL_SIZE = 128  # of a symbol
_VECTOR_BYTES = 16
_BUSY_THREADS = 1 << 17  # half of what a large card holds at once
_THREADS, _MOST_THREADS = 256, 512
_MOST_VALUES = 64  # of one step, in a thread's registers
_MOST_INSTRUCTIONS = 4000  # that unrolling may lead to
_MOST_COLUMN_LANES = 8
_SMALL_WINDOW = 32
_SHORT_COLUMN = 256
_AHEAD_BYTES, _LARGE_BLOCK_BYTES = 8 << 20, 16 << 10
_MOST_STAGED_BYTES = 40 << 10
_LONGEST_GATHERED_RUN = 16
STAGE_BYTES = 16 << 10  # as in pointwise/kernel.cuh


class Ahead(NamedTuple):
    """Loads whose elements are also brought to L2 from so many places further along a kept axis."""

    accesses: frozenset[int]
    axis: Axis
    places: int


@dataclass(frozen=True)
class Schedule:
    """A thread computes the points of `lanes` side by side, `held` times over.

    The rest of the axes number the items. A block has `kept_threads` times `row_threads` threads,
    and neighbours differ in the row if `along_row`. `held` counts items of the row if there is
    one, and if that `is_long`, a thread takes them in a loop. A block with a `tile` takes
    that many items, and stores them through shared memory. With `taps`, the last lane is an axis of
    the row. The accesses that are `staged` move all of a block's rows through shared memory.
    """

    loops: Loops
    lanes: tuple[Axis, ...]
    kept_threads: int
    held: int
    row_threads: int = 1
    along_row: bool = False
    is_long: bool = False
    tile: int = 0
    taps: bool = False
    staged: frozenset[int] = frozenset()
    ahead: Ahead | None = None

    @property
    def values(self) -> int:
        """Of one step, in a thread."""
        return self.held * math.prod(lane.extent.factor for lane in self.lanes)


class _Stream(NamedTuple):
    """A tensor that makes up much of the traffic, and the axis along which it is contiguous."""

    axis: Axis
    element_bytes: int
    access: int


def _leading(program: Program, step: int) -> int:
    """The step itself; but a gather along a row reads near where its neighbouring indices point."""
    terms = program.access(step).index.terms
    given = [atom for atom, factor in terms if isinstance(atom, Given) and factor == ONE]
    if not given or program.row:
        return step
    source = program.steps[step].args[given[0].number]
    while program.steps[source].op in ("checked", "cast"):
        source = program.steps[source].args[0]
    return source if program.steps[source].op == "load" else step


def _streams(program: Program) -> list[_Stream]:
    """Stores first, since the cache gathers scattered loads better; then the largest."""
    weights = {
        step: program.touched(step).at(TYPICAL_SIZE) * DTYPES[program.steps[step].dtype].bytes
        for step in program.numbers_of("store", "load")
    }
    heavy = [step for step, weight in weights.items() if 5 * weight > max(weights.values())]
    heavy.sort(key=lambda step: (program.steps[step].op != "store", -weights[step]))
    return [
        _Stream(atom, DTYPES[program.steps[step].dtype].bytes, int(program.steps[step].value))
        for step in (_leading(program, step) for step in heavy)
        for atom, factor in program.access(step).index.terms
        if isinstance(atom, Axis) and factor == ONE
    ]


def _most_lanes(axis: Axis, streams: list[_Stream]) -> int:
    return _VECTOR_BYTES // max(stream.element_bytes for stream in streams if stream.axis == axis)


def _lanes_along(axis: Axis, streams: list[_Stream]) -> int:
    return math.gcd(axis.extent.factor, _most_lanes(axis, streams))


def _lengthened(loops: Loops, streams: list[_Stream]) -> list[_Stream]:
    """Vectors may run on past an axis's end, where only small tensors tell it from the next."""
    if len({stream.axis for stream in streams}) != 1:
        return streams
    axis, accesses = streams[0].axis, [loops.accesses[stream.access] for stream in streams]
    if _lanes_along(axis, streams) == _most_lanes(axis, streams) or any(a.guards for a in accesses):
        return streams
    for outer in loops.kept if axis in loops.kept else loops.row:
        if outer.extent.factor % 2 == 0 and all(
            a.index.factor_of(outer) == axis.extent for a in accesses
        ):
            joined = loops.join(outer, axis)
            return _lengthened(loops, [stream._replace(axis=joined) for stream in streams])
    return streams


def _gathering(loops: Loops, streams: list[_Stream]) -> list[_Stream]:
    """Where a short, odd run of the result lies across the input, a thread stores one vector.

    Its loads are then single elements, but a warp's lie in few lines.
    """
    stored, *others = dict.fromkeys(stream.axis for stream in streams)
    index = loops.accesses[streams[0].access].index
    if len(others) != 1 or _lanes_along(stored, streams) > 1:
        return streams
    run, by_stride = index.factor_of(others[0]), {index.factor_of(a): a for a in loops.kept}
    if run.symbols or not 1 < run.factor <= _LONGEST_GATHERED_RUN:
        return streams
    while others[0] in loops.kept and (outer := by_stride.pop(stored.extent, None)):
        stored = loops.join(outer, stored)
    return [streams[0]._replace(axis=stored)]


def _count(axes: list[Axis]) -> int:
    return product(axis.extent for axis in axes).at(TYPICAL_SIZE)


def _rounded_up(count: float) -> int:
    """To a power of two."""
    return 1 << max(math.ceil(count) - 1, 0).bit_length()


def _most_values(program: Program) -> int:
    cost = instruction_count(tuple(step for step in program.steps if step.op in OPERATORS))
    return max(8, min(_MOST_VALUES, _MOST_INSTRUCTIONS // (cost + len(program.steps))))


def _taken(loops: Loops, axis: Axis, size: int) -> tuple[list[Axis], list[Axis]]:
    """Takes an axis out of the loops: what is left of it, and its inner part of `size`, if any."""
    outer, inner = loops.split(axis, static(size))
    parts = [[part] if part.extent != ONE else [] for part in (outer, inner)]
    for axes in (loops.kept, loops.row):
        axes[:] = [other for other in axes if other not in (outer, inner)]
    return parts[0], parts[1]


def _staged(program: Program, loops: Loops, streams: list[_Stream]) -> Schedule | None:
    """Where the result's runs are too odd for vectors, a block turns several neighbours."""
    axes = list(dict.fromkeys(stream.axis for stream in streams))
    if len(axes) != 2 or (run := axes[0].extent).symbols:
        return None
    (stored, read), size = axes, streams[0].element_bytes
    width = _lanes_along(read, streams)
    is_odd = math.gcd(run.factor * size, _VECTOR_BYTES) < 8
    if not is_odd or width == 1 or loops.accesses[streams[0].access].index.factor_of(read) != run:
        return None
    most = min(STAGE_BYTES // size, _THREADS * min(_most_values(program), 32)) // run.factor
    runs = math.gcd(read.extent.factor, _rounded_up(most + 1) // 2 or 1, 64)
    if runs < width or runs * size < 2 * _VECTOR_BYTES:
        return None
    outer, (inner,) = _taken(loops, read, runs)
    loops.kept.append(inner)
    vectors, lanes = _taken(loops, inner, width)
    loops.kept[:] = [*(axis for axis in loops.kept if axis != stored), *outer, stored, *vectors]
    tile = run.factor * runs // width
    held = -(-tile // _THREADS)
    return Schedule(loops, tuple(lanes), -(-tile // (32 * held)) * 32, held, tile=tile)


def _sharing(program: Program, loops: Loops, lane: Axis, count: int) -> Axis | None:
    """The axis along which a thread had best take `count` vectors, as they share small operands."""
    loads = [loops.accesses[int(program.steps[step].value)] for step in program.numbers_of("load")]
    direct = [a for a in loads if not any(isinstance(atom, Given) for atom in a.atoms())]

    def saved(axis: Axis) -> int:
        shared = (a for a in direct if lane in a.axes() and axis not in a.axes())
        return sum(1 if a.index.factor_of(lane) == ONE else lane.extent.factor for a in shared)

    # Neighbouring threads must still read whole lines.
    axes = [
        axis
        for at, axis in enumerate(loops.kept)
        if axis.extent.factor % count == 0 and _count(loops.kept[at + 1 :]) >= 8
    ]
    best = max(reversed(axes), key=saved, default=None)
    return best if best and saved(best) > 1 else None


def _pointwise(program: Program, loops: Loops, streams: list[_Stream]) -> Schedule:
    """Where a tensor is read across, a thread turns a tile of it in its registers."""
    points, most = _count(loops.kept), _most_values(program)
    axes = list(dict.fromkeys(stream.axis for stream in streams))[:2]
    widths = [_lanes_along(axis, streams) for axis in axes]
    while (
        len(widths) > 1
        and min(widths) > 1
        and math.prod(widths) > min(most, 8 * points / _BUSY_THREADS)
    ):
        widths[1] //= 2
    taken = [_taken(loops, axis, width) for axis, width in zip(axes, widths, strict=True)]
    lanes = tuple(lane for _, own in taken for lane in own)
    if len(taken) > 1:
        # A warp covers whole lines along the axis of the wider vectors, and sectors of the other.
        wide, other = (taken[0][0], taken[1][0])[:: 1 if widths[0] >= widths[1] else -1]
        loops.kept += wide
        for axis in wide:
            small = not axis.extent.symbols and axis.extent.factor <= 8
            run = (
                axis.extent.factor
                if small
                else math.gcd(axis.extent.factor, 8 if min(widths) > 1 else 4)
            )
            outer, inner = _taken(loops, axis, run)
            other = [*outer, *other, *inner]
        loops.kept += other
    elif taken:
        loops.kept += taken[0][0]
    values = math.prod(widths)
    narrowest = min((stream.element_bytes for stream in streams), default=_VECTOR_BYTES)
    wanted = min(2 * _VECTOR_BYTES // (values * narrowest), most // values, 16)
    held = max(1, min(wanted, _rounded_up(points / values / _BUSY_THREADS / 4)))
    if len(lanes) == len(axes) == 1 and held > 1:
        count = min(2 * held, most // values, 4)
        if shared := _sharing(program, loops, lanes[0], count):
            at = loops.kept.index(shared)
            outer, own = _taken(loops, shared, count)
            loops.kept[at:at] = outer
            lanes, held = (*lanes, *own), 1
    return Schedule(loops, lanes, _THREADS if points >= values * _BUSY_THREADS else 128, held)


def _share(items: Size, threads: int, most: int) -> tuple[int, bool]:
    """How many items of a row a thread holds, and whether it needs a loop for more."""
    held = -(-items.factor // threads)
    return (min(most, 4), True) if items.symbols or held > most else (held, False)


def _rows(program: Program, loops: Loops, lanes: list[Axis]) -> Schedule:
    """Neighbouring threads share a row."""
    items, values = product(axis.extent for axis in loops.row), _count(lanes)
    rows, length = _count(loops.kept), items.at(4 * TYPICAL_SIZE)
    most = max(1, min(_most_values(program) // values, 16))
    usual = min(most, max(4, 16 // values))
    threads = _rounded_up(length / usual)
    if threads > _THREADS and length <= _THREADS * most and not items.symbols:
        threads = _THREADS  # each warp has its share in combining the totals
    # With few rows, more threads fill the card.
    threads = max(threads, _rounded_up(min(length, _BUSY_THREADS / 2 / rows)))
    threads = min(max(threads, min(_rounded_up(length), 2)), _MOST_THREADS)
    held, is_long = _share(items, threads, most)
    return Schedule(loops, tuple(lanes), max(1, 128 // threads), held, threads, True, is_long)


def _odd_rows(program: Program, loops: Loops, streams: list[_Stream]) -> Schedule | None:
    """Where a row is too odd for vectors, several whole ones still fill them."""
    axes, length = [*loops.kept, *loops.row], product(axis.extent for axis in loops.row)
    whole = flattened([Index.of(axis) for axis in axes], tuple(axis.extent for axis in axes))
    sizes = {stream.access: stream.element_bytes for stream in streams if stream.axis in loops.row}
    accesses = [loops.accesses[access] for access in sizes]
    if length.symbols or any(access.index != whole or access.guards for access in accesses):
        return None
    if max(sizes.values()) > 2:  # wider elements move fast enough one by one
        return None
    threads = _rounded_up(length.factor / min(_most_values(program), 32))
    rows = max(128 // threads, _VECTOR_BYTES // min(sizes.values()))
    fits = 0 < rows * length.factor * sum(sizes.values()) <= _MOST_STAGED_BYTES
    if (
        not fits
        or rows * threads > _MOST_THREADS
        or 2 * threads * _count(loops.kept) < _BUSY_THREADS
    ):
        return None
    held = -(-length.factor // threads)
    return Schedule(loops, (), rows, held, threads, along_row=True, staged=frozenset(sizes))


def _is_read_again(program: Program) -> bool:
    return len(program.numbers_of(*REDUCTIONS)) > 1 or program.stores_rows


def _columns(program: Program, loops: Loops, lanes: list[Axis], size: int = 0) -> Schedule:
    """Neighbouring threads have different rows, as in a pool, or a mean over an outer axis.

    `size` is the bytes of an element of the lanes.
    """
    items, columns = product(axis.extent for axis in loops.row), _count(loops.kept)
    length, most = (
        items.at(TYPICAL_SIZE),
        max(1, min((_most_values(program) + 8) // _count(lanes), 16)),
    )
    threads = min(_rounded_up(_BUSY_THREADS / columns), _rounded_up(length / 9))
    if _is_read_again(program):
        threads = max(threads, _rounded_up(length / most))  # so that the row is read once
    # Where the block has room, they cover a cache line.
    is_narrow = not lanes or (threads <= 32 and size * _count(lanes) < _VECTOR_BYTES)
    neighbours = min(_rounded_up(columns), 16 if is_narrow else 8 if threads <= 64 else 4)
    threads = min(threads, _MOST_THREADS // neighbours)
    held, is_long = _share(items, threads, most)
    kept_threads = max(neighbours, _THREADS // threads)
    return Schedule(loops, tuple(lanes), kept_threads, held, threads, False, is_long)


def _windows(program: Program, loops: Loops, streams: list[_Stream]) -> Schedule | None:
    """Where small windows slide along memory, a thread takes several, and reads them as one run."""
    read = next((stream for stream in streams if stream.axis in loops.row), None)
    window = product(axis.extent for axis in loops.row)
    is_small = not window.symbols and 0 < window.factor <= _SMALL_WINDOW
    if not (read and is_small and loops.kept) or program.stores_rows:
        return None
    axis, taps = loops.kept[-1], read.axis.extent.factor
    stride = loops.accesses[read.access].index.factor_of(axis)
    if stride.symbols or not 0 < stride.factor <= taps:
        return None
    # Neighbouring threads' runs start at most two vectors apart.
    most = 2 * _VECTOR_BYTES // (read.element_bytes * max(stride.factor, 2))
    most = min(most, (_most_values(program) + 8) // window.factor)
    if (width := math.gcd(axis.extent.factor, _rounded_up(most + 1) // 2 or 1)) == 1:
        return None
    outer, lanes = _taken(loops, axis, width)
    loops.kept += outer
    loops.row.remove(read.axis)
    return Schedule(loops, (*lanes, read.axis), _THREADS, window.factor // taps, taps=True)


def _ahead(program: Program, plan: Schedule, streams: list[_Stream]) -> Ahead | None:
    """A large block leaves the memory idle while it reduces, unless it fetches for a later one."""
    loads = {int(program.steps[step].value) for step in program.numbers_of("load")}
    read = {s.access: s.element_bytes for s in streams if s.access in loads}
    each = sum(read.values()) * _count([*plan.loops.row, *plan.lanes])
    if plan.is_long or not plan.lanes or each < _LARGE_BLOCK_BYTES:
        return None
    for at, axis in enumerate(plan.loops.kept):
        places = _AHEAD_BYTES // max(each * _count(plan.loops.kept[at + 1 :]), 1)
        if 0 < places < _count([axis]):
            return Ahead(frozenset(read), axis, places)
    return None


def schedule(program: Program) -> Schedule:
    loops = Loops(program.kept, program.row, program.accesses)
    streams = _lengthened(loops, _streams(program))
    if not program.row:
        streams = streams and _gathering(loops, streams)
        return _staged(program, loops, streams) or _pointwise(program, loops, streams)
    if not streams:
        return _rows(program, loops, [])
    if windows := _windows(program, loops, streams):
        return windows
    # A small window's taps are left to one thread, whose neighbours have the next windows.
    is_small = _count(loops.row) <= _SMALL_WINDOW and len(loops.row) > 1 and loops.kept
    if is_small and streams[0].axis in loops.row:
        return _columns(program, loops, [])
    axis = streams[0].axis
    width = _lanes_along(axis, streams)
    if axis not in loops.row:
        # Each thread of a column repeats the steps between the reductions, for each of its lanes.
        is_short = _is_read_again(program) and _count(loops.row) <= _SHORT_COLUMN
        outer, lanes = _taken(loops, axis, min(width, _MOST_COLUMN_LANES // (1 + is_short)))
        loops.kept += outer
        return _columns(program, loops, lanes, streams[0].element_bytes)
    if width == 1 and (odd := _odd_rows(program, loops, streams)):
        return odd
    outer, lanes = _taken(loops, axis, width)
    loops.row += outer
    plan = _rows(program, loops, lanes)
    return replace(plan, ahead=_ahead(program, plan, streams))
