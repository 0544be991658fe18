"""`byoc.shard`: from a whole module to one rank's.

each body -> a plan, which all ranks share -> its sums and scattered norms -> this rank's bindings
"""

import operator
from typing import Any

from tvm import IRModule, ir, relax

from ..codegen.errors import ByocError
from ..compiler import blame
from ..compiler.pipeline import Model, loaded
from ..patterns.graph.nodes import Graph
from ..remainder import writes
from ..rewrites import decodes, simplify
from ..rewrites.bodies import (
    ALREADY_FUSED,
    all_graphs,
    changed_scopes,
    graph_of,
    shared_graphs,
    with_values,
)
from . import annotations, guard, pairing, report, rules, scattering, sums
from .accounts import Accounts
from .bodies import Body
from .emission import Constants, Emitter

MOST_RANKS = 4096


def checked_ranks(rank: Any, count: Any) -> tuple[int, int]:
    try:
        rank, count = operator.index(rank), operator.index(count)
    except TypeError:
        raise ByocError(f"rank and count must be integers, not {rank!r} and {count!r}") from None
    if not 0 < count <= MOST_RANKS:
        raise ByocError(f"a model can be sharded among 1 to {MOST_RANKS} ranks, not {count}")
    if not 0 <= rank < count:
        raise ByocError(f"rank {rank} is not one of {count} ranks")
    return rank, count


def _is_annotated(mod: IRModule) -> bool:
    """Raises for a module that is already some rank's."""
    if earlier := report.Sharding.of(mod):
        raise ByocError(f"the module is already rank {earlier.rank}'s of {earlier.count}")
    found = False
    for name, graph in all_graphs(mod):
        for node in graph.nodes:
            found |= node.op == rules.ANNOTATION
            if node.communicates:
                raise ByocError(f"{name} is already sharded: {node.name} is a {node.op}")
            is_placed = any(
                isinstance(n.ty, relax.distributed.DTensorType) for n in (node, *node.args)
            )
            if is_placed or (node.op.startswith("dist.") and node.op != rules.ANNOTATION):
                what = "a DTensor" if is_placed else node.op
                raise ByocError(
                    f"{node.name} in {name} uses {what}; of TVM's distributed IR, only "
                    "annotate_sharding is supported, so shard the module before PropagateSharding"
                )
    return found


class _Sharder:
    def __init__(self, rank: int, count: int, annotated: bool, scatter_norms: bool | None) -> None:
        self._rank, self._count, self._scatter_norms = rank, count, scatter_norms
        self._planned = annotations.planned if annotated else pairing.planned
        self._constants, self.accounts = Constants(), Accounts(rank, count)

    def _with_scopes(self, name: str, graph: Graph, weights: Any) -> Graph:
        """Each branch and local function has a plan of its own."""

        def inner(body: Any) -> Any:
            cuts, blocks, result = self._body(name, body, weights, False)
            return relax.SeqExpr([cuts, *blocks], result)

        if scopes := changed_scopes(graph, inner):
            return graph_of(relax.BlockBuilder().normalize(with_values(graph, scopes)))
        return graph

    def _body(self, name: str, expr: Any, weights: Any, has_writes: bool) -> tuple[Any, list, Any]:
        """The block that cuts the parameters, the other blocks, and the result."""
        body = Body(self._with_scopes(name, graph_of(expr), weights or []), weights, has_writes)
        plan = self._planned(body, self._count)
        sums.place_sums(body, plan)
        if self._planned is pairing.planned:
            scattering.scatter_norms(body, plan, self._scatter_norms)
        emitter = Emitter(body, plan, self._rank, self._constants)
        parts = emitter.cut_parameters(), emitter.blocks(), emitter.result()
        self.accounts.add(name, body, plan, emitter)
        return parts

    def parts(self, name: str, function: Any) -> tuple[Any, list, Any]:
        attrs = function.attrs
        weights = list(function.params)[int(attrs["num_input"]) :] if "num_input" in attrs else None
        return self._body(name, function.body, weights, writes.ATTRIBUTE in attrs)

    def check(self) -> Any:
        """A block that ends the call unless it runs on its own rank, beside the right others."""
        numbers, nothing = [self._rank, self._count, self.accounts.model()], relax.TupleType([])
        args = [*map(relax.prim_value, numbers), relax.const(numbers, "int64")]
        call = ir.Call(relax.ExternFunc(guard.FUNCTION), args, ty_args=[nothing], ret_ty=nothing)
        return relax.BindingBlock([relax.VarBinding(ir.Var("ranks", nothing), call)])


def _sharded(mod: IRModule, rank: int, count: int, scatter_norms: bool | None) -> IRModule:
    is_annotated = _is_annotated(mod)
    if count == 1 and not is_annotated:
        return mod
    sharder = _Sharder(rank, count, is_annotated, scatter_norms)
    mod = decodes.rewrite(simplify.rewrite(mod)).clone()
    functions = [
        (var, function, sharder.parts(str(var.name_hint), function))
        for var, function in sorted(mod.functions_items(), key=lambda item: str(item[0].name_hint))
        if isinstance(function, relax.Function)
        and not any(attr in function.attrs for attr in ALREADY_FUSED)
    ]
    talking = {row.function for row in sharder.accounts.report.collectives}
    for var, function, (cuts, blocks, result) in functions:
        attrs, checks = dict(function.attrs), [sharder.check()] * (str(var.name_hint) in talking)
        if checks and function.is_pure:
            attrs["relax.force_pure"] = True
        body = relax.BlockBuilder().normalize(relax.SeqExpr([cuts, *checks, *blocks], result))
        ret_ty = None if writes.ATTRIBUTE in attrs else function.ret_ty
        mod[var] = relax.Function(
            function.params, body, ret_ty, function.is_pure, ir.DictAttrs(attrs), function.span
        )
    return mod.with_attr(report.ATTRIBUTE, sharder.accounts.report.to_json())


def shard(mod: Model, rank: int, count: int, *, scatter_norms: bool | None = None) -> IRModule:
    """The module that rank `rank` of `count` runs, with the inputs and the results of `mod`.

    Every rank is given the same inputs and gets the whole result. `scatter_norms` says whether a
    residual add and a norm behind a sum run on each rank's own rows; by default, where that pays.
    """
    rank, count = checked_ranks(rank, count)
    whole = loaded(mod)
    with blame.named(whole, "it cannot be sharded"), shared_graphs():
        return _sharded(whole, rank, count, scatter_norms)
