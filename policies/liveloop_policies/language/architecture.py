"""Which of transformers' classes a checkpoint is loaded as, and which checkpoints cannot be."""

import copy
from typing import Any

import torch
import transformers

from liveloop_core.errors import ConfigError
from liveloop_policies.folders import BUILDING

_QUANTISATIONS = {"fp8": "FP8", "awq": "AWQ", "gptq": "GPTQ"}
_UNPACKED = "mxfp4"  # gpt-oss is published in no other form, and bfloat16 holds its numbers exactly


def model_class(config: Any, with_vision: bool = True) -> Any:
    """Without `with_vision`, a vision tower is left out where transformers has a class that does so."""
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if sees and (with_vision or not is_causal):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def skeleton(config: Any, dtype: str, with_vision: bool = True) -> Any:
    """The model's modules and shapes, with no memory behind them."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with BUILDING, torch.device("meta"):
        return model_class(config, with_vision).from_config(config, dtype=getattr(torch, dtype))


def has_vision(model: Any) -> bool:
    return hasattr(model.base_model, "get_image_features") and bool(
        getattr(model.config, "vision_config", None)
    )


def text_prefix(model: Any) -> str:
    """What the names of the language model's modules begin with."""
    if model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next((f"{name}." for name, module in model.named_modules() if name and module is decoder), "")


def context_limit(text_config: Any) -> int | None:
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length such a model changes the frequencies of every position in the pass,
        # and of a probe that runs beside it.
        return int(rope["original_max_position_embeddings"])
    return getattr(text_config, "max_position_embeddings", None)


def require_supported(name: str, config: Any) -> None:
    method = quantisation_of(config)
    if method and method != _UNPACKED:
        raise ConfigError(
            f"{name} is quantised with {_QUANTISATIONS.get(method, method)}, which the trainer cannot "
            "compute gradients through: name the model's unquantised checkpoint"
        )
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and model_class(config) is transformers.AutoModelForCausalLM:
        raise ConfigError(f"cannot load {name} as a causal language model: it is a {config.model_type} model")


def loading_options(config: Any) -> dict[str, Any]:
    """For `from_pretrained`. The packed kernels have no backward pass."""
    if quantisation_of(config) == _UNPACKED:
        return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    return {}


def quantisation_of(config: Any) -> str | None:
    for own in (config, config.get_text_config()):
        settings = getattr(own, "quantization_config", None)
        if settings:
            # The first checkpoints of bitsandbytes name no method.
            is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
            return (
                "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method", "an unknown method"))
            )
    return None
