import math
import random
from statistics import fmean, pstdev

import pytest
import torch
from torch.distributions import Categorical

from liveloop_policies import categorical
from liveloop_policies.training.samples import MAX_ADVANTAGE
from liveloop_trainer.algorithms.baselines import group_relative, standardise
from liveloop_trainer.algorithms.divergence import binary_kl, effective_share, estimated_kl, sampled_kl
from liveloop_trainer.algorithms.ragged import actions_of, answer_sums
from liveloop_trainer.algorithms.tasks import equal_task_weights, task_means, worst


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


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
    advantages = group_relative(
        torch.ones(6), tensor(0, 100, 7, 1, 300, 7), [0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 1, 1]
    )
    assert advantages.tolist() == [-1, -1, 0, 1, 1, 0]


def test_a_long_episode_counts_once_in_its_group():
    assert group_relative(torch.zeros(4), tensor(2, 2, 2, 0), [0] * 4, [0, 0, 0, 1]).tolist() == [1, 1, 1, -1]


def test_a_group_of_one_keeps_its_advantage_over_the_batch():
    assert group_relative(tensor(7, 8, 9), tensor(0, 0, 5), [0, 0, 1], [0, 1, 0]).tolist() == [0, 0, 9]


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


def test_a_weight_of_two_counts_as_two_samples():
    assert standardise(tensor(1, 4, 9), tensor(2, 1, 0))[:2].tolist() == pytest.approx(
        standardise(tensor(1, 1, 4))[1:].tolist()
    )
    assert not standardise(tensor(1, 1, 9), tensor(2, 1, 0)).any()


def test_the_estimated_kl_is_the_true_one_in_expectation():
    first, second = tensor(0.3, -1, 2).log_softmax(0), tensor(1, 0, -1).log_softmax(0)
    exact = torch.distributions.kl_divergence(*(Categorical(logits=each) for each in (first, second)))
    assert (first.exp() @ estimated_kl(first, second)).item() == pytest.approx(exact.item())


def test_an_outline_gives_the_exact_kl_when_it_is_whole_and_a_lower_bound_otherwise():
    first, second = (torch.randn(2, 50, 9, generator=torch.Generator().manual_seed(0)) * 2).log_softmax(-1)
    exact = torch.distributions.kl_divergence(Categorical(logits=first), Categorical(logits=second))
    whole, part = (categorical.follow(first, None, width)[0] for width in (9, 4))
    padded = torch.nn.functional.pad(part, (0, 6))
    torch.testing.assert_close(categorical.follow(second, whole, 9)[1], exact, atol=1e-5, rtol=0)
    bound = categorical.follow(second, part, 4)[1]
    assert (bound <= exact + 1e-5).all() and bound.mean() > 0.9 * exact.mean()
    torch.testing.assert_close(categorical.follow(second, padded, 4)[1], bound)
    torch.testing.assert_close(categorical.entropy(first), Categorical(logits=first).entropy())


def test_every_task_gets_the_same_mass():
    tasks, sizes = torch.tensor([0, 0, 0, 2, 1]), torch.tensor([1, 3, 0, 5, 0])
    assert equal_task_weights(tasks, sizes).tolist() == pytest.approx([1 / 8, 1 / 8, 0, 1 / 10, 0])


def test_task_means_pass_over_forced_actions_and_nan_is_the_worst():
    means = task_means(tensor(1, 0, 3, 0), torch.tensor([0, 0, 0, 2]), torch.tensor([1, 0, 1, 0]).bool())
    assert means == {0: 2, 2: 0}
    assert worst({"a": 1, "b": math.nan, "c": math.inf})[0] == "b"


def test_ragged_rows():
    lengths = torch.tensor([2, 1, 3])
    assert actions_of(torch.tensor([2, 0]), lengths).tolist() == [3, 4, 5, 0, 1]
    assert answer_sums(torch.arange(6), lengths).tolist() == [1, 2, 12]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: standardise(torch.zeros(2, 2)), "must be a vector"),
        (lambda: group_relative(tensor(1, 2), tensor(1, 2), [0], [0, 1]), "one group and one episode"),
        (lambda: binary_kl(torch.zeros(2), torch.zeros(2, 1)), "differ"),
        (lambda: standardise(torch.zeros(2), torch.ones(1)), "a weight each"),
        (lambda: equal_task_weights(torch.tensor([0, 1]), torch.ones(1)), "differ"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
