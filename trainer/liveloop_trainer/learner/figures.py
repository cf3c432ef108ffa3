"""What an update tells of its batch, as that stood before the first step."""

from statistics import fmean
from typing import Any

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms.divergence import effective_share
from liveloop_trainer.algorithms.losses import importance_weights
from liveloop_trainer.checks.kl import staleness
from liveloop_trainer.learner.advantages import Advantages
from liveloop_trainer.learner.loss_weights import LossWeights
from liveloop_trainer.learner.rows import ForwardPass


def batch_figures(
    batch: TrainBatch, weights: LossWeights, advantages: Advantages, old: ForwardPass, config: UpdateConfig
) -> dict[str, Any]:
    """For the report."""
    rows = old.of
    by_task = rows.tasks[: len(batch.rows)].bincount(weights.row_totals).tolist()
    figures = {
        "actions": len(weights.by_action),
        "loss_mass": dict(zip(rows.task_names, by_task, strict=False)),
        "entropy": fmean(old.by_task(old.scores.entropy).values()),
    }
    if not batch.rewarded:
        return figures
    logprobs = old.scores.logprobs[: len(advantages.per_action)]
    behaviour = rows.behaviour[: len(logprobs)]
    return figures | {
        "behaviour_kl": staleness(rows, batch.rewarded_rows, old.scores).mean().item(),
        "ratio_mean": (logprobs - behaviour).exp().mean().item(),
        "effective_sample_share": effective_share(importance_weights(logprobs, behaviour, config)),
        "advantage_min": advantages.advantages.min().item(),
        "advantage_max": advantages.advantages.max().item(),
    }


def batch_details(batch: TrainBatch, weights: LossWeights, advantages: Advantages) -> Tensors:
    """The rewarded rows' numbers, which are stored for inspection."""
    if not batch.trajectories:
        return {}
    rewarded = batch.rewarded_rows
    rows = weights.rows
    return {
        "positions": torch.tensor(batch.positions(rewarded)),
        "lengths": rows.lengths[rewarded],
        "weights": weights.row_totals[rewarded],
        "behaviour_logprobs": rows.behaviour[rows.actions(rewarded)],
        "rewards": batch.trajectories.rewards,
        "values": advantages.values,
        "advantages": advantages.advantages,
        "targets": advantages.targets,
    }
