"""The interval against the base model, and which rewards it rests on."""

import json
import math
import random
from dataclasses import replace
from itertools import count
from statistics import fmean, median, variance

import numpy as np
import pytest

from benchmarks.verdict import SCENARIOS, forecasts, simulate
from liveloop_core.gates.decline.samples import Observation
from liveloop_core.gates.lift.before_and_after import Errors, measure
from liveloop_core.gates.lift.earnings import MAX_REWARDS, Earnings
from liveloop_proto.v1.version_pb2 import Manifest

_clock = count(1)


def earn(earnings, version, liked, how_many, group=None):
    """Thumbs that are up at even intervals, from everybody or from one user."""
    for at in range(how_many):
        reward = float(int((at + 1) * liked) - int(at * liked))
        time_ms = next(_clock)
        earnings.add(Observation(reward, time_ms % 31 if group is None else group, version, time_ms))
    return earnings


def test_the_interval_is_an_ordinary_one_widened_for_each_filling_of_the_pool():
    chance = random.Random(0)
    sides = [[chance.choice([1, 2, 3, 4, 5]) for _ in range(size)] for size in (40, 150)]
    earnings = Earnings()
    for version, rewards in enumerate(sides):
        for reward in rewards:
            earnings.add(Observation(reward, 0, version, 0))
    pooled = sum(variance(side) * (len(side) - 1) for side in sides) / 188
    base, live = (math.sqrt(max(pooled, variance(side)) / len(side) + (4 / len(side)) ** 2) for side in sides)
    fillings = 1 + sum(2 / (seen + 0.5) for seen in range(20, 150))
    radius = 2.2414 * math.hypot(base, live) + math.sqrt(2 * math.log(fillings)) * live  # from a table
    difference = fmean(sides[1]) - fmean(sides[0])
    expected = (difference, difference - radius, difference + radius)
    assert measure(earnings, 1, {}).interval == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("of_base", [36, 200, 2000])
