"""A pipeline's real loading, models, adapter and optimiser on fake tensors, with the card's peak counted.

Pipelines and schedulers branch on their tensors' values, so the models are called from here, in a pipeline's
order. Nothing is taken from the plan but what it starts a process with.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import bitsandbytes
import diffusers
import torch
import transformers
from diffusers.hooks import group_offloading
from diffusers.quantizers.bitsandbytes import replace_with_bnb_linear
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.memory_plan.fake_card import CARD, Peak, convert, fake_card, give_gradient, moved, uncounted
from benchmarks.memory_plan.pipelines import PIPELINES, Request
from liveloop_core.config import DiffusionConfig
from liveloop_policies.adapters import initial_adapter
from liveloop_policies.diffusion import checkpoint
from liveloop_policies.diffusion.denoiser import Denoiser
from liveloop_policies.diffusion.holding import Holding
from liveloop_policies.families import make_scorer
from liveloop_policies.placement import Placement
from liveloop_policies.weights import ComponentWeights
from liveloop_trainer.learner.update import Learner

_VERSIONS = 4  # that a server holds
_VAE_SCALE = 8
_FRAME_SCALE = 4


def trace_server(config: DiffusionConfig, holding: Holding, runs: int) -> int:
    """The peak in bytes, over loading, and the largest request in the largest batch beside so many runs."""
    published = PIPELINES[Path(config.model).name]
    with _on_fake_card(), Peak(CARD) as peak, _Expanding(), torch.no_grad():
        source = checkpoint.Checkpoint(config)
        parts = source.load_pipeline(holding).components
        denoiser = Denoiser(parts[source.denoisers[0]])
        versions = [_adapter(denoiser, config) for _ in range(_VERSIONS if config.train.lora_rank else 0)]
        denoiser.adapter = versions[0] if versions else None
        one = _largest(config, rows=1)
        under_way = [published.call(_largest(config, published.branches)) for _ in range(runs)]

        for name, part in parts.items():
            if name.startswith("text_encoder"):
                tokens = 77 if "CLIP" in type(part).__name__ else published.prompt_tokens
                part(input_ids=one.new(1, tokens, dtype=torch.long), output_hidden_states=True)
            elif name == "image_encoder":
                part(one.new(1, 3, 224, 224, dtype=part.dtype), output_hidden_states=True)
        vae = parts["vae"]
        is_causal = "z_dim" in vae.config
        if published.takes_image:
            frames = [1 + (one.frames - 1) * _FRAME_SCALE] * is_causal
            vae.encode(
                one.new(1, 3, *frames, one.height * _VAE_SCALE, one.width * _VAE_SCALE, dtype=vae.dtype)
            )

        pixels = one.height * one.width * _VAE_SCALE**2 * (1 + (one.frames - 1) * _FRAME_SCALE)
        batch = min(holding.max_batch or config.max_batch, config.batch_at(pixels))
        denoiser.model(**published.call(_largest(config, batch * published.branches)))

        channels = vae.config["z_dim" if is_causal else "latent_channels"]
        latent = one.new(1, channels, *[one.frames] * is_causal, one.height, one.width, dtype=vae.dtype)
        (vae.decode(latent)[0] * 0.5 + 0.5).clamp(0, 1)
        del under_way
    return peak.bytes


def trace_trainer(config: DiffusionConfig, placement: Placement) -> int:
    """The peak in bytes, over loading, the gradient of the largest step, Adam's step, and undoing it."""
    published = PIPELINES[Path(config.model).name]
    with _on_fake_card(), Peak(CARD) as peak, _Expanding():
        learner = Learner(make_scorer(config, None, placement), config.train)
        optimizer = learner._optimizer
        (trained,) = learner.scorer._trained.values()
        # A pass finds Adam's moments in place from earlier updates, and the gradient of earlier passes.
        give_gradient(learner)
        optimizer.step(1e-4, 1.0)
        give_gradient(learner)
        if config.train.learns_from_finished and not config.train.lora_rank:
            with trained.base_model():  # which is then a second copy
                pass
        asked = _largest(config, published.branches * config.train.micro_batch_steps)
        outputs = trained.model(**published.call(asked), return_dict=False)[0]
        optimizer.accumulate(sum(output.float().square().mean() for output in outputs))
        del outputs
        optimizer.step(1e-4, 1.0)
        learner.restore(learner.weights, learner.optimizer_state())
    return peak.bytes


