"""Builds the spec of a pointwise or reducing region from its operators."""

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.fast_forms import with_fast_forms
from ...codegen.expr.indices import Axis, Given, Index, flattened
from ...codegen.expr.scalars import Epilogue, EpilogueBuilder, results_of
from ...codegen.expr.sizes import ONE, Size, product
from ...codegen.pointwise.loops import Loops
from ...codegen.pointwise.spec import ACCESSING, Access, PointwiseSpec, Program
from ...codegen.spec import with_readable_symbols
from ..graph.nodes import Graph, Node
from ..region import Region, TensorTable, in_order, known_shape
from . import arithmetic, moves, pools, reductions, resizes, writes
from .program import ProgramBuilder, Stuck, whole_place

REDUCING = reductions.RULES | pools.RULES
RULES = arithmetic.RULES | moves.RULES | resizes.RULES | REDUCING


def _unstorable(node: Node) -> Stuck:
    why = "a value inside the region is also used outside it"
    return Stuck(node, Unsupported(why, Cause.SHARED_VALUE))


def _store_too(program: ProgramBuilder, node: Node) -> int:
    """At a place where the kernel computes it anyway."""
    for place in program.values[node]:
        atoms = (atom for index in place.at for atom in index.atoms())
        if not (place.guards or any(isinstance(atom, Given) for atom in atoms)):
            return program.store(node, place)
    raise _unstorable(node)


def _loops(program: ProgramBuilder, axes: list[Axis]) -> Loops:
    """The result's axes that no reduction varies along, if there are any, become the row."""
    marks = [[Access(None, index) for index in reduced.at] for reduced in program.reduced]
    count = len(program.accesses)
    loops = Loops(
        axes, filter(None, [program.row]), [*program.accesses, *(m for each in marks for m in each)]
    )
    loops.refine(loops.kept)
    if program.row is None:
        return loops
    moved, kept = iter(loops.accesses[count:]), None
    del loops.accesses[count:]
    for reduced in program.reduced:
        own = {axis for _ in reduced.at for axis in next(moved).axes()}
        rest = [axis for axis in loops.kept if axis not in own]
        extents = tuple(axis.extent for axis in rest)
        is_once = product(axis.extent for axis in own) == reduced.results and kept in (None, own)
        if not is_once or (rest and product(extents) != program.row.extent):
            raise Stuck(reduced.node, Unsupported("its results are read in another order"))
        kept = own
    if rest:
        loops.replace({program.row: flattened(list(map(Index.of, rest)), extents)})
        loops.kept, loops.row = [axis for axis in loops.kept if axis not in rest], rest
    loops.refine(loops.row)
    return loops


def merged(steps: Epilogue, accesses: list[Access]) -> tuple[Epilogue, tuple[Access, ...]]:
    """Equal accesses are one, and so are the steps that follow from them."""
    builder, numbers = EpilogueBuilder(), list[int]()
    used: dict[Access, int] = {}
    for step in steps:
        value = step.value
        if step.op in ACCESSING:
            value = used.setdefault(accesses[int(value)], len(used))
        numbers.append(
            builder.add(step.op, step.dtype, *(numbers[a] for a in step.args), value=value)
        )
    return builder.finish(*(numbers[n] for n in results_of(steps))), tuple(used)


def _finished(program: ProgramBuilder, result: Node, outputs: list[Node]) -> Program:
    """It stores the result, which gives the axes, and those of `outputs` that it meets."""
    if result.op == writes.WRITE:
        axes = writes.store(program, result)
    else:
        axes, place = whole_place(known_shape(result))
        program.value(result, place)
    stores = {node: _store_too(program, node) for node in outputs if program.values[node]}
    if result.op != writes.WRITE:
        program.store(result, place)
    loops = _loops(program, [axis for axis in axes if axis.extent != ONE])
    for node, store in stores.items():
        access = loops.accesses[int(program.steps[store].value)]
        if not loops.covers(access.index, product(known_shape(node))):
            raise _unstorable(node)
    loops.coalesce(loops.kept)
    loops.coalesce(loops.row)
    loops.renumber()
    steps = program.finish(*results_of(tuple(program.steps)))
    steps, accesses = merged(with_fast_forms(steps), loops.accesses)
    return Program(tuple(loops.kept), tuple(loops.row), steps, accesses, tuple(program.messages))


def programs_of(region: Region, table: TensorTable) -> PointwiseSpec:
    """Each output that no later one is computed from has one. The symbols are the graph's."""
    programs, spans = list[Program](), dict[Size, None]()
    outputs = in_order(region.outputs)
    while outputs:
        builder = ProgramBuilder(region, table, RULES)
        programs.insert(0, _finished(builder, outputs.pop(), outputs))
        outputs = [node for node in outputs if not builder.values[node]]
        spans |= builder.spans
    if len(programs) > 1 and any(program.row for program in programs):
        raise Unsupported("a reduction shares its launch with no other results")
    written = tuple(
        (table.enter(node), table.stand_in(node.args[0], node.args[0]))
        for node in region.outputs
        if node.op == writes.WRITE
    )
    # An input that is not read may still tell a size.
    for node in region.inputs():
        if node.dtype and any(size.symbols for size in node.shape or ()):
            table.enter(node)
    return PointwiseSpec(
        tuple(table.tensors), table.argument_count, tuple(programs), tuple(spans), written
    )


def lower_pointwise(region: Region, table: TensorTable) -> PointwiseSpec:
    return with_readable_symbols(programs_of(region, table), signed=True)


def lowered_once(region: Region, graph: Graph) -> Region:
    """A model's layers repeat their regions, which then share one spec."""
    specs, key = graph.memo.setdefault("pointwise specs", {}), region.structure(region.inputs())
    if key not in specs:
        specs[key] = region.lowered(lower_pointwise).spec
    region.spec, region.lowering = specs[key], lower_pointwise
    return region


def only_reshapes(spec: PointwiseSpec) -> bool:
    (program,) = spec.programs
    if spec.written or [step.op for step in program.steps] != ["load", "store"]:
        return False
    load, store = program.accesses
    counts = {product(spec.tensors[access.tensor or 0].shape) for access in program.accesses}
    return load.index == store.index and len(counts) == 1 and not load.guards
