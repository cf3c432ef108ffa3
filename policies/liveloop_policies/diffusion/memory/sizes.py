"""What a pipeline's memory depends on, read from its modules. All sizes are in bytes."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Linear, Module

from liveloop_core.config import DiffusionConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.memory.cards import FLOAT
from liveloop_policies.placement import blocks_of

_ROUNDED = 0.5 + 1 / 64 + FLOAT / (64 * 256)  # of a weight in NF4, with its share of two levels of scales
_ROUNDED_TABLES = 3072  # of each such layer
_CLIP_TOKENS = 77  # which some pipelines put before the other encoder's
_USUAL_TEXT_TOKENS = 512
_USUAL_SIZE = (1024, 1024)
_PER_PICTURE = re.compile(r"norm|mod|emb|ada", re.IGNORECASE)  # layers that see a timestep, and no tokens


@dataclass(frozen=True)
class Block:
    weights: int
    width: int
    hidden: int  # its widest activation
    share: float = 1.0  # of the tokens, which a U-Net has fewer of on each level


@dataclass(frozen=True)
class DenoiserSizes:
    weights: int
    rounded_weights: int
    largest_layer: int
    adapter: int  # its parameters at rank 1
    trained: int  # the parameters that full training changes
    blocks: tuple[Block, ...]
    carried: float  # for each token, what lasts through a pass: skip connections, or a timestep's embedding
    can_checkpoint: bool
    can_offload: bool


@dataclass(frozen=True)
class EncoderSizes:
    weights: int
    largest_layer: int
    width: int
    layers: int
    heads: int
    logits: int  # for each token; a language model computes them though nothing reads them
    reads_text: bool


@dataclass(frozen=True)
class VaeSizes:
    number: int
    widest: float  # the channels of its largest activation, for each pixel
    is_causal: bool  # it takes a few frames at a time, and keeps the last two inputs of each convolution
    tile: int | None  # in pixels


@dataclass(frozen=True)
class Sizes:
    number: int  # the bytes of one, in the denoiser's dtype
    denoisers: tuple[DenoiserSizes, ...]
    encoders: tuple[EncoderSizes, ...]
    vae: VaeSizes | None
    other_weights: int  # the VAE's, and those of any other part that stays on the card
    size: tuple[int, int]  # of a request that names none
    frames: int
    has_own_size: bool  # else a workflow runs it at the next stage's
    can_resize: bool
    makes_video: bool
    needs_image: bool
    has_reference: bool  # an image that it is given becomes tokens of its own
    max_images: int  # that a request may come with
    branches: int  # of guidance, at the most
    token_side: int  # in pixels
    token_frames: int
    token_values: int  # of the denoiser's input
    text_tokens: int
    text_width: int


def read_sizes(config: DiffusionConfig, dtype: str) -> Sizes:
    # diffusers takes seconds to import, and a plan for language policies has no need of it.
    from liveloop_policies.diffusion.abilities import Abilities, Wish
    from liveloop_policies.diffusion.memory.skeletons import read_skeletons

    index, models, pipeline = read_skeletons(config)
    first = models[index.denoisers[0]]
    try:
        abilities = Abilities(pipeline, first, config)
    except ConfigError as error:
        raise ConfigError(f"cannot serve {config.model}: {error}") from None
    usual = abilities.plan(Wish())
    takes = inspect.signature(pipeline.__call__).parameters
    settings = {name: parameter.default for name, parameter in takes.items()} | usual.arguments
    number = getattr(torch, dtype).itemsize
    numbers = {name: FLOAT if name in index.in_float32 else number for name in models}
    encoders = {
        name: _encoder(model, numbers[name], name in index.text_encoders)
        for name, model in models.items()
        if "encoder" in name and hasattr(model.config, "get_text_config")
    }
    others = models.keys() - encoders.keys() - set(index.denoisers)
    has_token_timesteps = bool(index.entries.get("expand_timesteps"))
    vae = models.get("vae")
    patch = _patch(first, vae)
    scale = getattr(pipeline, "vae_scale_factor_spatial", getattr(pipeline, "vae_scale_factor", 1))
    guides = "negative_prompt" in takes or "negative_prompt_embeds" in takes
    return Sizes(
        number=number,
        denoisers=tuple(
            _denoiser(models[name], number, config.train.layers, has_token_timesteps)
            for name in index.denoisers
        ),
        encoders=tuple(encoders.values()),
        vae=None if vae is None else _vae(vae, numbers["vae"]),
        other_weights=sum(_weights(models[name], numbers[name]) for name in others),
        size=usual.size or _USUAL_SIZE,
        frames=usual.frames,
        has_own_size=abilities.own_size is not None,
        can_resize=abilities.fixed_size is None,
        makes_video=abilities.makes_video,
        needs_image=abilities.needs_image,
        has_reference="image" in takes and "strength" not in takes and not abilities.makes_video,
        max_images=abilities.max_images,
        branches=2 if guides and settings.get("true_cfg_scale", 2) > 1 else 1,
        token_side=scale * patch,
        token_frames=getattr(pipeline, "vae_scale_factor_temporal", 1),
        token_values=first.config.get("in_channels", 64) * patch**2,
        text_tokens=(settings.get("max_sequence_length") or _USUAL_TEXT_TOKENS) + _CLIP_TOKENS,
        text_width=max((layer.in_features for name, layer in _linears(first) if _is_outer(name)), default=0),
    )


def _is_outer(name: str) -> bool:
    """The layer that takes in the prompt is among those that lie in no block."""
    return not re.search(r"\.\d+\.\D", name)


def _linears(model: Module) -> Iterator[tuple[str, Linear]]:
    return ((name, part) for name, part in model.named_modules() if isinstance(part, Linear))


def _is_exact(model: Any, name: str) -> bool:
    """diffusers keeps some layers in float32, whatever the dtype. transformers does so only in float16."""
    kept = () if hasattr(model, "config_class") else getattr(model, "_keep_in_fp32_modules", None) or ()
    return any(part in kept for part in name.split("."))


def _weights(model: Any, number: int) -> int:
    parameters = model.named_parameters()
    own = sum(each.numel() * (FLOAT if _is_exact(model, name) else number) for name, each in parameters)
    return int(own + sum(buffer.nbytes for buffer in model.buffers()))


def _largest_layer(model: Module, number: int) -> int:
    return number * max(sum(each.numel() for each in part.parameters(False)) for part in model.modules())


def _patch(denoiser: Any, vae: Any) -> int:
    """The latent's positions along a token's side. Flux's pipelines pack two by two into the channels."""
    settings = denoiser.config
    patch = settings.get("patch_size") or settings.get("all_patch_size") or 1
    side = int(patch if isinstance(patch, int) else patch[-1])
    channels = 0 if vae is None else vae.config.get("latent_channels") or vae.config.get("z_dim") or 0
    is_packed = (
        side == 1 and not hasattr(denoiser, "down_blocks") and settings.get("in_channels", 0) >= 4 * channels
    )
    return 2 if channels and is_packed else side


