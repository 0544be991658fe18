"""Has AOTAutograd make a functional graph of a model, and keep eager mode's contract around ours.

Its wrappers rebuild results that are views of inputs, connect the results to autograd, and beside a
backward pass write to the inputs that the model changes.
"""

import copy
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import is_fake
from torch.utils.checkpoint import CheckpointPolicy

from ...codegen.errors import ByocError
from ...compiler.options import Options
from ..failures import first_line
from .dependencies import is_arithmetic, parent
from .distributed.arguments import as_arguments
from .distributed.routing import route_collectives
from .divisors import check_divisors
from .importer import example
from .plan import FOR_BACKWARD
from .report import Summary
from .stored import functional, plain
from .traced import Traced, in_pytorch, unless_shared
from .whole import kept_whole, restore_originals
from .wiring import compile_graph

aten = torch.ops.aten
_NOT_REPEATABLE = {
    torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}  # fmt: skip


def _can_be_recomputed(node: Any) -> bool:
    call = parent(node).target
    if not isinstance(call, torch._ops.OpOverload) or call.namespace not in ("aten", "byoc"):
        return False
    is_random = not _NOT_REPEATABLE.isdisjoint(call.tags) and call is not aten.index.Tensor
    return not (is_random or parent(node).meta.get("unbacked_bindings") or is_arithmetic(node))


def _changed_inputs() -> list[int]:
    metadata = TracingContext.get().fw_metadata
    return [at for at, info in enumerate(metadata.input_info) if info.mutates_data]


def _save_copies(forward: Any, results: int, unchanging: Container[int]) -> None:
    """Eager mode may not save an input, and so may let it change before the backward pass."""
    graph, output = forward.graph, forward.graph.output_node()
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    changing = {node for at, node in inputs if at not in unchanging}
    returned = list(output.args[0])
    for at, node in enumerate(returned[results:], results):
        if node in changing and torch.is_tensor(value := example(node)):
            with graph.inserting_before(output), value.fake_mode:
                returned[at] = graph.call_function(aten.clone.default, (node,))
                returned[at].meta.update({"val": value.clone(), FOR_BACKWARD: True})
    output.args = (tuple(returned),)


class _Compiler:
    """What AOTAutograd calls back. `weights` is None if it knows which inputs are weights."""

    def __init__(self, weights: Collection[int] | None, options: Options) -> None:
        self._weights, self._options = weights, options
        self._results: int | None = None
        self.summary, self.changed = Summary((), ()), list[int]()
        self.is_compiling = False
        # What the cache needs to do without AOTAutograd, if it can.
        self.stored: dict[str, Any] | None = None

    def partition(self, joint: Any, inputs: Any, **settings: Any) -> Any:
        """The backward pass computes the activations again, so the forward one fuses as ever."""
        self._results = settings["num_fwd_outputs"]
        calls = [node for node in joint.graph.nodes if node.op == "call_function"]
        if not any(node.is_impure(False) for node in calls):
            for node in filter(_can_be_recomputed, calls):
                if node.meta.get("partitioner_tag") == "is_forward":
                    node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
        return default_partition(joint, inputs, **settings)

    def forward(self, module: Any, _examples: Any) -> Any:
        self.is_compiling = True
        restore_originals(module)
        check_divisors(module)
        route_collectives(module, self._options)
        metadata, self.changed = TracingContext.get().fw_metadata, _changed_inputs()
        stored = metadata.static_input_indices if self._weights is None else self._weights
        # The graph first takes a token for each kind of side effect.
        weights = {at + len(metadata.tokens) for at in stored}
        unchanging = weights - {at + len(metadata.tokens) for at in self.changed}
        self.changed = as_arguments(module, metadata, self.changed)
        if self._results is not None:
            _save_copies(module, self._results, unchanging)
        weights = unchanging if self._options.frozen_weights else weights
        inputs = len(module.graph.find_nodes(op="placeholder"))
        function, self.summary, stored_as = functional.built(
            module, weights, self._options, compile_graph
        )
        if stored_as and self._results is None and (wrapper := plain.wrapper_of(metadata, inputs)):
            self.stored = stored_as | wrapper
        self.is_compiling = False
        return make_boxed_func(function)

    def backward(self, module: Any, _examples: Any) -> Any:
        restore_originals(module)
        return make_boxed_func(module.forward)


