"""Compares a build with what TVM alone computes on the CPU: region by region, then as a whole."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
from tvm import relax

from ..codegen.errors import ByocError
from ..codegen.spec import to_json
from ..frontends.dtypes import with_float_dtype
from ..remainder import tvm_kernels
from ..runner import Runner, flattened
from . import backend
from .partitioner import Partition
from .registration import CPU_ENTRY

_NARROW = ("float16", "bfloat16")
_FP32_TOLERANCE, _TF32_TOLERANCE = 1e-4, 4e-3
_ROUNDINGS = 4  # a 16-bit result may be off by this many
_ONE_ELEMENT_OVER_ALL = 16


def _distance(got: np.ndarray, wanted: np.ndarray) -> float:
    """Relative, in the Euclidean norm; one element far off counts even in a large tensor."""
    if got.shape != wanted.shape:
        return np.inf
    ours, theirs = (x.astype(np.float64).ravel() for x in (got, wanted))
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    error, size = np.abs(ours[finite] - theirs[finite]), np.abs(theirs[finite])
    if not error.any():
        return 0.0
    if "float" not in str(got.dtype) or not size.any() or not np.isfinite(error).all():
        return np.inf
    typical = np.sqrt(np.mean(size**2))
    worst = np.max(error / (size + typical)) / _ONE_ELEMENT_OVER_ALL
    return float(max(np.sqrt(np.mean(error**2)) / typical, worst))


def _as_main(mod: tvm.IRModule, function: str) -> tvm.IRModule:
    """With a copy of the function as `main`, unless some function needs the one that is there."""
    mod = mod.clone()
    callees = (
        relax.analysis.all_global_vars(f)
        for f in mod.functions.values()
        if isinstance(f, relax.Function)
    )
    if any(callee.name_hint == "main" for called in callees for callee in called):
        raise ByocError("only main can be converted, and the module calls its main")
    if "main" in mod:
        del mod[mod.get_global_var("main")]
    mod["main"] = relax.utils.copy_with_new_vars(mod[function]).with_attr("global_symbol", "main")
    return mod


class _Reference:
    """A function as TVM computes it, and the same in fp32 for results that round less than that."""

    def __init__(self, mod: tvm.IRModule, function: str, allow_tf32: bool) -> None:
        self._mod, self._function = mod, function
        self._least_tolerance = _TF32_TOLERANCE if allow_tf32 else _FP32_TOLERANCE
        self._as_written = self._built(mod, function)

    @staticmethod
    def _built(mod: tvm.IRModule, function: str) -> Any:
        return relax.VirtualMachine(tvm_kernels.build(mod, "cpu"), tvm.cpu())[function]

    @functools.cached_property
    def _widened(self) -> tuple[Any, list[Any]]:
        """Raises if the function has no form in fp32."""
        mod = self._mod
        if self._function != "main":
            mod = _as_main(mod, self._function)
        wide = with_float_dtype(mod, "float32")
        return self._built(wide, "main"), [param.ty for param in wide["main"].params]

    def _tolerance(self, arrays: Sequence[Any]) -> float:
        dtypes = {str(array.dtype) for array in arrays if isinstance(array, np.ndarray)}
        narrow = [name for name in dtypes if name in _NARROW or name.startswith("float8")]
        roundings = [_ROUNDINGS * float(ml_dtypes.finfo(name).eps) for name in narrow]
        return max([self._least_tolerance, *roundings])

    def excess(self, inputs: Sequence[Any], got: Sequence[np.ndarray]) -> str | None:
        """How far `got` is off, if rounding does not explain it."""

        def call(function: Any, args: Sequence[Any]) -> list[np.ndarray]:
            tensors = (tvm.runtime.tensor(x) if isinstance(x, np.ndarray) else x for x in args)
            return flattened(function(*tensors))

        def distance(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> float:
            return max(map(_distance, a, b), default=0.0)

        tolerance, wanted = self._tolerance([*inputs, *got]), call(self._as_written, inputs)
        if (found := distance(got, wanted)) <= tolerance:
            return None
        try:
            function, types = self._widened
        except ByocError as error:
            return f"{found:.1e}, which may be TVM's own rounding: it has no fp32 form ({error})"
        wide = [
            x.astype(str(ty.dtype)) if isinstance(x, np.ndarray) else x
            for x, ty in zip(inputs, types, strict=True)
        ]
        exact = call(function, wide)
        if distance(got, exact) <= tolerance + 2 * min(distance(wanted, exact), 1.0):
            return None
        return f"{found:.1e}"


class Checked(NamedTuple):
    results: list[np.ndarray]
    region_calls: int


def _operators_of(region: Any) -> tvm.IRModule:
    plain = backend.composite_of(region).without_attr("Composite")
    return tvm.IRModule({"main": plain.with_attr("global_symbol", "main")})


def run_checked(
    mod: tvm.IRModule,
    parts: Partition,
    runner: Runner,
    inputs: Sequence[np.ndarray],
    function: str = "main",
    allow_tf32: bool = False,
) -> Checked:
    """Runs the build of `mod`'s `parts`, and raises at the first region that differs."""
    specs = parts.specs()
    if any("communicates" in spec.effects() for spec in specs.values()):
        raise ByocError("a model with collectives cannot be checked, since TVM has none")
    if any("Codegen" in given.attrs for given in mod.functions.values()):
        raise ByocError("a model that is already partitioned cannot be checked")
    functions = parts.mod.functions.values()
    regions = {backend.symbol_of(f): f for f in functions if "Codegen" in f.attrs}
    references = functools.cache(
        lambda name: _Reference(_operators_of(regions[name]), "main", allow_tf32)
    )
    by_text = {to_json(spec): name for name, spec in specs.items()}
    calls: list[str] = []
    differences: list[str] = []
    given: list[Any] = []

    def around_call(_callee: Any, name: str, before: bool, _returned: Any, *args: Any) -> None:
        if name == CPU_ENTRY:
            name, args = by_text[str(args[0])], args[1:]
        if name not in regions or differences:
            return
        count = len(regions[name].params)
        if before:
            # A region may write its result over an input.
            given[:] = (arg.numpy() if hasattr(arg, "numpy") else arg for arg in args[:count])
            return
        calls.append(name)
        got = flattened(args[count:])
        if (excess := references(name).excess(given, got)) is not None:
            problem = specs[name].describe() if name in specs else backend.pattern_of(regions[name])
            differences.append(
                f"{name} ({problem}), the region in call {len(calls)}, differs from TVM by {excess}"
            )

    runner.vm.set_instrument(around_call)
    results = runner(*inputs, function=function)
    if differences:
        raise ByocError(differences[0])
    if (excess := _Reference(mod, function, allow_tf32).excess(inputs, results)) is not None:
        raise ByocError(f"every region agrees with TVM, but the result differs by {excess}")
    return Checked(results, len(calls))
