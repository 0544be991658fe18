"""Makes a function write its new values into the caller's tensors, or into its own state.

Until this pass such a function is pure: it returns `(result, ((tensor, new value), ...))`, and no
pass before has to know. Afterwards it returns `result`. A new value is computed where it belongs if
nothing could tell, and is otherwise copied there at the end.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import IRModule, ir, relax, tirx

from ..codegen.errors import ByocError
from ..patterns.graph.nodes import Graph, Node
from ..rewrites.bodies import bound, graph_of, reference, with_bindings
from . import in_place, loops, roots
from .in_place import names_of, origin
from .memory import is_kernel_call, kernels_of

ATTRIBUTE = "byoc.writes"
_STATE = "byoc.state"
_MOST_COPIES = 64  # in one launch
_Copy = tuple[Any, Any]  # to and from


def state(initial: Any, number: int) -> Any:
    """A tensor that lasts from call to call. No pass takes it for the constant it starts as."""
    return relax.op.call_pure_packed(_STATE, initial, number, ty_args=initial.ty)


def returning(result: Any, written: Sequence[tuple[Any, Any]]) -> Any:
    """What a function with the ATTRIBUTE returns."""
    return relax.Tuple([result, relax.Tuple([relax.Tuple(list(pair)) for pair in written])])


def _own_memory(node: Node) -> Any:
    """The virtual machine merges equal constants, and on the CPU shares the module's."""
    initial, number = node.args[:2]
    data = np.frombuffer(initial.value.value.numpy().tobytes(), np.uint8)
    mark = np.frombuffer(f"{_STATE} {number.scalar()}".encode(), np.uint8)
    return _view(relax.const(np.concatenate([data, mark])), node.ty.shape, node.dtype)


def _view(tensor: Any, shape: Any, dtype: Any) -> Any:
    return relax.op.memory.view(tensor, shape, str(dtype))


def _is_state(node: Node) -> bool:
    callee = (
        node.value.args[0] if node.op == "call_pure_packed" else getattr(node.value, "op", None)
    )
    return isinstance(callee, relax.ExternFunc) and callee.global_symbol == _STATE


def _opened(node: Node) -> Sequence[Node]:
    return origin(node).args


