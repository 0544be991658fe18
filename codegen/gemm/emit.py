"""Writes a GEMM region's source: an instantiation for each kernel, and the entry point's body."""

from collections.abc import Sequence

from ..cpp import MMA_NAMES, braces, constants, epilogue_members, fields, strided, struct
from ..expr.dtypes import DTYPES, FP8
from ..source import DeviceCode, RegionCode
from ..toolchain import cache
from .kernels import Choice, Kernel
from .plan import Plan
from .policies import PLAIN, Policies
from .spec import GemmSpec, Matrix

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


def _epilogue_struct(spec: GemmSpec) -> str:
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
    loop, scheduler, source = kernel.main_loop, policies.scheduler.type, policies.source.type
    preamble = "".join(f'#include "{header}"\n' for header in policies.device_headers(loop))
    config = [
        f"using ElementA = {DTYPES[spec.a_dtype].cuda};",
        f"using ElementB = {DTYPES[spec.b_dtype].cuda};",
        constants("int", kTileM=kernel.tile_m, kTileN=kernel.tile_n, kGroups=len(spec.outputs)),
        constants("bool", kAKMajor=spec.a.k_major, kBKMajor=spec.weights[0].k_major),
        f"using Scheduler = byoc::{scheduler};",
        f"using Source = byoc::{loop}::{source};",
    ]
    if kernel.uses_tma:
        config += _hopper_config(spec, kernel)
        preamble += "\nusing namespace byoc::hopper;\n"
        if kernel.wgmma_width(spec) not in _COMMON_WGMMA_WIDTHS:
            preamble = "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n" + preamble
    elif loop == "multistage":
        config += _multistage_config(spec, kernel)
    body = "\n".join([preamble, struct("Config", config), _epilogue_struct(spec)])
    tile = f"{kernel.schedule}_{kernel.tile_m}x{kernel.tile_n}"
    name = f"{policies.name}_{tile}_{cache.digest(body)[:12]}"
    shape = fields(
        tma=kernel.uses_tma,
        tile_m=kernel.tile_m,
        tile_n=kernel.tile_n,
        threads=kernel.threads(spec),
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
        f"byoc::Kernel<byoc::{scheduler}, byoc::{source}> {name}("
        f'"{name}", {name}_image, "{arch}",\n    {shape});',
        (name,),
    )


def _matrix(matrix: Matrix) -> str:
    return strided(matrix.tensor, matrix.batch, matrix.leading)


def problem_statements(spec: GemmSpec) -> list[str]:
    operands = [strided(o.tensor, o.rows) for output in spec.outputs for o in output.operands]
    widths = braces(output.n for output in spec.outputs)
    return [
        *(f"call.expect_equal_depths({left}, {right});" for left, right in spec.equal_sizes),
        "const byoc::Problem problem{",
        f"    .batch = {spec.batch}, .m = {spec.m}, .k = {spec.k}, .n = {widths},",
        f"    .a = {_matrix(spec.a)}, .b = {braces(map(_matrix, spec.weights))},",
        f"    .out = {braces(f't{output.tensor}' for output in spec.outputs)},",
        f"    .operands = {braces(operands)}}};",
    ]


def launches(
    spec: GemmSpec, plan: Plan, arch: str, policies: Policies = PLAIN
) -> tuple[list[str], list[DeviceCode]]:
    """The statements that launch a declared `problem`, and their kernels."""
    kernels: list[DeviceCode] = []
    body: list[str] = []

    def launch(condition: str | None, choice: Choice) -> None:
        kernels.append(kernel_code(spec, choice.kernel, arch, policies))
        start = f"if ({condition}) return " if condition else ""
        how = fields(stages=choice.stages, overlap=choice.overlap)
        given = filter(None, [policies.scheduler.argument(choice), policies.source.argument])
        body.append(f"{start}{kernels[-1].name}.launch(call, problem, {how},")
        body.append(f"    {', '.join(given)});")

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
    return RegionCode(
        [*(problem or problem_statements(spec)), *statements], header, kernels, others
    )
