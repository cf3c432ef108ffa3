"""An operator's override teaches the action that they took, within the guards."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from liveloop_core.log import step_rows
from liveloop_policies.control.hindsight.replay import ReplayBuffer, relabel
from liveloop_policies.control.overrides import lesson_of
from liveloop_policies.interfaces import Answer
from tests.control.arena import BOX, Arena, Steady

SIDES = {"type": "discrete", "n": 2}
TORQUE = {"type": "box", "shape": [1], "low": -2, "high": 2}
TRAIN = {"batch_size": 80, "passes": 2, "minibatches": 2, "learning_rate": 0.03}


def arena_for(action_space, **train):
    """Every step earns the same, so the rewards hold no signal."""
    return Arena(Steady, observation_space=BOX, action_space=action_space, hidden_size=8, train=TRAIN | train)


def overridden(arena, sample, action, user="", **flags):
    """As the server logs a caller that sends no state, and reports `action` at every step."""
    rows = arena.sampler.rows_of(sample.answer).copy()
    rows["executed_action"][1:] = rows["action"][:-1].clip(-2, 2) if action is None else action
    for name, value in ({"overridden": True} | flags).items():
        rows[name][1:] = value
    record = arena.sampler.segment_record(rows)
    record.context.user = user
    record.context.episode_id = sample.answer.record.context.episode_id
    return replace(sample, answer=Answer(record))


@torch.no_grad()
def distribution(arena, samples):
    return arena.learner.scorer.score([own.answer for own in samples]).outline.mean(0)


@pytest.mark.parametrize("algorithm", ["ppo", "vtrace"])
def test_an_override_teaches_though_the_rewards_hold_no_signal(algorithm):
    arena = arena_for(SIDES, algorithm=algorithm)
    for _ in range(4):
        samples = arena.play()
        result = arena.learn([overridden(arena, own, 1) for own in samples])
        assert result.outcome == "published"
        assert result.report["kl"] < arena.config.train.reject_kl
    assert distribution(arena, samples).exp()[1] > 0.6


def test_the_critic_learns_beside_an_override_while_the_rewards_teach_the_actor_nothing():
    arena = arena_for(SIDES)
    first, *others = arena.play()
    result = arena.learn([overridden(arena, first, 1), *others])
    assert result.report["kl"] > 0
    assert (result.report["critic"]["outcome"], set(result.fates)) == ("fitted", {"trained"})


@pytest.mark.parametrize(("action", "flags"), [(1.0, {"fallback": True}), (None, {})])
def test_a_fallback_or_the_policys_own_action_moves_nothing(action, flags):
    arena = arena_for(TORQUE)
    samples = arena.play()
    normalised = arena_for(TORQUE).learner.scorer  # any first batch sets the first layer's scale
    normalised.observe([sample.answer for sample in samples])
    before = normalised.weights()["actor"].tensors
    arena.learn([overridden(arena, own, action, **flags) for own in samples])
    assert all(torch.equal(own, before[name]) for name, own in arena.learner.scorer.parameters().items())


def test_a_wild_action_pulls_no_harder_than_a_near_one_and_leaves_the_deviation():
    found = []
    for action in (0.7, 1e9):
        arena = arena_for({"type": "box", "shape": [1]})
        samples = arena.play()
        lesson = lesson_of(overridden(arena, samples[0], action).answer, arena.sampler)
        arena.learner.scorer.score([lesson]).logprobs.sum().backward()
        actor = arena.learner.scorer.actor
        assert actor.actions.log_spread.grad.abs() < 1e-4
        found.append(actor.output.bias.grad.item())
    assert found[0] == pytest.approx(found[1]) and found[0] > 0


def test_an_action_that_the_mask_rules_out_is_no_lesson():
    arena = arena_for(SIDES)
    rows = arena.sampler.rows_of(overridden(arena, arena.play()[0], 1).answer).copy()
    rows["action"] = 0
    rows["action_mask"][[1, 3], 1] = False
    lesson = lesson_of(Answer(arena.sampler.segment_record(rows)), arena.sampler)
    assert list(lesson.output.uncredited) == [1, 3]


@pytest.mark.parametrize(("share", "winner"), [(0.25, 1), (1.0, 0)])
def test_one_user_does_not_outvote_the_other_operators(share, winner):
    arena = arena_for(SIDES, max_user_share=share, batch_size=320)
    samples = arena.play()
    users = ["ann", "bob", "cy"] * 6 + ["eve"] * len(samples)
    arena.learn(
        [overridden(arena, own, user != "eve", user) for own, user in zip(samples, users, strict=False)]
    )
    assert distribution(arena, samples).argmax() == winner


def test_only_an_override_that_can_teach_waits_for_its_segments_fate():
    arena = arena_for(SIDES)
    rows = arena.sampler.rows_of(arena.play()[0].answer).copy()
    rows["attempt"] = range(6)
    rows["action"] = 0
    rows["overridden"][2:5] = True
    rows["executed_action"][2:4] = 1
    rows["fallback"][3] = True
    layout = step_rows.layout_of(step_rows.described(step_rows.pack(rows)))
    assert layout.sampled(rows.tobytes()) == ([0, 1, 4], [2, 3])

    # A transformer has a fallback in its context, and does not imitate it, after a restart either.
    buffer = ReplayBuffer(rows.dtype, 100).adding([relabel(rows, "default")])
    for window in buffer.restored(buffer.tensors()).draw([], 20, 3, [0]):
        steps = step_rows.unpack(window.record.control)["step"][:-1]
        assert list(window.output.uncredited) == np.flatnonzero(steps == 2).tolist()
