"""The Decision Transformer's network."""

import numpy as np
import pytest
import torch

from liveloop_core.errors import ConfigError
from liveloop_policies.control.scorer import ControlScorer
from tests.control.arena import BOX, control_config
from tests.control.transformer_rig import CONTEXT, DISCRETE, TIGHT, Rig, answers, same, tiny

ACTIONS = pytest.mark.parametrize("action", [DISCRETE, TIGHT], ids=["discrete", "box"])
HEADS = {"predict_observations": True, "predict_returns": True}
MIXED = {"type": "dict", "spaces": {"a": {"type": "discrete", "n": 4}, "b": BOX}}


def replayed(rig, rows):
    with torch.no_grad():
        return rig.scorer.score(answers(rows)).outline.numpy()


@ACTIONS
@pytest.mark.parametrize("table", [{}, HEADS, {"context": 1}, {"context": 16, "return_scale": 5.0}])
def test_stepwise_serving_equals_full_replay(action, table):
    rig = Rig(tiny(action, MIXED, **table)).sharpen()
    rows = rig.blank(3, 12)
    rows["overridden"][1, 4], rows["executed_action"][1, 4] = True, 2 if action is DISCRETE else 0.05
    rows["action_mask"][2, ::2, :1] = False
    rig.serve(rows)
    episodes = [rows[0, :3], rows[1], rows[2, :9]]
    served = np.concatenate([episode["distribution"][:-1] for episode in episodes])
    assert served[:, 1].std() > 0.01
    np.testing.assert_allclose(replayed(rig, episodes), served, atol=2e-5, rtol=1e-5)


@ACTIONS
def test_the_state_counts_the_return_down_and_holds_what_was_executed(action):
    rig = Rig(tiny(action))
    rows = rig.blank(1, 4, target=10)
    rows["reward"], rows["overridden"][0, 3], rows["executed_action"][0, 3] = [0, 1, 2, 3, 4], True, 2
    results = rig.serve(rows)
    context = results[-1].states.reshape(CONTEXT, -1)
    assert context[:, 0].tolist() == [9, 7, 4]
    assert (context[:, 1:4] == rows["observation"][0, 1:4]).all()
    assert context[:, 4].tolist() == [results[1].actions[0, 0], 2, results[3].actions[0, 0]]


def test_an_action_depends_on_its_context_and_on_nothing_else():
    rig = Rig(tiny()).sharpen()
    rig.serve(rows := rig.blank(1, 8))
    before = replayed(rig, rows)
    for name, moved in (("observation", [3, 4, 5]), ("action", [4, 5]), ("reward", [3, 4, 5, 6, 7])):
        changed = rows.copy()
        changed[name][0, 3] = (changed[name][0, 3] + 1) % 3
        assert np.flatnonzero(abs(replayed(rig, changed) - before).max(1) > 1e-6).tolist() == moved


def test_timesteps_are_clamped():
    rig = Rig(tiny()).sharpen()
    rows = rig.blank(1, 2).repeat(3, 0)
    rows["step"] += np.uint32([[0], [7], [70_000]])
    early, last, beyond = replayed(rig, rows).reshape(3, -1)
    np.testing.assert_allclose(last, beyond, atol=1e-6)
    assert abs(early - last).max() > 0.01


def test_attention_is_causal_and_leaves_padding_out():
    rig, size = Rig(tiny()), 3 * CONTEXT
    results = rig.serve(rig.blank(5, 4))
    for step, acted in enumerate(results):
        present = np.arange(size) >= size - 3 * (step + 1)
        visible = np.tril(np.outer(present, present))
        assert [layer.shape for layer in acted.attention] == [(5, 2, size, size)] * 2
        for layer in acted.attention:
            assert (layer[..., ~visible] == 0).all() and (layer[..., visible] > 0).all()
            np.testing.assert_allclose(layer.sum(-1)[..., present], 1, rtol=1e-5)


