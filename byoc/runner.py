"""Calls a built library with NumPy arrays, on the device that it was built for."""

import os
from typing import Any

import numpy as np
import tvm

from .codegen import gpu
from .codegen.errors import ByocError
from .compiler.signature import PREPARED_SUFFIX, Parameter, read_signature
from .weights.loading import load_weights


def flattened(result: Any) -> list[np.ndarray]:
    if hasattr(result, "numpy"):
        return [result.numpy()]
    if np.isscalar(result):
        return [np.asarray(result)]
    return [array for field in result for array in flattened(field)]


class Runner:
    """`executable` is what `byoc.compile` or `tvm.runtime.load_module` returned."""

    def __init__(self, executable: Any) -> None:
        from tvm.runtime.vm import VirtualMachine

        self.device = tvm.runtime.cpu()
        self.vm = VirtualMachine(executable, self.device)
        self.signature = read_signature(self.vm)
        self.place = "the CPU back end"
        self._prepared: dict[str, list[Any]] = {}
        if (target := self.signature.target) != "cpu":
            if (card := gpu.local_gpu()) is None:
                raise ByocError(f"this was built for {target}, and this machine has no GPU")
            self.device = gpu.tvm_device()
            if not card.runs(target):
                raise ByocError(
                    f"this was built for {target}, not for the {card.name}; build for {card.arch}"
                )
            self.vm = VirtualMachine(executable, self.device)
            self.place = card.name

    def load_weights(self, path: str | os.PathLike[str], function: str = "main") -> None:
        """From then on the function takes only its inputs. `path` is as for `byoc.load_weights`."""
        self.parameters(function)
        self._prepared[function] = load_weights(self.vm, path, self.device, function)

    def parameters(self, function: str = "main") -> list[Parameter]:
        functions = self.signature.functions
        if function not in functions:
            raise ByocError(f"there is no function {function}; there are {', '.join(functions)}")
        if function in self._prepared:
            return functions[function][: -len(self.signature.table(function).weights)]
        return functions[function]

    def __call__(self, *arrays: np.ndarray, function: str = "main") -> list[np.ndarray]:
        """Every tensor of the result, in order."""
        tensors = [tvm.runtime.tensor(array, self.device) for array in arrays]
        if function in self._prepared:
            tensors += self._prepared[function]
            return flattened(self.vm[function + PREPARED_SUFFIX](*tensors))
        if function in self.signature.tables and len(arrays) < len(self.parameters(function)):
            raise ByocError("this library's weights lie outside it; call load_weights first")
        return flattened(self.vm[function](*tensors))
