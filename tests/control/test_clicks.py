"""The bandit of docs/shop.md, as it stands, with feedback of one side alone."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from liveloop_core.config import parse_config
from liveloop_core.log.ids import InferenceId
from liveloop_core.versions.registry import Registry
from liveloop_policies.control.steps import lone_record
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import Weights
from liveloop_trainer.batching import impressions
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.loop import TrainingLoop
from liveloop_trainer.steps.batches import StepBatches
from tests.core.helpers import POLICY, record, reward
from tests.samplers import make_sampler
from tests.trainer.joining import AnyScorer, clock_ahead
from tests.trainer.sites import Site

PAGE = (Path(__file__).parents[2] / "docs/shop.md").read_text()
RECIPE = re.search(r"## One item\s+```toml\n(.*?)```", PAGE, re.DOTALL)[1]


def shares_right(redis, store, feedback, is_greedy=False, waves=4, steps=96):
    """In each wave. The best of four items is the one whose first feature is largest."""
    config = parse_config(tomllib.loads(RECIPE)).policies["shelf"]
    site = Site(redis)
    sampler = make_sampler(config)
    sampler.noise.manual_seed(0)
    sampler.load(Weights(), [])
    registry = Registry(redis, store, POLICY)
    registry.open(sampler.base, sampler.components)
    learner = Learner(make_scorer(config), config.train)
    loop = TrainingLoop(learner, registry, site.lease, config)
    noise = np.random.default_rng(0)
    shares = []
    for _ in range(waves):
        rows = np.zeros(steps, sampler.row_type)
        rows["observation"] = noise.normal(size=(steps, 8))
        rows["candidates"][:, :4] = noise.normal(size=(steps, 4, 4))
        rows["action_mask"][:, :4] = True
        rows["deterministic"] = is_greedy
        acted = sampler.act(rows, np.zeros((steps, 0), np.float32), learner.weights.version)
        records = [lone_record(rows[at : at + 1]) for at in range(steps)]
        for made in records:
            made.id = str(InferenceId(POLICY))
        are_right = acted.actions[:, 0] == rows["candidates"][:, :4, 0].argmax(1)
        shares.append(fmean(are_right))
        site.wave(records, [feedback(is_right, noise) for is_right in are_right])
        site.wait(6)
        with clock_ahead(site.ahead):
            while not site.is_idle(site.ahead) or not site.ready():
                loop._intake.join_once()
            assert loop.step()
        sampler.load(learner.weights, [])
    print(np.round(shares, 2), site.ledger.books().inferences)
    return shares, learner.weights.version


FEEDBACK = {
    "clicks": lambda is_right, _: 1 if is_right else None,
    "complaints": lambda is_right, _: None if is_right else -1,
    "clicks at random": lambda _, noise: 1 if noise.random() < 0.4 else None,
    "a constant": lambda *_: 1,
}


@pytest.mark.parametrize(
    ("kind", "is_greedy"),
    [
        ("clicks", False),
        pytest.param("complaints", False, marks=pytest.mark.long),
        pytest.param("clicks", True, marks=pytest.mark.long),
    ],
)
def test_it_learns_from_one_side_alone(redis, store, kind, is_greedy):
    shares, _ = shares_right(redis, store, FEEDBACK[kind], is_greedy)
    assert shares[0] < 0.45 and fmean(shares[-2:]) > 0.65


@pytest.mark.long
def test_it_learns_nothing_from_clicks_at_random(redis, store):
    shares, _ = shares_right(redis, store, FEEDBACK["clicks at random"])
    assert fmean(shares[-2:]) < 0.45


def test_a_click_on_every_item_moves_nothing(redis, store):
    _, version = shares_right(redis, store, FEEDBACK["a constant"], waves=3, steps=32)
    assert version == 0


@pytest.mark.parametrize(
    ("algorithm", "values", "waves", "is_due"),
    [
        ("ppo", [1, None] * 8, 4, True),
        ("ppo", [1, None] * 8, 3, False),
        ("ppo", [1] * 8, 4, False),
        ("clicks", [1, None] * 8, 1, True),
        ("clicks", [1, None] * 7, 1, False),
    ],
)
def test_enough_clicks_are_a_batch_before_max_wait(redis, algorithm, values, waves, is_due):
    config = parse_config(tomllib.loads(f"{RECIPE}train.algorithm = '{algorithm}'")).policies["shelf"]
    site = Site(redis)
    site.waves(4, values)
    site.drain()
    site.waves(waves, values)
    site.run(after=site.ahead)
    batches = StepBatches(site.lease, POLICY, config, config.segmentation, AnyScorer(), lambda _: True)
    with clock_ahead(2):
        assert bool(batches.next()) == is_due


def shop(redis):
    config = parse_config(tomllib.loads(RECIPE)).policies["shelf"]
    site = Site(redis)
    site.batches = StepBatches(site.lease, POLICY, config, config.segmentation, AnyScorer(), lambda _: True)
    return site


def test_every_impression_is_taken_once_with_its_age_and_a_late_click_follows_it(redis, monkeypatch):
    monkeypatch.setattr(impressions, "MAX_IMPRESSIONS", 30)
    site = shop(redis)
    sales = [12.5, 40, None, None, None] * 4
    shown = site.wave([record() for _ in sales], sales) + site.wave([record() for _ in sales], sales)
    unsold = [made for made, value in zip(shown, sales * 2, strict=True) if value is None]
    site.wait(2)
    batch = site.draw()
    silent = [sample for sample in batch.samples if sample.is_silent]
    assert [sample.answer.record.id for sample in silent] == [made.id for made in unsold]
    assert {sample.reward for sample in silent} == {0}
    assert {sample.waited_ms for sample in batch.queued} == {1000}
    assert silent[0].waited_ms - silent[-1].waited_ms == 11_000
    assert site.commit(batch)

    site.wait(20)
    site.send(*(reward(made, 5) for made in unsold[-8:]))
    site.wait(2)
    assert [(own.is_silent, own.waited_ms) for own in site.draw().samples] == [(False, 23_000)] * 8


def test_a_click_that_is_taken_back_leaves_the_model_at_once(redis):
    site = shop(redis)
    replaced, *_ = site.waves(2, [1, 1, None] * 4)
    site.wait(2)
    assert site.commit(site.draw())
    report = reward(replaced, 0)
    report.slots[0].replaced = True
    site.wait(1)
    site.send(report)
    site.wait(100)
    (sample,) = site.draw().queued  # though it is alone
    assert sample.answer.record.id == replaced.id

    config = parse_config(tomllib.loads(RECIPE)).policies["shelf"]
    sampler = make_sampler(config)
    rows = np.zeros(1, sampler.row_type)
    rows["action_mask"] = True
    step = replace(sample, answer=Answer(lone_record(rows)))
    keeper = Learner(make_scorer(config), config.train).keeper
    keeper.add_fresh([replace(step, reward=1.0, revised=None)])
    assert len(keeper.traffic) == 1
    keeper.add_fresh([step])
    assert len(keeper.traffic) == 0


def test_where_misses_are_sent_silence_is_left_out(redis):
    site = shop(redis)
    site.waves(2, [1, 0, None] * 8)
    site.wait(2)
    assert not any(sample.is_silent for sample in site.draw().samples)
