"""From nodes of a functional ATen graph to a Relax function."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import tvm
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from tvm import relax

from ...codegen.errors import Unsupported
from ...remainder import writes
from ...rewrites.bodies import graph_of
from ...rewrites.pinning import without_dead_code
from ..failures import abandoned_on_error, first_line
from ..ordering import with_sizes_first
from .converters.site import Call, dtype_name
from .layouts import Order, inverse
from .lowering import Lowering, Value
from .sizes import Sizes, example

aten = torch.ops.aten
_SMOOTH = {aten.tanh, aten.erf, aten.sigmoid, aten._softmax, aten.matmul, aten.bmm}
_LINEAR = {aten.add, aten.mul, aten.div, aten.where, aten.masked_fill, aten._to_copy}


def smoothed_nodes(graph: Any) -> set[Any]:
    """Those that only lead to functions in which their last bit makes no difference."""
    smoothed: set[Any] = set()

    def hides_rounding(user: Any) -> bool:
        kind = getattr(user.target, "overloadpacket", None)
        passes_on = kind in _LINEAR or getattr(user.target, "is_view", False)
        return kind in _SMOOTH or (passes_on and user in smoothed)

    for node in reversed(graph.nodes):
        if all(map(hides_rounding, node.users)):
            smoothed.add(node)
    return smoothed


def call_of(node: Any, smoothed: bool = False) -> Call:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
    used = {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
    return Call(node.target, args, kwargs, example(node), used, smoothed)


def traced_call(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node with its example. The graph's fake mode must be on."""
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*fx.map_arg(args, example), **kwargs)
    return node


def literal_of(node: Any) -> Any:
    """The data of a node that is `torch.tensor([...])`, which nothing can change."""
    is_literal = (
        node.op == "get_attr"
        and node.users
        and all(user.target is aten.lift_fresh_copy.default for user in node.users)
    )
    return operator.attrgetter(node.target)(node.graph.owning_module) if is_literal else None


class Importer:
    """Builds `main`: declare its parameters, then add nodes in its `body`, and `finish` it."""

    def __init__(self, beside_pytorch: bool) -> None:
        self.builder, self.sizes = relax.BlockBuilder(), Sizes()
        self.lowering = Lowering(self.builder, self.sizes, beside_pytorch)
        self.values: dict[Any, Any] = {}
        self._params: list[Any] = []
        self._taken: dict[Any, tuple[Any, Order]] = {}
        self._written: list[tuple[Any, Any]] = []
        self._result: Any = None

    def take_symbols(self, symbols: Sequence[Any]) -> None:
        """A parameter that is a shape, and gives their values."""
        sizes = [self.sizes.define(symbol, str(symbol)) for symbol in symbols]
        self._params.append(relax.Var("sizes", relax.ShapeType(sizes)))

    def take(
        self, node: Any, name: str, order: Order = None, size_names: Sequence[Any] = ()
    ) -> None:
        """A parameter that is the node's tensor, with its axes in `order`."""
        tensor = example(node)
        axes = order or range(tensor.ndim)
        given = {axis: word for axis, word in enumerate(size_names) if isinstance(word, str)}
        shape = [self.sizes.define(tensor.shape[a], given.get(a, f"{name}_{a}")) for a in axes]
        self._params.append(relax.Var(name, relax.TensorType(shape, dtype_name(tensor.dtype))))
        self.values[node], self._taken[node] = Value(self._params[-1]), (self._params[-1], order)

    @contextmanager
    def body(
        self, attrs: dict[str, Any] | None = None, dataflow: bool = True, pure: bool = True
    ) -> Iterator[None]:
        builder = self.builder
        with builder.function("main", self._params, attrs or {}, pure=pure):
            with abandoned_on_error(builder), builder.dataflow() if dataflow else nullcontext():
                for node, (_, order) in self._taken.items():
                    if order is not None:
                        declared = relax.op.permute_dims(self.expr(node), inverse(order))
                        self.values[node] = Value(builder.emit(declared))
                yield
                result = builder.emit_output(self._result) if dataflow else self._result
            builder.emit_func_output(result)

    def expr(self, node: Any) -> Any:
        return self.values[node].expr(self.lowering)

    def add(self, node: Any, smoothed: bool = False) -> None:
        """Raises Unsupported if it cannot be imported."""
        if (data := literal_of(node)) is not None:
            # A copy from the GPU that is made during the trace would be fake.
            with unset_fake_temporarily():
                self.values[node] = Value(data=data.cpu())
        elif node.target is aten.copy_.default and node.args[0].op == "placeholder":
            self._write(*node.args)
            self.values[node] = self.values[node.args[0]] = self.values[node.args[1]]
        elif node.target is operator.getitem:
            parts = self.values[node.args[0]]
            self.values[node] = parts[node.args[1]] if node.users else None
        else:
            for source in node.all_input_nodes:
                self.lowering.bind(example(source), self.values.get(source))
            try:
                self.values[node] = self.lowering.lower(call_of(node, smoothed))
            except Unsupported:
                raise
            except Exception as error:
                raise Unsupported(f"TVM cannot express it: {first_line(error)}") from error

    def _write(self, target: Any, value: Any) -> None:
        """The function leaves one node's value in the memory of another."""
        tensor, order = self._taken.get(target) or (self.expr(target), None)
        new = self.expr(value)
        self._written.append((tensor, relax.op.permute_dims(new, order) if order else new))

    def mark(self) -> str:
        """Names a place among the bindings. `finish` drops it."""
        return str(self.builder.emit(relax.Tuple([])).name)

    def names(self) -> list[str]:
        """Of the bindings and the marks, in order."""
        return [node.name for node in graph_of(self.builder.get()["main"].body).nodes]

    def give(self, values: Iterable[Any], bare: bool = False) -> None:
        """The results, as a tuple; with `bare`, a single one as itself."""
        fields = list(values)
        self._result = fields[0] if bare and len(fields) == 1 else relax.Tuple(fields)
        if self._written:
            self._result = writes.returning(self._result, self._written)

    def finish(self) -> tvm.IRModule:
        mod = without_dead_code(self.builder.get())
        blocks = mod["main"].body.blocks
        if len(blocks) == 1 and isinstance(blocks[0], relax.DataflowBlock):
            mod["main"] = with_sizes_first(mod["main"])
        if self._written:
            mod["main"] = mod["main"].with_attr(writes.ATTRIBUTE, True)
        return mod
