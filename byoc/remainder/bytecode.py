"""The passes from scheduled kernels to what the virtual machine runs."""

from typing import Any

from tvm import IRModule
from tvm.relax import transform

from . import batching, in_place, memory, workspaces, writes
from .pipeline import run


def to_bytecode_form(mod: IRModule, target: Any, allocator: str | None) -> IRModule:
    """Memory and shapes become explicit."""
    steps = [
        *([batching.joined] if target.kind.name == "cuda" else []),
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        *([workspaces.as_arguments] if target.kind.name == "cuda" else []),
        in_place.shared,
        lambda mod: writes.applied(mod, target.kind.name == "cuda"),
        memory.with_arenas,
        transform.StaticPlanBlockMemory(),
        transform.LowerAllocTensor(),
        *([lambda mod: memory.allocated_by(mod, allocator)] if allocator else []),
        transform.KillAfterLastUse(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ]
    return run(steps, mod, target)
