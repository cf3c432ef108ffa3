"""What the click model makes of impressions whose true rates are known."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from liveloop_core.archive.examples import Example
from liveloop_core.config import RewardsConfig, parse_config
from liveloop_core.log.ids import InferenceId
from liveloop_policies.control.actor import ACTOR
from liveloop_policies.control.flat import category_hash
from liveloop_policies.control.shop.delays import Arrivals
from liveloop_policies.control.shop.fit import fit
from liveloop_policies.control.shop.impressions import are_comparable, gather, item_type, limit_users
from liveloop_policies.control.shop.model import ClickModel
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.buffer import NOBODY, ReplayBuffer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import ComponentWeights, Weights
from liveloop_proto.v1.ledger_pb2 import ReadyChoice
from liveloop_trainer.archiving.samples import sample_of
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.checks.off_policy import weigh_samples, with_little_silence
from liveloop_trainer.join.returns import position_rewards
from liveloop_trainer.learner.update import Learner
from tests.samplers import make_sampler

IDS = np.array([category_hash(name) for name in "abc"], np.float32)
NO_DELAYS = np.zeros((0, 3), np.int64)


def config_of(candidates, **more):
    table = {"kind": "control", "observation_space": {"type": "box", "shape": [1]}, "candidates": candidates}
    return parse_config({"policies": {"shelf": table | more}}).policies["shelf"]


SPACES = Spaces(config_of({"features": {"item": "category"}}))


def impressions(items, rewards, positions=0):
    """A millisecond apart. NaN is silence."""
    rows = np.zeros(len(items), item_type(SPACES))
    rows["key"] = np.random.default_rng(0).integers(1 << 48, size=len(rows))
    rows["created_ms"] = range(len(rows))
    rows["item"][:, 0] = IDS[items]
    rows["position"] = positions
    rows["is_silent"] = np.isnan(rewards)
    rows["reward"] = np.nan_to_num(rewards)
    return rows


def fitted(rows, delays=NO_DELAYS, users=None):
    """How much each item earns where the first has 1, and the fit's figures."""
    users = np.full(len(rows), NOBODY) if users is None else users
    evidence = gather(rows, limit_users(np.ones(len(rows)), users, 1), users, delays, len(rows))
    model = ClickModel(SPACES)
    for _ in range(3):
        figures = fit(model, evidence, torch.zeros(len(evidence.rows)), 0.0, 0.0, gone=0.0)
    scores, _ = model(torch.zeros(1, 1), torch.from_numpy(IDS)[None, :, None])
    return (scores[0] - scores[0, 0]).exp().tolist(), figures


def clicks(noise, chances):
    return np.where(noise.random(len(chances)) < chances, 1.0, np.nan)


def test_the_top_of_the_page_does_not_pass_for_appeal():
    noise = np.random.default_rng(0)
    items = noise.integers(3, size=6000)
    positions = np.where(noise.random(6000) < 0.7, items, noise.integers(3, size=6000))  # the worst is on top
    rewards = clicks(noise, np.array([0.4, 0.6, 0.8])[items] * np.array([1, 0.5, 0.25])[positions])
    assert np.nansum(rewards[items == 0]) > np.nansum(rewards[items == 2])
    rates, figures = fitted(impressions(items, rewards, positions))
    assert rates == pytest.approx([1, 1.5, 2], rel=0.2)
    assert figures.positions == pytest.approx([1, 0.5, 0.25], rel=0.12)


@pytest.mark.parametrize("is_timed", [True, False])
def test_an_item_whose_clicks_are_slow_is_not_taken_for_a_poor_one(is_timed):
    noise = np.random.default_rng(1)
    items = noise.integers(2, size=6000)
    delays = (np.array([30, 1000])[items] * noise.exponential(size=6000)).astype(np.int64)
    rewards = clicks(noise, np.full(6000, 0.2))
    rewards[np.arange(6000) + delays > 6000] = np.nan
    rows = impressions(items, rewards)
    known = np.stack([rows["key"], rows["created_ms"], delays], 1)[rewards == 1]
    (_, slow, _), _ = fitted(rows, known if is_timed else NO_DELAYS)
    assert 0.8 < slow < 1.25 if is_timed else slow < 0.6