class _Writer:
    def __init__(self, mod: IRModule, for_gpu: bool) -> None:
        self.builder = relax.BlockBuilder(mod.clone())
        self._kernels, self._for_gpu = kernels_of(mod), for_gpu
        self._overwrites = in_place.Overwrites(mod)

    def _copying(self, copies: Sequence[_Copy]) -> Iterator[Any]:
        """One kernel moves them all, as words."""
        for first in range(0, len(copies), _MOST_COPIES):
            buffers, views = [], []
            for pair in copies[first : first + _MOST_COPIES]:
                sizes, width = list(pair[0].ty.shape.values), tvm.DataType(str(pair[0].ty.dtype))
                known = math.prod(int(n) for n in sizes if isinstance(n, tirx.IntImm))
                is_open = not all(isinstance(n, tirx.IntImm) for n in sizes)
                word = math.gcd(known * width.itemsize, 8)
                count = known * width.itemsize // word
                words = math.prod((n for n in sizes if not isinstance(n, tirx.IntImm)), start=count)
                length = ir.Var("words", "int64") if is_open else tirx.const(count, "int64")
                for tensor in pair:
                    buffers.append(tirx.decl_buffer([length], f"uint{8 * word}", layout=None))
                    views.append(_view(tensor, relax.ShapeExpr([words]), f"uint{8 * word}"))
            call = ir.Call(self.builder.add_func(self._kernel(buffers), "write_back"), views)
            yield relax.VarBinding(ir.Var("written", relax.TupleType([])), call)

    def _kernel(self, buffers: Sequence[Any]) -> Any:
        """Each copy has warps of its own, so that none waits for another."""
        pairs = list(zip(buffers[::2], buffers[1::2], strict=True))
        warps = ((to.shape[0] + 31) // 32 * 32 for to, _ in pairs)
        starts = list(itertools.accumulate(warps, initial=tirx.const(0, "int64")))

        def move(at: Any) -> Iterator[Any]:
            for (to, source), start in zip(pairs, starts, strict=False):
                inside = tirx.all(at >= start, at < start + to.shape[0])
                store = tirx.BufferStore(to, source[at - start], [at - start])
                yield tirx.IfThenElse(inside, store, None)

        threads = [tirx.max(starts[-1], 1)]
        body = loops.in_any_order(threads, lambda at: roots.sequence([*move(at)]), self._for_gpu)
        return tirx.PrimFunc(list(buffers), body, attrs=ir.DictAttrs({"tirx.is_scheduled": True}))

    def _only_kernels_see(self, tensor: Node, listing: Node) -> list[Node] | None:
        """Their calls, in order. `listing` is the one tuple that may hold it besides."""
        names = names_of(tensor)
        users = {user for name in names for user in name.users}.difference(names)
        held = sum(origin(leaf) is tensor for leaf in _leaves(listing))
        calls = sorted((u for u in users if u.op != "item"), key=lambda user: user.index)
        is_seen = all(is_kernel_call(call, self._kernels) for call in calls)
        return calls if is_seen and held == 1 else None

    def _can_be_one(self, old: Node, new: Node, everything: Node) -> bool:
        readers, users = (self._only_kernels_see(tensor, everything) for tensor in (old, new))
        if new.op != in_place.ALLOCATION or readers is None or not users or old.index > new.index:
            return False
        first = users[0]
        return all(reader.index < first.index for reader in readers) or (
            readers[-1] is first and (new, old) in self._overwrites.in_call(first)
        )

    def body(self, graph: Graph) -> Any:
        everything = graph.node(graph.body.body)
        if origin(everything).op != "tuple":
            return graph.body  # it is the result of a function that has done the writing
        result, listed = _opened(everything)
        values = {node: _own_memory(node) for node in graph.by_op["call"] if _is_state(node)}
        copies, saved = list[_Copy](), list[_Copy]()
        for target, value in map(_opened, _opened(listed)):
            old, new = origin(target), origin(value)
            if self._can_be_one(old, new, everything):
                values[new] = in_place.same_memory(old, new)
            elif old is not new:
                copies.append((reference(target), reference(value)))
        # A result or a new value that is just an old tensor is saved before that is written.
        written = {origin(_opened(pair)[0]) for pair in _opened(listed)}
        spare: list[Any] = []

        def kept(value: Any) -> Any:
            node = origin(graph.node(value))
            if node.op == "tuple":
                return relax.Tuple([kept(reference(field)) for field in node.args])
            if node not in written:
                return value
            allocation = relax.op.builtin.alloc_tensor(value.ty.shape, str(value.ty.dtype), 0)
            spare.append(relax.VarBinding(ir.Var("saved", value.ty), allocation))
            saved.append((spare[-1].var, value))
            return spare[-1].var

        copies = [(target, kept(value)) for target, value in copies]
        returned = kept(reference(result))
        last = relax.BindingBlock([*spare, *self._copying(saved), *self._copying(copies)])
        return relax.SeqExpr([*with_bindings(graph, bound(values)).blocks, last], returned)


def _leaves(node: Node) -> Iterator[Node]:
    if origin(node).op != "tuple":
        yield node
    else:
        for field in _opened(node):
            yield from _leaves(field)


def _writing(mod: IRModule) -> dict[Any, Any]:
    functions = mod.functions_items()
    return {v: f for v, f in functions if isinstance(f, relax.Function) and ATTRIBUTE in f.attrs}


def check_targets(mod: IRModule, allow_state: bool = True) -> None:
    """A cast in front of a written tensor would take the write, and the tensor would not."""
    for function in _writing(mod).values():
        graph = graph_of(function.body)
        for pair in _opened(_opened(graph.node(function.body.body))[1]):
            target = origin(_opened(pair)[0])
            if target.op != "input" and not (allow_state and _is_state(target)):
                raise ByocError(
                    "it writes to a buffer or an input whose type cannot be converted; export it "
                    "in the type that you want"
                )


def applied(mod: IRModule, for_gpu: bool) -> IRModule:
    """It runs once every call has its outputs as arguments."""
    if not (functions := _writing(mod)):
        return mod
    writer = _Writer(mod, for_gpu)
    for var, function in functions.items():
        body = writer.builder.normalize(writer.body(graph_of(function.body)))
        done = relax.Function(function.params, body, relax.AnyType(), False, function.attrs)
        writer.builder.update_func(var, done)
    return writer.builder.get()
