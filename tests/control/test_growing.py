"""A policy whose features, `max` or `show` have changed goes on from what it has stored."""

import numpy as np
import pytest
import torch

from liveloop_core.config import ControlConfig
from liveloop_core.errors import ConfigError
from liveloop_core.versions.registry import Registry
from liveloop_policies.control.carrying import carry_moments
from liveloop_policies.control.continuing import as_it_goes_on
from liveloop_policies.control.lineage import digest_of
from liveloop_policies.control.recovering import recover_spaces
from liveloop_policies.control.sampler import ControlSampler
from liveloop_policies.control.scorer import ControlScorer
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import ComponentWeights, Weights, write_component
from liveloop_proto.v1.record_pb2 import Column, ControlInput, Record
from liveloop_proto.v1.version_pb2 import Manifest
from tests.core.helpers import POLICY
from tests.serving import ok


def box(size):
    return {"type": "box", "shape": [size]}


def table(**spaces):
    return {"type": "dict", "spaces": spaces}


def bandit(observation=None, features=2, most=6, show=None, **more):
    candidates = {"features": features, "max": most} | ({"show": show} if show else {})
    keys = {"observation_space": observation or box(3), "candidates": candidates, "hidden_size": 8}
    return ControlConfig.model_validate({"kind": "control", "train": {"algorithm": "ppo"}} | keys | more)


GEAR = {"type": "discrete", "n": 3}
CAMERA = {"type": "picture", "shape": [16, 16]}
NAMED = {"price": "number", "item": {"type": "category", "buckets": 16}}
CHANGES = {
    "more room": (bandit(), bandit(most=500)),
    "less room": (bandit(), bandit(most=2)),
    "more numbers": (bandit(), bandit(box(5), features=4)),
    "names": (bandit(), bandit(table(unnamed=box(3), age="number", gear=GEAR), {"unnamed": box(2)} | NAMED)),
    "a name that sorts first": (
        bandit(table(b=box(2), gear=GEAR), NAMED),
        bandit(table(a=box(2), b=box(3), c=GEAR, gear=GEAR), NAMED | {"age": "number", "brand": "category"}),
    ),
    "a list": (bandit(), bandit(show=3)),
    "a list of one": (bandit(), bandit(show=1)),
    "a shorter list": (bandit(show=3), bandit(show=2)),
    "no list": (bandit(show=3), bandit()),
    "a camera's company": (bandit(CAMERA), bandit(table(unnamed=CAMERA, age="number"), features=3, show=2)),
    "memory": (bandit(network="lstm"), bandit(box(4), network="lstm")),
}


@pytest.fixture
def changed(redis, store):
    """The config as a server gets it, in a store whose version 0 was made for another."""

    def changed(before, after):
        sampler = ControlSampler(before)
        Registry(redis, store, POLICY).open(sampler.base, sampler.components)
        return as_it_goes_on(POLICY, after, store)

    return changed


def shaken(blueprint):
    noise = torch.Generator().manual_seed(0)

    def shake(name, tensor):
        if not tensor.is_floating_point() or name.startswith("clicks."):
            return tensor
        is_positive = name.endswith(("count", "spread", "scale"))
        return tensor + 0.3 * (torch.rand if is_positive else torch.randn)(tensor.shape, generator=noise)

    tensors = {part: blueprint.base_tensors(part).items() for part in blueprint.components}
    return Weights(
        1, {part: ComponentWeights({n: shake(n, t) for n, t in own}) for part, own in tensors.items()}
    )


def served(sampler, weights, rows=None):
    """Lone steps with 5, 3 and 4 candidates, as they are logged."""
    if rows is None:
        noise = np.random.default_rng(0)
        rows = np.zeros(3, sampler.row_type)
        pictures = rows["pictures"] if sampler.spaces.picture_bytes else None
        sampler.spaces.observation.fill_randomly(rows["observation"], pictures, noise)
        sampler.spaces.candidate.fill_randomly(rows["candidates"], None, noise)
        rows["action_mask"] = np.arange(rows["action_mask"].shape[1]) < np.array([[5], [3], [4]])
    sampler.load(weights, [])
    sampler.act(rows, np.zeros((len(rows), sampler.state_size), np.float32), weights.version)
    return rows, [Answer(sampler.lone_record(rows[at : at + 1])) for at in range(len(rows))]


