"""Writes an attention region's source: the kernel's instantiation, and the entry point's body."""

import math
from collections.abc import Iterator

from ..cpp import MMA_NAMES, braces, constants, fields, strided, struct
from ..expr.dtypes import DTYPES, is_narrow_float
from ..expr.scalars import cuda_statements
from ..expr.sizes import ZERO, product
from ..gpu import HOPPER
from ..source import DeviceCode, RegionCode
from ..toolchain import cache
from . import prologues
from .decoding import DecodeKernel, mask_rows
from .kernels import Kernel, round_up, tile_alignment
from .plan import Plan
from .spec import LARGEST_COUNT, AttentionSpec, ScoreSteps, View

_GUARDS = {"none": "kNone", "all_masked": "kAllMasked", "any_nan": "kAnyNan"}


def _float(value: float) -> str:
    return f"{value!r}f" if math.isfinite(value) else "-__builtin_huge_valf()"


def _tile_members(spec: AttentionSpec, view: View) -> list[str]:
    return [
        f"using Element = {DTYPES[spec.dtype_of(view)].cuda};",
        constants("int", kAlignment=tile_alignment(spec, view)),
        constants("bool", kByRow=view.row_stride != ZERO, kByKey=view.column_stride != ZERO),
    ]


def _mask_struct(name: str, spec: AttentionSpec, number: int) -> str:
    mask = spec.masks[number]
    lines = [
        f"using Sum = {DTYPES[mask.sum_dtype].cuda};",
        constants("bool", kDropsOn=mask.drops_on, kReplaces=mask.replaces),
        constants("bool", kExempts=bool(spec.exempt_rows(number))),
    ]
    return struct(name, [*_tile_members(spec, mask.view), *lines])


def _steps_struct(spec: AttentionSpec, steps: ScoreSteps) -> str:
    """A soft cap ends in a tanh, whose error may then be a share of 1 instead of its result's."""
    program, last = steps.program, steps.program[-1]
    types = ["int", "int", *(DTYPES[spec.dtype_of(view)].cuda for view in steps.operands)]
    parameters = ", ".join(f"{kind} x{number}" for number, kind in enumerate(types))
    statements = cuda_statements(program)
    if last.op == "tanh" and is_narrow_float(spec.dtype):
        tanh = "coarse_tanh" if is_narrow_float(last.dtype) else "score_tanh"
        before = (f"  {line}" for line in cuda_statements(program[:-1]))
        statements = [f"return byoc::attention::{tanh}([&] {{", *before, "}());"]
    start = f"BYOC_DEVICE static float apply(const float* product, {parameters}) {{"
    return struct("ScoreSteps", [start, *(f"  {line}" for line in statements), "}"])


def _variant_config(spec: AttentionSpec) -> list[str]:
    kinds = {"kPacked": spec.packed, "kBounds": spec.bounds, "kBand": spec.band, "kNone": True}
    limits = next(name for name, part in kinds.items() if part)
    start = f"{spec.tensors[spec.packed.keys].dtype}_t" if spec.packed else "void"
    return [
        constants("auto", kLimits=f"byoc::attention::Limits::{limits}"),
        f"using Start = {start};",
        f"using Steps = {'ScoreSteps' if spec.steps else 'void'};",
        f"using Sink = {DTYPES[spec.dtype_of(spec.sink.view)].cuda if spec.sink else 'void'};",
    ]


def _hopper_config(spec: AttentionSpec, kernel: Kernel) -> list[str]:
    def atom(width: int, left: str, right_major: str) -> str:
        name = f"MMA_64x{width}x16_F32{MMA_NAMES[spec.dtype] * 2}_{left}S"
        return f"gmma::{name}<gmma::Major::K, gmma::Major::{right_major}>"

    return [
        f"using ScoreAtom = {atom(kernel.tile_n, 'S', 'K')};",
        f"using ValueAtom = {atom(round_up(spec.value_depth, 64), 'R', 'MN')};",
        constants("int", kQueryStages=kernel.query_stages, kStages=kernel.stages),
    ]


def _ampere_config(spec: AttentionSpec) -> list[str]:
    step = 32 // DTYPES[spec.dtype].bytes
    return [
        f"using Atom = cute::SM80_16x8x{step}_F32{MMA_NAMES[spec.dtype] * 2}F32_TN;",
        constants(
            "bool",
            kTf32=spec.tf32,
            kAlignedQ=spec.is_aligned(spec.q, spec.depth),
            kAlignedK=spec.is_aligned(spec.k, spec.depth),
            kAlignedV=spec.is_aligned(spec.v, spec.value_depth),
        ),
    ]


