"""Takes the work on empty tensors out of a kernel."""

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from . import roots


def is_zero(size: Any) -> bool:
    return isinstance(size, ir.prim.IntImm) and size.value == 0


def _without_steps(nest: Any) -> Any:
    """None if the nest writes nothing; only its first values if it reduces nothing."""
    loops, inner = [], nest
    while isinstance(inner, tirx.For):
        loops.append(inner)
        inner = inner.body
    if not isinstance(inner, s_tir.SBlockRealize) or not any(is_zero(o.extent) for o in loops):
        return nest
    block = inner.block
    axes = [axis for axis in block.iter_vars if axis.iter_type == axis.DataPar]
    if block.init is None or any(is_zero(axis.dom.extent) for axis in axes):
        return None
    first = s_tir.SBlock(axes, [], block.writes, block.name_hint, block.init)
    places = [ir.Var(axis.var.name, axis.var.ty) for axis in axes]
    nest = s_tir.SBlockRealize(places, True, first)
    for place, axis in reversed(list(zip(places, axes, strict=True))):
        nest = tirx.For(place, axis.dom.min, axis.dom.extent, tirx.ForKind.SERIAL, nest)
    return nest


@tirx.transform.prim_func_pass(opt_level=0)
def removed(kernel: Any, _mod: Any, _context: Any) -> Any:
    """Those with a static size of zero, since TVM's GPU schedules divide by it."""
    if not isinstance(kernel.body, s_tir.SBlockRealize):
        return kernel
    root = kernel.body.block
    nests = roots.statements_of(root)
    rest = [nest for nest in map(_without_steps, nests) if nest is not None]
    if tvm_ffi.structural_equal(rest, nests):
        return kernel
    if not rest:
        return kernel.with_body(tirx.Evaluate(0)).with_attr("tirx.is_scheduled", True)
    return kernel.with_body(roots.rebuilt(root, rest))


@tirx.transform.prim_func_pass(opt_level=0)
def skipped_in_scans(kernel: Any, _mod: Any, _context: Any) -> Any:
    """On the CPU, TVM writes the first element of each row, even of an empty one."""
    root = kernel.body.block if isinstance(kernel.body, s_tir.SBlockRealize) else None
    if root is None or root.name_hint not in ("cumsum_generic", "cumprod_generic"):
        return kernel
    sizes = (size for param in kernel.params if not ir.is_prim_var(param) for size in param.shape)
    body = tirx.IfThenElse(tirx.all(True, *(size > 0 for size in sizes)), root.body, None)
    return kernel.with_body(roots.rebuilt(root, [body]))
