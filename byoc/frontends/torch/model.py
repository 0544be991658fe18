"""`byoc.from_torch`: a module's export, and a trace of that for each kind of call."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils import _pytree as pytree

from ...codegen.errors import ByocError
from ..failures import first_line
from .frozen import refresh_all
from .inputs import checked_sizes, tensors_among, unmet
from .layouts import is_dense, memory_order
from .program import Examples, Program, quietly, stride_symbol, weights_of
from .report import Summary
from .sizes import example_size, expression, values_of_symbols
from .stored.requests import Request
from .stored.starts import trace
from .traced import Traced
from .weights import Weights

_MOST_REMEMBERED = 4096


def export(module: Any, args: Any, kwargs: Any = None, dynamic_shapes: Any = None) -> Any:
    try:
        with quietly():
            return torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
    except Exception as error:
        raise ByocError(f"torch.export cannot trace the module: {first_line(error)}") from error


def _autocast() -> tuple[Any, ...]:
    kinds = ("cpu", "cuda")
    return tuple(torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in kinds)


def _layout(tensor: Any) -> Any:
    """What PyTorch branches on in a tensor without saying so."""
    strides = None if is_dense(tensor) else tuple(min(example_size(n), 2) for n in tensor.stride())
    return tuple(min(example_size(n), 2) for n in tensor.shape), memory_order(tensor), strides


@dataclass
class _Export:
    """`situation` is what the module's code may have branched on without the export noting it."""

    program: Program
    weights: Weights
    situation: Any
    saw_gradients: bool


@dataclass
class _Trace:
    """`conditions` are on the symbols of the first export, and on strides."""

    export: _Export
    kind: Any
    conditions: list[Any]
    traced: Traced


