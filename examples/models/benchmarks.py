"""Any of the benchmark's models by name, as a module and its inputs."""

from typing import Any

import torch

from . import architectures, decoding, seeding
from .architectures import ARCHITECTURES, UNMASKED
from .catalogue import MODELS
from .decoding import STEPS

NAMES = (*ARCHITECTURES, *MODELS)
SIZES = ("latency", "throughput")
Case = tuple[torch.nn.Module, tuple[Any, ...]]


def fuses_attention(name: str) -> bool:
    """Whether its code calls PyTorch's fused attention."""
    return MODELS[name].fuses_attention if name in MODELS else name != "resnet"


def _is_masked(name: str) -> bool:
    return not (ARCHITECTURES[name].is_decoder or ARCHITECTURES[name].takes_images)


def _module(name: str, tiny: bool, device: str, attention: str | None) -> torch.nn.Module:
    if name in MODELS:
        return seeding.seeded(MODELS[name], tiny, device, attention).to(MODELS[name].dtype)
    attention = attention or ("sdpa" if _is_masked(name) else UNMASKED)
    with torch.device(device):
        return architectures.seeded(name, attention, tiny).to(device, ARCHITECTURES[name].dtype)


def _inputs(name: str, module: Any, size: str, tiny: bool) -> tuple[Any, ...]:
    if name in MODELS:
        return seeding.inputs(MODELS[name], module, tiny, 1 if size == "latency" else None)
    batch, length = (2, 32) if tiny else getattr(ARCHITECTURES[name], size)
    return architectures.inputs(module, batch, length, _is_masked(name))


def _laid_out(name: str, module: Any, inputs: tuple[Any, ...], channels_last: bool) -> Case:
    if channels_last or (name in MODELS and MODELS[name].channels_last):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        for tensor in (*module.parameters(), *inputs):
            if tensor.ndim in formats:
                tensor.data = tensor.data.contiguous(memory_format=formats[tensor.ndim])
    return module, inputs


def seeded(
    name: str,
    size: str = "throughput",
    tiny: bool = False,
    device: str = "cpu",
    attention: str | None = None,
    channels_last: bool = False,
) -> Case:
    """In its benchmark's dtype. The weights are drawn on `device`, and so differ between them."""
    if name in STEPS:
        return decoding.seeded(name, tiny, device)
    module = _module(name, tiny, device, attention)
    inputs = tuple(x.to(device) for x in _inputs(name, module, size, tiny))
    return _laid_out(name, module, inputs, channels_last)


def hollow(name: str, size: str = "throughput", tiny: bool = False) -> Case:
    """To import, not to run: its weights lie on the CPU unwritten, and so take no memory."""
    if name in STEPS:
        step, given = decoding.seeded(name, tiny, "meta")
        return step.to_empty(device="cpu"), tuple(torch.ones_like(x, device="cpu") for x in given)
    module = _module(name, tiny, "meta", None).to_empty(device="cpu")
    return _laid_out(name, module, _inputs(name, module, size, tiny), False)
