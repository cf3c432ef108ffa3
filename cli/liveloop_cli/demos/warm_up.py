"""What the toys can do before any reward: each has one choice to make, and makes it at random.

Flux paints one flat colour. Wan keeps the colour that it is given, and moves a band of light across it, to
the left or to the right. The denoisers are trained to do so. The VAEs' weights are set here and not trained,
so that a latent's channels are red, green, blue and the light.
"""

import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch.nn.functional import mse_loss, pad, pixel_unshuffle

from liveloop_cli.demos import toy_pipelines
from liveloop_cli.demos.toy_pipelines import CHANNELS, FRAMES, SIDE, TOKENS

_STEPS = 800
_BATCH = 64
_CELLS = SIDE // 4  # along a latent's side
_DEVIATION = 0.5  # of a colour's channel, by which a latent is divided
_LIGHT = 3  # the channel
_EARLIER_LIGHT = 4  # in the decoder: the light of the frame before

# From noisy latents, their noise levels and their colours.
_Velocity = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]


def build(kind: str, folder: Path, seed: int, prompts: Sequence[str]) -> None:
    """`kind` is "flux" or "wan"."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    for library in (diffusers, transformers):
        library.logging.disable_progress_bar()
    words = toy_pipelines.tokenizer(word for prompt in prompts for word in prompt.split())
    pipeline = {"flux": _flux, "wan": _wan}[kind](words, list(prompts))
    partial = folder.with_suffix(".partial")
    pipeline.save_pretrained(partial)
    partial.rename(folder)


def _flux(words: Any, prompts: list[str]) -> Any:
    pipeline = _without_dropout(toy_pipelines.flux(words))
    _make_linear(pipeline.vae)
    pipeline.vae.register_to_config(scaling_factor=1 / _DEVIATION)
    with torch.no_grad():
        text, pooled, text_ids = pipeline.encode_prompt(prompts, max_sequence_length=TOKENS)
    image_ids = pipeline.prepare_latents(1, CHANNELS, SIDE, SIDE, torch.float32, "cpu", None)[1]

    def pictures(colours: torch.Tensor) -> torch.Tensor:
        """Flux's denoiser takes a row for each patch of 2 by 2."""
        return pixel_unshuffle(_flat(colours), 2).flatten(2).transpose(1, 2).contiguous()

    def velocity(noisy: torch.Tensor, sigmas: torch.Tensor, _: torch.Tensor) -> Any:
        said = torch.randint(len(prompts), (len(noisy),))
        return pipeline.transformer(noisy, text[said], pooled[said], sigmas, image_ids, text_ids)[0]

    _teach_flow(pipeline.transformer, pictures, velocity)
    return pipeline


def _wan(words: Any, prompts: list[str]) -> Any:
    # Wan knows only its patches' relative places. With a whole row in each, it can tell left from right.
    transformer = toy_pipelines.wan_transformer(patch_size=(1, 1, _CELLS))
    vae = toy_pipelines.video_vae(blocks=0)
    _make_linear(vae)
    _decode_light(vae.decoder)
    vae.register_to_config(latents_std=[_DEVIATION] * CHANNELS)
    pipeline = _without_dropout(toy_pipelines.wan(words, transformer=transformer, vae=vae))
    with torch.no_grad():
        text, _ = pipeline.encode_prompt(prompts, None, False, max_sequence_length=TOKENS)
        grey = torch.zeros(1, 3, SIDE, SIDE)
        given_grey = pipeline.prepare_latents(grey, 1, CHANNELS, SIDE, SIDE, FRAMES, torch.float32)[1]

    def velocity(noisy: torch.Tensor, sigmas: torch.Tensor, colours: torch.Tensor) -> Any:
        given = given_grey.repeat(len(noisy), 1, 1, 1, 1)  # a mask, and then the picture as the first frame
        pictures = _flat(colours)
        given[:, -CHANNELS:, 0] = pictures + 0.1 * torch.randn_like(pictures)  # Flux's are not quite flat
        said = torch.randint(len(prompts), (len(noisy),))
        return transformer(torch.cat([noisy, given], 1), sigmas * 1000, text[said])[0]

    _teach_flow(transformer, _clips, velocity)
    return pipeline


def _without_dropout(pipeline: Any) -> Any:
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipeline


