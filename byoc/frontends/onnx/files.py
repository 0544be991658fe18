"""From an ONNX file to a Relax module."""

import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import tvm
from tvm import ir, relax

from ...codegen.errors import ByocError
from ...patterns.graph.nodes import handle
from ...remainder import writes
from ...weights.stored import Stored
from ...weights.table import Entry, Table
from ..building import is_tensor
from ..failures import first_line
from ..files.kinds import check_rank
from ..shapes import Shapes, fixed_sizes
from . import converters  # noqa: F401  (fills the table)
from .external import load_external_data
from .functions import built
from .graphs import Graph, check_operators, opsets_of
from .initialisers import Weight, stored_tensors, take_weights
from .site import Site
from .values import NOTHING, dtype_named

# The numbers of each input and output that these operators allow to be one tensor.
_PAST_AND_PRESENT = {"TensorScatter": [(0, 0)], "GroupQueryAttention": [(3, 1), (4, 2)]}


def _read(file: Path) -> Any:
    try:
        model = onnx.load(file, "protobuf", load_external_data=False)
    except Exception as error:
        raise ByocError(f"not an ONNX model, or cut short: {first_line(error)}") from error
    if not (model.graph.output and model.opset_import):
        raise ByocError("not an ONNX model, or cut short: it has no output or no opset")
    if model.graph.sparse_initializer:
        raise ByocError("its sparse weights are not supported")
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise ByocError(f"cannot expand its functions: {first_line(error)}") from error


def _input_shapes(graph: Any, given: Shapes) -> dict[str, list[Any]]:
    stored = {tensor.name for tensor in graph.initializer}
    declared: dict[str, list[int | str]] = {}
    for value in (value for value in graph.input if value.name not in stored):
        name, tensor = value.name, value.type.tensor_type
        if not value.type.HasField("tensor_type"):
            raise ByocError(f"the input {name} is not a tensor")
        if not tensor.HasField("shape") and name not in given:
            raise ByocError(f"the model does not say what rank {name} has; give its shape")
        dims = tensor.shape.dim if tensor.HasField("shape") else [None] * len(given[name])
        check_rank(name, len(dims))
        declared[name] = [
            dim.dim_value
            if dim and dim.HasField("dim_value") and dim.dim_value >= 0
            else (dim and dim.dim_param.strip("?")) or f"{name}_{axis}"
            for axis, dim in enumerate(dims)
        ]
    fixed = fixed_sizes(declared, given)
    names = {
        size: wanted
        for name, shape in given.items()
        for size, wanted in zip(declared[name], shape, strict=True)
        if isinstance(wanted, str)
    }
    symbols: dict[str, Any] = {}

    def resolved(size: int | str) -> Any:
        if isinstance(size, int) or size in fixed:
            return fixed.get(size, size)
        name = names.get(size, size)
        return symbols.setdefault(name, ir.Var(re.sub(r"\W+", "_", name), "int64"))

    return {name: list(map(resolved, shape)) for name, shape in declared.items()}


def _result(site: Site, value: Any) -> Any:
    if value is NOTHING:
        return ir.Tuple([])
    if isinstance(value, list):
        return ir.Tuple([_result(site, field) for field in value])
    return value if is_tensor(value) else site.tensor(value)


def _caches(graph: Any, inputs: Container[str]) -> dict[str, str]:
    """Each output that is a cache's present, with the input that is its past."""
    outputs = {value.name for value in graph.output}
    caches = {
        node.output[present]: node.input[past]
        for node in graph.node
        for past, present in _PAST_AND_PRESENT.get(node.op_type, ())
        if outputs.intersection(node.output[present : present + 1])
        if any(name in inputs for name in node.input[past : past + 1])
    }
    if not caches:
        raise ByocError(
            f"it has no cache to share: no {' or '.join(_PAST_AND_PRESENT)} turns an input into an "
            "output"
        )
    if len(set(caches.values())) < len(caches):
        raise ByocError("its caches cannot be shared: one input is the past of two outputs")
    return caches


def _with_weights(main: Any, weights: Sequence[tuple[Entry, Any]], structure: list[Entry]) -> Any:
    """Those of the weights that the body reads stay parameters."""
    read = set(map(handle, relax.analysis.free_vars(main.body)))
    kept = [(entry, param) for entry, param in weights if handle(param) in read]
    params = [*list(main.params)[: -len(weights)], *(param for _, param in kept)]
    main = relax.Function(params, main.body, main.ret_ty, main.is_pure, main.attrs)
    return Table([entry for entry, _ in kept], structure).put_on(main) if kept else main


def import_model(
    model: Any,
    shapes: Shapes,
    share_caches: bool = False,
    weights: Sequence[Weight] = (),
    structure: Sequence[Entry] = (),
) -> tvm.IRModule:
    """The initialisers become constants. The `weights` were taken out, and become parameters."""
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    inputs = _input_shapes(model.graph, shapes)
    params = [
        ir.Var(name, relax.TensorType(shape, dtype_named(types[name])))
        for name, shape in inputs.items()
    ]
    outside = [
        (w.entry, ir.Var(w.entry.names[0], relax.TensorType(w.entry.shape, w.entry.dtype)))
        for w in weights
    ]
    symbols = {handle(s): s for shape in inputs.values() for s in shape if not isinstance(s, int)}
    functions: dict[Any, Any] = {}

    caches = _caches(model.graph, inputs) if share_caches else {}
    pasts = {present: params[list(inputs).index(past)] for present, past in caches.items()}

    def results(site: Site) -> Any:
        site.shared = set(map(handle, pasts.values()))
        given = zip(weights, outside, strict=True)
        captured = {entry.names[0]: w.value(site, param) for w, (entry, param) in given}
        values = Graph(model.graph, opsets_of(model.opset_import), captured)(site, params)
        named = list(zip((output.name for output in model.graph.output), values, strict=True))
        values = [value for name, value in named if name not in pasts]
        result = _result(site, values[0] if len(values) == 1 else values)
        written = [(pasts[name], value) for name, value in named if name in pasts]
        return writes.returning(result, written) if written else result

    main = built([*params, *(p for _, p in outside)], list(symbols.values()), functions, results)
    # The functions were built on the symbols of their callers.
    own = {callee: relax.utils.copy_with_new_vars(body) for callee, body in functions.items()}
    mod = tvm.IRModule(own)
    mod["main"] = main.with_attrs({"global_symbol": "main", "num_input": len(params)})
    if pasts:
        mod["main"] = mod["main"].with_attr(writes.ATTRIBUTE, True)
    mod = relax.transform.DeadCodeElimination()(mod)
    if outside:
        mod["main"] = _with_weights(mod["main"], outside, list(structure))
    return mod


def tensors_in_file(file: Path) -> dict[str, Stored]:
    return stored_tensors(_read(file).graph, file)


def import_file(
    file: Path, shapes: Shapes, weights_outside: bool = False, share_caches: bool = False
) -> tuple[tvm.IRModule, dict[str, Stored]]:
    """The module, and the tensors of a file of its weights if those are to lie outside."""
    model = _read(file)
    check_operators(model.graph, opsets_of(model.opset_import))
    tensors = stored_tensors(model.graph, file) if weights_outside else {}
    weights, structure = take_weights(model.graph, tensors) if tensors else ([], [])
    load_external_data(model.graph, file)
    return import_model(model, shapes, share_caches, weights, structure), tensors
