"""The pattern registry, filled with the built-in entries and those of installed plugins."""

import importlib

from ..codegen import families
from ..codegen.errors import Cause, Unsupported
from . import plugins
from .custom.entries import Launch, cuda_kernel
from .entry import PatternRegistryEntry
from .gemm.lowering import steps_after
from .graph.elementwise import lower_epilogue
from .graph.growth import largest_region
from .match import Match, Rejection
from .offers import first_that_fits, matched_region
from .region import Region, TensorTable
from .registry import (
    current,
    get_pattern,
    get_patterns_with_prefix,
    register_backend,
    register_patterns,
    register_veto,
    remove_patterns,
    scope,
)

__all__ = [
    "Cause",
    "Launch",
    "Match",
    "PatternRegistryEntry",
    "Region",
    "Rejection",
    "TensorTable",
    "Unsupported",
    "cuda_kernel",
    "first_that_fits",
    "get_pattern",
    "get_patterns_with_prefix",
    "largest_region",
    "lower_epilogue",
    "matched_region",
    "register_backend",
    "register_patterns",
    "register_veto",
    "remove_patterns",
    "scope",
    "steps_after",
]

for _family in families.BUILT_IN:
    for _entry in importlib.import_module(f".{_family}.entries", __name__).ENTRIES:
        register_backend(_entry.backend, ["cpu", "cuda"], [_entry])
BUILT_IN = current()
plugins.load_installed()
