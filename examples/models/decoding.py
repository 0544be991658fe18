"""One decoding step of a Llama, whose static cache is full but for the step's own row."""

from typing import Any

import torch
import transformers

from .quantised import quantise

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
_SIZES = [
    ("135m", 1, 128), ("135m", 64, 2048), ("1b", 1, 2048), ("1b", 16, 2048), ("1b", 64, 512),
    ("half-8b", 1, 8192), ("half-8b", 8, 1024),
]  # fmt: skip
# The size, the batch, the keys and the variant.
STEPS = {
    f"step-{size}-{batch}x{keys}{variant}": (size, batch, keys, variant)
    for variant, sizes in [("", _SIZES), ("-grouped", _SIZES), ("-int4", [("half-8b", 1, 8192)])]
    for size, batch, keys in sizes
}


def _grouped_attention(_: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **__: Any) -> Any:
    """Beside a mask, Transformers' own repeats K and V for each query head."""
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, mask, scale=scaling, enable_gqa=True).transpose(1, 2), None


transformers.AttentionInterface.register("grouped", _grouped_attention)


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
    *sizes, variant = STEPS[name]
    size, batch, keys = ("tiny", 2, 32) if tiny else sizes
    model = llama(size, device)
    if variant == "-grouped":
        model.config._attn_implementation = "grouped"
    if variant == "-int4":
        quantise(model)
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=device)
    mask = torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=device)
    return Step(model, batch, keys).eval(), (tokens, torch.full_like(tokens, keys - 1), mask)
