"""The benchmark's models by domain, beside the six of `architectures`. One more is one entry."""

from typing import Any

import torch

from .architectures import UNMASKED
from .diffusion import DiffusionTransformer, ImageDecoder, UNetBlocks
from .seeding import Model, Variant
from .video import ResNet3d


def _tokens(batch: int, length: int, **settings: Any) -> Variant:
    return Variant({"input_ids": (batch, length)}, settings)


def _padded(batch: int, length: int, **settings: Any) -> Variant:
    return Variant(dict.fromkeys(("input_ids", "attention_mask"), (batch, length)), settings)


def _images(batch: int, side: int, **settings: Any) -> Variant:
    return Variant({"pixel_values": (batch, 3, side, side)}, settings)


def _layers(count: int, width: int, heads: int, hidden: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": count, "hidden_size": width, "num_attention_heads": heads,
        "intermediate_size": hidden,
    }  # fmt: skip


_TINY = {**_layers(2, 64, 2, 128), "initializer_range": 0.1}
_WORDS = {"vocab_size": 120, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TINY_TEXT = _TINY | _WORDS
_TINY_DECODER = {**_TINY_TEXT, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_TINY_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}

_TEXT = {
    "bert-fp32": Model("BertModel", _padded(8, 128), _padded(2, 32, **_TINY_TEXT), torch.float32),
    "llama-8b": Model(
        "LlamaForCausalLM",
        _tokens(1, 2048, **_layers(4, 4096, 32, 14336), num_key_value_heads=8, vocab_size=128256),
        _tokens(2, 32, **_TINY_DECODER),
        torch.bfloat16, UNMASKED,
    ),
    "qwen3": Model(
        "Qwen3ForCausalLM",
        _tokens(
            2, 2048, **_layers(28, 1024, 16, 3072), num_key_value_heads=8, head_dim=128,
            tie_word_embeddings=True,
        ),
        _tokens(2, 32, **_TINY_DECODER),
        torch.bfloat16, UNMASKED,
    ),
    "gemma3": Model(
        "Gemma3ForCausalLM",
        _tokens(
            2, 2048, **_layers(6, 1152, 4, 6912), num_key_value_heads=1, head_dim=256,
            sliding_window=512, vocab_size=262144,
        ),
        _tokens(2, 48, **_TINY_TEXT, **_TINY_WINDOWS),
        torch.bfloat16,
    ),
    # Transformers' SDPA leaves out the cap on the scores.
    "gemma2": Model(
        "Gemma2ForCausalLM",
        _tokens(2, 2048, num_hidden_layers=4),
        _tokens(2, 48, **_TINY_DECODER, **_TINY_WINDOWS),
        torch.bfloat16, "eager",
    ),
    "bloom": Model(
        "BloomForCausalLM",
        _tokens(4, 1024, hidden_size=1024, n_head=16, n_layer=12),
        _tokens(2, 32, hidden_size=64, n_head=2, n_layer=2, initializer_range=0.1, **_WORDS),
        attention="eager",
    ),
    "t5": Model(
        "T5EncoderModel",
        _padded(
            8, 512, d_model=768, d_ff=2048, num_layers=12, num_heads=12,
            feed_forward_proj="gated-gelu",
        ),
        _padded(2, 32, d_model=64, d_kv=32, d_ff=128, num_layers=2, num_heads=2, vocab_size=120),
        torch.bfloat16,
    ),
    # Padding would leave queries without a key in their window, and their results undefined.
    "modernbert": Model(
        "ModernBertModel",
        _tokens(8, 1024),
        _tokens(2, 48, **_TINY_TEXT, local_attention=16, cls_token_id=1, sep_token_id=2),
        torch.bfloat16,
    ),
    "deberta": Model(
        "DebertaV2Model",
        _padded(
            8, 512, **_layers(12, 768, 12, 3072), relative_attention=True, position_buckets=256,
            pos_att_type="p2c|c2p", share_att_key=True, norm_rel_ebd="layer_norm",
            position_biased_input=False,
        ),
        _padded(2, 32, **_TINY_TEXT, position_buckets=8),
        attention="eager",
    ),
    "phi3": Model(
        "Phi3ForCausalLM",
        _tokens(2, 1024, num_hidden_layers=4),
        _tokens(2, 32, **_TINY_TEXT),
        torch.bfloat16, UNMASKED,
    ),
    "gpt-neox": Model(
        "GPTNeoXForCausalLM",
        _tokens(4, 1024, **_layers(12, 1024, 16, 4096), vocab_size=50304),
        _tokens(2, 32, **_TINY_TEXT),
        attention=UNMASKED,
    ),
    "roformer": Model(
        "RoFormerModel", _padded(16, 256), _padded(2, 32, **_TINY_TEXT), attention="eager"
    ),
    "falcon": Model(
        "FalconForCausalLM",
        _tokens(2, 1024, num_hidden_layers=4),
        _tokens(2, 32, num_hidden_layers=2, hidden_size=64, num_attention_heads=2, **_WORDS),
        torch.bfloat16,
    ),
    "mpnet": Model(
        "MPNetModel", _padded(16, 384), _padded(2, 32, **_TINY_TEXT), attention="eager"
    ),
    "olmo2": Model(
        "Olmo2ForCausalLM",
        _tokens(2, 1024, num_hidden_layers=4),
        _tokens(2, 32, **_TINY_TEXT),
        torch.bfloat16, UNMASKED,
    ),
    "convbert": Model(
        "ConvBertModel",
        _padded(16, 384),
        _padded(2, 32, **_TINY_TEXT, embedding_size=64),
        attention="eager",
    ),
    "starcoder2": Model(
        "Starcoder2ForCausalLM",
        _tokens(2, 1024, num_hidden_layers=4),
        _tokens(2, 32, **_TINY_TEXT),
        torch.bfloat16, UNMASKED,
    ),
    "albert": Model(
        "AlbertModel",
        _padded(16, 384, **_layers(12, 768, 12, 3072)),
        _padded(2, 32, **_TINY_TEXT, embedding_size=32),
    ),
}  # fmt: skip

_VISION = {
    "convnext": Model(
        "ConvNextForImageClassification",
        _images(32, 224, num_labels=1000),
        _images(2, 32, num_stages=2, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10),
        attention="eager", channels_last=True,
    ),
    "mobilenetv2": Model(
        "MobileNetV2ForImageClassification",
        _images(32, 224, num_labels=1000),
        _images(2, 64, depth_multiplier=0.25, finegrained_output=False, num_labels=10),
        attention="eager",
    ),
    "efficientnet": Model(
        "EfficientNetForImageClassification",
        _images(
            32, 224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000
        ),
        _images(2, 64, width_coefficient=0.25, depth_coefficient=0.25, hidden_dim=320),
        attention="eager",
    ),
    "regnet": Model(
        "RegNetForImageClassification",
        _images(32, 224, num_labels=1000),
        _images(
            2, 32, embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], groups_width=16,
            num_labels=10,
        ),
        attention="eager",
    ),
    "dinov2": Model(
        "Dinov2Model",
        _images(32, 224, image_size=518, patch_size=14),
        _images(
            2, 32, hidden_size=64, num_attention_heads=2, num_hidden_layers=2, image_size=48,
            patch_size=8, initializer_range=0.1,
        ),
    ),
    "swin": Model(
        "SwinForImageClassification",
        _images(32, 224, num_labels=1000),
        _images(
            2, 32, image_size=32, embed_dim=32, depths=[2, 1], num_heads=[1, 2], window_size=4,
            initializer_range=0.1, num_labels=10,
        ),
    ),
    "segformer": Model(
        "SegformerForSemanticSegmentation",
        _images(8, 512, hidden_sizes=[64, 128, 320, 512], num_labels=150),
        _images(
            2, 32, num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[32, 64],
            patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
            decoder_hidden_size=32, initializer_range=0.1, num_labels=10,
        ),
    ),
    "siglip": Model(
        "SiglipVisionModel",
        _images(32, 224),
        _images(2, 32, **_layers(2, 64, 2, 128), image_size=32),
    ),
    "mobilevit": Model(
        "MobileViTForImageClassification",
        _images(32, 256, num_labels=1000),
        _images(
            2, 64, hidden_sizes=[32, 32, 32], neck_hidden_sizes=[8, 8, 16, 16, 24, 24, 32],
            num_labels=10,
        ),
        attention="eager",
    ),
    "poolformer": Model(
        "PoolFormerForImageClassification",
        _images(32, 224, num_labels=1000),
        _images(2, 64, hidden_sizes=[16, 32, 32, 64], depths=[1, 1, 1, 1], num_labels=10),
        attention="eager",
    ),
    "beit": Model(
        "BeitForImageClassification",
        _images(32, 224, use_relative_position_bias=True, num_labels=1000),
        _images(2, 32, **_TINY, image_size=32, patch_size=8, num_labels=10),
    ),
    "cvt": Model(
        "CvtForImageClassification",
        _images(32, 224, num_labels=1000),
        _images(2, 64, embed_dim=[32, 32, 64], num_heads=[1, 1, 2], depth=[1, 2, 3], num_labels=10),
        attention="eager",
    ),
    "focalnet": Model(
        "FocalNetForImageClassification",
        _images(32, 224, num_labels=1000),
        _images(2, 32, embed_dim=32, depths=[1, 1], num_labels=10),
        attention="eager",
    ),
    "pvtv2": Model(
        "PvtV2ForImageClassification",
        _images(32, 224, hidden_sizes=[64, 128, 320, 512], num_labels=1000),
        _images(2, 64, depths=[1, 1, 1, 1], num_labels=10),
        attention="eager",
    ),
    "swinv2": Model(
        "Swinv2ForImageClassification",
        _images(32, 256, image_size=256, window_size=8, num_labels=1000),
        _images(
            2, 32, image_size=32, embed_dim=32, depths=[2, 1], num_heads=[1, 2], window_size=4,
            num_labels=10,
        ),
        attention="eager",
    ),
}  # fmt: skip

