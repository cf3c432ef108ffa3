"""SAC's distribution, what it keeps and draws, and its updates."""

import math
from dataclasses import replace
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
import safetensors.torch
import torch
from torch.distributions import AffineTransform, Normal, TanhTransform, TransformedDistribution

from liveloop_core.config.ignored import ignored_keys
from liveloop_core.errors import ConfigError
from liveloop_policies.control.sac.squashed import Squashed, reparameterised
from liveloop_policies.control.sac.transitions import Transitions, reward_limits
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.buffer import ReplayBuffer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_trainer.learner.update import Learner
from tests.control.arena import BOX, control_config
from tests.control.sac_rig import SPACES, best_action, greedy, reach_arena, reach_error, sample_of
from tests.control.transformer_rig import same

SAC = {"algorithm": "sac"}


def squashed(low, high):
    return Squashed(SimpleNamespace(low=np.float32(low), high=np.float32(high)))


def seeded():
    return torch.Generator().manual_seed(0)


def actor_of(arena):
    return arena.learner.scorer.weights()["actor"].tensors


def blank_rows(scorer, steps):
    rows = np.zeros(steps + 1, scorer.row_type)
    rows["step"] = range(steps + 1)
    rows["observation"] = np.random.default_rng(0).uniform(-1, 1, rows["observation"].shape)
    rows["action"] = 3
    return rows


