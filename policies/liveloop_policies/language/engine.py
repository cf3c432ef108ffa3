"""What the language sampler needs from an engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Alternatives, Support, TokenSampling


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    support: Support | None
    alternatives: Alternatives | None
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    """One choice to generate."""

    prompt: list[int]
    settings: TokenSampling
    version: int
    seed: int | None
    top_logprobs: int
    emit: Callable[[Token | Exception], None]  # called on the event loop that submitted the job
    cached_tokens: int = 0  # of the prompt; set by the engine


class Engine(Protocol):
    max_context: int

    def load(self, weights: Weights) -> None: ...

    def unload(self, version: int) -> None: ...

    def logprobs(self, answers: Sequence[Answer], version: int) -> list[float]:
        """The live model's unadjusted log-probabilities of these answers' tokens, end to end."""

    def submit(self, jobs: Sequence[Job]) -> None:
        """Take all of the jobs, or raise Overloaded or Unavailable and take none."""

    def cancel(self, job: Job) -> None: ...

    def close(self) -> None:
        """Jobs under way, and all that is asked later, fail with Unavailable."""
