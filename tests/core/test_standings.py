"""What has become of each version, and the entry that ends a trial."""

import json
import random

import pytest

from liveloop_core.config import ReleaseConfig
from liveloop_core.redis.transaction import Change
from liveloop_core.versions import release as releases
from liveloop_core.versions.decisions import Decision, enter_ended_trial
from liveloop_core.versions.standings import (
    last_served_before,
    past_from_audit_log,
    standing_of,
    standing_with_stages,
)
from liveloop_proto.v1.version_pb2 import Manifest, Release

AUTO = ReleaseConfig()
CANARY = ReleaseConfig(mode="canary")
MANUAL = ReleaseConfig(mode="manual")


def published(count, config, release=None):
    release = release or Release()
    for _ in range(count):
        release = releases.publish(release, release.latest + 1, config)
    return release


def standings(release):
    return [standing_of(release, version) for version in range(release.latest + 1)]


def test_a_rollback_rejects_what_it_passes_and_the_candidate_but_not_what_queued():
    release = releases.promote(published(1, CANARY), 1, CANARY)
    release = releases.promote(published(1, CANARY, release), 2, CANARY)
    release = published(2, CANARY, release)
    assert standings(release) == ["served", "served", "live", "candidate", "never_served"]
    release = releases.roll_back(release, 1)
    assert standings(release) == ["served", "live", "rejected", "rejected", "never_served"]
    release = releases.collect(published(1, MANUAL, releases.pin(release, 3)), 1, ())
    assert standings(release) == ["served", "served", "not_stored", "live", "not_stored", "never_served"]
    assert not release.past.rejected


def test_a_version_that_the_history_has_no_room_for_was_still_served():
    assert set(standings(published(releases.MAX_HISTORY + 3, AUTO))[:-1]) == {"served"}


def test_a_workflows_version_goes_with_its_stages_weights():
    stages = {"still": Release(version=3, stored=[2, 3])}
    manifests = [Manifest(version=version, stages={"still": version}) for version in range(4)]
    found = [standing_with_stages(published(3, AUTO), manifest, stages) for manifest in manifests]
    assert found == ["served", "not_stored", "served", "live"]


def test_the_way_back_from_a_pin_leads_to_an_older_version():
    assert last_served_before(Release()) is None
    assert last_served_before(published(3, AUTO)) == 2
    assert last_served_before(releases.pin(published(4, AUTO), 2)) == 1


@pytest.mark.parametrize("config", [AUTO, CANARY, MANUAL], ids=lambda config: config.mode)
def test_standings_agree_with_what_was_seen_to_be_live(config):
    for seed in range(40):
        chance = random.Random(seed)
        release = Release()
        was_live = {0}
        may_be_rejected = set()
        for _ in range(30):
            before = release
            version = chance.choice([0, *release.stored])
            action = chance.choice(["publish", "publish", "promote", "pin", "resume", "roll_back"])
            if action == "publish":
                release = releases.collect(published(1, config, release), 4, ())
            elif action == "promote":
                release = releases.promote(release, version, config)
            elif action == "pin":
                release = releases.pin(release, version)
            elif action == "resume":
                release = releases.resume(release, config)
            else:
                release = releases.roll_back(release, version)
                undone = {before.trial.candidate, before.version if before.version > version else 0}
                assert {standing_of(release, own) for own in undone - {0, version}} <= {"rejected"}
                may_be_rejected |= undone | {own for own in was_live if own > version}
            was_live.add(release.version)
            may_be_rejected.discard(release.version)
            for own, standing in enumerate(standings(release)):
                assert standing != "served" or own in was_live
                assert standing != "never_served" or own not in was_live
                assert standing != "rejected" or own in may_be_rejected
            assert {*release.past.served, *release.past.rejected} <= set(release.stored)


def entries(*rows):
    return [dict(zip(("action", "version", "serving"), row, strict=True)) for row in rows]


def test_the_audit_log_tells_what_auto_served_before_a_rollback():
    release = Release(version=1, latest=4, history=[0], stored=[1, 2, 3, 4])
    past = past_from_audit_log(release, entries(("paused", None, 2), ("rolled_back", 3, 1)))
    assert (past.rejected, past.served) == ([2, 3], [])


def test_the_audit_log_tells_a_rejected_candidate_from_those_that_queued():
    release = Release(version=0, latest=6, stored=[1, 2, 3, 4, 5, 6])
    log = entries(
        ("canary_started", 1, 0),
        ("promoted", 1, 1),
        ("canary_started", 3, 1),
        ("rolled_back", 3, 1),
        ("canary_started", 5, 1),
        ("rolled_back", 1, 0),  # which did not name the canary that it ended
    )
    assert past_from_audit_log(release, log).rejected == [1, 3, 5]


def test_a_trial_that_the_settings_end_gets_an_entry():
    before = releases.begin_canary(published(1, CANARY), 0.1, 0)
    change = Change()
    enter_ended_trial(change, "p", before, published(1, CANARY, before), None)
    enter_ended_trial(change, "p", before, releases.skip(before), Decision("skipped", "canary", 1))
    assert change.is_empty
    enter_ended_trial(change, "p", before, releases.advance(before, MANUAL), None)
    (command,) = change.commands
    text = "p@1 trial ended (config): its canary ended undecided, as the release settings changed"
    assert json.loads(command[-1])["text"] == text
