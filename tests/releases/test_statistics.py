"""The sequential test, against direct sums and in simulation."""

import math
import random
from collections import Counter
from statistics import fmean, variance

import pytest

from benchmarks.canary import simulate
from liveloop_core.config import CanaryConfig, ReleaseConfig
from liveloop_core.errors import UnknownFormat
from liveloop_core.gates.canary.arms import Split
from liveloop_core.gates.canary.sequential import Moments, compare
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.gates.canary.verdicts import judge_canary, judge_holdback, seconds_to_verdict


def moments(values):
    found = Moments()
    for value in values:
        found.add(value)
    return found


def tally_of(units, treated, control, seed=0):
    """Each arm's metrics are drawn by a function. A unit comes every second."""
    tally, chance = Tally.begin(1, 0), random.Random(seed)
    for at in range(units):
        tally.add(bool(at % 2), 1000 * at, (treated if at % 2 else control)(chance))
    return tally


def coin(reward, **others):
    return lambda chance: {
        name: float(chance.random() < p) for name, p in ({"reward": reward} | others).items()
    }


def test_the_intervals_edge_is_where_the_mixtures_likelihood_ratio_reaches_one_over_alpha():
    chance = random.Random(0)
    first, second = ([chance.gauss(5, 2) for _ in range(count)] for count in (300, 300))
    found = compare(moments(first), moments(second), 0.05)
    assert found.difference == pytest.approx(fmean(first) - fmean(second))
    doubt = (max(first + second) - min(first + second)) / 300
    z = (found.high - found.difference) / math.sqrt(variance(first) / 300 + variance(second) / 300 + doubt**2)
    # The integral over the drift, which has a normal prior of precision 50, for 150 units.
    drifts = [at / 2000 for at in range(-4000, 4000)]
    ratio = (
        sum(math.exp(drift * z * math.sqrt(150) - 150 * drift**2 / 2 - 50 * drift**2 / 2) for drift in drifts)
        * math.sqrt(50 / 2 / math.pi)
        / 2000
    )
    assert ratio == pytest.approx(20, rel=1e-6)


def test_an_equal_candidate_is_seldom_called_though_a_plain_test_calls_it_often():
    results = [simulate(seed, 0.0, 600, CanaryConfig(share=0.5, margin=0)) for seed in range(20)]
    assert sum(result.verdict != "undecided" for result in results) <= 1
    assert sum(result.naive_call for result in results) >= 10


def test_a_candidate_that_is_ten_points_worse_is_stopped():
    verdicts = Counter(simulate(seed, -0.1, 5000, CanaryConfig(share=0.5)).verdict for seed in range(8))
    assert verdicts == {"worse": 8}


@pytest.mark.parametrize("draw", [lambda c: float(c.random() < 0.02), lambda c: c.lognormvariate(0, 2)])
def test_rare_and_heavy_tailed_rewards_do_not_fool_it(draw):
    calls = 0
    for seed in range(100):
        chance, arms = random.Random(seed), (Moments(), Moments())
        for at in range(2000):
            arms[at % 10 == 0].add(draw(chance))
            if (
                at % 10 == 0
                and arms[1].count >= 50
                and not (found := compare(*arms, 0.05)).low < 0 < found.high
            ):
                calls += 1
                break
    assert calls <= 5


def test_a_run_of_perfect_rewards_is_not_proof_at_once():
    config = CanaryConfig()
    assert judge_canary(tally_of(100, coin(1), coin(1)), config, 0) is None
    assert judge_canary(tally_of(400, coin(1), coin(1)), config, 0).name == "no_worse"


@pytest.mark.parametrize(
    ("guards", "treated", "name"),
    [
        ({}, {"feedback_rate": 0.3}, "feedback_rate"),
        ({}, {"errors": 0.3}, "errors"),
        ({"length": {"max_rise": 0.1}}, {"length": 0.9}, "length"),
        ({"safe": {"max_drop": 0}}, {"rewards.safe": 0.5}, "safe"),
    ],
)
def test_a_guard_vetoes_a_better_reward(guards, treated, name):
    usual = {"feedback_rate": 0.8, "errors": 0, "length": 0.4, "rewards.safe": 0.9}
    config = CanaryConfig(guards=guards)
    assert judge_canary(tally_of(600, coin(0.9, **usual), coin(0.5, **usual)), config, 0).name == "better"
    verdict = judge_canary(tally_of(600, coin(0.9, **usual | treated), coin(0.5, **usual)), config, 0)
    assert (verdict.name, verdict.action) == ("vetoed", "rollback") and repr(name) in verdict.reason


