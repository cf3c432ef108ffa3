"""Spaces, their encoders and their distributions, with no server."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence, Tuple
from torch.distributions import Categorical, Normal, kl_divergence

from liveloop_core.errors import ConfigError
from liveloop_core.versions.registry import Registry
from liveloop_policies.control.continuing import as_it_goes_on
from liveloop_policies.control.distributions import actions_for
from liveloop_policies.control.encoders import buckets_of
from liveloop_policies.control.flat import Category, Flat, Number, category_hash
from liveloop_policies.control.intake import Intake
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_trainer.learner.update import Learner
from tests.control.arena import BOX, control_config
from tests.core.helpers import POLICY
from tests.samplers import make_sampler

TWO = {"type": "discrete", "n": 2}
MIXED = {
    "type": "tuple",
    "parts": [
        {"type": "box", "shape": [2], "low": -1, "high": 3},
        {"type": "discrete", "n": 3, "start": -1},
        {"type": "dict", "spaces": {"force": {"type": "box", "shape": [1]}, "grip": TWO}},
    ],
}


def picture(*shape):
    return Box(0, 255, shape, np.uint8)


def intake_of(space, outputs=4):
    torch.manual_seed(0)
    return Intake(Flat(space, "space", takes_pictures=True).leaves, outputs)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"observation_space": {"type": "picture", "shape": [8, 8, 3]}}, "sides of 16 to 1024"),
        ({"observation_space": {"type": "picture", "shape": [1024, 1024, 3]}}, "1048576 bytes"),
        ({"observation_space": {"type": "picture", "shape": [99, 128, 100]}}, "at most 64 channels"),
        ({"observation_space": {"type": "tuple"}}, "a tuple needs parts"),
        ({"observation_space": {"type": "category", "shape": [2, 2]}}, "is one number"),
        ({"observation_space": {"type": "multi_discrete", "nvec": [2], "start": [1, 1]}}, "as long as nvec"),
        ({"observation_space": BOX | {"buckets": 64}}, "a box takes no buckets"),
        (
            {"observation_space": {"type": "tuple", "parts": [{"type": "category", "buckets": 2**20}] * 3}},
            "in all",
        ),
        ({"observation_space": "category", "network": "decision_transformer"}, "observes no picture"),
        ({"action_space": {"type": "picture", "shape": [16, 16]}}, "whole numbers cannot be"),
        ({"action_space": None, "candidates": {"features": 2, "max": 4, "show": 5}}, "not be above max"),
        ({"action_space": None, "candidates": {"features": {"a": MIXED}}}, "cannot be a tuple"),
        ({"action_space": None, "candidates": {"features": {"a": "text"}}}, "'number' or 'category'"),
    ],
)
def test_a_space_that_cannot_be_served_names_its_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        Spaces(control_config(**{"observation_space": BOX, "action_space": TWO} | settings))


def test_a_part_of_an_unknown_kind_is_named():
    with pytest.raises(ConfigError, match=r"space\.a\.1 is a Sequence"):
        Flat(Dict(a=Tuple([Discrete(2), Sequence(Discrete(2))])), "space")


def test_spaces_that_were_served_before_are_described_as_they_were():
    """Stored versions hold a hash of this."""
    seen = {"type": "dict", "spaces": {"b": TWO, "a": BOX}}
    spaces = Spaces(control_config(observation_space=seen, candidates={"features": 4, "max": 5}))
    observation = [[("a",), (3,), (), ()], [("b",), (), (2,), (0,)]]
    assert spaces.describe() == [observation, [], [[(), (), (5,), (0,)]], (5, 4), [], []]


@pytest.mark.parametrize(
    ("space", "axis"),
    [
        (picture(64, 64, 3), 0),
        (picture(3, 64, 64), 1),
        (picture(84, 84), 0),
        (picture(4, 84, 84), 1),
        (picture(4, 32, 48, 3), 1),
        (picture(4, 3, 32, 48), 2),
        (picture(128), None),
        (picture(7, 7, 3), None),
        (Box(0, 1, (32, 32), np.uint8), None),
        (Box(0, 255, (32, 32), np.float32), None),
    ],
)
def test_what_counts_as_a_picture(space, axis):
    (leaf,) = Flat(space, "space", takes_pictures=True).leaves
    assert (leaf.kind, leaf.height_axis) == (("numbers", 0) if axis is None else ("picture", axis))


def test_a_picture_reads_the_same_in_every_layout_and_every_pixel_counts():
    frames = torch.randint(
        256, (2, 2, 17, 22, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    first = frames.permute(0, 1, 4, 2, 3)
    layouts = [frames, first, first.flatten(1, 2), frames.permute(0, 2, 3, 1, 4).flatten(3)]
    none = torch.zeros(2, 0)
    outputs = [intake_of(picture(*own.shape[1:]))(none, own.flatten(1)) for own in layouts]
    assert all(torch.equal(own, outputs[0]) for own in outputs)

    intake = intake_of(picture(17, 22))
    with_one_pixel = intake(torch.zeros(17 * 22, 0), 255 * torch.eye(17 * 22, dtype=torch.uint8))
    blank = intake(none[:1], torch.zeros(1, 17 * 22, dtype=torch.uint8))
    assert (with_one_pixel - blank).abs().amax(1).min() > 1e-4


def test_a_critics_rate_leaves_a_pictures_features_alive():
    intake = intake_of(picture(64, 64), outputs=64)
    pictures = torch.randint(256, (8, 64 * 64), dtype=torch.uint8)
    optimizer = torch.optim.Adam(intake.parameters(), 5e-3)
    for _ in range(10):
        optimizer.zero_grad()
        intake(torch.zeros(8, 0), pictures).tanh()[:, ::2].sum().backward()
        optimizer.step()
    assert intake(torch.zeros(8, 0), pictures).abs().mean() < 1


def test_a_hash_never_changes_and_two_buckets_tell_a_catalogue_apart():
    assert [category_hash(own) for own in ("sku-1", 42, "42")] == [11037648, 10727509, 10727509]
    hashes = torch.tensor([float(category_hash(f"sku-{at}")) for at in range(2000)]).unique()
    buckets = buckets_of(hashes, 8192)
    assert len(buckets.unique(dim=0)) == len(hashes) > len(buckets[:, 0].unique())
    assert 0 <= buckets.min() < buckets.max() < 8192


def test_an_unseen_id_reads_as_a_missing_one_and_a_seen_one_is_learned():
    intake = intake_of(Dict(item=Category(), tags=Category((2,))))
    seen, unseen = (float(category_hash(own)) for own in ("seen", "unseen"))
    rows = torch.tensor([[seen, 0, 0], [unseen, 0, 0], [0, seen, unseen], [0, 0, 0]])
    intake(rows[:1]).sum().backward()
    torch.optim.SGD(intake.parameters(), 0.1).step()
    learned, *others = intake(rows)
    assert not torch.allclose(learned, others[0])
    assert all(torch.equal(own, others[0]) for own in others)


def test_a_feature_keeps_its_tensors_names_whatever_is_beside_it():
    alone = intake_of(Dict(item=Category())).encoders.state_dict()
    among = intake_of(Dict(brand=Category(), age=Number(), item=Category())).encoders.state_dict()
    assert alone.keys() < among.keys()


def test_statistics_pass_over_gaps_and_moving_them_changes_no_output():
    intake = intake_of(Dict(a=Number(), b=Number()))
    noise = np.random.default_rng(0)

    def batch(mean):
        rows = noise.normal(mean, [1, 300], (200, 2))
        return torch.tensor(np.where(noise.random(rows.shape) < 0.3, np.nan, rows), dtype=torch.float32)

    first = batch([5, 0])
    first[:, 1] = math.nan  # nobody sends it yet
    assert intake.observe(first)
    assert intake.mean[0].item() == pytest.approx(np.nanmean(first[:, 0]), abs=1e-4)
    assert intake.spread[0].item() == pytest.approx(np.nanstd(first[:, 0]), abs=1e-4)
    torch.nn.init.normal_(intake.missing)
    second = batch([6, 9000])
    before = intake(second)
    assert not intake.observe(second)
    assert torch.allclose(intake(second), before, atol=1e-5)
    assert intake.mean[1].item() == pytest.approx(np.nanmean(second[:, 1]), rel=1e-5)
    assert intake.spread[1].item() == pytest.approx(np.nanstd(second[:, 1]), rel=1e-4)
    at_the_mean = intake(intake.mean[None])
    assert not torch.allclose(intake(torch.full((1, 2), math.nan)), at_the_mean)


def test_a_gap_in_a_box_reads_as_the_mean_and_spoils_no_gradient():
    intake = intake_of(Tuple([Box(-1, 1, (2,)), MultiBinary(1)]))
    intake.observe(torch.tensor([[1.0, 10, 0], [3, 30, 1]]))
    outputs = intake(torch.tensor([[1, math.nan, 1], [1, 20, 1]]))
    outputs.sum().backward()
    assert torch.equal(*outputs) and intake.linear.weight.grad.isfinite().all()


def test_a_mixed_action_has_the_probabilities_of_its_parts():
    spaces = Spaces(control_config(observation_space=BOX, action_space=MIXED))
    actions = actions_for(spaces)
    noise = torch.Generator().manual_seed(0)
    mask = torch.tensor([True, False, True, True, True])
    first, second = (actions(torch.randn(50, 8, generator=noise), mask).detach() for _ in range(2))

    def parts(parameters):
        turn, grip, mean, log_spread = parameters.split([3, 2, 3, 3], 1)
        return Categorical(logits=turn), Categorical(logits=grip), Normal(mean, log_spread.exp())

    def total(values):
        return values[0] + values[1] + values[2].sum(1)

    drawn = actions.draw(first, noise)
    taken = (drawn[:, 2], drawn[:, 4], drawn[:, [0, 1, 3]])
    logprobs = [own.log_prob(value) for own, value in zip(parts(first), taken, strict=True)]
    assert torch.allclose(actions.logprob(first, drawn), total(logprobs), atol=1e-5)
    assert torch.allclose(actions.entropy(first), total([own.entropy() for own in parts(first)]), atol=1e-5)
    divergences = list(map(kl_divergence, parts(first), parts(second)))
    assert torch.allclose(actions.kl(first, second), total(divergences), atol=1e-4)
    given = spaces.plain_actions(spaces.as_actions(actions.bounded(drawn).numpy()))
    assert {turn for _, turn, _ in given} == {-1, 1}
    assert all(
        spaces.action.space.contains((np.float32(a), b, c | {"force": np.float32(c["force"])}))
        for a, b, c in given
    )


@pytest.mark.long
@pytest.mark.parametrize("reads", ["observation_space", "critic_observation_space"])
def test_the_critic_learns_a_value_that_only_a_picture_shows(reads):
    spaces = {"observation_space": BOX, "action_space": TWO, reads: {"type": "picture", "shape": [32, 32]}}
    config = control_config(**spaces, train={"discount": 0.0, "passes": 1})
    sampler = make_sampler(config)
    sampler.load(Weights(), [])
    sampler.noise.manual_seed(0)
    noise = np.random.default_rng(0)
    samples = []
    for episode in range(64):
        rows = np.zeros(17, sampler.row_type)
        rows["step"] = range(len(rows))
        rows["action_mask"] = True
        frames = noise.integers(64, size=(len(rows), 32, 32))
        heights = noise.integers(28, size=len(rows))
        for frame, height in zip(frames, heights, strict=True):
            frame[height : height + 4, 12:20] = 255
        rows["pictures" if reads == "observation_space" else "critic_pictures"] = frames.reshape(
            len(rows), -1
        )
        rows["reward"][1:] = heights[:-1]
        sampler.act(rows, np.zeros((len(rows), 0), np.float32), 0)
        record = sampler.segment_record(rows)
        record.context.episode_id = str(episode)
        samples.append(Sample(Answer(record), rows["reward"][1:].mean(), episode))
    update = Learner(make_scorer(config), config.train).update(samples)
    assert update.report["critic"]["explained_variance"] > 0.8


class Camera(gymnasium.Env):
    observation_space = picture(16, 16)
    action_space = Discrete(2)


def test_a_policy_that_was_served_with_a_picture_as_numbers_goes_on_so(redis, store):
    config = control_config(env=f"{__name__}:SpacesCamera-v0", hidden_size=4)
    earlier = make_sampler(
        control_config(env=config.env, hidden_size=4, observation_space={"type": "box", "shape": [16, 16]})
    )
    assert earlier.spaces.describe()[0] == [[(), (16, 16), (), ()]]
    earlier.base.ClearField("spaces")  # that release stored only their hash
    Registry(redis, store, POLICY).open(earlier.base, earlier.components)

    today = make_sampler(as_it_goes_on(POLICY, config, store))
    assert today.base.hashes == earlier.base.hashes and today.row_type == earlier.row_type
    torch.testing.assert_close(today.base_tensors("actor"), earlier.base_tensors("actor"), rtol=0, atol=0)
    assert make_sampler(as_it_goes_on("another", config, store)).spaces.picture_bytes == 16 * 16


gymnasium.register("SpacesCamera-v0", Camera)