def logprobs(scorer, weights, answers):
    scorer.load(weights)
    assert [scorer.fault(answer) for answer in answers] == [None] * len(answers)
    with torch.no_grad():
        return scorer.score(answers).logprobs.numpy()


@pytest.mark.parametrize("change", CHANGES)
def test_old_versions_give_old_steps_the_probability_that_was_logged(changed, change):
    before, after = CHANGES[change]
    old, new = ControlSampler(before), ControlScorer(changed(before, after))
    assert new.base.hashes == old.base.hashes  # by which the registry and callers' states know the policy
    for weights in (Weights(), shaken(old)):
        rows, answers = served(old, weights)
        carried = new.carried(weights, old.base)
        assert logprobs(new, carried, answers) == pytest.approx(rows["logprob"], abs=1e-5)
        critic = carried.components.get("critic")
        if critic:
            values = new.value_function(answers, torch.zeros(0))(critic.tensors).detach().numpy()
            assert values == pytest.approx(rows["value"], abs=1e-5)


@pytest.mark.parametrize("change", ["more numbers", "names", "a name that sorts first", "a list"])
def test_a_replica_with_the_earlier_config_serves_a_later_version_as_the_trainer_scores_it(changed, change):
    before, after = CHANGES[change]
    trainer, replica = ControlScorer(changed(before, after)), ControlSampler(before)
    weights = shaken(trainer)
    rows, answers = served(replica, replica.carried(weights, trainer.base))
    assert logprobs(trainer, weights, answers) == pytest.approx(rows["logprob"], abs=1e-5)
    assert replica.can_reproduce(trainer.base) == (change == "a list")


def test_such_a_replica_serves_a_later_version_by_its_number_too(serve, store):
    before, after = CHANGES["names"]
    server = serve(action_space=None, **before.model_dump(exclude_unset=True, exclude={"kind"}))
    name = server.policy.name
    trainer = ControlScorer(as_it_goes_on(name, after, store))
    trainer.load(shaken(trainer))
    components = {"actor": write_component(store, name, 1, trainer.weights()["actor"])}
    manifest = Manifest(version=1, base=trainer.base, components=components, probes=trainer.probes())

    def add(release, change):
        server.policy.registry.add(change, manifest)
        release.latest = 1
        release.stored.append(1)
        return release

    server.policy.registry.decide(add)
    step = {"observation": [1, 0, 1], "candidates": [[1, 0], [0, 1]]}
    (reply,) = ok(server.http.post(f"/v1/policies/{name}@1/act", json={"steps": [step]}))["steps"]
    assert reply["policy_version"] == 1


def test_a_trainer_with_the_earlier_config_scores_the_steps_of_a_later_replica(changed):
    before, after = CHANGES["names"]
    trainer, replica = ControlScorer(before), ControlSampler(changed(before, after))
    weights = shaken(trainer)
    rows, answers = served(replica, replica.carried(weights, trainer.base))
    assert logprobs(trainer, weights, answers) == pytest.approx(rows["logprob"], abs=1e-5)


def test_rows_of_two_layouts_are_read_together_in_their_order(changed):
    before, after = CHANGES["more numbers"]
    old, new = ControlSampler(before), ControlSampler(changed(before, after))
    (old_rows, old_answers), (new_rows, new_answers) = served(old, Weights()), served(new, Weights())
    rows, counts = new.all_rows([new_answers[1], old_answers[0], new_answers[2]])
    assert counts == [1, 1, 1] and rows["candidates"].shape == (3, 5, 4)
    np.testing.assert_array_equal(rows["observation"][::2], new_rows["observation"][1:])
    np.testing.assert_array_equal(rows["observation"][1], [*old_rows["observation"][0], np.nan, np.nan])
    assert rows["action_mask"].sum(1).tolist() == [3, 5, 4]


