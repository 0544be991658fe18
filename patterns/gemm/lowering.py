"""Builds the spec of a region of matmuls from its operators."""

import functools
from collections.abc import Container
from typing import NamedTuple

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.dtypes import DTYPES, FP8
from ...codegen.expr.scalars import Epilogue
from ...codegen.expr.sizes import (
    ONE,
    ZERO,
    Layout,
    Mode,
    Modes,
    Shape,
    Size,
    coalesce,
    product,
    varies,
)
from ...codegen.gemm.spec import GemmSpec, Matrix, Operand, Output
from ...codegen.spec import with_readable_symbols
from ..graph.elementwise import lower_epilogue
from ..graph.nodes import Node
from ..graph.views import chain_within, layout_of
from ..graph.walks import upstream
from ..region import Region, TensorTable, in_order, known_dtype, known_shape
from .halves import halves_of

# Casts that a kernel can skip, since its tensor cores give the wide product from narrow operands.
_SKIPPED_CASTS = {
    *((narrow, wide) for narrow in FP8 for wide in ("float16", "bfloat16")),
    ("float16", "float32"),
    ("bfloat16", "float32"),
    ("int8", "int32"),
    ("uint8", "int32"),
}


class Side(NamedTuple):
    """A matmul's operand: its modes along the batch, along M or N, and along K."""

    base: Node
    batch: Modes
    extent: Modes
    depth: Modes
    start: int | None = None


def _extent(modes: Modes) -> Size:
    return product(mode.extent for mode in modes)


def side_of(matmul: Node, position: int, chain: list[Node]) -> Side:
    """Operand `position` as read from the end of `chain`; raises Unsupported if no kernel can."""
    left, right, result = map(known_shape, (*matmul.args, matmul))
    batch = result[: len(result) - (len(left) > 1) - (len(right) > 1)]
    for link in chain[:-1]:
        cast = (link.args[0].dtype, link.dtype)
        if link.op == "astype" and cast[0] != cast[1] and cast not in _SKIPPED_CASTS:
            raise Unsupported(f"no kernel casts {cast[0]} to {cast[1]} in front of a matmul")
    if (modes := _side_modes(layout_of(chain), position, batch)) is None:
        raise Unsupported(f"{chain[0].name} is contiguous along neither of its last two axes")
    return Side(chain[-1], *modes)


@functools.lru_cache(maxsize=1024)  # a model's layers repeat their operands
def _side_modes(layout: Layout, position: int, batch: Shape) -> tuple[Modes, Modes, Modes] | None:
    if len(layout.shape) == 1:
        layout = layout.reshape((*layout.shape, ONE) if position else (ONE, *layout.shape))
    *outer, rows, columns = layout.broadcast(batch + layout.shape[-2:]).axes()
    extent, depth = (columns, rows) if position else (rows, columns)
    strides = [mode.stride for mode in (*extent, *depth)]
    strided_twice = len(strides) == 2 and ONE not in strides
    if len(extent) > 1 or len(depth) > 1 or ZERO in strides or strided_twice:
        return None
    return coalesce(mode for axis in outer for mode in axis), extent, depth


def _matrix(side: Side, table: TensorTable) -> Matrix:
    k_major = side.depth[0].stride == ONE if side.depth else True
    if not side.depth and side.extent and side.extent[0].stride == ONE:
        k_major = False
    lines, line = (side.extent, side.depth) if k_major else (side.depth, side.extent)
    # A single line needs no stride, so it gets one that TMA takes.
    leading = lines[0].stride if lines else _extent(line) * Size(16)
    return Matrix(table.number(side.base), k_major, leading, side.batch, side.start)


def _columns(side: Side, first: int, width: Size) -> Side:
    """A part of a weight."""
    (stride,) = (mode.stride for mode in side.extent)
    start = first * stride.factor
    if stride.symbols or start * DTYPES[known_dtype(side.base)].bytes % 16:
        raise Unsupported("the second half of the weight may start off 16-byte alignment")
    return side._replace(extent=(Mode(width, stride),), start=start or None)


def operand_modes(layout: Layout, n: Size) -> tuple[bool, Modes]:
    """Whether an operand varies along N, and its modes along the rows of the whole batch."""
    total = product(layout.shape)
    row_count = total.over(n)
    assert row_count is not None
    rows, columns = layout.reshape((row_count, n)).axes()
    if len(columns) > 1 or (columns and columns[0].stride not in (ZERO, ONE)):
        raise Unsupported("an operand is neither contiguous nor constant along the product's rows")
    return varies(columns), rows if varies(rows) else ()


class OperandList:
    """Numbers the tensors that elementwise steps read, along rows of `n` elements."""

    def __init__(self, table: TensorTable, n: Size) -> None:
        self._table, self._n = table, n
        self._numbers: dict[Operand, int] = {}

    def read(self, base: Node, layout: Layout) -> int:
        return self._number(Operand(self._table.number(base), *operand_modes(layout, self._n)))

    def read_part(self, vector: Node, start: int) -> int:
        if start * DTYPES[known_dtype(vector)].bytes % 16:
            raise Unsupported("the second half of the bias starts off 16-byte alignment")
        return self._number(Operand(self._table.number(vector), True, (), start or None))

    def _number(self, operand: Operand) -> int:
        return self._numbers.setdefault(operand, len(self._numbers))

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(self._numbers)


