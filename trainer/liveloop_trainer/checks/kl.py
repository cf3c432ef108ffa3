"""The KL limits: on how far an answer is from the present policy, and on how far an update has moved that."""

import math
from statistics import fmean

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scores
from liveloop_trainer.algorithms.divergence import binary_kl
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.algorithms.tasks import worst
from liveloop_trainer.learner.result import NON_FINITE, Refusal
from liveloop_trainer.learner.rows import ForwardPass, Rows

_TARGET_MARGIN = 1.5


def staleness(rows: Rows, which: torch.Tensor, scores: Scores) -> torch.Tensor:
    """Each of these rows' mean KL from its behaviour policy. `scores` begins with their actions."""
    behaviour = rows.behaviour[rows.actions(which)]
    if rows.scorer.knows_staleness:
        distances = scores.behaviour_kl[: len(behaviour)].cpu()
    else:
        distances = binary_kl(behaviour, scores.logprobs[: len(behaviour)].detach().cpu())
    return answer_sums(distances, rows.lengths[which]) / rows.lengths[which]


def is_stale(rows: Rows, which: torch.Tensor, scores: Scores, config: UpdateConfig) -> torch.Tensor:
    """NaN is not, so that it stays in and the update fails loudly."""
    return staleness(rows, which, scores) > config.kl_mask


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


def require_within_reject_kl(new: ForwardPass, config: UpdateConfig) -> None:
    task, kl = worst(new.by_task(new.scores.moved))
    if kl > config.reject_kl:
        raise Refusal(
            f"it moved the policy by a KL of {kl:.2g} in the task {task!r}; lower train.learning_rate"
        )
    if math.isnan(kl) or not new.scores.logprobs.isfinite().all():
        raise Refusal(NON_FINITE)