def _denoiser(model: Any, number: int, layers: str, has_token_timesteps: bool) -> DenoiserSizes:
    is_unet = hasattr(model, "down_blocks")
    units = [] if is_unet else blocks_of(model)
    blocks = list(_unet_blocks(model, number)) if is_unet else [_block(unit, number) for unit in units]
    carried = 0.0
    if is_unet:
        carried = number * sum(block.width * block.share for block in blocks if not block.weights)
    elif not blocks:  # any list's members are taken for its blocks
        lists = (part for part in model.children() if isinstance(part, torch.nn.ModuleList))
        blocks = [_block(unit, number) for part in lists for unit in part] or [_block(model, number)]
    if has_token_timesteps:  # six modulations for each token, and a block's sum of them in float32
        carried += blocks[0].width * (7 * number + 12 * FLOAT)
    rounded = [layer.weight.numel() for name, layer in _linears(model) if not _is_exact(model, name)]
    saved = sum(int(count * (number - _ROUNDED)) - _ROUNDED_TABLES for count in rounded)
    adapted = (layer for name, layer in _linears(model) if re.search(layers, name))
    weights = _weights(model, number)
    return DenoiserSizes(
        weights=weights,
        rounded_weights=weights - saved,
        largest_layer=_largest_layer(model, number),
        adapter=sum(layer.in_features + layer.out_features for layer in adapted),
        trained=sum(each.numel() for name, each in model.named_parameters() if re.search(layers, name)),
        blocks=tuple(blocks),
        carried=carried,
        can_checkpoint=bool(model._supports_gradient_checkpointing),
        can_offload=bool(units),
    )


def _block(block: Module, number: int, share: float = 1.0) -> Block:
    layers = [layer for name, layer in _linears(block) if not _PER_PICTURE.search(name)]
    widths = Counter(layer.in_features for layer in layers)
    return Block(
        weights=number * sum(each.numel() for each in block.parameters()),
        width=max(widths, key=lambda width: (widths[width], -width), default=0),
        hidden=max((max(layer.in_features, layer.out_features) for layer in layers), default=0),
        share=share,
    )


def _unet_blocks(model: Any, number: int) -> Iterator[Block]:
    """A residual block is told from the others by having no `weights`, as a U-Net is never offloaded."""
    lowest = len(model.down_blocks) - 1
    levels = [*enumerate(model.down_blocks), (lowest, model.mid_block), *enumerate(model.up_blocks[::-1])]
    for level, stage in levels:
        for resnet in getattr(stage, "resnets", ()):
            yield Block(0, resnet.in_channels, resnet.out_channels, 4.0**-level)
        for attention in getattr(stage, "attentions", ()):
            for unit in getattr(attention, "transformer_blocks", [attention]):
                yield _block(unit, number, 4.0**-level)


def _encoder(model: Any, number: int, reads_text: bool) -> EncoderSizes:
    settings = model.config.get_text_config()
    head = getattr(model, "lm_head", None)
    return EncoderSizes(
        weights=_weights(model, number),
        largest_layer=_largest_layer(model, number),
        width=settings.hidden_size,
        layers=settings.num_hidden_layers,
        heads=settings.num_attention_heads,
        logits=0 if head is None else head.out_features,
        reads_text=reads_text,
    )


def _vae(model: Any, number: int) -> VaeSizes:
    """A decoder's last upsampling brings the second level's channels to the full size."""
    settings = model.config
    base = settings.get("decoder_base_dim") or settings.get("base_dim") or 256
    channels = settings.get("block_out_channels") or [base * each for each in settings.get("dim_mult", [1])]
    is_causal = any(isinstance(part, torch.nn.Conv3d) for part in model.modules())
    patch = (settings.get("patch_size") or 1) if is_causal else 1  # of pixels, which it takes as channels
    side = getattr(model, "tile_sample_min_size", None) or getattr(model, "tile_sample_min_height", None)
    return VaeSizes(
        number=number,
        widest=max(channels[:2]) / patch**2,
        is_causal=is_causal,
        tile=side * getattr(model, "tile_sample_min_width", side) if isinstance(side, int) else None,
    )