def steps_after(anchor: Node, region: Region) -> list[Node]:
    """What follows the region's one anchor, in order, up to the last of its outputs."""
    dependent = {anchor}
    for node in region.nodes:
        if not dependent.isdisjoint(node.leaves()):
            dependent.add(node)
    results = [output for output in region.outputs if output in dependent]
    cone = _cone(region.outputs[-1], dependent)
    if results != region.outputs[-1:] or len(cone) != len(dependent):
        raise Unsupported("a value inside the region is also used outside it", Cause.SHARED_VALUE)
    return cone[1:]


def _check_types(matmul: Node, left: Node, right: Node) -> None:
    kinds = {DTYPES[known_dtype(node)].computes_as for node in (left, right, matmul)}
    if len(kinds) > 1:
        raise Unsupported(
            f"no kernel multiplies {left.dtype} by {right.dtype} to {matmul.dtype}", Cause.DTYPE
        )


def _cone(output: Node, dependent: Container[Node]) -> list[Node]:
    reached = upstream([output], lambda node: node.args if node in dependent else [])
    return in_order(node for node in reached if node in dependent)


def _lower_output(
    cone: list[Node], rights: dict[Node, Side], inside: Container[Node], table: TensorTable
) -> tuple[Output, Epilogue]:
    products = [node for node in cone if node in rights]
    weights, steps = [rights[node] for node in products], [s for s in cone if s not in rights]
    halves = halves_of(products[0]) if len(products) == 1 else None
    biases = []
    if halves and set(halves.columns).issubset(cone):
        if halves.bias in inside:
            raise Unsupported("the bias of a product's halves must come from outside the region")
        biases = [(halves.bias, first) for first in halves.columns.values() if halves.bias]
        weights = [_columns(weights[0], first, halves.width) for first in halves.columns.values()]
        products = list(halves.columns)
        steps = [step for step in steps if step not in (*halves.trunk, *products)]
    n = _extent(weights[0].extent)
    if any(_extent(weight.extent) != n for weight in weights):
        raise Unsupported("the two products of a gated GEMM differ in shape")
    matrices = tuple(_matrix(weight, table) for weight in weights)
    reads = OperandList(table, n)
    numbers = [reads.read_part(*bias) for bias in biases]
    epilogue = lower_epilogue(products, steps, inside, reads.read, biases=numbers)
    return Output(table.number(cone[-1]), n, matrices, reads.operands), epilogue


def lower_gemm(region: Region, table: TensorTable) -> GemmSpec:
    nodes = region.nodes
    inside = set(nodes)
    dependent: set[Node] = set()
    sides: dict[Node, tuple[Side, Side]] = {}
    for node in nodes:
        follows = any(arg in dependent for arg in node.leaves())
        if node.op == "matmul":
            if follows:
                raise Unsupported("one matmul of the region feeds another")
            left, right = (side_of(node, i, chain_within(node.args[i], inside)) for i in (0, 1))
            _check_types(node, left.base, right.base)
            sides[node] = left, right
        if follows or node.op == "matmul":
            dependent.add(node)
    cones = [_cone(output, dependent) for output in region.outputs]
    if not all(cones) or sorted(n.index for c in cones for n in c) != sorted(
        n.index for n in dependent
    ):
        raise Unsupported("a value inside the region is also used outside it", Cause.SHARED_VALUE)
    a = next(iter(sides.values()))[0]
    if any(left != a for left, _ in sides.values()):
        raise Unsupported("the matmuls of one region must share their left operand")

    # Against one shared matrix, a batch is just more rows.
    rows = coalesce((*a.batch, *a.extent))
    folds = len(rows) == 1 and rows[0].stride != ZERO and [m.stride for m in a.depth] in ([], [ONE])
    if folds and not any(varies(right.batch) for _, right in sides.values()):
        a = a._replace(batch=(), extent=rows)
        sides = {node: (a, right._replace(batch=())) for node, (_, right) in sides.items()}
    a_matrix = _matrix(a, table)
    rights = {node: right for node, (_, right) in sides.items()}
    lowered = [_lower_output(cone, rights, inside, table) for cone in cones]
    if len({epilogue for _, epilogue in lowered}) > 1:
        raise Unsupported("the outputs have different epilogues")
    # Relax lets a matmul through whose two inner sizes it cannot compare.
    depths = dict.fromkeys(_extent(side.depth) for pair in sides.values() for side in pair)
    k, *others = sorted(depths, key=lambda size: size.degree)
    spec = GemmSpec(
        tuple(table.tensors),
        table.argument_count,
        _extent(a.batch),
        _extent(a.extent),
        k,
        a_matrix,
        tuple(output for output, _ in lowered),
        lowered[0][1],
        tuple((k, other) for other in others),
    )
    spec.validate()
    return with_readable_symbols(spec)
