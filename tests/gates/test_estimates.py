"""The estimator and the gates' rule, on tasks whose true values are known."""

from collections import Counter

import numpy as np
import pytest

from liveloop_core.config import OffPolicyConfig
from liveloop_core.errors import UnknownFormat
from liveloop_core.gates.gating import Interval, judge_difference, student_quantile
from liveloop_core.gates.importance import Weighed, estimate
from liveloop_core.gates.off_policy import add_samples, judge_estimate, judge_off_policy, samples_weighed
from liveloop_core.redis.transaction import apply
from liveloop_core.units import now_ms
from liveloop_proto.v1.version_pb2 import Trial
from tests.core.helpers import KEYS, POLICY
from tests.gates.known_task import Task, covers

RUNS = 1000  # a rate of 95% is then measured to ±1.4 points


def test_the_quantiles_are_those_of_the_tables():
    table = {1: 12.7062, 2: 4.3027, 5: 2.5706, 30: 2.0423, 1000: 1.9623}
    assert {freedom: student_quantile(freedom) for freedom in table} == pytest.approx(table, abs=1e-4)


def test_the_jackknife_equals_leaving_out_each_user_in_turn():
    task = Task()
    samples = task.log(np.random.default_rng(0), 300, task.version(0.5), task.version(), task.version(-0.2))

    def values(kept):
        _, rewards, *logs = np.array(kept).T[:4]
        candidate, live = (np.average(rewards, weights=np.exp(own)) for own in logs)
        return candidate, live, candidate - live, np.exp(logs[0]).mean()

    users = {sample.unit for sample in samples}
    left_out = np.array([values([sample for sample in samples if sample.unit != user]) for user in users])
    errors, found = left_out.std(0) * (len(users) - 1) ** 0.5, estimate(samples)
    intervals = found.candidate, found.live, found.difference, found.mean_weight
    assert [interval.mean for interval in intervals] == pytest.approx(values(samples))
    quantiles = np.array([student_quantile(freedom) for freedom in range(2, len(users))])
    for interval, error in zip(intervals, errors, strict=True):
        assert np.isclose(quantiles * error, interval.high - interval.mean).any()
    weights = np.exp([sample.candidate for sample in samples])
    assert found.ess == pytest.approx(len(samples) / (1 + weights.var() / weights.mean() ** 2))


@pytest.mark.parametrize(("shift", "age"), [(0.6, 0.0), (-0.3, 0.2)])
def test_the_intervals_cover_the_true_values_at_their_stated_rate(shift, age):
    """With an `age`, the log is of a version that is neither of the two."""
    noise, hits = np.random.default_rng(0), []
    for seed in range(RUNS):
        task = Task(seed)
        candidate, live = task.version(shift), task.version()
        found = estimate(task.log(noise, 500, candidate, live, task.version(-age, gain=0)))
        value, gain = task.value(candidate), task.value(candidate) - task.value(live)
        hits.append((covers(found.candidate, value), covers(found.difference, gain)))
    assert all(0.936 <= rate <= 0.98 for rate in np.mean(hits, 0))  # the difference's errs on the wide side


def test_they_would_not_if_users_were_ignored():
    task, noise, hits = Task(), np.random.default_rng(0), []
    for _ in range(200):
        samples = task.log(noise, 500, task.version(0.2), task.version())
        found = estimate([sample._replace(unit=at) for at, sample in enumerate(samples)])
        hits.append(covers(found.candidate, task.value(task.version(0.2))))
    assert np.mean(hits) < 0.8


@pytest.mark.parametrize(("rows", "margin"), [(5, 0.02), (20, 0.02), (100, 0.02), (100, 0.0)])
def test_an_equal_candidate_is_seldom_rolled_back(rows, margin):
    differences = np.random.default_rng(0).choice([-1, 0, 1], (2 * RUNS, rows), p=[0.1, 0.8, 0.1])
    actions = Counter(judge_difference(Interval.of_mean(own), margin, {}).action for own in differences)
    assert actions["rollback"] <= 0.03 * len(differences) and actions["pass"] >= 0.5 * len(differences)


def test_one_that_is_ten_points_worse_on_a_hundred_rows_seldom_passes():
    differences = np.random.default_rng(0).choice([-1, 0, 1], (RUNS, 100), p=[0.15, 0.8, 0.05])
    actions = Counter(judge_difference(Interval.of_mean(own), 0.02, {}).action for own in differences)
    assert actions["pass"] <= 0.06 * RUNS and actions["rollback"] >= 0.35 * RUNS


def even(count=500, **fields):
    return [Weighed(at, at % 2, 0.0, 0.0)._replace(**fields) for at in range(count)]


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (even(499), "weighed 499 of 500 samples in 1d"),
        ([*even(), Weighed(0, 1, 900.0, 0)], "weigh as much as 1.0, and min_ess is 100"),
        ([*even(), Weighed(0, 1, 0, 900.0)], "min_ess"),
        (even(unit=7), "as much as 1.0 users"),
        (even() + even(unit=7), "as much as 4.0 users"),
        (even(candidate_inside=-1.0, live_inside=-0.3), "moved 0.5 of its probability"),
        (even(candidate=-2.3), "at least 0.9 of its probability is on answers unlike"),
        (even(candidate=-1e30), "at least 1 of its probability"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_little_evidence_is_an_answer(samples, cause):
    finding = judge_estimate(estimate(samples), OffPolicyConfig(on_too_little="rollback"))
    assert finding.action == "rollback" and finding.evidence["too_little"] and cause in finding.reason
    assert "nan" not in repr(finding.evidence) and "inf" not in repr(finding.evidence)


def test_what_the_live_version_has_outside_the_support_too_is_not_held_against_the_candidate():
    finding = judge_estimate(estimate(even(candidate_inside=-9.0, live_inside=-9.0)), OffPolicyConfig())
    assert finding.action == "pass" and finding.evidence["outside_support"] > 0.99


def test_the_evidence_belongs_to_one_trial(redis):
    config = OffPolicyConfig(samples=40, min_ess=10)
    first, second = (Trial(number=number, began_ms=now_ms()) for number in (1, 2))

    def add(trial, samples):
        apply(redis, KEYS, [add_samples(KEYS, trial, config, samples_weighed(redis, KEYS, trial), samples)])
        return judge_off_policy(redis, POLICY, trial, config)

    assert add(first, even(30)) is None
    assert add(first, even(30)).evidence["samples"] == 60
    assert judge_off_policy(redis, POLICY, second, config) is None
    assert judge_off_policy(redis, POLICY, Trial(number=2), config).evidence["samples"] == 0
    finding = add(second, even(40, reward=3.0))
    assert (finding.action, finding.evidence["samples"]) == ("pass", 40)
    assert finding.evidence["candidate"] == {"mean": 3, "low": 3, "high": 3}
    assert redis.pttl(KEYS.estimate) > config.timeout * 1000
    redis.hset(KEYS.estimate, "format", 99)
    with pytest.raises(UnknownFormat):
        judge_off_policy(redis, POLICY, second, config)