def test_with_normal_errors_it_holds_through_a_hundred_thousand_rewards(of_base):
    """At 5% a run, more than 67 of 1,000 has a chance of 1%."""
    chance = np.random.default_rng(of_base)
    seen = np.concatenate([np.arange(20, 400, 4), np.arange(400, 4000, 20), np.arange(4000, 100_000, 100)])
    pooled = np.maximum(np.minimum(seen, MAX_REWARDS) // 2, np.minimum(seen, 64))
    ends = np.union1d(seen, seen - pooled)
    sums = (chance.standard_normal((1000, len(ends))) * np.diff(ends, prepend=0) ** 0.5).cumsum(axis=1)
    means = (sums[:, ends.searchsorted(seen)] - sums[:, ends.searchsorted(seen - pooled)]) / pooled
    errors = abs(means - chance.standard_normal((1000, 1)) / of_base**0.5)
    radii = list(map(Errors(1 / of_base, 1, 0).radius, pooled, seen))
    assert (errors > radii).any(axis=1).sum() <= 67


def test_a_pool_that_has_slid_for_long_has_a_wider_interval():
    earnings = earn(earn(Earnings(), 0, 0.5, 200), 1, 0.5, MAX_REWARDS)
    before = measure(earnings, 1, {}).interval
    assert measure(earn(earnings, 1, 0.5, 2 * MAX_REWARDS), 1, {}).interval.high > before.high + 0.001


@pytest.mark.parametrize("of_base", [3, 6, 19])
def test_a_few_thumbs_of_the_base_model_give_an_interval_that_covers_whatever_they_were(of_base):
    """By the binomial law, and not by sampling."""
    found = [
        measure(earn(earn(earn(Earnings(), 0, 1, ups), 0, 0, of_base - ups), 1, 0.9, 300), 1, {}).interval
        for ups in range(of_base + 1)
    ]
    for liked in np.linspace(0, 1, 41):
        missing = (ups for ups, own in enumerate(found) if not own.low <= 0.9 - liked <= own.high)
        chances = (math.comb(of_base, ups) * liked**ups * (1 - liked) ** (of_base - ups) for ups in missing)
        assert sum(chances) < 0.025
    assert of_base == 3 or found[0].low > 0


def runs_of(name, runs, **changes):
    return [list(simulate(seed, replace(SCENARIOS[name], **changes))) for seed in range(runs)]


def test_looking_again_and_again_seldom_finds_a_difference_that_is_not_there():
    """At 5% a run, more than 7 of 60 has a chance of 1%. The usual interval fails that."""
    runs = runs_of("no change", 60, look_every=20)

    def is_significant(lift):
        error = math.hypot(*(math.sqrt(side.squares) / side.count for side in (lift.recent, lift.base)))
        return abs(lift.recent.mean - lift.base.mean) > 1.96 * error

    assert sum(any(look.tells for look in looks) for looks in runs) <= 7
    assert sum(any(is_significant(look.lift) for look in looks) for looks in runs) > 7


def test_a_few_hundred_thumbs_show_a_large_gain():
    runs = runs_of("0.4 to 0.8 in 8 versions", 20, look_every=100)
    assert sum(looks[-1].tells and looks[-1].lift.interval.low > 0 for looks in runs) >= 17


@pytest.mark.long
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_interval_covers_the_truth_at_every_look(name):
    """At 5% a run, more than 11 of 100 has a chance of 0.5%."""
    assert sum(any(look.misses for look in looks) for looks in runs_of(name, 100)) <= 11


@pytest.mark.parametrize("versions", [1, 1000])
def test_where_the_difference_holds_it_takes_as_many_more_as_was_said(versions):
    earnings = earn(Earnings(), 0, 0.5, 200)
    said = None
    for at in range(2000):
        live = 1 + min(at // 32, versions - 1)
        earnings.add(Observation(float(at % 8 in (0, 2, 3, 5, 6)), at % 31, live, 0))
        if at >= 95 and at % 8 == 7:
            lift = measure(earnings, live, {})
            said = said or lift.more
            if lift.interval.low > 0:
                break
    assert at - 95 == pytest.approx(said, rel=0.15)


@pytest.mark.long
def test_on_noisy_thumbs_the_forecast_is_within_a_factor_of_two_in_the_median():
    runs = runs_of("0.5 to 0.65 at once, 200 of base", 100)
    pairs = list(filter(None, (forecasts(looks, 100) for looks in runs)))
    assert len(pairs) > 30
    assert 0.5 < median(took / said if took else math.inf for said, took in pairs) < 2


def test_a_difference_that_the_base_model_is_too_uncertain_for_has_no_forecast():
    lift = measure(earn(earn(Earnings(), 0, 0.5, 36), 1, 0.6, 300), 1, {})
    assert lift.more is None and 0.1 < lift.resolution < 0.25


def test_the_newer_half_is_pooled_in_whole_versions():
    earnings = earn(Earnings(), 0, 0.5, 40)
    for version in range(1, 10):
        earn(earnings, version, 0.5, 32)
    lift = measure(earnings, 10, {})
    assert (lift.versions, lift.recent.count) == ((5, 9), 160)


def test_a_collapse_is_not_hidden_by_the_good_rewards_before_it():
    earnings = earn(earn(Earnings(), 0, 0.5, 100), 1, 0.9, 1500)
    assert measure(earnings, 1, {}).interval.low > 0
    lift = measure(earn(earnings, 2, 0.1, 80), 2, {})
    assert lift.versions == (2, 2) and lift.interval.high < 0


def test_only_the_live_versions_own_line_counts():
    earnings = earn(Earnings(), 0, 0.5, 40)
    for version, liked in {1: 0.9, 2: 0.1, 3: 0.1, 4: 0.9}.items():
        earn(earnings, version, liked, 30)
    imported = Manifest(version=5, parent=4, report=json.dumps({"outcome": "imported"}))
    parents = {1: 0, 2: 1, 3: 2, 4: 1}
    earnings.follow([*(Manifest(version=own, parent=parent) for own, parent in parents.items()), imported])
    found = {live: measure(earnings, live, {}).recent for live in (1, 3, 4, 5)}
    assert {live: side.count for live, side in found.items()} == {1: 30, 3: 90, 4: 60, 5: 0}
    assert found[4].mean == pytest.approx(0.9)


def test_one_user_does_not_make_the_verdict_of_a_crowd():
    earnings = earn(Earnings(), 0, 0.5, 62)
    for _ in range(3):
        earn(earn(earnings, 1, 0.5, 32), 1, 1.0, 1000, group=31)
    lift = measure(earnings, 1, {})
    assert lift.interval.low < 0 < lift.interval.high and lift.left_out > 0.9


def test_one_users_taste_is_not_held_against_a_crowds():
    lift = measure(earn(earn(Earnings(), 0, 0.1, 100, group=31), 1, 0.8, 300), 1, {})
    assert lift.interval.low < 0 and lift.base.count < 20


def test_a_lone_user_gets_a_verdict_and_a_second_who_saw_only_one_side_does_not_sway_it():
    earnings = earn(earn(Earnings(), 0, 0.5, 60, group=1), 1, 0.5, 60, group=1)
    assert measure(earnings, 1, {}).users == 1
    assert measure(earn(earnings, 1, 0.6, 200, group=2), 1, {}).interval.difference == 0


def test_one_huge_reward_neither_makes_nor_hides_a_verdict():
    earnings = earn(earn(Earnings(), 0, 0.3, 60), 1, 0.8, 200)
    earnings.add(Observation(1e12, 3, 0, 0))
    assert measure(earnings, 1, {}).interval.low > 0


def test_a_change_is_named_until_both_sides_have_been_measured_since():
    earnings = earn(Earnings(), 0, 0.2, 60)
    changed = {"system_prompt": next(_clock)}
    assert measure(earn(earnings, 1, 0.8, 100), 1, changed).changed == ["system_prompt"]
    lift = measure(earn(earnings, 0, 0.8, 50), 1, changed)
    assert lift.changed == [] and lift.interval.difference == pytest.approx(0)


def test_rewards_of_another_meaning_are_not_compared():
    earnings = earn(Earnings(), 0, 0.2, 60)
    changed = dict.fromkeys(("config", "rewards"), next(_clock))
    assert measure(earn(earnings, 1, 0.8, 100), 1, changed).base.count == 0


def test_the_base_models_thumbs_outlast_a_spell_of_one_sided_feedback_and_any_number_of_others():
    earnings = earn(Earnings(), 0, 0.9, 50)
    earnings.measure_anew(0.0, [])
    assert not earnings.base.rewards
    earnings.measure_anew(None, [])
    earn(earnings, 1, 0.5, MAX_REWARDS + 100)
    assert (len(earnings.base.rewards), len(earnings.trained.rows())) == (50, MAX_REWARDS)
