"""Keeps later passes from dropping or moving the calls that have effects though TVM calls them
pure: those that talk to other ranks, and those that write a tensor in place.

A pure call may go if its result is unused, and FuseOps sorts a dataflow block anew. So each such
call leaves its dataflow block, and an impure call that does no work reads its result.
"""

import itertools
from collections.abc import Container
from typing import Any

from tvm import IRModule, ir, relax

from ..patterns.graph.nodes import IN_PLACE_OPS, Graph, Node
from .bodies import all_graphs, bound, graph_of, with_bindings, with_plain_variables

_READ = "vm.builtin.copy"  # the VM's identity function


def _is_read(node: Node) -> bool:
    callee = node.value.op if node.op == "call" else None
    return isinstance(callee, relax.ExternFunc) and callee.global_symbol == _READ


def _reading(var: Any) -> Any:
    nothing = relax.TupleType([])
    call = ir.Call(relax.ExternFunc(_READ), [var], ty_args=[nothing], ret_ty=nothing)
    return relax.VarBinding(ir.Var("pinned", nothing), call)


class _Pinner:
    def __init__(self, functions: Container[str], operators: Container[str]) -> None:
        self._functions, self._operators = functions, operators

    def visit(self, expr: Any) -> Any:
        """`expr` with its calls pinned, or `expr` itself if it has none to pin."""
        if isinstance(expr, relax.Function):
            body = self.visit(expr.body)
            if not body.same_as(expr.body):
                attrs = {**expr.attrs, **({"relax.force_pure": True} if expr.is_pure else {})}
                body = relax.BlockBuilder().normalize(body)
                return relax.Function(
                    expr.params, body, expr.ret_ty, expr.is_pure, ir.DictAttrs(attrs), expr.span
                )
        elif isinstance(expr, relax.If):
            branches = (expr.true_branch, expr.false_branch)
            new = [self.visit(branch) for branch in branches]
            if not all(a.same_as(b) for a, b in zip(new, branches, strict=True)):
                return relax.If(expr.cond, *new, expr.span)
        elif isinstance(expr, relax.SeqExpr):
            return self._visit_body(graph_of(expr))
        return expr

    def _visit_body(self, graph: Graph) -> Any:
        visited = {node: self.visit(node.value) for node in graph.by_op["scope"]}
        scopes = {node: new for node, new in visited.items() if not new.same_as(node.value)}

        def has_effects(node: Node) -> bool:
            if node.op != "call":
                return node.op in self._operators
            callee = node.args[-1]
            if isinstance(callee.value, ir.GlobalVar):
                return str(callee.value.name_hint) in self._functions
            return callee in scopes

        pinned = {n for n in filter(has_effects, graph.nodes) if not any(map(_is_read, n.users))}
        if not (pinned or scopes):
            return graph.body
        bindings = bound(scopes)
        for node in pinned:
            bindings[node] = [*bindings.get(node, [node.binding]), _reading(node.var)]
        # How many pinned calls lie up to each node.
        cuts = list(itertools.accumulate(node in pinned for node in graph.nodes))
        crossing = (n for n in graph.nodes if any(cuts[u.index] != cuts[n.index] for u in n.users))
        return with_plain_variables(with_bindings(graph, bindings, pinned), [*pinned, *crossing])


def _pinned(mod: IRModule, functions: set[str], operators: Container[str]) -> IRModule:
    """The functions that reach one of `functions` have effects too."""
    bodies = {v: f for v, f in mod.functions_items() if isinstance(f, relax.Function)}
    callees = {
        str(var.name_hint): {str(callee.name_hint) for callee in relax.analysis.all_global_vars(f)}
        for var, f in bodies.items()
    }
    while more := {name for name, called in callees.items() if called & functions} - functions:
        functions = functions | more
    mod = mod.clone()
    for var, function in bodies.items():
        if str(var.name_hint) in functions and "Codegen" not in function.attrs:
            mod[var] = _Pinner(functions, operators).visit(function)
    return mod


def pin_calls(mod: IRModule, regions: set[str]) -> IRModule:
    """Pins each call of the functions named `regions`."""
    return _pinned(mod, regions, ())


def pin_writes(mod: IRModule) -> IRModule:
    """Pins each write in place, so that no read of its tensor moves across it."""
    writers = {name for name, graph in all_graphs(mod) if any(map(graph.by_op.get, IN_PLACE_OPS))}
    return _pinned(mod, writers, IN_PLACE_OPS) if writers else mod


def without_dead_code(mod: IRModule) -> IRModule:
    """Before regions are pinned. A collective of `main` stays, since other ranks wait for it."""
    main, eliminate = mod["main"], relax.transform.DeadCodeElimination()
    if not (collectives := graph_of(main.body).collectives):
        return eliminate(mod)

    def returning(function: Any, result: Any) -> Any:
        body = relax.BlockBuilder().normalize(relax.SeqExpr(function.body.blocks, result))
        return relax.Function(function.params, body, None, function.is_pure, function.attrs)

    mod = mod.clone()
    mod["main"] = returning(main, relax.Tuple([main.body.body, *(n.var for n in collectives)]))
    mod = eliminate(mod)
    mod["main"] = returning(mod["main"], main.body.body)
    return mod
