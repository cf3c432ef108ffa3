"""What a run keeps so that its finished picture can teach: the last latent, and some calls of the denoiser.

The latent is cut out of each call, so the calls differ in little but their timestep. `noising.py` puts
another in its place.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import torch

from liveloop_policies.diffusion.arguments import Unreplayable
from liveloop_policies.diffusion.media import Frames, encode_png
from liveloop_policies.diffusion.tensors import INLINE_BYTES, pack, unpack
from liveloop_proto.v1.record_pb2 import DenoiserCall, DenoisingStep, Finished, LatentPlace
from liveloop_proto.v1.tensor_pb2 import Blob, Tensor

PNG_DTYPE = "PNG"
MAX_LEVELS = 8


class Unplaceable(Unreplayable):
    """The message says why the run cannot be noised again."""


class Finishing:
    def __init__(self, guidances: Sequence[float]) -> None:
        self.guidances = guidances  # every number that the pipeline might be guiding by
        self.last: torch.Tensor | None = None
        self._finished = Finished()
        self._before: DenoisingStep | None = None  # the last level, whole

    def wants(self, index: int, steps: int) -> bool:
        """The first step, and others at even distances."""
        return index in {level * steps // MAX_LEVELS for level in range(MAX_LEVELS)}

    def note(self, step: DenoisingStep) -> None:
        """Takes the step over."""
        latent = unpack(step.before)[0]
        step.ClearField("before")
        scales = [_cut_out(latent, call) for call in step.calls]
        level = self._finished.levels.add()
        level.CopyFrom(step)
        self._finished.input_scales.append(scales[0])
        if self._before and is_alike(self._before, step):
            for call, earlier in zip(level.calls, self._before.calls, strict=True):
                _leave_out_repeats(call, earlier)
        self._before = step

    def finish(self, picture: Frames | None) -> Finished:
        """`picture` is what a pipeline with no VAE has made."""
        finished = self._finished
        if self.last is None or not finished.levels:
            raise Unplaceable("the run took no step that can be replayed")
        last = self.last.float().cpu()
        if picture is not None and _is_picture_of(picture, last):
            finished.clean.CopyFrom(Tensor(dtype=PNG_DTYPE, shape=last.shape, data=encode_png(picture)))
            finished.low = -1
            finished.step = 2 / 255
            return finished
        # A byte's rounding is about 1% of the latent's deviation, far less than the noise that is added.
        finished.low = last.min().item()
        finished.step = (last.max().item() - finished.low) / 255 or 1
        finished.clean.CopyFrom(pack(((last - finished.low) / finished.step).round().to(torch.uint8)))
        return finished


def tensors_of(finished: Finished) -> Iterator[Tensor]:
    yield finished.clean
    for level in finished.levels:
        for call in level.calls:
            yield from call.tensors.values()


def spill(finished: Finished, put: Callable[[bytes], Blob]) -> None:
    """Move what is large out of it."""
    for tensor in tensors_of(finished):
        if len(tensor.data) > INLINE_BYTES:
            tensor.blob.CopyFrom(put(tensor.data))


def is_alike(earlier: DenoisingStep, level: DenoisingStep) -> bool:
    """Whether a level takes what it leaves out from the one before. Guidance may end in mid-run."""
    rows = [[call.rows for call in step.calls] for step in (earlier, level)]
    return earlier.component == level.component and rows[0] == rows[1]


def _leave_out_repeats(call: DenoiserCall, earlier: DenoiserCall) -> None:
    if earlier.tensors.keys() - call.tensors.keys():
        raise Unplaceable("the denoiser loses an argument from one step to the next")
    for name, tensor in earlier.tensors.items():
        if call.tensors[name] == tensor:
            del call.tensors[name]
    for name, place in earlier.latents.items():
        if call.latents.get(name) == place:
            del call.latents[name]


def _cut_out(latent: torch.Tensor, call: DenoiserCall) -> float:
    """Returns what the pipeline has multiplied it by."""
    scales = []
    for name, tensor in call.tensors.items():
        if prod(tensor.shape) < latent.numel() or "F" not in tensor.dtype:
            continue
        for axis, argument in _views(unpack(tensor), latent.shape, call.rows):
            length = latent.shape[axis]
            found = _match(argument.narrow(axis + 1, 0, length), latent, axis)
            if found:
                start, scale = found
                first, _, last = argument.tensor_split([start, length], axis + 1)
                call.latents[name].CopyFrom(
                    LatentPlace(shape=tensor.shape, axis=axis, start=start, stop=length)
                )
                tensor.CopyFrom(pack(torch.cat([first, last], axis + 1)))
                scales.append(scale)
                break
    if not scales:
        raise Unplaceable("no argument of the denoiser begins with the scheduler's latent")
    return scales[0]


def _views(argument: torch.Tensor, shape: torch.Size, most_rows: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Each way in which it could be rows of a latent that has been lengthened along one axis."""
    for rows in sorted({most_rows, 1}, reverse=True):
        for axis, length in enumerate(shape):
            longer, remainder = divmod(argument.numel(), rows * shape.numel() // length)
            if longer >= length and not remainder:
                yield axis, argument.view(rows, *shape[:axis], longer, *shape[axis + 1 :])


def _match(rows: torch.Tensor, latent: torch.Tensor, axis: int) -> tuple[int, float] | None:
    """From where along the axis the rows are the latent, and at what scale. Wan 2.2 fixes the first frame."""
    tolerance = 4 * max(torch.finfo(rows.dtype).eps, torch.finfo(latent.dtype).eps)
    given = rows.movedim(axis + 1, 0).double()
    wanted = latent.movedim(axis, 0).double()
    scale = 1.0
    if not torch.equal(given[-1, 0], wanted[-1].to(rows.dtype).double()):
        scale = ((given[-1, 0] * wanted[-1]).sum() / wanted[-1].square().sum()).item()
    is_equal = torch.isclose(given, scale * wanted[:, None], tolerance, 1e-6).flatten(1).all(1)
    if not (is_equal[-1] and scale > 0):
        return None
    return max(is_equal.logical_not().nonzero().flatten().tolist(), default=-1) + 1, scale


def _is_picture_of(picture: Frames, latent: torch.Tensor) -> bool:
    pixels = torch.from_numpy(picture).permute(0, 3, 1, 2) / 127.5 - 1
    return pixels.shape == latent.shape and torch.allclose(pixels, latent.clamp(-1, 1), atol=0.02)