def _flat(colours: torch.Tensor) -> torch.Tensor:
    """Latents of pictures, with no light."""
    return pad(colours / _DEVIATION, (0, CHANNELS - 3))[..., None, None].expand(-1, -1, _CELLS, _CELLS)


def _clips(colours: torch.Tensor) -> torch.Tensor:
    """Latents of a first and a last frame. The light leaves the middle at up to a pixel a frame."""
    clips = torch.stack([_flat(colours)] * 2, 2)
    speeds = 2 * torch.rand(len(colours), 1, 1, 1) - 1
    places = speeds * torch.tensor([0, FRAMES - 1]).view(2, 1, 1) / SIDE
    columns = (torch.arange(_CELLS) + 0.5) / _CELLS - 0.5
    clips[:, _LIGHT] = math.sqrt(2) * torch.cos(2 * math.pi * (columns - places))
    return clips


def _teach_flow(model: Any, examples: Callable[[torch.Tensor], torch.Tensor], velocity: _Velocity) -> None:
    def loss() -> torch.Tensor:
        colours = 0.9 * torch.cos(math.pi * torch.rand(_BATCH, 3))  # vivid, since four steps dull them
        clean = examples(colours)
        sigmas = torch.rand(_BATCH).sqrt()  # mostly high, where the choices are made
        noise = torch.randn_like(clean)
        noisy = clean.lerp(noise, sigmas.view(-1, *[1] * (clean.ndim - 1)))
        return mse_loss(velocity(noisy, sigmas, colours), noise - clean)

    _fit(model, loss, _STEPS, 5e-3)


def _fit(model: Any, loss: Callable[[], torch.Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def pass_channels_through(vae: Any) -> None:
    """Make each layer copy its input. So narrow a network would take minutes to learn to carry a colour."""
    for name, layer in vae.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d) and layer.bias is not None:
            layer.weight.zero_()
            layer.bias.zero_()
            if not name.endswith(("conv2", "proj")):  # which end the residual branches
                outputs, inputs, *kernel = layer.weight.shape
                middle = (
                    [-1, *(side // 2 for side in kernel[1:])]
                    if len(kernel) == 3
                    else [k // 2 for k in kernel]
                )
                is_doubling = name.endswith("time_conv")  # which makes two frames of one
                for channel in range(outputs if is_doubling else min(inputs, outputs)):
                    layer.weight[(channel, channel % inputs, *middle)] = 1
    # Constants in the spare channels keep normalisation from erasing how strong a colour is.
    for layer in (vae.encoder.conv_in, vae.decoder.conv_in):
        layer.bias[CHANNELS::2], layer.bias[CHANNELS + 1 :: 2] = 2, -2


@torch.no_grad()
def _make_linear(vae: Any) -> None:
    """Two huge constants fix the last normalisation's divisor, and leave SiLU only its slope of a half."""
    pass_channels_through(vae)
    huge = 1000.0
    above, below, empty = 5, 6, 7  # spare channels, of the 8 that Wan's narrowest layers have
    for half in (vae.encoder, vae.decoder):
        constants = half.conv_in.bias
        constants.zero_()
        constants[above] = huge
        constants[below] = -huge
        weight = half.conv_out.weight
        weight[CHANNELS:] = 0
        weight *= 2 * constants.square().mean().sqrt()
        weight[:, empty] = -weight.sum(1)  # which gives back the mean that a group's normalisation takes off


@torch.no_grad()
def _decode_light(decoder: Any) -> None:
    """Add the light to every colour, and fade it from each latent frame into the next."""
    decoder.conv_in.weight[_EARLIER_LIGHT, _LIGHT, -2, 1, 1] = 1
    lights = slice(_LIGHT, _EARLIER_LIGHT + 1)
    for block in decoder.up_blocks[:-1]:
        upsampler = block.upsamplers[0]
        # Of the two frames that it makes of one, the first ends halfway, and the second starts there.
        first, second = upsampler.time_conv.weight.chunk(2)
        first[_LIGHT, lights, -1] = 0.5
        second[_EARLIER_LIGHT, lights, -1] = 0.5
        for channel in (_LIGHT, _EARLIER_LIGHT):
            upsampler.resample[1].weight[channel, channel, 1] = 1 / 3  # a blur along the row
    weight = decoder.conv_out.weight
    weight[:, _LIGHT] = 0.7 * weight[0, 0]


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
