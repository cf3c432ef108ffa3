"""Whether the server and the trainer compute the same policy from the same weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.precision import parity_kl_limit
from liveloop_trainer.algorithms.divergence import estimated_kl
from liveloop_trainer.algorithms.tasks import task_means, worst
from liveloop_trainer.learner.result import Refusal
from liveloop_trainer.learner.rows import ForwardPass


@dataclass(frozen=True)
class Parity:
    error: float  # the mean absolute gap between logged and recomputed log-probabilities
    kl: float  # in the task where it is largest
    task: str
    limit: float
    actions: int

    @property
    def passed(self) -> bool:
        return self.kl <= self.limit

    @property
    def figures(self) -> dict[str, float]:
        return {"parity_error": self.error, "parity_kl": self.kl}

    def refusal(self) -> Refusal:
        reason = (
            f"logged and recomputed probabilities differ by a KL of {self.kl:.2g} in the task {self.task!r}, "
            f"past {self.limit:g}"
        )
        return Refusal(reason, "parity_failed")


def measure_parity(passes: Mapping[int, ForwardPass], config: UpdateConfig) -> Parity | None:
    """From passes over the same answers under some versions. Each counts for the actions that it made."""
    gaps, distances, counted, tasks = [], [], [], []
    for version, forward in passes.items():
        rows = forward.of
        scores = forward.scores
        made = _made_by(version, forward)
        logged = rows.behaviour[rows.actions(forward.rows)]
        gaps.append((scores.logprobs - logged)[made])
        # The exact KL where the whole distribution was logged, and else an estimate from the sampled action.
        estimate = estimated_kl(logged, scores.logprobs)
        distances.append(torch.where(scores.behaviour_kl.isnan(), estimate, scores.behaviour_kl)[made])
        counted.append(scores.entropy[made] != 0)
        tasks.append(forward.tasks[made])
    if not sum(map(len, gaps)):
        return None
    task, kl = worst(task_means(torch.cat(distances), torch.cat(tasks), torch.cat(counted)))
    dtypes = {rows.scorer.dtype, *(answer.record.dtype for answer in rows.answers if answer.was_sampled)}
    limit = config.parity_kl or parity_kl_limit(*dtypes)
    gap = torch.cat(gaps)
    return Parity(gap.abs().mean().item(), kl, rows.task_names[task], limit, len(gap))


def _made_by(version: int, forward: ForwardPass) -> torch.Tensor:
    made = []
    for answer in forward.of.answers_at(forward.rows):
        for maker, span in answer.spans:
            made += [maker == version and answer.was_sampled] * (span.stop - span.start)
    return torch.tensor(made)
