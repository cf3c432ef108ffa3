"""Folders that diffusers reads and writes. A second denoiser's files begin with its name."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import safe_open

from liveloop_core.errors import BadVersion
from liveloop_policies.adapters import adapted_layers, tensor_name
from liveloop_policies.diffusion.checkpoint import Checkpoint
from liveloop_policies.diffusion.denoiser import Denoiser, merge
from liveloop_policies.weights import (
    ComponentWeights,
    Tensors,
    Weights,
    read_file,
    require_finite,
    require_unquantised,
)
from liveloop_proto.v1.version_pb2 import Lora

_ADAPTER, _MODEL = "pytorch_lora_weights.safetensors", "diffusion_pytorch_model"
_SECOND = "transformer_2"
_UNSUPPORTED = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern")


def read_folder(denoisers: Mapping[str, Denoiser], folder: Path) -> dict[str, ComponentWeights]:
    found = {}
    for name in denoisers:
        if (adapter := folder / f"{_prefix(name)}{_ADAPTER}").exists():
            found[name] = _read_adapter(adapter, _key(name))
        elif files := sorted(folder.glob(f"{_prefix(name)}{_MODEL}*.safetensors")):
            found[name] = ComponentWeights({key: t for file in files for key, t in _read(file).items()})
    if not found:
        raise BadVersion(f"the folder has neither {_ADAPTER} nor {_MODEL}.safetensors")
    return found


def write_folder(
    checkpoint: Checkpoint, denoisers: Mapping[str, Denoiser], weights: Weights, folder: Path, merged: bool
) -> None:
    for name, denoiser in denoisers.items():
        part, prefix = weights.components.get(name), _prefix(name)
        if part and part.lora is not None and not merged:
            tensors, file = _with_scale_folded(part, denoiser, _key(name)), _ADAPTER
        elif part or merged or not weights.components:
            is_full = part and part.lora is None
            tensors = part.tensors if part and is_full else checkpoint.base_tensors(name, checkpoint.dtype)
            tensors = merge(tensors, part, denoiser.shapes) if part and not is_full else tensors
            (folder / f"{prefix}config.json").write_text(checkpoint.config_text(name), "utf-8")
            file = f"{_MODEL}.safetensors"
        else:
            continue
        safetensors.torch.save_file(tensors, folder / f"{prefix}{file}", {"format": "pt"})


def _prefix(component: str) -> str:
    return f"{_SECOND}." if component == _SECOND else ""


def _key(component: str) -> str:
    """What the names of an adapter's tensors begin with."""
    return "transformer" if component == _SECOND else component


def _with_scale_folded(adapter: ComponentWeights, denoiser: Denoiser, key: str) -> Tensors:
    """diffusers takes an alpha that is not given for the rank."""
    return {
        f"{key}.{layer}.lora_{side}.weight": adapter.tensors[tensor_name(layer, side)] * factor
        for layer in adapted_layers(adapter, denoiser.shapes)
        for side, factor in (("A", 1), ("B", adapter.scale))
    }


def _read(file: Path) -> Tensors:
    tensors = {name: tensor.clone() for name, tensor in read_file(file).items()}
    for name, tensor in tensors.items():
        require_unquantised(name, tensor)
    require_finite(tensors)
    return tensors


def _read_adapter(file: Path, key: str) -> ComponentWeights:
    tensors, rank = {}, 0
    for name, tensor in _read(file).items():
        if not (match := re.fullmatch(rf"{key}\.(.+)\.lora_([AB])\.weight", name)) or tensor.ndim != 2:
            raise BadVersion(f"the adapter's tensor {name:.200} is not like {key}.LAYER.lora_A.weight")
        tensors[tensor_name(match[1], match[2])] = tensor.float()
        rank = len(tensor) if match[2] == "A" else rank
    with safe_open(file, "pt") as opened:
        described = (opened.metadata() or {}).get("lora_adapter_metadata", "{}")
    try:
        settings = json.loads(described)
        if odd := [name for name in _UNSUPPORTED if settings.get(f"{key}.{name}")]:
            raise BadVersion(f"the adapter sets {odd[0]}, and only plain LoRA is served")
        return ComponentWeights(tensors, Lora(rank=rank, alpha=settings.get(f"{key}.lora_alpha", rank)))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise BadVersion("the adapter's metadata cannot be read") from None
