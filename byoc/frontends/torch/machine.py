"""A built Relax module that runs on PyTorch's tensors, memory and stream."""

import ctypes
import functools
import importlib.util
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import tvm_ffi

from ...caching import libraries
from ...caching.context import context_of
from ...caching.slots import Slot
from ...codegen import gpu

if TYPE_CHECKING:
    from ...compiler.options import Options

_ALLOCATOR = "byoc.torch.allocate"
_FORGET = "forget_results"
_CPU, _CUDA, _POOL = 1, 2, 2  # as a virtual machine numbers devices and allocators
Source = Callable[[], tuple[Any, "Options"]]


class _Memory(threading.local):
    """Of the call that this thread is in."""

    def __init__(self) -> None:
        self.device: Any = None
        self.fresh: dict[int, Any] = {}
        self.log: list[int] | None = None
        self.offered: Mapping[int, Any] = {}


_memory = _Memory()


@tvm_ffi.register_global_func(_ALLOCATOR, override=True)
def _allocate(shape: Sequence[int]) -> Any:
    """PyTorch's allocator knows streams and graph capture, and TVM's pool does not."""
    size, log = max(shape[0], 1), _memory.log
    block = None if log is None else _memory.offered.get(len(log))
    if block is None or len(block) != size:
        block = torch.empty(size, dtype=torch.uint8, device=_memory.device)
    if log is not None:
        log.append(block.data_ptr())
    _memory.fresh[block.data_ptr()] = weakref.ref(block)
    return tvm_ffi.from_dlpack(block)


@contextmanager
def allocations(offered: Mapping[int, Any]) -> Iterator[list[int]]:
    """Lists the addresses that segments get. `offered` has bytes for some of them, by number."""
    _memory.log, _memory.offered = [], offered
    try:
        yield _memory.log
    finally:
        _memory.log, _memory.offered = None, {}


class _Watch(threading.local):
    def __init__(self) -> None:
        self.instrument_of: Callable[[Any, Options], Any] | None = None
        self.machines: dict[Machine, Any] = {}


_watch = _Watch()


@contextmanager
def watching(instrument_of: Callable[[Any, "Options"], Any]) -> Iterator[None]:
    """This thread's segments run with the instrument, if any, for their module and options."""
    _watch.instrument_of = instrument_of
    try:
        yield
    finally:
        _watch.instrument_of, _watch.machines = None, {}


def is_watched() -> bool:
    return _watch.instrument_of is not None


def _owned(result: Any) -> Any:
    """A storage that only this result has, from PyTorch's allocator."""
    fresh = _memory.fresh.pop(result.data_ptr(), None)
    # An input, a constant or another result must not be handed out as new.
    block = fresh and fresh()
    return (result.clone() if block is None else block).untyped_storage()


def options_on(device: Any, options: "Options") -> "Options":
    """A model on a GPU may have parts on the CPU, where there is nothing to tune."""
    if device.type != "cuda":
        return replace(options, target="cpu", tune=False, allocator=_ALLOCATOR)
    arch = gpu.canonical_arch("{}{}".format(*torch.cuda.get_device_capability(device)))
    return replace(options, target=arch, allocator=_ALLOCATOR)


def _on(device: Any) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _place(device: Any) -> Any:
    import tvm

    return gpu.tvm_device(device.index) if device.type == "cuda" else tvm.cpu()


def _virtual_machine(executable: Any, device: Any) -> Any:
    from tvm.runtime.vm import VirtualMachine

    if type(executable) is tvm_ffi.Module:
        # It was loaded before TVM was imported, and gets TVM's class by passing through.
        executable = tvm_ffi.Array([executable])[0]
    return VirtualMachine(executable, _place(device))