def test_the_delays_allow_for_clicks_that_are_still_to_come():
    noise = np.random.default_rng(2)
    created = noise.integers(1000, size=6000)
    delays = noise.integers(800, size=6000)
    known = np.stack([created, created, delays], 1)[created + delays <= 1000]
    waits = np.array([100, 400, 700])
    assert np.mean(known[:, 2] <= 400) > 0.65
    assert Arrivals(known, 1000).share_within(waits) == pytest.approx(waits / 800, abs=0.03)


REWARDS = {
    "a rare large sale": lambda noise, items: clicks(noise, np.array([0.4, 0.1])[items]) * (1 + 9 * items),
    "complaints": lambda noise, items: -clicks(noise, np.array([0.3, 0.1])[items]),
    "both thumbs": lambda noise, items: np.where(noise.random(len(items)) < 0.3 + 0.4 * items, 1.0, -1.0),
    "stars": lambda noise, items: noise.integers(1, 5, size=len(items)) + 1.0 * items,
}


@pytest.mark.parametrize("kind", REWARDS)
def test_the_item_that_earns_more_scores_higher(kind):
    noise = np.random.default_rng(3)
    items = noise.integers(2, size=2000)
    (_, better, _), _ = fitted(impressions(items, REWARDS[kind](noise, items)))
    assert better > 1.5


def test_an_item_that_has_changed_is_scored_as_it_is_now():
    noise = np.random.default_rng(4)
    items = noise.integers(2, size=6000)
    best = np.arange(6000) > 5000
    (_, second, _), _ = fitted(impressions(items, clicks(noise, np.where(items == best, 0.3, 0.1))))
    assert second > 1.5


@pytest.mark.parametrize("reward", [np.nan, 1e9])
def test_one_user_can_neither_bury_an_item_nor_lift_it(reward):
    noise = np.random.default_rng(5)
    items = noise.integers(2, size=5000)
    rewards = clicks(noise, np.array([0.15, 0.3])[items])
    users = noise.integers(1000, size=5000)
    own = noise.random(5000) < (0.4 if np.isnan(reward) else 0.002)
    items[own], rewards[own], users[own] = np.isnan(reward), reward, 7777
    (_, better, _), _ = fitted(impressions(items, rewards), users=users)
    assert better > 1.4


def test_a_flood_neither_ages_the_others_clicks_nor_sets_the_statistics():
    rows = impressions(np.arange(4000) % 3, np.where(np.arange(4000) % 2, np.nan, 1.0))
    rows["is_silent"][1000:] = True
    rows["reward"][1000:] = 0
    users = np.minimum(np.arange(4000), 1000)
    evidence = gather(rows, limit_users(np.ones(4000), users, 1), users, NO_DELAYS, 4000)
    assert (evidence.are_typical == (evidence.rows["created_ms"] < 1000)).all()
    assert evidence.ages[evidence.are_typical].min() < 0.05 * evidence.clicks


def test_a_full_buffer_leaves_out_the_clicks_whose_misses_are_gone():
    rows = impressions([0] * 4, np.array([1, np.nan, 1, np.nan]))[[1, 2, 3, 0]]
    assert are_comparable(rows, is_full=True).tolist() == [True, True, True, False]
    assert are_comparable(rows, is_full=False).all()


def test_a_reward_on_every_impression_is_no_signal_though_some_come_late():
    delays = np.random.default_rng(6).exponential(200, 3000).astype(np.int64)
    rows = impressions(np.arange(3000) % 3, np.where(np.arange(3000) + delays <= 3000, 1.0, np.nan))
    known = np.stack([rows["key"], rows["created_ms"], delays], 1)[~rows["is_silent"]]
    assert rows["is_silent"].sum() > 150
    assert gather(rows, np.ones(3000), np.full(3000, NOBODY), known, 3000) is None


