"""From a batch's rewards to each decision's advantage, and the critic's target for it."""

from dataclasses import dataclass

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.training.batch import TrainBatch
from liveloop_policies.training.trajectories import Trajectories
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.baselines import group_relative, standardise
from liveloop_trainer.algorithms.ragged import answer_sums
from liveloop_trainer.algorithms.returns import gae, vtrace
from liveloop_trainer.algorithms.users import limit_shares
from liveloop_trainer.learner.rows import ForwardPass, Rows


@dataclass(frozen=True)
class Estimates:
    """Per decision."""

    advantages: torch.Tensor
    targets: torch.Tensor  # for the critic
    values: torch.Tensor


@dataclass(frozen=True)
class Advantages(Estimates):
    per_action: torch.Tensor  # each action has its decision's advantage


def compute_advantages(
    batch: TrainBatch,
    rows: Rows,
    old: ForwardPass | None,
    shares: torch.Tensor,
    values: torch.Tensor,
    config: UpdateConfig,
) -> Advantages:
    """`shares` are the rewarded rows' parts of the baseline, and `values` are the critic's."""
    trajectories = batch.trajectories
    if not trajectories:
        return Advantages(*torch.zeros(4, 0, dtype=torch.float64))  # it has only imitated rows
    action_counts = trajectories.action_counts(rows.lengths[batch.rewarded_rows])
    actions = slice(int(action_counts.sum()))
    credited = rows.credited[actions]

    # A row's share is divided among its decisions, less those that the policy did not take by chance.
    is_credited = answer_sums(credited.double(), action_counts).sign()
    each = shares / answer_sums(is_credited, trajectories.decisions).clamp(min=1)
    weights = each.repeat_interleave(trajectories.decisions) * is_credited

    # V-trace needs the log of each decision's probability now over that in the log.
    gaps = (old.scores.logprobs - rows.behaviour)[actions] if old else torch.zeros(len(credited))
    log_ratios = answer_sums(gaps * credited, action_counts)

    if config.max_user_share < 1:  # no user may pull the baseline further than that
        parties = batch.parties[batch.rewarded_rows].repeat_interleave(trajectories.decisions)
        weights = weights * limit_shares(weights, parties, config.max_user_share)
    found = estimate_advantages(trajectories, weights, values, log_ratios, config)
    advantages = _with_revisions(found.advantages, trajectories, weights)
    return Advantages(advantages, found.targets, found.values, advantages.repeat_interleave(action_counts))


def _with_revisions(
    advantages: torch.Tensor, trajectories: Trajectories, weights: torch.Tensor
) -> torch.Tensor:
    """An answer whose reward has changed brings its own, which also undoes what it was trained with."""
    own = [sample.revised.advantage if sample.revised else torch.nan for sample in trajectories.samples]
    revised = torch.tensor(own, dtype=torch.float64).repeat_interleave(trajectories.decisions)
    return advantages.where(revised.isnan(), revised * (weights > 0))


def estimate_advantages(
    trajectories: Trajectories,
    weights: torch.Tensor,
    values: torch.Tensor,
    log_ratios: torch.Tensor,
    config: UpdateConfig,
) -> Estimates:
    """By the algorithm's estimator, and standardised under `weights`. All but `values` is per decision."""
    estimator = ALGORITHMS[config.algorithm].estimator
    pick = trajectories.pick
    own_values = trajectories.decision_values(values)
    values = values + trajectories.value_offset(values, config.discount)
    value_table = trajectories.lay_out(trajectories.decision_values(values))
    reward_table, residuals = trajectories.step_rewards(weights, values, config.discount)
    discounts = config.discount * trajectories.goes_on.double()
    no_bootstrap = torch.zeros_like(value_table[0])  # the rewards hold it already

    if estimator == "vtrace":
        ratio_table = trajectories.lay_out(log_ratios)
        trace = vtrace(
            torch.zeros_like(ratio_table),
            ratio_table,
            discounts,
            reward_table,
            value_table,
            no_bootstrap,
            max_value_weight=config.max_value_weight,
            max_policy_weight=config.max_importance_weight,
        )
        # Each decision's own, where the table has the mean of a turn's choices.
        importance = log_ratios.double().exp().clamp(max=config.max_importance_weight)
        advantages = importance * standardise(pick(trace.errors) + residuals, weights * importance)
        targets = pick(trace.targets) + residuals
    elif estimator == "gae":
        estimate = gae(reward_table, discounts, value_table, no_bootstrap, config.gae_lambda)
        advantages = standardise(pick(estimate.advantages) + residuals, weights)
        targets = pick(estimate.targets) + residuals
    else:
        returns = gae(reward_table, discounts, value_table, no_bootstrap, 1).targets  # plain discounted sums
        targets = pick(returns) + residuals
        advantages = standardise(targets, weights)
        if estimator == "group":
            whole_returns = returns[0, trajectories.columns]
            advantages = group_relative(advantages, whole_returns, trajectories.groups, trajectories.episodes)

    # Equal rewards are no signal, though a critic's errors or a discount would make them look like one.
    return Estimates(advantages * (weights > 0) * trajectories.has_signal(), targets, own_values)
