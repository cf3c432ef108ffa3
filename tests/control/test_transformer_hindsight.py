"""The replay buffer, and what the hindsight learner does with a batch."""

import numpy as np
import pytest

from liveloop_policies.control.hindsight.replay import ReplayBuffer, relabel
from liveloop_policies.control.steps import lone_record
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Weights
from tests.control.transformer_rig import CONTEXT, DISCRETE, TIGHT, Rig, answers, same, tiny


def earning(rig, total, task="default"):
    rows = rig.blank(1, 10)[0]
    rows["reward"] = [0] * 10 + [total]
    return relabel(rows, task)


def test_windows_hold_the_returns_that_followed_and_the_actions_that_were_executed():
    rig = Rig(tiny())
    rows = rig.blank(1, 4, target=99)[0]
    rows["reward"], rows["overridden"][2], rows["executed_action"][2] = [0, 1, 2, 3, 4], True, 2
    rows["action_mask"][:, 2] = False
    replay = ReplayBuffer(rig.scorer.row_type, 100).adding([relabel(rows, "hard")])
    drawn, spans = replay.draw([], 200, CONTEXT, [0]), set()
    for window in drawn:
        found = rig.scorer.rows_of(window)
        spans.add(tuple(found["step"][[0, -1]].tolist()))
        assert (found["target_return"] == np.array([10, 9, 7, 4, 0])[found["step"]]).all()
        assert (found["action"][:, 0] == 2 * (found["step"] == 1)).all()
        assert window.task == "hard" and not window.was_sampled
    assert spans == {(0, 1), (0, 2), (0, 3), (1, 4), (2, 4), (3, 4)}
    assert rig.scorer.score(drawn).logprobs.min() > -2


def test_a_full_buffer_keeps_the_best_the_newest_some_poor_ones_and_every_task():
    rig = Rig(tiny())
    episodes = [earning(rig, -50, "rare"), *(earning(rig, total) for total in [*range(200), *[100.5] * 200])]
    replay = ReplayBuffer(rig.scorer.row_type, 400).adding(episodes)
    totals = [episode.total for episode in replay.episodes]
    assert replay.steps == 400 and replay.episodes[-1] is episodes[-1]
    assert {-50, *range(190, 200)} <= set(totals) and totals.count(100.5) >= 5
    assert any(0 <= total < 20 for total in totals)


@pytest.mark.parametrize("action", [DISCRETE, TIGHT], ids=["discrete", "box"])
def test_it_learns_to_return_what_is_asked_for(action):
    """The control is the same network before its updates."""
    rig = Rig(
        tiny(action, train={"minibatches": 16, "windows": 32, "offline": {"policy": "x", "updates": 12}})
    )

    def reward(rows):
        return rows["action"][:, 0] > (1 if action is DISCRETE else 0)

    def gap():
        high, low = (rig.samples(100, 2, reward, target) for target in (2, 0))
        return np.mean(
            [
                sum(a.answer.output.rewards) - sum(b.answer.output.rewards)
                for a, b in zip(high, low, strict=True)
            ]
        )

    before, logs = gap(), rig.samples(300, 2, reward)
    rig.learner.scorer.recipe.take_in(
        "x", (relabel(rig.scorer.rows_of(sample.answer), "default") for sample in logs)
    )
    for _ in range(12):
        rig.publish(rig.learner.update([]))
    # A Gaussian that is fitted to half of one keeps 9% on the other side, so its gap is at most 1.63.
    assert abs(before) < 0.4 and gap() > 1.5


def test_a_stored_version_with_one_spread_for_all_steps_acts_as_it_did():
    rig = Rig(tiny(TIGHT)).sharpen()
    stored = rig.scorer.weights()["actor"].tensors
    del stored["spread"]
    weights = Weights(1, {"actor": ComponentWeights(stored)})
    rig.learner.restore(weights, {})
    rig.sampler.load(weights, rig.scorer.probes())
    samples = rig.samples()
    log_deviations = np.concatenate([rig.scorer.rows_of(s.answer)["distribution"][:-1, 2:] for s in samples])
    assert log_deviations == pytest.approx(np.log(0.1) - 0.5)
    rig.publish(rig.learner.update(samples))
    assert rig.scorer.weights()["actor"].tensors["spread"].any()


def test_a_restored_learner_goes_on_bit_for_bit():
    config = tiny(
        embedding_dropout=0.1, attention_dropout=0.1, predict_returns=True, predict_observations=True
    )
    rig, restarted = Rig(config), Rig(config)
    rig.publish(rig.learner.update(rig.samples()))
    restarted.learner.restore(rig.learner.weights, rig.learner.optimizer_state())
    batch = rig.samples()
    for each in (rig, restarted):
        update = each.publish(each.learner.update(batch))
        assert update.fates == ["trained"] * 4 and update.report["replay"] == {"episodes": 8, "steps": 40}
    trained, base = rig.scorer.weights()["actor"].tensors, rig.scorer.base_tensors("actor")
    assert same(trained, restarted.scorer.weights()["actor"].tensors)
    assert same(rig.learner.optimizer_state(), restarted.learner.optimizer_state())
    assert all((trained[name] != base[name]).any() for name in ("return_head.bias", "observation_head.bias"))


def test_a_refused_update_leaves_the_weights_and_the_buffer_as_they_were():
    rig = Rig(tiny(train={"reject_kl": 1e-9}))
    update = rig.learner.update(rig.samples())
    assert update.fates == ["rejected"] * 4 and not rig.learner.scorer.recipe.replay.episodes
    assert same(rig.scorer.weights()["actor"].tensors, rig.scorer.base_tensors("actor"))


def test_equal_returns_move_nothing_unless_they_are_new():
    rig = Rig(tiny())

    def outcome(reward):
        return rig.learner.update(rig.samples(reward=reward)).outcome

    assert outcome(lambda rows: 0) == "no_signal" and not rig.learner.scorer.recipe.replay.episodes
    assert outcome(lambda rows: np.arange(4)) == "published"
    assert [outcome(lambda rows: 1), outcome(lambda rows: 7)] == ["no_signal", "published"]


def test_each_sample_gets_a_fate_of_its_own():
    rig = Rig(tiny())
    rig.serve(rows := rig.blank(4, 4))
    rows["reward"][0, 2], rows["deterministic"][1, 2] = 1e30, True
    samples = [Sample(answer, 0.0) for answer in answers(rows[:3])] + [
        Sample(Answer(lone_record(rows[3, :1])), 7.0)
    ]
    update = rig.learner.update(samples)
    assert update.fates == ["invalid", "greedy", "trained", "trained"]
    assert rig.learner.scorer.recipe.replay.episodes[-1].total == 7
    assert update.report["learning_rate"] == pytest.approx(
        rig.learner.scorer.recipe.train.learning_rate * 5 / 8
    )
