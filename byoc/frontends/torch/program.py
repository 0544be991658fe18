"""An exported program as a flat graph, and fake inputs to trace that graph with."""

import copy
import logging
import math
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ...codegen.errors import ByocError
from .assumptions import assumptions
from .layouts import is_dense, memory_order
from .sizes import SYMBOLIC, as_function, example, example_size, expression

aten = torch.ops.aten


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch warns of its own internals, and logs the errors that it then raises."""
    loggers = list(map(logging.getLogger, ("torch.export", "torch._subclasses.fake_tensor")))
    before = [logger.disabled for logger in loggers]
    try:
        for logger in loggers:
            logger.disabled = True
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, was_disabled in zip(loggers, before, strict=True):
            logger.disabled = was_disabled


def weights_of(exported: Any) -> dict[str, Any]:
    """Its parameters, buffers and constants, by their names in the module."""
    stored: Any = {**exported.state_dict, **exported.constants}
    weights = {}
    for spec in exported.graph_signature.input_specs:
        if spec.kind.name != "USER_INPUT":
            if not torch.is_tensor(weight := stored.get(spec.target)):
                raise ByocError(f"cannot import {spec.target or spec.arg.name}, which is no tensor")
            if weight.is_meta:
                raise ByocError(f"cannot import {spec.target}, which has no data")
            weights[spec.target] = weight
    return weights


class Program:
    """It holds no weights. `inputs` are flattened, and are fake tensors or fixed values."""

    def __init__(self, exported: Any) -> None:
        self.assumptions, self.ranges = list(assumptions(exported)), exported.range_constraints
        self.in_spec, self.out_spec = exported.call_spec
        self._module, self._signature = exported.graph_module, exported.graph_signature
        self.inputs: dict[str, Any] = {}
        self._weights: dict[str, str] = {}
        # An export makes a weight of each `torch.tensor([...])`, though nothing can change it.
        self._literals: dict[str, Any] = {}
        placeholders = exported.graph.find_nodes(op="placeholder")
        for spec, node in zip(self._signature.input_specs, placeholders, strict=True):
            if spec.kind.name != "USER_INPUT":
                self._weights[spec.target] = node.name
                is_fresh = {user.target for user in node.users} == {aten.lift_fresh_copy.default}
                if is_fresh and spec.target in exported.constants:
                    self._literals[node.name] = exported.constants[spec.target]
            elif isinstance(example(node), SYMBOLIC):
                raise ByocError(f"the input {node.name} is a number that varies; pass a tensor")
            else:
                self.inputs[node.name] = example(node)
        self.tensors = {name: x for name, x in self.inputs.items() if torch.is_tensor(x)}
        returned = zip(
            self._signature.output_specs, exported.graph.output_node().args[0], strict=True
        )
        self.outputs = [result for spec, result in returned if spec.kind.name == "USER_OUTPUT"]

    def declared_shapes(self) -> dict[str, list[Any]]:
        sizes = {name: list(map(expression, t.shape)) for name, t in self.tensors.items()}
        return {
            name: [int(s) if s.is_Integer else s for s in shape] for name, shape in sizes.items()
        }

    def flat_module(self) -> Any:
        """From the tensors among the inputs and then the weights, to the outputs that are nodes.

        It writes to its inputs where the model does.
        """
        module = copy.deepcopy(self._module)
        for part in module.modules():
            # The types that these assert are no longer so under another autocast.
            asserts = {"op": "call_function", "target": aten._assert_tensor_metadata.default}
            for node in part.graph.find_nodes(**asserts):
                part.graph.erase_node(node)
            part.recompile()
        graph, old = fx.Graph(), module.graph
        names = (node.name for node in self._module.graph.find_nodes(op="placeholder"))
        named = dict(zip(names, old.find_nodes(op="placeholder"), strict=True))
        values = {named[name]: value for name, value in self.inputs.items()}
        for name in (*self.tensors, *self._weights.values()):
            values[named[name]] = graph.placeholder(name)
        for name in self._literals:
            setattr(module, name, None)
            values[named[name]] = graph.get_attr(name)
        for node in old.nodes:
            if node.op not in ("placeholder", "output"):
                values[node] = graph.node_copy(node, values.__getitem__)
                values[node].meta = {}
        results = []
        specs = self._signature.output_specs
        for spec, result in zip(specs, old.output_node().args[0], strict=True):
            if spec.kind.name.endswith("_MUTATION"):
                changed = named[self._weights.get(spec.target, spec.target)]
                graph.call_function(aten.copy_.default, (values[changed], values[result]))
            elif spec.kind.name != "USER_OUTPUT":
                raise ByocError(f"cannot import a program with a {spec.kind.name.lower()} output")
            elif isinstance(result, fx.Node):
                results.append(values[result])
        graph.output(tuple(results))
        flat = fx.GraphModule(module, graph)
        # Any earlier, they would become buffers, and so inputs of the trace.
        vars(flat).update(self._literals)
        return flat


def stride_symbol(number: int, axis: int) -> Any:
    return sympy.Symbol(f"stride_{number}_{axis}", integer=True)


class Examples:
    """Fake tensors for one trace of a program, whose symbols have these example `values`.

    PyTorch takes a symbol to be at least 2. So one that is less, or `fixed`, becomes a number.
    """

    def __init__(self, program: Program, values: Mapping[Any, Any], fixed: Container[Any]) -> None:
        self._mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self.values, self.originals = values, dict[Any, Any]()
        self._sizes = {
            symbol: int(value) if symbol in fixed else self._open(symbol, int(value))
            for symbol, value in values.items()
        }
        for size, bounds in program.ranges.items():
            if isinstance(ours := self._sizes.get(size), torch.SymInt):
                torch._check(ours >= int(bounds.lower))
                torch._check(
                    not isinstance(bounds.upper, sympy.Integer) or ours <= int(bounds.upper)
                )
        self.tensors: list[Any] = []

    def _open(self, original: Any, value: int) -> Any:
        if value < 2:
            return value
        env, source = self._mode.shape_env, ConstantSource(f"size_{len(self.originals)}")
        symbol = env.create_symbol(value, source, DimDynamic.DYNAMIC)
        self.originals[symbol] = original
        return env.create_symintnode(symbol, hint=value, source=source)

    def size(self, declared: Any) -> Any:
        value = expression(declared)
        symbols = sorted(value.free_symbols, key=str)
        return (
            as_function(value, symbols)(*map(self._sizes.get, symbols)) if symbols else int(value)
        )

    def add_input(self, declared: Any, like: Any) -> None:
        """With the program's shape, and laid out as `like` is."""
        shape = list(map(self.size, declared.shape))
        if is_dense(like):
            order = memory_order(like) or range(len(shape))
            sizes = [size if isinstance(size, torch.SymInt) else max(size, 1) for size in shape]
            steps = {
                axis: math.prod(sizes[a] for a in order[at + 1 :]) for at, axis in enumerate(order)
            }
            strides = [steps[axis] for axis in range(len(shape))]
        else:
            number, given = len(self.tensors), enumerate(map(example_size, like.stride()))
            strides = [self._open(stride_symbol(number, axis), stride) for axis, stride in given]
        with self._mode:
            tensor = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
            # Only a tensor that is no leaf may be both changed and differentiated.
            tensor.requires_grad_(like.requires_grad)
            self.tensors.append(tensor if like.is_leaf else tensor.clone())

    def add_weight(self, weight: Any) -> None:
        # Each name gets a tensor of its own, also if two are tied.
        alias = weight.detach().requires_grad_(weight.requires_grad and not weight.is_inference())
        self.tensors.append(self._mode.from_tensor(alias, static_shapes=True))

    def tracing(self) -> Any:
        return tracing(TracingContext(self._mode))

    def conditions(self) -> list[Any]:
        """What the trace has assumed so far, in the symbols that `originals` has as keys."""
        env = self._mode.shape_env
        return [
            guard.expr for guard in env.guards if guard.expr.free_symbols <= self.originals.keys()
        ]