class CompiledModel:
    """Call it as the module was called for the export."""

    def __init__(self, exported: Any, module: Any, request: Request) -> None:
        self._module, self._request = module, request
        self._program = program = Program(exported)
        self._in_spec, self._weights = program.in_spec, Weights(module, weights_of(exported))
        examples = list(program.tensors.values())
        if request.given.get("cuda_graph") and not any(
            t.is_cuda for t in (*examples, *self._weights.current()[0])
        ):
            raise ByocError("cuda_graph needs the module and its inputs on a GPU")
        situation = self._situation(examples, self._weights.current()[1])
        first = _Export(program, self._weights, situation, torch.is_grad_enabled())
        self._exports, self._traces = [first], list[_Trace]()
        self._by_call: dict[Any, _Trace] = {}
        self._lock = threading.RLock()
        sizes = {
            s: example_size(size)
            for t in examples
            for size in t.shape
            if (s := expression(size)).free_symbols
        }
        with torch.no_grad():
            kind = self._kind(examples, self._weights.current()[1])
            self._traces.append(self._traced(first, kind, examples, values_of_symbols(sizes)))

    @property
    def summary(self) -> Summary:
        """Of the build for the example inputs."""
        return self._traces[0].traced.summary

    def refresh_weights(self) -> None:
        """Redoes the work on frozen weights. Without `frozen_weights`, every call does it."""
        refresh_all()

    @staticmethod
    def _situation(tensors: Sequence[Any], weights_key: Any) -> Any:
        return *map(_layout, tensors), _autocast(), weights_key[1:]

    def _kind(self, tensors: Sequence[Any], weights_key: Any) -> Any:
        graded = torch.is_grad_enabled() and [(t.requires_grad, t.is_leaf) for t in tensors]
        return (
            self._situation(tensors, weights_key),
            graded,
            torch.is_grad_enabled(),
            weights_key[0],
        )

    def _traced(self, source: _Export, kind: Any, tensors: Sequence[Any], values: Any) -> _Trace:
        graded = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(graded):
            examples = Examples(self._program, values, fixed=())
            for declared, given in zip(self._program.tensors.values(), tensors, strict=True):
                examples.add_input(declared, given)
            for weight in source.weights.current()[0]:
                examples.add_weight(weight)
            module = source.program.flat_module()
            weights = range(len(tensors), len(examples.tensors))
            with examples.tracing():
                traced = trace(module, examples.tensors, weights, self._request)
        conditions = [condition.xreplace(examples.originals) for condition in examples.conditions()]
        return _Trace(source, kind, conditions, traced)

    def _serves(self, source: _Export, tensors: Sequence[Any]) -> bool:
        with suppress(ByocError):
            checked_sizes(source.program, tensors)
            return source.saw_gradients or not torch.is_grad_enabled()
        return False

    def _export_for(self, leaves: Sequence[Any], tensors: Sequence[Any], situation: Any) -> _Export:
        if self._module is None:
            return self._exports[0]
        for source in self._exports:
            if source.situation == situation and self._serves(source, tensors):
                return source
        # One tensor given for two inputs would be traced as one input.
        leaves = [leaf.detach() if torch.is_tensor(leaf) else leaf for leaf in leaves]
        shapes = torch.export.ShapesCollection()
        for declared, leaf in zip(self._program.inputs.values(), leaves, strict=True):
            if torch.is_tensor(leaf):
                pairs = enumerate(zip(declared.shape, leaf.shape, strict=True))
                axes = [axis for axis, (old, new) in pairs if not isinstance(old, int) and new > 1]
                shapes[leaf] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        args, kwargs = pytree.tree_unflatten(leaves, self._in_spec)
        exported = export(self._module, args, kwargs, shapes)
        program, weights = Program(exported), Weights(self._module, weights_of(exported))
        self._exports.append(_Export(program, weights, situation, torch.is_grad_enabled()))
        return self._exports[-1]

    def _trace_for(self, leaves: Sequence[Any], tensors: Sequence[Any], weights_key: Any) -> _Trace:
        sizes, kind = checked_sizes(self._program, tensors), self._kind(tensors, weights_key)
        strides = {
            stride_symbol(number, axis): sympy.Integer(stride)
            for number, tensor in enumerate(tensors)
            for axis, stride in enumerate(tensor.stride())
        }
        for known in self._traces:
            fits = known.kind == kind and unmet(known.conditions, sizes | strides) is None
            if fits and (self._module is None or self._serves(known.export, tensors)):
                return known
        source = self._export_for(leaves, tensors, kind[0])
        self._traces.append(self._traced(source, kind, tensors, sizes))
        return self._traces[-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keywords = self._in_spec.child(1).context
        if sorted(kwargs) == sorted(keywords):
            kwargs = {name: kwargs[name] for name in keywords}
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if structure != self._in_spec:
            raise ByocError(
                f"the model was compiled for {self._in_spec.child(0).num_children} positional "
                f"arguments and the keywords {keywords}, nested as in the example"
            )
        tensors = tensors_among(self._program, leaves)
        weights, weights_key = self._weights.current()
        described = ((t.shape, t.stride(), t.requires_grad, t.is_leaf) for t in tensors)
        key = (torch.is_grad_enabled(), _autocast(), weights_key, *described)
        if (chosen := self._by_call.get(key)) is None:
            with self._lock:
                if len(self._by_call) >= _MOST_REMEMBERED:
                    self._by_call.clear()
                chosen = self._by_call[key] = self._trace_for(leaves, tensors, weights_key)
        source, traced = chosen.export, chosen.traced
        if source.weights is not self._weights:
            weights = source.weights.current()[0]
        results = iter(traced.function(*tensors, *weights))
        outputs = [next(results) if isinstance(o, fx.Node) else o for o in source.program.outputs]
        return pytree.tree_unflatten(outputs, source.program.out_spec)


def compile_module(
    module: Any, example_inputs: Any, example_kwargs: Any, dynamic_shapes: Any, **given: Any
) -> CompiledModel:
    request = Request(given)
    if isinstance(module, torch.export.ExportedProgram):
        return CompiledModel(module, None, request)
    if not isinstance(module, torch.nn.Module):
        raise ByocError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    if torch.is_tensor(example_inputs):
        example_inputs = (example_inputs,)
    elif isinstance(example_inputs, Mapping) and example_kwargs is None:
        example_inputs, example_kwargs = (), example_inputs
    # One tensor given for two inputs would be traced as one input.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, (tuple(example_inputs), dict(example_kwargs or {}))
    )
    return CompiledModel(export(module, args, kwargs, dynamic_shapes), module, request)
