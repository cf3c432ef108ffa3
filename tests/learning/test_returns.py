"""GAE and V-trace against direct sums of their definitions, and a batch's way into them."""

import math
import random

import pytest
import torch

from liveloop_core.config import TrainConfig
from liveloop_policies.training.samples import Sample
from liveloop_policies.training.trajectories import Turns
from liveloop_trainer.algorithms.returns import gae, vtrace
from liveloop_trainer.learner.advantages import estimate_advantages


def random_case(steps, episodes, discount, seed):
    """Log-probabilities of both policies, discounts, rewards, values and a bootstrap value."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(5, steps, episodes, generator=generator, dtype=torch.float64)
    goes_on = torch.rand(steps, episodes, generator=generator) > (0.2 if seed else 0)
    return noise[0] - 3, noise[1] - 3, discount * goes_on.double(), noise[2], noise[3], noise[4, 0]


def columns(*tensors):
    return zip(*(tensor.movedim(-1, 0).tolist() for tensor in tensors), strict=True)


def direct_vtrace(behaviour, target, discounts, rewards, values, bootstrap, value_cap, policy_cap):
    steps, values = range(len(rewards)), [*values, bootstrap]
    ratios = [math.exp(target[t]) / math.exp(behaviour[t]) for t in steps]
    targets = [
        values[s]
        + sum(
            math.prod(discounts[i] * min(1, ratios[i]) for i in range(s, t))
            * min(value_cap, ratios[t])
            * (rewards[t] + discounts[t] * values[t + 1] - values[t])
            for t in steps[s:]
        )
        for s in steps
    ]
    following = [*targets[1:], bootstrap]
    return targets, [
        min(policy_cap, ratios[s]) * (rewards[s] + discounts[s] * following[s] - values[s]) for s in steps
    ]


def direct_gae(discounts, rewards, values, bootstrap, decay):
    """As the paper first defines it: a weighted mean of the n-step advantages."""
    values, advantages = [*values, bootstrap], []
    for s in range(len(rewards)):
        longest = len(rewards) - s
        n_step = [
            sum(math.prod(discounts[s:t]) * rewards[t] for t in range(s, s + n))
            + math.prod(discounts[s : s + n]) * values[s + n]
            - values[s]
            for n in range(1, longest + 1)
        ]
        shares = [(1 - decay) * decay**n for n in range(longest - 1)] + [decay ** (longest - 1)]
        advantages.append(sum(share * each for share, each in zip(shares, n_step, strict=True)))
    return advantages


CHANCE = random.Random(0)
CASES = [(5, 10, 0.9, 3.7, 2.2), (1, 1, 1.0, 1.0, 1.0)] + [
    (CHANCE.randint(1, 20), CHANCE.randint(1, 6), CHANCE.random(), CHANCE.uniform(1, 5), CHANCE.uniform(1, 5))
    for _ in range(10)
]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(("steps", "episodes", "discount", "value_cap", "policy_cap"), CASES)
def test_vtrace_and_gae_equal_their_definitions(steps, episodes, discount, value_cap, policy_cap, seed):
    case = _, _, discounts, rewards, values, bootstrap = random_case(steps, episodes, discount, seed)
    trace = vtrace(*case, max_value_weight=value_cap, max_policy_weight=policy_cap)
    for at, column in enumerate(columns(*case)):
        targets, advantages = direct_vtrace(*column, value_cap, policy_cap)
        assert trace.targets[:, at].tolist() == pytest.approx(targets, abs=1e-10)
        assert trace.advantages[:, at].tolist() == pytest.approx(advantages, abs=1e-10)
        for decay in (0, 0.95, 1):
            found = gae(rewards, discounts, values, bootstrap, decay)
            assert found.advantages[:, at].tolist() == pytest.approx(
                direct_gae(*column[2:], decay), abs=1e-10
            )
            torch.testing.assert_close(found.targets, found.advantages + values)


def test_shapes_that_would_broadcast_are_refused():
    case = random_case(3, 2, 0.9, 0)
    with pytest.raises(ValueError, match="one shape"):
        vtrace(case[0][:, :1], *case[1:])
    with pytest.raises(ValueError, match="bootstrap"):
        gae(case[3], case[2], case[4], case[5][:1], 1)


def assign_credit(samples, *rest):
    return estimate_advantages(Turns(samples), *rest)


def credit(rows, values=None, ratios=None, **settings):
    """Each row is (episode, turn, the reward that it answers for), and perhaps `unfinished`."""
    samples = [Sample(None, reward, episode, 0, turn, *cut) for episode, turn, reward, *cut in rows]
    values, ratios = torch.tensor(values or [0.0] * len(rows)), torch.tensor(ratios or [1.0] * len(rows))
    return assign_credit(samples, torch.ones(len(rows)), values, ratios.log(), TrainConfig(**settings))


def test_a_final_reward_flows_back_through_turns_in_any_order():
    found = credit([(0, 2, 8), (1, 0, 0), (0, 0, 8), (0, 1, 8)], discount=0.5)
    assert found.targets.tolist() == [8, 0, 5, 6]  # it fades towards 4, the mean of the two results
    assert found.advantages.argsort().tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(("better", "worse"), [([1, 0, 0], [0.5, 0.5, 0.5]), ([-2.5], [-3, -2, -1])])
def test_a_group_compares_whole_returns_however_early_their_rewards_came(better, worse):
    samples = [
        Sample(None, left, 0, e, turn)
        for e, each in enumerate((better, worse))
        for turn, left in enumerate(each)
    ]
    zeros = torch.zeros(len(samples))
    found = assign_credit(samples, zeros + 1, zeros, zeros, TrainConfig(algorithm="grpo"))
    assert found.advantages.tolist() == [1] * len(better) + [-1] * len(worse)


def test_gae_by_hand_with_a_step_reward_and_a_final_one():
    found = credit(
        [(0, 0, 5), (0, 1, 4), (1, 0, 0)], [1.0, 2.0, 0.0], algorithm="ppo", discount=0.5, gae_lambda=0.5
    )
    faded = 0.5 * (4 + 0) / 2  # what the discount takes is made up by the mean result
    assert found.targets.tolist() == [1 + (1 + faded + 0.5 * 2 - 1) + 0.25 * (4 - 2), 4, 0]


def test_a_critic_moves_the_credit_to_the_turn_that_decided_the_episode():
    won, lost = [(0, 0, 1), (0, 1, 1)], [(1, 0, 0), (1, 1, 0)]
    found = credit(won + lost, [0.5, 1.0, 0.5, 0.0], algorithm="ppo")
    assert found.advantages.tolist() == pytest.approx([2**0.5, 0, -(2**0.5), 0])


def test_the_choices_of_one_turn_keep_their_own_rewards():
    found = credit([(0, 0, 3), (0, 1, 2), (0, 1, 4)], algorithm="ppo", discount=0.5, gae_lambda=1.0)
    assert found.targets.tolist() == [3, 2, 4]


@pytest.mark.parametrize("algorithm", ["ppo", "vtrace"])
def test_a_truncated_episode_is_bootstrapped_and_an_ended_one_is_not(algorithm):
    rows = [(0, 0, 2, True), (0, 1, 1, True), (1, 0, 1)]
    found = credit(rows, [10.0] * 3, algorithm=algorithm, discount=0.9)
    assert found.targets.tolist() == pytest.approx([1 + 0.1 * 1 + 0.9 * 10, 10, 1])


def test_vtrace_cuts_the_trace_at_a_turn_that_the_policy_would_not_take_now():
    rows = [(0, 0, 1), (0, 1, 1), (1, 0, 0)]
    assert credit(rows, ratios=[1, 0.25, 1], algorithm="vtrace").targets.tolist() == pytest.approx(
        [0.25, 0.25, 0]
    )


@pytest.mark.parametrize("algorithm", ["reinforce", "ppo", "vtrace"])
def test_equal_rewards_are_no_signal_whatever_the_critic_says(algorithm):
    found = credit([(0, 0, 1), (0, 1, 1), (1, 0, 1)], [0.1, 0.7, 0.3], algorithm=algorithm, discount=0.9)
    assert not found.advantages.any()
