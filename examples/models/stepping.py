"""A decoder of Transformers that keeps its own cache, so that one exported function generates."""

from typing import Any

import torch
import transformers


class Stepper(torch.nn.Module):
    """Takes the next tokens of one sequence of up to `keys`, and gives the logits behind them."""

    def __init__(self, model: Any, keys: int) -> None:
        super().__init__()
        self.model, self._keys = model, keys
        with torch.no_grad():
            layers = model(torch.zeros(1, 1, dtype=torch.long)).past_key_values.layers
        self.stored = torch.nn.ModuleList(torch.nn.Module() for _ in layers)
        for stored, layer in zip(self.stored, layers, strict=True):
            for name in ("keys", "values"):
                _, heads, _, size = getattr(layer, name).shape
                stored.register_buffer(name, torch.zeros(1, heads, keys, size, dtype=model.dtype))
            stored.register_buffer("length", torch.tensor(0))

    def forward(self, tokens: Any) -> Any:
        positions = self.stored[0].length + torch.arange(tokens.shape[1])
        mask = torch.arange(self._keys) <= positions[:, None]
        cache = transformers.StaticCache(self.model.config, self._keys)
        for layer, stored in zip(cache.layers, self.stored, strict=True):
            layer.keys, layer.values = stored.keys, stored.values
            layer.cumulative_length, layer.device = stored.length, tokens.device
            layer.is_initialized = True
        given = {"attention_mask": mask[None, None], "position_ids": positions[None]}
        result = self.model(tokens, past_key_values=cache, logits_to_keep=1, **given)
        return result.logits[0, 0]


def exported(model: Any, keys: int) -> Any:
    """For any number of tokens at once."""
    tokens, length = torch.zeros(1, 3, dtype=torch.long), torch.export.Dim("length", max=keys)
    return torch.export.export(
        Stepper(model, keys).eval(), (tokens,), dynamic_shapes=({1: length},)
    )
