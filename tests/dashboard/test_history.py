"""The points of the charts, and their intervals."""

from statistics import fmean

import numpy as np
import pytest

from liveloop_core.log.events import read_events
from liveloop_core.log.returns import enter_returns
from liveloop_core.log.updates import UpdateLog
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.reporting.history import history_point, mean_with_interval
from tests.core.helpers import POLICY, record

STUDENT = {1: 12.706, 2: 4.303, 4: 2.776, 9: 2.262, 30: 2.042}  # from a printed table


@pytest.fixture
def lease(redis):
    held = Lease(redis, POLICY)
    assert held.acquire()
    return held


def point(lease, samples=(), **report):
    log, change = UpdateLog(lease), Change()
    log.end_update(change, report, history_point(log, Batch({}, list(samples)), report))
    lease.apply(change)
    return read_events(lease.client, lease.keys.history, 1)[0]


def sample(reward, group, episode=0, turn=0, **context):
    return Sample(Answer(record(**context)), reward, group, episode, turn)


@pytest.mark.parametrize("freedom", STUDENT)
def test_the_interval_is_the_jackknifes(freedom):
    chance, units = np.random.default_rng(freedom), freedom + 1
    clusters = [chance.normal(size=chance.integers(1, 9)).tolist() for _ in range(units)]
    mean = fmean(value for own in clusters for value in own)
    without = [fmean(value for own in clusters if own is not left for value in own) for left in clusters]
    error = (freedom / units * sum((own - mean) ** 2 for own in without)) ** 0.5
    found = mean_with_interval(clusters)
    assert found["mean"] == pytest.approx(mean)
    assert [mean - found["low"], found["high"] - mean] == pytest.approx([STUDENT[freedom] * error] * 2, 0.01)


def test_the_interval_covers_the_truth_when_users_differ():
    chance, covered, covered_naively = np.random.default_rng(0), [], []
    for _ in range(2000):
        users = [chance.normal(chance.normal(), 0.3, size).tolist() for size in chance.geometric(0.2, 12)]
        found, naive = mean_with_interval(users), mean_with_interval([[one] for own in users for one in own])
        covered.append(found["low"] < 0 < found["high"])
        covered_naively.append(naive["low"] < 0 < naive["high"])
    assert 0.93 < fmean(covered) < 0.97
    assert fmean(covered_naively) < 0.7


def test_a_group_a_user_or_an_episode_is_one_unit(lease):
    linked = [sample(1, 0, user="a"), sample(0, 0, 1, user="b"), sample(1, 1, user="b")]
    # The first turn's reward includes the second's.
    turns = [sample(5, 2, turn=1, episode_id="a"), sample(7, 2, turn=0, episode_id="a")]
    found = point(lease, [*linked, *turns, sample(3, 3), sample(None, 4)], version=2, kl=0.01)
    assert found["reward"] == pytest.approx(mean_with_interval([[1, 0, 1], [7], [3]]))
    assert (found["format"], found["version"], found["kl"], found["return"]) == (1, 2, 0.01, None)


def test_too_little_or_too_much_gives_no_interval(lease):
    assert point(lease)["reward"] is None
    alone = point(lease, [sample(1, 0, user="a"), sample(0, 1, user="a")])["reward"]
    assert alone == {"mean": 0.5, "low": None, "high": None, "count": 2, "units": 1}
    assert point(lease, [sample(1e308, 0), sample(1e308, 1)])["reward"]["high"] is None


def test_each_episodes_return_is_in_one_point(lease):
    def finish(returns):
        enter_returns(lease.client, change := Change(), lease.keys, returns)
        lease.apply(change)
        return point(lease)["return"]

    assert finish([10, 20])["mean"] == 15
    assert finish([]) is None
    assert finish([1, 2, 6]) == mean_with_interval([[1], [2], [6]])
    assert finish(range(300))["count"] == 100
