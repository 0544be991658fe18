"""A model's whole way, from its file to a library. Every front end and command comes through here.

load -> partition -> work on weights -> tune -> generate and link regions -> TVM builds the rest
"""

import itertools
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from tvm import IRModule

from .. import rewrites
from ..codegen import gpu
from ..codegen.errors import ByocError
from ..codegen.spec import Spec
from ..codegen.toolchain import compilers
from ..codegen.tuning.records import Records
from ..frontends.files.loading import load
from ..patterns.entry import EntryLike
from ..remainder import tvm_kernels
from ..rewrites import weights
from ..rewrites.pinning import pin_writes
from ..rewrites.retyping import with_inferred_types
from ..sharding.report import Sharding
from . import blame, linking, signature
from .backend import BACKENDS
from .options import Options, resolve_target
from .partitioner import Partition, guarded
from .report import Report

Model: TypeAlias = IRModule | str | os.PathLike[str]


def loaded(model: Model) -> IRModule:
    """Step 1. PyTorch's front end brings modules of its own, one for each segment."""
    mod = load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(mod, IRModule):
        raise ByocError(f"expected a tvm.IRModule or a model's path, not a {type(mod).__name__}")
    return mod


def partitioned(
    model: Model, options: Options, annotate_codegen: bool = True, bind_constants: bool = False
) -> Partition:
    """Step 2. Each entry's check builds the spec of its region, which is all that goes on."""
    rules = options.rules()
    ahead = list(itertools.takewhile(lambda entry: entry.backend not in BACKENDS, rules.entries))
    behind = rules.entries[len(ahead) :]
    wanted = {op for entry in behind if entry.backend in BACKENDS for op in entry.operators}

    def work(mod: IRModule) -> Partition:
        parts = Partition(mod, rules, annotate_codegen, bind_constants)
        # The rewrites serve our kernels, so entries ahead of ours see the model as it is written.
        if ahead or not behind:
            parts.take(ahead)
        if behind:
            parts.open_what_has_no_kernel()
            parts.mod = rewrites.rewrite(pin_writes(parts.mod), wanted)
            parts.take(behind)
        return parts

    return guarded(loaded(model), work)


def prepared(parts: Partition) -> IRModule:
    """Step 3. Constants are folded, and the work on weights becomes a function of its own."""
    with blame.named(parts.mod, "the work on its weights cannot be done ahead"):
        return weights.prepare(parts.mod)


def tune_kernels(specs: Iterable[Spec], options: Options) -> None:
    """Step 4. The results go to the records, from which the next step reads them."""
    from ..codegen.tuning.tuner import tune_specs

    if options.arch == "cpu":
        raise ByocError("the cpu target has no kernels to tune")
    records = Records(options.records, create=True)
    tune_specs(specs, options.settings(), records, options.tune_seconds)


def built(parts: Partition, options: Options) -> Any:
    """Steps 3 to 6. The result runs in TVM's virtual machine, and `export_library` saves it."""
    for entry, why in options.left_out().items():
        if entry.backend not in options.registry.backends:
            warnings.warn(f"the entry {entry.name!r} is left out: {why}", stacklevel=1)
    if options.arch != "cpu":
        compilers.find_nvcc()
    mod = signature.with_signature(prepared(parts), options.arch)
    if options.tune:
        tune_kernels(parts.specs().values(), options)
    # Step 5. Specs become CUDA and then one object file, or calls of NumPy for `cpu`.
    mod = linking.linked(mod, parts.specs(), options)
    # Step 6. TVM's own kernels for what no region took, the memory plan, and the bytecode.
    return tvm_kernels.build(mod, options.arch, options.allocator)


def compile(
    mod: Model,
    target: Any = None,
    tune: bool = False,
    *,
    patterns: Iterable[EntryLike] | None = None,
    allow_tf32: bool = False,
    records: str | os.PathLike[str] | None = None,
    tune_seconds: float | None = None,
    allocator: str | None = None,
) -> Any:
    """Build `mod` for `target`: `sm_90a`, `sm_80`..., several, `cpu`, or by default this GPU.

    `patterns` are the entries to use, the winner first; by default, those of the registry whose
    back ends serve the target. `tune` measures kernels on this GPU, for at most `tune_seconds`,
    and adds the results to the `records` file, which every build reads. `allow_tf32` lets fp32
    matmuls round their operands. `allocator` names a packed function that gives a byte tensor for
    a shape, to take the place of TVM's memory pool.
    """
    arch = resolve_target(target)
    options = Options(arch, patterns, allow_tf32, records, tune, tune_seconds, allocator)
    return built(partitioned(mod, options), options)


def partition(
    mod: Model,
    patterns: Iterable[EntryLike],
    annotate_codegen: bool = True,
    bind_constants: bool = False,
) -> IRModule:
    """A copy of `mod` in which each region of `patterns` is a `Composite` function.

    Earlier patterns win, as in TVM's `FuseOpsByPattern`. With `annotate_codegen`, each composite
    lies in a `Codegen` function for `RunCodegen`. With `bind_constants`, constant tensors move
    into the regions instead of being passed to them.
    """
    parts = partitioned(mod, Options(patterns=patterns), annotate_codegen, bind_constants)
    return guarded(parts.mod, with_inferred_types)


def partition_for_cutlass(
    mod: Model, annotate_codegen: bool = True, bind_constants: bool = False
) -> IRModule:
    """`partition` with the registry's `cutlass.*` and `nccl.*` entries."""
    entries = [entry for entry in Options().registry.entries if entry.backend in BACKENDS]
    return partition(mod, entries, annotate_codegen, bind_constants)


def explained(model: Model, options: Options) -> tuple[Partition, Report]:
    """Without a target or patterns, it is for this machine's GPU if there is one."""
    if options.target is None and options.patterns is None and (card := gpu.local_gpu()):
        options = replace(options, target=card.arch)
    parts = partitioned(model, options)
    with blame.named(parts.mod, "the partitioner cannot read or rewrite it"):
        report = Report.of(parts.bodies, options.left_out())
    return parts, replace(report, sharding=Sharding.of(parts.mod))
