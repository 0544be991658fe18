"""PyTorch's dtypes, tensors and nodes, as its converters see them."""

from collections.abc import Callable
from typing import Any

import torch
from tvm import relax

from ..codegen.errors import Unsupported
from .building import Emitter
from .torch_sizes import Sizes

Converter = Callable[..., Any]


class Converters(dict[str, Converter]):
    """By ATen name. Each takes a `Site` and then the operator's own arguments."""

    def register(self, names: str) -> Callable[[Converter], Converter]:
        def add(converter: Converter) -> Converter:
            self.update(dict.fromkeys(names.split(), converter))
            return converter

        return add


def dtype_name(dtype: Any) -> str:
    """TVM's name for a dtype of PyTorch's."""
    if dtype.is_complex:
        raise Unsupported(f"TVM has no {dtype}")
    return str(dtype).removeprefix("torch.")


def constant(tensor: Any) -> Any:
    dtype, flat = dtype_name(tensor.dtype), tensor.detach().cpu().reshape(-1)
    # NumPy has no bf16 that PyTorch knows of, so the data crosses as bytes.
    data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return relax.const(data.view(dtype).reshape(tuple(tensor.shape)), dtype)


class Site(Emitter):
    """The place of one PyTorch node in the Relax function, and the type that it must have."""

    def __init__(self, builder: Any, sizes: Sizes, node: Any) -> None:
        super().__init__(builder)
        self.sizes = sizes
        self.node = node

    @property
    def _result(self) -> Any:
        result = self.node.meta["val"]
        return result[0] if isinstance(result, tuple | list) else result

    @property
    def dtype(self) -> str:
        return dtype_name(self._result.dtype)

    @property
    def wide_dtype(self) -> str:
        """What PyTorch computes the result in."""
        return "float32" if self.dtype in ("float16", "bfloat16") else self.dtype

    @property
    def shape(self) -> list[Any]:
        if not all(map(self.sizes.knows, self._result.shape)):
            raise Unsupported("its shape depends on the values in a tensor")
        return [self.sizes(size) for size in self._result.shape]

    def cast(self, value: Any) -> Any:
        return self.typed(value, self.dtype)
