"""A reward is judged against those that the policy has had."""

import random

import pytest
import torch

from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_trainer.feedback.scale import MAX_BATCHES, MAX_REWARDS, RewardScale
from tests.core.helpers import record
from tests.learning.planning import Planner, planned, rated
from tests.learning.world import World, alone, letter_of

THUMBS = [0.0, 1.0] * 16
USERS = {"no user": lambda at: "", "one user": lambda at: "ada", "many users": lambda at: f"u{at}"}


def after_thumbs(batches, **train):
    planner = Planner(**train)
    for _ in range(batches):
        planner.plan(rated(THUMBS))
    return planner


@pytest.mark.parametrize("users", USERS)
@pytest.mark.parametrize("wild", [100, 1e12, -1e12])
@pytest.mark.parametrize("earlier", [0, 5])
def test_one_wild_reward_leaves_the_others_their_signal(earlier, wild, users):
    planner, names = Planner(), list(map(USERS[users], range(32)))
    for _ in range(earlier):
        planner.plan(rated(THUMBS, names))
    plan = planner.plan(rated([*THUMBS[:-1], wild], names))
    down, up, last = plan.advantages[[0, 1, -1]]
    assert down < 0 < up and up - down > 1.9  # it is 2 with no wild one
    assert last > up if wild > 0 else last < down
    assert plan.size == planner.plan(rated(THUMBS, names)).size == 32


@pytest.mark.parametrize("wild", [100, 1e12])
def test_a_wild_reward_in_every_batch_leaves_thumbs_their_signal_and_their_step(wild):
    planner = Planner()
    for _ in range(10):
        plan = planner.plan(rated([*THUMBS[:-1], wild]))
        down, up, last = plan.advantages[[0, 1, -1]]
        assert up - down > 1.1 and last > up > 0
    assert planner.plan(rated(THUMBS)).size == 32


def test_a_wild_reward_on_every_choice_of_a_request_or_from_one_user_sets_no_scale():
    planner = after_thumbs(2, max_user_share=1)
    for _ in range(20):
        request = record(n=4)
        choices = [Sample(Answer(request, at), 1e12, 99, at) for at in range(4)]
        request.context.user = "mallory"
        plan = planner.plan(rated(THUMBS) + choices)
        assert plan.advantages[1] - plan.advantages[0] > 1.8
    assert planner.plan(rated(THUMBS)).size > 20


@pytest.mark.parametrize("algorithm", ["reinforce", "grpo", "ppo"])
def test_float_residue_is_no_signal_where_rewards_have_been_larger(algorithm):
    planner = after_thumbs(1, algorithm=algorithm)
    for _ in range(2 * MAX_BATCHES):  # more rewards than it remembers
        assert planner.plan(rated([0, 1.2e-8] * 16)).size == 0


def test_float_residue_is_no_signal_in_one_group_of_a_batch():
    rewards = [[0, 1.2e-8, 0, 0], [0, 1, 1, 0], [1, 0, 0, 0]]
    samples = [
        Sample(Answer(record()), reward, group, at)
        for group, own in enumerate(rewards)
        for at, reward in enumerate(own)
    ]
    advantages = planned(samples, algorithm="grpo").advantages
    assert not advantages[:4].any() and advantages[4:].all()


@pytest.mark.parametrize("unit", [1.2e-8, 1, 1e9])
def test_the_unit_of_the_rewards_changes_nothing(unit):
    chance, plain, scaled = random.Random(0), Planner(), Planner()
    for _ in range(10):
        rewards = [chance.choice([0, 0, 1, chance.lognormvariate(0, 2)]) for _ in range(32)]
        expected = plain.plan(rated(rewards))
        found = scaled.plan(rated([unit * reward for reward in rewards]))
        torch.testing.assert_close(found.advantages, expected.advantages)
        assert found.size == pytest.approx(expected.size)


def test_thumbs_are_trained_on_as_they_were_sent_and_the_history_is_bounded():
    chance, planner = random.Random(0), Planner()
    for share in [0.5] * 40 + [0.97] * 10:
        rewards = [0.0, 1.0] + [float(chance.random() < share) for _ in range(30)]
        judged = planner.plan(rated(rewards)).review.samples
        assert [(sample.reward, sample.reward_weight) for sample in judged] == [(own, 1) for own in rewards]
    scale = planner.history.scale
    assert (len(scale.rewards), len(scale.variances)) == (MAX_REWARDS, MAX_BATCHES)


def test_a_steps_wild_reward_is_cut_and_a_goals_is_not():
    def segments(last):
        steps = [[-0.1] * 8] * 7 + [[-0.1] * 7 + [last]]
        return [
            Sample(Answer(Record(outputs=[Output(rewards=own)])), 0.0, at) for at, own in enumerate(steps)
        ]

    def judged(last):
        return RewardScale().judge(segments(last))[0][-1].answer.output.rewards

    assert judged(100.0) == pytest.approx([-0.1] * 7 + [100])
    assert judged(1e12)[:7] == [-0.1] * 7 and 100 < judged(1e12)[7] < 200


@pytest.mark.parametrize("users", ["no user", "many users"])
def test_rare_large_sales_beat_a_small_sure_one(folder, users):
    """A is worth 10 on average, and each other letter 2. The control pays A as rarely, and 2."""

    def learned(sale):
        with World(folder) as world:
            before = world.chance_of({50: 0})
            for _ in range(20):
                answers = world.ask([world.question(50) for _ in range(32)])
                for answer in answers:
                    answer.record.context.user = USERS[users](world.chance.randrange(500))
                sales = [sale * (world.chance.random() < 0.05) for _ in answers]
                rewards = [own if letter_of(a) == 0 else 2.0 for a, own in zip(answers, sales, strict=True)]
                world.learn(alone(answers, rewards))
            return world.chance_of({50: 0}) - before

    gain, control = learned(200.0), learned(2.0)
    assert gain > 0.1 and control < 0
