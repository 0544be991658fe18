"""From `Codegen` functions to specs and modules: the back end that `RunCodegen` calls."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import ir, relax

from .codegen import families, gpu
from .codegen.errors import ByocError, Unsupported
from .codegen.spec import Spec, Tensor, to_json
from .codegen.tuning.records import Records
from .patterns.graph import Graph, handle
from .patterns.region import LOWERINGS, Region, lower
from .registration import CPU_ENTRY


def is_region(function: Any) -> bool:
    """Whether it is a `Codegen` function of one of this package's back ends."""
    return isinstance(function, relax.Function) and function.attrs.get("Codegen") in LOWERINGS


def composite_of(region: Any) -> Any:
    """The function inside a `Codegen` function that holds its operators."""
    (scope,) = Graph(region.body).by_op["scope"]
    return scope.value


def spec_of(function: Any) -> Spec:
    """The spec of a `Codegen` function, from the operators of the composite inside it."""
    outer = Graph(function.body)
    calls = [node for node in outer.nodes if node.op not in ("scope", "alias")]
    try:
        if len(calls) != 1 or calls[0].op != "call" or calls[0].args[-1].op != "scope":
            raise Unsupported("it must call exactly one composite function; do not merge them")
        *args, callee = calls[0].args
        graph = Graph(callee.value.body)
        result = graph.node(graph.body.body)
        while result.op == "alias":
            result = result.args[0]
        outputs = list(result.args) if result.op == "tuple" else [result]
        core = [
            n for n in graph.nodes if n.op != "tuple" and n.index <= max(o.index for o in outputs)
        ]
        region = Region(str(function.attrs["Codegen"]), core, outputs)
        spec = lower(region, [graph.node(param) for param in callee.value.params])
    except Unsupported as reason:
        raise ByocError(f"cannot compile {function.attrs['global_symbol']}: {reason}") from None

    # The entry point takes the outer function's parameters, which need not be the composite's.
    positions = {handle(param): number for number, param in enumerate(function.params)}

    def outside(tensor: Tensor) -> Tensor:
        if tensor.argument is None:
            return tensor
        if tensor.argument >= len(args):
            return replace(tensor, argument=tensor.argument - len(args) + len(positions))
        arg = args[tensor.argument]
        if arg.op == "constant":
            return replace(tensor, argument=None, data=arg.value.value.numpy().tobytes())
        return replace(tensor, argument=positions[handle(arg.var)])

    tensors = tuple(map(outside, spec.tensors))
    return replace(spec, tensors=tensors, argument_count=len(positions) + len(outputs))


def specs_of(functions: Iterable[Any]) -> dict[str, Spec]:
    """The specs of the regions among `functions`, by their entry points' names."""
    found = {str(f.attrs["global_symbol"]): spec_of(f) for f in functions if is_region(f)}
    return dict(sorted(found.items()))


def _requested_arch(options: Mapping[str, Any]) -> str:
    """The option `arch` or stock TVM's `sm`; else the current target's, this GPU's, or Hopper."""
    target = tvm.target.Target.current(allow_none=True)
    if named := options.get("arch") or options.get("sm"):
        return gpu.canonical_arch(str(named))
    # A bare "cuda" target means sm_50, which nobody asked for.
    if target is not None and target.kind.name == "cuda" and target.attrs["arch"] != "sm_50":
        return gpu.canonical_arch(str(target.attrs["arch"]))
    card = gpu.local_gpu()
    return card.arch if card else gpu.HOPPER


def run_codegen(functions: Iterable[Any], options: Mapping[str, Any], _constants: Any) -> list[Any]:
    """`relax.ext.cutlass` and `relax.ext.nccl`. Options are `arch`, `allow_tf32` and `records`."""
    arch = _requested_arch(options)
    tuned = Records(options.get("records")).lookup_for(arch)
    specs = specs_of(functions)
    library = families.generate(
        specs, families.Options(arch, bool(options.get("allow_tf32")), tuned)
    )
    return [tvm.runtime.load_static_library(str(library.link_job().run()), list(specs))]


def with_cpu_regions(mod: tvm.IRModule) -> tvm.IRModule:
    """Each region's body becomes a call that evaluates its spec with NumPy."""
    mod = mod.clone()
    for var, function in mod.functions_items():
        if is_region(function):
            builder = relax.BlockBuilder()
            returned = function.ret_ty
            out = list(returned.fields) if isinstance(returned, relax.TupleType) else returned
            arguments = [ir.StringImm(to_json(spec_of(function))), *function.params]
            call = relax.call_dps_packed(CPU_ENTRY, arguments, out)
            mod[var] = builder.normalize(relax.Function(function.params, call, returned))
    return mod
