"""What a pipeline's server and its trainer need on a card, in bytes.

The factors count the tensors of diffusers' layers. `python -m benchmarks.memory_plan.diffusion` holds them
against traces.
"""

import math
from dataclasses import dataclass
from enum import Enum

from liveloop_core.config import DiffusionTrainConfig
from liveloop_core.config.diffusion import MAX_BATCH_PIXELS
from liveloop_policies.diffusion.holding import Holding
from liveloop_policies.diffusion.memory.sizes import Block, DenoiserSizes, EncoderSizes, Sizes
from liveloop_policies.memory.cards import FLOAT

ADAPTERS = 4  # the versions on a server's card at once: served, on trial, still finishing, and arriving
_REFERENCE_PIXELS = 1024 * 1024  # to which pipelines that edit a picture scale it
_ENCODED_TOKENS = 1152  # Qwen-Image reads over a thousand, however few it keeps
_LATENTS = 8  # that a run holds: its own, its outputs, a solver's history and the image's


class Base(Enum):
    """How the frozen denoisers are held."""

    WHOLE = "whole"
    OFFLOADED = "offloaded"  # the trainer's blocks are in host memory
    ROUNDED = "rounded"  # to NF4, in the server and in the trainer


@dataclass(frozen=True)
class Shape:
    """The largest that a request may ask for."""

    pixels: int
    frames: int
    images: int = 1  # that it comes with, if its pipeline takes any


@dataclass(frozen=True)
class Needs:
    weights: int  # which never leave the card
    working: int  # at its peak
    host: int  # moved off the card

    @property
    def tensors(self) -> int:
        return self.weights + self.working


def serving_needs(
    sizes: Sizes, train: DiffusionTrainConfig, base: Base, holding: Holding, shape: Shape, runs: int
) -> Needs:
    """The encoders, the denoisers and the VAE take turns, so only the hungriest counts."""
    moved = [each for each in sizes.encoders if each.reads_text and holding.offloads_encoders]
    host = sum(each.weights for each in moved)
    weights = sizes.other_weights + sum(each.weights for each in sizes.encoders) - host
    for denoiser in sizes.denoisers:
        weights += denoiser.rounded_weights if base is Base.ROUNDED else denoiser.weights
        weights += ADAPTERS * denoiser.adapter * train.lora_rank * FLOAT

    tokens = _batch_tokens(sizes, shape, holding.max_batch or 1) * sizes.branches
    phases = [_coding(sizes, shape, holding.tiles)]
    phases += [_encoding(each, sizes) + (each in moved) * each.largest_layer for each in sizes.encoders]
    phases += [_pass(each, sizes, tokens) + _unrounded(each, base) for each in sizes.denoisers]
    return Needs(weights, max(phases) + runs * _held_by_a_run(sizes, shape), host)


def training_needs(sizes: Sizes, train: DiffusionTrainConfig, base: Base, shape: Shape) -> Needs:
    """Both ways of learning take the gradient of a few steps at a time, with every branch of guidance."""
    weights = 0
    host = 0
    for denoiser in sizes.denoisers:
        moved = sum(block.weights for block in denoiser.blocks) if base is Base.OFFLOADED else 0
        weights += denoiser.rounded_weights if base is Base.ROUNDED else denoiser.weights - moved
        host += moved
    if train.lora_rank:
        trained = train.lora_rank * sum(denoiser.adapter for denoiser in sizes.denoisers)
        weights += trained * 3 * FLOAT  # with Adam's two moments
        gradient = trained * FLOAT
    else:
        trained = sum(denoiser.trained for denoiser in sizes.denoisers)
        has_reference = bool(train.kl_penalty) or train.learns_from_finished
        has_master = sizes.number < FLOAT
        weights += has_reference * weights + trained * (2 + has_master) * FLOAT
        gradient = trained * (FLOAT + sizes.number)  # the sum, and a pass's own
    # Restoring makes Adam's new state before the old one goes.
    restoring = trained * (2 if train.lora_rank else 3) * FLOAT

    steps = train.micro_batch_steps
    activations = max(_backward(each, sizes, train, base, shape) for each in sizes.denoisers)
    return Needs(weights, max(gradient + activations + steps * _held_by_a_run(sizes, shape), restoring), host)


