"""Checkpoints of real classes and sizes, with random weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
END = "<|im_end|>"
BYTES = 256  # the tokens that stand for text; the end token follows them
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role + '\n' + message.content + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\n' }}{% endif %}"
)
_QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_TINY_QWEN3 = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def save_qwen3(folder: Path, is_tiny: bool) -> None:
    sizes = _TINY_QWEN3 if is_tiny else _QWEN3_4B
    config = transformers.Qwen3Config(
        **sizes, tie_word_embeddings=True, max_position_embeddings=40_960, eos_token_id=BYTES
    )
    _made(lambda: transformers.Qwen3ForCausalLM(config)).save_pretrained(folder)
    byte_tokenizer(sizes["vocab_size"], chat_template=_CHAT_TEMPLATE).save_pretrained(folder)


def save_sd3(folder: Path, is_tiny: bool) -> None:
    """Stable Diffusion 3 Medium without its optional T5."""
    import diffusers  # only this check needs it

    def encoder(width: int, layers: int) -> Any:
        config = transformers.CLIPTextConfig(
            vocab_size=BYTES + 1,
            hidden_size=width,
            intermediate_size=4 * width,
            projection_dim=width,
            num_hidden_layers=layers,
            num_attention_heads=max(1, width // 64),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), BYTES),
        )
        return _made(lambda: transformers.CLIPTextModelWithProjection(config))

    encoders = [encoder(16, 2), encoder(16, 2)] if is_tiny else [encoder(768, 12), encoder(1280, 32)]
    heads, head_width, layers = (2, 8, 2) if is_tiny else (24, 64, 24)
    transformer = _made(
        lambda: diffusers.SD3Transformer2DModel(
            num_layers=layers,
            num_attention_heads=heads,
            attention_head_dim=head_width,
            caption_projection_dim=heads * head_width,
            joint_attention_dim=32 if is_tiny else 4096,
            pooled_projection_dim=sum(each.config.projection_dim for each in encoders),
        )
    )
    vae = _made(
        lambda: diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[32] * 4 if is_tiny else [128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            shift_factor=0.0,
        )
    )
    words = byte_tokenizer(BYTES + 1, model_max_length=77)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    first, second = encoders
    pipeline = diffusers.StableDiffusion3Pipeline(
        transformer, scheduler, vae, first, words, second, words, None, None
    )
    pipeline.save_pretrained(folder)


def _made(build: Callable[[], Any]) -> Any:
    """On the GPU, where billions of random numbers take seconds."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(DEVICE):
            return build()
    finally:
        torch.set_default_dtype(torch.float32)


def byte_tokenizer(size: int, **settings: Any) -> Any:
    """A token for each byte, and made-up words for the rest of the vocabulary."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), END, *(f"w{at}" for at in range(BYTES + 1, size))]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, pad_token=END, **settings
    )