_AUDIO = {
    "whisper": Model(
        "models.whisper.modeling_whisper.WhisperEncoder",
        Variant(
            {"input_features": (4, 80, 3000)},
            {
                "d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12,
                "encoder_ffn_dim": 3072,
            },
        ),
        Variant(
            {"input_features": (2, 80, 64)},
            {
                "d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 2,
                "encoder_ffn_dim": 128, "max_source_positions": 32, "init_std": 0.1,
            },
        ),
    ),
    "wav2vec2": Model(
        "Wav2Vec2Model",
        Variant({"input_values": (8, 160000)}),
        Variant(
            {"input_values": (2, 400)},
            {
                **_TINY, "conv_dim": (32, 32, 32), "conv_stride": (5, 2, 2),
                "conv_kernel": (10, 3, 2), "num_conv_pos_embeddings": 16,
                "num_conv_pos_embedding_groups": 4,
            },
        ),
    ),
    "hifigan": Model(
        "SpeechT5HifiGan",
        Variant({"spectrogram": (4, 512, 80)}, {"initializer_range": 0.02}),
        Variant(
            {"spectrogram": (2, 12, 80)},
            {
                "upsample_initial_channel": 64, "upsample_rates": [4, 2],
                "upsample_kernel_sizes": [8, 4], "resblock_kernel_sizes": [3, 7],
                "resblock_dilation_sizes": [[1, 3], [1, 5]], "initializer_range": 0.05,
            },
        ),
        attention="eager",
    ),
    "conformer": Model(
        "Wav2Vec2BertModel",
        Variant({"input_features": (8, 500, 160)}, {"num_hidden_layers": 6}),
        Variant({"input_features": (2, 24, 160)}, _TINY),
        attention="eager",
    ),
    "ast": Model(
        "ASTForAudioClassification",
        Variant({"input_values": (8, 1024, 128)}, {"num_labels": 527}),
        Variant({"input_values": (2, 48, 32)}, {**_TINY, "max_length": 48, "num_mel_bins": 32}),
    ),
    "speech2text": Model(
        "models.speech_to_text.modeling_speech_to_text.Speech2TextEncoder",
        Variant({"input_features": (16, 2000, 80)}),
        Variant({"input_features": (2, 40, 80)}, {"encoder_layers": 2, "conv_channels": 64}),
        attention="eager",
    ),
    "moonshine": Model(
        "models.moonshine.modeling_moonshine.MoonshineEncoder",
        Variant({"input_values": (16, 160000)}),
        Variant({"input_values": (2, 4000)}, {"encoder_num_hidden_layers": 2}),
    ),
    "sew": Model(
        "SEWModel",
        Variant({"input_values": (8, 160000)}),
        Variant({"input_values": (2, 4000)}, {**_TINY, "num_conv_pos_embeddings": 16}),
    ),
}  # fmt: skip

