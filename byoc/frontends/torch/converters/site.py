"""The table of converters, and what one sees of the call that it converts."""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.relax import op

from ....codegen.errors import Unsupported
from ...building import Emitter, is_one, is_tensor, shape_of
from ..sizes import SYMBOLIC, Sizes, as_number, expression

Build = Callable[..., Any]
_NUMBERS = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_FP8 = "float8_e4m3fn float8_e5m2"
_DTYPES = {getattr(torch, name): name for name in (*_NUMBERS.split(), *_FP8.split())}
_ON_FLOATS: dict[str, Build] = {
    "Add": operator.add, "Mul": operator.mul, "IntTrueDiv": op.divide, "FloatTrueDiv": op.divide,
    "Pow": op.power, "FloatPow": op.power, "Min": op.minimum, "Max": op.maximum,
}  # fmt: skip


def dtype_name(dtype: Any) -> str:
    """TVM's name for a dtype of PyTorch's."""
    if dtype not in _DTYPES:
        raise Unsupported(f"no kernel computes with {dtype}")
    return _DTYPES[dtype]


def constant(tensor: Any) -> Any:
    dtype, flat = dtype_name(tensor.dtype), tensor.detach().cpu().reshape(-1)
    # NumPy has no bf16 that PyTorch knows of, so the data crosses as bytes.
    data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return relax.const(data.view(dtype).reshape(tuple(tensor.shape)), dtype)


@dataclass(frozen=True)
class Call:
    """One call of an operator, with fake tensors as its arguments and its result.

    `used` has the numbers of the results that something reads. A result is `smoothed` if only
    functions read it in which its last bit makes no difference.
    """

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    used: Container[int]
    smoothed: bool


class Site(Emitter):
    """The place of a call in the Relax function, and the type that its result must have."""

    def __init__(self, builder: Any, sizes: Sizes, call: Call, beside_pytorch: bool) -> None:
        super().__init__(builder)
        self.sizes, self.call = sizes, call
        self._beside_pytorch = beside_pytorch
        self._first = pytree.tree_leaves(call.result)[0]

    @property
    def name(self) -> str:
        """The operator's, without namespace and overload."""
        return self.call.operator.overloadpacket.__name__

    @property
    def dtype(self) -> str:
        return dtype_name(self._first.dtype)

    @property
    def wide_dtype(self) -> str:
        """What PyTorch computes the result in."""
        return "float32" if self.dtype in ("float16", "bfloat16") else self.dtype

    @functools.cached_property
    def shape(self) -> list[Any]:
        return list(map(self.sizes, self._first.shape))

    def prefer_pytorch(self, reason: str) -> None:
        """Leaves the call to PyTorch, unless the model is a file and so has none."""
        if self._beside_pytorch:
            raise Unsupported(reason)

    def conformed(self, value: Any, shape: Sequence[Any]) -> Any:
        """With the sizes of `shape` along its long axes, which PyTorch knows to be equal.

        TVM cannot always prove that, and then gives what is computed from both no shape.
        """
        if not is_tensor(value):
            return value
        pairs = zip(shape_of(value)[::-1], shape[::-1], strict=False)
        return self.reshape(value, [1 if is_one(own) else size for own, size in pairs][::-1])

    def cast(self, value: Any) -> Any:
        return self.typed(value, self.dtype)

    def typed(self, value: Any, dtype: str) -> Any:
        """A tensor, number or symbolic scalar as a tensor of `dtype`, converted as by PyTorch."""
        if isinstance(value, complex):
            raise Unsupported("no kernel computes with complex numbers")
        if isinstance(value, torch.SymFloat):
            value = self._float(expression(value))
        elif isinstance(value, SYMBOLIC):
            value = self.sizes(value + 0 if isinstance(value, torch.SymBool) else value)
        if is_tensor(value) and "float" in (source := str(value.ty.dtype)):
            if dtype == "bool":
                return self.emit(op.not_equal(value, self.typed(0, source)))
            if dtype in ("uint8", "int8", "int16"):
                value = self.typed(value, "int64")  # from which a value too large wraps
        return super().typed(value, dtype)

    def _float(self, value: Any) -> Any:
        if not value.free_symbols:
            return self.typed(as_number(value), "float64")
        if value.is_integer or value.is_Symbol:
            return self.typed(self.sizes(value), "float64")
        kind, args = type(value).__name__, list(map(self._float, value.args))
        if kind == "OpaqueUnaryFn_sqrt":
            return self.emit(op.sqrt(*args))
        if kind != "ToFloat" and kind not in _ON_FLOATS:
            raise Unsupported(f"TVM has no number like {value}")
        return self.emit(functools.reduce(_ON_FLOATS.get(kind, operator.add), args))


def _takes_all(*_: Any, **__: Any) -> None:
    pass


@dataclass(frozen=True)
class Converter:
    """`validate` raises Unsupported for a call that `build` cannot express.

    It takes the `Call` and the operator's own arguments as fake tensors. `build` takes a `Site`
    and the same arguments as Relax values.
    """

    build: Build
    validate: Callable[..., None]


CONVERTERS: dict[Any, Converter] = {}
# By name, since such an operator exists only in some versions, or once its library is imported.
_OF_LIBRARIES: dict[str, Converter] = {}


def converter_of(operator: Any) -> Converter | None:
    return CONVERTERS.get(operator) or _OF_LIBRARIES.get(operator.name())


def converts(names: str, validate: Callable[..., None] = _takes_all) -> Callable[[Build], Build]:
    """Registers a converter. A name is `[prims.]operator[.overload]`, or `library::operator`."""

    def register(build: Build) -> Build:
        for name in names.split():
            if "::" in name:
                _OF_LIBRARIES[name] = Converter(build, validate)
                continue
            path = name.split(".")
            namespace, packet, overload = [*["aten"] * (path[0] != "prims"), *path, "default"][:3]
            target = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
            CONVERTERS[target] = Converter(build, validate)
        return build

    return register
