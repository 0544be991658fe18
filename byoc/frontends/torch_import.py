"""From a `torch.export` program to Relax, by a subclass of TVM's importer."""

import functools
import logging
import math
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
import tvm
from torch import fx
from tvm import ir, relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from ..codegen.errors import ByocError, Unsupported
from .building import Emitter, dtype_of, has_shape, is_tensor, same_shape, shape_of
from .failures import abandoned_on_error, first_line, naming_operator
from .shapes import Shapes, fixed_sizes
from .torch_layouts import Order, as_declared, memory_order
from .torch_operators import CONVERTERS, REFUSED
from .torch_sizes import Sizes, assumptions, expression
from .torch_values import Site, constant, dtype_name

_KEPT_WHOLE = ("linear", "matmul", "rms_norm", "scaled_dot_product_attention", "silu")
_SYMBOLIC_SCALARS = (torch.SymInt, torch.SymBool, torch.SymFloat)
_LARGEST_FOLDED = 1 << 26  # elements


@dataclass(frozen=True)
class Imported:
    """`main` takes the tensors among `inputs` and then `weights`, and returns a flat tuple.

    `inputs` and `outputs` are the program's own, flattened: fake tensors, or fixed values.
    `orders` says for each of `main`'s parameters how the axes of its tensor must be permuted.
    """

    mod: tvm.IRModule
    inputs: dict[str, Any]
    outputs: list[Any]
    weights: list[Any]
    assumptions: list[Any]
    orders: list[Order]


def _name_of(node: fx.Node) -> str:
    return str(node.target) if hasattr(node.target, "namespace") else node.target.__name__


def _is_random(node: fx.Node) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return seeded and node.target.__name__ not in CONVERTERS


def _without_repeats(tensor: Any) -> Any:
    """The smallest tensor that broadcasts to this one."""
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            first = tensor.narrow(axis, 0, 1)
            same = (tensor == first) & (tensor.signbit() == first.signbit())
            tensor = first if same.all() else tensor
    return tensor