class _WithoutGradient(torch.autograd.Function):
    """Marks results that should have a gradient, which would otherwise be left out silently."""

    @staticmethod
    def forward(context: Any, reason: str, result: Any, _source: Any) -> Any:
        context.reason = reason
        return result.detach()

    @staticmethod
    def backward(context: Any, _gradient: Any) -> Any:
        raise ByocError(f"this result has no gradient: {context.reason}")


def _lacks_a_derivative(module: Any, error: Exception) -> bool:
    """Whether eager mode too would fail in the backward pass, and only there."""
    targets = (getattr(node.target, "_opoverload", node.target) for node in module.graph.nodes)
    names = (getattr(t, "_name", None) or getattr(t, "_qualified_op_name", "") for t in targets)
    custom = (OPDEFS.get(name) for name in names if isinstance(name, str))
    has_none = isinstance(error, NotImplementedError) or any(
        o and not o._backward_fn for o in custom
    )
    return has_none and torch.is_grad_enabled()


def _differentiable(module: Any, examples: Sequence[Any]) -> list[bool]:
    """Which results need a gradient. Dynamo has noted them; an export's examples are fake."""
    if any(map(is_fake, examples)):
        results = module(*examples)
    else:
        nodes = module.graph.output_node().args[0]
        results = [getattr(node, "meta", {}).get("example_value") for node in nodes]
    return [torch.is_tensor(result) and result.requires_grad for result in results]


def _detach_inputs(module: Any, examples: Sequence[Any]) -> None:
    graph = module.graph
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node, value in zip(graph.find_nodes(op="placeholder"), examples, strict=True):
        if torch.is_tensor(value):
            with graph.inserting_before(first_call):
                detached = graph.call_method("detach", (node,))
            node.replace_all_uses_with(detached, lambda user, new=detached: user is not new)
    module.recompile()


def _marked(function: Callable[..., Any], needed: list[bool], reason: str) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        source = next(arg for arg in args if torch.is_tensor(arg) and arg.requires_grad)
        results = zip(function(*args), needed, strict=True)
        return [_WithoutGradient.apply(reason, r, source) if mark else r for r, mark in results]

    return run


def _through_aot(module: Any, examples: Sequence[Any], **callbacks: Any) -> Callable[..., Any]:
    """Without a backward pass, the graph itself writes to the inputs that the model changes."""
    learns = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)
    with kept_whole():
        compiler = aot_autograd(keep_inference_input_mutations=not learns, **callbacks)
        return compiler(module, examples)


def functional_graph(module: Any, examples: Sequence[Any]) -> Any:
    """Of a model that needs no gradients."""
    found = []

    def keep(graph: Any, _examples: Any) -> Any:
        restore_originals(graph)
        found.append(graph)
        return make_boxed_func(graph.forward)

    _through_aot(module, examples, fw_compiler=keep)
    return found[0]


def _compiled(
    module: Any, examples: Sequence[Any], weights: Collection[int] | None, options: Options
) -> Traced | Exception:
    """Or the error with which AOTAutograd gave up."""
    compiler = _Compiler(weights, options)
    callbacks = {"bw_compiler": compiler.backward, "partition_fn": compiler.partition}
    try:
        function = _through_aot(module, examples, fw_compiler=compiler.forward, **callbacks)
    except Exception as error:
        if compiler.is_compiling or isinstance(error, RestartAnalysis):
            raise
        return error
    function = unless_shared(function, module, compiler.changed, lambda: options)
    return Traced(function, compiler.summary, compiler.stored)


def trace(
    module: Any, examples: Sequence[Any], weights: Collection[int] | None, options: Options
) -> Traced:
    """`module` is a graph from flat inputs to flat results."""
    if isinstance(outcome := _compiled(module, examples, weights, options), Traced):
        return outcome
    reason, eager = first_line(outcome), fx.GraphModule(module, copy.deepcopy(module.graph)).forward
    if _lacks_a_derivative(module, outcome) and any(needed := _differentiable(module, examples)):
        _detach_inputs(module, examples)
        if isinstance(forward := _compiled(module, examples, weights, options), Traced):
            return replace(forward, function=_marked(forward.function, needed, reason), stored=None)
    return in_pytorch(eager, f"AOTAutograd cannot trace it: {reason}", options)
