"""Linear layers of int4 weights in groups of 128, two codes a byte, as people write them."""

import math
from typing import Any

import torch


def dequantised(codes: Any, scales: Any) -> Any:
    steps = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape[:2], -1)
    return ((steps.to(scales.dtype) - 8) * scales).flatten(1)


class Int4Linear(torch.nn.Module):
    def __init__(self, weight: Any) -> None:
        super().__init__()
        groups = weight.detach().unflatten(1, (-1, math.gcd(128, weight.shape[1])))
        scales = groups.abs().amax(-1, keepdim=True) / 7
        steps = ((groups / scales).round() + 8).to(torch.uint8).flatten(1)
        self.register_buffer("codes", steps[:, ::2] | steps[:, 1::2] << 4)
        self.register_buffer("scales", scales)

    def forward(self, x: Any) -> Any:
        return torch.nn.functional.linear(x, dequantised(self.codes, self.scales))


def quantise(model: torch.nn.Module) -> None:
    """Each linear layer that has no bias."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer.bias is None:
            model.set_submodule(name, Int4Linear(layer.weight))
