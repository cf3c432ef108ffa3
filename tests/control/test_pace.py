"""What updates take from a policy's history: the critic's warm-up, the rate, and the scale of rewards."""

import gymnasium
import pytest
import torch
from gymnasium.wrappers import TransformReward

from liveloop_policies.control.pace import Pace
from liveloop_policies.control.recipe import Segments
from liveloop_policies.weights import Weights
from tests.control.arena import Arena

SMALL = {"batch_size": 128, "passes": 2, "minibatches": 2, "critic_epochs": 10}


def swinging(scale=1.0, **train):
    def make():
        return TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: scale * reward)

    return Arena(make, envs=4, env="Pendulum-v1", hidden_size=16, train=SMALL | {"segment_length": 8} | train)


def pace_of(arena):
    return Pace.from_state(arena.learner.optimizer_state())


def head(arena):
    return arena.learner.scorer.actor.output.weight.detach().clone()


def imported(arena):
    """As after `liveloop import`: an actor, with no critic and no state."""
    arena.learn(arena.play())
    weights = arena.learner.weights
    arena.learner.restore(Weights(weights.version, {"actor": weights.components["actor"]}), {})
    return arena


def test_a_policy_that_starts_from_nothing_waits_for_no_critic():
    arena = swinging()
    before = head(arena)
    assert arena.learn(arena.play()).report["learning_rate"] == arena.config.train.learning_rate
    assert not torch.equal(head(arena), before)


def test_an_imported_actor_stays_while_its_critic_warms_up_and_then_starts_gently():
    arena = imported(swinging(discount=0.8))  # fifty horizons are 250 steps
    before = head(arena)
    left = 250
    while left > 0:
        samples = arena.play()
        update = arena.learn(samples)
        assert (update.outcome, update.report["warm_up_steps"]) == ("published", left)
        left -= sum(sample.answer.output.delivered for sample in samples)
        assert torch.equal(head(arena), before)
        arena.learner.restore(arena.learner.weights, arena.learner.optimizer_state())  # a restart
    rates = [arena.learn(arena.play()).report["learning_rate"] for _ in range(2)]
    assert rates == pytest.approx([arena.config.train.learning_rate / share for share in (32, 16)])
    assert not torch.equal(head(arena), before)


@pytest.mark.parametrize("segments", [1, 3])
def test_a_slow_robots_few_segments_warm_the_critic_up_too(segments):
    arena = imported(swinging(discount=0.8))
    assert arena.learn(arena.play()[:segments]).report["critic"]["outcome"] == "fitted"
    assert 250 - 8 * segments <= pace_of(arena).warm_up < 250


def test_a_trained_actor_moves_a_sixteenth_as_far_until_it_has_had_100_000_steps():
    config = swinging().config.train
    pace = Pace.of_trained_actor(config).after_rewards(torch.ones(10_000))
    report = {"kl": config.target_kl / 8, "stop_reason": "completed", "passes_completed": config.passes}
    report["learning_rate"] = config.learning_rate * pace.rate_share
    later = pace.after_rewards(torch.ones(100_000))
    cases = [(pace, True), (pace, False), (later, True)]
    shares = [own.after_steps(report, config, in_episodes).rate_share for own, in_episodes in cases]
    assert shares == pytest.approx([1 / 64, 1 / 16, 1 / 16])


def test_another_discount_warms_the_critic_up_again():
    arena = swinging(discount=0.9)
    arena.learn(arena.play())
    arena.learner.config = arena.learner.config.model_copy(update={"discount": 0.95})
    assert arena.learn(arena.play()).report["warm_up_steps"] == 1000


def test_a_rate_that_is_refused_comes_down_until_it_is_not():
    arena = swinging(learning_rate=0.5)
    outcomes = [arena.learn(arena.play()).outcome for _ in range(5)]
    assert (outcomes[0], outcomes[-1]) == ("rejected", "published")


def test_the_scale_of_rewards_does_not_matter():
    arenas = [swinging(scale) for scale in (1, 1024)]
    for arena in arenas:
        for _ in range(3):
            arena.learn(arena.play())
    torch.testing.assert_close(*map(head, arenas), atol=1e-4, rtol=0)


def test_a_wild_reward_counts_as_a_hundred_of_the_largest_before_it():
    arena = swinging()
    arena.learn(arena.play())
    largest = pace_of(arena).largest_reward
    assert 1 < largest < 17
    for times in (100, 100**2):  # and so a real one is soon whole
        samples = arena.play()
        samples[0].answer.output.rewards[0] = 1e12
        assert arena.learn(samples).outcome == "published"
        assert pace_of(arena).largest_reward == pytest.approx(times * largest)
        assert arena.learner.weights.components["critic"].tensors["shift"].abs() < 10 * times * largest


def test_the_offset_leaves_no_mean_td_error():
    arena = Arena(lambda: gymnasium.make("CartPole-v1"), envs=4, env="CartPole-v1", train=SMALL)
    samples = arena.play()
    counts = [len(sample.answer.output.values) for sample in samples]
    values = torch.randn(sum(counts), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    moved = values + Segments(samples).value_offset(values, 0.9)
    errors = []
    for sample, own in zip(samples, moved.split(counts), strict=True):
        is_terminal = arena.sampler.rows_of(sample.answer)["terminated"][1:]
        for at, reward in enumerate(sample.answer.output.rewards):
            errors.append(reward + (0 if is_terminal[at] else 0.9 * own[at + 1]) - own[at])
    assert abs(sum(errors)) < 1e-9 < sum(map(abs, errors))