def _mask_names(spec: AttentionSpec) -> list[str]:
    return [f"Mask{number}" for number in range(len(spec.masks))]


def _operand_names(spec: AttentionSpec) -> list[str]:
    return [f"Operand{number}" for number in range(len(spec.step_operands))]


def _structs(spec: AttentionSpec, tile_n: int, config: list[str]) -> list[str]:
    """`config` is what only one kernel's Config has."""
    operands = zip(_operand_names(spec), spec.step_operands, strict=True)
    common = [
        f"using Element = {DTYPES[spec.dtype].cuda};",
        f"using Out = {DTYPES[spec.dtype_of(spec.out)].cuda};",
        constants("int", kTileN=tile_n, kDepth=spec.depth, kValueDepth=spec.value_depth),
        constants("auto", kGuard=f"byoc::attention::Guard::{_GUARDS[spec.guard]}"),
    ]
    return [
        *(_mask_struct(name, spec, number) for number, name in enumerate(_mask_names(spec))),
        *(struct(name, _tile_members(spec, view)) for name, view in operands),
        *([_steps_struct(spec, spec.steps)] if spec.steps else []),
        struct("Config", [*common, *_variant_config(spec), *config]),
    ]


def _decode_code(spec: AttentionSpec, kernel: DecodeKernel, arch: str) -> DeviceCode:
    block, warp = kernel.block_bytes(spec), kernel.warp_bytes(spec)
    indices = [f"{spec.dtype_of(pages.table)}_t" for pages in spec.pages or ()] or ["void"] * 2
    config = [
        constants("int", kRows=spec.item_rows, kStages=kernel.stages),
        constants("int", kBlockBytes=block, kWarpBytes=warp, kPartBytes=spec.part_bytes),
        f"using Masks = byoc::attention::decode::Masks<{', '.join(_mask_names(spec))}>;",
        f"using Operands = byoc::attention::decode::Operands<{', '.join(_operand_names(spec))}>;",
        f"using KeyPage = {indices[0]};",
        f"using ValuePage = {indices[1]};",
        f"using Prologue = {'GroupSteps' if spec.prologue else 'void'};",
        *_ampere_config(spec),
    ]
    include = '#include "byoc/attention/decode/kernel.cuh"\n'
    body = "\n".join([include, *prologues.source(spec), *_structs(spec, kernel.tile_n, config)])
    name = f"attention_decode_{kernel.tile_n}_{cache.digest(body)[:12]}"
    shape = fields(
        tile_n=kernel.tile_n,
        depth=spec.depth,
        value_depth=spec.value_depth,
        block_bytes=block,
        warp_bytes=warp,
        part_bytes=spec.part_bytes,
        hopper=arch == HOPPER,
        has_prologue=bool(spec.prologue),
    )
    return DeviceCode(
        name,
        f"{body}\nBYOC_DECODE_ATTENTION({name}, Config)\n",
        f'byoc::attention::decode::Launcher {name}("{name}", {name}_image, "{arch}", {shape});',
        (name,),
    )


def _tiled_code(spec: AttentionSpec, kernel: Kernel, arch: str) -> DeviceCode:
    """Lengths, strides and scales are run-time arguments, so regions share this source."""
    family = "hopper" if kernel.hopper else "ampere"
    masks, operands = (", ".join(["kTileN", *f(spec)]) for f in (_mask_names, _operand_names))
    config = [
        constants("int", kTileM=kernel.tile_m, kSharedBytes=kernel.shared_bytes(spec)),
        constants("int", kStoreLine=kernel.store_line(spec)),
        constants("bool", kCausal=spec.causal != "none"),
        constants("bool", kAlignedOut=spec.is_aligned(spec.out, spec.value_depth)),
        f"using Masks = byoc::attention::Masks<{masks}>;",
        f"using Operands = byoc::attention::OperandTiles<{operands}>;",
        *(_hopper_config(spec, kernel) if kernel.hopper else _ampere_config(spec)),
    ]
    body = "\n".join(
        [
            f'#include "byoc/attention/{family}.cuh"\n',
            f"using namespace byoc::attention::{family};\n",
            *_structs(spec, kernel.tile_n, config),
        ]
    )
    name = f"attention_{family}_{kernel.tile_m}x{kernel.tile_n}_{cache.digest(body)[:12]}"
    shape = fields(
        tma=kernel.hopper,
        tile_m=kernel.tile_m,
        tile_n=kernel.tile_n,
        depth=spec.depth,
        value_depth=spec.value_depth,
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes(spec),
    )
    return DeviceCode(
        name,
        f"{body}\nBYOC_{family.upper()}_ATTENTION({name}, Config)\n",
        f'byoc::attention::Kernel {name}("{name}", {name}_image, "{arch}",\n    {shape});',
        (name,),
    )


