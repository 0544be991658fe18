"""Builds a plan's segments, and joins them and PyTorch's calls into one Python function."""

import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...codegen.errors import Unsupported
from ...compiler.options import Options
from .dependencies import Dependencies, parent
from .distributed.marks import communicates
from .importer import example, smoothed_nodes
from .lowering import tensors_in
from .parts import Formula, Held, add_call
from .plan import Group, Plan
from .replay import Replayed, can_be_captured
from .report import Noting, Summary, announce
from .segment import Segment, Untaken
from .sizes import expression, solved
from .support import Support
from .writes import is_taken, take_over

aten = torch.ops.aten
# PyTorch's own result may have other strides than its fake one, for which the view was chosen.
_LENIENT = dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default)
_CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


@dataclass(eq=False)
class _Stage:
    """Some nodes as one function, from `inputs`, which are nodes and symbols, to `outputs`."""

    nodes: list[Any]
    inputs: list[Any]
    outputs: list[Any]
    run: Callable[..., Sequence[Any]]


class _Wiring:
    """Writes the graph that runs some steps."""

    def __init__(self, dependencies: Dependencies, inputs: Iterable[Any]) -> None:
        self._dependencies, self._graph = dependencies, fx.Graph()
        self._values = {
            need: self._graph.placeholder(f"input_{number}") for number, need in enumerate(inputs)
        }

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._graph.call_function(function, args)

    def _computed(self, value: Any) -> Any:
        symbols = sorted(value.free_symbols, key=str)
        if value.is_Symbol:
            return self.value(value)
        return add_call(self._graph, Formula(value, symbols), *map(self.value, symbols))

    def _symbol(self, symbol: Any) -> Any:
        node, axis = self._dependencies.sources[symbol]
        size, found = example(node), self.value(node)
        if axis is not None:
            size, found = size.shape[axis], self._call(torch.Tensor.size, found, axis)
        value = expression(size)
        if value == symbol:
            return found
        _, step, rest = solved(value, value.free_symbols - {symbol})  # type: ignore[misc]
        return self._call(
            operator.floordiv, self._call(operator.sub, found, self._computed(rest)), step
        )

    def value(self, need: Any) -> Any:
        """Of a symbol, or of a node, which is copied into the graph at its first use."""
        if need not in self._values:
            if not isinstance(need, fx.Node):
                self._values[need] = self._symbol(need)
            elif self._dependencies.is_computed_from_symbols(need):
                self._values[need] = self._computed(expression(example(need)))
            elif need.op == "get_attr":
                attribute = operator.attrgetter(need.target)(need.graph.owning_module)
                held = need.meta.get("compiled", attribute)
                self._values[need] = add_call(self._graph, Held(held))
            else:
                args, kwargs = fx.node.map_arg((need.args, need.kwargs), self.value)
                target = _LENIENT.get(need.target, need.target)
                self._values[need] = self._graph.call_function(target, args, kwargs)
        return self._values[need]

    def function(self, steps: Iterable[Any], results: Any) -> Callable[..., Any]:
        for step in steps:
            if isinstance(step, _Stage):
                given = add_call(self._graph, step.run, *map(self.value, step.inputs))
                for number, node in enumerate(step.outputs):
                    self._values[node] = self._call(operator.getitem, given, number)
                for write in filter(is_taken, step.nodes):
                    self._values[write] = self.value(write.args[0])
            else:
                self.value(step)
        self._graph.output(fx.node.map_arg(results, self.value))
        return fx.GraphModule({}, self._graph).forward


