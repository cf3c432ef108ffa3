"""From the rewards in segments of episodes to each step's advantage, and the critic's target for it."""

from collections.abc import Sequence

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.record_pb2 import EpisodeEnd
from liveloop_trainer.algorithms import ALGORITHMS
from liveloop_trainer.algorithms.advantages import standardise
from liveloop_trainer.algorithms.returns import gae, vtrace
from liveloop_trainer.learner.advantages import Credit


def rewards_of(sample: Sample) -> Sequence[float]:
    """Per decision. Only a segment has rewards of its own."""
    return sample.answer.output.rewards or [sample.reward or 0.0]


def is_terminal(sample: Sample) -> bool:
    """A lone step is. An episode that ran out of time is not: more would have followed."""
    ending = sample.answer.record.context.episode_end
    return ending == EpisodeEnd.EPISODE_END_TERMINATED or not sample.answer.output.rewards


def credit_segments(
    samples: Sequence[Sample],
    weights: torch.Tensor,
    values: torch.Tensor,
    log_ratios: torch.Tensor,
    config: UpdateConfig,
) -> Credit:
    """All are per step, but `values` also holds that of the state after each segment."""
    lengths = torch.tensor([sample.answer.output.delivered for sample in samples])
    steps = torch.arange(int(lengths.max()) + 1)
    taken, is_last = steps < lengths[:, None], steps == lengths[:, None] - 1

    def lay_out(flat: torch.Tensor, places: torch.Tensor = taken) -> torch.Tensor:
        return torch.zeros(places.shape, dtype=torch.float64).masked_scatter(places, flat.double()).T

    earned = torch.tensor(
        [reward for sample in samples for reward in rewards_of(sample)], dtype=torch.float64
    )
    goes_on = ~torch.tensor(list(map(is_terminal, samples)))
    states = lay_out(values, steps <= lengths[:, None])
    bootstrap = torch.where(goes_on, states[lengths, range(len(samples))], 0)
    rewards = lay_out(earned) + config.discount * is_last.T * bootstrap
    discounts, nothing = config.discount * (taken & ~is_last).T.double(), torch.zeros_like(bootstrap)
    if ALGORITHMS[config.algorithm].estimator == "vtrace":
        caps = {
            "max_value_weight": config.max_value_weight,
            "max_policy_weight": config.max_importance_weight,
        }
        ratios = lay_out(log_ratios)
        targets, errors, own_weights = vtrace(0 * ratios, ratios, discounts, rewards, states, nothing, **caps)
        own_weights = own_weights.T[taken]
    else:
        errors, targets = gae(rewards, discounts, states, nothing, config.gae_lambda)
        own_weights = torch.ones_like(earned)
    advantages = own_weights * standardise(errors.T[taken], weights * own_weights) * (weights > 0)
    # While one reward comes at every step and no episode ends, no action is better than another.
    is_endless_sameness = bool(goes_on.all() and earned.any()) and not standardise(earned).any()
    return Credit(advantages * (not is_endless_sameness), targets.T[taken], states.T[taken])
