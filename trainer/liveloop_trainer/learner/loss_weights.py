"""How much each action counts in the loss. All of it is fixed before the first step, and it sums to 1."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.training.trajectories import has_spread
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.algorithms.tasks import equal_task_weights, scale_tasks
from liveloop_trainer.algorithms.users import limit_shares
from liveloop_trainer.checks.kl import is_stale
from liveloop_trainer.learner.advantages import Advantages
from liveloop_trainer.learner.rows import ForwardPass, Rows


@dataclass(frozen=True)
class LossWeights:
    batch: TrainBatch
    rows: Rows
    by_row: torch.Tensor  # the weight of each credited action in the row

    @cached_property
    def nonzero_rows(self) -> torch.Tensor:
        return self.by_row.nonzero()[:, 0]

    @cached_property
    def by_action(self) -> torch.Tensor:
        spread = self.by_row.repeat_interleave(self._lengths)
        return spread * self.rows.credited[: len(spread)]

    @cached_property
    def row_totals(self) -> torch.Tensor:
        return answer_sums(self.by_action, self._lengths)

    def without(self, stale: torch.Tensor, advantages: Advantages) -> Self:
        """If the advantages that are left are all alike, they are no signal either."""
        rest = replace(self, by_row=self.by_row.index_fill(0, stale, 0))
        if has_spread(advantages.per_action, rest.by_action[: len(advantages.per_action)]):
            return rest
        return replace(self, by_row=self.by_row.index_fill(0, self.batch.rewarded_rows, 0))

    @property
    def _lengths(self) -> torch.Tensor:
        return self.rows.lengths[: len(self.by_row)]


def answer_shares(
    batch: TrainBatch, rows: Rows, old: ForwardPass | None, config: UpdateConfig
) -> torch.Tensor:
    """Each rewarded row's part of the policy gradient: every task has as much, and in it every action.

    Without `old`, no row is known to be stale yet.
    """
    sizes = _credited_actions(batch, rows)
    if old and batch.rewarded:
        sizes = sizes * ~is_stale(rows, batch.rewarded_rows, old.scores, config)
    counted = sizes.sign() if ALGORITHMS[config.algorithm].weighs_answers_alike else sizes
    return equal_task_weights(rows.tasks[batch.rewarded_rows], counted) * counted


def weigh_loss(
    batch: TrainBatch, rows: Rows, shares: torch.Tensor, advantages: Advantages, config: UpdateConfig
) -> LossWeights:
    rewarded = batch.rewarded_rows
    imitated = batch.imitated_rows
    tasks = rows.tasks[: len(batch.rows)]

    # The rewarded rows and the imitated ones each start with a sum of 1.
    apart = torch.zeros(len(batch.rows), dtype=torch.float64)
    apart[rewarded] = shares / _credited_actions(batch, rows).clamp(min=1) * advantages.advantages.any()
    apart[imitated] = equal_task_weights(tasks[imitated], rows.lengths[imitated])

    # Each task's share is divided between the two by their numbers, an edit counting train.correction_weight.
    votes = apart.sign()
    votes[imitated] *= config.correction_weight
    task_shares = equal_task_weights(tasks, votes) * votes
    parts = [scale_tasks(apart[own], tasks[own], task_shares[own]) for own in (rewarded, imitated)]
    blended = LossWeights(batch, rows, torch.cat(parts))

    # The limit comes last, so that no user gets round it by edits or by naming many tasks.
    factors = limit_shares(blended.row_totals, batch.parties, config.max_user_share)
    return replace(blended, by_row=blended.by_row * factors)


def _credited_actions(batch: TrainBatch, rows: Rows) -> torch.Tensor:
    """How many each rewarded row has."""
    lengths = rows.lengths[batch.rewarded_rows]
    return answer_sums(rows.credited[: int(lengths.sum())].double(), lengths)
