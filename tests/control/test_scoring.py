"""Control networks and their distributions, against independent references."""

import numpy as np
import pytest
import torch
from torch import distributions

from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.log.step_rows import segment_record
from liveloop_policies.control.distributions import actions_for
from liveloop_policies.control.intake import Intake
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.learner.rows import Rows
from tests.control.arena import BOX, Arena, Memory, control_config
from tests.samplers import make_sampler

TWO = {"type": "discrete", "n": 2}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def actions_of(space):
    return actions_for(Spaces(control_config(observation_space=BOX, action_space=space)))


def test_a_gaussian_equals_torchs_and_is_scored_before_it_is_clipped():
    actions = actions_of({"type": "box", "shape": [2], "low": [0, -100], "high": [0.01, 100]})
    first, second = (actions(noise(4000, 2, seed=seed), None).detach() for seed in (0, 1))
    second[:, 2:] += 0.3
    one, other = (
        distributions.Independent(distributions.Normal(p[:, :2], p[:, 2:].exp()), 1) for p in (first, second)
    )
    drawn = actions.draw(first, torch.Generator().manual_seed(2))
    torch.testing.assert_close(actions.logprob(first, drawn), one.log_prob(drawn))
    torch.testing.assert_close(actions.entropy(first), one.entropy())
    torch.testing.assert_close(actions.kl(first, second), distributions.kl_divergence(one, other))
    assert ((drawn - one.mean) / one.stddev).std(0).tolist() == pytest.approx([1, 1], abs=0.05)
    bounded = actions.bounded(drawn)[:, 0]
    assert drawn[:, 0].min() < 0 == bounded.min() and bounded.max() == np.float32(0.01) < drawn[:, 0].max()


def test_masked_choices_equal_torchs_and_are_drawn_at_their_probabilities():
    actions, mask = (
        actions_of({"type": "multi_discrete", "nvec": [3, 2]}),
        torch.tensor([1, 0, 1, 1, 1]).bool(),
    )
    first, second = (actions(noise(5, seed=seed).expand(20_000, 5), mask) for seed in (0, 1))
    one, other = (
        [distributions.Categorical(logits=x[[0, 2]]), distributions.Categorical(logits=x[3:])]
        for x in (noise(5), noise(5, seed=1))
    )
    drawn = actions.draw(first, torch.Generator().manual_seed(0))
    assert set(drawn[:, 0].tolist()) == {0, 2}
    assert drawn.mean(0).tolist() == pytest.approx(
        [2 * one[0].probs[1].item(), one[1].probs[1].item()], abs=0.02
    )
    torch.testing.assert_close(
        actions.logprob(first, drawn), one[0].log_prob(drawn[:, 0] / 2) + one[1].log_prob(drawn[:, 1])
    )
    torch.testing.assert_close(actions.entropy(first)[0], sum(part.entropy() for part in one))
    torch.testing.assert_close(
        actions.kl(first, second)[0], sum(map(distributions.kl_divergence, one, other))
    )


def test_normalisation_follows_all_that_was_seen_and_keeps_what_the_layer_computes():
    intake = Intake.of_numbers(3, 4)
    first, second = noise(100, 3) * 1000 + 5, noise(300, 3, seed=1) * 2000 - 900
    first[:, 2] = second[:, 2] = 7
    assert intake.observe(first)
    before = intake(second)
    assert not intake.observe(second)
    torch.testing.assert_close(intake(second), before)
    both = torch.cat([first, second])
    torch.testing.assert_close(intake.mean, both.mean(0))
    torch.testing.assert_close(intake.spread[:2], both.std(0, correction=0)[:2])
    intake.observe(torch.full((1, 3), 1e30))
    torch.testing.assert_close(intake(second), before)


def test_a_wild_reading_in_the_first_batch_does_not_squash_its_feature():
    intake, rows = Intake.of_numbers(3, 4), noise(256, 3) * 0.1
    rows[:, 2] = 0
    rows[3, 0], rows[4, 2] = 1e6, -1e30
    intake.observe(rows)
    assert intake.spread[:2].tolist() == pytest.approx([0.1, 0.1], abs=0.03)
    assert intake.mean.abs().max() < 0.1 and intake.spread[2] < 1


@pytest.mark.parametrize("network", ["mlp", "lstm", "gru"])
def test_the_ratio_is_one_and_the_values_are_those_served_across_the_ends_of_episodes(network):
    train = {"batch_size": 256, "segment_length": 3, "passes": 2}
    arena = Arena(Memory, network=network, observation_space=BOX, action_space=TWO, train=train)
    assert arena.learn(arena.play()).outcome == "published"
    answers = [sample.answer for sample in arena.play() if sample.answer.record.version == 1]
    scorer, critic = arena.learner.scorer, arena.learner.weights.components["critic"].tensors
    with torch.no_grad():
        scores, values = scorer.score(answers), scorer.value_function(answers, None, with_next=True)(critic)
    assert {answer.record.context.step for answer in answers} > {0, 3, 6}
    assert scores.logprobs.tolist() == pytest.approx([p for a in answers for p in a.behaviour], abs=1e-5)
    assert scores.logprobs.std() > 0.01 and scores.behaviour_kl.max() < 1e-6
    assert values.tolist() == pytest.approx([v for a in answers for v in a.output.values], abs=1e-5)


