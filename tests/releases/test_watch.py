"""The watch's decisions, in short forms of `python -m benchmarks.decline`."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest

from benchmarks.decline import FALLS, HEALTHY, INVERTED, MISLED, ONSET, simulate
from liveloop_core.errors import UnknownFormat
from liveloop_core.gates.decline.samples import Observation
from liveloop_core.gates.decline.watch import Kept, Watch
from liveloop_core.versions import release as releases
from liveloop_proto.v1.version_pb2 import Release

STORED = Path(__file__).parent / "golden" / "watch.json"


def undone_within(scenario, answers, runs):
    short = replace(scenario, answers=ONSET + answers + 1)
    return sum(
        simulate(seed, short).undone_after(ONSET, scenario.start - 0.1) <= answers for seed in range(runs)
    )


def test_a_fall_of_20_points_is_undone_within_1000_answers():
    assert undone_within(FALLS["fall"], 1000, runs=20) >= 19


@pytest.mark.parametrize(
    "name", ["fall, no user", "fall, one user", "fall, taking turns", "fall, one user sends 1e12"]
)
def test_whoever_sends_the_rewards(name):
    assert undone_within(FALLS[name], 2000, runs=2) == 2


def test_a_slow_slide_is_undone():
    assert undone_within(FALLS["slide over 10,000"], 16_000, runs=1) == 1


@pytest.mark.parametrize("name", ["harder, unchanged", "harder, improving", "harder, one user accuses"])
def test_harder_traffic_is_compared_and_not_rolled_back(name):
    run = simulate(0, replace(HEALTHY[name], answers=10_000))
    assert run.comparisons and not run.rollbacks


@pytest.mark.long
def test_harder_traffic_is_rolled_back_in_few_long_runs():
    names = ("harder, unchanged", "harder, improving")
    assert sum(bool(simulate(seed, HEALTHY[name]).rollbacks) for name in names for seed in range(20)) <= 2


def test_a_model_that_learns_fast_serves_everyone():
    assert not any(
        simulate(seed, replace(HEALTHY["learning fast"], answers=3000)).compared for seed in range(5)
    )


def test_what_was_good_before_inverted_thumbs_outlasts_them():
    run = simulate(0, INVERTED)
    assert run.live[2 * ONSET - 1] < 0.1 and run.undone_after(2 * ONSET, 0.75) <= 1000
    assert min(run.live[-1000:]) > 0.75


def test_rewards_that_keep_misleading_take_ever_less_of_the_traffic():
    run = simulate(0, replace(MISLED, answers=20_000))
    gaps = [later - earlier for earlier, later in zip(run.rollbacks, run.rollbacks[1:], strict=False)]
    assert (
        len(gaps) >= 3
        and gaps == sorted(gaps)
        and fmean(quality < 0.5 for quality in run.served[-8000:]) < 0.1
    )


def test_a_rollback_by_hand_lets_go_of_newer_good_versions():
    watch = Watch(live=9, good=Kept(7, 0.8), nominee=8, breaks=[Kept(2, 0.9), Kept(5, 0.9)])
    release = watch.into(Release(version=9, head=9, stored=range(1, 10)))
    assert releases.collect(release, 1, ()).stored == [2, 5, 7, 8, 9]
    release = releases.roll_back(release, 3)
    watch.follow(release, now_ms=10)
    assert watch.observe(Observation(1.0, 0, 9, served_ms=9), 11) == [] and not watch.rewards
    watch.observe(Observation(1.0, 0, 3, served_ms=10), 11)
    assert (watch.good.version, watch.into(release).good) == (3, [2, 3])


def test_a_rollback_by_hand_to_the_live_version_ends_a_comparison_with_a_newer_one():
    release = Release(version=3, head=3, stored=[3, 7], good=[3, 7], comparison={"number": 1, "version": 7})
    assert not releases.roll_back(release, 3).HasField("comparison")


def test_a_stored_watch_takes_its_comparison_to_a_verdict():
    watch = Watch.decode(STORED.read_bytes())
    assert (watch.good, watch.comparison.version, len(watch.comparison.rewards)) == (Kept(1, 1.0), 1, 10)
    rewards = (Observation(number % 2, 0, 2 - number % 2, 0, comparison=1) for number in range(100))
    (ruling,) = (ruling for seen in rewards for ruling in watch.observe(seen, 0))
    assert (ruling.action, ruling.restores) == ("rolled_back", 1)
    assert Watch.decode(watch.encode().encode()) == watch
    with pytest.raises(UnknownFormat):
        Watch.decode(STORED.read_bytes().replace(b'"format":1', b'"format":2'))
