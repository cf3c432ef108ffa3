"""A frozen model that lies in host memory, and visits the card a block at a time.

The hooks of accelerate and diffusers do not serve a trainer. They never take back the weights of a module in
which checkpointing ends its recomputation early.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu
from torch.nn import Module, Parameter
from torch.utils.checkpoint import checkpoint

from liveloop_policies.placement import Placement, blocks_of

_MARKER = "liveloop_offloaded"


class Offloaded(Placement):
    """The card computes with the very numbers that it would otherwise hold. The blocks are checkpointed."""

    def place(self, model: Any, device: torch.device) -> Any:
        blocks = blocks_of(model)
        tables = self.host_tables(model)
        in_blocks = {module for block in blocks for module in block.modules()}
        moved: dict[Parameter, Parameter] = {}  # so that tied weights stay tied
        for module in model.modules():
            if module in tables:
                continue
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))
            if module in in_blocks:
                continue
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter not in moved:
                    moved[parameter] = _copy_to(parameter, device)
                setattr(module, name, moved[parameter])
        for block in blocks:
            block.forward = partial(_recomputed, partial(_run_on, device, block, block.forward))
        for table in tables:
            table.forward = partial(_look_up, device, table.forward)
        # Its library takes a model's device from its first parameter.
        marker = torch.empty(0, dtype=model.dtype, device=device)
        model.register_parameter(_MARKER, Parameter(marker, requires_grad=False))
        return model

    def host_tables(self, model: Any) -> list[Module]:
        """Embeddings that are looked up on the host."""
        return []


def is_offloaded(model: Any) -> bool:
    return hasattr(model, _MARKER)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """All that a block keeps for the backward pass is its input, and that waits on the host too."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    with save_on_cpu():
        return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)


def _run_on(
    device: torch.device, block: Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    with _visiting(device, block):
        return forward(*arguments, **options)


@contextmanager
def _visiting(device: torch.device, block: Module) -> Iterator[None]:
    """The copies are new tensors, so each lives for just as long as the backward pass refers to it."""
    held = [
        (module, name, parameter)
        for module in block.modules()
        for name, parameter in module.named_parameters(recurse=False)
    ]
    try:
        for module, name, parameter in held:
            setattr(module, name, _copy_to(parameter, device))
        yield
    finally:
        for module, name, parameter in held:
            setattr(module, name, parameter)


def _look_up(device: torch.device, forward: Callable[..., torch.Tensor], ids: torch.Tensor) -> torch.Tensor:
    return forward(ids.cpu()).to(device)


def _copy_to(parameter: Parameter, device: torch.device) -> Parameter:
    return Parameter(parameter.detach().to(device), requires_grad=False)
