"""One user's weight in a batch."""

import random
from collections import Counter

import pytest
import torch

from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.algorithms.users import limit_shares
from tests.core.helpers import record
from tests.learning.planning import planned
from tests.learning.world import World, letter_of


def plan_for(users, rewards, tasks=None, edited=(), **train):
    samples = []
    for at, (user, reward, task) in enumerate(zip(users, rewards, tasks or [""] * len(users), strict=True)):
        answer = Answer(record(user=user, task=task))
        samples.append(Sample(answer, reward, at, correction=(answer, answer) if at in edited else None))
    return planned(samples, **train)


def slow_shares(weights, parties, share):
    """Bisects for the one factor that, with every user cut off at the limit, gives a sum of 1."""
    held = Counter()
    for weight, party in zip(weights, parties, strict=True):
        held[party] += weight / sum(weights)
    limit = max(share, 1 / len(held := +held))

    def scaled(factor):
        return {p: min(own * factor, limit) if p >= 0 else own * factor for p, own in held.items()}

    low, high = 0.0, 1e9
    for _ in range(200):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(scaled(middle).values()) < 1 - 1e-12 else (low, middle)
    return [weight and weight * scaled(high)[p] / held[p] for weight, p in zip(weights, parties, strict=True)]


def test_the_shares_are_those_of_a_slow_reference():
    chance = random.Random(0)
    for _ in range(300):
        count, share = chance.randint(1, 20), chance.choice([0.05, 0.25, 0.5, 1])
        parties = [chance.choice([0, 0, 0, 1, 1, 2, 3, 4, -1 - at]) for at in range(count)]
        weights = [1.0, *(chance.choice([0, 1, chance.uniform(0.1, 9)]) for _ in parties[1:])]
        given = torch.tensor(weights, dtype=torch.float64)
        found = given * limit_shares(given, torch.tensor(parties), share)
        assert found.tolist() == pytest.approx(slow_shares(weights, parties, share), abs=1e-7)


@pytest.mark.parametrize("user", ["", "developer"])
def test_a_batch_with_no_user_or_only_one_is_learned_as_without_the_limit(user):
    given = [user] * 8, [0, 1, 0, 1e6, 2, 0, -7, None], ["a"] * 7 + ["b"], {2, 7}
    limited, free = plan_for(*given), plan_for(*given, max_user_share=1)
    assert torch.equal(limited.weights.by_row, free.weights.by_row) and torch.equal(
        limited.advantages, free.advantages
    )


@pytest.mark.parametrize("others", [1, 2, 8])
@pytest.mark.parametrize("trick", ["many", "tasks", "edits"])
def test_no_trick_gives_a_user_more_than_the_limit(trick, others):
    users, rewards = (
        ["mallory"] * 24 + [f"u{at}" for at in range(others)],
        [at % 2 for at in range(24 + others)],
    )
    tasks = [f"t{at}" if trick == "tasks" and at < 24 else "" for at in range(len(users))]
    plan = plan_for(users, rewards, tasks, range(24) if trick == "edits" else ())
    weights = plan.weights
    is_hostile = torch.tensor([plan.review.positions[row.position] < 24 for row in weights.batch.rows])
    assert weights.row_totals.sum() == pytest.approx(1)
    assert weights.row_totals[is_hostile].sum() == pytest.approx(max(0.25, 1 / (others + 1)))


@pytest.mark.parametrize("honest", [["a", "b", "c", "d"], ["a"] * 4, [""] * 4], ids=str)
def test_an_extreme_reward_does_not_drown_the_others(honest):
    given = [*honest, "mallory"], [0, 1, 0, 1, 1e12]
    limited, free = plan_for(*given).advantages, plan_for(*given, max_user_share=1).advantages
    assert free[1] - free[0] > 1 and limited[1] - limited[0] > 1


def test_the_limit_leaves_the_order_within_a_users_own_group():
    groups = [
        {"ada": [0.7, 0.8, 0.9]},
        {"bob": [0.1, 0.2]},
        {"eve": [0.4, 0.5]},
        {"mallory": [1e12], "": [0, 1]},
    ]
    samples = [
        Sample(Answer(record(user=user)), reward, group, episode)
        for group, told in enumerate(groups)
        for episode, (user, reward) in enumerate((user, own) for user in told for own in told[user])
    ]

    def advantages(samples, share):
        return planned(samples, algorithm="grpo", max_user_share=share).advantages

    assert torch.equal(advantages(samples[:7], 0.25), advantages(samples[:7], 1))
    shared = advantages(samples, 0.25)[7:]  # where others are compared with the extreme, it is limited
    assert shared[2] - shared[1] > 1


@pytest.mark.parametrize(
    ("share", "scale", "is_learned"), [(0.25, 1e9, True), (0.25, 1, True), (1, 1, False)]
)
def test_honest_users_outweigh_one_who_sends_most_of_the_rewards_and_the_largest(
    folder, share, scale, is_learned
):
    with World(folder, max_user_share=share) as world:
        before = world.chance_of({50: 0})
        for _ in range(6):
            samples = []
            for at, answer in enumerate(world.ask([world.question(50) for _ in range(32)])):
                is_right, is_hostile = letter_of(answer) == 0, at >= 12
                answer.record.context.user = "mallory" if is_hostile else f"user {at}"
                samples.append(
                    Sample(answer, 1 - scale * float(is_right) if is_hostile else float(is_right), at)
                )
            world.learn(samples)
        change = world.chance_of({50: 0}) - before
    assert change > 0.02 if is_learned else change < -0.02
