"""From a `.pt2` file to one Relax function, whose weights are constants or parameters.

A file has no PyTorch to fall back on, so each operator that cannot be imported is named.
"""

import mmap
import operator
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
import tvm
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from tvm import relax

from ...codegen.errors import ByocError, Unsupported
from ...remainder import writes
from ...weights.stored import Stored
from ...weights.table import Entry, Table
from ..failures import first_line
from ..shapes import Shapes, fixed_sizes
from .archive import read_program
from .assumptions import describe
from .converters.site import constant, dtype_name
from .dependencies import is_arithmetic
from .importer import Importer, example, literal_of, smoothed_nodes
from .inputs import unmet
from .lowering import Value, tensors_in
from .plan import is_check, name_of
from .program import Examples, Program, quietly, weights_of
from .report import FallbackRow, listed
from .sizes import example_size, expression, symbols_of, values_of_symbols
from .state import memory_of, stored_tensor, stored_tensors, tied_names
from .support import Support
from .tracing import functional_graph
from .value_checks import check_values_as_tensors
from .windows import with_one_assignment
from .writes import changes_an_input

aten = torch.ops.aten
_COND = torch.ops.higher_order.cond
_ASSERTS_A_TENSOR = (aten._assert_async.default, aten._assert_async.msg)


def _graphs(module: Any) -> list[Any]:
    return [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]


def _missing(module: Any) -> list[FallbackRow]:
    support = Support()
    return [
        FallbackRow(node.name, name_of(node), reason)
        for graph in _graphs(module)
        for node in graph.nodes
        if node.op == "call_function" and node.target not in (operator.getitem, _COND)
        if not (is_arithmetic(node) or is_check(node) or changes_an_input(node))
        if (reason := support.objection(node))
    ]


def _add_branch(importer: Importer, branch: Any, operands: list[Any]) -> Any:
    inputs = branch.graph.find_nodes(op="placeholder")
    importer.values.update(zip(inputs, operands, strict=True))
    importer.builder.begin_scope()
    importer.builder._begin_binding_block()
    try:
        results = _add_graph(importer, branch)
    finally:
        block = importer.builder._end_block()
        importer.builder.end_scope()
    return relax.SeqExpr([block], relax.Tuple(results))


def _add_cond(importer: Importer, node: Any) -> None:
    chooser, *branches, given = node.args
    # A constant that is first spelled inside one branch could not be read in the other.
    operands = [Value(importer.expr(n)) if torch.is_tensor(example(n)) else None for n in given]
    if torch.is_tensor(example(chooser)):
        flag = relax.op.astype(relax.op.reshape(importer.expr(chooser), []), "bool")
    else:
        flag = importer.lowering.typed(importer.sizes(example(chooser) + 0), "bool")
    flag = importer.builder.emit(flag)
    bodies = [
        _add_branch(importer, getattr(n.graph.owning_module, n.target), operands) for n in branches
    ]
    chosen = importer.builder.emit(relax.If(flag, *bodies))
    results = enumerate(example(node))
    importer.values[node] = [importer.lowering.held_to(r, chosen[at]) for at, r in results]


def _add_graph(importer: Importer, module: Any) -> list[Any]:
    smoothed = smoothed_nodes(module.graph)
    for node in module.graph.nodes:
        if node.target is aten._assert_scalar.default and isinstance(node.args[0], fx.Node):
            importer.lowering.require(importer.sizes(example(node.args[0])))
        elif node.target in _ASSERTS_A_TENSOR:
            holds = relax.op.astype(relax.op.reshape(importer.expr(node.args[0]), []), "bool")
            message = "".join(node.args[1:]).replace("{", "(").replace("}", ")")
            importer.builder.emit(relax.op.assert_op(holds, format=message or "a check failed"))
        elif node.target is _COND:
            _add_cond(importer, node)
        elif node.op == "get_attr":
            if literal_of(node) is not None:
                importer.add(node)
        elif node.op == "call_function" and not (is_arithmetic(node) or is_check(node)):
            importer.add(node, node in smoothed)
    returned = [n for n in module.graph.output_node().args[0] if isinstance(n, fx.Node)]
    return [importer.expr(node) for node in returned if torch.is_tensor(example(node))]


def _keeps_its_shapes(module: Any, values: dict[Any, int]) -> bool:
    """Whether each node has the shape that its symbols promise, when these have the values."""

    def sized(sizes: Any) -> list[Any]:
        return [expression(size).xreplace(values) for size in sizes]

    class Comparison(fx.Interpreter):
        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            for old, new in zip(tensors_in(example(node)), tensors_in(result), strict=False):
                if symbols_of(old) <= values.keys() and sized(old.shape) != sized(new.shape):
                    raise ValueError(node.name)
            return result

    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), quietly():
        inputs = [
            torch.empty(list(map(int, sized(tensor.shape))), dtype=tensor.dtype)
            for tensor in map(example, module.graph.find_nodes(op="placeholder"))
        ]
        try:
            Comparison(module).run(*inputs)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return False
    return True


def _small_sizes_ruled_out(module: Any, values: dict[Any, int]) -> Iterator[Any]:
    """PyTorch traces as if no open size were 0 or 1, which `squeeze` or `x[1]` can tell."""
    for symbol in values:
        for small in (0, 1):
            if not _keeps_its_shapes(module, values | {symbol: small}):
                # As a symbol of PyTorch's it is positive, and SymPy would drop the condition.
                yield sympy.Ne(symbol, small, evaluate=False)


