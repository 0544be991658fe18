"""Replaces a module's regions by calls of code: ours from their specs, others' by `RunCodegen`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import ir, relax

from ..codegen import families, gpu
from ..codegen.errors import ByocError
from ..codegen.family import Settings
from ..codegen.source import together
from ..codegen.spec import Spec, to_json
from ..patterns.graph.nodes import Graph, handle
from ..remainder import in_place, workspaces
from ..remainder.tvm_kernels import cuda_target
from ..rewrites.bodies import rewrite_bodies, with_values
from ..rewrites.retyping import with_inferred_types
from . import blame
from .backend import BACKENDS, is_region, symbol_of
from .options import Options
from .registration import CPU_ENTRY


def _outputs_of(ty: Any) -> Any:
    return list(ty.fields) if isinstance(ty, relax.TupleType) else ty


def _called_directly(
    mod: tvm.IRModule, callee_of: Callable[[str], tuple[str, list[Any]]]
) -> tvm.IRModule:
    """Each call of a region becomes one of a packed function, with its first arguments."""
    regions = {var: symbol_of(f) for var, f in mod.functions_items() if is_region(f)}
    callees = {handle(var): callee_of(symbol) for var, symbol in regions.items()}

    def in_body(graph: Graph) -> Any:
        calls = {
            node: relax.call_dps_packed(
                callee[0], [*callee[1], *node.value.args], _outputs_of(node.ty)
            )
            for node in graph.by_op["call"]
            if (callee := callees.get(handle(node.value.op)))
        }
        return with_values(graph, calls)

    mod = rewrite_bodies(mod, in_body).clone()
    for var in regions:
        del mod[var]
    return mod


def _with_cuda_regions(
    mod: tvm.IRModule, specs: Mapping[str, Spec], each: Sequence[Settings]
) -> tvm.IRModule:
    """What `RunCodegen` does, but also in private functions and in those that call themselves."""
    if not any(map(is_region, mod.functions.values())):
        return mod
    mod = _called_directly(mod, lambda symbol: (symbol, []))
    code = together([families.generate(specs, settings) for settings in each]).link_job().run()
    earlier = mod.attrs.get("external_mods", [])
    library = tvm.runtime.load_static_library(str(code), sorted(specs))
    mod = workspaces.noted(in_place.noted(mod, specs), specs)
    return mod.with_attr("external_mods", [*earlier, library])


def with_cpu_regions(mod: tvm.IRModule, specs: Mapping[str, Spec]) -> tvm.IRModule:
    """Each region becomes a call that evaluates its spec with NumPy."""
    for spec in specs.values():
        families.family_of(spec)
    texts = {symbol: to_json(spec) for symbol, spec in specs.items()}
    mod = _called_directly(mod, lambda symbol: (CPU_ENTRY, [ir.StringImm(texts[symbol])]))
    return in_place.noted(mod, {texts[symbol]: spec for symbol, spec in specs.items()})


def _with_others_regions(mod: tvm.IRModule, names: list[str], arch: str) -> tvm.IRModule:
    """A back end finds the target among its options, and as TVM's current one."""
    with tvm.target.Target("llvm") if arch == "cpu" else cuda_target(arch):
        run_codegen = relax.transform.RunCodegen({name: {"target": arch} for name in names})
        return run_codegen(with_inferred_types(mod))


def linked(mod: tvm.IRModule, specs: Mapping[str, Spec], options: Options) -> tvm.IRModule:
    """With no `Codegen` function left. `specs` are those of our regions, by their names."""
    given = {str(f.attrs["Codegen"]) for f in mod.functions.values() if "Codegen" in f.attrs}
    others = sorted(given.difference(BACKENDS))
    for name in others:
        if tvm.get_global_func(f"relax.ext.{name}", allow_missing=True) is None:
            raise ByocError(f"the module has regions for {name}, but relax.ext.{name} is missing")
        if len(gpu.archs_in(options.arch)) > 1:
            raise ByocError(f"the module has regions for {name}, which builds for one architecture")
    with blame.named(mod, f"a back end failed on its regions: {', '.join(others or BACKENDS)}"):
        if options.arch == "cpu":
            mod = with_cpu_regions(mod, specs)
        else:
            mod = _with_cuda_regions(mod, specs, options.each_settings())
        return _with_others_regions(mod, others, options.arch) if others else mod
