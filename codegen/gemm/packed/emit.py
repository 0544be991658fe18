"""Writes a packed GEMM's source: a kernel of its own for few rows, and the dense one for many."""

import functools
from dataclasses import replace

from ...cpp import braces, constants, fields, plain_kernel, struct
from ...expr.dtypes import DTYPES
from ...expr.sizes import Size
from ...family import Settings
from ...source import DeviceCode, RegionCode
from ...toolchain.cache import digest
from .. import emit as dense
from ..kernels import Choice, hopper_can_run
from ..plan import plan
from ..policies import PLAIN, Policies
from ..spec import GemmSpec
from . import few_rows, staged, weights
from .spec import PackedSpec

_TILE_ROWS = {2: (8, 16), 4: (1, 4)}  # by the bytes of an element


class Emitter:
    """For one matrix of each weight. A subclass brings another scheduler."""

    HEADER, KERNEL_HEADER, MACRO = "byoc/gemm/packed/launch.h", "byoc/gemm/packed.cuh", "packed"

    def __init__(self, spec: PackedSpec, settings: Settings) -> None:
        self.spec, self.arch = spec, settings.arch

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

    def policies(self) -> Policies:
        return PLAIN

    def choice(self, problem: GemmSpec, tma: bool) -> Choice:
        return staged.best_choice(problem, tma)

    def _launch_for_few(self, tile_m: int) -> tuple[str, DeviceCode]:
        spec, gemm, (types, given) = self.spec, self.spec.gemm, self.scheduler()
        how = few_rows.blocking(spec, tile_m, self.row_tiles())
        config = [
            f"using Element = {DTYPES[gemm.a_dtype].cuda};",
            constants("int", kTileM=tile_m, kStrips=how.strips, kGroups=len(gemm.outputs)),
            constants("int", kWarps=how.warps, kResident=how.resident),
            constants("int", kRun=weights.run_length(spec)),
            constants("bool", kWholeTiles=how.has_whole_tiles(spec)),
        ]
        parts = [*weights.definitions(spec), struct("Config", config), dense.epilogue_struct(gemm)]
        body = "\n".join([f'#include "{self.KERNEL_HEADER}"\n', *parts])
        names = ", ".join([*types, "Config", "Epilogue", weights.names(spec)])
        name = f"gemm_{self.MACRO}_{digest(body, names)[:12]}"
        source = f"{body}\nBYOC_{self.MACRO.upper()}({name}, {names})\n"
        shape = fields(
            tile_m=tile_m,
            tile_n=how.tile_n(spec),
            warps=how.warps,
            tiles=how.tiles(spec),
            operands=sum(len(output.operands) for output in gemm.outputs),
        )
        arguments = ", ".join(["call", name, shape, "problem", "packed", *given])
        kernel = plain_kernel(name, source, self.arch, how.shared_bytes())
        return f"byoc::multiply_packed({arguments});", kernel

    def _few_rows(self) -> tuple[list[str], list[DeviceCode]]:
        gemm, (m, parts) = self.spec.gemm, self.rows_at_a_time()
        low, high = _TILE_ROWS[gemm.element_bytes]
        tiles = (low, high) if m.symbols else (low if m.factor <= low * parts else high,)
        launches, kernels = zip(*map(self._launch_for_few, tiles), strict=True)
        lines = [f"if ({m} <= {low * parts}) return {launch}" for launch in launches[:-1]]
        return [*lines, f"return {launches[-1]}"], list(kernels)

    def _many_rows(self, start: list[str]) -> RegionCode:
        spec, gemm = self.spec, self.spec.gemm
        best = functools.partial(self.choice, tma=hopper_can_run(gemm, self.arch))
        chosen = plan(gemm, self.arch, best)
        choices = tuple(c for c in chosen.choices if c[0] is None or c[0] > spec.few_rows)
        policies = staged.with_decoding(self.policies(), spec)
        return dense.emit(gemm, replace(chosen, choices=choices), self.arch, policies, start)

    def emit(self) -> RegionCode:
        spec = self.spec
        start = [
            f"const byoc::packed::Tensors packed{braces(f't{t}' for t in spec.packed)};",
            *(f"const void* t{weight.tensor} = nullptr;" for weight in spec.gemm.weights),
            *self.problem(),
        ]
        few, kernels = self._few_rows() if spec.few_rows else ([], [])
        if not spec.takes_many_rows:
            return RegionCode([*start, *few], self.HEADER, kernels)
        if few:
            few = [f"if ({spec.gemm.m} <= {spec.few_rows}) {{", *(f"  {x}" for x in few), "}"]
        many = self._many_rows([*start, *few])
        headers = [many.header, *many.other_headers]
        return RegionCode(many.body, self.HEADER, [*kernels, *many.kernels], headers)


def emit(spec: PackedSpec, settings: Settings) -> RegionCode:
    return Emitter(spec, settings).emit()
