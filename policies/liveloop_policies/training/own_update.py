"""An update that is no policy gradient on the fresh batch: the family takes the steps, on all that is kept.

The learner checks parity before it, and the KL and the probes after it. It undoes one that is refused, by
loading the scorer's weights and the recipe's `state` from before.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch

from liveloop_core.log.ids import Key
from liveloop_core.log.step_rows import Steps
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.buffer import ReplayBuffer
from liveloop_policies.training.samples import Sample

_AUDITED = 256  # samples, spread evenly over a batch that has more


def key_of(sample: Sample) -> Key:
    return sample.answer.record.id, sample.answer.index


class Shares(Protocol):
    def __call__(
        self, weights: npt.NDArray[np.float64] | None = None, users: npt.NDArray[np.int64] | None = None
    ) -> npt.NDArray[np.float64]:
        """The traffic's weights and users, or these in their place, with no user above train.max_user_share.

        A number below 0 is no user's.
        """


class Outline(Protocol):
    def __call__(self, answers: Sequence[Answer], base: bool = False) -> torch.Tensor:
        """By a pass with no gradient, on the CPU. With `base`, under version 0."""


class Stepping(Protocol):
    """The learner's Adam, in whichever processes that runs."""

    def accumulate(self, loss: torch.Tensor) -> None: ...

    def discard(self) -> None: ...

    def step(self, rate: float, max_grad_norm: float) -> float: ...

    def take_back(self, share: float) -> None: ...


@dataclass(frozen=True)
class Turn:
    """All that one such update is given. The buffers already hold its fresh samples."""

    fresh: Sequence[Sample]
    traffic: ReplayBuffer  # the policy's own
    copies: ReplayBuffer  # what `liveloop learn` has brought, which no traffic crowds out
    shares: Shares
    version: int  # that the weights are of
    seed: int  # differs from version to version
    moved: Callable[[], float]  # the KL so far, as the guard will measure it, which takes a pass
    is_late: Callable[[], bool]  # whether train.deadline has passed
    report: dict[str, Any]  # the update's, to add figures to
    dropped: dict[int, str]  # to fill in: the fates of fresh samples that were left out, by position

    # For a family whose model may be spread over several ranks, and which so cannot run it by itself.
    scorer: Scorer
    outline: Outline
    optimizer: Callable[[], Stepping]  # `undo` replaces it
    undo: Callable[[], object]  # back to the weights and the optimiser that the update began with
    # Runs a function that scores these answers, again with smaller micro-batches if memory runs out.
    within_memory: Callable[[Sequence[Answer], Callable[[], None]], None]


class OwnUpdate(ABC):
    max_steps = 1_000_000  # in each buffer

    def takes(self, samples: Sequence[Sample]) -> bool:
        """Whether this batch is for it. Any other goes to the policy gradient."""
        return True

    def leaves(self, sample: Sample) -> bool:
        """Whether this sample of a batch that it takes goes to the policy gradient all the same."""
        return False

    def audited(self, samples: Sequence[Sample]) -> Sequence[Answer]:
        """The rows on which parity and the KL are measured. With none, there is no update."""
        return [sample.answer for sample in samples[:: math.ceil(len(samples) / _AUDITED)]]

    @abstractmethod
    def steps_of(self, sample: Sample) -> Steps:
        """What the buffers keep of a sample that has a reward: any rows or none, always of the same type.

        The reward is as it was sent and as the archive has it, so outliers are still to be tamed.
        """

    @abstractmethod
    def run(self, turn: Turn) -> bool:
        """Train the scorer's weights in place. Says whether there is anything to publish."""
