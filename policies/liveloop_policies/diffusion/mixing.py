"""From a denoiser's outputs to what its scheduler is given: classifier-free guidance, in its several kinds.

Each kind keeps the very order of operations that pipelines use, so a step's kind is found by trying them.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import torch

from liveloop_proto.v1.record_pb2 import DenoisingStep, Mixing

Rows = torch.Tensor | Sequence[torch.Tensor]  # a batch, or a list whose items have no batch axis


def branches_of(output: Rows) -> list[torch.Tensor]:
    """Each row, as a batch of one."""
    return [row.unsqueeze(0) for row in output]


def mix(branches: Sequence[torch.Tensor], step: DenoisingStep) -> torch.Tensor:
    how = step.mixing
    branches = [_fit(branch, how.shape) if how.shape else branch for branch in branches]
    if how.in_float32:
        branches = [branch.float() for branch in branches]
    mixed = branches[0]
    if len(branches) > 1:
        guided = branches[step.guided]
        other = branches[1 - step.guided]
        mixed = (guided if how.from_guided else other) + step.guidance * (guided - other)
        mixed = _rescale(mixed, guided, how)
    return -mixed if how.negated else mixed


def recognise(
    branches: Sequence[torch.Tensor],
    output: torch.Tensor,
    guidances: Sequence[float],
    likely: DenoisingStep | None = None,
) -> DenoisingStep | None:
    """A step with only `guided`, `guidance` and `mixing`, which gives that output bit for bit."""
    if not all(_can_fit(branch, output.shape) for branch in branches):
        return None
    if likely and likely.guided < len(branches) and torch.equal(mix(branches, likely).to(output), output):
        return likely
    opposite = -output
    for step in _candidates(branches, output, guidances):
        mixed = mix(branches, step).to(output)
        if torch.equal(mixed, output):
            return step
        if torch.equal(mixed, opposite):
            step.mixing.negated = True
            return step
    return None


def _candidates(
    branches: Sequence[torch.Tensor], output: torch.Tensor, guidances: Sequence[float]
) -> Iterator[DenoisingStep]:
    """The plainest first."""
    shape = () if branches[0].shape == output.shape else output.shape
    if len(branches) == 1:
        yield DenoisingStep(guidance=1, mixing=Mixing(shape=shape) if shape else None)
        return
    numbers = list(dict.fromkeys([*guidances, 1.0]))
    rescalings = [(Mixing.RESCALING_NONE, 0.0), (Mixing.RESCALING_LAST_AXIS, 0.0)]
    rescalings += product((Mixing.RESCALING_DEVIATION, Mixing.RESCALING_CAP), filter(None, numbers))
    widenings = (False,) if branches[0].dtype == output.dtype else (False, True)
    for (rescaling, amount), from_guided, in_float32 in product(rescalings, (False, True), widenings):
        how = Mixing(
            shape=shape, in_float32=in_float32, from_guided=from_guided, rescaling=rescaling, amount=amount
        )
        for guided, guidance in product((0, 1), numbers):
            yield DenoisingStep(guided=guided, guidance=guidance, mixing=how if how.ByteSize() else None)


def _can_fit(branch: torch.Tensor, shape: Sequence[int]) -> bool:
    if branch.numel() == prod(shape):
        return True
    return branch.ndim == len(shape) and all(
        has >= wanted for has, wanted in zip(branch.shape, shape, strict=True)
    )


def _fit(branch: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A denoiser may also answer for the tokens of a reference, or give a variance in more channels."""
    if branch.numel() == prod(shape):
        return branch.reshape(*shape)
    return branch[tuple(slice(length) for length in shape)]


def _rescale(mixed: torch.Tensor, guided: torch.Tensor, how: Mixing) -> torch.Tensor:
    norm = torch.linalg.vector_norm
    if how.rescaling == Mixing.RESCALING_LAST_AXIS:
        mixed = mixed * (norm(guided, dim=-1, keepdim=True) / norm(mixed, dim=-1, keepdim=True))
    elif how.rescaling == Mixing.RESCALING_DEVIATION:  # section 3.4 of arXiv 2305.08891
        axes = list(range(1, mixed.ndim))
        rescaled = mixed * (guided.std(axes, keepdim=True) / mixed.std(axes, keepdim=True))
        mixed = how.amount * rescaled + (1 - how.amount) * mixed
    elif how.rescaling == Mixing.RESCALING_CAP:
        mixed = mixed * (norm(guided) * how.amount / norm(mixed)).clamp(max=1)
    return mixed
