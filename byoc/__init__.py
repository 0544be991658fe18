"""CUTLASS kernels and NCCL collectives for the stock Apache TVM wheel."""

import importlib
from typing import TYPE_CHECKING, Any

from .codegen.errors import ByocError
from .compiler import registration
from .frontends import bench, from_torch, refresh_weights

if TYPE_CHECKING:
    from .compiler.explaining import explain
    from .compiler.pipeline import compile, partition, partition_for_cutlass
    from .frontends.files.loading import load, save_weights
    from .runtime.cuda_graph import CudaGraph
    from .sharding.modules import shard
    from .weights.loading import load_weights

__all__ = [
    "ByocError",
    "CudaGraph",
    "bench",
    "compile",
    "explain",
    "from_torch",
    "load",
    "load_weights",
    "partition",
    "partition_for_cutlass",
    "refresh_weights",
    "save_weights",
    "shard",
]

# These import TVM, and most its compiler, which a deployed library and `byoc --help` do without.
_MODULE_OF = {
    "CudaGraph": "runtime.cuda_graph",
    "compile": "compiler.pipeline",
    "explain": "compiler.explaining",
    "load": "frontends.files.loading",
    "load_weights": "weights.loading",
    "partition": "compiler.pipeline",
    "partition_for_cutlass": "compiler.pipeline",
    "save_weights": "frontends.files.loading",
    "shard": "sharding.modules",
}
_SUBMODULES = ("ccl", "patterns", "runtime")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f".{_MODULE_OF[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


registration.install()
