"""Writes a packed GEMM's source: for few rows one kernel, and for many one ahead of the dense."""

import functools
import math
from dataclasses import replace

from ...cpp import braces, constants, fields, plain_kernel, struct
from ...expr.dtypes import DTYPES
from ...expr.sizes import Size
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

_KERNELS = "byoc/gemm/packed.cuh"
TILE_LINES, _RESIDENT_WARPS = 32, 16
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


def _names(spec: PackedSpec) -> str:
    return ", ".join(f"Weight{number}" for number in range(len(spec.decodes)))


def _run_length(spec: PackedSpec) -> int:
    length = math.gcd(_LONGEST_RUN_BYTES // spec.gemm.element_bytes, spec.gemm.k.factor)
    while length > _SHORTEST_RUN and not all(
        _decoder(program, length, tuple(spec.packed))[0] for program in spec.decodes
    ):
        length //= 2
    return length


def _kernel(macro: str, header: str, parts: list[str], arguments: str, arch: str) -> DeviceCode:
    body = "\n".join([f'#include "{header}"\n\nusing namespace byoc::packed;\n', *parts])
    name = f"gemm_{macro}_{digest(body, arguments)[:12]}"
    return plain_kernel(name, f"{body}\nBYOC_{macro.upper()}({name}, {arguments})\n", arch)


class Emitter:
    """For one matrix of each weight. A subclass brings another scheduler."""

    HEADER, KERNEL_HEADER, MACRO = "byoc/gemm/packed/launch.h", _KERNELS, "packed"

    def __init__(self, spec: PackedSpec, settings: Settings) -> None:
        self.spec, self.settings = spec, settings

    def row_tiles(self) -> int:
        """About how many blocks share a tile of columns."""
        return 1

    def rows_at_a_time(self) -> tuple[Size, int]:
        """The rows that meet one matrix, as a size and what to divide it by."""
        return self.spec.gemm.m, 1

    def problem(self) -> list[str]:
        return dense.problem_statements(self.spec.gemm)

    def scheduler(self) -> tuple[list[str], list[str]]:
        """What the kernel's macro takes first, and what the launch takes last."""
        return [], []

    def dense_product(self) -> RegionCode:
        gemm, arch = self.spec.gemm, self.settings.arch
        chosen = plan(gemm, arch, self.settings.tuned)
        choices = tuple(c for c in chosen.choices if c[0] is None or c[0] > self.spec.register_rows)
        return dense.emit(gemm, replace(chosen, choices=choices), arch)

    def _in_registers(self, tile_m: int) -> tuple[str, DeviceCode]:
        spec, (types, given) = self.spec, self.scheduler()
        gemm, length = spec.gemm, _run_length(spec)
        tiles = sum(-(-o.n.factor * gemm.products // TILE_LINES) for o in gemm.outputs)
        # As many as leave all blocks resident at once, and each warp something to do.
        blocks = -(-tiles * self.row_tiles() // SM_COUNT)
        room = min(_RESIDENT_WARPS // blocks, gemm.k.factor // (4 * length))
        warps = next(count for count in (16, 8, 4) if count <= max(room, 4))
        config = [
            f"using Element = {DTYPES[gemm.a_dtype].cuda};",
            constants("int", kTileM=tile_m, kWarps=warps, kRun=length, kGroups=len(gemm.outputs)),
        ]
        parts = [*_weights(spec, length), struct("Config", config), dense.epilogue_struct(gemm)]
        names = ", ".join([*types, "Config", "Epilogue", _names(spec)])
        kernel = _kernel(self.MACRO, self.KERNEL_HEADER, parts, names, self.settings.arch)
        operands = sum(len(output.operands) for output in gemm.outputs)
        shape = fields(tile_m=tile_m, tiles=tiles, warps=warps, operands=operands)
        arguments = ", ".join(["call", kernel.name, shape, "problem", "packed", *given])
        return f"byoc::multiply_packed({arguments});", kernel

    def _few_rows(self) -> tuple[list[str], list[DeviceCode]]:
        gemm, (m, parts) = self.spec.gemm, self.rows_at_a_time()
        low, high = _TILE_ROWS[gemm.element_bytes]
        tiles = (low, high) if m.symbols else (low if m.factor <= low * parts else high,)
        launches, kernels = zip(*map(self._in_registers, tiles), strict=True)
        lines = [f"const void* t{weight.tensor} = nullptr;" for weight in gemm.weights]
        lines += self.problem()
        lines += [f"if ({m} <= {low * parts}) return {launch}" for launch in launches[:-1]]
        return [*lines, f"return {launches[-1]}"], list(kernels)

    def _many_rows(self) -> RegionCode:
        spec, gemm = self.spec, self.spec.gemm
        length = math.gcd(16 // gemm.element_bytes, gemm.k.factor)
        parts = _weights(spec, length)
        kernel = _kernel("expand", _KERNELS, parts, _names(spec), self.settings.arch)
        *offsets, size = spec.dense_offsets()
        lines = [
            "byoc::Scratch scratch(call);",
            f"auto* dense = static_cast<char*>(spare ? spare : scratch.allocate({size}));",
            *(
                f"void* t{w.tensor} = dense + {at};"
                for w, at in zip(gemm.weights, offsets, strict=True)
            ),
        ]
        weights = braces(
            braces([f"t{w.tensor}", gemm.tensors[w.tensor].shape[0]]) for w in gemm.weights
        )
        runs = gemm.k.factor // length
        lines.append(f"byoc::expand_packed(call, {kernel.name}, {runs}, {weights}, packed);")
        code = self.dense_product()
        headers = [code.header, *code.other_headers, "byoc/host/scratch.h"]
        return RegionCode([*lines, *code.body], self.HEADER, [kernel, *code.kernels], headers)

    def emit(self) -> RegionCode:
        spec = self.spec
        start = f"const byoc::packed::Tensors packed{braces(f't{t}' for t in spec.packed)};"
        few, kernels = self._few_rows() if spec.register_rows else ([], [])
        if not spec.expands:
            return RegionCode([start, *few], self.HEADER, kernels)
        if few:
            few = [f"if ({spec.gemm.m} <= {spec.register_rows}) {{", *(f"  {x}" for x in few), "}"]
        many = self._many_rows()
        return replace(many, body=[start, *few, *many.body], kernels=[*kernels, *many.kernels])


def emit(spec: PackedSpec, settings: Settings) -> RegionCode:
    return Emitter(spec, settings).emit()
