"""A DTensor plan for Transformers' decoders of the Llama and GPT-NeoX kinds."""

from typing import Any

from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def layer_plan(config: Any, ranks: int) -> dict[str, Any]:
    """Attention goes by heads if they divide. Otherwise only its weights are sharded."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    layout = None if heads % ranks == 0 else Replicate()
    if config.model_type == "gpt_neox":
        return {
            "attention.query_key_value": ColwiseParallel(output_layouts=layout),
            "attention.dense": RowwiseParallel(input_layouts=layout),
            "mlp.dense_h_to_4h": ColwiseParallel(),
            "mlp.dense_4h_to_h": RowwiseParallel(),
        }
    return {
        **{f"self_attn.{name}_proj": ColwiseParallel(output_layouts=layout) for name in "qkv"},
        "self_attn.o_proj": RowwiseParallel(input_layouts=layout),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }


def parallelize(model: Any, mesh: Any) -> Any:
    """In place. Every rank has loaded the same weights, and keeps its share of each matrix."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    plans = [
        *((layer, layer_plan(model.config, mesh.size())) for layer in model.base_model.layers),
        (table, RowwiseParallel(input_layouts=Replicate())),
        (head, ColwiseParallel(output_layouts=Replicate())),
    ]
    for module, plan in plans:
        parallelize_module(module, mesh, plan, src_data_rank=None)
    if model.config.tie_word_embeddings:
        head.weight = table.weight
    return model
