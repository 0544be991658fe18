"""Holds a checkpoint to a library's table, and brings its tensors to the device."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi

from ..codegen.errors import ByocError
from ..compiler.signature import read_signature
from .checkpoints import read_checkpoint
from .stored import Stored, largest_in
from .table import Entry, Table

_MOST_FAULTS = 8  # that one error spells out


def _is_like(entry: Entry, tensor: Stored) -> bool:
    """The virtual machine checks the sizes that are symbolic."""
    if entry.shape is None:
        return True
    pairs = zip(entry.shape, tensor.shape, strict=False)
    return len(entry.shape) == len(tensor.shape) and all(
        isinstance(wanted, str) or wanted == size for wanted, size in pairs
    )


def _faults(entry: Entry, tensors: Mapping[str, Stored]) -> Iterator[str]:
    held = {name: tensors[name] for name in entry.names if name in tensors}
    faults = []
    for name, tensor in held.items():
        if tensor.dtype != entry.dtype:
            faults.append(f"{name} is {tensor.dtype}, and must be {entry.dtype}")
        if not _is_like(entry, tensor):
            faults.append(f"{name} has the shape {list(tensor.shape)}, and must have {entry.shape}")
    if faults:
        yield from faults
    elif entry.crc32 is not None:
        if any(tensor.crc32() != entry.crc32 for tensor in held.values()):
            yield f"{entry.names[0]} is part of the model's structure, and has other values here"
    elif not held:
        yield f"{' or '.join(entry.names)} is missing"
    elif len(held) > 1 and len({tensor.crc32() for tensor in held.values()}) > 1:
        yield f"{' and '.join(held)} are tied in the model, and differ here"


def _hint(table: Table, tensors: Mapping[str, Stored]) -> str:
    """A model that was exported inside a wrapper has that in front of each name."""
    absent = (entry.names[0] for entry in table.weights if tensors.keys().isdisjoint(entry.names))
    name = next(absent, None)
    for other in tensors if name else ():
        if other.endswith(f".{name}") or str(name).endswith(f".{other}"):
            return f". It has {other}; export the module whose state_dict has such names"
    return ""


def matched(table: Table, path: str | os.PathLike[str]) -> list[Stored]:
    """The checkpoint's tensor for each of the table's weights."""
    tensors = read_checkpoint(path)
    if faults := [f for e in (*table.weights, *table.structure) for f in _faults(e, tensors)]:
        more = [f"and {len(faults) - _MOST_FAULTS} more"] * (len(faults) > _MOST_FAULTS)
        listed = "; ".join(faults[:_MOST_FAULTS] + more)
        raise ByocError(f"{path} does not fit the model: {listed}{_hint(table, tensors)}")
    return [next(tensors[name] for name in e.names if name in tensors) for e in table.weights]


def _on_device(entry: Entry, stored: Stored, device: Any) -> Any:
    tensor, offset, largest = tvm.runtime.empty(stored.shape, stored.dtype, device), 0, 0.0
    for piece in stored.pieces():
        tensor._create_view(piece.shape, "uint8", offset).copyfrom(piece)
        offset += piece.size
        if entry.magnitude:
            largest = max(largest, largest_in(piece, stored.dtype))
    if entry.magnitude and largest and not entry.magnitude[0] <= largest <= entry.magnitude[1]:
        low, high = entry.magnitude
        raise ByocError(
            f"{stored.file}: the largest magnitude in {entry.names[0]} is {largest:.3g}, and this "
            f"build's 16-bit steps need {low:.3g} to {high:.3g}; build from a model that has these "
            "weights, or without --dtype"
        )
    return tensor


def prepared(vm: Any, table: Table, weights: Sequence[Stored], device: Any) -> list[Any]:
    """Step by step, so that a weight is gone once it has been converted."""
    results: dict[int, Any] = {}
    for step in table.steps:
        try:
            tensors = [_on_device(table.weights[at], weights[at], device) for at in step.reads]
            given = vm[step.function](*tensors) if step.function else tensors
            device.sync(tvm_ffi.get_raw_stream(device))
        except (RuntimeError, ValueError, IndexError) as error:
            names = ", ".join(table.weights[at].names[0] for at in step.reads[:_MOST_FAULTS])
            raise ByocError(f"cannot load {names or 'the constants'}: {error}".strip()) from error
        results.update(zip(step.gives, given, strict=True))
        del tensors
    return [results[place] for place in range(len(results))]


def load_weights(
    vm: Any, path: str | os.PathLike[str], device: Any, function: str = "main"
) -> list[Any]:
    """The tensors that `main_prepared` takes behind its inputs, from the weights in `path`.

    `path` is a safetensors file, a sharded checkpoint's index, or a folder with either. `device`
    is that of the virtual machine `vm`.
    """
    table = read_signature(vm).table(function)
    return prepared(vm, table, matched(table, path), device)
