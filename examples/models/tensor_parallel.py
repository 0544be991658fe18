"""A DTensor plan for Transformers' decoders of the Llama kind."""

from typing import Any

from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def layer_plan(config: Any, ranks: int) -> dict[str, Any]:
    """Attention goes by heads if they divide. Otherwise only its weights are sharded."""
    layout = None if config.num_key_value_heads % ranks == 0 else Replicate()
    return {
        **{f"self_attn.{name}_proj": ColwiseParallel(output_layouts=layout) for name in "qkv"},
        "self_attn.o_proj": RowwiseParallel(input_layouts=layout),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }


def parallelize(model: Any, mesh: Any) -> Any:
    """In place. Every rank has loaded the same weights, and keeps its share of each matrix."""
    for layer in model.model.layers:
        parallelize_module(layer, mesh, layer_plan(model.config, mesh.size()), src_data_rank=None)
    vocabulary = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, vocabulary, src_data_rank=None)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model
