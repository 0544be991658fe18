"""A function of a built library as one CUDA graph. It needs TVM's runtime, and not PyTorch."""

import weakref
from typing import Any

import tvm_ffi
from cuda.bindings import driver
from tvm.runtime.vm import VirtualMachine

from .codegen.errors import ByocError
from .codegen.gpu import checked
from .signature import PREPARED_SUFFIX, TRANSFORM_SUFFIX


class CudaGraph:
    """Records `function(*tensors)`. Each replay reads those same tensors and overwrites `result`.

    `executable` is what `byoc.compile` or `tvm.runtime.load_module` returned. Work on parameters
    that are weights is done here, once.
    """

    def __init__(self, executable: Any, *tensors: Any, function: str = "main") -> None:
        devices = {str(t.device): t.device for t in tensors if isinstance(t, tvm_ffi.Tensor)}
        if len(devices) != 1 or not next(iter(devices)).startswith("cuda"):
            raise ByocError("a CUDA graph needs TVM tensors that are all on one GPU")
        (self._device,) = devices.values()
        self._vm = VirtualMachine(executable, self._device)
        self._tensors = list(tensors)
        if self._vm.module.implements_function(function + PREPARED_SUFFIX):
            inputs = len(tensors) - self._vm._get_function_arity(function + TRANSFORM_SUFFIX)
            self._tensors[inputs:] = self._vm[function + TRANSFORM_SUFFIX](*tensors[inputs:])
            function += PREPARED_SUFFIX
        self._vm[function](*self._tensors)  # loads the kernels
        checked(driver.cuCtxSynchronize())
        # TVM would hand the function's memory to the next caller, while the graph still uses it.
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
        weakref.finalize(self, _destroy, self._graph, memory).atexit = False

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
        checked(driver.cuGraphLaunch(self._graph, tvm_ffi.get_raw_stream(self._device)))
        return self.result


def _destroy(graph: Any, _memory: list[Any]) -> None:
    """The memory goes back to TVM's pool once the last replay has ended."""
    driver.cuCtxSynchronize()
    driver.cuGraphExecDestroy(graph)
