"""The dtypes that a user gives for a model, or for some of its inputs."""

from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from ..codegen.errors import ByocError
from ..codegen.expr.sizes import product
from ..patterns.graph.nodes import Graph, Node
from ..patterns.graph.views import VIEWS
from ..rewrites import norms, simplify
from ..rewrites.bodies import retyped, with_plain_variables, with_values
from ..weights.stored import Stored
from ..weights.table import Entry, Table
from .failures import abandoned_on_error
from .magnitudes import expected_of
from .ordering import with_sizes_first
from .precision import PRODUCTS, Expected, Plan
from .shapes import check_names, main_of

_FLOATS = ("float16", "bfloat16", "float32")
_INPUT_TYPES = (*_FLOATS, "float64", "bool", "int8", "uint8", "int16", "int32", "int64")


def _tensor_of(ty: Any, dtype: str) -> Any:
    return relax.TensorType(ty.shape, dtype, ndim=ty.ndim if ty.shape is None else -1)


def _inputs_and_weights(function: Any) -> tuple[list[Any], list[Any]]:
    """The weights are those that come from a file, and so keep their types."""
    params, table = list(function.params), Table.of(function)
    count = len(params) - len(table.weights if table else ())
    return params[:count], params[count:]


def with_input_dtypes(mod: tvm.IRModule, given: Mapping[str, str]) -> tvm.IRModule:
    """`main` takes the named inputs in these dtypes, and casts them to what it took before."""
    main = main_of(mod)
    inputs, weights = _inputs_and_weights(main)
    tensors = [param for param in inputs if isinstance(param.ty, relax.TensorType)]
    check_names(given, [str(param.name) for param in tensors])
    params, casts = [], []
    for param in inputs:
        if (dtype := given.get(str(param.name))) is None:
            params.append(param)
            continue
        if dtype not in _INPUT_TYPES:
            raise ByocError(
                f"{param.name} cannot be {dtype}; choose from {', '.join(_INPUT_TYPES)}"
            )
        params.append(ir.Var(param.name, _tensor_of(param.ty, dtype)))
        casts.append(relax.VarBinding(param, relax.op.astype(params[-1], str(param.ty.dtype))))
    blocks = [relax.DataflowBlock(casts), *main.body.blocks]
    body = relax.BlockBuilder().normalize(relax.SeqExpr(blocks, main.body.body))
    mod = mod.clone()
    mod["main"] = relax.Function([*params, *weights], body, main.ret_ty, main.is_pure, main.attrs)
    return mod


def _dtypes(ty: Any) -> list[str]:
    if isinstance(ty, relax.TupleType):
        return [dtype for field in ty.fields for dtype in _dtypes(field)]
    return [str(ty.dtype)] if isinstance(ty, relax.TensorType) else []


class _Conversion:
    """Rebuilds a body by a plan. Only tensors of the type `source` change."""

    def __init__(self, builder: Any, source: str, plan: Plan, inputs: dict[Node, Any]) -> None:
        self._builder, self._source, self._plan = builder, source, plan
        self._values = dict(inputs)
        self._casts: dict[tuple[Node, str], Any] = {}

    def _cast(self, value: Any, original: Any, dtype: str) -> Any:
        """`original` is the type that `value` had in the model."""
        pairs = zip(_dtypes(original), _dtypes(value.ty), strict=True)
        if all(now == dtype for before, now in pairs if before == self._source):
            return value
        if isinstance(original, relax.TupleType):
            items = (self._builder.emit(value[at]) for at in range(len(original.fields)))
            fields = zip(items, original.fields, strict=True)
            return self._builder.normalize(ir.Tuple([self._cast(*pair, dtype) for pair in fields]))
        if isinstance(value, ir.GenericConst):
            with np.errstate(over="ignore"):
                return relax.const(value.value.numpy().astype(dtype), dtype)
        return self._builder.emit(relax.op.astype(value, dtype))

    def read(self, node: Node, dtype: str | None = None) -> Any:
        """The node's value in `dtype`, or as it is stored."""
        if node.op == "tuple" and (node.var is None or dtype):
            return ir.Tuple([self.read(field, dtype) for field in node.args])
        value = self._values.get(node, node.value)
        if dtype is None or node.op == "literal":
            return value
        if (node, dtype) not in self._casts:
            # A view of a weight stays a view, of the converted weight.
            if node.op in VIEWS and node.dtype == self._source and node not in self._plan.steps:
                value = self._builder.emit(self._rebuilt(node, dtype, dtype))
            self._casts[node, dtype] = self._cast(value, node.ty, dtype)
        return self._casts[node, dtype]

    def _rebuilt(self, node: Node, operands: str | None, result: str) -> Any:
        args = [self.read(arg, operands) for arg in node.args]
        if node.op in ("alias", "match_cast"):
            return args[0]
        if node.op == "tuple":
            return ir.Tuple(args)
        if node.op == "item":
            fields = getattr(args[0], "fields", None)
            return (
                fields[node.value.index] if fields else ir.TupleGetItem(args[0], node.value.index)
            )
        if node.op == "call":
            return ir.Call(node.value.op, args[:-1])
        own = [self._source, *[None] * (node.op in PRODUCTS and node.dtype == self._source)]
        return ir.Call(node.value.op, args, retyped(node.attrs, own, result), node.value.ty_args)

    def add(self, node: Node) -> None:
        is_function = node.op == "call" and isinstance(node.value.op, ir.GlobalVar)
        if node.op.startswith(("call", "scope", "ccl.")) and not is_function:
            raise ByocError(f"cannot change the dtype of a model that has a {node.op}: {node.name}")
        step = None if is_function else self._plan.steps.get(node)
        # These read each operand as it is stored.
        as_stored = node.op in ("astype", "item", "tuple", "shape_of")
        operands = step.operands if step else self._source
        value = self._rebuilt(
            node, None if as_stored else operands, step.result if step else self._source
        )
        if node.op == "match_cast":
            ty = _tensor_of(node.ty, str(value.ty.dtype)) if node.dtype else node.ty
            value = self._builder.match_cast(value, ty, node.name)
        else:
            value = self._builder.emit(value, node.name)
        if step and step.stored != step.result:
            value = self._cast(value, node.ty, step.stored)
        self._values[node] = value


