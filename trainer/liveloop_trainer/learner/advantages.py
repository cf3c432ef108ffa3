"""From a batch's rewards to each answer's advantage, and the critic's target for it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.training.samples import Sample
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.advantages import group_relative, standardise
from liveloop_trainer.algorithms.returns import gae, vtrace


class Credit(NamedTuple):
    """Per decision."""

    advantages: torch.Tensor
    targets: torch.Tensor
    values: torch.Tensor


class Turns:
    """A batch as time-major tensors. The choices of one turn share a cell, which holds their mean."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        turns: dict[tuple[int, int], set[int]] = {}
        for sample in samples:
            turns.setdefault((sample.group, sample.episode), set()).add(sample.turn)
        cells = {
            (*episode, turn): (step, column)
            for column, (episode, its_turns) in enumerate(turns.items())
            for step, turn in enumerate(sorted(its_turns))
        }
        self.steps, self.episodes = torch.tensor([cells[s.group, s.episode, s.turn] for s in samples]).T
        blank = torch.zeros(max(map(len, turns.values())), len(turns), dtype=torch.float64)
        self._choices = blank.index_put((self.steps, self.episodes), blank.new_ones(()), accumulate=True)
        self.goes_on = _following(self._choices) > 0

    def lay_out(self, per_sample: torch.Tensor) -> torch.Tensor:
        place = (self.steps, self.episodes)
        sums = torch.zeros_like(self._choices).index_put(place, per_sample.double(), accumulate=True)
        return sums / self._choices.clamp(min=1)

    def pick(self, table: torch.Tensor) -> torch.Tensor:
        return table[self.steps, self.episodes]


def assign_credit(
    samples: Sequence[Sample],
    weights: torch.Tensor,
    values: torch.Tensor,
    log_ratios: torch.Tensor,
    config: UpdateConfig,
) -> Credit:
    """Per sample: its weight in the loss, its value, and the log of its probability over its behaviour's."""
    estimator = ALGORITHMS[config.algorithm].estimator
    returns = torch.tensor([sample.reward for sample in samples], dtype=torch.float64)
    turns = Turns(samples)
    means, states = turns.lay_out(returns), turns.lay_out(values)
    beyond_turn = returns - turns.pick(means)
    discounts, nothing = config.discount * turns.goes_on.double(), torch.zeros_like(means[0])
    # Differences of returns, so that the reward of a turn that cannot be trained on goes to the one before.
    rewards = means - _following(means)
    if config.discount < 1:  # without one, a value that feeds on itself would grow for ever
        # Nobody sees the state after the last turn, so that turn's own value stands in for it.
        is_cut = turns.lay_out(torch.tensor([sample.unfinished for sample in samples])) * ~turns.goes_on
        rewards = rewards + config.discount * is_cut * states
    if estimator == "vtrace":
        caps = {
            "max_value_weight": config.max_value_weight,
            "max_policy_weight": config.max_importance_weight,
        }
        ratios = turns.lay_out(log_ratios)
        trace = vtrace(torch.zeros_like(ratios), ratios, discounts, rewards, states, nothing, **caps)
        own_weights = log_ratios.double().exp().clamp(max=config.max_importance_weight)
        errors = standardise(turns.pick(trace.errors) + beyond_turn, weights * own_weights)
        advantages, targets = own_weights * errors, turns.pick(trace.targets) + beyond_turn
    elif estimator == "gae":
        estimate = gae(rewards, discounts, states, nothing, config.gae_lambda)
        advantages = standardise(turns.pick(estimate.advantages) + beyond_turn, weights)
        targets = turns.pick(estimate.targets) + beyond_turn
    else:
        discounted = gae(rewards, discounts, states, nothing, 1).targets
        advantages = standardise(targets := turns.pick(discounted) + beyond_turn, weights)
        if estimator == "group":
            groups, episodes = [sample.group for sample in samples], [sample.episode for sample in samples]
            advantages = group_relative(advantages, discounted[0, turns.episodes], groups, episodes)
    # Equal rewards are no signal, though a critic's errors or a discount would make them look like one.
    return Credit(advantages * (weights > 0) * standardise(returns).any(), targets, values)


def _following(table: torch.Tensor) -> torch.Tensor:
    return torch.cat([table[1:], torch.zeros_like(table[:1])])