class _Importer(ExportedProgramImporter):
    """Holds each node's result to the dtype and shape that PyTorch recorded for it."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.block_builder = relax.BlockBuilder()
        self._sizes = sizes
        self._stock = {name: f for name, f in self.convert_map.items() if name not in REFUSED}
        self._folded: dict[fx.Node, Any] = {}

    def translate(self, module: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
        for graph in (part.graph for part in module.modules() if hasattr(part, "graph")):
            calls = [node for node in graph.nodes if node.op == "call_function"]
            self.convert_map.update({node.target.__name__: self._convert for node in calls})
            self._check_known(calls)
        return self._translate_fx_graph(module, module.graph.nodes, inputs)

    def _check_known(self, calls: list[fx.Node]) -> None:
        def known(node: fx.Node) -> bool:
            name, result = node.target.__name__, node.meta.get("val")
            if getattr(node.target, "namespace", "aten") not in (
                "aten",
                "higher_order",
                "torchvision",
            ):
                return False
            return (
                name in CONVERTERS or name in self._stock or isinstance(result, _SYMBOLIC_SCALARS)
            )

        if random := sorted({_name_of(node) for node in calls if _is_random(node)}):
            raise ByocError(
                f"cannot import the random operator {', '.join(random)}; if it is dropout, call "
                "the module's eval()"
            )
        if missing := sorted({_name_of(node) for node in calls if not known(node)}):
            raise ByocError(f"cannot import the operator {', '.join(missing)}")

    def _convert(self, node: fx.Node) -> Any:
        site = Site(self.block_builder, self._sizes, node)
        with naming_operator(_name_of(node), node.name):
            return self._checked(site, self._value(site))

    def _value(self, site: Site) -> Any:
        node, name = site.node, site.node.target.__name__
        example = node.meta.get("val")
        if isinstance(example, (int, *_SYMBOLIC_SCALARS)) and self._sizes.knows(example):
            return self._sizes(example)
        if name == "_assert_scalar.default" and self._sizes.knows(node.args[0].meta["val"]):
            return site.require(self.env[node.args[0]])
        if (folded := self._fold(site)) is not None:
            return site.broadcast(constant(_without_repeats(folded)), site.shape)
        if name not in CONVERTERS:
            return self._stock[name](node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.env.__getitem__)
        return CONVERTERS[name](site, *args, **kwargs)

    def _fold(self, site: Site) -> Any:
        """The node's tensor, if it depends on no input and no weight, as a causal mask does."""
        node = site.node
        values = {arg: self._folded.get(arg, self.env[arg]) for arg in node.all_input_nodes}
        example = node.meta.get("val")
        if not (
            torch.is_tensor(example)
            and all(isinstance(value, torch.Tensor | int | float) for value in values.values())
            and all(map(self._sizes.knows, example.shape))
            and all(isinstance(size, int) for size in site.shape)
            and math.prod(site.shape) <= _LARGEST_FOLDED
        ):
            return None
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        on_cpu = {key: "cpu" if key == "device" else value for key, value in kwargs.items()}
        self._folded[node] = node.target(*args, **on_cpu)
        return self._folded[node]

    def _checked(self, site: Site, value: Any) -> Any:
        example = site.node.meta.get("val")
        if not isinstance(value, relax.Expr) or ir.is_prim_expr(value):
            return value
        value = site.emit(value)
        if not (torch.is_tensor(example) and is_tensor(value)):
            return value
        value = site.cast(value)
        if all(map(self._sizes.knows, example.shape)):
            known = has_shape(value)
            if known and all(isinstance(size, int) for size in [*shape_of(value), *site.shape]):
                if shape_of(value) != site.shape:
                    raise Unsupported(f"TVM gives it the shape {shape_of(value)}, not {site.shape}")
            elif not (known and same_shape(shape_of(value), site.shape)):
                wanted = relax.TensorType(site.shape, dtype_of(value))
                return self.block_builder.match_cast(value, wanted)
        return value


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch warns of its own internals, and logs the errors that it then raises."""
    logger = logging.getLogger("torch.export")
    before, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = before


def _decomposed(program: Any) -> Any:
    table = torch.export.default_decompositions()
    for name in _KEPT_WHOLE:
        table.pop(getattr(torch.ops.aten, name).default, None)
    try:
        with _quietly():
            program = program.run_decompositions(table)
    except Exception as error:
        raise ByocError(f"PyTorch cannot decompose the program: {first_line(error)}") from error
    for spec in program.graph_signature.output_specs:
        if spec.kind.name != "USER_OUTPUT":
            raise ByocError(
                f"the model changes {spec.target or 'its state'} in place, which cannot be "
                "imported; if it is in training mode, call its eval()"
            )
    return program


def _examples(program: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """By their placeholders' names: the inputs as the export saw them, and the weights."""
    stored: Any = {**program.state_dict, **program.constants}
    inputs, weights = {}, {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        if spec.kind.name == "USER_INPUT":
            inputs[node.name] = node.meta.get("val")
            if isinstance(inputs[node.name], _SYMBOLIC_SCALARS):
                raise ByocError(f"the input {node.name} is a number that varies; pass a tensor")
        elif not torch.is_tensor(weight := stored.get(spec.target)):
            raise ByocError(f"cannot import {spec.target}, which is no tensor")
        elif weight.layout != torch.strided or weight.is_meta:
            raise ByocError(f"cannot import {spec.target}: it is sparse, or has no data")
        elif node.users:
            weights[node.name] = weight
    return inputs, weights


def _renamed(conditions: list[Any], before: dict[str, Any], after: dict[str, Any]) -> list[Any]:
    """The conditions on the inputs `before`, in the symbols of the inputs `after`."""
    symbols = {
        expression(old): expression(new)
        for first, second in zip(before.values(), after.values(), strict=True)
        if torch.is_tensor(first)
        for old, new in zip(first.shape, second.shape, strict=True)
        if not isinstance(old, int)
    }
    return [condition.subs(symbols, simultaneous=True) for condition in conditions]


def import_program(
    exported: Any, shapes: Shapes | None = None, *, bind_weights: bool = False
) -> Imported:
    """With `bind_weights`, the weights become constants, and `main` takes only the inputs.

    Without, `main` takes each tensor as its example lies in memory.
    """
    try:
        return _import(exported, shapes or {}, bind_weights)
    except Unsupported as reason:
        raise ByocError(str(reason)) from None


def import_file(file: Path, shapes: Shapes) -> tvm.IRModule:
    """The weights become constants. A single result is returned bare, as from ONNX."""
    if not zipfile.is_zipfile(file):
        raise ByocError("not written by torch.export.save, or cut short")
    try:
        with file.open("rb") as archive, _quietly():
            exported = torch.export.load(archive)
    except Exception as error:
        raise ByocError(f"torch.export.load cannot read it: {first_line(error)}") from error
    return import_program(exported, shapes, bind_weights=True).mod


def _import(exported: Any, shapes: Shapes, bind_weights: bool) -> Imported:
    assumed, traced = list(assumptions(exported)), _examples(exported)[0]
    program = _decomposed(exported)
    inputs, weights = _examples(program)
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    declared = declared_shapes(tensors)
    sizes = Sizes(fixed_sizes(declared, shapes))
    for name, shape in declared.items():
        for axis, size in enumerate(shape):
            given = shapes[name][axis] if name in shapes else None
            sizes.define(size, given if isinstance(given, str) else f"{name}_{axis}")
    assumed = [c for c in _renamed(assumed, traced, inputs) if sizes.knows(c)]

    passed = tensors if bind_weights else tensors | weights
    orders = {name: None if bind_weights else memory_order(t) for name, t in passed.items()}

    def parameter(name: str, tensor: Any) -> Any:
        shape = [sizes(tensor.shape[axis]) for axis in orders[name] or range(tensor.ndim)]
        return relax.Var(name, relax.TensorType(shape, dtype_name(tensor.dtype)))

    params = {name: parameter(name, tensor) for name, tensor in passed.items()}
    # Tied weights are one tensor, and stay one constant.
    as_constant = functools.cache(constant)
    bound = {name: as_constant(weight) for name, weight in weights.items() if name not in params}
    importer = _Importer(sizes)
    builder, module = importer.block_builder, program.graph_module
    pure = not importer._has_assert_async(module)
    dataflow = pure and not importer._has_cond_op(module.graph.nodes)
    output = module.graph.output_node()
    outputs = [arg.meta["val"] if isinstance(arg, fx.Node) else arg for arg in output.args[0]]
    returned = [arg for arg, v in zip(output.args[0], outputs, strict=True) if torch.is_tensor(v)]
    if not returned:
        raise ByocError("the model returns no tensor")
    output.args = (tuple(returned),)
    attrs = {} if bind_weights else {"num_input": len(tensors)}
    with builder.function("main", list(params.values()), attrs, pure=pure):
        with abandoned_on_error(builder), builder.dataflow() if dataflow else nullcontext():
            for condition in assumed:
                if sizes(condition) is False:
                    raise ByocError(f"the model needs {describe(condition, tensors)}")
                Emitter(builder).require(sizes(condition))
            seen = {name: as_declared(builder, p, orders[name]) for name, p in params.items()}
            values = importer.translate(module, inputs | seen | bound)
            results = values[0] if bind_weights and len(values) == 1 else relax.Tuple(values)
            result = builder.emit_output(results) if dataflow else results
        builder.emit_func_output(result)
    mod = relax.transform.DeadCodeElimination()(builder.get())
    kept = [] if bind_weights else list(weights.values())
    return Imported(mod, inputs, outputs, kept, assumed, list(orders.values()))


def declared_shapes(tensors: dict[str, Any]) -> dict[str, list[Any]]:
    sizes = {name: list(map(expression, tensor.shape)) for name, tensor in tensors.items()}
    return {name: [int(s) if s.is_Integer else s for s in shape] for name, shape in sizes.items()}


def describe(condition: Any, inputs: dict[str, Any]) -> str:
    """A condition on sizes, in terms of the inputs' axes."""
    names = {
        expression(size): sympy.Symbol(f"{name}.shape[{axis}]")
        for name, value in reversed(inputs.items())
        if torch.is_tensor(value)
        for axis, size in enumerate(value.shape)
        if not isinstance(size, int)
    }
    return str(condition.xreplace(names))
