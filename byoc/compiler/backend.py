"""From `Codegen` functions to specs and modules: the back end that `RunCodegen` calls."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ..codegen import chain, families, gpu
from ..codegen.chain import ChainSpec, Link
from ..codegen.errors import ByocError, Unsupported
from ..codegen.source import together
from ..codegen.spec import Spec, Tensor, with_readable_symbols
from ..patterns.graph.nodes import Graph, Node, handle
from ..patterns.region import Region, TensorTable, known_shape
from ..patterns.rules import Rules
from .options import Options

BACKENDS = ("cutlass", "nccl")


def is_region(function: Any) -> bool:
    """Whether it is a `Codegen` function of one of this package's back ends."""
    return isinstance(function, relax.Function) and function.attrs.get("Codegen") in BACKENDS


def symbol_of(region: Any) -> str:
    """The name of a `Codegen` function's entry point."""
    return str(region.attrs["global_symbol"])


def composite_of(region: Any) -> Any:
    """The function inside a `Codegen` function that holds its operators."""
    (scope,) = Graph(region.body).by_op["scope"]
    return scope.value


def pattern_of(region: Any) -> str:
    return str(composite_of(region).attrs["Composite"])


def results_of(graph: Graph) -> list[Node]:
    def under_aliases(node: Node) -> Node:
        while node.op == "alias":
            node = node.args[0]
        return node

    result = under_aliases(graph.node(graph.body.body))
    return list(map(under_aliases, result.args)) if result.op == "tuple" else [result]


def _composite_spec(composite: Any, backend: str, rules: Rules) -> Spec:
    graph = Graph(composite.body)
    outputs = results_of(graph)
    last = max(output.index for output in outputs)
    core = [node for node in graph.nodes if node.op != "tuple" and node.index <= last]
    name = str(composite.attrs.get("Composite", backend))
    table = TensorTable(list(map(graph.node, composite.params)), outputs)
    return rules.lowering(name)(Region(name, core, outputs), table)


def _calls_composite(node: Node) -> bool:
    return node.op == "call" and node.args[-1].op == "scope"


def _only_call(function: Any) -> Node | None:
    calls = [node for node in Graph(function.body).nodes if node.op not in ("scope", "alias")]
    return calls[0] if len(calls) == 1 and _calls_composite(calls[0]) else None


def has_one_composite(function: Any) -> bool:
    return _only_call(function) is not None


@contextmanager
def _refusing(function: Any) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise ByocError(f"cannot compile {function.attrs['global_symbol']}: {reason}") from None


def spec_of(function: Any, rules: Rules) -> Spec:
    """The spec of a `Codegen` function, from the operators of the composite inside it."""
    with _refusing(function):
        if (call := _only_call(function)) is None:
            raise Unsupported("it does not call exactly one composite function")
        *args, callee = call.args
        spec = _composite_spec(callee.value, str(function.attrs["Codegen"]), rules)

    # The entry point takes the outer function's parameters, which need not be the composite's.
    positions = {handle(param): number for number, param in enumerate(function.params)}

    def outside(tensor: Tensor) -> Tensor:
        if tensor.argument is None:
            return tensor
        if tensor.argument >= len(args):
            return replace(tensor, argument=tensor.argument - len(args) + len(positions))
        arg = args[tensor.argument]
        if arg.op == "constant":
            return replace(tensor, argument=None, data=arg.value.value.numpy().tobytes())
        return replace(tensor, argument=positions[handle(arg.var)])

    tensors = tuple(map(outside, spec.tensors))
    return replace(
        spec, tensors=tensors, argument_count=spec.argument_count - len(args) + len(positions)
    )


def _chain_of(function: Any, rules: Rules) -> tuple[ChainSpec, dict[str, Spec]]:
    """A function that calls several composites, and their specs by their entry points' names."""
    graph, symbol = Graph(function.body), symbol_of(function)
    params, results = list(map(graph.node, function.params)), results_of(graph)
    calls = list(filter(_calls_composite, graph.nodes))
    written = {call: _outputs(call) for call in calls}
    computed = [node for outputs in written.values() for node in outputs]
    for node in graph.nodes:
        if node.op not in ("scope", "alias", "tuple", "item") and node not in written:
            raise Unsupported(f"{node.name} is computed outside its composite functions")
    if len(set(results)) < len(results) or not set(computed).issuperset(results):
        raise Unsupported("its results are not distinct results of its composite functions")
    scratch = [node for node in computed if node not in results]
    table = TensorTable(params, results)
    tensors = [a for call in calls for a in call.args[:-1] if a.dtype and a not in scratch]
    numbers = {node: table.enter(node) for node in (*tensors, *results)}
    numbers |= {node: number for number, node in enumerate(scratch, len(table.tensors))}
    links, specs = [], {}
    for number, call in enumerate(calls):
        name = f"{symbol}_part_{number}"
        specs[name] = _composite_spec(call.args[-1].value, str(function.attrs["Codegen"]), rules)
        links.append(Link(name, tuple(map(numbers.get, (*call.args[:-1], *written[call])))))
    between = tuple(Tensor(str(node.dtype), known_shape(node), None) for node in scratch)
    spec = ChainSpec(tuple(table.tensors), table.argument_count, between, tuple(links))
    return with_readable_symbols(spec), specs


def _outputs(call: Node) -> list[Node]:
    if not isinstance(call.ty, relax.TupleType):
        return [call]
    items = sorted((user for user in call.users if user.op == "item"), key=lambda n: n.value.index)
    if [item.value.index for item in items] != list(range(len(call.ty.fields))):
        raise Unsupported(f"not each result of {call.name} is taken from it once")
    return items


def _requested_arch(options: Mapping[str, Any]) -> str:
    """The option `arch` or stock TVM's `sm`; else the current target's, this GPU's, or Hopper."""
    target = tvm.target.Target.current(allow_none=True)
    if named := options.get("arch") or options.get("sm"):
        names = named if isinstance(named, tvm_ffi.Array | list | tuple) else [named]
        return gpu.canonical_target(",".join(map(str, names)))
    # A bare "cuda" target means sm_50, which nobody asked for.
    if target is not None and target.kind.name == "cuda" and target.attrs["arch"] != "sm_50":
        return gpu.canonical_arch(str(target.attrs["arch"]))
    card = gpu.local_gpu()
    return card.arch if card else gpu.HOPPER


def run_codegen(functions: Iterable[Any], options: Mapping[str, Any], _constants: Any) -> list[Any]:
    """`relax.ext.cutlass` and `relax.ext.nccl`. Options are `arch`, `allow_tf32` and `records`."""
    given = {name: options[name] for name in ("allow_tf32", "records") if name in options}
    asked = Options(_requested_arch(options), **given)
    named, rules = {symbol_of(f): f for f in functions}, asked.rules()
    specs = {symbol: spec_of(f, rules) for symbol, f in sorted(named.items()) if _only_call(f)}
    chains = {}
    for symbol in sorted(named.keys() - specs.keys()):
        with _refusing(named[symbol]):
            chains[symbol], parts = _chain_of(named[symbol], rules)
        specs |= parts
    libraries = [families.generate(specs, settings) for settings in asked.each_settings()]
    for library in libraries:
        for symbol, spec in chains.items():
            library.add(symbol, spec, chain.emit(spec))
    code = together(libraries).link_job().run()
    return [tvm.runtime.load_static_library(str(code), sorted(named))]
