"""Makes arguments of the buffers that kernels allocate for themselves, and of regions' spares.

TVM takes those from a pool of its own, which two streams would share, and which frees memory that
a CUDA graph still refers to.
"""

from collections.abc import Mapping
from typing import Any

import tvm_ffi
from tvm import IRModule, ir, relax, s_tir, tirx

from ..codegen.spec import Spec
from ..patterns.graph.nodes import Graph, handle
from ..rewrites.bodies import rewrite_bodies, with_values
from . import roots

_SPARES = "byoc.spares"


def noted(mod: IRModule, specs: Mapping[str, Spec]) -> IRModule:
    """The spare bytes that each entry point can use."""
    sizes = {symbol: size for symbol, spec in specs.items() if (size := spec.spare_bytes())}
    return mod.with_attr(_SPARES, sizes) if sizes else mod


def _without_allocations(kernel: Any) -> tuple[Any, list[Any]]:
    """The kernel with its outermost global buffers as last parameters, and those buffers."""
    root = kernel.body.block
    statements = roots.statements_of(root)
    declared = [s.buffer for s in statements if isinstance(s, tirx.AllocBuffer)]
    buffers = [b for b in (*root.alloc_buffers, *declared) if b.scope() == "global"]
    lifted = set(map(handle, buffers))
    rest = [
        s
        for s in statements
        if not (isinstance(s, tirx.AllocBuffer) and handle(s.buffer) in lifted)
    ]
    body = roots.rebuilt(root, rest, [b for b in root.alloc_buffers if handle(b) not in lifted])
    return tirx.PrimFunc([*kernel.params, *buffers], body, kernel.ret_type, kernel.attrs), buffers


def _allocations(kernel: Any, buffers: list[Any], args: Any) -> list[Any] | None:
    """The buffers as tensors of the caller, if it knows all of their sizes."""
    known: dict[int, Any] = {}
    for param, arg in zip(kernel.params, args, strict=True):
        if ir.is_prim_var(param):
            known[handle(param)] = arg
        elif isinstance(getattr(arg.ty, "shape", None), relax.ShapeExpr):
            known.update(zip(map(handle, param.shape), arg.ty.shape.values, strict=True))
    sizes = [size for buffer in buffers for size in buffer.shape]
    if any(handle(v) not in known for size in sizes for v in tirx.analysis.undefined_vars(size)):
        return None

    def in_callers_terms(size: Any) -> Any:
        size = tvm_ffi.structural_map(size, (ir.Var, lambda var: known[handle(var)]))
        return size.astype("int64")

    return [
        relax.op.builtin.alloc_tensor(
            relax.ShapeExpr(list(map(in_callers_terms, buffer.shape))), str(buffer.dtype), 0
        )
        for buffer in buffers
    ]


def as_arguments(mod: IRModule) -> IRModule:
    """Runs once the calls of kernels are explicit."""
    variants: dict[int, tuple[Any, Any, list[Any]]] = {}
    builder = relax.BlockBuilder(mod.clone())
    for var, kernel in mod.functions_items():
        private = isinstance(kernel, tirx.PrimFunc) and "global_symbol" not in kernel.attrs
        if private and isinstance(kernel.body, s_tir.SBlockRealize):
            variant, buffers = _without_allocations(kernel)
            if buffers:
                callee = builder.add_func(variant, f"{var.name_hint}_with_workspace")
                variants[handle(var)] = kernel, callee, buffers

    spares = mod.attrs.get(_SPARES) or {}

    def in_body(graph: Graph) -> Any:
        calls = {}
        for node in graph.by_op["call"]:
            if handle(node.value.op) in variants:
                kernel, callee, buffers = variants[handle(node.value.op)]
                if tensors := _allocations(kernel, buffers, node.value.args):
                    calls[node] = ir.Call(callee, [*node.value.args, *tensors])
            elif size := spares.get(str(getattr(node.value.op, "global_symbol", ""))):
                spare = relax.op.builtin.alloc_tensor(relax.ShapeExpr([int(size)]), "uint8", 0)
                calls[node] = ir.Call(node.value.op, [*node.value.args, spare])
        return with_values(graph, calls)

    if not (variants or spares):
        return mod
    return relax.transform.DeadCodeElimination()(rewrite_bodies(builder.get(), in_body))
