"""What a family provides: a Sampler for the server and a Scorer for the trainer.

Everything outside `liveloop_policies` sees a model as actions with log-probabilities, whether those actions
are tokens, denoising steps or controls.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_proto.v1.version_pb2 import Base

Request_contra = TypeVar("Request_contra", contravariant=True)
Event_co = TypeVar("Event_co", covariant=True)


@dataclass(frozen=True)
class Answer:
    """One choice of a record."""

    record: Record
    index: int = 0

    @property
    def output(self) -> Output:
        return self.record.outputs[self.index]

    @property
    def behaviour(self) -> list[float]:
        """The logged log-probabilities of the actions that were delivered."""
        return self.output.logprobs[: self.output.delivered]


@dataclass(frozen=True)
class Scores:
    """One number per delivered action, the answers laid end to end."""

    logprobs: torch.Tensor
    entropy: torch.Tensor


class Rollout(Protocol[Event_co]):
    """A request under way."""

    def events(self) -> AsyncIterator[Event_co]: ...

    def mark_delivered(self) -> None:
        """Every event yielded so far has reached the client."""

    def close(self) -> Record:
        """Stop any work that remains, and return the inputs and outputs."""


class Sampler(Protocol[Request_contra, Event_co]):
    base: Base
    components: list[str]

    def load(self, weights: Weights, probes: Sequence[Record]) -> None:
        """Hold a new version beside the others, or raise BadVersion and hold nothing of it. Blocks."""

    def unload(self, version: int) -> None:
        """Forget a version that no request uses, and all that was cached under it."""

    def begin(self, request: Request_contra, version: int) -> Rollout[Event_co]:
        """Raise InvalidRequest or Overloaded before any work is done."""

    def close(self) -> None: ...


class Scorer(Protocol):
    base: Base
    components: list[str]
    dtype: str

    def load(self, weights: Weights) -> None:
        """Score under these weights from now on."""

    def weights(self) -> dict[str, ComponentWeights]:
        """A copy of the trainable components."""

    def parameters(self) -> dict[str, torch.nn.Parameter]: ...

    def fault(self, answer: Answer) -> str | None:
        """Why this answer cannot be scored, if it cannot."""

    def split(self, answers: Sequence[Answer]) -> list[list[int]]:
        """Positions in `answers`, divided into micro-batches."""

    def score(self, answers: Sequence[Answer], *, base: bool = False) -> Scores:
        """Score one micro-batch under the settings it was sampled with; with `base`, under version 0."""

    def probes(self) -> list[Record]:
        """Fixed inputs and actions, free of users' data, whose log-probabilities identify a version."""
