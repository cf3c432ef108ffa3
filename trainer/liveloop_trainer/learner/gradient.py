"""The policy gradient's part of an update, from top to bottom: advantages, loss, steps and audit."""

import math
from collections.abc import Callable, Sequence

import torch

from liveloop_core.config import UpdateConfig
from liveloop_core.log.fates import TRAINED
from liveloop_policies.interfaces import Scorer
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Tensors
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.user_loss import load_loss
from liveloop_trainer.checks.guards import (
    is_stale,
    measure_parity,
    require_on_policy,
    require_within_reject_kl,
)
from liveloop_trainer.learner.advantages import Advantages, compute_advantages
from liveloop_trainer.learner.loss import Objective, answer_shares, weigh_loss
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult, batch_details, batch_figures
from liveloop_trainer.learner.rows import ForwardPass, Rows
from liveloop_trainer.learner.steps import Journal, Steps
from liveloop_trainer.learner.values import Critic, refit_critic, starting_values

CriticAt = Callable[[int, ForwardPass, torch.Tensor], tuple[Tensors, torch.Tensor]]


class PolicyGradient:
    def __init__(self, scorer: Scorer, config: UpdateConfig) -> None:
        self._scorer = scorer
        self._user_loss = load_loss(config) if config.loss else None
        self._moved_far = False  # then the next step is likely to as well, and a spot check of it is a waste

    def follow(
        self,
        batch: TrainBatch,
        samples: Sequence[Sample],
        result: UpdateResult,
        *,
        config: UpdateConfig,
        version: int,
        optimizer: AnyOptimizer,
        critic: Critic,
        critic_at: CriticAt,
        journal: Journal,
        began: float,
    ) -> Critic:
        """Fills in the result, and returns the new critic. A Refusal leaves the weights moved."""
        algorithm = ALGORITHMS[config.algorithm]
        require_on_policy(batch, version, config)
        # A new normalisation of the inputs changes the policy, which the log then cannot vouch for.
        is_as_served = not self._scorer.observe(batch.answers)
        rows = Rows(self._scorer, batch.answers)
        first_pass = rows.forward(rows.all) if _needs_first_pass(batch, rows, config) else None

        # 1. Advantages, from the rewards and the critic's values.
        values = torch.zeros(len(batch.rewarded), dtype=torch.float64)
        if algorithm.has_critic and first_pass and batch.rewarded:
            values = starting_values(batch, first_pass, critic.tensors, critic_at, config)
        shares = answer_shares(batch, rows, first_pass, config)
        advantages = compute_advantages(batch, rows, first_pass, shares, values, config)

        # 2. Loss. Its weights give each task an equal say, and no user more than their share.
        weights = weigh_loss(batch, rows, shares, advantages, config)
        loss = self._user_loss or algorithm.loss
        objective = Objective(batch, rows, advantages, weights, loss, optimizer, config)
        steps = Steps(objective, optimizer, config, journal, began)
        if first_pass:
            gradient = None
            old = first_pass
        elif len(weights.nonzero_rows):
            # A single-step update takes its old log-probabilities from the gradient's own forward pass.
            gradient = steps.whole_gradient(None)
            old = gradient.forward
        else:
            return critic

        # Before any step: leave out what is stale, and hold the server's probabilities against ours.
        stale = is_stale(rows, batch.rewarded_rows, old.scores, config)
        fresh = weights.without(batch.rewarded_rows[stale], advantages)
        result.details = batch_details(batch, fresh, advantages)
        result.report |= batch_figures(batch, fresh, advantages, old, config)
        parity = measure_parity({version: old}, config) if is_as_served else None
        if parity:
            result.report |= parity.figures
            if not parity.passed:
                raise parity.refusal()
        result.mark("stale", batch.positions(batch.rewarded_rows[stale]))

        # 3. Steps. They stop early at a KL limit or at the deadline.
        trained = fresh.nonzero_rows
        new = old
        if len(trained):
            rate = _learning_rate(batch, samples, trained, config)
            try:
                if config.is_one_step:
                    may_spot_check = gradient is not None and not self._moved_far
                    new = steps.take_one(rate, old, gradient, may_spot_check)
                else:
                    new = steps.take_all(rate, old, seed=f"{config.seed}:{version}")
            finally:
                result.report |= steps.report()

            # 4. Audit. An update that has moved any task too far is refused, and so undone.
            require_within_reject_kl(new, config.reject_kl)
            self._moved_far = steps.moved_far

        # The critic is fitted last, to the features of the actor that it will be served beside.
        used = trained
        if not (trained < len(batch.rewarded)).any():  # the actor has at most imitated
            used = torch.cat([_rows_for_critic_alone(batch, stale, advantages), trained])
            new = old  # which has those rows
        is_fitted = False
        if algorithm.has_critic and len(used):
            critic, figures = refit_critic(critic, batch, advantages, used, new, config)
            result.report["critic"] = figures
            is_fitted = figures["outcome"] == "fitted"

        # 5. Result. `commit.py` makes a version of it.
        if len(trained) or is_fitted:
            result.mark(TRAINED, [*batch.positions(used), *batch.pooled])
            result.probes = self._scorer.probes()
            result.outcome = PUBLISHED
        return critic


def _needs_first_pass(batch: TrainBatch, rows: Rows, config: UpdateConfig) -> bool:
    """One step on the rewards of one task can be weighed without it, which saves a pass through the model."""
    is_mixed = len(rows.task_names) > 1 or bool(batch.imitated)
    return is_mixed or ALGORITHMS[config.algorithm].has_critic or not config.is_one_step


def _learning_rate(
    batch: TrainBatch, samples: Sequence[Sample], trained: torch.Tensor, config: UpdateConfig
) -> float:
    # Adam's steps are as long for two answers as for a full batch, which is far less noisy.
    fullness = min(1.0, batch.size(trained) / (batch.full_size or config.batch_size))
    # Of a step that n answers share, each gets about its advantage over the root of n, and a revision must
    # undo that. Two full steps undo and reverse a whole batch.
    own = [samples[position] for position in set(batch.positions(trained))]
    missed_steps = max(1, config.minibatches / len(trained))  # few rows cannot fill every minibatch
    undoing = [
        sample.reward_weight * sample.revised.advantage * math.sqrt(sample.revised.peers * missed_steps)
        for sample in own
        if sample.revised
    ]
    return (
        config.learning_rate
        * batch.rate_scale
        * min(2.0, math.hypot(fullness, math.hypot(*undoing) / config.batch_size))
    )


def _rows_for_critic_alone(batch: TrainBatch, stale: torch.Tensor, advantages: Advantages) -> torch.Tensor:
    """Where rewards come at every step, the critic may have something to learn though the actor has not."""
    is_dense = batch.trajectories is not None and batch.trajectories.is_dense
    has_errors = bool((advantages.targets != advantages.values).any())
    return batch.rewarded_rows[~stale & (is_dense and has_errors)]
