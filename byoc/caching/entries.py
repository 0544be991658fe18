"""Describes a registry and its users' functions as data, where that data decides what they do.

A function counts if all that it can reach does: plain values, patterns, other such functions, and
those parts of Python, NumPy, TVM and this package that read nothing but their arguments. So one
that reads a file, the environment, a clock or an object of its own class is refused.
"""

import builtins
import dataclasses
import dis
import enum
import functools
import itertools
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.relax.dpl import DFPattern

from ..compiler.backend import BACKENDS
from ..patterns import BUILT_IN
from ..patterns.entry import PatternRegistryEntry
from ..patterns.graph.nodes import handle
from ..patterns.registry import Backend, Registry
from .store import Uncacheable

_PURE_MODULES = re.compile(
    r"math|_?operator|itertools|_functools|ml_dtypes|numpy\._core\.\w+"
    r"|byoc\.(patterns|codegen)\.(?!registry|plugins|toolchain|tuning).+"
    r"|tvm\.(relax|ir|tirx)(\.(?!backend|frontend|testing).+)?"
)
_PURE_BUILTINS = """abs all any bool bytes callable dict divmod enumerate filter float frozenset
    getattr hasattr int isinstance issubclass iter len list map max min next pow range reversed
    round set slice sorted str sum tuple type zip"""
_PURE = [*(getattr(builtins, name) for name in _PURE_BUILTINS.split()), np.dtype]
_DISPATCHED_BY_NUMPY: Any = type(np.prod)
_REACHES_ANYTHING = {"IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME", "STORE_GLOBAL"}
_OWN_ENTRIES = {entry: number for number, entry in enumerate(BUILT_IN.entries)}


def _is_pure(module: Any) -> bool:
    return isinstance(module, str) and bool(_PURE_MODULES.fullmatch(module))


def _is_known(value: Any) -> bool:
    """Whether it is a class or a native function that versions and its name account for."""
    if any(value is pure for pure in _PURE):
        return True
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    if isinstance(value, type):
        is_error = value.__module__ == "builtins" and issubclass(value, Exception)
        is_number = value.__module__ == "numpy" and issubclass(value, np.generic)
        return is_error or is_number or _is_pure(value.__module__)
    if type(value) is _DISPATCHED_BY_NUMPY:
        return _is_pure(value.__wrapped__.__globals__["__name__"])
    return isinstance(value, types.BuiltinFunctionType) and _is_pure(value.__module__)


def _globals_read(code: types.CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
    """Of a module, only the attribute that the code names."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname in _REACHES_ANYTHING:
            raise Uncacheable(f"{code.co_name} imports, defines a class or sets a global")
        if step.opname == "LOAD_GLOBAL":
            value = scope[step.argval] if step.argval in scope else getattr(builtins, step.argval)
            for following in itertools.islice(steps, at + 1, None):
                names_a_member = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                if not (names_a_member and isinstance(value, types.ModuleType)):
                    break
                value = getattr(value, following.argval)
            yield value
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_read(constant, scope)


class _Describer:
    def __init__(self) -> None:
        # They are saved together, since it matters which of them are one object.
        self.patterns: dict[int, tuple[int, Any]] = {}
        self._functions: dict[Any, int] = {}
        self._depth = 0

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if value is None or value is ... or kind in (bool, int, float, complex, str, bytes, range):
            return repr(value)
        if kind in (tuple, list):
            return [kind.__name__, *map(self, value)]
        if kind in (set, frozenset):
            return [kind.__name__, *sorted(map(self, value), key=repr)]
        if kind is dict:
            return ["dict", *map(self, value.items())]
        if isinstance(value, DFPattern):
            return self.patterns.setdefault(handle(value), (len(self.patterns), value))[0]
        if kind is types.FunctionType:
            self._depth += 1
            data = self._function(value)
            self._depth -= 1
            return data
        if kind is types.CodeType:
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            names = value.co_names, value.co_varnames, value.co_freevars
            return self((value.co_code, value.co_exceptiontable, value.co_consts, *counts, *names))
        if kind is functools.partial:
            return ["partial", self((value.func, value.args, value.keywords))]
        if kind is PatternRegistryEntry:
            if value in _OWN_ENTRIES:
                return ["built in", _OWN_ENTRIES[value]]
            # One that a function only reads builds nothing.
            if value.lower is None and value.backend not in BACKENDS and not self._depth:
                raise Uncacheable(f"the entry {value.name!r} is built by another back end")
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if _is_known(value):
            return [getattr(value, "__module__", ""), value.__name__]
        if isinstance(value, enum.Enum | np.number) and _is_known(kind):
            return [self(kind), repr(value)]
        if dataclasses.is_dataclass(kind) and (_is_known(kind) or kind in (Registry, Backend)):
            return [
                kind.__module__,
                kind.__name__,
                *(self(getattr(value, f.name)) for f in dataclasses.fields(kind)),
            ]
        name = getattr(value, "__name__", None) or f"a {kind.__name__}"
        raise Uncacheable(f"an entry or a veto reads {name}, which a key cannot hold")

    def _function(self, function: Any) -> Any:
        if function in self._functions:
            return ["function", self._functions[function]]
        self._functions[function] = len(self._functions)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        given = function.__name__, function.__defaults__, function.__kwdefaults__, vars(function)
        if _is_pure(module := function.__globals__.get("__name__")):
            code = function.__code__
            return [module, code.co_qualname, code.co_firstlineno, self((cells, *given))]
        read = list(_globals_read(function.__code__, function.__globals__))
        return self((function.__code__, read, cells, *given))


def described(value: Any) -> list[Any]:
    """Raises Uncacheable if two values that act differently could look alike."""
    describer = _Describer()
    data = describer(value)
    patterns = tvm_ffi.Array([pattern for _, pattern in describer.patterns.values()])
    return [data, tvm.ir.save_json(patterns)]
