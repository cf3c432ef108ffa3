"""Running logged steps through a denoiser again. Nothing here knows any pipeline."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from liveloop_policies.diffusion.arguments import unpack_call
from liveloop_policies.diffusion.mixing import branches_of, mix
from liveloop_policies.diffusion.rows import call_with, is_per_row, join
from liveloop_proto.v1.record_pb2 import DenoiserCall, DenoisingStep
from liveloop_proto.v1.tensor_pb2 import Tensor

Read = Callable[[Tensor], torch.Tensor]


def layout(step: DenoisingStep) -> Hashable:
    """Equal for steps that can go through the denoiser as one batch."""

    def of(name: str, call: DenoiserCall) -> Hashable:
        tensor = call.tensors[name]
        content = None if _is_rows_own(name, call) else tensor.blob.sha256 or tensor.data
        return name, tensor.dtype, tuple(tensor.shape), content

    return step.component, *(
        (call.others, call.rows, *(of(name, call) for name in sorted(call.tensors))) for call in step.calls
    )


def outputs_of(model: Any, steps: Sequence[DenoisingStep], read: Read) -> list[torch.Tensor]:
    """The guided output for each of some steps that have one layout."""
    branches: list[list[torch.Tensor]] = [[] for _ in steps]
    for calls in zip(*(step.calls for step in steps), strict=True):
        arguments = [unpack_call(call, lambda tensor: read(tensor).to(model.device)) for call in calls]
        found = branches_of(call_with(model, join(arguments))[0])
        rows = calls[0].rows
        for own, start in zip(branches, range(0, len(found), rows), strict=True):
            own += found[start : start + rows]
    return [mix(own, step) for own, step in zip(branches, steps, strict=True)]


def _is_rows_own(name: str, call: DenoiserCall) -> bool:
    """Whether it may differ between calls that are joined."""
    argument, _, index = name.partition("[")
    if index and "0[0]" in call.tensors:  # the latents are a list, with an item for each row
        return (
            f"{argument}[{call.rows - 1}]" in call.tensors and f"{argument}[{call.rows}]" not in call.tensors
        )
    return is_per_row(argument, call.tensors[name].shape, call.rows)
