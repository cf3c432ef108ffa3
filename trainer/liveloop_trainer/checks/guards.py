"""What stops or refuses an update: strict on-policy, staleness, the KL limits, and parity with the server.

`learner/steps.py` raises a Refusal too: at the deadline, or when a step meets a number that is not finite.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

import torch

from liveloop_core.config import UpdateConfig
from liveloop_core.log import fates
from liveloop_core.log.comparisons import is_comparison
from liveloop_policies.interfaces import Scores
from liveloop_policies.precision import parity_kl_limit, rounding_gain
from liveloop_policies.training.batch import TrainBatch
from liveloop_trainer.algorithms.divergence import binary_kl, estimated_kl
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.algorithms.tasks import task_means, worst
from liveloop_trainer.learner.rows import ForwardPass, Rows

NON_FINITE = "it met non-finite numbers"
REJECTED = fates.REJECTED
PARITY_FAILED = fates.PARITY_FAILED
_TARGET_MARGIN = 1.5


class Refusal(Exception):
    """A guard has tripped. The message says which, and the batch gets this fate."""

    def __init__(self, reason: str, fate: str = REJECTED) -> None:
        super().__init__(reason)
        self.fate = fate


def require_on_policy(batch: TrainBatch, version: int, config: UpdateConfig) -> None:
    if not config.strict_on_policy:
        return
    others = {made for row in batch.rewarded for made in row.answer.versions} - {version}
    if others:
        reason = f"train.strict_on_policy is set, and it has answers of version {min(others)}"
        raise Refusal(f"{reason} where {version} is being trained", "off_policy")


def staleness(rows: Rows, which: torch.Tensor, scores: Scores) -> torch.Tensor:
    """Each of these rows' mean KL from its behaviour policy. `scores` begins with their actions."""
    behaviour = rows.behaviour[rows.actions(which)]
    if rows.scorer.knows_staleness:
        distances = scores.behaviour_kl[: len(behaviour)].cpu()
    else:
        distances = binary_kl(behaviour, scores.logprobs[: len(behaviour)].detach().cpu())
    return answer_sums(distances, rows.lengths[which]) / rows.lengths[which]


def is_stale(rows: Rows, which: torch.Tensor, scores: Scores, config: UpdateConfig) -> torch.Tensor:
    """NaN is not, so that it stays in and the update fails loudly.

    Nor is an answer of a comparison: an old version's is just what the other is to be held against.
    """
    is_compared = torch.tensor(
        [is_comparison(own.record) for own in rows.answers_at(which)], dtype=torch.bool
    )
    return (staleness(rows, which, scores) > config.kl_mask) & ~is_compared


def largest_kl(new: ForwardPass) -> float:
    """From the weights before the update, in the task that has moved most."""
    return worst(new.by_task(new.scores.moved))[1]


def limit_passed(new: ForwardPass, config: UpdateConfig) -> str | None:
    """The key of a limit past which no further step is taken."""
    if not fmean(new.by_task(new.scores.moved).values()) <= _TARGET_MARGIN * config.target_kl:
        return "target_kl"
    largest = largest_kl(new)
    if largest > config.task_kl:
        return "task_kl"
    return "reject_kl" if largest > config.reject_kl else None


def require_within_reject_kl(new: ForwardPass, limit: float) -> None:
    task, kl = worst(new.by_task(new.scores.moved))
    if kl > limit:
        raise Refusal(
            f"it moved the policy by a KL of {kl:.2g} in the task {task!r}; lower train.learning_rate"
        )
    if math.isnan(kl) or not new.scores.logprobs.isfinite().all():
        raise Refusal(NON_FINITE)


@dataclass(frozen=True)
class Parity:
    """Whether the server and the trainer compute the same policy from the same weights."""

    error: float  # the mean absolute gap between logged and recomputed log-probabilities
    kl: float  # in the task where it is largest; in half precision, scaled to a temperature of 1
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
        return Refusal(reason, PARITY_FAILED)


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
        distance = torch.where(scores.behaviour_kl.isnan(), estimate, scores.behaviour_kl)
        distances.append((distance / _rounding_gains(forward))[made])
        counted.append(scores.entropy[made] != 0)
        tasks.append(forward.tasks[made])
    if not sum(map(len, gaps)):
        return None
    task, kl = worst(task_means(torch.cat(distances), torch.cat(tasks), torch.cat(counted)))
    dtypes = {rows.scorer.dtype, *(answer.record.dtype for answer in rows.answers if answer.was_sampled)}
    limit = config.parity_kl or parity_kl_limit(*dtypes)
    gap = torch.cat(gaps)
    return Parity(gap.abs().mean().item(), kl, rows.task_names[task], limit, len(gap))


def _rounding_gains(forward: ForwardPass) -> torch.Tensor:
    """Per action."""
    rows = forward.of
    answers = rows.answers_at(forward.rows)
    gains = [rounding_gain(each.temperature, rows.scorer.dtype, each.record.dtype) for each in answers]
    return torch.tensor(gains).repeat_interleave(rows.lengths[forward.rows])


def _made_by(version: int, forward: ForwardPass) -> torch.Tensor:
    made = []
    for answer in forward.of.answers_at(forward.rows):
        for maker, span in answer.spans:
            made += [maker == version and answer.was_sampled] * (span.stop - span.start)
    return torch.tensor(made)
