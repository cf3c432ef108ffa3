"""Folders that peft, transformers and vLLM read and write."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from transformers.pytorch_utils import Conv1D

from liveloop_core.errors import BadVersion
from liveloop_policies.adapters import adapted_layers, bound_tensors, is_of_a_tower, tensor_name
from liveloop_policies.language import full
from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.language.lora import adaptable_layers, component_of
from liveloop_policies.weights import (
    ComponentWeights,
    Tensors,
    Weights,
    read_file,
    require_finite,
    require_unquantised,
)
from liveloop_proto.v1.version_pb2 import Lora

_ADAPTER_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
_MAX_RANK = 512
_SHAPELESS_SETTINGS = ["model_type", "num_attention_heads", "rope_parameters", "sliding_window", "hidden_act"]
# Each makes an adapter mean something other than base + scale * B A.
_VARIANTS = ["use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "arrow_config"]
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def read_folder(checkpoint: Checkpoint, folder: Path) -> ComponentWeights:
    if (folder / _ADAPTER).exists():
        return _read_adapter(folder)
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise BadVersion("the folder has no .safetensors weights; pickled ones are never loaded")
    _require_same_architecture(checkpoint, folder / "config.json")
    tensors: Tensors = {}
    for file in files:
        if twice := sorted(tensors.keys() & (found := read_file(file)).keys()):
            raise BadVersion(f"the tensor {twice[0]} is in {file.name} and in another file too")
        tensors |= found
    for name in tensors.keys() & dict(checkpoint.skeleton.named_parameters()).keys():
        require_unquantised(name, tensors[name])
    tensors = full.tensors_of(full.build_model(checkpoint, tensors), checkpoint)
    require_finite(tensors)
    return ComponentWeights(tensors)


def write_folder(checkpoint: Checkpoint, weights: Weights, folder: Path, merged: bool) -> None:
    component = component_of(weights)
    if component and component.lora is not None and not merged:
        _write_adapter(checkpoint, component, component.lora, folder)
        return
    model = full.build_model(checkpoint, full.as_full(checkpoint, weights).components[COMPONENT].tensors)
    model.save_pretrained(folder)
    checkpoint.tokenizer.save_pretrained(folder)
    for name in ("generation_config.json", "processor_config.json", "preprocessor_config.json"):
        if (checkpoint.folder / name).exists():
            shutil.copyfile(checkpoint.folder / name, folder / name)


def _write_adapter(checkpoint: Checkpoint, adapter: ComponentWeights, lora: Lora, folder: Path) -> None:
    layers = adapted_layers(adapter, adaptable_layers(checkpoint.skeleton))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.name,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "target_modules": list(layers),
        "fan_in_fan_out": type(checkpoint.skeleton.get_submodule(min(layers))) is Conv1D,
        "bias": "none",
    }
    (folder / _ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), "utf-8")
    safetensors.torch.save_file(bound_tensors(adapter.tensors, layers), folder / _ADAPTER, {"format": "pt"})


def _require_same_architecture(checkpoint: Checkpoint, path: Path) -> None:
    """Shapes show most differences, but not these."""
    if not path.exists():
        return
    try:
        theirs = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False).get_text_config()
    except Exception as error:  # transformers raises a dozen kinds for a damaged or foreign config
        raise BadVersion(f"config.json cannot be read: {str(error)[:200]}") from None
    for name in _SHAPELESS_SETTINGS:
        found, needed = getattr(theirs, name, None), getattr(checkpoint.config, name, None)
        if found != needed:
            raise BadVersion(f"its {name} is {found!r:.200}, and the base model's is {needed!r}")


def _read_adapter(folder: Path) -> ComponentWeights:
    tensors = read_file(folder / _ADAPTER)
    for name, tensor in tensors.items():
        require_unquantised(name, tensor)
        if is_of_a_tower(name) and ".lora_B." in name and tensor.any():
            raise BadVersion(
                f"the adapter's tensor {name} changes a vision or audio tower, which is never adapted"
            )
        tensors[name] = tensor.to(torch.float32, copy=True)
    try:
        settings = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
        _require_plain_lora(settings)
        return _with_one_rank(tensors, settings)
    except FileNotFoundError:
        raise BadVersion(f"{_ADAPTER_CONFIG} is missing") from None
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        re.error,
    ) as error:
        raise BadVersion(f"{_ADAPTER_CONFIG} is not a LoRA config: {error!r:.200}") from None


def _require_plain_lora(settings: dict[str, Any]) -> None:
    if settings.get("peft_type", "LORA") != "LORA":
        raise BadVersion(f"the adapter's type is {settings['peft_type']!r:.80}, and only LORA is served")
    if type(settings.get("r")) is not int or settings["r"] < 1:
        raise BadVersion("the adapter's r must be a whole number above 0")
    if type(settings.get("lora_alpha")) not in (int, float) or not settings["lora_alpha"] > 0:
        raise BadVersion("the adapter's lora_alpha must be a number above 0")
    if variant := next(filter(settings.get, _VARIANTS), None):
        raise BadVersion(f"the adapter sets {variant}, and only plain LoRA is served")
    if str(settings.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        raise BadVersion("the adapter's init_lora_weights changes the base model: save it as plain LoRA")


def _with_one_rank(tensors: Tensors, settings: dict[str, Any]) -> ComponentWeights:
    """Ranks that differ by layer are padded with zeros, and scales that differ are folded into B."""

    def setting(layer: str, patterns: str, default: str) -> Any:
        found = (
            value
            for key, value in (settings.get(patterns) or {}).items()
            if re.fullmatch(rf"(.*\.)?({key})", layer)
        )
        return next(found, settings[default])

    def scale(rank: int, alpha: float) -> float:
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    rank = max([settings["r"], *(settings.get("rank_pattern") or {}).values()])
    if not 0 < rank <= _MAX_RANK:
        raise BadVersion(f"the adapter's rank is {rank}, and must be from 1 to {_MAX_RANK}")
    common_scale = scale(settings["r"], settings["lora_alpha"])
    for name, a in list(tensors.items()):
        layer = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        b, own_rank = tensors.get(tensor_name(layer, "B")), setting(layer, "rank_pattern", "r")
        if name == tensor_name(layer, "A") and b is not None and a.ndim == b.ndim == 2:
            if len(a) != own_rank:
                raise BadVersion(
                    f"the adapter's tensor {name} has the shape {tuple(a.shape)}, but r is {own_rank}"
                )
            factor = scale(own_rank, setting(layer, "alpha_pattern", "lora_alpha")) / common_scale
            tensors[name] = F.pad(a, (0, 0, 0, rank - own_rank))
            tensors[tensor_name(layer, "B")] = F.pad(b * factor, (0, rank - own_rank))
    return ComponentWeights(tensors, Lora(rank=rank, alpha=common_scale * rank))
