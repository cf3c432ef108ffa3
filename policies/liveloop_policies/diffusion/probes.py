"""Probes: a step of the shape that was trained on, filled with noise, and some of what the denoiser gave."""

from typing import Any

import torch

from liveloop_core.errors import BadVersion
from liveloop_policies.diffusion.replay import outputs_of
from liveloop_policies.diffusion.tensors import unpack
from liveloop_policies.precision import agreement_limit
from liveloop_proto.v1.record_pb2 import DenoisingStep, Record

_SKETCH = 64


def spaced(values: torch.Tensor, most: int) -> torch.Tensor:
    """Up to so many elements. The stride is odd, so as not to land on one channel or column only."""
    flat = values.flatten()
    return flat if len(flat) <= most else flat[:: len(flat) // most + 1 | 1]


def make_probe(model: Any, like: DenoisingStep, dtype: str) -> Record:
    """Only lone numbers, such as the timestep, are kept: the rest may tell of a user."""
    step = DenoisingStep(component=like.component, calls=like.calls[:1], guidance=1)
    for tensor in step.calls[0].tensors.values():
        if any(length > step.calls[0].rows for length in tensor.shape):
            tensor.ClearField("content")
    probe = Record(dtype=dtype)
    probe.outputs.add().diffusion.steps.append(step)
    probe.outputs[0].diffusion.sketch.extend(_sketch(model, step).tolist())
    return probe


def reproduce(models: dict[str, Any], probe: Record, dtype: str, allowed: float) -> None:
    try:
        (step,), expected = probe.outputs[0].diffusion.steps, probe.outputs[0].diffusion.sketch
        wanted = torch.tensor(expected, dtype=torch.float32)
        gap = (_sketch(models[step.component], step) - wanted).abs().mean() / wanted.abs().mean()
    except (LookupError, ValueError, TypeError) as error:
        raise BadVersion(f"a probe is malformed: {error!r:.200}") from None
    if not gap <= max(agreement_limit(dtype, probe.dtype), allowed):
        raise BadVersion(f"its probe of the {step.component} is {gap:.2%} away from the trainer's outputs")


@torch.no_grad()
def _sketch(model: Any, step: DenoisingStep) -> torch.Tensor:
    return spaced(outputs_of(model, [step], unpack)[0], _SKETCH).float().cpu()
