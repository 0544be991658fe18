"""Collectives as Relax expressions, for a BlockBuilder or TVMScript.

Where TVM has an operator, it is used. The others are calls of packed functions named `byoc.ccl.*`,
which `partition_for_cutlass` turns into regions. Pieces lie along the first axis, in rank order.
`channel` is a name that `byoc.runtime.set_channel` gives to a channel; None is the default one.
"""

import operator
from collections.abc import Sequence
from typing import Any

from tvm import ir, relax, sym

from .codegen.collective.spec import Collective
from .codegen.errors import ByocError, Unsupported
from .patterns.collective.lowering import BUILDER_FIELDS
from .patterns.graph.nodes import BUILDER_PREFIX

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "end_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]


def _integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ByocError(f"{name} must be an integer, not {value!r}") from None


def _validate(collective: Collective, dtype: str | None) -> None:
    try:
        collective.validate(dtype)
    except Unsupported as reason:
        raise ByocError(str(reason)) from None


def _type_of(x: Any, collective: Collective) -> Any:
    """The type of `x`, after checking that the collective takes it."""
    kind = collective.kind
    ty = _inferred_type(x)
    if not isinstance(ty, relax.TensorType):
        raise ByocError(f"{kind} takes a Relax tensor, not {ty or type(x).__name__}")
    if not isinstance(ty.shape, relax.ShapeExpr):
        raise ByocError(f"{kind} needs its tensor's shape; bind it with R.match_cast")
    _validate(collective, None if ty.dtype is None else str(ty.dtype.dtype))
    if (collective.splits or kind == "all_gather") and not 0 <= collective.axis < ty.ndim:
        raise ByocError(f"{kind} needs a tensor with an axis {collective.axis}")
    return ty


def _inferred_type(x: Any) -> Any:
    if not isinstance(x, ir.Expr):
        return None
    builder = relax.BlockBuilder()
    builder._begin_binding_block()
    ty = builder.normalize(x).ty
    builder._end_block()
    return ty


def _piece_shape(ty: Any, collective: Collective) -> list[Any]:
    shape, axis, ranks = list(ty.shape.values), collective.axis, collective.ranks
    if isinstance(shape[axis], ir.prim.IntImm) and shape[axis].value % ranks:
        raise ByocError(
            f"{collective.kind} cannot split an axis of {shape[axis].value} among {ranks} ranks"
        )
    shape[axis] = sym.Analyzer().simplify(shape[axis] // ranks)
    return shape


def _call(collective: Collective, tensors: Sequence[Any], result: Any) -> Any:
    values = [getattr(collective, name) for name in BUILDER_FIELDS[collective.kind]]
    values += [] if collective.channel is None else [collective.channel]
    literals = [ir.StringImm(v) if isinstance(v, str) else relax.prim_value(int(v)) for v in values]
    callee = relax.ExternFunc(BUILDER_PREFIX + collective.kind)
    if collective.kind in ("send", "recv"):
        return ir.Call(callee, [*tensors, *literals], ty_args=[result])
    return relax.op.call_pure_packed(callee, *tensors, *literals, ty_args=[result])


def _transfer(kind: str, peer: int | None, shift: int | None, channel: str | None) -> Collective:
    if (peer is None) == (shift is None):
        raise ByocError(f"{kind} takes either a peer or a shift")
    if shift is None:
        return Collective(kind, peer=_integer(peer, f"{kind}'s peer"), channel=channel)
    return Collective(kind, peer=_integer(shift, f"{kind}'s shift"), relative=True, channel=channel)


def all_reduce(x: Any, op: str = "sum", *, channel: str | None = None) -> Any:
    """Every rank gets the reduction: `sum`, `prod`, `min`, `max` or `avg`."""
    collective = Collective("all_reduce", op, channel=channel)
    ty = _type_of(x, collective)
    return relax.op.ccl.allreduce(x, op) if channel is None else _call(collective, [x], ty)


def all_gather(x: Any, ranks: int, *, channel: str | None = None) -> Any:
    """Every rank's `x`, end to end."""
    ranks = _integer(ranks, "ranks")
    collective = Collective("all_gather", ranks=ranks, channel=channel)
    ty = _type_of(x, collective)
    if channel is None:
        return relax.op.ccl.allgather(x, ranks)
    rows, *others = ty.shape.values
    shape = [sym.Analyzer().simplify(rows * ranks), *others]
    return _call(collective, [x], relax.TensorType(shape, ty.dtype))


def scatter(x: Any, ranks: int, axis: int = 0, *, channel: str | None = None) -> Any:
    """Rank i gets piece i, along `axis`, of rank 0's `x`."""
    ranks, axis = _integer(ranks, "ranks"), _integer(axis, "axis")
    collective = Collective("scatter", peer=0, ranks=ranks, axis=axis, channel=channel)
    ty = _type_of(x, collective)
    shape = _piece_shape(ty, collective)
    if channel is None:
        return relax.op.ccl.scatter_from_worker0(x, ranks, axis)
    return _call(collective, [x], relax.TensorType(shape, ty.dtype))


def broadcast(x: Any, root: int = 0, *, channel: str | None = None) -> Any:
    """Every rank gets the root's `x`."""
    collective = Collective("broadcast", peer=_integer(root, "root"), channel=channel)
    return _call(collective, [x], _type_of(x, collective))


def reduce(x: Any, op: str = "sum", root: int = 0, *, channel: str | None = None) -> Any:
    """The root gets the reduction, and the other ranks zeros."""
    collective = Collective("reduce", op, _integer(root, "root"), channel=channel)
    return _call(collective, [x], _type_of(x, collective))


def reduce_scatter(x: Any, ranks: int, op: str = "sum", *, channel: str | None = None) -> Any:
    """Rank i gets piece i of the reduction."""
    collective = Collective("reduce_scatter", op, ranks=_integer(ranks, "ranks"), channel=channel)
    ty = _type_of(x, collective)
    return _call(collective, [x], relax.TensorType(_piece_shape(ty, collective), ty.dtype))


def all_to_all(x: Any, *, channel: str | None = None) -> Any:
    """Piece j of rank i's `x` becomes piece i of rank j's result."""
    collective = Collective("all_to_all", channel=channel)
    return _call(collective, [x], _type_of(x, collective))


def send(
    x: Any, peer: int | None = None, *, shift: int | None = None, channel: str | None = None
) -> Any:
    """Send to rank `peer`, or to `(rank + shift) % count`. It is impure, and its value is empty."""
    collective = _transfer("send", peer, shift, channel)
    return _call(collective, [x], relax.TensorType([0], _type_of(x, collective).dtype))


def recv(
    shape: Sequence[Any],
    dtype: str,
    peer: int | None = None,
    *,
    shift: int | None = None,
    channel: str | None = None,
) -> Any:
    """Receive from rank `peer`, or from `(rank + shift) % count`. It is impure."""
    collective = _transfer("recv", peer, shift, channel)
    _validate(collective, str(dtype))
    return _call(collective, [], relax.TensorType(shape, str(dtype)))


def end_group() -> Any:
    """An impure call that does nothing, across which collectives are not grouped."""
    return ir.Call(relax.ExternFunc("vm.builtin.null_value"), [], ty_args=[relax.TupleType([])])
