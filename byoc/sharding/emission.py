"""Writes one rank's body of a plan. A binding that stays whole keeps its variable."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from ..patterns.graph.nodes import Node
from ..rewrites.bodies import reference
from . import exchanges, rules
from .bodies import Body, Demands
from .moves import split_starts
from .plans import Plan, term
from .selections import (
    WHOLE,
    Selection,
    covers,
    key_of,
    narrowed,
    positions,
    same,
    selecting,
    sizes_of,
)
from .steps import Read, Step, whole


class Constants:
    """Cuts each constant once for all bodies, so that tied weights stay one."""

    def __init__(self) -> None:
        self._pieces: dict[object, Any] = {}

    def piece(self, node: Node, selection: Selection) -> Any:
        if not selection:
            return node.value
        if (key := (node.key, key_of(selection))) not in self._pieces:
            data = node.value.value.numpy()
            for axis, kept in selection.items():
                data = data.take(kept, axis)
            self._pieces[key] = relax.const(tvm.runtime.tensor(np.ascontiguousarray(data)))
        return self._pieces[key]


def _is_inline(node: Node) -> bool:
    return node.op == "tuple" and node.var is None


def _fields(node: Node, kept: Mapping[Node, Selection]) -> Iterator[Read]:
    """A pair of a state and its new value holds pieces."""
    for field in node.args:
        yield from _fields(field, kept) if _is_inline(field) else [(field, kept.get(node, WHOLE))]


def _tuple_of(node: Node, values: Iterator[Any]) -> Any:
    return ir.Tuple([_tuple_of(x, values) if _is_inline(x) else next(values) for x in node.args])


def _tuple_step(node: Node, kept: Mapping[Node, Selection]) -> Step:
    return Step(WHOLE, list(_fields(node, kept)), lambda *values: _tuple_of(node, iter(values)))


def _demands(body: Body, plan: Plan, rank: int, states: Mapping[Node, Selection]) -> Demands:
    demands = Demands()
    kept = {body.states[state]: piece for state, piece in states.items()}
    demands.take(body.ending, _tuple_step(body.ending, kept))
    for node in reversed(body.nodes):
        if node in plan.gathers:
            demands.wanted[node] = plan.pieces[node][rank]
        elif node in plan.pieces:
            demands.ask(node, plan.pieces[node][rank])
        elif node not in demands.wanted:
            if not (node in plan.terms or node in plan.sums or body.is_kept(node)):
                continue
            demands.ask(node)
        if node in plan.terms:
            step = term(node, plan.terms[node][rank])
        elif node.op == "tuple":
            step = _tuple_step(node, kept)
        elif node in plan.inside and node not in plan.sums:
            step = rules.step_for(node, demands.wanted[node])
        else:
            step = rules.step_for(node, WHOLE) if node.op == rules.ANNOTATION else whole(node)
        demands.take(node, step)
    return demands


class Emitter:
    """`exchanges` has the collectives that were written, and `reads` what was read of weights."""

    def __init__(self, body: Body, plan: Plan, rank: int, constants: Constants) -> None:
        self._body, self._plan, self._rank, self._constants = body, plan, rank, constants
        self._builder = relax.BlockBuilder()
        self._pieces: dict[Node, tuple[Any, Selection]] = {}
        self._cut_out: dict[object, Any] = {}
        self._segment = -1
        self.exchanges: list[tuple[Node, exchanges.Exchange]] = []
        self.reads: dict[Node, dict[object, Selection]] = {node: {} for node in body.stored}
        states = {state: pieces[rank] for state, pieces in plan.states.items()}
        while True:
            self._demands = _demands(body, plan, rank, states)
            # If more is read of a state than was planned, its new value must hold that too.
            held = {state: self._demands.wanted[state] for state in states}
            if all(same(held[state], piece) for state, piece in states.items()):
                break
            states = held

    def _part(self, split: Node, wanted: Selection) -> tuple[Any, Selection]:
        """The part of a split that a piece lies in."""
        value, held = self._pieces.get(split, (split.var, WHOLE))
        axis, starts = split_starts(split)
        assert starts is not None
        present = positions(split, held, axis)
        parts = np.searchsorted(starts, present, "right")
        own = parts[np.searchsorted(present, wanted[axis][0])]
        index = len(np.unique(parts[parts < own]))
        part = self._builder.emit(ir.TupleGetItem(value, index))
        return part, selecting(split, {**held, axis: present[parts == own]})

    def _read(self, node: Node, wanted: Selection) -> Any:
        if node in self.reads:
            self.reads[node][key_of(wanted)] = wanted
        if node.op == "constant":
            return self._constants.piece(node, wanted)
        if node.op == "split" and wanted:
            part, held = self._part(node, wanted)
            return narrowed(self._builder, node.args[0], part, held, wanted)
        value, held = self._pieces.get(node, (reference(node), WHOLE))
        if node in self._plan.gathers and not covers(held, wanted):
            value, held = node.var, WHOLE
        if same(held, wanted):
            return value
        key = node, key_of(wanted), node in self._body.parameters or self._segment
        if key not in self._cut_out:
            self._cut_out[key] = narrowed(self._builder, node, value, held, wanted)
        return self._cut_out[key]

    def _bind(self, node: Node, value: Any, own: bool) -> Any:
        """To the node's `own` variable, or to a new one that is seen as far as that."""
        value = self._builder.normalize(value)
        var = node.var if own else type(node.var)(node.name, value.ty)
        self._builder.emit_normalized(relax.VarBinding(var, value))
        return var

    def _compute(self, node: Node, step: Step) -> None:
        plan, builder, rank = self._plan, self._builder, self._rank
        values = [self._read(*read) for read in step.reads]
        held, is_same = (
            step.held,
            all(
                value.same_as(reference(source))
                for value, (source, _) in zip(values, step.reads, strict=True)
            ),
        )
        if node.op == "match_cast" and held:
            ty = relax.TensorType(sizes_of(node, held), node.dtype) if node.shape else node.ty
            var = type(node.var)(node.name, ty)
            builder.emit_normalized(relax.MatchCast(var, values[0], ty))
            self._pieces[node] = var, held
        elif node in plan.sums:
            pieces = plan.pieces.get(node)
            own = builder.emit(step.build(*values))
            exchange = exchanges.summed(builder, node, own, pieces, rank)
            self.exchanges.append((node, exchange))
            held = pieces[rank] if pieces else WHOLE
            self._pieces[node] = self._bind(node, exchange.value, not pieces), held
        elif node.op in ("tuple", "alias") and not held and not is_same:
            value = step.build(*values) if node.op == "tuple" else values[0]
            self._pieces[node] = self._bind(node, value, False), WHOLE
        elif not held and is_same and node.op != rules.ANNOTATION:
            builder.emit_normalized(node.binding)
        else:
            value = step.build(*values)
            if isinstance(value, ir.GenericConst) and held:
                self._pieces[node] = value, held
            else:
                self._pieces[node] = self._bind(node, value, not held), held
        if node in plan.gathers:
            pieces = plan.pieces[node]
            piece = self._read(node, pieces[rank])
            exchange = exchanges.gathered(builder, node, piece, pieces, rank)
            self.exchanges.append((node, exchange))
            self._bind(node, exchange.value, bool(held))

    def _block(self, dataflow: bool, fill: Callable[[], None]) -> Any:
        builder = self._builder
        (builder._begin_dataflow_block if dataflow else builder._begin_binding_block)()
        try:
            fill()
        finally:
            block = builder._end_block()
        return block

    def cut_parameters(self) -> Any:
        """Ahead of all else, so that no region takes a whole weight, and it is cut only once."""

        def fill() -> None:
            for step in self._demands.steps.values():
                for source, piece in step.reads:
                    if source in self._body.parameters:
                        self._read(source, piece)

        return self._block(False, fill)

    def blocks(self) -> list[Any]:
        def filling(nodes: list[Node]) -> Callable[[], None]:
            def fill() -> None:
                for node in (node for node in nodes if node in self._demands.steps):
                    self._segment = node.segment
                    self._compute(node, self._demands.steps[node])

            return fill

        return [
            self._block(nodes[0].in_dataflow, filling(nodes)) for nodes in self._body.graph.blocks
        ]

    def result(self) -> Any:
        step = self._demands.steps[self._body.ending]
        return step.build(*(self._read(*read) for read in step.reads)).fields[0]
