"""A function of a built library as one CUDA graph. It needs TVM's runtime, and not PyTorch."""

import weakref
from typing import Any

import tvm_ffi
from cuda.bindings import driver
from tvm.runtime.vm import VirtualMachine

from ..codegen.errors import ByocError
from ..codegen.gpu import checked, using_card


class CudaGraph:
    """Records `function(*tensors)`. Each replay reads those same tensors and overwrites `result`.

    `executable` is what `byoc.compile` or `tvm.runtime.load_module` returned. To do the work on
    weights only once, record `main_prepared` with what `main_transform_params` gives.
    """

    def __init__(self, executable: Any, *tensors: Any, function: str = "main") -> None:
        devices = {str(t.device): t.device for t in tensors if isinstance(t, tvm_ffi.Tensor)}
        if len(devices) != 1 or not next(iter(devices)).startswith("cuda"):
            raise ByocError("a CUDA graph needs TVM tensors that are all on one GPU")
        (self._device,) = devices.values()
        self._tensors = tensors
        with using_card(self._device.index):
            self._vm = VirtualMachine(executable, self._device)
            self._instantiate(function)

    def _instantiate(self, function: str) -> None:
        self._vm[function](*self._tensors)  # loads the kernels
        # Waiting for the whole card would spoil what another thread is recording.
        checked(driver.cuStreamSynchronize(tvm_ffi.get_raw_stream(self._device)))
        # What comes from TVM's pool would go to the next caller, while the graph still uses it.
        memory: list[Any] = []

        def keep(_callee: Any, name: str, before: bool, value: Any, *_args: Any) -> None:
            if not before and name == "vm.builtin.alloc_storage":
                memory.append(value)

        self._vm.set_instrument(keep)
        recorded = self._record(self._vm[function])
        try:
            self._graph = checked(driver.cuGraphInstantiate(recorded, 0))
        finally:
            driver.cuGraphDestroy(recorded)
        flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        self._replayed = checked(driver.cuEventCreate(flags))
        owned = self._device.index, self._graph, self._replayed, memory
        weakref.finalize(self, _destroy, *owned).atexit = False

    def _record(self, function: Any) -> Any:
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        # Relaxed, so that TVM's pool may grow.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuStreamBeginCapture(stream, mode))
        try:
            with tvm_ffi.use_raw_stream(self._device, int(stream)):
                self.result = function(*self._tensors)
        except RuntimeError as error:
            raise ByocError(f"this function cannot be a CUDA graph: {error}") from error
        finally:
            ended = driver.cuStreamEndCapture(stream)
            driver.cuStreamDestroy(stream)
        return checked(ended)

    def replay(self) -> Any:
        """Launches on TVM's current stream, and returns `result`."""
        stream = tvm_ffi.get_raw_stream(self._device)
        with using_card(self._device.index):
            checked(driver.cuGraphLaunch(self._graph, stream))
            checked(driver.cuEventRecord(self._replayed, stream))
        return self.result


def _destroy(card: int, graph: Any, replayed: Any, _memory: list[Any]) -> None:
    """The memory goes back to TVM's pool once the last replay has ended."""
    with using_card(card):
        driver.cuEventSynchronize(replayed)
        driver.cuEventDestroy(replayed)
        driver.cuGraphExecDestroy(graph)
