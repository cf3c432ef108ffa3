"""What comes out of an update: its outcome, each sample's fate, and figures on its batch."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Self

import torch

from liveloop_core.config import UpdateConfig
from liveloop_core.log.fates import NO_SIGNAL
from liveloop_core.privacy.sources import Source
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.algorithms.divergence import effective_share
from liveloop_trainer.algorithms.losses import importance_weights
from liveloop_trainer.checks.guards import Refusal, staleness
from liveloop_trainer.feedback.levels import Levels
from liveloop_trainer.learner.advantages import Advantages
from liveloop_trainer.learner.loss import LossWeights
from liveloop_trainer.learner.rows import ForwardPass

PUBLISHED = "published"
_RANKS = {PUBLISHED: 0, NO_SIGNAL: 2}  # of outcomes, where an update has two


@dataclass
class UpdateResult:
    """What became of a batch. Only with the outcome `published` have the weights moved."""

    outcome: str
    fates: list[str]  # per sample: "trained", or the reason for dropping it
    report: dict[str, Any] = field(default_factory=dict)
    probes: list[Record] = field(default_factory=list)
    details: Tensors = field(default_factory=dict)  # for inspection
    rewards: dict[int, float | None] = field(default_factory=dict)  # by position, as they were judged
    replayed: list[Sample] = field(default_factory=list)  # from the archive
    kept_sources: list[Source] = field(default_factory=list)  # likewise, in a family's own update
    levels: Levels | None = None  # that a fit has held the rewards against

    @classmethod
    def untrained(cls, batch: TrainBatch, samples: int) -> Self:
        """What holds unless the update gets further."""
        fates = [batch.dropped.get(position, NO_SIGNAL) for position in range(samples)]
        return cls(batch.empty_outcome, fates, dict(batch.report))

    def mark(self, fate: str, positions: Sequence[int]) -> None:
        """Give these samples a fate. It is the outcome too, unless the update gets further."""
        for position in positions:
            self.fates[position] = fate
            self.outcome = fate

    def placed(self, positions: Sequence[int], samples: int, others: str) -> Self:
        """For a batch of so many samples, of which the update was given those at `positions`."""
        fates = dict(zip(positions, self.fates, strict=True))
        details = dict(self.details)
        if details:
            details["positions"] = torch.tensor(positions)[details["positions"]]
        return replace(self, fates=[fates.get(at, others) for at in range(samples)], details=details)

    def joined(self, later: Self) -> Self:
        """With the result of a later part of the same update. The fate `no_signal` gives way to any other."""
        first, second = sorted([later, self], key=lambda part: _RANKS.get(part.outcome, 1))
        pairs = zip(first.fates, second.fates, strict=True)
        fates = [other if fate == NO_SIGNAL else fate for fate, other in pairs]
        # The reason of a part that was refused stays in the report, though the other part is published.
        report = second.report | first.report
        if self.outcome == later.outcome == PUBLISHED:  # the version then holds the steps of both
            report["grad_norms"] = self.report.get("grad_norms", []) + later.report["grad_norms"]
        return replace(
            first,
            fates=fates,
            report=report,
            details=first.details or second.details,
            replayed=later.replayed,
        )

    def refuse(self, refusal: Refusal, spared: Container[int] = ()) -> None:
        """`spared` are the positions of samples that had no part in the update, and keep their fates."""
        self.outcome = "rejected"
        self.fates = [fate if at in spared else refusal.fate for at, fate in enumerate(self.fates)]
        self.report |= {"reason": str(refusal), "stop_reason": "rejected"}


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
