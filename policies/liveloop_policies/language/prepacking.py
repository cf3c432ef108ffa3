"""Frozen linear layers in oneDNN's own layout. A BLAS lays the weights out anew in every call."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from liveloop_policies.language.architecture import text_prefix

logger = logging.getLogger(__name__)

_TYPICAL_ROWS = 32  # a hint; any number works


def prepack(model: Any, trial: Callable[[], torch.Tensor]) -> bool:
    """For a model that is never trained or overwritten. Undone unless `trial` gives the same after."""
    if model.device.type != "cpu" or model.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return False
    expected = trial()
    # `trial` runs no vision tower, so it could not show that one reads a weight itself.
    prefix = text_prefix(model)
    own = [layer for name, layer in model.named_modules() if name.startswith(prefix)]
    layers = [
        layer
        for layer in dict.fromkeys([*own, model.get_output_embeddings()])
        if type(layer) is torch.nn.Linear
    ]
    try:
        for layer in layers:
            # In place of the plain weights, which are freed unless an embedding is tied to them.
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
            layer.weight = torch.nn.Parameter(packed, requires_grad=False)
            layer.forward = partial(_linear, packed, layer.bias)  # type: ignore[method-assign]
        if torch.allclose(trial(), expected, rtol=1e-3, atol=1e-3):
            return True
    except (RuntimeError, AttributeError):  # a model that reads a weight itself, or another torch
        logger.debug("this model's weights cannot be prepacked", exc_info=True)
    for layer in layers:
        if vars(layer).pop("forward", None):
            layer.weight = torch.nn.Parameter(layer.weight.to_dense(), requires_grad=False)
    return False


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    if not inputs.numel():  # oneDNN takes no empty matrix
        return inputs.new_empty(*inputs.shape[:-1], len(weight))
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output
