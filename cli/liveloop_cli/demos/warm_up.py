"""Supervised training of the toys: Flux paints one flat colour, and Wan keeps the colour that it is given.

With random weights the video would ignore the image, and no reward could reach the first stage.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch.nn.functional import mse_loss, pixel_unshuffle

from liveloop_cli.demos import toy_pipelines
from liveloop_cli.demos.toy_pipelines import CHANNELS, FRAMES, SIDE, TOKENS

_EXAMPLES, _BATCH = 256, 64


def build(kind: str, folder: Path, seed: int, prompts: Sequence[str]) -> None:
    """`kind` is "flux" or "wan"."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    for library in (diffusers, transformers):
        library.logging.disable_progress_bar()
    words = toy_pipelines.tokenizer(word for prompt in prompts for word in prompt.split())
    pipeline = getattr(toy_pipelines, kind)(words)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    {"flux": _teach_flux, "wan": _teach_wan}[kind](pipeline, list(prompts))
    pipeline.save_pretrained(partial := folder.with_suffix(".partial"))
    partial.rename(folder)


def _teach_flux(pipeline: Any, prompts: list[str]) -> None:
    _teach_vae(vae := pipeline.vae, (SIDE, SIDE), 300)
    with torch.no_grad():
        latents = vae.encode(_flat(_colours(_EXAMPLES), SIDE, SIDE)).latent_dist.mode()
        vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
        # Flux's denoiser takes a row for each patch of 2 by 2.
        patches = pixel_unshuffle((latents - latents.mean()) / latents.std(), 2)
        clean = patches.flatten(2).transpose(1, 2).contiguous()
        text, pooled, text_ids = pipeline.encode_prompt(prompts, max_sequence_length=TOKENS)
    _, image_ids = pipeline.prepare_latents(1, CHANNELS, SIDE, SIDE, torch.float32, "cpu", None, clean)

    def velocity(noisy: torch.Tensor, sigmas: torch.Tensor, _: torch.Tensor) -> Any:
        said = torch.randint(len(prompts), (len(noisy),))
        return pipeline.transformer(noisy, text[said], pooled[said], sigmas, image_ids, text_ids)[0]

    _teach_flow(pipeline.transformer, clean, velocity, 1000)


def _teach_wan(pipeline: Any, prompts: list[str]) -> None:
    _teach_vae(vae := pipeline.vae, (FRAMES, SIDE, SIDE), 200)
    with torch.no_grad():
        colours = _colours(_EXAMPLES)
        latents = vae.encode(_flat(colours, FRAMES, SIDE, SIDE)).latent_dist.mode()
        means, deviations = (of(latents, (0, 2, 3, 4), keepdim=True) for of in (torch.mean, torch.std))
        vae.register_to_config(
            latents_mean=means.flatten().tolist(), latents_std=deviations.flatten().tolist()
        )
        shape = (latents.shape[1], SIDE, SIDE, FRAMES, torch.float32)
        images = torch.cat(
            [pipeline.prepare_latents(one[None], 1, *shape)[1] for one in _flat(colours, SIDE, SIDE)]
        )
        text, _ = pipeline.encode_prompt(prompts, None, False, max_sequence_length=TOKENS)

    def velocity(noisy: torch.Tensor, sigmas: torch.Tensor, rows: torch.Tensor) -> Any:
        said = torch.randint(len(prompts), (len(noisy),))
        return pipeline.transformer(torch.cat([noisy, images[rows]], 1), sigmas * 1000, text[said])[0]

    _teach_flow(pipeline.transformer, (latents - means) / deviations, velocity, 1000)


@torch.no_grad()
def pass_channels_through(vae: Any) -> None:
    """From random weights so narrow a network would take minutes to learn to carry three numbers."""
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


def _teach_vae(vae: Any, shape: tuple[int, ...], steps: int) -> None:
    def loss() -> torch.Tensor:
        pixels = _flat(_colours(4), *shape)
        latents = vae.encode(pixels).latent_dist.mode()
        # The noise makes the decoder forgive what a small denoiser gets wrong.
        noisy = latents + 0.1 * latents.std().detach() * torch.randn_like(latents)
        return mse_loss(vae.decode(noisy).sample, pixels)

    pass_channels_through(vae)
    _fit(vae, loss, steps, 7e-4)


def _teach_flow(
    model: Any,
    clean: torch.Tensor,
    velocity: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any],
    steps: int,
) -> None:
    def loss() -> torch.Tensor:
        rows, sigmas = torch.randint(len(clean), (_BATCH,)), torch.rand(_BATCH)
        noise = torch.randn_like(clean[rows])
        noisy = clean[rows].lerp(noise, sigmas.view(-1, *[1] * (clean.ndim - 1)))
        return mse_loss(velocity(noisy, sigmas, rows), noise - clean[rows])

    _fit(model, loss, steps, 5e-3)


def _fit(model: Any, loss: Callable[[], torch.Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def _colours(count: int) -> torch.Tensor:
    return 0.9 * (2 * torch.rand(count, 3) - 1)


def _flat(colours: torch.Tensor, *shape: int) -> torch.Tensor:
    return colours.view(-1, 3, *[1] * len(shape)).expand(-1, -1, *shape)


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