def test_densities_entropy_and_kl_are_those_of_a_transformed_gaussian():
    actions = squashed([1, -0.1], [5, 0.1])
    first = torch.tensor([[0.3, -1.0, -0.5, 0.1]]).expand(50_000, 4)
    second = torch.tensor([[0.0, -0.6, -0.2, -0.1]]).expand(50_000, 4)
    drawn = actions.draw(first, seeded())

    def reference(parameters):
        mean, log_spread = parameters.double().chunk(2, -1)
        reach = torch.tensor([2, 0.1]).double()
        maps = [TanhTransform(), AffineTransform(torch.tensor([3.0, 0]).double(), reach)]
        return TransformedDistribution(Normal(mean, log_spread.exp()), maps).log_prob(drawn.double()).sum(-1)

    assert torch.allclose(actions.logprob(first, drawn).double(), reference(first), atol=1e-4)
    assert actions.entropy(first[:1]).item() == pytest.approx(-reference(first).mean().item(), abs=0.02)
    kl = (reference(first) - reference(second)).mean().item()
    assert actions.kl(first[:1], second[:1]).item() == pytest.approx(kl, abs=0.02)
    unit, logprobs = reparameterised(first[:100], seeded())
    assert torch.allclose(logprobs, squashed([-1, -1], [1, 1]).logprob(first[:100], unit), atol=1e-3)


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (1000, 1001)])
@pytest.mark.parametrize(("mean", "log_spread"), [(5.5, -1.0), (-6.0, 0.0), (0.0, 2.0), (30.0, -5.0)])
def test_near_the_bounds_the_logged_density_is_that_of_the_samples(low, high, mean, log_spread):
    actions = squashed([low], [high])
    parameters = torch.tensor([[mean, log_spread]]).expand(20_000, 2)
    drawn = actions.draw(parameters, seeded())
    logprobs = actions.logprob(parameters, drawn)
    assert logprobs.isfinite().all() and low <= drawn.min() <= drawn.max() <= high
    reach = (high - low) / 2
    unit = (drawn[:, 0].double() - low) / reach - 1
    rim = actions._rim.item()
    for side in (-1, 1):
        in_rim = side * unit >= 1 - rim
        bound = torch.tensor([[float(high if side > 0 else low)]])
        chance = actions.logprob(parameters[:1], bound).exp().item() * rim * reach
        assert in_rim.float().mean().item() == pytest.approx(chance, abs=0.015)
    with mpmath.workdps(40):  # the slope of the distribution function
        for at in (unit.abs() < 1 - rim).nonzero()[:5, 0].tolist():
            density = mpmath.diff(
                lambda own: mpmath.ncdf(mpmath.atanh(own), mean, math.exp(log_spread)), unit[at].item()
            )
            assert logprobs[at].item() == pytest.approx(float(mpmath.log(density / reach)), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"action_space": {"type": "discrete", "n": 2}}, "needs continuous actions"),
        ({"action_space": {"type": "box", "shape": [2], "low": 0}}, "needs a finite low"),
        ({"network": "lstm"}, "no memory"),
        ({"archive": {"retention": 0}}, "archive.retention above 0"),
    ],
)
def test_what_cannot_work_is_refused(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        ControlSampler(control_config(**SPACES | {"train": SAC} | settings))


def test_a_key_of_the_policy_gradient_is_not_passed_over():
    config = control_config(**SPACES, train=SAC | {"passes": 3, "critic_learning_rate": 0.1, "target_kl": 1})
    assert [line.split()[0] for line in ignored_keys(config, is_stage=False)] == ["train.passes"]


def test_a_transition_has_the_executed_action_and_ends_only_where_the_episode_terminated():
    scorer = make_scorer(control_config(**SPACES, train=SAC))
    rows = blank_rows(scorer, 4)
    rows["reward"] = range(5)
    rows["overridden"][[1, 2, 3]] = True
    rows["executed_action"][1] = rows["action"][0]  # only reported back
    rows["executed_action"][[2, 3]] = [5, 2]
    rows["fallback"][3] = True
    rows["truncated"][-1] = True
    kept = scorer.recipe.steps_of(sample_of(scorer, rows))
    assert kept["action"][:2].tolist() == [[0, 0], [1, -0.5]]
    assert kept["reward"][:4].tolist() == [1, 2, 3, 4]
    assert kept["is_transition"].tolist() == [True, True, False, True, False]
    assert kept["is_shown"][:2].tolist() == [False, True]
    assert not kept["is_terminal"].any()
    rows["terminated"][-1] = True
    assert scorer.recipe.steps_of(sample_of(scorer, rows))["is_terminal"][:4].tolist() == [0, 0, 0, 1]


def test_a_lone_step_is_a_whole_episode():
    scorer = make_scorer(control_config(**SPACES, train=SAC))
    kept = scorer.recipe.steps_of(Sample(Answer(scorer.lone_record(blank_rows(scorer, 0))), 2.5))
    assert kept[["reward", "is_transition", "is_terminal"]].tolist() == [(2.5, True, True), (0, False, False)]


def drawn_from(monkeypatch, samples, **train):
    """The first minibatch of an update."""
    config = control_config(**SPACES, train=SAC | {"replay_ratio": 1e-4} | train)
    learner = Learner(make_scorer(config), config.train)
    batches = []
    draw = Transitions.draw
    monkeypatch.setattr(Transitions, "draw", lambda kept: batches.append(draw(kept)) or batches[-1])
    learner.keeper.add_fresh(samples(learner.scorer))
    learner.update([sample_of(learner.scorer, blank_rows(learner.scorer, 1), was_sampled=False)])
    return batches[0]


@pytest.mark.parametrize(("copied", "overridden", "expected"), [(200, 0, 128), (70, 70, 128), (0, 9, 10)])
def test_half_of_a_minibatch_is_shown_once_there_is_enough(monkeypatch, copied, overridden, expected):
    def samples(scorer):
        rows = blank_rows(scorer, 4000)
        rows["observation"][:, 0] = rows["step"]
        rows["reward"] = rows["step"]
        copy = rows[: copied + 2].copy()
        rows["overridden"][1 : overridden + 1] = True
        rows["executed_action"] = 5
        copies = [sample_of(scorer, copy, "copy", was_sampled=False)] if copied else []
        return [sample_of(scorer, rows, "live"), *copies]

    batch = drawn_from(monkeypatch, samples)
    assert batch.is_shown.sum().item() == pytest.approx(expected, abs=2)
    is_numbered = batch.rewards > 0
    steps = batch.following["observation"][is_numbered, 0]
    assert torch.equal(steps, batch.now["observation"][is_numbered, 0] + 1)
    assert torch.allclose(batch.rewards[is_numbered] / steps, batch.rewards.max() / steps.max())


def test_one_user_has_no_more_of_a_minibatch_for_flooding_or_overriding(monkeypatch):
    def samples(scorer):
        flood = blank_rows(scorer, 2000)
        flood["overridden"] = True
        flood["executed_action"] = 5
        flood["reward"] = 1
        honest = [sample_of(scorer, blank_rows(scorer, 50), f"e{at}", f"user{at}") for at in range(6)]
        return [sample_of(scorer, flood, "flood", "mallory"), *honest]

    assert (drawn_from(monkeypatch, samples).rewards > 0).sum().item() == pytest.approx(64, abs=2)


def test_one_wild_reward_does_not_set_the_scale_and_rare_ones_are_not_clipped():
    usual = np.random.default_rng(0).normal(size=1000)
    scale, fence = reward_limits(np.append(usual, 1e30))
    assert scale == pytest.approx(1, abs=0.05) and fence < 400
    assert reward_limits(np.append(np.zeros(10_000), 7.0)) == pytest.approx((0.7, 700))
    assert reward_limits(np.zeros(5)) == (0, 0)


def test_a_reward_a_thousand_times_larger_learns_the_same():
    arenas = [reach_arena(), reach_arena(lambda reward: 1000 * reward)]
    for arena in arenas:
        for _ in range(2):
            assert arena.learn(arena.play()).outcome == "published"
    small, large = map(actor_of, arenas)
    assert all(torch.allclose(small[name], large[name], atol=1e-4) for name in small)
    assert not torch.allclose(small["output.bias"], torch.zeros(4), atol=1e-3)


def test_a_restart_goes_on_exactly_and_servers_get_only_the_actor():
    arena = reach_arena()
    first = arena.play()
    arena.learn(first)
    assert set(arena.learner.weights.components) == {"actor"}
    restarted = Learner(make_scorer(arena.config), arena.config.train)
    stored = safetensors.torch.load(safetensors.torch.save(arena.learner.optimizer_state()))
    restarted.restore(arena.learner.weights, stored)
    restarted.keeper.add_fresh(first)
    second = arena.play()
    assert restarted.update(second).outcome == arena.learn(second).outcome == "published"
    assert same(restarted.scorer.weights()["actor"].tensors, actor_of(arena))
    assert same(restarted.optimizer_state(), arena.learner.optimizer_state())


def test_the_guards_undo_an_update_with_its_q_networks_and_its_steps_are_not_kept(monkeypatch):
    arena = reach_arena()
    arena.learn(arena.play())
    actor = actor_of(arena)
    state = arena.learner.optimizer_state()
    kept = len(arena.learner.keeper.traffic)

    def refusal(samples):
        update = arena.learn(samples)
        assert update.outcome == "rejected"
        assert same(actor, actor_of(arena)) and same(state, arena.learner.optimizer_state())
        assert len(arena.learner.keeper.traffic) == kept
        return update.report["reason"]

    arena.learner.scorer.recipe.agent.targets.biases[-1].data.fill_(3e38)
    state = arena.learner.optimizer_state()
    assert "non-finite" in refusal(arena.play())
    arena.learner.restore(arena.learner.weights, {})
    state = arena.learner.optimizer_state()
    with monkeypatch.context() as patch:
        patch.setattr(type(arena.learner.scorer.recipe), "_shorten", lambda *_: jolt(arena))
        assert "moved the policy by a KL" in refusal(arena.play())
    other = {name: tensor + 0.1 * (name == "output.bias") for name, tensor in actor.items()}
    arena.sampler.load(Weights(1, {"actor": ComponentWeights(other)}), [])
    assert "logged and recomputed" in refusal(arena.play())


def jolt(arena):
    arena.learner.scorer.actor.output.bias.data[:2] += 90
    return 1.0


def test_an_update_that_goes_too_far_is_shortened_and_old_steps_are_not_stale():
    arena = reach_arena(train={"target_kl": 0.01, "learning_rate": 0.05})
    old = [arena.play(), arena.play()]
    for samples in old:
        update = arena.learn(samples)
        assert set(update.fates) == {"trained"} and update.report["stop_reason"] == "shortened"
        assert 0 < update.report["kl"] <= 0.01


def test_a_pretrained_actor_is_left_alone_while_its_q_networks_are_new(tmp_path):
    network = {"network": "tests.control.users_networks:Squashing"}
    path = tmp_path / "actor.safetensors"
    safetensors.torch.save_file(reach_arena(**network).learner.scorer.actor.module.state_dict(), path)
    for settings, is_pretrained in (({}, False), ({"weights": str(path)}, True)):
        arena = reach_arena(**network, **settings)
        before = actor_of(arena)
        assert arena.learn(arena.play()).outcome == "published"
        assert same(before, actor_of(arena)) == is_pretrained


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_constant_rewards_leave_the_actor_as_it_is(reward):
    arena = reach_arena(lambda _: reward)
    before = actor_of(arena)
    assert arena.learn(arena.play()).report["gradient_steps"] == 4
    assert same(before, actor_of(arena))


def test_an_imported_actor_is_not_moved_by_new_statistics_nor_tethered_to_its_forerunner(monkeypatch):
    arena = reach_arena()
    for _ in range(3):
        arena.learn(arena.play())
    actor = actor_of(arena)
    actor["output.bias"][:2] += 1
    actor["intake.mean"] += 1  # it has learned in another part of the world
    weights = Weights(9, {"actor": ComponentWeights(actor)})
    arena.learner.restore(weights, {})
    arena.sampler.load(weights, [])
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 3))
    at_home = greedy(arena, observations)
    for _ in range(2):
        assert arena.learn(arena.play()).outcome == "published"
    assert np.allclose(greedy(arena, observations), at_home, atol=1e-5)

    monkeypatch.setattr("liveloop_policies.control.sac.update._PRETRAINED_WAIT", 0)
    agent = arena.learner.scorer.recipe.agent
    taken = []
    monkeypatch.setattr(agent, "train_actor", lambda batch, _, pulls, rate: taken.append((batch, pulls)))
    arena.learn(arena.play())
    assert len(taken) == 2
    for batch, pulls in taken:
        is_tethered = pulls > 1
        medians = (greedy(arena, batch.now["observation"].numpy()) - 3) / 2
        assert np.allclose(batch.anchors[is_tethered], medians[is_tethered], atol=1e-4)
        assert 0.97 < is_tethered.float().mean() < 1


