"""Writes a GEMM region's source: an instantiation for each kernel, and the entry point's body."""

from collections.abc import Sequence

from ..cpp import MMA_NAMES, braces, constants, epilogue_members, fields, strided, struct
from ..expr.dtypes import DTYPES, FP8
from ..source import DeviceCode, RegionCode
from ..toolchain import cache
from .kernels import Choice, Kernel
from .plan import Plan
from .policies import PLAIN, Policies
from .spec import GemmSpec, Matrix, Norm, Operand
from .thin import ThinChoice

# The other widths are in a header that is slow to parse.
_COMMON_WGMMA_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)


def _accumulator(spec: GemmSpec) -> str:
    return "S32" if DTYPES[spec.a_dtype].computes_as == "int" else "F32"


def _hopper_config(spec: GemmSpec, kernel: Kernel) -> list[str]:
    sides = [(spec.a_dtype, spec.a.k_major), (spec.b_dtype, spec.weights[0].k_major)]
    if kernel.schedule == "swapped":
        sides.reverse()
    types = _accumulator(spec) + "".join(MMA_NAMES[dtype] for dtype, _ in sides)
    atom = f"MMA_64x{kernel.wgmma_width(spec)}x{32 // spec.element_bytes}_{types}"
    atom += "_RS" if spec.exact else "_SS"
    if spec.element_bytes == 2:
        majors = (f"gmma::Major::{'K' if k_major else 'MN'}" for _, k_major in sides)
        atom += f"<{', '.join(majors)}>"
    else:
        atom += "_TN" if _accumulator(spec) == "S32" else "_TN<>"
    return [
        f"using Atom = gmma::{atom};",
        constants("auto", kSchedule=f"Schedule::k{kernel.schedule.capitalize()}"),
        constants("int", kStoreColumns=kernel.store_columns(spec)),
        constants("bool", kExact=spec.exact),
    ]


def _multistage_config(spec: GemmSpec, kernel: Kernel) -> list[str]:
    a, b = ("float16", "float16") if spec.a_dtype in FP8 else (spec.a_dtype, spec.b_dtype)
    types = _accumulator(spec) + MMA_NAMES[a] + MMA_NAMES[b] + _accumulator(spec)
    rows, columns = kernel.warps
    return [
        f"using Atom = cute::SM80_16x8x{32 // DTYPES[a].bytes}_{types}_TN;",
        constants("int", kWarpsM=rows, kWarpsN=columns, kStages=kernel.most_stages(spec)),
        constants("bool", kTf32=spec.tf32),
    ]


def epilogue_struct(spec: GemmSpec) -> str:
    kinds = spec.operand_kinds(spec.outputs[0])
    ragged = any(output.n.factor * spec.out_bytes % 16 for output in spec.outputs)
    lines = [
        constants("int", kProducts=spec.products),
        constants("bool", kRagged=ragged),
        *epilogue_members(spec.epilogue, DTYPES[spec.a_dtype].computes_as, kinds),
    ]
    return struct("Epilogue", lines)


def kernel_code(
    spec: GemmSpec, kernel: Kernel, arch: str, policies: Policies = PLAIN
) -> DeviceCode:
    """Sizes and strides are run-time arguments, so regions of any shape share this source."""
    loop, scheduler, source = kernel.main_loop, policies.scheduler.type, policies.source
    preamble = "".join(f'#include "{header}"\n' for header in policies.device_headers(loop))
    config = [
        f"using ElementA = {DTYPES[spec.a_dtype].cuda};",
        f"using ElementB = {DTYPES[spec.b_dtype].cuda};",
        constants("int", kTileM=kernel.tile_m, kTileN=kernel.tile_n, kGroups=len(spec.outputs)),
        constants("bool", kAKMajor=spec.a.k_major, kBKMajor=spec.weights[0].k_major),
        f"using Scheduler = byoc::{scheduler};",
        f"using Source = {source.device_type(kernel)};",
    ]
    if kernel.uses_tma:
        config += _hopper_config(spec, kernel)
        preamble += "\nusing namespace byoc::hopper;\n"
        if kernel.wgmma_width(spec) not in _COMMON_WGMMA_WIDTHS:
            preamble = "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n" + preamble
    elif loop == "multistage":
        config += _multistage_config(spec, kernel)
    parts = [preamble, *source.definitions(), struct("Config", config), epilogue_struct(spec)]
    body = "\n".join(parts)
    tile = f"{kernel.schedule}_{kernel.tile_m}x{kernel.tile_n}"
    name = f"{policies.name}_{tile}_{cache.digest(body)[:12]}"
    shape = fields(
        tma=kernel.uses_tma,
        tile_m=kernel.tile_m,
        tile_n=kernel.tile_n,
        threads=source.threads(kernel, spec),
        stage_bytes=kernel.stage_bytes(spec),
        other_shared_bytes=kernel.other_shared_bytes(spec),
        element_bytes=spec.element_bytes,
        out_bytes=spec.out_bytes,
        store_columns=kernel.store_columns(spec),
        groups=len(spec.outputs),
        products=spec.products,
        operands=len(spec.outputs[0].operands),
        a_k_major=spec.a.k_major,
        b_k_major=spec.weights[0].k_major,
        tf32=spec.tf32,
    ).replace(", .element_bytes", ",\n     .element_bytes")
    return DeviceCode(
        name,
        f"{body}\nBYOC_{loop.upper()}_GEMM({name}, Config, Epilogue)\n",
        f"byoc::Kernel<byoc::{scheduler}, {source.host_type()}> {name}("
        f'"{name}", {name}_image, "{arch}",\n    {shape});',
        (name,),
    )