def _largest(config: DiffusionConfig, rows: int) -> Request:
    """Of all that the config lets a request ask for."""
    height = math.isqrt(config.max_pixels) // 32 * 32
    width = config.max_pixels // height // 16 * 16
    frames = config.max_frames if Path(config.model).name.startswith("Wan") else 1
    return Request(rows, height // _VAE_SCALE, width // _VAE_SCALE, 1 + (frames - 1) // _FRAME_SCALE, CARD)


def _adapter(denoiser: Denoiser, config: DiffusionConfig) -> ComponentWeights:
    """Only its shapes matter, and drawing a new one takes long on fake tensors."""
    with patch.object(torch.Tensor, "uniform_", lambda tensor, *_, **__: tensor):
        adapter = initial_adapter(denoiser.shapes, config.train.lora_rank, seed=0)
    return ComponentWeights({name: tensor.to(CARD) for name, tensor in adapter.tensors.items()}, adapter.lora)


class _Expanding(TorchDispatchMode):
    """bitsandbytes' product on a large input expands the layer's weights, out of the dispatcher's sight."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        expanded = args[0].new_empty(args[2]) if func is torch.ops.bitsandbytes.gemm_4bit.default else None
        result = func(*args, **kwargs or {})
        del expanded
        return result


@contextmanager
def _on_fake_card() -> Iterator[None]:
    patches = (
        (diffusers.ModelMixin, "to", moved),
        (checkpoint, "choose_device", lambda _: CARD),
        (checkpoint.Checkpoint, "_fingerprint", lambda *_: ""),
        (checkpoint.Checkpoint, "_read", _read),
        (group_offloading, "TorchDeviceBackend", lambda _: None),  # for streams, which are not used
        (group_offloading.ModuleGroup, "onload_", lambda group: _move_layer(group, group.onload_device)),
        (group_offloading.ModuleGroup, "offload_", lambda group: _move_layer(group, group.offload_device)),
        (torch.amp, "autocast", lambda *_, **__: nullcontext()),  # Z-Image turns it off, and `meta` has none
        (bitsandbytes.functional, "name2qmap", {}),  # a cache, which must keep no fake tensor
    )
    with fake_card(patches):
        yield


def _move_layer(group: Any, device: torch.device) -> None:
    """diffusers' hooks assign to a parameter's `data`, by which a fake one cannot change its device."""
    layer = group.offload_leader
    for name, parameter in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, torch.nn.Parameter(parameter.to(device), requires_grad=False))
    for name, buffer in list(layer.named_buffers(recurse=False)):
        setattr(layer, name, buffer.to(device))


def _read(source: checkpoint.Checkpoint, kind: str, dtype: Any, subfolder: str = "", **options: Any) -> Any:
    """In place of `from_pretrained`."""
    if subfolder:
        return _fake_model(source.folder / subfolder, kind, dtype, options.get("quantization_config"))
    index = json.loads((source.folder / "model_index.json").read_bytes())
    parts = {}
    for name in source.components:
        own = dtype.get(name, dtype["default"])
        parts[name] = options.get(name) or _fake_model(source.folder / name, index[name][1], own, None)
    return SimpleNamespace(components=parts, vae=parts["vae"], set_progress_bar_config=lambda **_: None)


def _fake_model(folder: Path, kind: str, dtype: torch.dtype, rounding: Any) -> Any:
    model, exact = uncounted(_skeleton, folder, kind, rounding)
    for name, module in model.named_modules():
        own = torch.float32 if exact.intersection(name.split(".")) else dtype
        for key, tensor in module._parameters.items():
            if tensor is not None:
                tensor.wanted = torch.float32 if key in exact else own
    convert(model, lambda tensor: torch.empty(tensor.shape, dtype=getattr(tensor, "wanted", tensor.dtype)))
    if rounding:
        _round(model, rounding)
    return model.eval().requires_grad_(False)


def _skeleton(folder: Path, kind: str, rounding: Any) -> tuple[Any, set[str]]:
    """With the names of the layers that stay in float32."""
    with torch.device("meta"):
        if not hasattr(diffusers, kind):
            model_class = getattr(transformers, kind)
            return model_class(model_class.config_class.from_pretrained(folder)), set()
        model = getattr(diffusers, kind)(**json.loads((folder / "config.json").read_bytes()))
    exact = model._keep_in_fp32_modules or []
    if rounding:
        replace_with_bnb_linear(model, exact, quantization_config=rounding)
    return model, set(exact)


def _round(model: Any, rounding: Any) -> None:
    """As bitsandbytes' own kind of parameter does on reaching a card. That kind cannot be fake."""
    states = {}
    for layer in model.modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            packed, states[layer] = bitsandbytes.functional.quantize_4bit(
                layer.weight.detach().to(CARD),
                compress_statistics=rounding.bnb_4bit_use_double_quant,
                quant_type=rounding.bnb_4bit_quant_type,
            )
            layer.weight = torch.nn.Parameter(packed, requires_grad=False)
    model.to(CARD)
    for layer, state in states.items():
        layer.weight.quant_state = state