def test_pictures_and_a_critics_own_observation_are_trained_on():
    picture = {"type": "picture", "shape": [16, 16, 3]}
    spaces = {"observation_space": picture, "critic_observation_space": picture | {"shape": [16, 16, 1]}}
    config = control_config(**SPACES | spaces, train=SAC | {"replay_ratio": 0.02})
    learner = Learner(make_scorer(config), config.train)
    rows = blank_rows(learner.scorer, 100)
    for name in ("pictures", "critic_pictures"):
        rows[name] = np.random.default_rng(0).integers(256, size=rows[name].shape)
    rows["reward"] = rows["step"] % 2
    rows["version"] = 7
    before = learner.optimizer_state() | learner.scorer.weights()["actor"].tensors
    update = learner.update([sample_of(learner.scorer, rows)])
    ControlSampler(config).load(learner.weights, update.probes)
    after = learner.optimizer_state() | learner.scorer.weights()["actor"].tensors
    convolutions = [name for name in before if name.endswith("convolutions.0.weight")]
    assert len(convolutions) == 3 and not any(torch.equal(before[own], after[own]) for own in convolutions)


def test_a_new_feature_keeps_what_the_q_networks_have_learned():
    def learner_for(**features):
        observed = {"type": "dict", "spaces": features}
        config = control_config(
            **SPACES | {"observation_space": observed}, train=SAC | {"replay_ratio": 0.04}
        )
        return Learner(make_scorer(config), config.train)

    def values(learner, observations):
        critics = learner.scorer.recipe.agent.critics
        return critics(critics.encode({"observation": observations, "pictures": None}), torch.zeros(5, 2))

    old = learner_for(joints=BOX)
    rows = blank_rows(old.scorer, 100)
    rows["version"] = 7
    rows["reward"] = 1
    old.update([sample_of(old.scorer, rows)])
    new = learner_for(grip=BOX, joints=BOX)
    base = old.scorer.base
    new.restore(new.scorer.carried(old.weights, base), new.scorer.carried_state(old.optimizer_state(), base))
    observations = torch.randn(5, 6, generator=seeded())
    assert torch.allclose(values(new, observations), values(old, observations[:, 3:]), atol=1e-5)
    rows = blank_rows(new.scorer, 100)
    rows["version"] = 7
    assert new.update([sample_of(new.scorer, rows)]).outcome == "published"