def _expected(
    weight: Node, entry: Entry, source: str, dtype: str, tensors: Mapping[str, Stored]
) -> Expected:
    if weight.dtype != source or dtype == "float32":
        return Expected(None)
    expected, stored = expected_of(weight, dtype), tensors.get(entry.names[0])
    if expected.bounds and stored and (largest := stored.largest()):
        return expected if expected.bounds[0] <= largest <= expected.bounds[1] else Expected(None)
    return expected


def _with_casts_apart(function: Any) -> Any:
    """The weights' casts in a block of their own. A region would redo them at each call."""
    graph = Graph(function.body)
    weights = set(map(graph.node, _inputs_and_weights(function)[1]))
    if not (casts := [cast for cast in graph.by_op["astype"] if cast.args[0] in weights]):
        return function
    rest = with_values(graph, dict.fromkeys(casts))
    block = relax.BindingBlock([cast.binding for cast in casts])
    body = with_plain_variables(relax.SeqExpr([block, *rest.blocks], rest.body), casts)
    body = relax.BlockBuilder().normalize(body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def _converted(
    function: Any, source: str, dtype: str, outer: str, tensors: Mapping[str, Stored]
) -> Any:
    """`outer` is the new type of its parameters and results."""
    graph, builder = Graph(function.body), relax.BlockBuilder()
    params, weights = (list(map(graph.node, part)) for part in _inputs_and_weights(function))
    inputs = {n: ir.Var(n.name, _tensor_of(n.ty, outer)) for n in params if n.dtype == source}
    table = Table.of(function)
    entries = dict(zip(weights, table.weights if table else (), strict=True))
    expected = {
        weight: _expected(weight, entry, source, dtype, tensors)
        for weight, entry in entries.items()
        if "float" in str(weight.dtype)
    }
    plan = Plan(graph, source, dtype, dict.fromkeys(inputs, outer), expected)
    conversion = _Conversion(builder, source, plan, inputs)
    own = [conversion.read(node) for node in (*params, *weights)]
    with builder.function("body", own, pure=function.is_pure, private=True):
        with abandoned_on_error(builder), builder.dataflow() if function.is_pure else nullcontext():
            for node in graph.nodes:
                conversion.add(node)
            result = conversion.read(graph.node(function.body.body), outer)
            result = builder.emit_output(result) if function.is_pure else result
        builder.emit_func_output(result)
    result = relax.analysis.remove_all_unused(builder.get()["body"].with_attrs(function.attrs))
    if table:
        for weight in expected:
            if bounds := expected[weight].bounds:
                entries[weight] = replace(entries[weight], magnitude=list(bounds))
        result = replace(table, weights=list(entries.values())).put_on(result)
    return _with_casts_apart(with_sizes_first(result) if function.is_pure else result)


def _elements(function: Any, with_inputs: bool, as_cast: bool) -> Counter[str]:
    """How many of each floating-point type its constants have.

    With `as_cast`, a weight from a file has the type that an earlier conversion casts it to.
    """
    graph = Graph(function.body)
    weights = set(map(graph.node, _inputs_and_weights(function)[1])) if as_cast else set()
    stored = {arg for node in graph.nodes for arg in node.leaves() if arg.index < 0}
    elements: Counter[str] = Counter()
    for node in stored:
        if node.dtype in _FLOATS and (with_inputs or (node.op == "constant" and node.shape)):
            is_cast = node in weights and all(user.op == "astype" for user in node.users)
            elements[str(node.users[0].dtype if is_cast else node.dtype)] += product(
                node.shape or ()
            ).factor
    return elements


def with_float_dtype(
    mod: tvm.IRModule, dtype: str, tensors: Mapping[str, Stored] | None = None
) -> tvm.IRModule:
    """The model in `dtype` wherever it has the floating-point type of most of its weights.

    The functions that `main` calls keep their signatures, and change only if they hold weights.
    `tensors` are the model's own values of the weights that come from a file.
    """
    if dtype not in _FLOATS:
        raise ByocError(f"a model cannot be converted to {dtype}; choose from {', '.join(_FLOATS)}")
    main_of(mod)
    # As one operator, a norm needs no casts around it.
    mod = norms.rewrite(simplify.rewrite(mod)).clone()
    elements = {
        str(var.name_hint): _elements(function, var.name_hint == "main", dtype == "float32")
        for var, function in mod.functions_items()
        if isinstance(function, relax.Function)
    }
    if not (total := sum(elements.values(), Counter[str]())):
        raise ByocError(f"the model has no floating-point tensor to convert to {dtype}")
    source = max(sorted(total), key=total.__getitem__)
    for name, counts in elements.items():
        if source != dtype and (name == "main" or counts[source]):
            outer = dtype if name == "main" else source
            mod[name] = _converted(mod[name], source, dtype, outer, tensors or {})
    return mod
