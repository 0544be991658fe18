"""One decoding step of a Llama, whose static cache is full but for the step's own row."""

from typing import Any

import torch
import transformers

_FIELDS = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
_LLAMAS = {
    "tiny": (2, 64, 128, 4, 2, 120, True),
    "135m": (30, 576, 1536, 9, 3, 49152, True),
    "1b": (16, 2048, 8192, 32, 8, 128256, True),
    "half-8b": (16, 4096, 14336, 32, 8, 128256, False),
}
# The size, the batch and the keys.
STEPS = {
    f"step-{size}-{batch}x{keys}": (size, batch, keys)
    for size, batch, keys in [
        ("135m", 1, 128), ("135m", 64, 2048), ("1b", 1, 2048), ("1b", 16, 2048), ("1b", 64, 512),
        ("half-8b", 1, 8192), ("half-8b", 8, 1024),
    ]
}  # fmt: skip


def llama(size: str, device: str) -> Any:
    """Seeded, in bf16."""
    config = transformers.LlamaConfig(
        **dict(zip(_FIELDS, _LLAMAS[size], strict=True)), max_position_embeddings=1 << 14
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class Step(torch.nn.Module):
    """It counts its row off again afterwards, so that it can be repeated."""

    def __init__(self, model: Any, batch: int, keys: int) -> None:
        super().__init__()
        self.model, self._keys, config = model, keys, model.config
        shape = batch, config.num_key_value_heads, keys, config.head_dim
        self.stored = torch.nn.ModuleList(torch.nn.Module() for _ in model.model.layers)
        for stored in self.stored:
            for name in ("keys", "values"):
                filled = torch.randn(shape, dtype=model.dtype, device=model.device)
                stored.register_buffer(name, filled)
            stored.register_buffer("length", torch.tensor(keys - 1, device=model.device))

    def forward(self, tokens: Any, positions: Any, mask: Any) -> tuple[Any]:
        cache = transformers.StaticCache(self.model.config, self._keys)
        for layer, stored in zip(cache.layers, self.stored, strict=True):
            layer.keys, layer.values = stored.keys, stored.values
            layer.cumulative_length, layer.device = stored.length, tokens.device
            layer.is_initialized = True
        result = self.model(tokens, mask, positions, cache, use_cache=True)
        for stored in self.stored:
            stored.length.sub_(1)
        return (result.logits,)

    def least_bytes(self) -> int:
        """The weights and the cache, once. A table that is only looked up in is left out."""
        table = self.model.get_input_embeddings().weight
        looked_up = 0 if self.model.config.tie_word_embeddings else table.nbytes
        return sum(t.nbytes for t in (*self.parameters(), *self.buffers())) - looked_up


def seeded(name: str, tiny: bool, device: str) -> tuple[Step, tuple[Any, ...]]:
    size, batch, keys = ("tiny", 2, 32) if tiny else STEPS[name]
    model = llama(size, device)
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=device)
    mask = torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=device)
    return Step(model, batch, keys).eval(), (tokens, torch.full_like(tokens, keys - 1), mask)
