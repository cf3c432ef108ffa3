"""The forward process: a finished picture is noised again, and becomes a step like any that was logged.

That step goes from the noised latent straight to the clean one, so its mean is the denoiser's estimate of the
picture.
"""

import io
from collections.abc import Callable
from math import isfinite, prod

import numpy as np
import torch
from PIL import Image

from liveloop_policies.diffusion.finishing import PNG_DTYPE, is_alike, tensors_of
from liveloop_policies.diffusion.probes import spaced
from liveloop_policies.diffusion.tensors import is_whole, pack, unpack
from liveloop_policies.interfaces import Answer
from liveloop_proto.v1.record_pb2 import DenoiserCall, DenoisingStep, Finished, Output, Record
from liveloop_proto.v1.tensor_pb2 import Blob, Tensor

RESIDUAL = 2**18  # the most elements of a noised picture's residual on which its loss is taken

Fetch = Callable[[Blob], bytes]


def is_finished(answer: Answer) -> bool:
    return answer.output.diffusion.HasField("finished")


def residual_length(answer: Answer) -> int:
    elements = prod(answer.output.diffusion.finished.clean.shape)
    return len(spaced(torch.empty(elements, device="meta"), RESIDUAL))


def level_of(finished: Finished, number: int) -> DenoisingStep:
    """With what it has left out."""
    whole = DenoisingStep()
    for stored in finished.levels[: number + 1]:
        level = DenoisingStep()
        level.CopyFrom(stored)
        if is_alike(whole, level):
            for call, earlier in zip(level.calls, whole.calls, strict=True):
                _inherit(call, earlier)
        whole = level
    return whole


def at_level(answer: Answer, number: int, seed: int) -> Answer:
    """A row to score: the picture with one level, and the seed of its noise. No file is read yet."""
    whole = answer.output.diffusion.finished
    finished = Finished(
        clean=whole.clean,
        low=whole.low,
        step=whole.step,
        levels=[level_of(whole, number)],
        input_scales=[whole.input_scales[number]],
    )
    output = Output(delivered=1, diffusion={"finished": finished})
    record = Record(noise_id=seed, dtype=answer.record.dtype, context=answer.record.context, outputs=[output])
    return Answer(record, was_sampled=False)


def noised(finished: Finished, seed: int, fetch: Fetch) -> DenoisingStep:
    """At its first level."""
    clean = clean_latent(finished, fetch)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    own = finished.levels[0].transition
    # The latent from which an exact denoiser would get this picture and this noise.
    determinant = own.clean_per_latent * own.noise_per_output - own.clean_per_output * own.noise_per_latent
    step = with_latent(
        finished, (own.noise_per_output * clean - own.clean_per_output * noise) / determinant, fetch
    )
    step.after.CopyFrom(pack(clean))
    step.transition.clean_share = 1
    step.transition.deviation = 1
    for name in ("noise_share", "clip"):  # a clipped estimate would have no gradient
        step.transition.ClearField(name)
    return step


def with_latent(finished: Finished, latent: torch.Tensor, fetch: Fetch) -> DenoisingStep:
    """The first level's calls, as the pipeline would make them for this latent."""
    step = level_of(finished, 0)
    step.before.CopyFrom(pack(latent))
    for call in step.calls:
        for name, place in call.latents.items():
            rest = unpack(call.tensors[name], _content(call.tensors[name], fetch))
            axis = place.axis + 1
            own = (latent * finished.input_scales[0]).narrow(axis, place.start, place.stop - place.start)
            first, last = rest.tensor_split([place.start], axis)
            rows = own.to(rest.dtype).expand(len(rest), *own.shape[1:])
            call.tensors[name].CopyFrom(pack(torch.cat([first, rows, last], axis).view(*place.shape)))
        call.ClearField("latents")
    return step


def clean_latent(finished: Finished, fetch: Fetch) -> torch.Tensor:
    data = _content(finished.clean, fetch)
    if finished.clean.dtype == PNG_DTYPE:
        pixels = np.atleast_3d(np.array(Image.open(io.BytesIO(data), formats=["PNG"])))
        values = torch.from_numpy(pixels).permute(2, 0, 1).reshape(*finished.clean.shape)
    else:
        values = unpack(finished.clean, data)
    return finished.low + finished.step * values.float()


def fault_of(finished: Finished) -> str | None:
    if not 0 < len(finished.levels) == len(finished.input_scales) or not prod(finished.clean.shape):
        return "its levels or its latent are missing"
    if not isfinite(finished.low + finished.step):
        return "its latent is not finite"
    if not all(is_whole(tensor) for tensor in tensors_of(finished) if tensor.dtype != PNG_DTYPE):
        return "a tensor does not fit its shape"
    if not (finished.levels[0].calls and all(call.latents for call in finished.levels[0].calls)):
        return "a call has no place for the latent"
    return None


def _inherit(call: DenoiserCall, earlier: DenoiserCall) -> None:
    for name in earlier.tensors.keys() - call.tensors.keys():
        call.tensors[name].CopyFrom(earlier.tensors[name])
    for name in earlier.latents.keys() - call.latents.keys():
        call.latents[name].CopyFrom(earlier.latents[name])


def _content(tensor: Tensor, fetch: Fetch) -> bytes:
    return fetch(tensor.blob) if tensor.HasField("blob") else tensor.data
