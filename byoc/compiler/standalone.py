"""What `byoc codegen` writes: a model's regions, for a caller that has no TVM."""

import warnings
from dataclasses import replace
from typing import Any

from tvm import IRModule, relax

from ..codegen.source import MARK
from ..codegen.spec import Spec
from ..codegen.standalone import folder
from ..codegen.standalone.interface import Entry, Operand
from ..patterns.graph.nodes import Graph
from ..rewrites.bodies import all_graphs
from . import backend, pipeline
from .options import Options
from .signature import spelled

MODEL_FILE = "model.txt"


def _without_collectives(options: Options) -> Options:
    """They need this package's runtime. A matmul that one would take in gets its own region."""
    ranked = tuple(pair for pair in options.registry.ranked if pair[1].backend != "nccl")
    return replace(options, registry=replace(options.registry, ranked=ranked))


def _operand(name: str, ty: Any) -> Operand:
    shape = getattr(ty, "shape", None)
    sizes = shape.values if isinstance(shape, relax.ShapeExpr) else ()
    return Operand(name, [str(spelled(size)) for size in sizes])


def _entry(symbol: str, spec: Spec, region: Any) -> Entry:
    """A region that the model calls several times has the names of the first call."""
    results = backend.results_of(Graph(backend.composite_of(region).body))
    operands = [_operand(str(param.name), param.ty) for param in region.params]
    operands += [_operand(result.name, result.ty) for result in results]
    return Entry(symbol, spec, len(region.params), dict(enumerate(operands)))


def files(model: pipeline.Model, options: Options, prefix: str) -> dict[str, str]:
    """The folder's files by their paths; none if the model has no region."""
    folder.check_prefix(prefix)
    parts = pipeline.partitioned(model, _without_collectives(options))
    specs = parts.specs()
    regions = {
        backend.symbol_of(f): f for f in parts.mod.functions.values() if backend.is_region(f)
    }
    entries = [
        _entry(symbol, spec, regions[symbol])
        for symbol, spec in specs.items()
        if "communicates" not in spec.effects()
    ]
    if len(entries) < len(specs) or _has_collectives(parts.mod):
        warnings.warn(f"collectives get no entry point; {MODEL_FILE} shows them", stacklevel=1)
    if not entries:
        return {}
    listing = f"# {MARK}: the model, with a function for each region.\n{parts.mod.script()}\n"
    return folder.files(prefix, entries, options.each_settings()) | {MODEL_FILE: listing}


def _has_collectives(mod: IRModule) -> bool:
    return any(node.communicates for _, graph in all_graphs(mod) for node in graph.nodes)
