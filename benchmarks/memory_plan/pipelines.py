"""The sizes of published pipelines as configs with no weights, and the tensors that each gives its denoiser.

Where a class's defaults are the published model's, nothing is repeated here.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

Part = tuple[str, dict[str, Any]]  # a class, and its settings
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """As a denoiser sees it."""

    rows: int
    height: int  # of the latent
    width: int
    frames: int
    device: torch.device

    def new(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self.device)

    @property
    def patches(self) -> int:
        return self.height * self.width // 4


@dataclass(frozen=True)
class Pipeline:
    kind: str
    parts: dict[str, Part]
    call: Callable[[Request], Arguments]
    branches: int  # of guidance
    prompt_tokens: int = 512  # the most that its largest encoder reads
    takes_image: bool = False


def _encoder(width: int, inner: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads} | others


def _vae(channels: int) -> Part:
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "sample_size": 1024}
    return "AutoencoderKL", levels | sizes | {"latent_channels": channels}


_CLIP_L = _encoder(768, 3072, 12, 12, projection_dim=768)
_CLIP_G = _encoder(1280, 5120, 32, 20, projection_dim=1280)
_T5_XXL = {
    "d_model": 4096,
    "d_ff": 10_240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
}
_MISTRAL_SMALL = {
    "text_config": _encoder(5120, 32_768, 40, 32, num_key_value_heads=8, head_dim=128, vocab_size=131_072),
    "tie_word_embeddings": False,
}
_QWEN_VL_7B = {
    "text_config": _encoder(3584, 18_944, 28, 28, num_key_value_heads=4, vocab_size=152_064)
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}},
    "vision_config": {"hidden_size": 1280, "out_hidden_size": 3584},
}
_QWEN3_4B = _encoder(2560, 9728, 36, 32, num_key_value_heads=8, head_dim=128)
_SDXL = {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_SD3_MEDIUM = {
    "num_layers": 24,
    "num_attention_heads": 24,
    "caption_projection_dim": 1536,
    "pos_embed_max_size": 192,
}
# The 1.3B model's blocks, with the inputs of the 14B model that starts from an image.
_WAN_SMALL = {
    "num_layers": 30,
    "num_attention_heads": 12,
    "ffn_dim": 8960,
    "in_channels": 36,
    "image_dim": 1280,
    "added_kv_proj_dim": 1536,
}
_FLOW: Part = ("FlowMatchEulerDiscreteScheduler", {})


def _sdxl(asked: Request) -> Arguments:
    return {
        "sample": asked.new(asked.rows, 4, asked.height, asked.width),
        "timestep": asked.new(asked.rows),
        "encoder_hidden_states": asked.new(asked.rows, 77, 2048),
        "added_cond_kwargs": {
            "text_embeds": asked.new(asked.rows, 1280),
            "time_ids": asked.new(asked.rows, 6),
        },
    }


def _sd3(asked: Request) -> Arguments:
    return {
        "hidden_states": asked.new(asked.rows, 16, asked.height, asked.width),
        "timestep": asked.new(asked.rows),
        "encoder_hidden_states": asked.new(asked.rows, 77 + 256, 4096),
        "pooled_projections": asked.new(asked.rows, 2048),
    }


def _flux(asked: Request) -> Arguments:
    return {
        "hidden_states": asked.new(asked.rows, asked.patches, 64),
        "timestep": asked.new(asked.rows),
        "guidance": asked.new(asked.rows),
        "encoder_hidden_states": asked.new(asked.rows, 512, 4096),
        "pooled_projections": asked.new(asked.rows, 768),
        "img_ids": asked.new(asked.patches, 3),
        "txt_ids": asked.new(512, 3),
    }


def _flux2(asked: Request) -> Arguments:
    """With a picture to edit, which it scales to a million pixels."""
    tokens = asked.patches + 4096
    return {
        "hidden_states": asked.new(asked.rows, tokens, 128),
        "timestep": asked.new(asked.rows),
        "guidance": asked.new(asked.rows),
        "encoder_hidden_states": asked.new(asked.rows, 512, 15_360),
        "img_ids": asked.new(asked.rows, tokens, 4),
        "txt_ids": asked.new(asked.rows, 512, 4),
    }


def _qwen_image(asked: Request) -> Arguments:
    return {
        "hidden_states": asked.new(asked.rows, asked.patches, 64),
        "timestep": asked.new(asked.rows),
        "encoder_hidden_states": asked.new(asked.rows, 512, 3584),
        "encoder_hidden_states_mask": asked.new(asked.rows, 512, dtype=torch.long),
        "img_shapes": [[(1, asked.height // 2, asked.width // 2)]] * asked.rows,
    }


def _z_image(asked: Request) -> Arguments:
    return {
        "x": [asked.new(16, 1, asked.height, asked.width) for _ in range(asked.rows)],
        "t": asked.new(asked.rows),
        "cap_feats": [asked.new(512, 2560) for _ in range(asked.rows)],
    }


def _wan(asked: Request) -> Arguments:
    return {
        "hidden_states": asked.new(asked.rows, 36, asked.frames, asked.height, asked.width),
        "timestep": asked.new(asked.rows),
        "encoder_hidden_states": asked.new(asked.rows, 512, 4096),
        "encoder_hidden_states_image": asked.new(asked.rows, 257, 1280),
    }


PIPELINES = {
    "SDXL": Pipeline(
        "StableDiffusionXLPipeline",
        {
            "unet": ("UNet2DConditionModel", _SDXL),
            "text_encoder": ("CLIPTextModel", _CLIP_L),
            "text_encoder_2": ("CLIPTextModelWithProjection", _CLIP_G),
            "vae": _vae(4),
            "scheduler": ("EulerDiscreteScheduler", {}),
        },
        _sdxl,
        branches=2,
    ),
    "SD3-medium": Pipeline(
        "StableDiffusion3Pipeline",
        {
            "transformer": ("SD3Transformer2DModel", _SD3_MEDIUM),
            "text_encoder": ("CLIPTextModelWithProjection", _CLIP_L),
            "text_encoder_2": ("CLIPTextModelWithProjection", _CLIP_G),
            "text_encoder_3": ("T5EncoderModel", _T5_XXL),
            "vae": _vae(16),
            "scheduler": _FLOW,
        },
        _sd3,
        branches=2,
        prompt_tokens=256,
    ),
    "FLUX.1-dev": Pipeline(
        "FluxPipeline",
        {
            "transformer": ("FluxTransformer2DModel", {"guidance_embeds": True}),
            "text_encoder": ("CLIPTextModel", _CLIP_L),
            "text_encoder_2": ("T5EncoderModel", _T5_XXL),
            "vae": _vae(16),
            "scheduler": _FLOW,
        },
        _flux,
        branches=1,
    ),
    "FLUX.2-dev": Pipeline(
        "Flux2Pipeline",
        {
            "transformer": ("Flux2Transformer2DModel", {}),
            "text_encoder": ("Mistral3ForConditionalGeneration", _MISTRAL_SMALL),
            "vae": ("AutoencoderKLFlux2", {}),
            "scheduler": _FLOW,
        },
        _flux2,
        branches=1,
        takes_image=True,
    ),
    "Qwen-Image": Pipeline(
        "QwenImagePipeline",
        {
            "transformer": ("QwenImageTransformer2DModel", {}),
            "text_encoder": ("Qwen2_5_VLForConditionalGeneration", _QWEN_VL_7B),
            "vae": ("AutoencoderKLQwenImage", {}),
            "scheduler": _FLOW,
        },
        _qwen_image,
        branches=2,
        prompt_tokens=1058,
    ),
    "Z-Image": Pipeline(
        "ZImagePipeline",
        {
            "transformer": ("ZImageTransformer2DModel", {}),
            "text_encoder": ("Qwen3Model", _QWEN3_4B),
            "vae": _vae(16),
            "scheduler": _FLOW,
        },
        _z_image,
        branches=2,
    ),
    "Wan-1.3B-I2V": Pipeline(
        "WanImageToVideoPipeline",
        {
            "transformer": ("WanTransformer3DModel", _WAN_SMALL),
            "text_encoder": ("UMT5EncoderModel", _T5_XXL | {"vocab_size": 256_384}),
            "image_encoder": ("CLIPVisionModel", _encoder(1280, 5120, 32, 16, patch_size=14)),
            "vae": ("AutoencoderKLWan", {}),
            "scheduler": (
                "UniPCMultistepScheduler",
                {"prediction_type": "flow_prediction", "use_flow_sigmas": True},
            ),
        },
        _wan,
        branches=2,
        takes_image=True,
    ),
}


def save_configs(name: str, parent: Path, **changes: dict[str, Any]) -> Path:
    """Returns a folder that holds nothing but the pipeline's configs. `changes` are by component."""
    folder = parent / name
    index: dict[str, Any] = {"_class_name": PIPELINES[name].kind}
    for component, (kind, published) in PIPELINES[name].parts.items():
        settings = published | changes.get(component, {})
        place = folder / component
        place.mkdir(parents=True, exist_ok=True)
        if hasattr(diffusers, kind):
            index[component] = ["diffusers", kind]
            file = "scheduler_config.json" if component == "scheduler" else "config.json"
            (place / file).write_text(json.dumps(settings), "utf-8")
        else:
            index[component] = ["transformers", kind]
            getattr(transformers, kind).config_class(**json.loads(json.dumps(settings))).save_pretrained(
                place
            )
    (folder / "model_index.json").write_text(json.dumps(index), "utf-8")
    return folder