def test_a_guard_in_doubt_delays_the_promotion():
    tally = tally_of(200, coin(0.9, errors=0.04), coin(0.3, errors=0))
    assert tally.treated["errors"].mean > 0.01 and judge_canary(tally, CanaryConfig(), 0) is None


def test_a_guard_in_doubt_holds_with_few_units_and_past_the_time_out():
    config = CanaryConfig(guards={"safe": {"max_drop": 0.1}}, on_timeout="promote")
    tally = tally_of(200, coin(0.9), coin(0.3))
    assert judge_canary(tally, config, 0).name == "better"
    for is_treated in (True, False) * 20:
        tally.add(is_treated, 0, {"rewards.safe": float(not is_treated)})
    assert judge_canary(tally, config, 0) is None
    verdict = judge_canary(tally, config, config.timeout)
    assert verdict.action == "skip" and "'safe'" in verdict.reason


@pytest.mark.parametrize(
    ("setting", "action"), [("skip", "skip"), ("promote", "pass"), ("rollback", "rollback")]
)
def test_the_time_out_takes_its_action(setting, action):
    config, tally = CanaryConfig(timeout="1h", on_timeout=setting), tally_of(20, coin(0.5), coin(0.5))
    assert judge_canary(tally, config, 3599) is None
    assert judge_canary(tally, config, 3600)[:2] == ("timed_out", action)


def test_the_estimate_of_the_time_left_is_about_right():
    config = CanaryConfig(margin=0.1)

    def steady(units):
        rewards = iter([0, 0, 1, 1] * units)
        return tally_of(units, *[lambda _: {"reward": next(rewards)}] * 2)

    decided = next(units for units in range(200, 9000, 40) if judge_canary(steady(units), config, 0))
    assert 200 + seconds_to_verdict(steady(200), config) == pytest.approx(decided, rel=0.1)
    assert seconds_to_verdict(steady(2), config) is None
    assert seconds_to_verdict(steady(200), CanaryConfig(margin=0)) is None


def test_a_holdbacks_period_ends_on_evidence():
    config, day = ReleaseConfig(), 86400
    assert judge_holdback(tally_of(600, coin(0.3), coin(0.6)), config, 0).name == "worse"
    assert judge_holdback(good := tally_of(600, coin(0.8), coin(0.5)), config, day - 1) is None
    assert judge_holdback(good, config, day).name == "no_worse"
    even = tally_of(600, coin(0.5), coin(0.5))
    assert judge_holdback(even, config, 9 * day) is None
    even.repeats = 601
    assert judge_holdback(even, config, 6 * day) is None
    assert judge_holdback(even, config, 7 * day).name == "timed_out"
    assert judge_holdback(tally_of(4000, coin(0.49), coin(0.5)), config, 0).name == "timed_out"


def test_arms_have_their_shares_and_each_trial_draws_anew():
    def arms(trial):
        split = Split("p", holdback=0.2, trial=trial, candidate=7, share=0.1)
        return [split.assign(f"user:{at}", 3) for at in range(10_000)]

    first, second = arms(1), arms(2)
    assert first == arms(1)
    for arm, count in Counter(first).items():
        assert count / 10_000 == pytest.approx(arm.probability, abs=0.015)
        assert arm.version == {"holdback": 0, "canary": 7, "live": 3}[arm.name]
    pairs = Counter((one.name, other.name) for one, other in zip(first, second, strict=True))
    assert pairs["holdback", "holdback"] == sum(arm.name == "holdback" for arm in first)
    assert pairs["canary", "canary"] < 200


def test_a_tally_is_stored_whole():
    tally = tally_of(20, coin(0.5, errors=0.1), coin(0.5))
    assert Tally.decode(tally.encode().encode()) == tally
    with pytest.raises(UnknownFormat):
        Tally.decode(b'{"format": 2}')
