"""Flux and Wan pipelines of the real classes, at a toy's size and with random weights."""

from collections.abc import Iterable
from typing import Any

import diffusers
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SIDE, FRAMES, TOKENS = 16, 5, 8
CHANNELS = 4  # of a latent
_TEXT_WIDTH = 16


def tokenizer(words: Iterable[str]) -> Any:
    vocabulary = {word: at for at, word in enumerate(["<pad>", "<unk>", *sorted(set(words))])}
    splitter = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", unk_token="<unk>", model_max_length=TOKENS
    )


def clip_config(vocabulary: int) -> Any:
    return transformers.CLIPTextConfig(
        vocab_size=vocabulary,
        hidden_size=_TEXT_WIDTH,
        intermediate_size=_TEXT_WIDTH,
        projection_dim=_TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=TOKENS,
        bos_token_id=1,
        eos_token_id=0,
        pad_token_id=0,
    )


def image_vae() -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[16] * 3,
        latent_channels=CHANNELS,
        norm_num_groups=1,
        mid_block_add_attention=False,
        scaling_factor=1.0,
        shift_factor=0.0,
    )


def flux(words: Any, **settings: Any) -> Any:
    """`settings` are its transformer's."""
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4 * CHANNELS,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=_TEXT_WIDTH,
        pooled_projection_dim=_TEXT_WIDTH,
        axes_dims_rope=(4, 6, 6),
        **settings,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=image_vae(),
        text_encoder=transformers.CLIPTextModel(clip_config(len(words))),
        tokenizer=words,
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_t5_settings(len(words)))),
        tokenizer_2=words,
        transformer=transformer,
    )


def wan_transformer(**settings: Any) -> Any:
    defaults = {"in_channels": 2 * CHANNELS + 4, "out_channels": CHANNELS}  # with the image, and its mask
    return diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=18,
        text_dim=_TEXT_WIDTH,
        freq_dim=32,
        ffn_dim=64,
        num_layers=2,
        rope_max_seq_len=32,
        **defaults | settings,
    )


def video_vae(blocks: int = 1) -> Any:
    return diffusers.AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 1, 1],
        num_res_blocks=blocks,
        temperal_downsample=[True, True],
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
        scale_factor_spatial=4,
    )


def wan(words: Any, **parts: Any) -> Any:
    """`parts` are further arguments of the pipeline."""
    vae = video_vae()
    defaults = {
        "tokenizer": words,
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**_t5_settings(len(words)))),
        "vae": vae,
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True
        ),
        "transformer": wan_transformer(),
    }
    return diffusers.WanImageToVideoPipeline(**defaults | parts)


def _t5_settings(vocabulary: int) -> dict[str, int]:
    widths = dict.fromkeys(("d_model", "d_kv", "d_ff"), _TEXT_WIDTH)
    return {"vocab_size": vocabulary, "num_layers": 1, "num_heads": 1, **widths}
