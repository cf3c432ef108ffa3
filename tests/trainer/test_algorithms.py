import math
import random
from statistics import fmean, pstdev

import pytest
import torch

from liveloop_core.config import TrainConfig
from liveloop_trainer.algorithms.advantages import MAX_ADVANTAGE, group_relative, standardise
from liveloop_trainer.algorithms.divergence import binary_kl, effective_share, sampled_kl
from liveloop_trainer.algorithms.losses import LossInput, policy_gradient


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def loss_of(probabilities, behaviour, lengths, advantages, entropy=None, base=None, **settings):
    """The loss, and its gradients by the log-probabilities and by the entropies."""
    logprobs = tensor(*probabilities).log().requires_grad_()
    entropies = tensor(*entropy or [1.0] * len(probabilities)).requires_grad_()
    base = tensor(*base).log() if base else None
    inputs = LossInput(logprobs, entropies, tensor(*behaviour).log(), lengths, tensor(*advantages), base)
    loss = policy_gradient(inputs, TrainConfig(**settings))
    loss.terms.sum().backward()
    return loss, logprobs.grad.tolist(), entropies.grad.tolist()


def test_advantages_by_hand():
    assert standardise(tensor(0, 1)).tolist() == [-1, 1]
    assert standardise(tensor(0, 0, 0, 0, 5)).tolist() == [-0.5, -0.5, -0.5, -0.5, 2]


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1e12, 0), (1, 1e4), (3, -100)])
def test_advantages_match_a_reference_on_any_scale(scale, shift):
    rewards = [random.Random(seed).gauss() for seed in range(20)]
    expected = [(reward - fmean(rewards)) / pstdev(rewards) for reward in rewards]
    assert standardise(tensor(*rewards) * scale + shift).tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "rewards",
    [
        [],
        [3],
        [0] * 4,
        [0.1] * 7,
        [1e12] * 3,
        [0.3, 0.1 + 0.2],
        [0, 0.1 + 0.2 - 0.3],
        [0.7, torch.tensor(0.7).item()],
    ],
)
def test_constant_or_nearly_constant_rewards_give_exact_zeros(rewards):
    assert standardise(tensor(*rewards)).tolist() == [0] * len(rewards)


def test_an_outlier_has_a_bounded_advantage():
    assert standardise(tensor(1e12, *[0] * 999)).abs().max() == MAX_ADVANTAGE


def test_each_group_is_its_own_baseline():
    advantages = group_relative(tensor(0, 100, 7, 1, 300, 7), [0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 1, 1])
    assert advantages.tolist() == [-1, -1, 0, 1, 1, 0]


def test_a_long_episode_counts_once_in_its_group():
    assert group_relative(tensor(1, 2, 3, 0), [0] * 4, [0, 0, 0, 1]).tolist() == [1, 1, 1, -1]


def test_a_group_of_one_is_compared_with_the_batch():
    assert group_relative(tensor(0, 0, 0, 0, 5), [0, 0, 1, 2, 3], [0, 1, 0, 0, 0]).tolist() == [
        0,
        0,
        -0.5,
        -0.5,
        2,
    ]


def test_binary_kl_by_hand():
    expected = 0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)
    assert binary_kl(tensor(0.5, 0.3).log(), tensor(0.25, 0.3).log()).tolist() == pytest.approx([expected, 0])


def test_binary_kl_is_a_lower_bound_on_the_whole_kl():
    first, second = (
        (torch.randn(2, 50, 6, generator=torch.Generator().manual_seed(0)) * 3).double().log_softmax(-1)
    )
    whole = torch.nn.functional.kl_div(second, first, log_target=True, reduction="none").sum(-1, keepdim=True)
    assert (binary_kl(first, second) <= whole + 1e-6).all()


def test_binary_kl_is_finite_for_certain_and_for_all_but_impossible_actions():
    logprobs = torch.tensor([0, -1e-9, -1, -200])
    distances = binary_kl(*torch.cartesian_prod(logprobs, logprobs).T)
    assert distances.isfinite().all() and (distances >= 0).all()