def _operand(spec: AttentionSpec, view: View) -> str:
    tensor = spec.tensors[view.tensor]
    whole = strided(view.tensor, view.batch, view.row_stride)
    offset = " + ".join(map(str, view.offset)) or 0
    size = (product(tensor.shape), DTYPES[tensor.dtype].bytes)
    return braces([whole, *size, offset, view.column_stride])


def _beyond_diagonal(spec: AttentionSpec, offset: int) -> str:
    if spec.causal != "BottomRight" or spec.packed:
        return str(offset)
    return f"std::abs({spec.queries} - {spec.keys}) + {offset}"


def _variant_fields(spec: AttentionSpec) -> Iterator[tuple[str, object]]:
    if spec.reach.first > -LARGEST_COUNT:
        yield "lowest", _beyond_diagonal(spec, spec.reach.first)
    if spec.bounds:
        sides = (spec.bounds.first, spec.bounds.end)
        yield "bounds", braces(_operand(spec, view) if view else "{}" for view in sides)
    if spec.packed:
        yield "starts", braces([f"t{spec.packed.queries}", f"t{spec.packed.keys}"])
        yield "start_count", spec.tensors[spec.packed.keys].shape[0]
        yield "bottom_right", int(spec.causal == "BottomRight")
    if spec.steps:
        yield "early_scale", _float(spec.steps.scale)
        yield "operands", braces(_operand(spec, view) for view in spec.steps.operands)
    if spec.sink:
        yield "sink", _operand(spec, spec.sink.view)
        yield "sink_scale", _float(1 / spec.late_scale)
    if spec.exemption:
        yield "exempt", _operand(spec, spec.exemption.view)


def _decode_layout(spec: AttentionSpec, kernel: DecodeKernel) -> str:
    pages = (braces([_operand(spec, p.table), p.size, p.count, p.stride]) for p in spec.pages or ())
    return fields(
        group=spec.group,
        mask_rows=mask_rows(spec),
        float_masks=any(spec.dtype_of(mask.view) != "bool" for mask in spec.masks),
        shares=braces([kernel.warps, kernel.splits, 1]),
        pages=braces(pages),
        spare="spare" if spec.spare_bytes() else "nullptr",
        spare_bytes=spec.spare_bytes(),
        prologue=prologues.arguments(spec),
    )


def emit(spec: AttentionSpec, plan: Plan, arch: str) -> RegionCode:
    spec = spec.in_parts()
    views = {"q": spec.q, "k": spec.k, "v": spec.v, "out": spec.out}
    problem = [
        f"    .batch = {spec.batch}, .queries = {spec.queries}, .keys = {spec.keys},",
        f"    .diagonal = {_beyond_diagonal(spec, spec.reach.last)},",
        f"    .scale = {_float(spec.scale)},",
        f"    .exponent = {_float(spec.late_scale * math.log2(math.e))},",
        *(f"    .{name} = {_operand(spec, view)}," for name, view in views.items()),
        f"    .masks = {braces(_operand(spec, mask.view) for mask in spec.masks)},",
        f"    .fills = {braces(_float(mask.fill) for mask in spec.masks)},",
        *(f"    .{name} = {value}," for name, value in _variant_fields(spec)),
        "});",
    ]
    body, kernels, header = [], [], "byoc/attention/launch.h"
    if spec.value_rows:
        body.append(f"call.expect_equal_depths({spec.keys}, {spec.value_rows});")
    for limit, kernel in plan.kernels:
        if isinstance(kernel, DecodeKernel):
            kernels.append(_decode_code(spec, kernel, arch))
            layout, header = f"{_decode_layout(spec, kernel)}, ", "byoc/attention/decode/launch.h"
        else:
            kernels.append(_tiled_code(spec, kernel, arch))
            layout = ""
        start = "" if limit is None else f"if ({plan.size} <= {limit}) return "
        body += [f"{start}{kernels[-1].name}.launch(call, {layout}{{", *problem]
    return RegionCode(body, header, kernels)
