"""Writes a spec's programs as one kernel, in which each has a range of the blocks."""

from collections.abc import Iterable
from dataclasses import replace

from ..cpp import braces
from ..expr.dtypes import DTYPES
from ..expr.sizes import Size, product
from ..family import Settings
from ..source import DeviceCode, RegionCode
from ..toolchain.cache import digest
from .schedule import Schedule, schedule
from .spec import PointwiseSpec, Program
from .statements import statements

_NARROW_LIMIT = (1 << 31) - (1 << 16)  # a block's last items may lie past the end
_MOST_VALUES_IN_PAIRS = 40  # of the 64 registers that a thread then has


def _function(head: str, lines: Iterable[str]) -> str:
    return f"\n{head} {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _blocks(program: Program, plan: Schedule) -> str:
    items = product(axis.extent for axis in plan.loops.kept)
    each = plan.tile or plan.kept_threads * (1 if program.row else plan.held)
    return f"({items} + {each - 1}) / {each}"


def _spans(spec: PointwiseSpec, tensors: Iterable[int]) -> set[Size]:
    loops = (axes for program in spec.programs for axes in (program.kept, program.row))
    points = (product(axis.extent for axis in axes) for axes in loops)
    return {*points, *spec.spans, *(product(spec.tensors[tensor].shape) for tensor in tensors)}


def _body(spec: PointwiseSpec, plans: list[Schedule]) -> list[str]:
    symbols = range(len(spec.symbol_sources()))
    lines = [f"[[maybe_unused]] const Index s{n} = size{n};" for n in symbols]
    lines.append("Index block = blockIdx.x;")
    *earlier, last = zip(spec.programs, plans, strict=True)
    for program, plan in earlier:
        own, blocks = [*statements(program, plan), "return;"], _blocks(program, plan)
        lines += [f"if (block < {blocks}) {{", *(f"  {x}" for x in own), "}", f"block -= {blocks};"]
    return lines + statements(*last)


def emit(spec: PointwiseSpec, settings: Settings) -> RegionCode:
    """With open sizes there are two kernels, and the call takes that of 32 bits if it can."""
    plans = list(map(schedule, spec.programs))
    threads = max(plan.kept_threads * plan.row_threads for plan in plans)
    plans = [replace(plan, kept_threads=threads // plan.row_threads) for plan in plans]
    written = {p.access(step).tensor for p in spec.programs for step in p.numbers_of("store")}
    used = sorted({a.tensor for p in spec.programs for a in p.accesses if a.tensor is not None})
    symbols, tensors = range(len(spec.symbol_sources())), [f"t{tensor}" for tensor in used]
    types = (f"{'const ' * (t not in written)}{DTYPES[spec.tensors[t].dtype].cuda}*" for t in used)
    pointers = (f"{kind} {tensor}" for kind, tensor in zip(types, tensors, strict=True))
    parameters = ", ".join([*pointers, *(f"int64_t size{n}" for n in symbols)])
    head = f"template <class Index>\nBYOC_DEVICE void run({parameters})"
    source = '#include "byoc/pointwise/kernel.cuh"\n' + _function(head, _body(spec, plans))

    spans = _spans(spec, used)
    is_wide = any(span.factor > _NARROW_LIMIT for span in spans if not span.symbols)
    open_spans = sorted(str(span) for span in spans if span.symbols and not is_wide)
    # A block that has a core to itself leaves the memory idle while it reduces.
    is_paired = threads > 256 and all(plan.values <= _MOST_VALUES_IN_PAIRS for plan in plans)
    bounds = f"{threads}, 2" if is_paired else str(threads)
    key = digest(source, str((bounds, is_wide, bool(open_spans))))[:12]
    chosen = name = f"{'reduce' if spec.programs[0].row else 'pointwise'}_{key}"
    kernels = {name: "uint64_t" if is_wide else "uint32_t"}
    if open_spans:
        kernels[f"{name}_wide"] = "uint64_t"
        chosen = f"std::max<int64_t>({braces(open_spans)}) > {_NARROW_LIMIT} ? {name}_wide : {name}"
    passed = ", ".join([*tensors, *(f"size{n}" for n in symbols)])
    for kernel, index in kernels.items():
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {kernel}({parameters})'
        source += _function(head, [f"run<{index}>({passed});"])
    objects = ", ".join(
        f'{kernel}("{kernel}", {name}_image, "{settings.arch}")' for kernel in kernels
    )

    blocks = " + ".join(map(_blocks, spec.programs, plans))
    arguments = ", ".join([chosen, blocks, str(threads), *tensors, *(f"s{n}" for n in symbols)])
    code = DeviceCode(name, source, f"byoc::PlainKernel {objects};", tuple(kernels))
    return RegionCode(
        [f"byoc::launch_pointwise(call, {arguments});"], "byoc/pointwise/launch.h", [code]
    )