def test_the_kl_term_has_the_gradient_of_the_true_kl_in_expectation():
    logits, reference = tensor(0.3, -1, 2).requires_grad_(), tensor(1, 0, -1).log_softmax(0)
    logprobs = logits.log_softmax(0)
    (exact,) = torch.autograd.grad((logprobs.exp() * (logprobs - reference)).sum(), logits, retain_graph=True)
    (expected,) = torch.autograd.grad(
        (logprobs.exp().detach() * sampled_kl(logprobs, reference)).sum(), logits
    )
    assert expected.tolist() == pytest.approx(exact.tolist())


@pytest.mark.parametrize(
    ("weights", "share"), [([2, 2], 1), ([1, 0, 0, 0], 0.25), ([1, 3], 0.8), ([0, 0], 0)]
)
def test_effective_share(weights, share):
    assert effective_share(tensor(*weights)) == pytest.approx(share)


def test_each_action_is_pushed_by_its_advantage_times_its_capped_importance_weight():
    loss, gradient, _ = loss_of([0.2, 0.1, 0.3, 0.3], [0.2, 0.2, 0.2, 0.03], [1, 3], [2, -1])
    assert loss.weights.tolist() == pytest.approx([1, 0.5, 1.5, 2])
    assert gradient == pytest.approx([-2, 0.5, 1.5, 2])


def test_samples_of_another_policy_give_the_gradient_of_the_expected_reward():
    logits, behaviour, rewards = (
        tensor(0.1, 0.5, -0.2).requires_grad_(),
        tensor(0.4, 0.35, 0.25),
        tensor(1, -2, 3),
    )
    inputs = LossInput(logits.log_softmax(0), tensor(0, 0, 0), behaviour.log(), [1, 1, 1], rewards)
    (gradient,) = torch.autograd.grad(
        (behaviour * policy_gradient(inputs, TrainConfig()).terms).sum(), logits
    )
    (exact,) = torch.autograd.grad(-(logits.softmax(0) * rewards).sum(), logits)
    assert gradient.tolist() == pytest.approx(exact.tolist())


def test_the_mask_removes_a_stale_answer_whole_and_judges_by_the_mean():
    one_moved = 0.8 * math.log(9)  # the KL of 0.9 from 0.1
    probabilities, behaviour = [0.1, 0.5, 0.1, 0.5, 0.5, 0.5], [0.9, 0.5, 0.9, 0.5, 0.5, 0.5]
    loss, gradient, by_entropy = loss_of(probabilities, behaviour, [2, 4], [1, 1], [0.1] * 6, kl_mask=0.5)
    assert loss.staleness.tolist() == pytest.approx([one_moved / 2, one_moved / 4])
    assert loss.kept.tolist() == [False, True]
    assert gradient == pytest.approx([0, 0, -1 / 9, -1, -1, -1])
    assert by_entropy[:2] == [0, 0]


def test_the_mask_does_not_hide_a_nan():
    loss, _, _ = loss_of([math.nan], [0.5], [1], [1])
    assert loss.kept.item() and loss.terms.isnan().item()


def test_the_kl_penalty_pulls_towards_the_base():
    _, gradient, _ = loss_of([0.4, 0.1, 0.2], [0.4, 0.2, 0.2], [3], [0], base=[0.2] * 3, kl_penalty=0.1)
    assert gradient == pytest.approx([0.1 * math.log(2), -0.05 * math.log(2), 0])


def test_only_entropy_below_the_cap_earns_the_bonus():
    _, _, by_entropy = loss_of([0.5] * 2, [0.5] * 2, [2], [0], [0.2, 0.9], entropy_bonus=0.1, entropy_cap=0.5)
    assert by_entropy == pytest.approx([-0.1, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: standardise(torch.zeros(2, 2)), "must be a vector"),
        (lambda: group_relative(tensor(1, 2), [0], [0, 1]), "one group and one episode"),
        (lambda: binary_kl(torch.zeros(2), torch.zeros(2, 1)), "differ"),
        (lambda: loss_of([0.5] * 2, [0.5], [2], [1]), "each of 2 actions"),
        (lambda: loss_of([0.5] * 2, [0.5] * 2, [2], [1, 1]), "each of 1 answers"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
