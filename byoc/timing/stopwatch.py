"""Stops a virtual machine ahead of each distinct kernel, and times that on copies of its tensors.

So a kernel sees the model's own sizes, indices and masks, and only the branches taken count.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm_ffi

from ..codegen.errors import ByocError
from ..codegen.expr.sizes import Size
from ..codegen.floor import Demand, floor
from ..codegen.spec import Spec, map_sizes
from ..codegen.tuning import tuner
from ..codegen.tuning.worker import copy_count
from ..compiler import backend
from ..compiler.options import Options
from ..compiler.partitioner import Partition
from ..compiler.signature import TRANSFORM_SUFFIX
from . import demands
from .demands import byte_count, is_tensor
from .timings import KernelRow, Timings, UntimedRow

_ROUNDS, _ENOUGH_MICROSECONDS = 15, 200_000
# Functions of a library that run on the host.
_ON_THE_HOST = ("shape_func", "byoc_wait_for_tensor", "byoc_enter", "byoc_allocate")
_RUN, _SKIP = 0, 1  # what an instrument answers


class _Kernel(NamedTuple):
    label: str
    problem: str
    demand: Demand
    spec: Spec | None = None


def _open_device(arch: str) -> Any:
    from ..codegen.tuning.device import Device

    return Device(arch)


def _shapes(args: Sequence[Any]) -> str:
    """The last tensor, which is a result, and then the others."""
    tensors = [f"{a.dtype}[{','.join(map(str, a.shape))}]" for a in args if is_tensor(a)]
    return " from ".join(filter(None, [tensors[-1], " ".join(dict.fromkeys(tensors[:-1]))]))


class _Build:
    """Knows the kernels of one library by their names."""

    def __init__(self, parts: Partition, options: Options) -> None:
        regions = (f for f in parts.mod.functions.values() if "Codegen" in f.attrs)
        self._patterns = {
            backend.symbol_of(f): backend.pattern_of(f)
            if backend.has_one_composite(f)
            else str(f.attrs["Codegen"])
            for f in regions
        }
        self._specs, self._settings = parts.specs(), options.settings()
        self._loops = demands.kernels_of(parts, options)
        self._given = {str(var.name_hint) for var in parts.mod.get_global_vars()}

    def works_on_weights(self, name: str) -> bool:
        return name.endswith(TRANSFORM_SUFFIX) and name not in self._given

    def is_kernel(self, callee: Any, name: str, args: Sequence[Any]) -> bool:
        """A Relax function is a closure, and the machine's own functions are global ones."""
        return name in self._patterns or (
            isinstance(callee, tvm_ffi.Function)
            and not name.startswith(_ON_THE_HOST)
            and tvm_ffi.get_global_func(name, allow_missing=True) is None
            and any(map(is_tensor, args))
        )

    def kernel(self, name: str, args: Sequence[Any]) -> _Kernel:
        label = self._patterns.get(name, f"tvm.{name}")
        if (spec := self._specs.get(name)) is None:
            return _Kernel(label, _shapes(args), demands.demand_of(self._loops.get(name), args))
        symbols = [args[at].shape[axis] // by for at, axis, by in spec.symbol_sources()]
        problem = map_sizes(spec, lambda size: Size(size.value(symbols))).describe()
        # What is empty has no problem to ask.
        is_empty = not all(tensor.byte_count(symbols) for tensor in spec.tensors)
        demand = Demand(0) if is_empty else self._settings.applied_to(spec).demand(symbols)
        return _Kernel(label, problem, demand, spec)


class Stopwatch:
    """Without its other ranks, `alone`, a collective is skipped and gives zeros."""

    def __init__(self, arch: str, alone: bool) -> None:
        self._card, self._device, self._alone = tuner.card_for(arch), _open_device(arch), alone
        self._rows: dict[_Kernel, KernelRow] = {}
        self._not_timed = Counter[tuple[str, str, str]]()

    def instrument(self, parts: Partition, options: Options) -> Callable[..., int]:
        """For `set_instrument` of a virtual machine that runs the build of `parts`."""
        build, at_load = _Build(parts, options), False
        known: dict[Any, _Kernel] = {}

        def around_call(callee: Any, name: str, before: bool, _result: Any, *args: Any) -> int:
            nonlocal at_load
            if build.works_on_weights(name):
                at_load = before
            elif before and build.is_kernel(callee, name, args):
                key = name, *(a.shape if is_tensor(a) else str(a) for a in args)
                if key not in known:
                    known[key] = build.kernel(name, args)
                return self._count(known[key], callee, args, calls=int(not at_load))
            return _RUN

        return around_call

    def _count(self, kernel: _Kernel, callee: Any, args: Sequence[Any], calls: int) -> int:
        if kernel.spec and "communicates" in kernel.spec.effects():
            reason = "it needs its other ranks, and its time is that of their links"
            self._not_timed[kernel.label, kernel.problem, reason] += calls
            if self._alone:
                self._device.set_bytes(args[-1], 0)
                return _SKIP
        elif not kernel.demand.bytes:
            self._not_timed[kernel.label, kernel.problem, "a tensor of it is empty"] += calls
        else:
            if kernel not in self._rows:
                least = floor(kernel.demand, self._card)
                try:
                    time = self._microseconds(callee, args, least.microseconds)
                except (ByocError, RuntimeError, ValueError, MemoryError) as error:
                    raise ByocError(
                        f"cannot time {kernel.label}, {kernel.problem}: {error}"
                    ) from error
                self._rows[kernel] = KernelRow(
                    kernel.label, kernel.problem, time, least, kernel.spec
                )
            self._rows[kernel].calls += calls
        return _RUN

    def _copied(self, args: Sequence[Any]) -> list[Any]:
        """A tensor that is given twice, as for a write in place, stays one."""
        copies: dict[Any, Any] = {}

        def copy(tensor: Any) -> Any:
            if (key := (tensor.data_ptr(), tensor.shape, str(tensor.dtype))) not in copies:
                copies[key] = self._device.empty(*key[1:]).copyfrom(tensor)
            return copies[key]

        return [copy(arg) if is_tensor(arg) and byte_count(arg) else arg for arg in args]

    def _microseconds(self, callee: Any, args: Sequence[Any], least: float) -> float:
        device, size = self._device, sum(byte_count(arg) for arg in args if is_tensor(arg))
        device.wait_for_all()
        copies = [self._copied(args) for _ in range(copy_count(least, size))]
        device.wait_for_all()

        def launch() -> None:
            for copy in copies:
                callee(*copy)

        with device.current():
            callee(*copies[0])  # loads the kernel
            device.synchronize()
            graph = device.capture(launch)
        samples: list[float] = []
        try:
            while len(samples) < _ROUNDS and sum(samples) < _ENOUGH_MICROSECONDS:
                samples.append(device.cold_microseconds(graph))
        finally:
            device.release(graph)
        return statistics.median(samples) / len(copies)

    def timings(self) -> Timings:
        rows = sorted(self._rows.values(), key=lambda row: (-row.lost, -row.total))
        left = [UntimedRow(*key[:2], calls, key[2]) for key, calls in self._not_timed.items()]
        return Timings(self._card.name, rows, left)
