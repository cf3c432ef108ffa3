"""What a control policy learns, with the sampler and the learner in one process."""

import random
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from liveloop_core.log.step_rows import segment_record
from liveloop_policies.control.steps import lone_record
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.learner.steps import Journal
from tests.control.arena import BOX, Arena, Memory, Steady
from tests.trainer.serving import assert_identical, state_of

SPACES = {"observation_space": BOX, "action_space": {"type": "discrete", "n": 2}}
QUICK = {"batch_size": 512, "passes": 4, "minibatches": 4, "critic_epochs": 25}
BANDIT = QUICK | {"algorithm": "ppo", "batch_size": 256}  # test_click_model.py has the default


@pytest.mark.parametrize(
    ("network", "algorithm", "succeeds"),
    [
        ("lstm", "ppo", True),
        pytest.param("gru", "vtrace", True, marks=pytest.mark.long),
        ("mlp", "ppo", False),
    ],
)
def test_only_a_recurrent_policy_remembers_a_cue(network, algorithm, succeeds):
    arena = Arena(
        Memory,
        network=network,
        hidden_size=32,
        train=QUICK | {"algorithm": algorithm, "learning_rate": 3e-3},
        **SPACES,
    )
    for _ in range(16):
        arena.learn(arena.play())
    right = fmean(
        sample.answer.output.rewards[-1]
        for sample in arena.play() + arena.play()
        if sample.answer.record.context.episode_end
    )
    print(f"{right:.0%} right")
    assert right > 0.85 if succeeds else right < 0.65


@pytest.mark.parametrize(
    ("algorithm", "is_terminal", "value"), [("ppo", False, 10), ("vtrace", False, 10), ("ppo", True, 2.75)]
)
def test_a_time_out_is_bootstrapped_and_a_true_end_is_not(algorithm, is_terminal, value):
    train = QUICK | {"algorithm": algorithm, "discount": 0.9, "batch_size": 160, "passes": 1}
    arena = Arena(lambda: Steady(is_terminal), hidden_size=16, train=train, **SPACES)
    for _ in range(24):
        update = arena.learn(arena.play())
    found = fmean(value for sample in arena.play() for value in sample.answer.output.values)
    print(f"the value is {found:.2f}")
    assert found == pytest.approx(value, abs=0.4)
    assert ("grad_norms" in update.report) == is_terminal  # in endless sameness the actor takes no step


def lone_steps(arena, rows, rewards_of):
    acted = arena.sampler.act(rows, np.zeros((len(rows), 0), np.float32), arena.learner.weights.version)
    rewards = rewards_of(acted.actions).tolist()
    return [Sample(Answer(lone_record(rows[at : at + 1])), rewards[at], at) for at in range(len(rows))]


def blank_rows(arena, noise, count=256):
    rows = np.zeros(count, arena.sampler.row_type)
    rows["observation"], rows["action_mask"] = noise.normal(size=(count, 3)), True
    return rows


@pytest.mark.long
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_bandit_learns_which_candidate_suits_the_context(is_shuffled):
    """Two to four are on offer, with features far from the scale that the first weights suit."""
    train, noise = BANDIT | {"learning_rate": 3e-3}, np.random.default_rng(0)
    arena = Arena(
        Memory,
        envs=0,
        observation_space=BOX,
        candidates={"features": 2, "max": 4},
        hidden_size=32,
        train=train,
    )
    for _ in range(14):
        rows = blank_rows(arena, noise)
        rows["candidates"] = 500 + 100 * noise.normal(size=(256, 4, 2))
        rows["action_mask"] = np.arange(4) < noise.integers(2, 5, size=(256, 1))
        suits = np.where(
            rows["action_mask"], rows["candidates"][..., 0] * np.sign(rows["observation"][:, :1]), -np.inf
        )
        samples = lone_steps(arena, rows, lambda actions, best=suits.argmax(1): 1.0 * (actions[:, 0] == best))  # noqa: B008
        rewards = [sample.reward for sample in samples]
        sent = random.Random(0).sample(rewards, 256) if is_shuffled else rewards
        arena.learn(
            [
                Sample(sample.answer, reward, sample.group)
                for sample, reward in zip(samples, sent, strict=True)
            ]
        )
        assert rows["action_mask"][range(256), rows["action"][:, 0].astype(int)].all()
    print(f"the best is chosen {fmean(rewards):.0%} of the time")
    assert fmean(rewards) < 0.5 if is_shuffled else fmean(rewards) > 0.65


