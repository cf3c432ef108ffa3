"""Running logged steps through a denoiser again. Nothing here knows any pipeline."""

import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from liveloop_proto.v1.record_pb2 import DenoiserCall, DenoisingStep
from liveloop_proto.v1.tensor_pb2 import Tensor

Read = Callable[[Tensor], torch.Tensor]


def guide(branches: Sequence[torch.Tensor], guided: int, guidance: float) -> torch.Tensor:
    """Classifier-free guidance, in the very order of operations that pipelines use."""
    if len(branches) == 1:
        return branches[0]
    return branches[1 - guided] + guidance * (branches[guided] - branches[1 - guided])


def layout(step: DenoisingStep) -> Hashable:
    """Equal for steps that can go through the denoiser as one batch."""

    def of(tensor: Tensor, call: DenoiserCall) -> Hashable:
        content = None if _is_per_row(tensor, call) else tensor.blob.sha256 or tensor.data
        return tensor.dtype, tuple(tensor.shape), content

    return step.component, *(
        (call.others, call.rows, *((name, of(call.tensors[name], call)) for name in sorted(call.tensors)))
        for call in step.calls
    )


def outputs_of(model: Any, steps: Sequence[DenoisingStep], read: Read) -> list[torch.Tensor]:
    """The guided output for each of some steps that have one layout."""
    branches: list[list[torch.Tensor]] = [[] for _ in steps]
    for calls in zip(*(step.calls for step in steps), strict=True):
        output = _call(model, calls, read)
        for own, rows in zip(branches, output.split(calls[0].rows), strict=True):
            own += rows.split(1)
    return [guide(own, step.guided, step.guidance) for own, step in zip(branches, steps, strict=True)]


def _call(model: Any, calls: Sequence[DenoiserCall], read: Read) -> torch.Tensor:
    first, arguments = calls[0], json.loads(calls[0].others)
    for name, tensor in first.tensors.items():
        if len(calls) > 1 and _is_per_row(tensor, first):
            parts = (read(call.tensors[name]) for call in calls)
            found = torch.cat([part if part.ndim else part.expand(first.rows) for part in parts])
        else:
            found = read(tensor)
        arguments[name] = found.to(model.device)
    positional = [arguments.pop(name) for name in sorted(filter(str.isdecimal, arguments), key=int)]
    output: torch.Tensor = model(*positional, **arguments)[0]
    return output


def _is_per_row(tensor: Tensor, call: DenoiserCall) -> bool:
    """Unlike the table of positions that Flux takes, which holds for the whole batch."""
    is_table = len(tensor.shape) == 2 and tensor.shape[1] == 3
    return not tensor.shape or (tensor.shape[0] == call.rows and not is_table)
