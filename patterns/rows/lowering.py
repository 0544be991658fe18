"""Builds the spec of a region around one norm from its operators."""

from collections.abc import Container

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.sizes import Size, product
from ...codegen.rows.spec import NormSpec, Stage
from ...codegen.spec import with_readable_symbols
from ..gemm.lowering import OperandList, steps_after
from ..graph.elementwise import lower_epilogue, lower_prologue
from ..graph.nodes import Node
from ..graph.views import RESHAPES
from ..region import Region, TensorTable, known_shape

LAYER_NORM, RMS_NORM = "nn.layer_norm", "nn.rms_norm"
ARGUMENTS = {LAYER_NORM: ("data", "gamma", "beta"), RMS_NORM: ("data", "weight")}


def widens(node: Node) -> bool:
    """Whether it is a cast from a 16-bit float to fp32, which changes no value."""
    return (
        node.op == "astype"
        and node.dtype == "float32"
        and node.args[0].dtype in ("float16", "bfloat16")
    )


def width_of(norm: Node) -> Size:
    shape = known_shape(norm)
    axes = [int(axis) % len(shape) for axis in norm.attrs.axes]
    if not axes or axes != list(range(len(shape) - len(axes), len(shape))):
        raise Unsupported("a norm's axes must be the last ones, in order", Cause.AXES)
    return product(shape[axes[0] :])


def source_of(norm: Node, inside: Container[Node]) -> Node:
    """The earliest node that holds the very values that are normalised, in their order."""
    node = norm.args[0]
    while node in inside and (widens(node) or node.op in RESHAPES):
        node = node.args[0]
    return node


def affine(norm: Node) -> list[Node | None]:
    """Its scale, and its shift if it may have one; None for one that is off."""
    flags = (norm.attrs.scale, norm.attrs.center) if norm.op == LAYER_NORM else (True,)
    return [arg if is_on else None for arg, is_on in zip(norm.args[1:], flags, strict=True)]


def lower_norm(region: Region, table: TensorTable) -> NormSpec:
    inside = set(region.nodes)
    norm = next(node for node in region.core if node.op in ARGUMENTS)
    width, source = width_of(norm), source_of(norm, inside)
    rows = product(known_shape(norm)[: -len(norm.attrs.axes)])
    steps, (*kept, result) = steps_after(norm, region), region.outputs
    if kept not in ([], [source]):
        raise Unsupported("a value inside the region is also used outside it", Cause.SHARED_VALUE)
    if product(known_shape(source)) != rows * width:
        raise Unsupported(
            "a reshape cannot be shown to keep the number of elements", Cause.SYMBOLIC_SIZE
        )

    before, after = OperandList(table, width), OperandList(table, width)
    prologue = lower_prologue(source, inside, before.read)
    epilogue = lower_epilogue([norm], steps, inside, after.read, *affine(norm))
    stages = (
        Stage(prologue, before.operands, table.number(source) if kept else None),
        Stage(epilogue, after.operands, table.number(result)),
    )
    centred, epsilon = norm.op == LAYER_NORM, float(norm.attrs.epsilon)
    spec = NormSpec(
        tuple(table.tensors), table.argument_count, rows, width, centred, epsilon, *stages
    )
    spec.validate()
    return with_readable_symbols(spec)
