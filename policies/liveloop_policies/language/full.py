"""Full weights, between a live model and the names and shapes that its checkpoint uses.

transformers renames and fuses some tensors as it loads them, and differently from release to release. The
checkpoint's layout is the stable one, and is what vLLM loads too.
"""

import copy
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from liveloop_core.errors import BadVersion
from liveloop_policies.adapters import adapted_layers, tensor_name
from liveloop_policies.folders import BUILDING
from liveloop_policies.language.checkpoint import COMPONENT, Checkpoint
from liveloop_policies.language.lora import adaptable_layers, component_of
from liveloop_policies.weights import ComponentWeights, Tensors, Weights, copy_into, require_fit


def tensors_of(model: Any, checkpoint: Checkpoint) -> Tensors:
    return as_stored(checkpoint, live_state(model))


def as_stored(checkpoint: Checkpoint, live: Tensors) -> Tensors:
    """A copy on the CPU."""
    stored = revert_weight_conversion(checkpoint.skeleton, live)
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in stored.items()}


def base_tensors(checkpoint: Checkpoint, dtype: str) -> Tensors:
    return tensors_of(checkpoint.read_model(dtype), checkpoint)


def as_full(checkpoint: Checkpoint, weights: Weights) -> Weights:
    """Any version as checked full weights: an adapter is merged into the base model."""
    component = component_of(weights)
    if component is None:
        component = ComponentWeights(base_tensors(checkpoint, checkpoint.dtype))
    elif component.lora is not None:
        component = ComponentWeights(tensors_of(_merged(checkpoint, component), checkpoint))
    else:
        skeleton = checkpoint.skeleton
        require_fit(component.tensors, revert_weight_conversion(skeleton, live_state(skeleton)))
    return Weights(weights.version, {COMPONENT: component})


def write_into(model: Any, checkpoint: Checkpoint, tensors: Tensors) -> None:
    live = live_state(model)
    copy_into(live, as_live(checkpoint, tensors, live))


def as_live(checkpoint: Checkpoint, tensors: Tensors, live: Tensors) -> Tensors:
    """With the names and shapes of a live model's tensors."""
    if live.keys() != tensors.keys() or any(live[name].shape != tensors[name].shape for name in live):
        return live_state(build_model(checkpoint, tensors))
    return tensors


def build_model(checkpoint: Checkpoint, tensors: Tensors) -> Any:
    """A model on the CPU from tensors in any layout that transformers reads. All must be there, and used."""
    skeleton = checkpoint.skeleton
    try:
        with BUILDING:
            model, report = type(skeleton).from_pretrained(
                None,
                config=copy.deepcopy(skeleton.config),
                state_dict=dict(tensors),
                dtype=getattr(torch, checkpoint.dtype),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except RuntimeError as error:
        raise BadVersion(f"its tensors do not fit the model: {str(error)[:300]}") from None
    for name, found, needed in report["mismatched_keys"]:
        raise BadVersion(
            f"the tensor {name} has the shape {tuple(found)}, and the model needs {tuple(needed)}"
        )
    for kind, problem in (
        ("missing_keys", "is missing"),
        ("unexpected_keys", "binds to no part of the model"),
    ):
        if report[kind]:
            raise BadVersion(f"the tensor {min(report[kind])} {problem}")
    if untied := sorted(live_state(model).keys() - live_state(skeleton).keys()):
        raise BadVersion(f"the tensor {untied[0]} differs from the one that the model ties it to")
    return model


@torch.no_grad()
def require_finite_output(checkpoint: Checkpoint, tensors: Tensors) -> None:
    if not build_model(checkpoint, tensors)(torch.arange(4)[None], use_cache=False).logits.isfinite().all():
        raise BadVersion("it gives non-finite log-probabilities")


def live_state(model: Any) -> Tensors:
    """Parameters and saved buffers; one that is tied appears under its first name alone."""
    state = model.state_dict(keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    return {name: tensor.detach() for name, tensor in state.items() if first[id(tensor)] == name}


def _merged(checkpoint: Checkpoint, adapter: ComponentWeights) -> Any:
    layers = adapted_layers(adapter, adaptable_layers(checkpoint.skeleton))
    model = checkpoint.read_model(checkpoint.dtype)
    for name, own in layers.items():
        layer = model.get_submodule(name)
        a, b = (adapter.tensors[tensor_name(own, side)].float() for side in "AB")
        change = adapter.scale * b @ a
        layer.weight.data = (layer.weight + (change.T if type(layer) is Conv1D else change)).to(
            layer.weight.dtype
        )
    return model