class Shelf:
    """A sampler and a learner. People like the largest first number, and look less further down."""

    def __init__(self, config, weights=None):
        self.sampler = make_sampler(config)
        self.sampler.noise.manual_seed(0)
        self.learner = Learner(make_scorer(config), config.train)
        self.learner.restore(weights or Weights(), {})
        self.noise = np.random.default_rng(0)
        self.is_list = bool(config.candidates.show)

    def serve(self, count=128):
        """The samples, and the share whose first place has the best item."""
        self.sampler.load(self.learner.weights, [])
        rows = np.zeros(count, self.sampler.row_type)
        rows["candidates"] = self.noise.normal(size=rows["candidates"].shape)
        rows["action_mask"] = True
        self.sampler.act(rows, np.zeros((count, 0), np.float32), self.learner.weights.version)
        shown = rows["action"].astype(int) - self.is_list
        are_best = shown == rows["candidates"][..., 0].argmax(1)[:, None]
        rewards = 1.0 * (are_best & (self.noise.random(shown.shape) < 0.6 ** np.arange(shown.shape[1])))
        samples = []
        for at, own in enumerate(rewards):
            record = self.sampler.lone_record(rows[at : at + 1])
            record.id = str(InferenceId("shelf"))
            samples.append(Sample(Answer(record), own.sum(), at, position_rewards=tuple(own)))
        return samples, are_best[:, 0].mean()

    def learn(self, count=128):
        result = self.learner.update(self.serve(count)[0])
        assert result.outcome == "published", result.report
        self.learner.name_version(self.learner.weights.version + 1)
        self.sampler.load(self.learner.weights, result.probes)
        return result.report


def test_a_list_is_learned_within_the_guards_and_the_gate_can_tell():
    shelf = Shelf(config_of({"features": 2, "max": 5, "show": 3}))
    logged, before = shelf.serve(256)
    reports = [shelf.learn()]
    candidate = shelf.learner.weights
    reports += [shelf.learn() for _ in range(3)]
    fresh, after = shelf.serve()
    assert before < 0.3 and after > 0.75
    assert all(0 < own["kl"] <= 0.5 and own["parity_kl"] < 1e-6 for own in reports)
    assert reports[0]["stop_reason"] == "shortened"

    weighed = weigh_samples(shelf.learner, logged, candidate, Weights(), [str(at) for at in range(256)])
    weights = np.exp([own[2] for own in weighed])
    assert weights.mean() == pytest.approx(1, abs=0.3)
    assert np.average([own[1] for own in weighed], weights=weights) > 1.3 * np.mean(
        [own[1] for own in weighed]
    )

    # A server that ranks the lower places otherwise than the trainer is found out.
    rows = shelf.sampler.all_rows([sample.answer for sample in fresh])[0].copy()
    lower = rows["distribution"] < rows["distribution"].max(1, keepdims=True)
    rows["distribution"][lower] *= 1.2
    for at, sample in enumerate(fresh):
        sample.answer.record.control.CopyFrom(shelf.sampler.pack(rows[at : at + 1]))
    assert set(shelf.learner.update(fresh).fates) == {"parity_failed"}


@pytest.mark.long
def test_what_was_learned_outlasts_its_impressions():
    shelf = Shelf(config_of({"features": 2, "max": 4}))
    for _ in range(4):
        shelf.learn()
    for _ in range(6):
        shelf.learner.keeper.traffic = ReplayBuffer(1000)
        shelf.learner.keeper.forget_names()
        samples, _ = shelf.serve(16)
        if shelf.learner.update(samples).outcome == "published":
            shelf.learner.name_version(shelf.learner.weights.version + 1)
    assert shelf.serve()[1] > 0.75


def test_an_imported_model_is_not_forgotten_for_lack_of_its_clicks():
    config = config_of({"features": 2, "max": 4})
    first = Shelf(config)
    first.learn()
    second = Shelf(config, first.learner.weights)
    second.learn(16)
    before, after = (own.learner.scorer.actor.clicks.item.weights[0, 0] for own in (first, second))
    assert before > 0.3 and float(after) == pytest.approx(float(before), rel=0.1)