class Machine:
    """`source` gives its module and options. `stored` finds it in the cache, if it is there."""

    def __init__(self, executable: Any, vm: Any, device: Any, source: Source) -> None:
        self.device, self._executable, self._vm, self._source = device, executable, vm, source
        self.stored: dict[str, Any] | None = None
        self._place = tvm_ffi.device("cuda", device.index) if device.type == "cuda" else None
        self._functions: dict[str, Any] = {}
        # A virtual machine runs one call at a time.
        self._lock = threading.Lock()

    def _function(self, name: str) -> Any:
        if _watch.instrument_of is None:
            if name not in self._functions:
                self._functions[name] = self._vm[name]
            return self._functions[name]
        if self not in _watch.machines:
            # An instrument cannot be taken off again.
            _watch.machines[self] = vm = _virtual_machine(self._executable, self.device)
            if instrument := _watch.instrument_of(*self._source()):
                vm.set_instrument(instrument)
        return _watch.machines[self][name]

    def call(self, name: str, args: Sequence[Any]) -> list[Any]:
        """The function's results, which may share memory with anything."""
        _memory.device, _memory.fresh = self.device, {}
        stream: Any = nullcontext()
        if self.device.type == "cuda":
            current = torch._C._cuda_getCurrentRawStream(self.device.index)
            stream = tvm_ffi.use_raw_stream(self._place, current)
        with self._lock, _on(self.device), stream:
            results = self._function(name)(*args)
            self._function(_FORGET)()
        return [r if torch.is_tensor(r) else torch.from_dlpack(r.__dlpack__()) for r in results]

    def results(self, name: str, args: Sequence[Any]) -> list[tuple[Any, Any]]:
        """The shape of each row-major result, and a storage of its own that holds it."""
        return [(result.shape, _owned(result)) for result in self.call(name, args)]


_machines: "weakref.WeakValueDictionary[Any, Machine]" = weakref.WeakValueDictionary()


@functools.cache
def _has_runtime_alone(kind: str) -> bool:
    """Loads TVM's runtime without its Python package, which takes longer to import than a start."""
    folder = Path(importlib.util.find_spec("tvm").origin).with_name("lib")  # type: ignore[union-attr, arg-type]
    ctypes.CDLL(str(folder / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(folder / "libtvm_runtime_extra.so"))
    if kind == "cuda":
        gpu.load_tvms_cuda_library(folder)
    return tvm_ffi.get_global_func(f"device_api.{kind}", allow_missing=True) is not None


def _opened(stored: dict[str, Any], device: Any) -> tuple[Any, Any]:
    """A stored library, and a virtual machine for it."""
    is_alone = "tvm" not in sys.modules and _has_runtime_alone(device.type)
    if not is_alone:
        _place(device)  # which loads TVM's runtime for CUDA, or says why it cannot
    library = libraries.loaded(stored)
    if is_alone:
        card = (_CUDA, device.index, _POOL) if device.type == "cuda" else ()
        # This fails if it calls one of the few functions that TVM has in Python.
        with suppress(RuntimeError):
            vm = library["vm_load_executable"]()
            vm["vm_initialization"](*card, _CPU, 0, _POOL)
            return library, vm
    return library, _virtual_machine(library, device)


def stored_machine(stored: dict[str, Any], device: Any, source: Source) -> Machine:
    key = stored["library"], stored["context"], device
    if (machine := _machines.get(key)) is None:
        with _on(device):
            machine = Machine(*_opened(stored, device), device, source)
        machine.stored, _machines[key] = stored, machine
    return machine


def _built_machine(mod: Any, device: Any, options: "Options", slot: Slot) -> Machine:
    from tvm import relax

    from ...compiler import pipeline

    # A virtual machine keeps its last results alive, so it gets a function that has none.
    builder = relax.BlockBuilder(mod.clone())
    with builder.function(_FORGET, []):
        builder.emit_func_output(relax.Tuple([]))
    _place(device)  # so that a GPU that TVM cannot use fails before the long work
    with _on(device):
        with libraries.warnings_logged() as warnings:
            executable = pipeline.built(pipeline.partitioned(builder.get(), options), options)
        with libraries.linked(executable) if slot.lasting else nullcontext() as library:
            # What is saved after a virtual machine has had it prints a line for each constant.
            stored = slot.write(
                lambda: {**libraries.stored(library(), warnings), "context": slot.lasting}  # type: ignore[misc]
            )
        vm = _virtual_machine(executable, device)
    machine = Machine(executable, vm, device, lambda: (mod, options))
    machine.stored = stored
    return machine


def machine_for(mod: Any, device: Any, options: "Options") -> Machine:
    """Equal segments, such as those of a model's blocks, share one build while any is in use."""
    from tvm.ir import save_json

    slot = Slot(
        "a segment", lambda: save_json(mod), lambda: context_of(options, options.target != "cpu")
    )
    key = tvm_ffi.StructuralKey(mod), device, options, slot.lasting
    if (machine := _machines.get(key)) is None:
        machine = slot.read(lambda stored: stored_machine(stored, device, lambda: (mod, options)))
        machine = _machines[key] = machine or _built_machine(mod, device, options, slot)
    return machine
