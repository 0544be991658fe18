"""Builds the spec of a region with collectives from its operators."""

from dataclasses import fields

from tvm import ir

from ...codegen.collective.spec import Collective, GroupSpec, Member, OverlapSpec
from ...codegen.errors import Unsupported
from ...codegen.expr.sizes import product
from ...codegen.spec import Spec, with_readable_symbols
from ..gemm.lowering import lower_gemm
from ..graph.nodes import Node
from ..region import Region, TensorTable, known_shape

TVM_OPERATORS = {
    "all_reduce": "ccl.allreduce",
    "all_gather": "ccl.allgather",
    "broadcast": "ccl.broadcast_from_worker0",
    "scatter": "ccl.scatter_from_worker0",
}
# The fields of Collective that `byoc.ccl` passes to each packed function, behind its tensor. The
# name of a channel may follow them.
BUILDER_FIELDS = {
    "all_gather": ("ranks",),
    "all_reduce": ("reduction",),
    "all_to_all": (),
    "broadcast": ("peer",),
    "reduce": ("reduction", "peer"),
    "reduce_scatter": ("reduction", "ranks"),
    "scatter": ("peer", "ranks", "axis"),
    "send": ("peer", "relative"),
    "recv": ("peer", "relative"),
}


def _from_builder(node: Node) -> Collective:
    kind = node.op.removeprefix("ccl.")
    given = [arg.value for arg in node.args if isinstance(arg.value, ir.StringImm | ir.prim.IntImm)]
    values = [str(v.value) if isinstance(v, ir.StringImm) else int(v.value) for v in given]
    names: tuple[str, ...] | None = BUILDER_FIELDS.get(kind)
    if names is not None and len(values) > len(names):
        names = (*names, "channel")
    kinds = [str if name in ("reduction", "channel") else int for name in names or ()]
    if names is None or list(map(type, values)) != kinds:
        raise Unsupported(f"{node.name} is not a call that byoc.ccl makes")
    return Collective(kind, **dict(zip(names, values, strict=True)))  # type: ignore[arg-type]


def collective_of(node: Node) -> Collective:
    if node.op == TVM_OPERATORS["all_reduce"]:
        return Collective("all_reduce", str(node.attrs.op_type))
    if node.op == TVM_OPERATORS["all_gather"]:
        return Collective("all_gather", ranks=int(node.attrs.num_workers))
    if node.op == TVM_OPERATORS["broadcast"]:
        return Collective("broadcast", peer=0)
    if node.op == TVM_OPERATORS["scatter"]:
        ranks, axis = int(node.attrs.num_workers), int(node.attrs.axis)
        return Collective("scatter", peer=0, ranks=ranks, axis=axis)
    return _from_builder(node)


def source_of(node: Node) -> Node | None:
    """The tensor that a collective reads; a recv has none."""
    tensors = [arg for arg in node.args if arg.op != "literal"]
    if len(tensors) != (node.op != "ccl.recv"):
        raise Unsupported(f"{node.name} is not a call that byoc.ccl makes")
    return tensors[0] if tensors else None


def checked_collective(node: Node) -> Collective:
    collective, payload = collective_of(node), source_of(node) or node
    collective.validate(payload.dtype)
    if node.dtype != payload.dtype:
        raise Unsupported(f"{collective.kind} cannot turn {payload.dtype} into {node.dtype}")
    axes = range(len(known_shape(payload)))
    if collective.splits and collective.axis not in axes:
        raise Unsupported(f"{collective.kind} needs a tensor with an axis {collective.axis}")
    return collective


def _lower_group(region: Region, table: TensorTable) -> GroupSpec:
    members: list[Member] = []
    for node in region.nodes:
        if not node.communicates:
            raise Unsupported(f"no kernel computes {node.op} beside a collective")
        collective, source = checked_collective(node), source_of(node)
        if source in region.core:
            raise Unsupported(f"{node.name} needs the result of another collective of the group")
        if members and collective.channel != members[0].collective.channel:
            raise Unsupported(f"{node.name} is on another channel than the rest of the group")
        read = None if source is None else table.enter(source)
        members.append(Member(collective, read, table.enter(node)))
    return with_readable_symbols(
        GroupSpec(tuple(table.tensors), table.argument_count, tuple(members))
    )


def _lower_overlap(region: Region, table: TensorTable) -> OverlapSpec:
    node, *others = (node for node in region.core if node.communicates)
    collective, source = checked_collective(node), source_of(node)
    if others or source is None:
        raise Unsupported("a matmul can be joined with only one collective, which reads a tensor")
    inside = source in region.nodes
    if collective.kind == "all_gather" and not inside and node not in region.outputs:
        outputs = region.outputs
        table.stand_in(node, source)
    elif (
        collective.kind in ("all_reduce", "reduce_scatter") and inside and region.outputs == [node]
    ):
        outputs = [source]
        table.stand_in(source, node)
    else:
        raise Unsupported("a matmul can only follow an all-gather, or end in a reduction")
    core = [other for other in region.core if other is not node]
    gemm = lower_gemm(Region(region.name, core, outputs, region.copies), table)
    if collective.kind == "all_gather" and gemm.a.tensor != table.number(node):
        raise Unsupported("the gathered tensor is not the matmul's left operand")
    if collective.kind == "reduce_scatter":
        weight = known_shape(next(other for other in core if other.op == "matmul").args[1])
        if len(weight) > 1 and product(known_shape(source)[1:]).over(weight[-1]) is None:
            raise Unsupported("the scattered pieces are not whole rows of the product")
    of_gemm = {field.name: getattr(gemm, field.name) for field in fields(gemm)}
    spec = OverlapSpec(**of_gemm, collective=collective)
    spec.validate()
    return spec


def lower_collectives(region: Region, table: TensorTable) -> Spec:
    has_matmul = any(node.op == "matmul" for node in region.core)
    return (_lower_overlap if has_matmul else _lower_group)(region, table)
