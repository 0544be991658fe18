"""Keeps all of a CUDA kernel's work, and each thread's variables, inside its launches.

TVM runs whatever is left outside on the host, with the GPU's pointers, and says nothing.
"""

from itertools import takewhile
from typing import Any

import tvm_ffi
from tvm import IRModule, s_tir, tirx
from tvm.s_tir import dlight

from ..codegen.errors import ByocError

_THREADS = 256


class OuterLoops(dlight.ScheduleRule):
    """For blocks within blocks, as in an adaptive pool, which TVM's rules pass over."""

    def apply(self, func: Any, target: Any, tunable: bool) -> Any:
        if not _works_on_the_host(func):
            return None
        schedule = s_tir.Schedule(func)
        for block in schedule.get_child_blocks(dlight.analysis.get_root_block(schedule)):
            axes, loops = schedule.get(block).iter_vars, schedule.get_loops(block)
            outer = len(list(takewhile(lambda axis: axis.iter_type == axis.DataPar, axes)))
            if not outer or len(loops) != len(axes):
                return None
            grid, threads = schedule.split(schedule.fuse(*loops[:outer]), [None, _THREADS])
            schedule.bind(grid, "blockIdx.x")
            schedule.bind(threads, "threadIdx.x")
        return schedule


def _is_launch(statement: Any) -> bool:
    if isinstance(statement, tirx.For):
        return statement.thread_binding is not None
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == "thread_extent"


def _is_local(statement: Any) -> bool:
    return isinstance(statement, tirx.AllocBuffer) and statement.buffer.scope() == "local"


def _works_on_the_host(kernel: Any) -> bool:
    def without_launches(statement: Any) -> Any:
        return tirx.Evaluate(0) if _is_launch(statement) else statement

    host = tvm_ffi.structural_map(kernel.body, ((tirx.For, tirx.AttrStmt), without_launches))
    found: list[Any] = []
    tvm_ffi.structural_walk(host, ((tirx.BufferStore, tirx.AllocBuffer), found.append))
    return any(isinstance(s, tirx.BufferStore) or _is_local(s) for s in found)


def _within(launch: Any, variables: list[Any]) -> Any:
    if not (isinstance(launch, tirx.AttrStmt) and _is_launch(launch)):
        return tirx.SeqStmt([*variables, launch])
    body = _within(launch.body, variables)
    return tirx.AttrStmt(launch.node, launch.attr_key, launch.value, body)


def _with_own_variables(sequence: Any) -> Any:
    """TVM's scans declare them ahead of the launch, so that all threads would share each."""
    *variables, last = sequence.seq
    return _within(last, variables) if all(map(_is_local, variables)) else sequence


def confined(mod: IRModule) -> IRModule:
    """Runs once the kernels are scheduled."""
    mod = mod.clone()
    for var, kernel in mod.functions_items():
        if isinstance(kernel, tirx.PrimFunc) and "tirx.is_host_func" not in kernel.attrs:
            body = tvm_ffi.structural_map(kernel.body, (tirx.SeqStmt, _with_own_variables))
            mod[var] = kernel = kernel.with_body(body)
            if _works_on_the_host(kernel):
                raise ByocError(f"TVM has no GPU schedule for {var.name_hint}")
    return mod
