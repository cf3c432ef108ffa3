"""Decisions that must still be taken, and taken rightly, while something else is wrong."""

import pytest

from liveloop_core.config import ReleaseConfig, parse_config
from liveloop_core.gates.canary import experiment
from liveloop_core.gates.canary.arms import LIVE, Arm
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.log.writer import Log
from liveloop_core.redis.keys import Keys
from liveloop_core.versions import release as releases
from liveloop_proto.v1.record_pb2 import RecordBatch
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.release import holdback, moving, trials
from tests.core.helpers import record
from tests.gates.helpers import Rows
from tests.releases.bandit import (
    BANDIT,
    CANARY,
    act,
    actions,
    damage,
    decisions,
    publish,
    pull,
    until,
    wait_for_canary,
)
from tests.serving import POLICY, ok
from tests.waiting import wait_for


def change(server, **fields):
    def step(release, _):
        release.MergeFrom(Release(**fields))
        return release

    server.policy.registry.decide(step)


def test_a_broken_replica_and_an_unreadable_record_do_not_keep_a_bad_canary(serve, monkeypatch, redis):
    def fail(*_):
        raise RuntimeError("out of memory")

    broken = serve(release=CANARY)
    wait_for(lambda: redis.exists(Keys(POLICY).release_controller), "the lease")
    monkeypatch.setattr(broken.policy.sampler, "load", fail)
    sound = serve(release=CANARY)
    good = publish(sound, lean=9)
    sound.policy.registry.decide(lambda now, _: releases.promote(now, good, ReleaseConfig()))
    wait_for_canary(damaged := publish(sound, lean=-9), sound)
    redis.xadd(Keys(POLICY).records, {"batch": RecordBatch(format=99).SerializeToString()})
    undoing, _ = until(sound, "rolled_back", lambda: pull(sound))
    assert (undoing["version"], undoing["serving"]) == (damaged, good)


def test_a_candidate_that_cannot_be_loaded_is_given_time_however_old_its_trial(serve, monkeypatch):
    server, refusals = serve(release=CANARY), []
    ok(server.act("reload", version=0))
    damage(server, publish(server, lean=9))
    ok(server.act("resume"))
    wait_for(lambda: server.policy.registry.release().trial.share, "the canary")
    look = trials.Trials._refusal
    monkeypatch.setattr(trials.Trials, "_refusal", lambda *own: refusals.append(look(*own)) or refusals[-1])
    change(server, trial={"canary_ms": releases.now_ms() - 3_600_000})
    wait_for(lambda: sum(map(bool, refusals)) >= 3 or not server.status()["trial"], "three looks")
    assert server.status()["trial"] and set(pull(server)) == {0}
    monkeypatch.setattr(trials, "REFUSAL_MS", 0)
    wait_for(lambda: actions(server)[-1] == ("rolled_back", "canary", 1), "the rollback")
    assert "corrupt" in decisions(server)[-1]["reason"] and set(pull(server)) == {0}


def test_a_damaged_live_version_is_not_held_against_the_candidate(serve, monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "REFUSAL_MS", 0)
    server = serve(release={"evaluation": Rows(tmp_path, [{"observation": [0, 0, 0]}] * 5).table})
    ok(server.act("reload", version=0))
    damage(server, live := publish(server, lean=1))
    change(server, version=live)
    publish(server, lean=2)
    server.policy.registry.decide(lambda now, _: releases.resume(now, server.policy.config.release))
    wait_for(lambda: actions(server)[-1][1] == "evaluation", "the finding")
    assert actions(server)[-1] == ("skipped", "evaluation", 2)


def test_a_decline_ends_at_the_base_model_if_the_good_version_is_damaged(serve):
    server = serve(release={"holdback": {"share": 0.4}, "canary": {"min_units": 10}})
    server.wait_for_version(good := publish(server, lean=9))
    server.wait_for_version(publish(server, lean=-9))
    wait_for(lambda: good not in server.policy.versions.held(), "it to be unloaded")
    damage(server, good)
    change(server, vouched=good)
    assert until(server, "rolled_back", lambda: pull(server))[0]["serving"] == 0


def test_a_decline_gives_way_to_a_person():
    for overtaken in (Release(pinned=True), Release(rewinds=1)):
        with pytest.raises(moving.Overtaken):
            holdback._end(Release(), overtaken)


def test_the_holdback_hears_those_who_come_back(serve):
    server = serve(release={"holdback": {"share": 0.4, "period": "1ms"}, "canary": {"span": "1ms"}})
    steps = [{"episode_id": f"e{at}", "step": 0, "observation": [0, 0, 0]} for at in range(8)]
    wait_for(lambda: act(server, steps) and server.status()["holdback"]["last_period"], "a new period")


def test_traffic_from_before_the_holdback_is_not_compared_with_it():
    assert holdback._is_served(Arm(LIVE, 1).assignment(1)) is None
    assert holdback._is_served(Arm(LIVE, 1, probability=0.9).assignment(1)) is True


def test_large_entries_are_read_a_few_at_a_time_and_time_stands_where_the_log_does(redis, monkeypatch):
    monkeypatch.setattr(experiment, "_BYTES_PER_READ", 3000)
    keys, config = Keys(POLICY), parse_config({"policies": {POLICY: BANDIT}}).policies[POLICY]
    for second in range(1, 11):
        redis.xadd(keys.records, {"batch": b"\xff" * 1000}, f"{1000 * second}-0")
    reading, seconds = experiment.Experiment(redis, POLICY, "canary", config, Tally.begin(1, 0), bool), []
    while reading.look() and reading.is_behind:
        seconds.append(reading.seconds_read)
    assert seconds == [2, 5, 8]


def test_the_units_that_wait_do_not_dwindle_while_a_new_holder_reads_them_again(redis):
    config = parse_config({"policies": {POLICY: BANDIT}}).policies[POLICY]
    for _ in range(5):
        Log(redis).append([(POLICY, record())])
    tally = Tally.begin(1, 0)
    tally.waiting = 5
    reading = experiment.Experiment(redis, POLICY, "canary", config, tally, bool)
    reading.look()
    assert reading.is_behind and tally.waiting == 5


def test_a_rest_ends_with_the_setting_that_asked_for_it():
    slow = ReleaseConfig(min_interval="1d")
    resting = releases.publish(releases.publish(Release(), 1, slow), 2, slow)
    assert resting.version == releases.advance(resting, slow).version == 1
    for config in (ReleaseConfig(), ReleaseConfig(min_interval="1m")):
        assert releases.advance(resting, config).version == 2


def test_promoting_what_was_rolled_back_takes_the_trainer_along():
    config = ReleaseConfig()
    undone = releases.roll_back(releases.publish(releases.publish(Release(), 1, config), 2, config), 1)
    promoted = releases.advance(releases.promote(undone, 2, config), config)
    assert (promoted.version, promoted.head) == (2, 2)
