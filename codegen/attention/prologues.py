"""The pointwise programs that the kernel for few queries runs first: each block those of its group.

They store to memory as in a launch of their own, and the block reads that behind a barrier. A small
one that attention does not read, such as the count of a cache's rows, goes with the first group.
"""

from dataclasses import replace

from ..cpp import braces, struct
from ..errors import Unsupported
from ..expr.dtypes import DTYPES
from ..expr.indices import Axis, Given
from ..expr.sizes import ONE, ZERO, Mode, Size, coalesce, product
from ..pointwise.schedule import Schedule, schedule
from ..pointwise.spec import Program
from ..pointwise.statements import statements
from .decoding import MOST_WARPS, is_readable
from .spec import AttentionSpec, View

_MOST_TENSORS, _MOST_SYMBOLS = 16, 4  # as in attention/decode/params.h
_NARROW_LIMIT = 1 << 30
_FEW_ITEMS = 128


def _programs(spec: AttentionSpec) -> tuple[Program, ...]:
    return spec.prologue.programs if spec.prologue else ()


def _tensors(spec: AttentionSpec) -> list[int]:
    return sorted({a.tensor for p in _programs(spec) for a in p.accesses if a.tensor is not None})


def _schedule(program: Program) -> Schedule:
    """A thread takes one item: that of its number, counted from `block`."""
    return replace(schedule(program), kept_threads=1, held=1)


def _stored(program: Program) -> list[int | None]:
    return [program.access(step).tensor for step in program.numbers_of("store")]


def _readers(spec: AttentionSpec, program: Program) -> list[View]:
    return [view for view, *_ in spec.matrices() if view.tensor in _stored(program)]


def _group_items(spec: AttentionSpec, program: Program) -> int:
    groups = spec.batch.over(Size(spec.group)) if _readers(spec, program) else ONE
    items = groups and product(axis.extent for axis in _schedule(program).loops.kept).over(groups)
    if not items or items.symbols:
        raise Unsupported("the groups of heads do not share its work evenly")
    return items.factor


def _is_a_counter(spec: AttentionSpec, program: Program) -> bool:
    """An empty batch has no group to run it."""
    is_small = _group_items(spec, program) <= _FEW_ITEMS and not _schedule(program).tile
    return (
        is_small and not spec.batch.symbols and spec.in_place().keys().isdisjoint(_stored(program))
    )


def _stores_by_group(spec: AttentionSpec, program: Program, view: View) -> bool:
    """Whether it stores one row of each of the view's matrices, in their order."""
    plan, (store,) = _schedule(program), program.numbers_of("store")
    index = plan.loops.accesses[int(program.steps[store].value)].index.plain()
    axes = (*plan.loops.kept, *plan.lanes)
    stored = coalesce(Mode(axis.extent, index.factor_of(axis)) for axis in axes)
    others = [(type(atom), step) for atom, step in index.terms if not isinstance(atom, Axis)]
    if view == spec.q:
        heads, rows, depth = view.batch, [], spec.depth
    else:
        heads, rows = view.batch, [(Given, view.row_stride)]
        depth = spec.depth if view == spec.k else spec.value_depth
        if spec.group > 1:
            heads = (*heads[:-1], Mode(heads[-1].extent.over(Size(spec.group)) or ZERO, ZERO))
    is_whole = index.offset == ZERO and not view.offset and not plan.tile
    return is_whole and others == rows and stored == coalesce([*heads, Mode(Size(depth), ONE)])


def check(spec: AttentionSpec) -> None:
    """Raise Unsupported unless a group reads nothing that another one's share stores.

    With one query a cache has one new row, so no two indices can name the same.
    """
    if spec.queries != ONE or spec.batch == ZERO or spec.pages or not is_readable(spec):
        raise Unsupported("only one query over a cache in one piece has steps in front")
    if len(_tensors(spec)) > _MOST_TENSORS or len(spec.symbol_sources()) > _MOST_SYMBOLS:
        raise Unsupported("the steps in front of attention have too many operands")
    for program in _programs(spec):
        if program.row:
            raise Unsupported("a step in front of attention reduces")
        if not (views := _readers(spec, program)) and _is_a_counter(spec, program):
            continue
        is_one = len(_stored(program)) == len(views) == 1
        if not (is_one and views[0] in (spec.q, spec.k, spec.v)):
            raise Unsupported("a step in front of attention gives more than its Q, K or V")
        if not _stores_by_group(spec, program, views[0]):
            raise Unsupported("a step in front of attention does not store head by head")
        _group_items(spec, program)


def arguments(spec: AttentionSpec) -> str:
    """A `PrologueArguments`."""
    symbols = range(len(spec.symbol_sources()) if spec.prologue else 0)
    return braces([braces(f"t{n}" for n in _tensors(spec)), braces(f"s{n}" for n in symbols)])


def source(spec: AttentionSpec) -> list[str]:
    """The programs start at different warps, so that they wait for their loads together."""
    if not spec.prologue:
        return []
    sizes = (*spec.prologue.spans, *(product(tensor.shape) for tensor in spec.tensors))
    is_wide = any(size.symbols or size.factor > _NARROW_LIMIT for size in sizes)
    lines = [f"using Index = uint{64 if is_wide else 32}_t;"]
    for place, tensor in enumerate(_tensors(spec)):
        kind = DTYPES[spec.tensors[tensor].dtype].cuda
        lines.append(f"auto* t{tensor} = ({kind}*)given.tensors[{place}];")
    for n in range(len(spec.symbol_sources())):
        lines.append(f"[[maybe_unused]] const int64_t size{n} = given.symbols[{n}];")
        lines.append(f"[[maybe_unused]] const Index s{n} = size{n};")
    lines.append("unsigned thread = threadIdx.x;")
    for program in spec.prologue.programs:
        items = _group_items(spec, program)
        end = str(items) if _readers(spec, program) else f"(group ? 0 : {items})"
        lines += [
            "#pragma unroll 1",
            f"for (unsigned own = thread; own < {end}; own += blockDim.x) {{",
            f"  const Index block = Index(group) * {items} + own - threadIdx.x;",
            *(f"  {line}" for line in statements(program, _schedule(program), waits=False)),
            "}",
        ]
        lines += ["thread = (thread < 32 ? blockDim.x + thread : thread) - 32;"] * min(
            -(-items // 32), MOST_WARPS
        )
    given = "const byoc::attention::decode::PrologueArguments& given"
    run = [f"BYOC_DEVICE static void run({given}, int group) {{", *(f"  {x}" for x in lines), "}"]
    return ['#include "byoc/pointwise/kernel.cuh"\n', struct("GroupSteps", run)]
