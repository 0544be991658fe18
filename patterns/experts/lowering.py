"""Builds the spec of a matmul in which each row meets the weights of its group.

Relax has no such operator, so it is spelled `matmul(x[:, None], take(weights, groups, 0))`. For
rows that are sorted by group, `groups` is `bucketize(arange(rows), ends, right=True)`, clipped.
"""

from dataclasses import replace

from ...codegen.errors import Cause, Unsupported
from ...codegen.experts.packed import PackedGroupsSpec
from ...codegen.experts.spec import Gather, GroupedSpec
from ...codegen.expr.sizes import ONE, ZERO, Layout, Mode, Modes, Size, product
from ...codegen.spec import Spec
from ..gemm.lowering import lower_gemm
from ..gemm.packed import as_if_dense, with_decodes
from ..graph.nodes import Node
from ..graph.views import chain_within, layout_of
from ..region import Region, TensorTable, known_shape


def lookup_of(take: Node) -> list[Node]:
    """The `arange` and the `bucketize` that give a `take` each row's group, if any do."""
    weights, groups = take.args
    shape = weights.shape or ()
    if len(shape) == 3 and take.attrs.axis in (0, -3) and len(groups.shape or ()) == 1:
        if take.attrs.mode == "fast" and groups.dtype in ("int32", "int64"):
            return []
        if take.attrs.mode == "clip" and groups.op == "bucketize" and groups.attrs.right:
            rows, ends = groups.args
            counts = rows.op == "arange" and [arg.scalar() for arg in rows.args[::2]] == [0, 1]
            if counts and ends.shape == shape[:1] and rows.dtype == ends.dtype == "int32":
                return [rows, groups]
    raise Unsupported("it takes no matrix for each row", Cause.OTHER_FORM)


def gather_in(chain: list[Node]) -> Node | None:
    """The `take` that a chain of views ends in, if the kernel can read its rows through it."""
    take = chain[-1]
    if take.op != "take" or take.attrs.mode != "fast" or take.attrs.axis not in (0, -2):
        return None
    (stored, index), shape = take.args, take.shape or ()
    is_rows = len(shape) == len(stored.shape or ()) == 2 and index.dtype in ("int32", "int64")
    # cp.async copies 16 bytes as they are, and fp32 is taken apart or rounded on its way.
    is_copied = is_rows and take.dtype in ("float16", "bfloat16") and shape[1].factor % 8 == 0
    keeps_rows = is_copied and layout_of(chain) == Layout.contiguous((shape[0], ONE, shape[1]))
    return take if keeps_rows else None


def _stride(modes: Modes, rows: Size, single: Size) -> Size:
    """From one row to the next."""
    if rows == ONE:
        return single
    if [mode.extent for mode in modes] != [rows] or modes[0].stride == ZERO:
        raise Unsupported("the rows of a grouped matmul must lie one stride apart", Cause.LAYOUT)
    return modes[0].stride


def _take_in(region: Region) -> Node:
    matmuls = [node for node in region.core if node.op == "matmul"]
    take = chain_within(matmuls[0].args[1], region.nodes)[-1] if len(matmuls) == 1 else None
    if take is None or take.op != "take" or take not in region.core:
        raise Unsupported("it is no single matmul by weights that are looked up", Cause.OTHER_FORM)
    return take


def lower_grouped(region: Region, table: TensorTable) -> GroupedSpec:
    """As a batch of one row each, whose weights then become the stored ones."""
    take, matmul = _take_in(region), next(node for node in region.core if node.op == "matmul")
    lookup = lookup_of(take)
    if not set(lookup).issubset(region.nodes):
        raise Unsupported("the rows' groups are found outside the region", Cause.OTHER_FORM)
    routes = table.enter((lookup[1] if lookup else take).args[1])
    stored = table.stand_in(take, take.args[0])
    gathered, gather = gather_in(chain_within(matmul.args[0], region.nodes)), None
    if gathered and gathered in region.nodes:
        gather = Gather(table.enter(gathered.args[1]))
        table.stand_in(gathered, gathered.args[0])
    core, copies = (
        [node for node in nodes if node not in (take, gathered, *lookup)]
        for nodes in (region.core, region.copies)
    )
    gemm = lower_gemm(Region(region.name, core, region.outputs, copies), table)
    rows, (groups, *matrix), (output,) = gemm.batch, gemm.tensors[stored].shape, gemm.outputs
    is_row = gemm.m == ONE and gemm.a.k_major and gemm.a.tensor != stored
    if not is_row or known_shape(matmul.args[1])[:-2] != known_shape(take)[:1]:
        raise Unsupported("each matrix must meet one contiguous row", Cause.LAYOUT)
    each = product(matrix)
    if any(_stride(weight.batch, rows, each) != each for weight in output.weights):
        raise Unsupported("a view mixes the matrices of different rows", Cause.LAYOUT)
    if gemm.a_dtype not in ("float16", "bfloat16", "float32"):
        raise Unsupported(f"no grouped kernel multiplies {gemm.a_dtype}", Cause.DTYPE)
    a = replace(gemm.a, leading=_stride(gemm.a.batch, rows, gemm.a.leading), batch=())
    if gather and any(operand.tensor == a.tensor for operand in output.operands):
        raise Unsupported("the epilogue reads the gathered rows")
    weights = tuple(replace(weight, batch=(Mode(groups, each),)) for weight in output.weights)
    outputs = (replace(output, weights=weights),)
    gemm = replace(gemm, batch=ONE, m=rows, a=a, outputs=outputs)
    return GroupedSpec(table=routes, is_picked=not lookup, gather=gather, **vars(gemm))


def lower_experts(region: Region, table: TensorTable) -> Spec:
    """Weights that the region computes itself are packed ones."""
    take = _take_in(region)
    if (weights := take.args[0]) not in region.nodes:
        return lower_grouped(region, table)
    gemm, numbered = as_if_dense(region, table, [weights], lower_grouped)
    return with_decodes(PackedGroupsSpec, region, table, gemm, numbered)
