"""Turns a reduction of a single term into an assignment.

TVM's schedules take such a reduction for an elementwise block, and inline what follows it into both
its first value and its step. The kernel then applies that twice.
"""

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..rewrites.layout import is_one


def _assignment(block: Any) -> Any:
    first, step = block.init, block.body
    reduced = (axis for axis in block.iter_vars if axis.iter_type == axis.CommReduce)
    # A block of several stores, as in `argmax`, is never inlined.
    if not isinstance(first, tirx.BufferStore) or not isinstance(step, tirx.BufferStore):
        return block
    if not all(is_one(axis.dom.extent) for axis in reduced):
        return block

    def so_far(load: Any) -> Any:
        return first.value if load.source.same_as(step.buffer) else load

    body = tvm_ffi.structural_map(step, (ir.TensorLoad, so_far))
    axes = [tirx.IterVar(axis.dom, axis.var, axis.DataPar) for axis in block.iter_vars]
    return s_tir.SBlock(
        axes, block.reads, block.writes, block.name_hint, body, annotations=block.annotations
    )


@tirx.transform.prim_func_pass(opt_level=0)
def as_assignments(kernel: Any, _mod: Any, _context: Any) -> Any:
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (s_tir.SBlock, _assignment)))
