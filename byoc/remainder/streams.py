"""Lets each thread run a library on a stream of its own; `host/streams.h` has the other half.

That is part of the library, so that it holds with TVM's runtime alone.
"""

from typing import Any

import numpy as np
import tvm
from tvm import IRModule, ir, relax

from ..codegen.toolchain import compilers
from ..patterns.graph.nodes import Graph, Node
from ..rewrites.bodies import rewrite_bodies, with_values

_ENTER, _STORAGE, _TENSOR = "byoc_enter", "byoc_allocate_storage", "byoc_allocate_tensor"


def _with_machine(name: str, ty: Any, *args: Any) -> Any:
    """The callee gets the virtual machine ahead of `args`."""
    operands = [relax.ExternFunc(name), relax.Tuple(list(args))]
    return ir.Call(ir.Op.get("relax.call_builtin_with_ctx"), operands, ty_args=[ty], ret_ty=ty)


def _is_on_the_card(storage: Node) -> bool:
    _, device, dtype, scope = storage.value.args
    return device.value == 0 and str(dtype.value) == "uint8" and scope.value == "global"


def _with_own_memory(mod: IRModule, constant: Any) -> IRModule:
    def in_body(graph: Graph) -> Any:
        values = {
            node: _with_machine(_STORAGE, node.ty, constant, node.value.args[0])
            for node in filter(_is_on_the_card, graph.by_op["vm.alloc_storage"])
        }
        for node in graph.by_op["vm.alloc_tensor"]:
            args = node.value.args[:4]
            values[node] = ir.Call(relax.ExternFunc(_TENSOR), list(args), ty_args=[node.ty])
        return with_values(graph, values)

    return rewrite_bodies(mod, in_body)


def _entering(function: Any, constant: Any, target: str) -> Any:
    body, nothing = function.body, relax.TupleType([])
    values = (binding.value for block in body.blocks for binding in block.bindings)
    if not any(isinstance(value, ir.Call | relax.If) for value in values):
        return function  # as the signature, which any card may ask for
    texts = ir.StringImm(target), ir.StringImm(function.attrs["global_symbol"])
    call = _with_machine(_ENTER, nothing, constant, *texts)
    first = relax.BindingBlock([relax.VarBinding(ir.Var("entered", nothing), call)])
    body = relax.BlockBuilder().normalize(relax.SeqExpr([first, *body.blocks], body.body))
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def served(mod: IRModule, target: str) -> IRModule:
    """For a module in the form that the virtual machine runs. It then also refuses a wrong card."""
    constant = relax.const(np.zeros(1, np.uint8))
    mod = _with_own_memory(mod, constant).clone()
    for var, function in mod.functions_items():
        if isinstance(function, relax.Function):
            mod[var] = _entering(function, constant, target)
    code = compilers.host_job('#include "byoc/host/streams.h"\n').run()
    library = tvm.runtime.load_static_library(str(code), [_ENTER, _STORAGE, _TENSOR])
    return mod.with_attr("external_mods", [*mod.attrs.get("external_mods", []), library])