_VIDEO = {
    "videomae": Model(
        "VideoMAEForVideoClassification",
        Variant({"pixel_values": (4, 16, 3, 224, 224)}, {"num_labels": 400}),
        Variant(
            {"pixel_values": (2, 4, 3, 32, 32)},
            {**_TINY, "num_frames": 4, "image_size": 32, "patch_size": 8, "num_labels": 10},
        ),
    ),
    "timesformer": Model(
        "TimesformerForVideoClassification",
        Variant({"pixel_values": (4, 8, 3, 224, 224)}, {"num_labels": 400}),
        Variant(
            {"pixel_values": (2, 4, 3, 32, 32)},
            {**_TINY, "num_frames": 4, "image_size": 32, "patch_size": 8, "num_labels": 10},
        ),
        attention="eager",
    ),
    "vivit": Model(
        "VivitForVideoClassification",
        Variant({"pixel_values": (2, 32, 3, 224, 224)}, {"num_labels": 400}),
        Variant(
            {"pixel_values": (2, 4, 3, 32, 32)},
            {**_TINY, "num_frames": 4, "image_size": 32, "num_labels": 10},
        ),
    ),
    "vjepa2": Model(
        "VJEPA2ForVideoClassification",
        Variant(
            {"pixel_values_videos": (2, 16, 3, 256, 256)},
            {"num_hidden_layers": 8, "num_labels": 174},
        ),
        Variant(
            {"pixel_values_videos": (2, 4, 3, 32, 32)},
            {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "crop_size": 32},
        ),
    ),
    "r3d": Model(
        ResNet3d,
        Variant(
            {"clips": (8, 3, 16, 112, 112)},
            {"widths": (64, 64, 128, 128, 256, 256, 512, 512), "classes": 400},
        ),
        Variant({"clips": (2, 3, 4, 16, 16)}, {"widths": (16, 32), "classes": 10}),
        attention="eager",
    ),
}  # fmt: skip