def test_adams_moments_follow_their_weights(changed):
    before, after = CHANGES["a name that sorts first"]
    old, new = ControlScorer(before), ControlScorer(changed(before, after))
    state = {"other": torch.ones(2)}
    for name, weight in old.actor.named_parameters():
        state |= {f"{name}:step": torch.tensor(7.0), f"{name}:exp_avg_sq": torch.rand(weight.shape) + 1}
    carried = carry_moments(state, "", new.actor, old.actor)
    shapes = {name: weight.shape for name, weight in new.actor.named_parameters()}
    for key in state.keys() - {"other"}:
        name, _, part = key.rpartition(":")
        assert carried[key].shape == (() if part == "step" else shapes[name]) and (carried[key] > 0).all()
    key = "body.intake.linear.weight:exp_avg_sq"  # a, b and then the choices c and gear
    assert torch.equal(carried[key][:, [2, 3, 8, 9, 10]], state[key]) and "other" in carried


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        (bandit(), bandit(box(2)), r"observation_space was numbers of the shape \[3\], and is now .* \[2\]"),
        (bandit(), bandit(features=NAMED), "candidates.features was .* under the name `unnamed`"),
        (bandit(features=NAMED), bandit(features={"price": "number"}), "candidates.features.item is gone"),
        (bandit(GEAR), bandit(GEAR | {"n": 4}), r"was discrete with \[3\] values, and is now .* \[4\]"),
        (bandit({"type": "number", "shape": [3]}), bandit(), r"was optional numbers .* is now numbers"),
        (bandit(), bandit({"type": "number", "shape": [3]}), r"was numbers .* is now optional numbers"),
        (bandit(), bandit(candidates=None, action_space=GEAR), "it chose among candidates"),
        (bandit(), bandit(critic_observation_space=box(2)), "it had no critic_observation_space"),
        (
            bandit(table(a=box(1))),
            bandit(table(a=box(1), camera=CAMERA)),
            "observation_space.camera is a picture",
        ),
    ],
)
def test_a_change_that_cannot_be_carried_is_named(changed, before, after, complaint):
    with pytest.raises(ConfigError, match=f"cannot keep what it has learned: .*{complaint}.*a new name"):
        changed(before, after)


@pytest.mark.parametrize("has_probes", [True, False])
def test_spaces_are_recovered_from_their_hash(has_probes):
    before = bandit(table(b=box(2), gear=GEAR), most=37)
    after = bandit(table(a=box(1), b=box(3), gear=GEAR, tag="category"), {"unnamed": box(2)} | NAMED)
    digest = digest_of(Spaces(before).describe())
    columns = [Column(name="observation", shape=[3]), Column(name="candidates", shape=[37, 2])]
    probes = [Record(control=ControlInput(columns=columns))] * has_probes
    assert recover_spaces(after, digest, probes).spaces(after).describe() == Spaces(before).describe()
    assert not has_probes or recover_spaces(bandit(), digest, probes) is None


def test_so_is_the_room_for_candidates_beside_an_environments_observation():
    before, after = (bandit(most=most, env="CartPole-v1", observation_space=None) for most in (5, 99))
    digest = digest_of(Spaces(before).describe())
    assert recover_spaces(after, digest, []).candidates == before.candidates


def test_the_default_batch_shrinks_for_large_pictures(store):
    def batch_size(side, **train):
        camera = {"type": "picture", "shape": [side, side, 3]}
        config = bandit(camera, candidates=None, action_space=GEAR, train=train)
        return as_it_goes_on(POLICY, config, store).train.batch_size

    assert (batch_size(512), batch_size(512, batch_size=999)) == (341, 999) and batch_size(64) > 999
