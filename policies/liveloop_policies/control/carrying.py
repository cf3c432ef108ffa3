"""Taking what a network has learned over to the same network with other features."""

import copy
from collections.abc import Mapping

import torch
from torch import nn

from liveloop_policies.weights import Tensors


@torch.no_grad()
def carry(new: nn.Module, old: nn.Module) -> None:
    """A module whose tensors depend on the features says how, in a method `adopt`."""
    adopt = getattr(new, "adopt", None)
    if adopt:
        adopt(old)
        return
    stored = old.state_dict(keep_vars=True)
    for name, tensor in new.state_dict(keep_vars=True).items():
        if "." not in name:
            tensor.copy_(stored[name])
    children = dict(old.named_children())
    for name, child in new.named_children():
        if name in children:
            carry(child, children[name])


@torch.no_grad()
def carry_moments(state: Mapping[str, torch.Tensor], prefix: str, new: nn.Module, old: nn.Module) -> Tensors:
    """An optimiser's state, whose keys for this network are the prefix, a parameter's name, `:` and a part.

    Each moment is put in the place of its parameter, and so moves just as that does.
    """
    shapes = {name: parameter.shape for name, parameter in new.named_parameters()}
    changed = {name for name, parameter in old.named_parameters() if shapes.get(name) != parameter.shape}
    carried = {key: tensor for key, tensor in state.items() if _parameter_of(key, prefix) not in changed}
    source = copy.deepcopy(old)
    target = copy.deepcopy(new)
    for part in ("exp_avg", "exp_avg_sq"):
        for name, parameter in source.named_parameters():
            parameter.copy_(state.get(f"{prefix}{name}:{part}", torch.zeros(())))
        carry(target, source)
        for name, moment in target.named_parameters():
            key = f"{prefix}{name}:{part}"
            if key not in state or (name not in changed and "bias" in name):
                continue  # a bias takes in the weights of a feature that has gone, but not their moments
            carried[key] = moment.detach().clone()
            if part == "exp_avg_sq" and name in changed:
                # With none, a new weight's first steps would be huge.
                carried[key].masked_fill_(moment == 0, state[key].mean())
            carried[f"{prefix}{name}:step"] = state[f"{prefix}{name}:step"]
    return carried


def _parameter_of(key: str, prefix: str) -> str | None:
    return key.removeprefix(prefix).rpartition(":")[0] if key.startswith(prefix) else None