class _Assembly:
    def __init__(
        self, plan: Plan, on_trial: Mapping[Any, str], weights: Container[Any], options: Options
    ) -> None:
        self._on_trial = on_trial
        self._plan, self._weights, self._options = plan, weights, options
        self._dependencies = plan.dependencies
        self._written = {n for w in filter(is_taken, plan.graph.nodes) for n in (w, w.args[0])}
        self._smoothed = smoothed_nodes(plan.graph)
        self._readers: dict[Any, list[Any]] = {}
        for node in plan.graph.nodes:
            if node not in self._dependencies.floating:
                for producer in self._dependencies.producers(self._dependencies.needs([node])):
                    self._readers.setdefault(producer, []).append(node)
        self.modules: list[Any] = []

    def _outputs(self, nodes: list[Any]) -> list[Any]:
        inside = set(nodes)
        read = (node for node in nodes if not inside.issuperset(self._readers.get(node, ())))
        return [node for node in read if not is_taken(node)]

    def _segment(self, group: Group) -> _Stage:
        needs, outputs = self._dependencies.needs(group.nodes), self._outputs(group.nodes)
        try:
            segment = Segment(
                self._dependencies.with_floating(group.nodes),
                [need for need in needs if not _is_number(need)],
                outputs,
                self._weights,
                self._smoothed,
                self._on_trial,
                group.device,
                self._options,
            )
        except Unsupported as error:
            reason = f"its segment was not built: {error}"
            raise Untaken({parent(node): reason for node in group.nodes}) from error
        self.modules.append((segment.mod, segment.options))
        return _Stage(group.nodes, segment.inputs, outputs, segment)

    def _replayed(self, steps: list[Any], device: Any) -> _Stage:
        nodes = [n for step in steps for n in (step.nodes if isinstance(step, _Stage) else [step])]
        needs = (
            s.inputs if isinstance(s, _Stage) else self._dependencies.needs([s]) for s in steps
        )
        inside = set(nodes)
        inputs = [need for need in dict.fromkeys(itertools.chain(*needs)) if need not in inside]
        outputs = self._outputs(nodes)
        function = _Wiring(self._dependencies, inputs).function(steps, outputs)
        weights = [number for number, need in enumerate(inputs) if need in self._weights]
        written = [number for number, need in enumerate(inputs) if need in self._written]
        shared = any(communicates(node.target) for node in nodes)
        return _Stage(nodes, inputs, outputs, Replayed(function, weights, written, device, shared))

    def steps(self) -> list[Any]:
        steps = [self._segment(s) if isinstance(s, Group) else s for s in self._plan.steps]
        if not self._options.cuda_graph:
            return steps
        joined: list[Any] = []
        for device, group in itertools.groupby(steps, _graph_device):
            run = list(group)
            joined += [self._replayed(run, device)] if device else run
        return joined


def _is_number(need: Any) -> bool:
    """A segment gets numbers through the symbols in them."""
    return isinstance(need, fx.Node) and not torch.is_tensor(example(need))


def _graph_device(step: Any) -> Any:
    """The GPU in whose graph the step can be, if there is one."""
    if isinstance(step, _Stage):
        devices = {tensors_in(example(parent(step.nodes[0])))[0].device}
    elif can_be_captured(call := parent(step)) and not call.meta.get("unbacked_bindings"):
        devices = {
            t.device for t in tensors_in([example(n) for n in (call, *call.all_input_nodes)])
        }
    else:
        return None
    return devices.pop() if len(devices) == 1 and next(iter(devices)).type == "cuda" else None


def _compile_branches(module: Any, options: Options) -> None:
    """PyTorch chooses a branch or repeats a body, and those are ours again."""
    for node in module.graph.nodes:
        for source in node.all_input_nodes if node.target in _CONTROL_FLOW else ():
            if source.op == "get_attr" and isinstance(
                branch := getattr(module, source.target), fx.GraphModule
            ):
                source.meta["compiled"] = compile_graph(branch, (), options)[0]


def compile_graph(
    module: fx.GraphModule, weights: Container[int], options: Options
) -> tuple[Callable[..., Any], Summary]:
    """A function that computes the graph. `weights` are numbers of its inputs."""
    graph, support = module.graph, Support(options)
    inputs = graph.find_nodes(op="placeholder")
    stored = {node for number, node in enumerate(inputs) if number in weights}
    _compile_branches(module, options)
    take_over(graph, support)
    refused: dict[Any, str] = {}
    while True:
        plan = Plan(graph, support, refused)
        if not options.fallback:
            announce(plan.fallbacks, allowed=False)
        assembly = _Assembly(plan, support.on_trial, stored, options)
        try:
            steps = assembly.steps()
        except Untaken as untaken:
            refused |= untaken.reasons
        else:
            break
    announce(plan.fallbacks, allowed=True)
    function = _Wiring(plan.dependencies, inputs).function(steps, graph.output_node().args[0])
    calls = len(plan.imported - plan.dependencies.floating)
    summary = Summary(assembly.modules, plan.fallbacks, calls)
    return Noting(function, summary), summary
