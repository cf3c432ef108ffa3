from functools import partial
from typing import NamedTuple

import pytest
import torch

from liveloop_core.config import TrainConfig
from liveloop_policies.critic import CRITIC, new_critic, values
from liveloop_trainer.learner.values import Critic, Examples, fit_critic, held_out
from tests.learning.world import World, alone, topic_of
from tests.trainer.serving import assert_identical

NEW = Critic(new_critic(16, 0), {})


class Data(NamedTuple):
    features: torch.Tensor
    targets: torch.Tensor


def examples(count, seed=0, scale=1.0, shift=0.0, signal=1.0):
    generator = torch.Generator().manual_seed(seed)
    features, noise = torch.randn(count, 16, generator=generator), torch.randn(count, generator=generator)
    return Data(features, (signal * features[:, 0] + 0.1 * noise).double() * scale + shift)


def fit(critic, data, **settings):
    def part(rows):
        return Examples(partial(values, features=data.features[rows]), data.targets[rows], tasks[rows])

    tasks = torch.zeros(len(data.targets), dtype=torch.long)
    is_held = held_out(range(len(tasks)), tasks.tolist(), 5)
    return fit_critic(critic, part(~is_held), part(is_held), TrainConfig(**settings))


def test_every_fifth_whole_episode_of_each_task_is_held_out():
    rows = [(episode, episode % 2) for _ in range(3) for episode in range(21)]
    is_held = held_out(*zip(*rows, strict=True), 5).tolist()
    assert sorted(episode for (episode, _), held in zip(rows, is_held, strict=True) if held) == sorted(
        [8, 18, 9, 19] * 3
    )


def test_too_few_episodes_is_reported(folder):
    with World(folder, algorithm="ppo") as world:
        update = world.learn(alone(world.ask([world.question(10)] * 4), [0, 1, 0, 1]))
    assert (update.outcome, update.report["critic"]) == (
        "published",
        {"outcome": "too_few_episodes", "episodes": 4},
    )


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1e9, 0), (1, 1000)])
def test_it_fits_targets_on_any_scale(scale, shift):
    critic, report = fit(NEW, data := examples(200, scale=scale, shift=shift), critic_learning_rate=1e-3)
    errors = (values(critic.tensors, data.features) - data.targets)[4::5]
    assert [check["epoch"] for check in report["history"][:4]] == [0, 25, 50, 75]
    assert report["held_out_error"] == pytest.approx(errors.abs().mean().item())
    assert (
        0.7
        < report["explained_variance"]
        == pytest.approx(1 - (errors.var() / data.targets[4::5].var()).item())
    )


def test_the_loss_is_hubers():
    critic, report = fit(NEW, data := examples(10), critic_epochs=1)
    seen = data.targets[[0, 1, 2, 3, 5, 6, 7, 8]]
    gaps = ((seen - seen.mean()) / seen.std(correction=0)).abs().tolist()
    expected = sum(gap**2 / 2 if gap < 1 else gap - 0.5 for gap in gaps) / 8
    assert max(gaps) > 1 and report["history"][0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert critic.tensors["shift"].item() == pytest.approx(seen.mean().item())


def test_the_best_weights_and_optimiser_state_come_back_after_overfitting():
    data = examples(60, 2, signal=0.15)
    critic, report = fit(NEW, data, critic_learning_rate=1e-3, critic_epochs=2000)
    assert 0 < report["best_epoch"] < report["history"][-1]["epoch"] < 2000
    stopped, _ = fit(NEW, data, critic_learning_rate=1e-3, critic_epochs=report["best_epoch"])
    assert_identical(critic.tensors | critic.optimizer_state, stopped.tensors | stopped.optimizer_state)


def test_new_units_keep_what_was_learned():
    first, _ = fit(NEW, examples(200))
    data = examples(200, 1, scale=3, shift=5)
    second, report = fit(first, data, critic_epochs=1, critic_learning_rate=1e-12)
    assert second.tensors["scale"] > 2 * first.tensors["scale"] and report["outcome"] == "fitted"
    torch.testing.assert_close(*(values(each.tensors, data.features) for each in (first, second)))


def test_answers_of_a_version_with_no_critic_are_valued_by_the_present_one(folder):
    with World(folder, algorithm="ppo", learning_rate=1e-4) as world:
        first, late = (world.ask([world.question(10)] * 16) for _ in range(2))
        world.learner.history = {0: world.learner.weights}.get
        world.learn(alone(first, [100, 101] * 8))
        update = world.learn(alone([*late, *world.ask([world.question(10)] * 16)], [100, 101] * 16))
    assert update.details["advantages"].sign().tolist() == [-1, 1] * 16


def test_ppo_uses_the_values_of_the_behaviour_version_whether_or_not_they_were_served(folder):
    with World(folder, algorithm="ppo", learning_rate=5e-4) as world:

        def batch():
            answers = world.ask([world.question(10 + at % 2) for at in range(32)])
            return alone(
                answers, [10.0 * (topic_of(answer) - 10) + at % 3 for at, answer in enumerate(answers)]
            )

        versions, old = {}, []
        for _ in range(3):
            assert world.learn(batch()).report["critic"]["outcome"] == "fitted"
            versions[world.learner.weights.version] = world.learner.weights
            old += batch()[:8]
        assert CRITIC in world.learner.weights.components
        served = [sample.answer.output.values[0] for sample in old]
        assert sum(served[-7::2]) / 4 > sum(served[-8::2]) / 4 + 5
        for sample in old[::2] + old[1::4]:
            del sample.answer.output.values[:]
        world.learner.history = versions.get
        update = world.learn(alone([sample.answer for sample in old], [sample.reward for sample in old]))
    assert update.details["values"].tolist() == pytest.approx(served, abs=1e-3)