def test_a_version_with_no_click_model_keeps_what_its_network_learned():
    candidates = {"features": 2, "max": 4}
    old = Shelf(config_of(candidates, hidden_size=8, train={"algorithm": "ppo"}))
    actor = old.learner.scorer.actor
    columns = old.learner.scorer.taken([sample.answer for sample in old.serve()[0]])
    actor.observe(columns)
    optimizer = torch.optim.Adam(actor.parameters(), 0.05)
    for _ in range(20):
        optimizer.zero_grad()
        scores = actor.network_scores(columns["observation"], columns["candidates"])
        torch.nn.functional.nll_loss(scores, columns["candidates"][..., 0].argmax(1)).backward()
        optimizer.step()
    old.learner.restore(Weights(6, old.learner.scorer.weights()), {})
    tensors = old.learner.weights.components[ACTOR].tensors
    stored = {name: tensor for name, tensor in tensors.items() if not name.startswith("clicks.")}
    new = Shelf(config_of(candidates, hidden_size=8), Weights(6, {ACTOR: ComponentWeights(stored)}))
    logged, before = old.serve(256)
    scores = new.learner.scorer.score([sample.answer for sample in logged])
    assert before > 0.5 and scores.behaviour_kl.max() < 1e-6
    noise = np.random.default_rng(0)
    for _ in range(3):  # of a few clicks each, which say far less than the network knows
        sent = [
            replace(own, reward=float(noise.random() < 0.03 + 0.06 * own.reward), position_rewards=())
            for own in new.serve(100)[0]
        ]
        assert new.learner.update(sent).outcome == "published"
        new.learner.name_version(new.learner.weights.version + 1)
        assert new.serve(256)[1] > before - 0.08


def test_lists_within_episodes_are_trained_by_the_policy_gradient():
    train = {"passes": 1, "minibatches": 1, "critic_epochs": 1}
    shelf = Shelf(config_of({"features": 2, "max": 4, "show": 2}, hidden_size=8, train=train))
    shelf.sampler.load(Weights(), [])
    rows = np.zeros(20, shelf.sampler.row_type)
    rows["candidates"] = shelf.noise.normal(size=rows["candidates"].shape)
    rows["action_mask"] = True
    rows["reward"] = shelf.noise.random(20)
    rows["step"] = np.arange(20) % 5
    rows["terminated"] = rows["step"] == 4
    shelf.sampler.act(rows, np.zeros((20, 0), np.float32), 0)
    records = map(shelf.sampler.segment_record, np.split(rows, 4))
    result = shelf.learner.update([Sample(Answer(own), 0.5, at) for at, own in enumerate(records)])
    assert result.outcome == "published" and result.report["grad_norms"][0] > 0
    assert not shelf.learner.scorer.actor.clicks.strength


def test_a_position_that_was_not_shown_is_neither_a_click_nor_a_miss():
    shelf = Shelf(config_of({"features": 2, "max": 5, "show": 4}))
    record = shelf.serve(1)[0][0].answer.record
    sent = position_rewards({2: {"reward": 1.0}}, frozenset({0}), RewardsConfig())
    choice = ReadyChoice(reward=4, position_rewards=sent)  # and 3 for the page as a whole
    archived = Example.of_message(Example.of_choice(choice, record, "unit").to_message())
    rows = shelf.learner.scorer.recipe.steps_of(sample_of(archived, shelf.learner.scorer))
    assert len(rows) == 4  # as before the report, so that it is changed in place
    rows = rows[are_comparable(rows, is_full=False)]
    assert rows[["position", "reward"]].tolist() == [(1, 1), (2, 2), (3, 1)]
    step = shelf.sampler.rows_in(record.control)[0]
    assert (rows["item"] == step["candidates"][step["action"][1:].astype(int) - 1]).all()

    del record.control.pieces[:]
    assert not len(shelf.learner.scorer.recipe.steps_of(Sample(Answer(record), 0.0, is_silent=True)))


