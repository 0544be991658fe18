"""A matmul's weight as an expression of packed tensors, which that matmul's kernel computes."""

from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import replace

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.dtypes import CODES, DTYPES
from ...codegen.expr.indices import Axis, Index, flattened, guards_for, unflattened
from ...codegen.expr.sizes import ONE, ZERO, Mode, Size, product, static, varies
from ...codegen.gemm.packed.spec import PackedSpec
from ...codegen.gemm.spec import GemmSpec, Matrix
from ...codegen.pointwise.spec import Program
from ...codegen.spec import Tensor
from ..graph.nodes import Node
from ..graph.views import chain_within
from ..graph.walks import upstream
from ..pointwise import moves, resizes
from ..pointwise.growth import is_computable
from ..pointwise.lowering import REDUCING, RULES, merged
from ..pointwise.program import Place, ProgramBuilder
from ..region import Region, TensorTable, in_order, known_shape
from .lowering import lower_gemm, side_of

_MOST_NODES, _LONGEST_LIST = 96, 16
_FLOATS, _CODES = ("float16", "bfloat16", "float32"), ("int32", *CODES)
_BARRED = REDUCING.keys() | resizes.RULES.keys()


def _bits(node: Node) -> int:
    size = DTYPES[node.dtype].bytes if node.dtype in DTYPES else 0
    return 8 * size * product(node.shape or ()).factor


def expression_of(matmul: Node) -> list[Node]:
    """The operators that make its right operand of narrower codes; none if it is not so made."""
    weight = matmul.args[1]
    return expression_behind(weight, product((weight.shape or ())[-2:]).factor, matmul.segment)


def expression_behind(weight: Node, count: int, segment: int) -> list[Node]:
    """Of a tensor that has `count` distinct weights."""
    found: dict[Node, None] = {}
    leaves: set[Node] = set()
    pending = [(weight, True)] * (weight.dtype in _FLOATS)
    for node, is_whole in pending:
        is_free = node.owner is None and node.segment == segment
        joins = is_free and is_computable(node) and node.op not in _BARRED
        # A look-up that is read in part would leave some of its indices unchecked.
        if not joins or len(pending) > 4 * _MOST_NODES or (moves.checks_indices(node) > is_whole):
            leaves.add(node)
        elif node not in found:
            found[node] = None
            cut = node.args[0] if node.op in moves.PARTIAL else None
            pending += ((arg, is_whole and arg is not cut) for arg in node.leaves())
    # Codes have at least a bit for each weight, and with all else they are smaller than those.
    has_codes = any(leaf.dtype in _CODES and _bits(leaf) >= count for leaf in leaves)
    if not has_codes or sum(map(_bits, leaves)) >= count * 8 * DTYPES[str(weight.dtype)].bytes:
        return []
    return in_order(found)


def _is_short_list(node: Node) -> bool:
    is_constant = node.op == "constant" and node.dtype in ("int8", "uint8", "int32", "int64")
    return is_constant and 0 < product(known_shape(node)).at(0) <= _LONGEST_LIST


def with_expressions(region: Region, expressions: Iterable[Node]) -> Region:
    """Lists of shifts or places are compiled in, so that they fold."""
    steps = in_order(expressions)
    held = {arg for node in steps for arg in node.leaves() if _is_short_list(arg)}
    copies = in_order([*region.copies, *steps])
    return Region(region.name, region.core, region.outputs, copies, region.notes, held=held)


class _WeightBuilder(ProgramBuilder):
    def value(self, node: Node, place: Place) -> int:
        # An argument's values may differ from call to call, even if they are constants here.
        if not _is_short_list(node) or self._table.is_argument(node):
            return super().value(node, place)
        index, dtype = flattened(place.at, known_shape(node)), str(node.dtype)
        first, *others = (self.constant(x, dtype) for x in node.value.value.numpy().flat)
        for at, step in enumerate(others, 1):
            first = self.select(guards_for(index - static(at), ONE), step, first)
        return first


def _dense_weight(matmul: Node, inside: Container[Node]) -> Node:
    """What a dense kernel would read through its strides."""
    left, chain = (chain_within(arg, inside) for arg in matmul.args)
    for length in range(len(chain), 0, -1):
        base = chain[length - 1]
        if base in inside and base.dtype == left[-1].dtype in _FLOATS:
            with suppress(Unsupported):
                side_of(matmul, 1, chain[:length])
                return base
    raise Unsupported("its weight is not computed from packed tensors", Cause.OTHER_FORM)


