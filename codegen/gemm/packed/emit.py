"""Writes a packed GEMM's source: for few rows one kernel, and for many one ahead of the dense."""

import functools
import math
from dataclasses import replace

from ...cpp import braces, constants, fields, plain_kernel, struct
from ...expr.dtypes import DTYPES
from ...family import Settings
from ...pointwise.spec import Program
from ...source import DeviceCode, RegionCode
from ...toolchain.cache import digest
from .. import emit as dense
from ..launches import SM_COUNT
from ..plan import plan
from .decoder import Decoder
from .runs import Run
from .spec import PackedSpec

_HEADER = "byoc/gemm/packed/launch.h"
_PREAMBLE = '#include "byoc/gemm/packed.cuh"\n\nusing namespace byoc::packed;\n'
_TILE_LINES, _RESIDENT_WARPS = 32, 16
_TILE_ROWS = {2: (8, 16), 4: (1, 4)}  # by the bytes of an element
_LONGEST_RUN_BYTES, _SHORTEST_RUN = 64, 8
_MOST_WORDS = 7  # of a run; a thread holds those of eight


@functools.lru_cache(maxsize=256)
def _decoder(program: Program, length: int, packed: tuple[int, ...]) -> tuple[bool, list[str]]:
    """Whether a run of that length is light enough to be unrolled, and its struct's members."""
    decoder = Decoder(Run(program, length), packed)
    return decoder.words <= _MOST_WORDS and not decoder.checks, decoder.members()


def _weights(spec: PackedSpec, length: int) -> list[str]:
    members = (_decoder(program, length, tuple(spec.packed))[1] for program in spec.decodes)
    return [struct(f"Weight{number}", lines) for number, lines in enumerate(members)]


def _run_length(spec: PackedSpec) -> int:
    length = math.gcd(_LONGEST_RUN_BYTES // spec.gemm.element_bytes, spec.gemm.k.factor)
    while length > _SHORTEST_RUN and not all(
        _decoder(program, length, tuple(spec.packed))[0] for program in spec.decodes
    ):
        length //= 2
    return length


def _kernel(kind: str, parts: list[str], arguments: str, arch: str) -> DeviceCode:
    body = "\n".join([_PREAMBLE, *parts])
    name = f"gemm_{kind}_{digest(body, arguments)[:12]}"
    return plain_kernel(name, f"{body}\nBYOC_{kind.upper()}({name}, {arguments})\n", arch)


def _in_registers(spec: PackedSpec, tile_m: int, arch: str) -> tuple[str, DeviceCode]:
    gemm, length = spec.gemm, _run_length(spec)
    tiles = sum(-(-o.n.factor * gemm.products // _TILE_LINES) for o in gemm.outputs)
    # As many as leave all blocks resident at once, and each warp something to do.
    room = min(_RESIDENT_WARPS // -(-tiles // SM_COUNT), gemm.k.factor // (4 * length))
    warps = next(count for count in (16, 8, 4) if count <= max(room, 4))
    config = [
        f"using Element = {DTYPES[gemm.a_dtype].cuda};",
        constants("int", kTileM=tile_m, kWarps=warps, kRun=length, kGroups=len(gemm.outputs)),
    ]
    parts = [*_weights(spec, length), struct("Config", config), dense.epilogue_struct(gemm)]
    names = ", ".join(f"Weight{number}" for number in range(len(spec.decodes)))
    kernel = _kernel("packed", parts, f"Config, Epilogue, {names}", arch)
    operands = sum(len(output.operands) for output in gemm.outputs)
    shape = fields(tile_m=tile_m, tiles=tiles, warps=warps, operands=operands)
    return f"byoc::multiply_packed(call, {kernel.name}, {shape}, problem, packed);", kernel


def _few_rows(spec: PackedSpec, arch: str) -> tuple[list[str], list[DeviceCode]]:
    m, (low, high) = spec.gemm.m, _TILE_ROWS[spec.gemm.element_bytes]
    tiles = (low, high) if m.symbols else (low if m.factor <= low else high,)
    launches, kernels = zip(*(_in_registers(spec, tile, arch) for tile in tiles), strict=True)
    lines = [f"const void* t{weight.tensor} = nullptr;" for weight in spec.gemm.weights]
    lines += dense.problem_statements(spec.gemm)
    lines += [f"if ({m} <= {low}) return {launch}" for launch in launches[:-1]]
    return [*lines, f"return {launches[-1]}"], list(kernels)


def _many_rows(spec: PackedSpec, settings: Settings) -> RegionCode:
    gemm, arch = spec.gemm, settings.arch
    length = math.gcd(16 // gemm.element_bytes, gemm.k.factor)
    names = ", ".join(f"Weight{number}" for number in range(len(spec.decodes)))
    kernel = _kernel("expand", _weights(spec, length), names, arch)
    *offsets, size = spec.dense_offsets()
    lines = [
        "byoc::Scratch scratch(call);",
        f"auto* dense = static_cast<char*>(spare ? spare : scratch.allocate({size}));",
        *(
            f"void* t{w.tensor} = dense + {at};"
            for w, at in zip(gemm.weights, offsets, strict=True)
        ),
    ]
    weights = (braces([f"t{w.tensor}", gemm.tensors[w.tensor].shape[0]]) for w in gemm.weights)
    runs = gemm.k.factor // length
    lines.append(f"byoc::expand_packed(call, {kernel.name}, {runs}, {braces(weights)}, packed);")
    chosen = plan(gemm, arch, settings.tuned)
    choices = tuple(c for c in chosen.choices if c[0] is None or c[0] > spec.register_rows)
    code = dense.emit(gemm, replace(chosen, choices=choices), arch)
    headers = [code.header, *code.other_headers, "byoc/host/scratch.h"]
    return RegionCode([*lines, *code.body], _HEADER, [kernel, *code.kernels], headers)


def emit(spec: PackedSpec, settings: Settings) -> RegionCode:
    start = f"const byoc::packed::Tensors packed{braces(f't{t}' for t in spec.packed)};"
    few, kernels = _few_rows(spec, settings.arch) if spec.register_rows else ([], [])
    if not spec.expands:
        return RegionCode([start, *few], _HEADER, kernels)
    if few:
        few = [f"if ({spec.gemm.m} <= {spec.register_rows}) {{", *(f"  {x}" for x in few), "}"]
    many = _many_rows(spec, settings)
    return replace(many, body=[start, *few, *many.body], kernels=[*kernels, *many.kernels])
