"""The arguments and the sizes in a graph as JSON. Reading them evaluates no text."""

import functools
import importlib
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy import functions as integers

from ....caching.store import Uncacheable

# What their functions do follows from the versions, their arguments and the modes in a key.
_MODULES = {
    "_operator", "math", "torch", "torch._C", "torch._C._fft", "torch._C._linalg", "torch._C._nn",
    "torch._C._special", "torch.amp.autocast_mode", "torch.functional", "torch.nn.functional",
}  # fmt: skip
_SINGLE = {"...": ..., "getattr": getattr, "size": torch.Tensor.size}
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_SEQUENCES = {"list": list, "tuple": tuple, "Size": torch.Size}
_FACTS = ("integer", "real", "positive", "nonnegative")
_IN_SYMPY = "Add Mul Pow Mod Min Max Abs And Or Not Eq Ne Lt Le Gt Ge floor ceiling"
_SIZE_OPERATORS = {name: getattr(sympy, name) for name in _IN_SYMPY.split()} | {
    f"torch.{name}": kind
    for name, kind in vars(integers).items()
    if isinstance(kind, type) and kind.__module__ == integers.__name__
}
_NAME_OF_OPERATOR = {kind: name for name, kind in _SIZE_OPERATORS.items()}


@functools.lru_cache(4096, typed=True)
def size_data(size: Any) -> Any:
    """Of an expression or a condition in SymPy."""
    if isinstance(size, sympy.logic.boolalg.BooleanAtom):
        return bool(size)
    if size.is_Integer:
        return int(size)
    if size.is_Rational:
        return ["Rational", size.p, size.q]
    if size.is_Float and size == sympy.Float(float(size)):
        return ["Float", float(size).hex()]
    if type(size) is sympy.Symbol:
        data = ["Symbol", size.name, *(fact for fact in _FACTS if size.assumptions0.get(fact))]
        if size_from(data) == size:
            return data
    if type(size) not in _NAME_OF_OPERATOR:
        raise Uncacheable(f"there is no notation for the size {size}")
    return [_NAME_OF_OPERATOR[type(size)], *map(size_data, size.args)]


def size_from(data: Any) -> Any:
    match data:
        case bool() | int():
            return sympy.sympify(data, strict=True)
        case ["Rational", int(above), int(below)]:
            return sympy.Rational(above, below)
        case ["Float", digits]:
            return sympy.Float(float.fromhex(digits))
        case ["Symbol", name, *facts]:
            return sympy.Symbol(name, **dict.fromkeys(facts, True))
    return _SIZE_OPERATORS[data[0]](*map(size_from, data[1:]))


def _function_named(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name, None) if module in _MODULES else None


def _callable_data(value: Any) -> Any:
    if isinstance(value, torch._ops.OpOverload):
        return ["operator", value.namespace, *value.__name__.split(".")]
    if isinstance(value, torch._ops.OpOverloadPacket):
        return ["operator", *value._qualified_op_name.split("::")]
    if isinstance(value, torch._ops.HigherOrderOperator):
        return ["operator", value.namespace, value.name()]
    name = getattr(value, "__name__", type(value).__name__)
    # Many of those in `torch.linalg` and its like have the public name as their module.
    for module in (getattr(value, "__module__", ""), *sorted(_MODULES)):
        if callable(value) and _function_named(module, name) is value:
            return ["function", module, name]
    raise Uncacheable(f"the graph has {name}, which a key cannot hold")


def data_of(value: Any, numbers: Any = ()) -> Any:
    """`numbers` has those of the nodes."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, fx.Node):
        return ["node", numbers[value]]
    if type(value) is float:
        return ["float", value.hex()]
    if type(value) is complex:
        return ["complex", value.real.hex(), value.imag.hex()]
    if isinstance(value, list | tuple):
        kind = (
            "list" if isinstance(value, list) else "Size" if type(value) is torch.Size else "tuple"
        )
        return [kind, *(data_of(item, numbers) for item in value)]
    if isinstance(value, dict):
        return ["dict", *(data_of(item, numbers) for item in value.items())]
    if isinstance(value, slice):
        return ["slice", *(data_of(end, numbers) for end in (value.start, value.stop, value.step))]
    if isinstance(value, _NAMED):
        return ["torch", str(value).removeprefix("torch.")]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    for name in (name for name, single in _SINGLE.items() if value is single):
        return ["single", name]
    return _callable_data(value)


def value_from(data: Any, nodes: Any = ()) -> Any:
    match data:
        case None | bool() | int() | str():
            return data
        case ["node", number]:
            return nodes[number]
        case ["float", digits]:
            return float.fromhex(digits)
        case ["complex", *parts]:
            return complex(*map(float.fromhex, parts))
        case ["dict", *items]:
            return dict(value_from(item, nodes) for item in items)
        case ["slice", *ends]:
            return slice(*(value_from(end, nodes) for end in ends))
        case ["torch", name]:
            return getattr(torch, name)
        case ["device", name]:
            return torch.device(name)
        case ["single", name]:
            return _SINGLE[name]
        case ["operator", *names]:
            return functools.reduce(getattr, names, torch.ops)
        case ["function", module, name] if function := _function_named(module, name):
            return function
    return _SEQUENCES[data[0]]([value_from(item, nodes) for item in data[1:]])


def tensor_data(tensor: Any) -> list[Any]:
    """With its values. A tensor that is made during a trace would be fake."""
    with unset_fake_temporarily(), _disable_current_modes():
        if type(tensor) is not torch.Tensor or not tensor.is_contiguous() or tensor.requires_grad:
            raise Uncacheable("the graph has a constant that is no plain tensor")
        flat = tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        content = flat.view(torch.uint8).numpy().tobytes().hex() if flat.numel() else ""
    return [data_of((tensor.shape, tensor.dtype, tensor.device)), content]


def tensor_from(data: list[Any]) -> Any:
    shape, dtype, device = value_from(data[0])
    with unset_fake_temporarily(), _disable_current_modes():
        if not (content := bytearray.fromhex(data[1])):
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.frombuffer(content, dtype=dtype).reshape(shape).to(device, copy=True)
