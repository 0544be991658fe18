"""Partitions a module: every function, block and branch."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import IRModule, ir

from . import rewrites
from .codegen.errors import ByocError
from .outlining import Outliner
from .patterns import get_patterns_with_prefix
from .patterns.region import LOWERINGS
from .patterns.registry import EntryLike, PatternRegistryEntry, as_entry
from .pinning import pin_calls
from .report import Report
from .retyping import with_inferred_types
from .rewrites.bodies import changed_scopes, map_bodies, shared_graphs, take_graph
from .selection import select


class _Partitioner:
    def __init__(self, entries: Sequence[PatternRegistryEntry], outliner: Outliner | None) -> None:
        self.report = Report()
        self._entries = entries
        self._outliner = outliner

    def visit(self, expr: Any, where: str) -> Any:
        """`expr` with its regions outlined, or `expr` itself if it has none."""
        return map_bodies(expr, lambda body: self._visit_body(body, where))

    def _visit_body(self, body: Any, where: str) -> Any:
        graph = take_graph(body)
        selection = select(graph, self._entries)
        self.report.add(where, selection)
        scopes = changed_scopes(graph, lambda nested: self._visit_body(nested, where))
        if self._outliner and (selection.regions or scopes):
            return self._outliner.rewrite(graph, selection, scopes)
        return body


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It would walk the growing graph again and again: a fifth of the time, for a deep model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_is_module(mod: object) -> None:
    if not isinstance(mod, IRModule):
        raise ByocError(f"expected a tvm.IRModule, not a {type(mod).__name__}")


def _functions(mod: IRModule) -> list[tuple[Any, Any]]:
    return sorted(mod.functions.items(), key=lambda item: str(item[0].name_hint))


def partition(
    mod: IRModule,
    patterns: Iterable[EntryLike],
    annotate_codegen: bool = True,
    bind_constants: bool = False,
) -> IRModule:
    """A copy of `mod` in which each match of `patterns` is a `Composite` function.

    Earlier patterns win, as in TVM's `FuseOpsByPattern`. With `annotate_codegen`, each composite
    lies in a `Codegen` function for `RunCodegen`. With `bind_constants`, constant tensors move
    into the regions instead of being passed to them.
    """
    _check_is_module(mod)
    functions = _functions(mod)
    outliner = Outliner(
        {str(var.name_hint) for var, _ in functions}, annotate_codegen, bind_constants
    )
    partitioner = _Partitioner([as_entry(entry) for entry in patterns], outliner)
    rewritten = {
        var: partitioner.visit(function, str(var.name_hint)) for var, function in functions
    }
    attrs = ir.DictAttrs(dict(mod.attrs))
    parts = with_inferred_types(IRModule(rewritten | outliner.functions, attrs, mod.global_infos))
    return pin_calls(parts, outliner.communicating) if outliner.communicating else parts


def builtin_backend_entries() -> list[PatternRegistryEntry]:
    """The registered entries whose regions this package compiles."""
    return [e for e in get_patterns_with_prefix("") if e.name.split(".")[0] in LOWERINGS]


@_collector_paused()
@shared_graphs()
def partition_for_cutlass(
    mod: IRModule, annotate_codegen: bool = True, bind_constants: bool = False
) -> IRModule:
    """`partition` with the registry's entries for this package's back ends."""
    _check_is_module(mod)
    mod = rewrites.rewrite(mod)
    return partition(mod, builtin_backend_entries(), annotate_codegen, bind_constants)


@shared_graphs()
def explain(mod: IRModule, patterns: Iterable[EntryLike] | None = None) -> Report:
    """What `partition_for_cutlass`, or `partition` with `patterns`, offloads, and what not."""
    _check_is_module(mod)
    entries = builtin_backend_entries() if patterns is None else list(map(as_entry, patterns))
    partitioner = _Partitioner(entries, None)
    for var, function in _functions(rewrites.rewrite(mod) if patterns is None else mod):
        partitioner.visit(function, str(var.name_hint))
    return partitioner.report