def _latent_tokens(sizes: Sizes, shape: Shape) -> int:
    pixels = shape.pixels + sizes.has_reference * max(shape.pixels, _REFERENCE_PIXELS)
    pixels += (shape.images - 1) * _REFERENCE_PIXELS
    return math.ceil(pixels / sizes.token_side**2) * (1 + math.ceil((shape.frames - 1) / sizes.token_frames))


def _tokens(sizes: Sizes, shape: Shape) -> int:
    return _latent_tokens(sizes, shape) + sizes.text_tokens


def _batch_tokens(sizes: Sizes, shape: Shape, batch: int) -> int:
    """Of the largest call. Runs share one only while their pixels stay within a limit."""
    alone = _tokens(sizes, shape)
    shared = (1 + sizes.has_reference) * MAX_BATCH_PIXELS // sizes.token_side**2
    shared += batch * _tokens(sizes, Shape(0, 1, shape.images))
    return min(batch * alone, max(alone, shared))


def _held_by_a_run(sizes: Sizes, shape: Shape) -> int:
    latents = _LATENTS * _latent_tokens(sizes, shape) * sizes.token_values * FLOAT
    return latents + sizes.branches * sizes.text_tokens * sizes.text_width * sizes.number


def _encoding(encoder: EncoderSizes, sizes: Sizes) -> int:
    """Every layer's output may be kept, and T5's attention makes its whole matrix of scores."""
    tokens = max(sizes.text_tokens, _ENCODED_TOKENS)
    states = sizes.number * ((encoder.layers + 32) * encoder.width + encoder.logits)
    return tokens * (states + 3 * FLOAT * encoder.heads * tokens)


def _coding(sizes: Sizes, shape: Shape, tiles: bool) -> int:
    """Of the VAE, which needs more to decode than to encode."""
    vae = sizes.vae
    finished = 4 * shape.pixels * shape.frames * 3 * FLOAT  # as it is joined, clamped and scaled
    if vae is None:
        return finished
    pixels = min(shape.pixels, vae.tile) if tiles and vae.tile else shape.pixels
    # A third of this is for cuDNN's workspaces, which no trace shows.
    copies = 4.5
    if vae.is_causal:
        copies = 36 if shape.frames > 1 else 13
    return finished + int(copies * vae.widest * pixels * vae.number)


def _unrounded(denoiser: DenoiserSizes, base: Base) -> int:
    """A layer in 4 bits is expanded for each product."""
    return denoiser.largest_layer if base is Base.ROUNDED else 0


def _pass(denoiser: DenoiserSizes, sizes: Sizes, tokens: int) -> int:
    """With no gradient."""
    per_token = max(block.share * _passing(block, sizes) for block in denoiser.blocks)
    return int(tokens * (denoiser.carried + per_token))


def _passing(block: Block, sizes: Sizes) -> int:
    """For each token. Norms and rotary positions are computed in float32."""
    return sizes.number * (8 * block.width + 2 * block.hidden) + FLOAT * 3 * block.width


def _kept(block: Block, sizes: Sizes) -> int:
    """For each token, from the forward pass to the backward pass. Wan's blocks keep the most."""
    return sizes.number * (16 * block.width + 2 * block.hidden) + FLOAT * 8 * block.width


def _backward(
    denoiser: DenoiserSizes, sizes: Sizes, train: DiffusionTrainConfig, base: Base, shape: Shape
) -> int:
    tokens = _tokens(sizes, shape) * sizes.branches * train.micro_batch_steps
    blocks = denoiser.blocks
    adapter = denoiser.adapter * train.lora_rank * sizes.number * sizes.branches  # its copies, in the dtype
    if base is Base.OFFLOADED or (train.gradient_checkpointing and denoiser.can_checkpoint):
        kept = sum(block.share * block.width for block in blocks) * sizes.number
        kept += max(block.share * _kept(block, sizes) for block in blocks)
        adapter = 2 * adapter // len(blocks)
    else:
        kept = sum(block.share * _kept(block, sizes) for block in blocks)
    visiting = max(block.weights for block in blocks) if base is Base.OFFLOADED else 0
    besides = adapter + visiting + _unrounded(denoiser, base)
    gradients = max(block.share * (4 * block.width + 3 * block.hidden) for block in blocks) * sizes.number
    return int(tokens * (kept + gradients + denoiser.carried)) + besides