def test_misses_do_not_fill_the_gate_and_one_that_is_unreadable_is_left_out():
    shelf = Shelf(config_of({"features": 2, "max": 5, "show": 2}))
    samples = [replace(own, is_silent=at >= 2) for at, own in enumerate(shelf.serve(42)[0])]
    del samples[12].answer.record.control.pieces[:]
    kept = with_little_silence(Batch({}, samples), shelf.learner.scorer)
    assert [own.group for own in kept] == [0, 1, 2, 22, 32]


def test_each_shopper_gets_what_suits_them():
    noise = np.random.default_rng(7)
    items = noise.integers(2, size=3000)
    moods = noise.choice([-1.0, 1.0], size=3000)
    rows = impressions(items, clicks(noise, np.where((moods > 0) == items, 0.4, 0.1)))
    rows["observation"][:, 0] = moods
    evidence = gather(rows, np.ones(3000), np.full(3000, NOBODY), NO_DELAYS, 3000)
    model = ClickModel(SPACES)
    model.shopper.observe(torch.from_numpy(moods)[:, None], 1.0)
    for _ in range(3):
        fit(model, evidence, torch.zeros(len(evidence.rows)), 0.0, 0.0, gone=0.0)
    scores, _ = model(torch.tensor([[-1.0], [1.0]]), torch.from_numpy(IDS[:2])[None, :, None])
    assert (scores[:, 1] - scores[:, 0]).tolist() == pytest.approx([-math.log(4), math.log(4)], abs=0.5)


def test_a_step_has_the_same_probabilities_whatever_shares_its_batch():
    actor = make_scorer(config_of({"features": 2, "max": 8, "show": 5})).actor
    actor.clicks.item.weights.normal_(generator=torch.Generator().manual_seed(0))
    for tensor, value in ((actor.clicks.item.scale, 1), (actor.clicks.strength, 1), (actor.clicks.places, 5)):
        tensor.fill_(value)
    candidates = torch.linspace(-0.2, 0.2, 16).view(1, 8, 2)

    def first_three(room):
        columns = {"observation": torch.ones(1, 1), "pictures": None, "candidates": candidates[:, :room]}
        return actor.step(columns | {"action_mask": torch.arange(room)[None] < 3}, torch.zeros(1, 0))[0][
            :, :3
        ]

    torch.testing.assert_close(first_three(3), first_three(8))


def test_a_model_goes_on_with_other_features():
    before = ClickModel(Spaces(config_of({"features": {"item": "category", "price": "number"}})))
    for tensor in (before.item.weights, before.item.mean, before.item.scale, before.output):
        tensor.normal_(generator=torch.Generator().manual_seed(0))
    features = {"age": "number", "brand": "category", "item": "category", "price": "number"}
    after = ClickModel(Spaces(config_of({"features": features})))
    after.load_state_dict(before.state_dict())
    candidates = torch.tensor([[[4.0, 77, IDS[0], 1.5], [math.nan, 0, IDS[1], math.nan]]])
    shopper = torch.ones(1, 1)
    torch.testing.assert_close(after(shopper, candidates)[0], before(shopper, candidates[..., 2:])[0])

    # A server that does not know a number yet scores as the trainer does where it is missing.
    after.item.scale[:4] = 0.5
    before.load_state_dict(after.state_dict())
    torch.testing.assert_close(
        after(shopper, candidates[:, 1:])[0], before(shopper, candidates[:, 1:, 2:])[0]
    )


@pytest.mark.parametrize(
    ("more", "algorithm"),
    [
        ({}, "clicks"),
        ({"train": {"algorithm": "ppo"}}, "ppo"),
        ({"train": {"strict_on_policy": True}}, "ppo"),
        ({"observation_space": {"type": "picture", "shape": [16, 16]}}, "ppo"),
    ],
)
def test_the_click_model_is_the_default_where_it_can_be(more, algorithm):
    assert config_of({"features": 2}, **more).train.algorithm == algorithm
