"""The loss over some rows of a batch, and its gradient, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.interfaces import Scores
from liveloop_policies.training.batch import TrainBatch
from liveloop_trainer.algorithms.losses import LossFunction, LossInput, preference, regularisers
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.checks.kl import is_stale
from liveloop_trainer.learner.advantages import Advantages
from liveloop_trainer.learner.loss_weights import LossWeights
from liveloop_trainer.learner.memory import within_memory
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.rows import ForwardPass, Rows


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
        totals = answer_sums(gains, self.rows.lengths[scored])
        terms = preference(*totals.chunk(2)) if is_preference else -totals
        return _MicroBatch(scored, scores, self.weights.by_row[which].to(terms) @ terms, {})


def _total(metric: torch.Tensor | float, actions: int) -> float:
    """Over the actions. A single number is their mean."""
    values = torch.as_tensor(metric).detach()
    return float(values.sum()) if values.ndim else float(values) * actions
