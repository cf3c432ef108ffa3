"""The sizes of published models, as configs with no weights."""

import copy
from pathlib import Path
from typing import Any

import transformers


def _sizes(
    vocabulary: int, width: int, inner: int, layers: int, heads: tuple[int, int, int]
) -> dict[str, Any]:
    """`heads` are those of the queries, those of the keys, and the width of one."""
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
    }


def _qwen3(width: int, inner: int, layers: int, heads: tuple[int, int, int], **others: Any) -> dict[str, Any]:
    common = {"model_type": "qwen3", "max_position_embeddings": 40_960}
    return common | _sizes(151_936, width, inner, layers, heads) | others


_LONG = {"max_position_embeddings": 131_072}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_LAYER_KINDS = {"M": "mamba", "-": "mlp", "*": "attention"}
_NEMOTRON_LAYERS = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"

MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": _qwen3(1024, 3072, 28, (16, 8, 128), tie_word_embeddings=True),
    "Qwen3-4B": _qwen3(2560, 9728, 36, (32, 8, 128), tie_word_embeddings=True),
    "Qwen3-8B": _qwen3(4096, 12_288, 36, (32, 8, 128)),
    "Qwen3-14B": _qwen3(5120, 17_408, 40, (40, 8, 128)),
    "Qwen3-32B": _qwen3(5120, 25_600, 64, (64, 8, 128)),
    "Qwen3-30B-A3B": _qwen3(2048, 6144, 48, (32, 4, 128), model_type="qwen3_moe")
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen3.5-9B": {
        "model_type": "qwen3_5",
        "text_config": _sizes(248_320, 4096, 12_288, 32, (16, 4, 256)) | {"max_position_embeddings": 262_144},
        "vision_config": {"out_hidden_size": 4096},
    },
    "Llama-3.1-8B": {"model_type": "llama"} | _sizes(128_256, 4096, 14_336, 32, (32, 8, 128)) | _LONG,
    "Gemma-3-12B": {
        "model_type": "gemma3",
        "text_config": _sizes(262_208, 3840, 15_360, 48, (16, 8, 256)) | _LONG | {"sliding_window": 1024},
        "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "Gemma-4-E4B": {
        "model_type": "gemma4",
        "text_config": _sizes(262_144, 2560, 10_240, 42, (8, 2, 256))
        | {"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
        "vision_config": {"model_type": "gemma4_vision"},
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_local_experts": 32, "num_experts_per_tok": 4}
    | _sizes(201_088, 2880, 2880, 24, (64, 8, 64)),
    "Mistral-Small-3.1-24B": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": {"model_type": "mistral", "sliding_window": None}
        | _sizes(131_072, 5120, 32_768, 40, (32, 8, 128))
        | _LONG,
    },
    "LFM2-1.2B": {"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
    | _sizes(65_536, 2048, 12_288, 16, (32, 8, 64)),
    "Nemotron-H-8B": {
        "model_type": "nemotron_h",
        "layers_block_type": [_LAYER_KINDS[kind] for kind in _NEMOTRON_LAYERS],
        "max_position_embeddings": 8192,
    }
    | _sizes(131_072, 4096, 21_504, len(_NEMOTRON_LAYERS), (32, 8, 128)),
}


def save_config(name: str, parent: Path, **changes: Any) -> Path:
    """Returns a folder that holds nothing but the model's config.json."""
    folder = parent / name
    transformers.AutoConfig.for_model(**copy.deepcopy(MODELS[name]) | changes).save_pretrained(folder)
    return folder