def _traced(
    program: Program, weights: dict[str, Any], shapes: Shapes
) -> tuple[Any, Examples, dict[Any, Any]]:
    """The functional graph, its inputs, and the symbols that `shapes` fixes."""
    declared = program.declared_shapes()
    fixed = values_of_symbols(fixed_sizes(declared, shapes))
    if (condition := unmet(program.assumptions, fixed)) is not None:
        raise ByocError(f"the model needs {describe(condition, program.tensors)}")
    sizes = [
        size for t in program.tensors.values() for size in t.shape if not isinstance(size, int)
    ]
    values = values_of_symbols({expression(size): example_size(size) for size in sizes}) | fixed
    examples = Examples(program, values, fixed)
    for tensor in program.tensors.values():
        examples.add_input(tensor, torch.empty([1] * tensor.ndim, dtype=tensor.dtype))
    for weight in weights.values():
        examples.add_weight(torch.empty(weight.shape, dtype=weight.dtype))
    try:
        with torch.no_grad(), examples.tracing(), quietly():
            module = functional_graph(program.flat_module(), examples.tensors)
    except ByocError:
        raise
    except Exception as error:
        raise ByocError(f"PyTorch cannot trace the program: {first_line(error)}") from error
    return module, examples, fixed


def import_program(exported: Any, shapes: Shapes, weights_outside: bool = False) -> tvm.IRModule:
    """A single result is returned bare, as from ONNX.

    With `weights_outside`, the tensors of the `state_dict` are parameters.
    """
    program, weights = Program(exported), weights_of(exported)
    module, examples, fixed = _traced(program, weights, shapes)
    written = list(filter(changes_an_input, module.graph.nodes))
    for write in written:
        with_one_assignment(write.args[1])
    for graph in _graphs(module):
        check_values_as_tensors(graph)
    if missing := _missing(module):
        raise ByocError(f"cannot import the operator {listed(missing)}")
    ours = {original: symbol for symbol, original in examples.originals.items()}
    hints = {s: int(v) for s, v in examples.values.items() if s in ours}
    conditions = [
        *(
            condition.xreplace(fixed | ours)
            for condition in program.assumptions
            if condition.free_symbols <= {*fixed, *ours}
        ),
        *examples.conditions(),
        *_small_sizes_ruled_out(module, {ours[s]: v for s, v in hints.items()}),
    ]
    inputs = module.graph.find_nodes(op="placeholder")
    importer = Importer(beside_pytorch=False)
    for name, node in zip(program.tensors, inputs, strict=False):
        importer.take(node, name, size_names=shapes.get(name, ()))
    constants: dict[Any, Any] = {}
    state: dict[Any, Any] = {}
    table, ties = Table([]), tied_names(exported) if weights_outside else {}
    # Tied weights stay one tensor.
    keys = list(map(memory_of, weights.values()))
    stored = zip(weights.items(), keys, inputs[len(program.tensors) :], strict=True)
    for (name, weight), key, node in stored:
        is_written = any(write.args[0] is node for write in written)
        if is_written and keys.count(key) > 1:
            raise ByocError(f"the model changes {name}, which is tied to another of its tensors")
        if key in ties and node.users and key not in constants:
            importer.take(node, ties[key][0])
            constants[key] = importer.values[node]
            table.weights.append(Entry(ties[key], dtype_name(weight.dtype), list(weight.shape)))
        elif is_written:
            state[node] = constant(weight)
        elif node.users:
            importer.values[node] = constants[key] = constants.get(key) or Value(constant(weight))
            if weights_outside and key not in ties:
                table.structure.append(Entry.of_structure(name, stored_tensor(weight)))
    calls = {node.target for graph in _graphs(module) for node in graph.nodes}
    is_pure, has_branches = calls.isdisjoint(_ASSERTS_A_TENSOR), _COND in calls
    with importer.body(dataflow=is_pure and not has_branches, pure=is_pure):
        for condition in (
            *importer.sizes.conditions,
            *map(importer.sizes, dict.fromkeys(conditions)),
        ):
            importer.lowering.require(condition)
        for number, (node, initial) in enumerate(state.items()):
            importer.values[node] = Value(importer.builder.emit(writes.state(initial, number)))
        if not (results := _add_graph(importer, module)):
            raise ByocError("the model returns no tensor")
        importer.give(results, bare=True)
    mod = relax.transform.ConvertToDataflow()(importer.finish())
    if table.weights:
        mod["main"] = table.put_on(mod["main"])
    return mod


def _read(file: Path, trust: bool, mapped: bool) -> tuple[Any, mmap.mmap | None]:
    """With `trust`, PyTorch itself loads it, which can run code from the file."""
    if not zipfile.is_zipfile(file):
        raise ByocError("not written by torch.export.save, or cut short")
    try:
        with file.open("rb") as archive, quietly():
            if trust:
                return torch.export.load(archive), None
            image = mmap.mmap(archive.fileno(), 0, prot=mmap.PROT_READ) if mapped else None
            return read_program(archive, image), image
    except (ByocError, OSError):
        raise
    except Exception as error:
        raise ByocError(f"cannot read it as an exported program: {first_line(error)}") from error


def tensors_in_file(file: Path, trust: bool = False) -> dict[str, Stored]:
    return stored_tensors(*_read(file, trust, mapped=True))


def import_file(
    file: Path, shapes: Shapes, weights_outside: bool = False, trust: bool = False
) -> tuple[tvm.IRModule, dict[str, Stored]]:
    """The module, and the tensors of a file of its weights if those are to lie outside."""
    exported, image = _read(file, trust, mapped=weights_outside)
    try:
        mod = import_program(exported, shapes, weights_outside)
        return mod, stored_tensors(exported, image) if weights_outside else {}
    except Unsupported as reason:
        raise ByocError(str(reason)) from None
