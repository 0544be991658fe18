"""A wired graph as data: its calls, its segments and their libraries, and its summary."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ....caching import store
from ....caching.context import context_of
from ....caching.store import Uncacheable
from ..calls import BuiltSegment, Interface, Result
from ..machine import Source, options_on, stored_machine
from ..parts import PART, Formula, Held, add_call
from ..replay import Replayed
from ..report import FallbackRow, Noting, Summary, announce
from .notation import data_of, size_data, size_from, tensor_data, tensor_from, value_from

if TYPE_CHECKING:
    from ....compiler.options import Options


class _Writer:
    def __init__(self) -> None:
        self._contexts: dict[Any, str] = {}

    def _segment(self, segment: Any) -> list[Any]:
        from tvm.ir import save_json

        if (options := segment.options) not in self._contexts:
            self._contexts[options] = context_of(options, options.target != "cpu").lasting
        if not (stored := segment.machine.stored) or stored["context"] != self._contexts[options]:
            raise Uncacheable("one of its segments is not stored")
        module = store.put(zlib.compress(save_json(segment.mod).encode(), 1))
        return ["segment", data_of(segment.interface), stored, module]

    def _part(self, part: Any) -> list[Any]:
        match part:
            case BuiltSegment():
                return self._segment(part)
            case Formula(value, symbols):
                return ["formula", size_data(value), *map(size_data, symbols)]
            case Replayed():
                return ["replay", self._calls(part.function), data_of(part.settings)]
            case Held(Noting() as branch):
                return ["branch", self.recipe(branch)]
            case Held(tensor) if torch.is_tensor(tensor):
                return ["tensor", tensor_data(tensor)]
        raise Uncacheable("it hands a graph to PyTorch")

    def _calls(self, function: Any) -> list[Any]:
        numbers: dict[Any, int] = {}
        calls = []
        for node in function.__self__.graph.nodes:
            target = self._part(node.meta[PART]) if PART in node.meta else data_of(node.target)
            arguments = data_of((node.args, node.kwargs), numbers)
            calls.append(["part" if PART in node.meta else node.op, target, arguments])
            numbers[node] = len(numbers)
        return calls

    def recipe(self, built: Noting) -> dict[str, Any]:
        return {
            "calls": self._calls(built.function),
            "fallbacks": list(map(vars, built.summary.fallbacks)),
            "imported_calls": built.summary.imported_calls,
        }


def recipe_of(built: Any) -> dict[str, Any]:
    """Of what `compile_graph` gave."""
    return _Writer().recipe(built)


class _Modules(Sequence[Any]):
    """Each is read when a report first needs it."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, at: Any) -> Any:
        return self._sources[at]()


class _Reader:
    def __init__(self, options: Callable[[], "Options"]) -> None:
        self._options = options
        self.fallbacks: list[FallbackRow] = []

    def _segment(self, data: Any, stored: Any, module: str, sources: list[Source]) -> BuiltSegment:
        interface = Interface(*value_from(data))
        interface = interface._replace(results=[Result(*result) for result in interface.results])
        # By the time of a report, the cache may have dropped it.
        packed, options = store.get(module), self._options

        @functools.cache
        def source() -> tuple[Any, "Options"]:
            from tvm.ir import load_json

            on_device = options_on(interface.device, options())
            return load_json(zlib.decompress(packed).decode()), on_device

        sources.append(source)
        return BuiltSegment(interface, stored_machine(stored, interface.device, source))

    def _part(self, data: list[Any], sources: list[Source]) -> Any:
        match data:
            case ["segment", interface, stored, module]:
                return self._segment(interface, stored, module, sources)
            case ["formula", value, *symbols]:
                return Formula(size_from(value), list(map(size_from, symbols)))
            case ["replay", calls, settings]:
                return Replayed(self._function(calls, sources), *value_from(settings))
            case ["branch", recipe]:
                return Held(self.built(recipe))
        return Held(tensor_from(data[1]))

    def _function(self, calls: list[Any], sources: list[Source]) -> Callable[..., Any]:
        graph, nodes = fx.Graph(), list[Any]()
        for kind, target, arguments in calls:
            args, kwargs = value_from(arguments, nodes)
            if kind == "part":
                nodes.append(add_call(graph, self._part(target, sources), *args))
            else:
                nodes.append(graph.create_node(kind, value_from(target), args, kwargs))
        return fx.GraphModule({}, graph).forward

    def built(self, recipe: dict[str, Any]) -> Noting:
        function = self._function(recipe["calls"], sources := list[Source]())
        fallbacks = [FallbackRow(**row) for row in recipe["fallbacks"]]
        self.fallbacks += fallbacks
        return Noting(function, Summary(_Modules(sources), fallbacks, recipe["imported_calls"]))


def built_from(recipe: dict[str, Any], options: Callable[[], "Options"]) -> Noting:
    """`options` is called only for a report."""
    built = (reader := _Reader(options)).built(recipe)
    announce(reader.fallbacks, allowed=True)
    return built
