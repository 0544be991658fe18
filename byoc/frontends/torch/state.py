"""An exported program's `state_dict`, as a file of weights holds it."""

import functools
import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ...codegen.errors import Unsupported
from ...weights.stored import PIECE_BYTES, Stored
from .converters.site import dtype_name


def memory_of(weight: Any) -> tuple[Any, ...]:
    """Equal for tied weights."""
    place = weight.data_ptr() or id(weight)  # empty tensors have no memory to share
    return place, weight.dtype, weight.shape, weight.stride()


def tied_names(exported: Any) -> dict[Any, list[str]]:
    """The names of each tensor, by its memory."""
    groups: dict[Any, list[str]] = {}
    for name, weight in exported.state_dict.items():
        groups.setdefault(memory_of(weight), []).append(name)
    return groups


def _pieces(weight: Any, image: mmap.mmap | None) -> Iterator[np.ndarray]:
    if not weight.numel():
        return
    rows = weight.detach().view(-1) if weight.is_contiguous() else weight.detach()
    for part in rows.split(max(1, PIECE_BYTES * len(rows) // weight.nbytes)):
        copy = part.cpu().clone(memory_format=torch.contiguous_format)
        if image is not None:
            image.madvise(mmap.MADV_DONTNEED)  # or all that was read would stay resident
        yield copy.view(-1).view(torch.uint8).numpy()


def stored_tensor(weight: Any, image: mmap.mmap | None = None) -> Stored:
    """`image` is the file that it is a view of."""
    pieces = functools.partial(_pieces, weight, image)
    return Stored(dtype_name(weight.dtype), tuple(weight.shape), pieces)


def stored_tensors(exported: Any, image: mmap.mmap | None) -> dict[str, Stored]:
    """Tied weights are there once, under their first name."""
    tensors = {}
    for name, *_ in tied_names(exported).values():
        # A model that reads a tensor of another type is refused when it is imported.
        with suppress(Unsupported):
            tensors[name] = stored_tensor(exported.state_dict[name], image)
    return tensors
