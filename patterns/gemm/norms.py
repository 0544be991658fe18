"""The norm in front of a matmul of a few rows, which that matmul's kernel computes."""

from dataclasses import replace

from ...codegen.errors import Unsupported
from ...codegen.expr.sizes import ONE, product
from ...codegen.gemm.spec import NORM_ROWS, GemmSpec, Norm
from ...codegen.gemm.thin import beats_wgmma
from ..graph.elementwise import ELEMENTWISE, data_args, lower_epilogue
from ..graph.growth import largest_region
from ..graph.nodes import Node
from ..graph.views import RESHAPES, VIEWS, chain_within, free_chains
from ..region import Region, TensorTable, in_order, known_shape
from ..rows.lowering import ARGUMENTS, LAYER_NORM, affine, lower_norm, source_of, widens, width_of
from .lowering import OperandList, lower_gemm

_MOST_STEPS = 16


def _is_free(node: Node, user: Node) -> bool:
    return node.owner is None and node.segment == user.segment


def norm_before(region: Region) -> Node | None:
    """The free norm that only elementwise steps part from the left operand of a few rows."""
    # A collective gains more from joining the matmul, and its kernels take no norm.
    if any(user.op.startswith("ccl.") for output in region.outputs for user in output.users):
        return None
    matmul = next(node for node in region.core if node.op == "matmul")
    rows = product(known_shape(matmul.args[0])[:-1])
    reached = [] if rows.symbols or rows.factor > NORM_ROWS else [matmul.args[0]]
    for node in reached:
        if node.op in ARGUMENTS and _is_free(node, matmul):
            return node
        if node.op in ELEMENTWISE | VIEWS and len(reached) < _MOST_STEPS:
            reached += data_args(node)
    return None


def _feeders(norm: Node) -> list[Node]:
    """The casts and views of its operands, and a step that offsets one, as Gemma's `1 + w`."""
    found, data = [], norm.args[0]
    while (widens(data) or data.op in RESHAPES) and _is_free(data, norm):
        found.append(data)
        data = data.args[0]
    for vector in norm.args[1:]:
        *views, base = next(free_chains(vector, norm.segment))
        found += views
        if base.op == "add" and _is_free(base, norm):
            found += [
                base,
                *(v for a in base.args for v in next(free_chains(a, norm.segment))[:-1]),
            ]
    return found


def with_norm(region: Region, norm: Node) -> Region:
    """The region with the norm and its steps, which nothing else may need."""
    front = largest_region(region.name, [norm], _feeders(norm), width_of(norm), lower_norm)
    nodes = in_order([*region.nodes, *front.nodes])
    private = _up_to_matmuls(norm, nodes)
    if any(node.escapes or not set(nodes).issuperset(node.users) for node in private):
        raise Unsupported(f"{norm.name} is needed in more than one place")
    core = in_order([*private, *region.core])
    copies = [node for node in nodes if node not in core]
    return Region(region.name, core, region.outputs, copies, region.notes)


def _up_to_matmuls(norm: Node, nodes: list[Node]) -> list[Node]:
    """The norm, and what follows from it in front of the matmuls, which must all read it."""
    found = [norm]
    products: set[Node] = set()
    for node in nodes:
        follows = [arg for arg in node.leaves() if arg in found]
        if node.op == "matmul" or not products.isdisjoint(node.leaves()):
            products.add(node)
            if follows != (list(node.args[:1]) if node.op == "matmul" else []):
                raise Unsupported("a norm joins matmuls only as the left operand of each")
        elif follows:
            found.append(node)
    return found


def lower_matmuls(region: Region, table: TensorTable) -> GemmSpec:
    """As `lower_gemm`, for a region that may begin with a norm."""
    nodes = region.nodes
    norm = next((node for node in nodes if node.op in ARGUMENTS), None)
    if norm is None:
        return lower_gemm(region, table)
    inside, width, front = set(nodes), width_of(norm), _up_to_matmuls(norm, nodes)
    result = next(node for node in reversed(front) if node.op not in VIEWS)
    source, steps = source_of(norm, inside), front[1 : front.index(result) + 1]
    lefts = (chain_within(n.args[0], inside - {result})[-1] for n in nodes if n.op == "matmul")
    if set(lefts) != {result} or not set(front).isdisjoint(region.outputs):
        raise Unsupported("a value inside the region is also used outside it")
    if source.dtype != result.dtype or product(known_shape(source)) != product(known_shape(norm)):
        raise Unsupported("a norm joins a matmul only if it keeps its rows' type and size")

    reads = OperandList(table, width)
    scaling = lower_epilogue([norm], steps, inside, reads.read, *affine(norm))
    if any(operand.rows or not operand.by_column for operand in reads.operands):
        raise Unsupported("a norm in front of a matmul reads only vectors along its rows")
    table.stand_in(result, source)
    core, copies = ([n for n in part if n is not result] for part in (region.core, region.copies))
    spec = lower_gemm(Region(region.name, core, region.outputs, copies), table)
    if spec.k != width or (spec.m != ONE and spec.a.leading != width):
        raise Unsupported("the matmul's rows are not the norm's")
    if not beats_wgmma(spec):
        raise Unsupported("the matmul is faster on a kernel that takes no norm")
    vectors = tuple(operand.tensor for operand in reads.operands)
    spec = replace(
        spec, norm=Norm(norm.op == LAYER_NORM, float(norm.attrs.epsilon), scaling, vectors)
    )
    spec.validate()
    return spec
