"""Inputs that share memory with one that the model changes.

A functional graph reads all its inputs before it changes any, and PyTorch does not trace again when
inputs that lay apart come to overlap.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _span(tensor: Any) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


class Overlaps:
    """For the calls of one graph, whose arguments are always of the same kinds."""

    def __init__(self, changed: Collection[int]) -> None:
        self._changed = changed
        self._plain: list[int] | None = None

    def changes_shared_memory(self, args: Sequence[Any]) -> bool:
        if self._plain is None:
            self._plain = [at for at, arg in enumerate(args) if _is_plain(arg)]
        # A decoding step asks this of hundreds of tensors, so the usual case has no Python loop.
        whole = map(torch.Tensor.untyped_storage, map(args.__getitem__, self._plain))
        storages = dict(zip(self._plain, map(torch.UntypedStorage.data_ptr, whole), strict=True))
        if len(counts := Counter(storages.values())) == len(storages):
            return False
        for at in self._changed:
            if (storage := storages.get(at)) and counts[storage] > 1:
                own = _span(args[at])
                spans = (_span(args[n]) for n in storages if n != at and storages[n] == storage)
                if any(span.start < own.stop and own.start < span.stop for span in spans):
                    return True
        return False
