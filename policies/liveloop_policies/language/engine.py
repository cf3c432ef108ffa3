"""What the language sampler needs from an engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import Tensors, Weights
from liveloop_proto.v1.record_pb2 import Alternatives, Support, TokenSampling


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    support: Support | None
    alternatives: Alternatives | None
    finish_reason: str | None
    version: int | None = None  # of the full weights that made it; None under an adapter


@dataclass(eq=False)
class Job:
    """One choice to generate."""

    prompt: list[int]
    settings: TokenSampling  # the record's own: an engine that must round one writes down what it used
    version: int
    seed: int | None
    top_logprobs: int
    emit: Callable[[Token | Exception], None]  # called on the event loop that submitted the job
    cached_tokens: int = 0  # of the prompt; set by the engine


class Engine(Protocol):
    """With `train.lora_rank = 0` versions come by `replace`, else by `load`. Those calls block.

    `submit` and `cancel` are called on the server's event loop, and the rest on other threads.
    """

    max_context: int

    @property
    def is_ready(self) -> bool:
        """False from the engine's death until it has restarted itself, with all that it held."""

    def load(self, weights: Weights) -> None:
        """Hold an adapter, or the base model, beside the others. Raises BadVersion if it does not fit."""

    def unload(self, version: int) -> None: ...

    def paused(self) -> AbstractContextManager[None]:
        """Jobs under way are kept, and wait. `replace` and `logprobs` work meanwhile."""

    def replace(self, version: int, tensors: Tensors) -> None:
        """While paused, overwrite every weight, check what was written, and forget all that was cached.

        The tensors have the checkpoint's names and shapes, a tied one only once. From then on every job runs
        under `version`, whichever it names, and its tokens say so. An engine starts with version 0.
        """

    def logprobs(self, answers: Sequence[Answer], version: int) -> list[float]:
        """The live model's unadjusted log-probabilities of these answers' tokens, end to end."""

    def submit(self, jobs: Sequence[Job]) -> None:
        """Take all of the jobs, or raise Overloaded or Unavailable and take none."""

    def cancel(self, job: Job) -> None: ...

    def close(self) -> None:
        """Jobs under way, and all that is asked later, fail with Unavailable."""
