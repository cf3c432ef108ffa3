"""The critic: a small head that reads the actor's features and predicts the return. A version's component."""

import torch
from torch.nn import functional

from liveloop_core.errors import BadVersion
from liveloop_policies.weights import Tensors

CRITIC = "critic"
_HIDDEN = 64


def new_critic(width: int, seed: int) -> Tensors:
    """It values everything at 0."""
    tensors = {name: torch.zeros(shape, dtype=torch.float32) for name, shape in _shapes(width).items()}
    tensors["hidden.weight"].normal_(0, width**-0.5, generator=torch.Generator().manual_seed(seed))
    tensors["scale"] += 1
    return tensors


def require_fit(critic: Tensors, width: int) -> None:
    found = {name: tuple(tensor.shape) for name, tensor in critic.items()}
    if found != _shapes(width) or any(tensor.dtype != torch.float32 for tensor in critic.values()):
        raise BadVersion(f"its critic does not fit a model with {width} features")


def values(critic: Tensors, features: torch.Tensor) -> torch.Tensor:
    """One for each row of features. `scale` and `shift` bring the output to the rewards' own units."""
    features = functional.layer_norm(features.to(critic["scale"]), features.shape[-1:])
    hidden = functional.linear(features, critic["hidden.weight"], critic["hidden.bias"]).tanh()
    return (hidden @ critic["output.weight"] + critic["output.bias"]) * critic["scale"] + critic["shift"]


def _shapes(width: int) -> dict[str, tuple[int, ...]]:
    return {
        "hidden.weight": (_HIDDEN, width),
        "hidden.bias": (_HIDDEN,),
        "output.weight": (_HIDDEN,),
        "output.bias": (),
        "scale": (),
        "shift": (),
    }