def test_a_damaged_state_spoils_no_other_step():
    rig = Rig(tiny(observation=MIXED)).sharpen()
    rows = rig.blank(1, 2).repeat(3, 0)[:, 1].copy()
    states = np.zeros((3, rig.sampler.state_size), np.float32)
    states[1, : -rig.sampler.state_size // CONTEXT], states[2] = 99, np.nan  # the first is all padding
    rig.sampler.act(rows, states, 0)
    np.testing.assert_allclose(rows["distribution"][0], rows["distribution"][1], atol=1e-6)


@pytest.mark.parametrize("name", ["embedding_dropout", "residual_dropout", "attention_dropout"])
def test_dropout_acts_only_in_training_and_repeats(name):
    rig, plain = Rig(tiny(**{name: 0.3})).sharpen(), Rig(tiny()).sharpen()
    rig.serve(rows := rig.blank(2, 5))
    trained = rig.scorer.score(answers(rows)).outline
    assert abs(trained.numpy() - replayed(rig, rows)).max() > 0.01
    assert torch.equal(trained, rig.scorer.score(answers(rows)).outline)
    assert (replayed(rig, rows) == replayed(plain, rows)).all()
    np.testing.assert_allclose(replayed(rig, rows), rows["distribution"][:, :-1].reshape(10, -1), atol=2e-5)


def test_fresh_models_differ_unless_their_seeds_are_equal():
    first, again, other = (Rig(tiny(train={"seed": seed})) for seed in (0, 0, 1))
    assert same(first.scorer.base_tensors("actor"), again.scorer.base_tensors("actor"))
    rows = first.blank(1, 3)
    assert (replayed(first, rows) != replayed(other, rows)).all()


@ACTIONS
def test_predictions_and_targets(action):
    rig = Rig(tiny(action, MIXED, return_scale=2.0, **HEADS))
    rows = rig.blank(2, 4, target=10)
    rows["reward"] = [0, 1, 2, 3, 4]
    rig.serve(rows)
    actor, (columns, lengths) = rig.scorer.actor, rig.scorer.pad(answers(rows))
    found, targets = actor.predict(columns, lengths), actor.targets(columns)
    assert [part.shape for part in found] == [(2, 4, 3 if action is DISCRETE else 4), (2, 4, 7), (2, 4, 1)]
    assert targets.actions.tolist() == rows["action"][:, :4].tolist()
    assert targets.returns[..., 0].tolist() == [[4.5, 3.5, 2, 0]] * 2
    assert targets.observations[..., :3].tolist() == rows["observation"][:, 1:, 1:].tolist()
    assert targets.observations[..., 3:].argmax(-1).tolist() == rows["observation"][:, 1:, 0].tolist()
    errors = (found.observations - targets.observations).square().mean(-1)
    errors += (found.returns - targets.returns).square()[..., 0]
    torch.testing.assert_close(rig.scorer.score(answers(rows)).own_loss, errors.flatten())
    assert Rig(tiny(action, MIXED)).scorer.score(answers(rows)).own_loss is None


def test_the_heads_see_a_steps_action_and_not_its_outcome():
    rig = Rig(tiny(**HEADS))
    rig.serve(rows := rig.blank(1, 6))
    rows = rows.repeat(3, 0)
    rows["action"][1, 4], rows["reward"][2, 5], rows["observation"][2, 5] = (
        (rows["action"][1, 4] + 1) % 3,
        9,
        9,
    )
    for predicted in rig.scorer.actor.predict(*rig.scorer.pad(answers(rows)))[1:]:
        moved = (predicted - predicted[0]).abs().amax(-1) > 1e-5
        assert moved[1:].int().argmax(1).tolist() == [4, 5]


def test_what_the_weights_mean_is_part_of_version_0():
    def hashed(**table):
        return ControlScorer(tiny(**table)).base.hashes["network"]

    assert hashed() == hashed(residual_dropout=0.5)
    assert len({hashed(), hashed(context=5), hashed(heads=4), hashed(return_scale=2.0), hashed(**HEADS)}) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"candidates": {"features": 2}}, "takes no candidates"),
        ({"critic_observation_space": BOX}, "has no critic"),
        ({"transformer": {"heads": 5}}, "must divide hidden_size"),
        ({"network": "mlp", "transformer": {"heads": 4}}, "needs network"),
        ({"network": "mlp", "train": {"windows": 4}}, "p.train: unknown key 'windows'"),
        ({"train": {"algorithm": "ppo"}}, "go together"),
        ({"train": {"windows": 4096}}, "at most 65536"),
        ({"train": {"strict_on_policy": True}}, "takes no strict_on_policy"),
        ({"train": {"offline": {}}}, "p.train.offline: give either policy or minari"),
    ],
)
def test_the_config_refuses_what_it_cannot_do(settings, message):
    with pytest.raises(ConfigError, match=message):
        control_config(**{"env": "CartPole-v1", "network": "decision_transformer"} | settings)


def test_a_large_batch_is_served_in_parts_that_bound_its_attention(monkeypatch):
    def serve():
        rig, sizes = Rig(tiny()).sharpen(), []
        stack = rig.sampler._held[0][0].stack
        stack.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        rows = rig.blank(5, 1)[:, 0].copy()
        rig.sampler.act(rows, np.zeros((5, rig.sampler.state_size), np.float32), 0)
        return rows["distribution"], sizes

    whole, _ = serve()
    monkeypatch.setattr("liveloop_policies.control.transformer._TOKENS_AT_ONCE", 2 * 3 * CONTEXT)
    in_parts, sizes = serve()
    assert sizes == [2, 2, 1] and in_parts == pytest.approx(whole, abs=1e-5)