_DIFFUSION = {
    "unet": Model(
        UNetBlocks,
        Variant(
            {"latents": (2, 4, 64, 64), "steps": (2,), "text": (2, 77, 768)},
            {"width": 320, "heads": 8, "context": 768},
        ),
        Variant(
            {"latents": (2, 4, 8, 8), "steps": (2,), "text": (2, 7, 48)},
            {"width": 160, "heads": 4, "context": 48},
        ),
    ),
    "dit": Model(
        DiffusionTransformer,
        Variant(
            {"latents": (8, 4, 32, 32), "steps": (8,)},
            {"width": 1152, "heads": 16, "layers": 14, "patches": 256},
        ),
        Variant(
            {"latents": (2, 4, 8, 8), "steps": (2,)},
            {"width": 144, "heads": 2, "layers": 2, "patches": 16},
        ),
    ),
    "vae": Model(
        ImageDecoder,
        Variant({"latents": (1, 4, 64, 64)}, {"widths": (512, 512, 256, 128), "depth": 3}),
        Variant({"latents": (2, 4, 6, 6)}, {"widths": (512, 64), "depth": 1}),
    ),
}  # fmt: skip

_EXPERTS = {
    f"qwen3-moe-{length}": Model(
        "Qwen3MoeForCausalLM",
        _tokens(1, length, num_hidden_layers=2, num_experts=64, head_dim=128),
        _tokens(1, min(length, 32), **_TINY_DECODER, num_experts=12, moe_intermediate_size=32),
        torch.bfloat16,
        UNMASKED,
    )
    for length in (1, 1024)
}

MODELS = _TEXT | _EXPERTS | _VISION | _AUDIO | _VIDEO | _DIFFUSION
