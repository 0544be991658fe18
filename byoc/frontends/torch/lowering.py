"""Turns one call of an operator into Relax: by its converter, or by PyTorch's decomposition."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from tvm import relax

from ...codegen.errors import Unsupported
from ..building import Emitter, has_shape, same_shape, shape_of
from ..failures import first_line
from .converters import converter_of
from .converters.site import Call, Site, constant, dtype_name
from .decompositions import decomposition_of
from .distributed.marks import is_on_a_channel
from .sizes import SYMBOLIC, Sizes, settled
from .unrolled import UNROLLED
from .whole import RECURRENT, RESIZES

_LARGEST_FOLDED = 1 << 22  # elements
_MOST_RECURSIONS = 4
_EVERY_RESULT = range(1 << 30)


class Value:
    """A tensor of the graph. `data` is PyTorch's own, if no input and no weight changes it."""

    def __init__(self, expr: Any = None, data: Any = None) -> None:
        self._expr, self.data = expr, data

    def expr(self, emitter: Emitter) -> Any:
        if self._expr is None:
            with unset_fake_temporarily():
                smallest = constant(_without_repeats(self.data))
            self._expr = emitter.broadcast(smallest, list(self.data.shape))
        return self._expr


def _without_repeats(tensor: Any) -> Any:
    """The smallest tensor that broadcasts to this one."""
    for axis, size in enumerate(tensor.shape):
        if size > 1:
            first = tensor.narrow(axis, 0, 1)
            is_repeated = not tensor.stride(axis) or bool(
                ((tensor == first) & (tensor.float().signbit() == first.float().signbit())).all()
            )
            tensor = first if is_repeated else tensor
    return tensor


def tensors_in(*values: Any) -> list[Any]:
    return list(filter(torch.is_tensor, pytree.tree_leaves(values)))


