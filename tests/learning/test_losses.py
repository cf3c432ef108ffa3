"""Each loss against its gradient, worked out by hand one number at a time."""

import math
import random
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from liveloop_core.config import TrainConfig
from liveloop_trainer.algorithms import losses
from liveloop_trainer.algorithms.losses import LossInput

CONFIG = TrainConfig(clip_range=0.2, max_importance_weight=1.5)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def random_answers(seed):
    """Each is an advantage, and per action the present, starting and behaviour probabilities."""
    chance = random.Random(seed)
    return [
        (chance.gauss(), [[chance.uniform(0.2, 0.5) for _ in range(3)] for _ in range(chance.randint(1, 4))])
        for _ in range(40)
    ]


def inputs_of(answers):
    now, start, behaviour = tensor([action for _, actions in answers for action in actions]).log().T
    lengths = torch.tensor([len(actions) for _, actions in answers])
    advantages = tensor([a for a, actions in answers for _ in actions])
    return LossInput(now.clone().requires_grad_(), start, behaviour, advantages, 0 * now, lengths, CONFIG)


def ppo_by_hand(advantage, now, start, behaviour):
    """The term, its slope in the log-probability, and whether it is clipped."""
    ratio, weight = now / start, min(start / behaviour, 1.5)
    if advantage > 0 and ratio > 1.2:
        return -weight * 1.2 * advantage, 0, True
    if advantage < 0 and ratio < 0.8:
        return -weight * 0.8 * advantage, 0, True
    return -weight * ratio * advantage, -weight * ratio * advantage, False


def cispo_by_hand(advantage, now, behaviour):
    push = -min(now / behaviour, 1.5) * advantage
    return push * math.log(now), push, now / behaviour > 1.5


def gspo_by_hand(advantage, actions):
    means = [math.prod(each) ** (1 / len(actions)) for each in zip(*actions, strict=True)]
    return [ppo_by_hand(advantage, *means)] * len(actions)


BY_HAND = {
    losses.clipped_surrogate: lambda advantage, actions: [ppo_by_hand(advantage, *each) for each in actions],
    losses.cispo: lambda advantage, actions: [cispo_by_hand(advantage, now, old) for now, _, old in actions],
    losses.corrected_gradient: lambda a, actions: [cispo_by_hand(a, now, start) for now, start, _ in actions],
    losses.gspo: gspo_by_hand,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("function", BY_HAND, ids=lambda function: function.__name__)
def test_a_loss_equals_its_reference(function, seed):
    answers = random_answers(seed)
    terms, slopes, clipped = zip(
        *(row for answer in answers for row in BY_HAND[function](*answer)), strict=True
    )
    inputs = inputs_of(answers)
    loss, metrics = function(inputs)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx(terms)
    assert inputs.logprobs.grad.tolist() == pytest.approx(slopes)
    assert metrics["clipped"].tolist() == list(clipped) and 0 < fmean(clipped) < 1


@pytest.mark.parametrize("function", [losses.cispo, losses.clipped_surrogate, losses.gspo])
def test_samples_of_another_policy_give_the_gradient_of_the_expected_reward(function):
    logits, behaviour, rewards = (
        tensor([0.1, 0.5, -0.2]).requires_grad_(),
        tensor([0.4, 0.35, 0.25]),
        tensor([1, -2, 3]),
    )
    logprobs = logits.log_softmax(0)
    inputs = LossInput(
        logprobs, logprobs.detach(), behaviour.log(), rewards, 0 * rewards, torch.tensor([1, 1, 1]), CONFIG
    )
    (gradient,) = torch.autograd.grad(behaviour @ function(inputs).loss, logits)
    (exact,) = torch.autograd.grad(-logits.softmax(0) @ rewards, logits)
    assert gradient.tolist() == pytest.approx(exact.tolist())


def test_the_kl_penalty_pulls_towards_the_base_and_only_low_entropy_earns_the_bonus():
    inputs = inputs_of([(0, [[0.4, 0.4, 0.4], [0.1, 0.1, 0.2], [0.2, 0.2, 0.2]])])
    entropy = tensor([0.2, 0.9, 0.4]).requires_grad_()
    config = TrainConfig(kl_penalty=0.1, entropy_bonus=0.1, entropy_cap=0.5)
    losses.regularisers(
        replace(inputs, entropy=entropy, config=config), tensor([0.2] * 3).log()
    ).sum().backward()
    assert inputs.logprobs.grad.tolist() == pytest.approx([0.1 * math.log(2), -0.05 * math.log(2), 0])
    assert entropy.grad.tolist() == pytest.approx([-0.1, 0, -0.1])


def test_a_preference_is_a_logistic_loss_that_starts_with_a_supervised_push():
    preferred, replaced = tensor([0, 3, -20]).requires_grad_(), tensor([0, -4, 1]).requires_grad_()
    terms = losses.preference(preferred, replaced)
    terms.sum().backward()
    assert terms.tolist() == pytest.approx([20 * math.log(1 + math.exp(-gap / 10)) for gap in (0, 7, -21)])
    assert (preferred.grad[0], replaced.grad[0]) == pytest.approx((-1, 1))


def test_shapes_that_would_broadcast_are_refused():
    two, one = torch.zeros(2), torch.zeros(1)
    with pytest.raises(ValueError, match="each of 2 actions"):
        LossInput(two, two, one, two, two, torch.tensor([2]), CONFIG)
    with pytest.raises(ValueError, match="each of 2 actions"):
        LossInput(two, two, two, one, two, torch.tensor([2]), CONFIG)
    with pytest.raises(ValueError, match="differ"):
        losses.preference(two, one)
