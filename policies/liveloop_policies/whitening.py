"""An adapter's first A, made to suit what its layers read.

A few directions, which all inputs share, hold most of a layer's input. Through a random A they swamp the
rest, so that a step moves the answers to all prompts alike, and hardly tells one prompt from another.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from liveloop_policies.adapters import tensor_name
from liveloop_policies.weights import ComponentWeights, Tensors

_DIRECTIONS = 32
_SPARE = 8  # directions that are followed only so that the others are found sooner
_ROUNDS = 3
_WEAKEST = 1e-5  # of the strongest direction; a weaker one is rounding
_GAIN = 3.0  # for the strength that is taken out


@torch.no_grad()
def whiten_adapter(
    adapter: ComponentWeights, model: Any, layers: Iterable[str], run: Callable[[], object]
) -> ComponentWeights:
    """`run` makes a forward pass. The adapter's B is zero, so the policy stays as it is."""
    whitened: Tensors = {}

    def note(name: str, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if name not in whitened and inputs[0].numel():
            whitened[name] = _GAIN * whiten(adapter.tensors[name], inputs[0].flatten(0, -2).float())

    with ExitStack() as hooks:
        for layer in layers:
            hook = partial(note, tensor_name(layer, "A"))
            hooks.enter_context(model.get_submodule(layer).register_forward_pre_hook(hook))
        run()
    return replace(adapter, tensors=adapter.tensors | whitened)


def whiten(a: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """It evens out the features' sizes, and makes the strongest directions only as strong as the next."""
    rows, width = inputs.shape
    # A sequence's first token is hundreds of times larger than the others, in a few features.
    sizes = (inputs[1:] if rows > 1 else inputs).square().mean(0).sqrt()
    scales = 1 / (sizes + sizes.mean() / 2).clamp(min=1e-12)
    scales /= scales.mean()
    inputs = inputs * scales
    count = min(_DIRECTIONS, rows // 4, width // 8)
    # torch.svd_lowrank takes no generator, and a restart must find the same directions.
    basis = torch.randn(width, count + _SPARE, generator=torch.Generator().manual_seed(0)).to(inputs)
    for _ in range(_ROUNDS):
        basis = torch.linalg.qr(inputs.T @ torch.linalg.qr(inputs @ basis).Q).Q
    _, strengths, turns = torch.linalg.svd(inputs @ basis, full_matrices=False)
    # Few distinct tokens span few directions, which must not be cut down to nothing.
    count = max(0, min(count, int((strengths > _WEAKEST * strengths[0]).sum()) - 1))
    directions = (turns[:count] @ basis.T).cpu()
    excess = (1 - strengths[count] / strengths[:count]).cpu()
    whitened: torch.Tensor = (a - (a @ directions.T * excess) @ directions) * scales.cpu()
    return whitened
