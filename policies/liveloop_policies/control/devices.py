"""Where a control network runs.

Only its heavy layers go to a card. Each takes its inputs from the CPU and gives its outputs back there, with
their gradients, so that distributions, losses and stored tensors are on the CPU wherever the network is.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import nn

from liveloop_policies.precision import choose_device
from liveloop_policies.weights import Tensors

Method = TypeVar("Method", bound=Callable[..., Any])

CPU = torch.device("cpu")
# With fewer, a step on the CPU should be over before a card has been sent its inputs and started its kernels.
_MANY_WEIGHTS = 1_000_000


def device_for(name: str, actor: nn.Module, has_pictures: bool) -> torch.device:
    if name != "auto":
        return choose_device(name)
    is_heavy = has_pictures or sum(weight.numel() for weight in actor.parameters()) >= _MANY_WEIGHTS
    return torch.device("cuda") if is_heavy and torch.cuda.is_available() else CPU


def place(layer: nn.Module, device: torch.device) -> None:
    """Run this layer's `forward` there. Its copies do so too."""
    if device == CPU:
        return
    # TF32 keeps 10 bits, and rounds differently for each batch size. The trainer would then disagree with the
    # server. It is cuDNN's default, and can be turned off only for the whole process.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    layer.to(device)
    layer.register_forward_pre_hook(_inputs_to_its_device, with_kwargs=True)
    layer.register_forward_hook(_outputs_to_cpu)
    for part in layer.modules():
        if isinstance(part, nn.RNNBase):
            part.register_forward_pre_hook(_allow_gradients)


def on_its_device(method: Method) -> Method:
    """Does for another method of a layer what `place` does for `forward`."""

    @wraps(method)
    def wrapped(layer: nn.Module, *inputs: Any, **named: Any) -> Any:
        device = device_of(layer)
        if device == CPU:
            return method(layer, *inputs, **named)
        return moved(method(layer, *moved(inputs, device), **moved(named, device)), CPU)

    return cast(Method, wrapped)


def device_of(layer: nn.Module) -> torch.device:
    return next(layer.parameters()).device


def placed_like(tensors: Tensors, network: nn.Module) -> Tensors:
    """Each where the network keeps its own of that name. Gradients flow back to the ones given."""
    own = network.state_dict(keep_vars=True)
    return {name: tensor.to(own[name].device) for name, tensor in tensors.items()}


def moved(nest: Any, device: torch.device) -> Any:
    """A tensor, or tuples, lists and dicts of them."""
    if isinstance(nest, dict):
        return {key: moved(part, device) for key, part in nest.items()}
    if isinstance(nest, tuple | list):
        parts = [moved(part, device) for part in nest]
        return getattr(nest, "_make", type(nest))(parts)  # a named tuple stays one
    return nest.to(device) if isinstance(nest, torch.Tensor) else nest


def _inputs_to_its_device(layer: nn.Module, inputs: Any, named: Any) -> Any:
    return moved((inputs, named), device_of(layer))


def _outputs_to_cpu(layer: nn.Module, inputs: Any, outputs: Any) -> Any:
    return moved(outputs, CPU)


def _allow_gradients(cell: nn.Module, inputs: Any) -> None:
    """cuDNN refuses a backward pass through a recurrent layer that ran in evaluation mode."""
    assert isinstance(cell, nn.RNNBase)
    cell.dropout = 0.0  # which is all else that the mode decides
    cell.training = torch.is_grad_enabled()