def _groups_of(matrix: Matrix) -> tuple[Size, Size]:
    """How many matrices it stands for, and how far apart those lie."""
    return (matrix.batch[0].extent, matrix.batch[0].stride) if varies(matrix.batch) else (ONE, ZERO)


def _decode(
    builder: ProgramBuilder, weight: Node, matrix: Matrix, sizes: tuple[Size, Size], tensor: int
) -> Program:
    """It stores the matrix as `tensor`, with K innermost."""
    groups, stride = _groups_of(matrix)
    axes = Axis(0, groups * sizes[0]), Axis(1, sizes[1])
    line, depth = map(Index.of, axes)
    group, own = unflattened(line, (groups, sizes[0]))
    outer, inner = (own, depth) if matrix.k_major else (depth, own)
    flat = group * stride + outer * matrix.leading + inner + static(matrix.start or 0)
    value = builder.value(weight, Place(unflattened(flat, known_shape(weight))))
    store = builder.accessing(
        "store", str(weight.dtype), tensor, line * sizes[1] + depth, (), [value]
    )
    steps, accesses = merged(builder.finish(store), list(builder.accesses))
    return Program(axes, (), steps, accesses, tuple(builder.messages))


def as_if_dense(
    region: Region, table: TensorTable, weights: list[Node], lower: Callable[..., GemmSpec]
) -> tuple[GemmSpec, dict[int, Node]]:
    """The region as if its weights were given; and those, by their numbers behind all others."""
    inside = set(region.nodes).difference(weights)
    kept = upstream(inside.intersection(region.outputs), lambda n: inside.intersection(n.leaves()))
    read = {arg for node in kept for arg in node.leaves()}
    whole = replace(region, held=())
    for node in (*whole.inputs(), *region.outputs):
        if node.dtype and (table.is_argument(node) or node in read or not _is_short_list(node)):
            table.enter(node)
    numbered = {table.computed(weight): weight for weight in weights}
    core, copies = ([n for n in part if n in kept] for part in (region.core, region.copies))
    gemm = lower(Region(region.name, core, region.outputs, copies), table)
    operands = (operand.tensor for output in gemm.outputs for operand in output.operands)
    if any(tensor >= min(numbered) for tensor in (gemm.a.tensor, *operands)):
        raise Unsupported("a packed weight is also another operand", Cause.SHARED_VALUE)
    return gemm, numbered


def with_decodes(
    kind: type[PackedSpec],
    region: Region,
    table: TensorTable,
    gemm: GemmSpec,
    weights: dict[int, Node],
) -> PackedSpec:
    given = gemm.tensors[: min(weights)]
    tensors, outputs, decodes, spans = list(given), [], [], list[Size]()
    for output in gemm.outputs:
        matrices = []
        for matrix in output.weights:
            weight, sizes = weights[matrix.tensor], (output.n, gemm.k)
            builder = _WeightBuilder(region, table, RULES)
            decodes.append(_decode(builder, weight, matrix, sizes, len(tensors)))
            spans += (*builder.spans, product(known_shape(weight)))
            groups, _ = _groups_of(matrix)
            batch = (Mode(groups, product(sizes)),) if varies(matrix.batch) else matrix.batch
            matrices.append(Matrix(len(tensors), True, gemm.k, batch))
            tensors.append(Tensor(gemm.a_dtype, (groups * output.n, gemm.k), None))
        outputs.append(replace(output, weights=tuple(matrices)))
    own = tuple(Tensor(tensor.dtype, tensor.shape, at) for at, tensor in enumerate(tensors))
    gemm = replace(gemm, tensors=own, argument_count=len(own), outputs=tuple(outputs))
    spec = kind(given, table.argument_count, gemm, tuple(decodes))
    if any(number >= len(given) for number in spec.packed):
        raise Unsupported("a packed weight reads a value that is no input of its region")
    spec.validate(spans)
    return spec


def lower_packed(region: Region, table: TensorTable) -> PackedSpec:
    nodes = set(region.nodes)
    dense = in_order(_dense_weight(node, nodes) for node in nodes if node.op == "matmul")
    gemm, weights = as_if_dense(region, table, dense, lower_gemm)
    if any(varies(matrix.batch) for matrix in gemm.weights):
        raise Unsupported("a packed weight is one matrix for the whole batch")
    return with_decodes(PackedSpec, region, table, gemm, weights)
