"""The loss: first how much each action counts in it, and then its gradient, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scores
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.training.samples import any_revised
from liveloop_policies.training.trajectories import has_spread
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.losses import LossFunction, LossInput, preference, regularisers
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.algorithms.tasks import equal_task_weights, scale_tasks
from liveloop_trainer.algorithms.users import limit_shares
from liveloop_trainer.checks.guards import is_stale
from liveloop_trainer.learner.advantages import Advantages
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.rows import ForwardPass, Rows, within_memory


@dataclass(frozen=True)
class LossWeights:
    """They are fixed before the first step, and sum to 1."""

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
        if self.batch.trajectories and any_revised(self.batch.trajectories.samples):
            return rest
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
    counted = counted * batch.weights[batch.rewarded_rows]
    return equal_task_weights(rows.tasks[batch.rewarded_rows], counted) * counted


def weigh_loss(
    batch: TrainBatch, rows: Rows, shares: torch.Tensor, advantages: Advantages, config: UpdateConfig
) -> LossWeights:
    rewarded = batch.rewarded_rows
    imitated = batch.imitated_rows
    tasks = rows.tasks[: len(batch.rows)]
    counts = answer_sums(rows.credited.double(), rows.lengths)[: len(batch.rows)]

    # The rewarded rows and the imitated ones each start with a sum of 1.
    apart = torch.zeros(len(batch.rows), dtype=torch.float64)
    apart[rewarded] = shares / _credited_actions(batch, rows).clamp(min=1) * advantages.advantages.any()
    own = batch.weights[imitated]
    apart[imitated] = equal_task_weights(tasks[imitated], counts[imitated] * own) * own

    # Each task's share is divided between the two by their numbers, an edit counting train.correction_weight.
    votes = apart.sign() * batch.weights
    votes[imitated] *= config.correction_weight
    if batch.imitated and batch.trajectories and batch.trajectories.is_dense:
        votes *= counts  # each step is a decision, so an override counts as one step and not as its segment
    task_shares = equal_task_weights(tasks, votes) * votes
    parts = [scale_tasks(apart[part], tasks[part], task_shares[part]) for part in (rewarded, imitated)]
    blended = LossWeights(batch, rows, torch.cat(parts))

    # The limit comes last, so that no user gets round it by edits or by naming many tasks.
    factors = limit_shares(blended.row_totals, batch.parties, config.max_user_share)
    return replace(blended, by_row=blended.by_row * factors)


def _credited_actions(batch: TrainBatch, rows: Rows) -> torch.Tensor:
    """How many each rewarded row has."""
    lengths = rows.lengths[batch.rewarded_rows]
    return answer_sums(rows.credited[: int(lengths.sum())].double(), lengths)


@dataclass(frozen=True)
class Gradient:
    """What was seen on the way. The gradient itself is in the optimiser."""

    forward: ForwardPass
    loss: float
    actions: int  # of rewarded rows
    metrics: dict[str, float]  # the loss function's, each summed over those actions


class _MicroBatch(NamedTuple):
    scored: torch.Tensor  # rows
    scores: Scores
    loss: torch.Tensor
    metrics: dict[str, float]


@dataclass(frozen=True)
class Objective:
    batch: TrainBatch
    rows: Rows
    advantages: Advantages
    weights: LossWeights
    loss_function: LossFunction
    optimizer: AnyOptimizer
    config: UpdateConfig

    def gradient(
        self, which: torch.Tensor, old: Scores | None, is_late: Callable[[], bool]
    ) -> Gradient | None:
        """An estimate of the whole batch's from these rows, or None if time ran out.

        `old` holds all rows' scores before the first step. Without it, the present weights are those.
        """
        answers = self.rows.answers_at(which)
        return within_memory(self.rows.scorer, answers, lambda: self._accumulate(which, old, is_late))

    def _accumulate(
        self, which: torch.Tensor, old: Scores | None, is_late: Callable[[], bool]
    ) -> Gradient | None:
        self.optimizer.discard()  # an attempt that ran out of memory leaves part of a gradient
        scale = len(self.weights.nonzero_rows) / len(which)
        rewarded = which[which < len(self.batch.rewarded)]
        imitated = which[which >= len(self.batch.rewarded)]
        parts = []
        total = 0.0
        metrics = defaultdict[str, float](float)
        for loss_of, its_rows in ((self._policy_loss, rewarded), (self._imitation_loss, imitated)):
            for some in self.rows.micro_batches(its_rows):
                if is_late():
                    return None
                micro_batch = loss_of(some, old)
                self.optimizer.accumulate(micro_batch.loss * scale)
                parts.append((micro_batch.scored, micro_batch.scores))
                total += micro_batch.loss.item() * scale
                for name, value in micro_batch.metrics.items():
                    metrics[name] += value
        return Gradient(
            self.rows.collect(parts), total, int(self.rows.lengths[rewarded].sum()), dict(metrics)
        )

    def _policy_loss(self, which: torch.Tensor, old: Scores | None) -> _MicroBatch:
        rows = self.rows
        config = self.config
        actions = rows.actions(which)
        base_logprobs = None
        if config.kl_penalty and not self.batch.has_own_kl_penalty:
            with torch.no_grad():
                base_logprobs = rows.score(which, base=True).logprobs
        scores = rows.score(which, old)
        logprobs = scores.logprobs
        inputs = LossInput(
            logprobs=logprobs,
            old_logprobs=logprobs.detach() if old is None else old.logprobs[actions].to(logprobs),
            behaviour_logprobs=rows.behaviour[actions].to(logprobs),
            advantages=self.advantages.per_action[actions].to(logprobs),
            entropy=scores.entropy,
            lengths=rows.lengths[which].to(logprobs.device),
            config=config,
        )
        output = self.loss_function(inputs)
        terms = output.loss + regularisers(inputs, base_logprobs)
        if scores.own_loss is not None:
            terms = terms + scores.own_loss

        weights = self.weights.by_action[actions]
        if old is None:  # this pass is the first to show which rows are stale
            is_fresh = ~is_stale(rows, which, scores, config)
            weights = weights * is_fresh.repeat_interleave(rows.lengths[which])
        metrics = {name: _total(value, len(actions)) for name, value in output.metrics.items()}
        return _MicroBatch(which, scores, weights.to(terms) @ terms, metrics)

    def _imitation_loss(self, which: torch.Tensor, old: Scores | None) -> _MicroBatch:
        """The negative log-likelihood, or DPO against the dispreferred answers."""
        assert old is not None
        is_preference = bool(self.batch.dispreferred)
        # The dispreferred answers follow the imitated rows, in the same order.
        scored = torch.cat([which, which + len(self.batch.imitated)]) if is_preference else which
        scores = self.rows.score(scored, old)
        gains = scores.logprobs
        if is_preference:
            gains = gains - old.logprobs[self.rows.actions(scored)].to(gains)
        if scores.own_loss is not None:
            gains = gains - scores.own_loss
        is_credited = self.rows.credited[self.rows.actions(scored)].to(gains.device)
        totals = answer_sums(gains.where(is_credited, 0), self.rows.lengths[scored])
        terms = preference(*totals.chunk(2)) if is_preference else -totals
        return _MicroBatch(scored, scores, self.weights.by_row[which].to(terms) @ terms, {})


def _total(metric: torch.Tensor | float, actions: int) -> float:
    """Over the actions. A single number is their mean."""
    values = torch.as_tensor(metric).detach()
    return float(values.sum()) if values.ndim else float(values) * actions
