"""Builds Relax modules from Python functions, and reads partitions back."""

import tvm
from tvm import relax

import byoc
from byoc.codegen import families
from byoc.codegen.pointwise.spec import PointwiseSpec
from byoc.compiler import backend, linking, pipeline
from byoc.compiler.options import Options
from byoc.remainder import tvm_kernels
from byoc.runner import flattened
from examples.models.functions import let, module

__all__ = ["let", "module"]


def operators(function):
    """The names of the operators that a function calls itself or in nested bodies."""
    found = []

    def visit(expr):
        if isinstance(expr, tvm.ir.Call) and isinstance(expr.op, tvm.ir.Op):
            found.append(expr.op.name.removeprefix("relax."))

    relax.analysis.post_order_visit(function, visit)
    return found


def plain_tvm(mod):
    """`main` on arrays, as TVM alone builds it. LLVM would take seconds to optimise it."""
    built = tvm.compile(mod, tvm.target.Target({"kind": "llvm", "opt-level": 0}))
    function = relax.VirtualMachine(built, tvm.cpu())["main"]
    return lambda *arrays: flattened(function(*map(tvm.runtime.tensor, arrays)))


def cuda_of(mod, arch="sm_80"):
    def sources(built):
        own = [built.inspect_source()] if built.kind == "cuda" else []
        return own + [source for child in built.imports for source in sources(child)]

    return "".join(sources(tvm_kernels.build(mod, arch).mod))


def only_spec(mod):
    """Pointwise regions around another one do not count."""
    specs = pipeline.partitioned(mod, Options()).specs().values()
    (spec,) = [spec for spec in specs if not isinstance(spec, PointwiseSpec)] or specs
    return spec


def source_of(mod, arch, **options):
    options = Options(arch, **options)
    return families.generate(pipeline.partitioned(mod, options).specs(), options.settings())


def beside_regions(mod):
    """What is left for TVM to build, with calls of NumPy in place of the regions."""
    parts = pipeline.partitioned(mod, Options())
    return linking.with_cpu_regions(pipeline.prepared(parts), parts.specs())


def check_specs(mod):
    """`RunCodegen` lowers a stored region again, and must come to the spec of the partition."""
    parts = pipeline.partitioned(mod, Options())
    for symbol, spec in parts.specs().items():
        again = backend.spec_of(parts.mod[symbol], parts.rules)
        assert again == spec


def checked_partition(mod, patterns=None, **options):
    """Partition, and assert what every partition promises."""

    def run(given):
        if patterns is None:
            return byoc.partition_for_cutlass(given, **options)
        return byoc.partition(given, patterns, **options)

    before = tvm.ir.save_json(mod)
    parts = run(mod)
    assert tvm.ir.save_json(mod) == before
    relax.analysis.well_formed(parts)
    tvm.ir.assert_structural_equal(run(parts), parts)
    return parts