def _norm_struct(spec: GemmSpec, norm: Norm) -> str:
    kinds = [(spec.tensors[vector].dtype, False, True) for vector in norm.vectors]
    lines = [
        constants("bool", kCentred=norm.centred),
        f"using Indices = std::make_integer_sequence<int, {len(kinds)}>;",
        *epilogue_members(norm.steps, "float", kinds),
    ]
    return struct("Norm", lines)


def thin_kernel_code(spec: GemmSpec, kernel: Kernel, arch: str) -> DeviceCode:
    rows = "NormalisedRows<Norm>" if spec.norm else "StreamedRows<Element, kTileM>"
    config = [
        f"using Element = {DTYPES[spec.a_dtype].cuda};",
        constants("int", kTileM=kernel.tile_m, kTileN=kernel.tile_n, kGroups=len(spec.outputs)),
        f"using Rows = byoc::thin::{rows};",
        f"using Weights = byoc::thin::DenseWeights<Element, kTileN, {spec.products}>;",
    ]
    parts = ['#include "byoc/gemm/thin.cuh"\n']
    parts += [_norm_struct(spec, spec.norm)] if spec.norm else []
    body = "\n".join([*parts, struct("Config", config), epilogue_struct(spec)])
    name = f"gemm_thin_{kernel.tile_m}x{kernel.tile_n}_{cache.digest(body)[:12]}"
    shape = fields(
        tile_n=kernel.tile_n,
        groups=len(spec.outputs),
        products=spec.products,
        operands=len(spec.outputs[0].operands),
    )
    return DeviceCode(
        name,
        f"{body}\nBYOC_THIN_GEMM({name}, Config, Epilogue)\n",
        f'byoc::ThinKernel {name}("{name}", {name}_image, "{arch}",\n    {shape});',
        (name,),
    )


def _thin_arguments(spec: GemmSpec, choice: ThinChoice) -> list[str]:
    how = fields(
        stages=choice.stages,
        stage_bytes=choice.stage_bytes(spec),
        shared_bytes=choice.shared_bytes(spec),
    )
    if spec.norm is None:
        return [how]
    vectors = braces(f"t{vector}" for vector in spec.norm.vectors)
    return [how, braces([f"float({spec.norm.epsilon!r})", vectors])]


def _strided(spec: GemmSpec, part: Matrix | Operand) -> str:
    if isinstance(part, Matrix):
        text = strided(part.tensor, part.batch, part.leading)
    else:
        text = strided(part.tensor, part.rows)
    if not part.start:
        return text
    name, offset = f"t{part.tensor}", part.start * DTYPES[spec.tensors[part.tensor].dtype].bytes
    return text.replace(name, f"static_cast<const char*>({name}) + {offset}", 1)


def problem_statements(spec: GemmSpec) -> list[str]:
    operands = [_strided(spec, o) for output in spec.outputs for o in output.operands]
    widths = braces(output.n for output in spec.outputs)
    weights = braces(_strided(spec, weight) for weight in spec.weights)
    return [
        *(f"call.expect_equal_depths({left}, {right});" for left, right in spec.equal_sizes),
        "const byoc::Problem problem{",
        f"    .batch = {spec.batch}, .m = {spec.m}, .k = {spec.k}, .n = {widths},",
        f"    .a = {_strided(spec, spec.a)}, .b = {weights},",
        f"    .out = {braces(f't{output.tensor}' for output in spec.outputs)},",
        f"    .operands = {braces(operands)}}};",
    ]


def launches(
    spec: GemmSpec, plan: Plan, arch: str, policies: Policies = PLAIN
) -> tuple[list[str], list[DeviceCode]]:
    """The statements that launch a declared `problem`, and their kernels."""
    kernels: list[DeviceCode] = []
    body: list[str] = []

    def launch(condition: str | None, choice: Choice | ThinChoice) -> None:
        if isinstance(choice, ThinChoice):
            kernels.append(thin_kernel_code(spec, choice.kernel, arch))
            how, *given = _thin_arguments(spec, choice)
        else:
            kernels.append(kernel_code(spec, choice.kernel, arch, policies))
            how = fields(stages=choice.stages, overlap=choice.overlap)
            given = [policies.scheduler.argument(choice), *filter(None, [policies.source.argument])]
        start = f"if ({condition}) return " if condition else ""
        call = ",\n    ".join(filter(None, [f"call, problem, {how}", ", ".join(given)]))
        body.extend(f"{start}{kernels[-1].name}.launch({call});".split("\n"))

    if plan.unaligned:
        launch(f"!problem.suits_tma({spec.element_bytes})", plan.unaligned)
    for limit, choice in plan.choices:
        launch(None if limit is None else f"{plan.size} <= {limit}", choice)
    return body, kernels


def emit(
    spec: GemmSpec, plan: Plan, arch: str, policies: Policies = PLAIN, problem: Sequence[str] = ()
) -> RegionCode:
    """`problem` declares the problem and the policies' arguments, if not `problem_statements`."""
    statements, kernels = launches(spec, plan, arch, policies)
    header, *others = policies.host_headers()
    if any(isinstance(choice, ThinChoice) for _, choice in plan.choices):
        others.append("byoc/gemm/thin/launch.h")
    return RegionCode(
        [*(problem or problem_statements(spec)), *statements], header, kernels, others
    )
