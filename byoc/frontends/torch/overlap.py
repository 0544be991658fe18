"""Inputs that share memory with one that the model changes.

A functional graph reads all its inputs before it changes any, and PyTorch does not trace again when
inputs that lay apart come to overlap.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch


def _storage(value: Any) -> int:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain else 0


def _span(tensor: Any) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def changes_shared_memory(args: Sequence[Any], changed: Iterable[int]) -> bool:
    storages = list(map(_storage, args))
    counts = Counter(storages)
    for at in changed:
        if at < len(args) and storages[at] and counts[storages[at]] > 1:
            own = _span(args[at])
            sharers = (
                n for n, storage in enumerate(storages) if n != at and storage == storages[at]
            )
            spans = (_span(args[number]) for number in sharers)
            if any(span.start < own.stop and own.start < span.stop for span in spans):
                return True
    return False