def _once_for_all_repeats(operator: Any, args: Any, kwargs: Any) -> Any:
    """A pointwise result without its repeats, as of a mask that each row of a batch shares."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, _without_repeats, (args, kwargs))
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors_in(args, kwargs)))
    return operator(*args, **kwargs) if math.prod(shape) <= _LARGEST_FOLDED else None


def _check_operator(operator: Any) -> None:
    if not isinstance(operator, torch._ops.OpOverload):
        raise Unsupported("it is no single operator on tensors")
    if converter_of(operator):
        return
    if torch.Tag.nondeterministic_seeded in operator.tags and operator not in RECURRENT:
        raise Unsupported("it draws random numbers; if it is dropout, call the module's eval()")
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}:
        raise Unsupported("its result depends on the values in a tensor")
    if operator in RESIZES:
        raise Unsupported("PyTorch resizes bytes in fixed point; convert them to floats")
    if operator._schema.is_mutable:
        raise Unsupported("it writes in place")
    if operator.namespace != "aten" or decomposition_of(operator) is None:
        raise Unsupported("there is no converter for it")


def _check_tensors(call: Call) -> None:
    results = tensors_in(call.result)
    if not results:
        raise Unsupported("it gives no tensor")
    for tensor in tensors_in(call.args, call.kwargs, call.result):
        dtype_name(tensor.dtype)
        if tensor.layout != torch.strided:
            raise Unsupported("no kernel takes a sparse tensor")


class _Inside(TorchDispatchMode):
    """Lowers the operators that a decomposition calls, as it calls them."""

    def __init__(self, lowering: "Lowering") -> None:
        super().__init__()
        self._lowering = lowering

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.lift_fresh.default:
            result = operator(*args)
            self._lowering.bind(result, Value(data=result.constant))
            return result
        gives_tensors = any("Tensor" in str(returned.type) for returned in operator._schema.returns)
        if not (gives_tensors or torch.Tag.data_dependent_output in operator.tags):
            return operator(*args, **kwargs)
        with _naming(operator):
            _check_operator(operator)
            call = Call(operator, args, kwargs, operator(*args, **kwargs), _EVERY_RESULT, False)
            self._lowering.bind(call.result, self._lowering.lower(call))
        return call.result


@contextmanager
def _plainly() -> Iterator[None]:
    """Autograd would spell out the operators that we keep whole, and MKL-DNN has its own."""
    with (
        torch._C._AutoDispatchBelowAutograd(),
        torch._C._DisableAutocast(),
        torch.backends.mkldnn.flags(False, None, None, None),
    ):
        yield


class _InsideFailure(Unsupported):
    """It names the innermost operator that could not be lowered."""


@contextmanager
def _naming(operator: Any) -> Iterator[None]:
    try:
        yield
    except _InsideFailure:
        raise
    except Unsupported as reason:
        raise _InsideFailure(f"it is made of {operator}: {reason}") from reason


class Lowering(Emitter):
    """`beside_pytorch` says whether a call that would be slow can be left to PyTorch."""

    def __init__(self, builder: Any, sizes: Sizes, beside_pytorch: bool) -> None:
        super().__init__(builder)
        self.sizes, self.beside_pytorch = sizes, beside_pytorch
        # By identity. The fake tensor is kept, so that no other takes its place.
        self._values: dict[int, tuple[Any, Value]] = {}
        self._decomposing: list[Any] = []

    def bind(self, example: Any, value: Any) -> None:
        """Has a fake tensor, or each of several, stand for a value in the calls that follow."""
        if torch.is_tensor(example):
            self._values[id(example)] = example, value
        elif isinstance(example, list | tuple):
            for pair in zip(example, value, strict=False):
                self.bind(*pair)

    def _value(self, example: Any) -> Value:
        if id(example) not in self._values:
            raise Unsupported("its decomposition makes a tensor without an operator")
        return self._values[id(example)][1]

    def lower(self, call: Call) -> Any:
        """The call's `Value`, or a list of them. Its tensors must have been bound."""
        _check_operator(call.operator)
        _check_tensors(call)
        args, kwargs = pytree.tree_map(settled, (call.args, dict(call.kwargs)))
        call = replace(call, args=args, kwargs=kwargs)
        if converter := converter_of(call.operator):
            converter.validate(call, *args, **kwargs)
        if (known := self._known(call)) is not None:
            return known
        if converter is None:
            return self._decomposed(call)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda example: self._value(example).expr(self), (args, kwargs)
        )
        site = Site(self.builder, self.sizes, call, self.beside_pytorch)
        built = converter.build(site, *args, **kwargs)
        if torch.is_tensor(call.result):
            return self.held_to(call.result, built)
        return [self.held_to(e, value) for e, value in zip(call.result, built, strict=False)]

    def _known(self, call: Call) -> Any:
        """The result, if it is empty or depends on no input or weight, as a causal mask does."""
        results = tensors_in(call.result)
        shapes = [list(map(settled, tensor.shape)) for tensor in results]
        if torch.is_tensor(call.result) and any(isinstance(n, int) and not n for n in shapes[0]):
            sizes = list(map(self.sizes, shapes[0]))
            return Value(self.emit(relax.op.zeros(sizes, dtype_name(call.result.dtype))))
        leaves = pytree.tree_leaves((call.args, call.kwargs, shapes))
        if (
            "empty" in call.operator.name()
            or is_on_a_channel(call.operator)
            or any(isinstance(leaf, SYMBOLIC) for leaf in leaves)
            or any(self._value(tensor).data is None for tensor in tensors_in(leaves))
        ):
            return None
        is_large = sum(map(math.prod, shapes)) > _LARGEST_FOLDED and not call.operator.is_view
        if is_large and (torch.Tag.pointwise not in call.operator.tags or len(shapes) > 1):
            return None
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda example: self._value(example).data, (call.args, call.kwargs)
        )
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        try:
            with unset_fake_temporarily():
                if not is_large:
                    data = call.operator(*args, **kwargs)
                elif (data := _once_for_all_repeats(call.operator, args, kwargs)) is None:
                    return None
                else:
                    data = data.expand(shapes[0])
        except (RuntimeError, IndexError):
            # A bad index fails when the model runs, and only the CPU's strides fail a view.
            return None
        return pytree.tree_map_only(torch.Tensor, lambda tensor: Value(data=tensor), data)

    def _decomposed(self, call: Call) -> Any:
        # One may call itself on a simpler case, as `roll` does for several axes.
        if self._decomposing.count(call.operator) >= _MOST_RECURSIONS:
            raise Unsupported("there is no converter for it")
        if self.beside_pytorch and (call.operator in RECURRENT or call.operator in UNROLLED):
            raise Unsupported("PyTorch runs its loop without unrolling it")
        self._decomposing.append(call.operator)
        mode = detect_fake_mode(tensors_in(call.result))
        try:
            with mode, _plainly(), _Inside(self):
                # A graph's lists cannot be changed, and some decompositions change theirs.
                args = [list(arg) if isinstance(arg, list) else arg for arg in call.args]
                result = decomposition_of(call.operator)(*args, **call.kwargs)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"PyTorch cannot decompose it: {first_line(error)}") from error
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise Unsupported("there is no converter for it")

        def held(example: Any, tensor: Any) -> Value | None:
            if example is None or tensor is None:
                return None
            value = self._value(tensor)
            if value.data is not None and value.data.dtype == example.dtype:
                return value
            return self.held_to(example, value.expr(self))

        if torch.is_tensor(call.result):
            return held(call.result, result)
        return list(map(held, call.result, result))

    def held_to(self, example: Any, value: Any) -> Value:
        """With the dtype and the shape that PyTorch recorded."""
        dtype = dtype_name(example.dtype)
        value = self.typed(self.emit(value), dtype)
        shape = [self.sizes.define(size, "count") for size in example.shape]
        if has_shape(value) and same_shape(found := shape_of(value), shape):
            return Value(value)
        if has_shape(value) and all(isinstance(size, int) for size in [*found, *shape]):
            raise Unsupported(f"TVM gives it the shape {found}, not {shape}")
        return Value(self.builder.match_cast(value, relax.TensorType(shape, dtype)))