def test_a_reading_at_the_limit_of_a_float32_does_not_spoil_its_update():
    arena = Arena(Memory, observation_space=BOX, action_space=TWO, train={"batch_size": 256})
    arena.learn(arena.play())
    arena.play()
    arena._next["observation"][0, 0] = np.finfo(np.float32).max  # a range finder that sees nothing
    assert arena.learn(arena.play()).outcome == "published"


def test_a_gradient_reaches_back_through_a_segment():
    arena = Arena(Memory, network="lstm", observation_space=BOX, action_space=TWO, train={"batch_size": 8})
    actor, (columns, lengths) = arena.learner.scorer.actor, arena.sampler.pad([arena.play()[0].answer])
    parameters, _ = actor.replay(columns | {"observation": columns["observation"].requires_grad_()}, lengths)
    parameters[3, 0].backward()
    assert columns["observation"].grad[0].any(1).tolist()[:5] == [True] * 4 + [False]


@pytest.mark.parametrize("network", ["mlp", "lstm", "gru"])
def test_segments_of_unlike_lengths_are_scored_and_valued_as_each_is_alone(network):
    arena = Arena(Memory, network=network, observation_space=BOX, action_space=TWO, train={"batch_size": 256})
    arena.learn(arena.play())
    scorer, noise, answers = arena.learner.scorer, np.random.default_rng(0), []
    for length in [3, 32, 1, 2, 30] * 8:
        rows = np.zeros(length + 1, scorer.row_type)
        rows["action_mask"] = True
        for name in ("observation", "state"):
            rows[name] = noise.normal(size=rows[name].shape)
        answers.append(Answer(segment_record(rows)))
    critic = arena.learner.weights.components["critic"].tensors

    def figures(some):
        rows = Rows(scorer, some)
        scores = rows.forward(rows.all).scores
        return scores.logprobs, scorer.value_function(some, scores.features, with_next=True)(critic)

    assert len(scorer.split(answers)) == (1 if network == "mlp" else 2)
    for together, *alone in zip(figures(answers), *(figures([answer]) for answer in answers), strict=True):
        torch.testing.assert_close(together, torch.cat(alone))


def test_a_version_that_does_not_fit_or_does_not_reproduce_its_probes_is_refused():
    arena = Arena(Memory, observation_space=BOX, action_space=TWO, train={"batch_size": 256})
    probes, weights = arena.learn(arena.play()).probes, arena.learner.weights
    actor = weights.components["actor"].tensors
    unnormalised = actor | {"body.intake.spread": torch.ones(3)}
    for tensors, cause in (
        (unnormalised, "probes"),
        (actor | {"output.bias": torch.zeros(3)}, "does not fit"),
    ):
        with pytest.raises(BadVersion, match=cause):
            arena.sampler.load(Weights(2, {"actor": ComponentWeights(tensors)}), probes)


def test_damaged_segments_are_named_before_they_are_scored():
    arena = Arena(Memory, observation_space=BOX, action_space=TWO, train={"batch_size": 8})
    sound, scorer = arena.play()[0].answer, arena.learner.scorer

    def fault(column, value):
        record, rows = Record.FromString(sound.record.SerializeToString()), scorer.rows_of(sound).copy()
        rows[column] = value
        record.control.rows = rows.tobytes()
        return scorer.fault(Answer(record))

    assert scorer.fault(sound) is None
    assert "not finite" in fault("observation", np.inf) and "outside" in fault("action", 2)
    assert "other spaces" in make_scorer(control_config(env="CartPole-v1")).fault(sound)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "give env"),
        ({"env": "Nowhere-v0"}, "cannot make the environment"),
        ({"env": "CartPole-v1", "action_space": {"type": "box"}}, "action_space: a box needs shape"),
        ({"env": "CartPole-v1", "action_space": BOX | {"low": 1, "high": 0}}, "low must not be above high"),
        ({"env": "CartPole-v1", "action_space": BOX | {"low": 1e39}}, "must fit a float32"),
        ({"env": "CartPole-v1", "action_space": BOX | {"low": [1, 2]}}, "a list of 3"),
        ({"env": "CartPole-v1", "action_space": TWO | {"shape": [1]}}, "a discrete takes no shape"),
        ({"env": "CartPole-v1", "action_space": "category"}, "holds no number, category"),
        ({"env": "CartPole-v1", "train": {"lora_rank": 4}}, "train: unknown key 'lora_rank'"),
    ],
)
def test_a_bad_config_names_its_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        make_sampler(control_config(**settings))
