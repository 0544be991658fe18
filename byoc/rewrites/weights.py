"""Work on weights, done once: for constants at build time, for parameters when they are loaded.

As in TVM, a function's attribute `num_input` says that its later parameters are weights. Such a
function `f` is split in two. `f_transform_params(*weights)` returns a tuple, and
`f_prepared(*inputs, *that_tuple)` what `f` does; `f` itself then calls one after the other.
If the weights come from a file, the transform is also cut into steps, which its table lists.

This runs after partitioning, so the views that regions read through strides are never computed.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import IRModule, ir, relax

from ..codegen.errors import ByocError
from ..codegen.expr.sizes import product
from ..compiler.signature import PREPARED_SUFFIX, TRANSFORM_SUFFIX
from ..patterns.graph.nodes import Graph, Node, handle
from ..patterns.graph.views import RESHAPES
from ..weights.table import ATTRIBUTE, Step, Table
from .bodies import graph_of, rewrite_bodies, with_values
from .folding import Folder
from .weight_steps import parts_of

# These may write, keep or send the tensor that they are given, or do more than give a value.
_OPAQUE = (
    "assert_op", "builtin.", "call", "ccl.", "invoke", "make_closure", "match_cast", "memory.",
    "print", "scope", "to_vdevice", "hint_on_device", "vm.",
)  # fmt: skip
_ALIASING = RESHAPES | {"tuple", "item"}
_FREE = _ALIASING | {"broadcast_to"}
# A result may be kept if it has this many elements, or this many times those of its arguments.
_SMALL, _MOST_GROWTH = 1 << 16, 8


def _count(node: Node) -> int | None:
    """The elements of a tensor or of a tuple of tensors, if their shapes are static."""
    if node.shape is not None:
        size = product(node.shape)
        return None if size.symbols else size.factor
    if not isinstance(node.ty, relax.TupleType):
        return None
    total = 0
    for field in node.ty.fields:
        shape = field.shape if isinstance(field, relax.TensorType) else None
        if not isinstance(shape, relax.ShapeExpr) or relax.analysis.tir_vars_in_type(field):
            return None
        total += math.prod(size.value for size in shape.values)
    return total


class _Movable:
    """Says which bindings of a body can be computed ahead, given that their arguments can."""

    def __init__(self, graph: Graph, kernels: Container[int]) -> None:
        self._kernels = kernels
        # Whoever gets one of these might change it, and would then change every later call.
        self.exposed: set[Node] = set()
        for node in reversed(graph.nodes):
            if node.escapes:
                self.exposed.add(node)
            if self._may_write(node) or (node in self.exposed and node.op in _ALIASING):
                self.exposed.update(node.leaves())

    def _is_kernel(self, node: Node) -> bool:
        return node.op == "call" and handle(node.value.op) in self._kernels

    def _may_write(self, node: Node) -> bool:
        return node.op.startswith(_OPAQUE) and node.op != "call_tir" and not self._is_kernel(node)

    def arguments(self, node: Node) -> list[Node] | None:
        """The tensors that the node reads, or None if it must stay where it is."""
        if node in self.exposed or self._may_write(node) or node.op == "call_tir":
            return None
        leaves = node.leaves()[:-1] if node.op == "call" else node.leaves()
        literals = [leaf.value for leaf in leaves if leaf.op == "literal"]
        if (count := _count(node)) is None or any(map(_is_symbolic, literals)):
            return None
        tensors = [leaf for leaf in leaves if leaf.op != "literal"]
        counts = [_count(tensor) for tensor in tensors]
        if None in counts or count > max(_SMALL, _MOST_GROWTH * sum(filter(None, counts))):
            return None
        return tensors


def _is_symbolic(literal: Any) -> bool:
    if isinstance(literal, relax.ShapeExpr):
        return any(map(_is_symbolic, literal.values))
    return ir.is_prim_expr(literal) and not isinstance(literal, ir.prim.IntImm | ir.prim.FloatImm)


def _needed(chosen: Sequence[Node]) -> list[Node]:
    """Those of the chosen bindings that another one reads."""
    inside = set(chosen)
    return [node for node in chosen if not inside.issuperset(node.users)]


def _fold_constants(graph: Graph, kernels: Container[int]) -> Any:
    movable, folder = _Movable(graph, kernels), Folder()
    for node in graph.nodes:
        if folder.can_fold(node) and movable.arguments(node) is not None:
            folder.fold(node)
    folded = list(folder.values)
    kept = {node: folder.constant(node) for node in _needed(folded)}
    return with_values(graph, dict.fromkeys(folded) | kept)


def _work_on(weights: list[Node], graph: Graph, kernels: Container[int]) -> list[Node]:
    """The bindings that move into the transform, in order."""
    movable = _Movable(graph, kernels)
    fixed = {weight for weight in weights if weight not in movable.exposed}
    for node in graph.nodes:
        tensors = movable.arguments(node)
        if tensors is not None and all(t.op == "constant" or t in fixed for t in tensors):
            fixed.add(node)
    # A view at the end costs nothing where it is, and as a result it would be a copy.
    work: set[Node] = set()
    for node in reversed(graph.nodes):
        is_result = node.op not in _FREE or (node.op == "item" and node.args[0].op not in _FREE)
        if node in fixed and (not work.isdisjoint(node.users) or (is_result and node.users)):
            work.add(node)
    return [node for node in graph.nodes if node in work]


def _function(params: list[Any], body: Any, like: Any, ret_ty: Any, **attrs: Any) -> Any:
    body = relax.BlockBuilder().normalize(body)
    is_pure = like is None or like.is_pure
    attrs = {**(like.attrs if like else {}), **attrs}
    function = relax.Function(params, body, ret_ty, is_pure, ir.DictAttrs(attrs))
    return relax.utils.copy_with_new_vars(function)


def _transform(name: str, weights: list[Node], work: list[Node], results: list[Node]) -> Any:
    # A weight with a symbolic size only passes through, and the inputs may be what defines it.
    types = relax.TupleType([weight.ty for weight in weights])
    defined = set(map(handle, relax.analysis.definable_tir_vars_in_type(types)))
    params = {
        weight: weight.var
        if defined.issuperset(map(handle, relax.analysis.tir_vars_in_type(weight.ty)))
        else ir.Var(weight.name, relax.analysis.erase_to_well_defined(weight.ty, {}))
        for weight in weights
    }
    value = relax.BlockBuilder().normalize(ir.Tuple([params.get(n, n.var) for n in results]))
    returned = ir.Var("prepared", value.ty)
    bindings = [node.binding for node in work]
    block = relax.DataflowBlock([*bindings, relax.VarBinding(returned, value)])
    body = relax.SeqExpr([block], returned)
    return _function(list(params.values()), body, None, None, global_symbol=name)


def _steps(
    builder: Any, name: str, weights: list[Node], work: list[Node], results: list[Node]
) -> list[Step]:
    """Layers of one shape share a function."""
    numbers, places = ({node: at for at, node in enumerate(nodes)} for nodes in (weights, results))
    names: dict[Any, str] = {}
    steps = []
    for part in parts_of(weights, work, results):
        symbol = None
        if part.work:
            function = _transform(name, part.weights, part.work, part.results)
            if (key := tvm_ffi.StructuralKey(function)) not in names:
                names[key] = f"{name}_{len(names)}"
                builder.add_func(function.with_attr("global_symbol", names[key]), names[key])
            symbol = names[key]
        reads, gives = [numbers[w] for w in part.weights], [places[r] for r in part.results]
        steps.append(Step(symbol, reads, gives))
    return steps


def _split(builder: Any, var: Any, function: Any, kernels: Container[int]) -> None:
    name, count = str(function.attrs["global_symbol"]), int(function.attrs["num_input"])
    graph = graph_of(function.body)
    inputs, weights = list(function.params)[:count], list(map(graph.node, function.params))[count:]
    work = _work_on(weights, graph, kernels)
    moved = set(work)
    passed = [w for w in weights if w.escapes or _count(w) is None or not moved.issuperset(w.users)]
    results = {node: ir.Var(node.name, node.ty) for node in _needed(work)}

    transform = _transform(name + TRANSFORM_SUFFIX, weights, work, [*passed, *results])
    params = [*inputs, *(weight.var for weight in passed), *results.values()]
    body = with_values(graph, dict.fromkeys(work) | results)
    prepared = _function(
        params, body, function, function.ret_ty, global_symbol=name + PREPARED_SUFFIX
    )
    prepared = prepared.without_attr(ATTRIBUTE)
    transform_var = builder.add_func(transform, name + TRANSFORM_SUFFIX)
    prepared_var = builder.add_func(prepared, name + PREPARED_SUFFIX)

    transformed = transform_var(*(weight.var for weight in weights))
    items = [ir.TupleGetItem(transformed, len(passed) + i) for i in range(len(results))]
    call = prepared_var(*params[: len(params) - len(results)], *items)
    whole = _function(list(function.params), relax.SeqExpr([], call), function, function.ret_ty)
    if table := Table.of(function):
        steps = _steps(builder, name + TRANSFORM_SUFFIX, weights, work, [*passed, *results])
        whole = replace(table, steps=steps).put_on(whole)
    builder.update_func(var, whole)


def _has_weights(name: str, function: Any, names: Container[str]) -> bool:
    attrs = function.attrs if isinstance(function, relax.Function) else {}
    if "num_input" not in attrs or "global_symbol" not in attrs:
        return False
    count = int(attrs["num_input"])
    if not 0 <= count <= len(function.params):
        raise ByocError(f"{name} has num_input {count}, but {len(function.params)} parameters")
    # It may have been split before, here or by TVM's LiftTransformParams.
    taken = (name.removesuffix(PREPARED_SUFFIX) + TRANSFORM_SUFFIX, name + PREPARED_SUFFIX)
    return count < len(function.params) and not any(other in names for other in taken)


def prepare(mod: IRModule) -> IRModule:
    """Fold the constants, and split each function that has weights."""
    kernels = {
        handle(var)
        for var, function in mod.functions_items()
        if function.attrs.get("Codegen") in ("cutlass", "nccl")  # the latter are pinned
    }
    mod = rewrite_bodies(mod, lambda graph: _fold_constants(graph, kernels))
    functions = {str(var.name_hint): (var, function) for var, function in mod.functions_items()}
    builder = relax.BlockBuilder(mod.clone())
    for name, (var, function) in sorted(functions.items()):
        if _has_weights(name, function, functions):
            _split(builder, var, function, kernels)
    return builder.get()