def test_a_buffer_is_a_bounded_list_of_examples():
    noise = np.random.default_rng(0)
    buffer = ReplayBuffer(max_steps=20)
    model = {}
    for number in range(400):
        key = int(noise.integers(15))
        if noise.random() < 0.2:
            buffer.remove([key])
            model.pop(key, None)
        else:
            steps = np.full(noise.integers(1, 5), number, [("number", "i8")])
            if len(model.get(key, steps)) != len(steps):
                del model[key]
            model[key] = steps["number"].tolist()
            evicted = []
            while sum(map(len, model.values())) > 20:
                evicted.append(next(iter(model)))
                del model[evicted[-1]]
            assert buffer.put(key, steps, weight=number) == evicted
        expected = [own for numbers in model.values() for own in numbers]
        assert buffer.weights.tolist() == [step[0] for step in buffer.steps.tolist()] == expected


LEARNING = {"replay_ratio": 1, "discount": 0.5}


@pytest.mark.long
def test_it_learns_from_rewards_and_not_from_constant_or_shuffled_ones():
    noise = np.random.default_rng(0)
    earlier = []

    def shuffled(reward):
        earlier.append(reward)
        return earlier[noise.integers(len(earlier))]

    errors = []
    for pay in (lambda reward: reward, lambda reward: 1.0, shuffled):
        arena = reach_arena(pay, train=LEARNING, hidden_size=32)
        while arena.steps < 1200:
            arena.learn(arena.play())
        errors.append(reach_error(arena))
    assert errors[0] < 0.25 and min(errors[1:]) > 0.6


@pytest.mark.long
def test_overrides_teach_the_action_that_was_executed():
    """Only an action within a hair of the best earns anything, which the policy would hardly find."""
    errors = []
    for is_overridden in (True, False):
        arena = reach_arena(lambda reward: float(reward > -0.02), train=LEARNING, hidden_size=32)
        scorer = arena.learner.scorer
        while arena.steps < 800:
            samples = arena.play()
            for at, sample in enumerate(samples if is_overridden else ()):
                rows = scorer.rows_of(sample.answer).copy()
                rows["overridden"][1::4] = True
                rows["executed_action"][1:] = best_action(rows["observation"][:-1])
                rows["reward"][1::4] = 1
                samples[at] = replace(sample_of(scorer, rows, f"{arena.steps}-{at}"), group=at)
            arena.learn(samples)
        errors.append(reach_error(arena))
    assert errors[0] < 0.2 and errors[1] > 0.5
