"""While one policy reads its base model, torch's default dtype is that model's on every other's thread."""

from contextlib import contextmanager
from functools import partial

import gymnasium
import pytest
import torch

from tests.control import transformer_rig
from tests.control.arena import Arena
from tests.diffusion import pipelines
from tests.learning.world import World, alone, letter_of
from tests.trainer.serving import assert_identical, state_of

UPDATES = 2


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def assert_unaffected(train):
    assert_identical(train(torch.float32), train(torch.bfloat16))


@pytest.mark.parametrize(("algorithm", "tokens"), [("reinforce", 3), ("gspo", 3), ("ppo", 0), ("vtrace", 3)])
def test_a_language_policy_learns_the_same(folder, algorithm, tokens):
    def train(dtype):
        with World(folder, algorithm=algorithm, critic_epochs=10) as world, default_dtype(dtype):
            for _ in range(UPDATES):
                answers = world.ask([world.question(50) for _ in range(16)], tokens=tokens)
                rewards = [letter_of(answer) + at % 3 / 7 for at, answer in enumerate(answers)]
                assert world.learn(alone(answers, rewards)).outcome == "published"
            return state_of(world.learner)

    assert_unaffected(train)


@pytest.mark.parametrize(("env", "network"), [("Pendulum-v1", "mlp"), ("CartPole-v1", "lstm")])
def test_a_control_policy_learns_the_same(env, network):
    def train(dtype):
        settings = {"batch_size": 256, "segment_length": 16, "passes": 1, "critic_epochs": 5}
        arena = Arena(partial(gymnasium.make, env), env=env, network=network, train=settings)
        with default_dtype(dtype):
            for _ in range(UPDATES):
                assert arena.learn(arena.play()).outcome == "published"
        return state_of(arena.learner)

    assert_unaffected(train)


def test_a_decision_transformer_learns_the_same():
    def train(dtype):
        rig = transformer_rig.Rig(transformer_rig.tiny(residual_dropout=0.1))
        with default_dtype(dtype):
            for _ in range(UPDATES):
                rig.publish(rig.learner.update(rig.samples()))
        return state_of(rig.learner)

    assert_unaffected(train)


def test_a_diffusion_policy_learns_the_same(tmp_path, store):
    model = pipelines.build("flux", tmp_path / "flux")

    def train(dtype):
        rig = pipelines.Rig(model, store, train={"batch_size": 2, "lora_rank": 2})
        samples = rig.samples([0.0, 1.0])
        with default_dtype(dtype):
            assert rig.learner.update(samples).outcome == "published"
        return state_of(rig.learner)

    assert_unaffected(train)