@pytest.mark.long
def test_a_bandit_that_was_sure_finds_a_new_best_item():
    noise = np.random.default_rng(1)
    train = {"batch_size": 256, "critic_epochs": 5}
    arena = Arena(Memory, 1, 0, observation_space=BOX, action_space={"type": "discrete", "n": 3}, train=train)

    def share_after(updates, best):
        for _ in range(updates):
            rows = blank_rows(arena, noise)
            arena.learn(lone_steps(arena, rows, lambda actions: 1.0 * (actions[:, 0] == best)))
        return np.exp(rows["distribution"][:, best]).mean()

    assert 0.95 < share_after(25, best=0) < 0.998
    assert share_after(20, best=1) > 0.8


def test_a_constant_reward_for_lone_steps_and_no_reward_in_episodes_move_nothing():
    arena = Arena(Steady, train=QUICK, **SPACES)
    before, silent = state_of(arena.learner), arena.play()
    for sample in silent:
        sample.answer.output.rewards[:] = [0] * len(sample.answer.output.rewards)
    for samples in (
        silent,
        lone_steps(arena, blank_rows(arena, np.random.default_rng(0)), lambda a: np.ones(len(a))),
    ):
        assert arena.learn(samples).outcome == "no_signal"
    assert_identical(state_of(arena.learner), before)


def test_an_action_that_a_fallback_replaced_is_not_credited():
    def learned(flipped):
        arena = Arena(Memory, train=QUICK, **SPACES)
        samples = []
        for sample in arena.play():
            rows = arena.sampler.rows_of(sample.answer).copy()
            rows["overridden"][2] = rows["fallback"][2] = True
            rows["action"][flipped] = 1 - rows["action"][flipped]
            rows["logprob"] = rows["distribution"][range(len(rows)), rows["action"][:, 0].astype(int)]
            samples.append(Sample(Answer(segment_record(rows)), sample.reward, sample.group))
        assert arena.learn(samples).outcome == "published", arena.reports
        return state_of(arena.learner)

    plain = learned([])
    assert_identical(learned([1]), plain)
    assert not torch.equal(learned([2])["output.weight"], plain["output.weight"])


def test_a_privileged_observation_reaches_the_critic_alone():
    arena = Arena(
        Memory, envs=0, critic_observation_space={"type": "discrete", "n": 2}, train=QUICK, **SPACES
    )
    noise = np.random.default_rng(0)
    for _ in range(3):
        rows = blank_rows(arena, noise)
        rows["observation"], rows["critic_observation"][::2] = 1, 1
        arena.learn(
            lone_steps(arena, rows, lambda actions: 10.0 * (np.arange(256) % 2 == 0) + actions[:, 0] / 100)
        )
    assert rows["value"][:2].tolist() == pytest.approx([10, 0], abs=1)
    assert rows["distribution"][0].tolist() == pytest.approx(rows["distribution"][1].tolist(), abs=1e-6)


def test_an_update_with_momentum_and_new_statistics_resumes_bit_for_bit():
    class Notebook(Journal):
        saved = None

        def recall(self):
            return self.saved

        def save(self, progress, tensors):
            self.saved = progress, tensors
            if len(progress.grad_norms) == 6:
                raise KeyboardInterrupt

    arena, twin = (
        Arena(Memory, network="lstm", train=QUICK | {"checkpoint_interval": "0s"}, **SPACES) for _ in range(2)
    )
    first, notebook = arena.play(), Notebook()
    arena.learn(first), twin.learn(first)
    second, weights, state = arena.play(), arena.learner.weights, arena.learner.optimizer_state()
    with pytest.raises(KeyboardInterrupt):
        arena.learner.update(second, notebook)
    arena.learner.restore(weights, state)
    arena.learner.update(second, notebook), twin.learn(second)
    assert_identical(state_of(arena.learner), state_of(twin.learner))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_bandit_that_never_samples_learns_from_its_rewards(is_shuffled):
    noise = np.random.default_rng(0)
    spaces = {"observation_space": BOX, "candidates": {"features": 2, "max": 4}}
    arena = Arena(Memory, envs=0, train=BANDIT | {"critic_epochs": 5}, **spaces)
    for _ in range(10):
        rows = blank_rows(arena, noise)
        rows["deterministic"] = True
        rows["candidates"] = noise.normal(size=(256, 4, 2))
        best = (rows["candidates"][..., 0] * np.sign(rows["observation"][:, :1])).argmax(1)
        samples = lone_steps(arena, rows, lambda actions, best=best: 1.0 * (actions[:, 0] == best))
        rewards = [sample.reward for sample in samples]
        sent = random.Random(0).sample(rewards, 256) if is_shuffled else rewards
        arena.learn([replace(sample, reward=own) for sample, own in zip(samples, sent, strict=True)])
    print(f"the best is chosen {fmean(rewards):.0%} of the time")
    assert fmean(rewards) < 0.45 if is_shuffled else fmean(rewards) > 0.65
