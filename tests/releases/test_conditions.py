"""An action names what its author saw, and a rollback can be made to stay."""

import pytest

from liveloop_core.config import ReleaseConfig
from liveloop_core.privacy.unlearning import _note
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.versions import release as releases
from liveloop_core.versions.decisions import all_decisions
from liveloop_proto.v1.version_pb2 import Release
from tests.diffusion.test_workflows import STAGES
from tests.releases.bandit import CANARY, actions, damage, decisions, publish, pull, wait_for_canary, watch
from tests.releases.unchanged import publish_unchanged
from tests.serving import POLICY, ok, refusal
from tests.waiting import wait_for


def standings(server):
    return [own["standing"] for own in server.versions()]


def overtake(monkeypatch, policy, step, look=lambda: None):
    """Has another's write land between the next decision's read and its own write."""
    registry = policy.registry
    try_replace = registry.try_replace

    def late(release, change):
        monkeypatch.setattr(registry, "try_replace", try_replace)
        look()
        registry.decide(lambda now, _: step(now))
        return try_replace(release, change)

    monkeypatch.setattr(registry, "try_replace", late)


def test_an_action_on_what_is_no_longer_there_changes_nothing(serve):
    server = serve(release=CANARY)
    ok(server.act("promote", version=publish_unchanged(server.policy)))
    wait_for_canary(publish_unchanged(server.policy), server)
    ok(server.act("rollback", to=1, if_live=1, if_candidate=2))
    wait_for_canary(publish_unchanged(server.policy), server)
    before = server.policy.registry.release(), decisions(server)
    stale = {
        "the candidate has changed from version 2 to version 3": {"if_candidate": 2},
        "the candidate has changed from none to version 3": {"if_candidate": 0},
        "the live version has changed from 0 to 1": {"if_live": 0},
        "the pin has been lifted": {"if_pinned": True},
    }
    named = {"promote": {"version": 2}, "reload": {"version": 2}, "rollback": {"to": 2}}
    for action, body in [*named.items(), ("promote", {}), ("rollback", {}), ("resume", {})]:
        for words, condition in stale.items():
            error = refusal(server.act(action, **body, **condition), 409)
            assert (error["code"], [error["param"]]) == ("release_changed", list(condition))
            assert words in error["message"]
    for action, body in named.items():
        error = refusal(server.act(action, **body, if_standing="candidate"), 409)
        assert "version 2 has gone from 'candidate' to 'rejected'" in error["message"]
    assert refusal(server.act("promote", if_standing="fine"), 400)["param"] == "if_standing"
    assert (server.policy.registry.release(), decisions(server)) == before
    assert server.policy.versions.live == 1 and set(pull(server)) <= {1, 3}


@pytest.mark.parametrize("action", ["promote", "reload", "rollback"])
def test_an_action_that_is_overtaken_at_its_write_serves_no_request(serve, monkeypatch, action):
    server = serve()
    server.wait_for_version(publish_unchanged(server.policy, 3))
    served = []
    overtake(
        monkeypatch, server.policy, lambda now: releases.pin(now, 2), lambda: served.extend(pull(server, 4))
    )
    body = {"to" if action == "rollback" else "version": 1}
    error = refusal(server.act(action, **body, if_pinned=False), 409)
    assert "serving has been pinned to version 2" in error["message"]
    assert set(served) == {3} and decisions(server) == []
    wait_for(lambda: server.policy.versions.held() == [2], "the replica to hold only what is released")


def test_a_replica_with_room_for_one_version_swaps_back(start_server, monkeypatch):
    server = start_server(train={"lora_rank": 0})
    server.wait_for_version(publish_unchanged(server.policy, 2))
    overtake(monkeypatch, server.policy, lambda now: releases.pin(now, 2))
    refusal(server.act("rollback", to=1, if_pinned=False), 409)
    assert server.policy.versions.held() == [2]


def test_a_resume_that_is_overtaken_lifts_neither_pin_nor_pause(serve, monkeypatch):
    server = serve()
    publish_unchanged(server.policy, 3)
    ok(server.act("reload", version=1))
    ok(server.act("pause"))
    overtake(monkeypatch, server.policy, lambda now: releases.pin(now, 2))
    refusal(server.act("resume", if_pinned=True, if_live=1), 409)
    release = server.policy.registry.release()
    assert (release.version, release.pinned, release.paused) == (2, True, True)

    damage(server, publish(server, lean=1))
    assert refusal(server.act("resume", if_live=2), 409)["code"] == "bad_version"
    release = server.policy.registry.release()
    assert (release.version, release.pinned, release.paused) == (2, True, False)


def test_under_auto_a_rollback_reaches_its_version_and_stays_only_if_it_pins(serve, monkeypatch):
    server = serve()
    publish_unchanged(server.policy, 2)
    assert not ok(server.act("rollback"))["pinned"]
    server.wait_for_version(publish_unchanged(server.policy, 2))

    written = []
    mirror = server.policy.registry.mirror
    registry = server.policy.registry
    monkeypatch.setattr(registry, "mirror", lambda: written.append(registry.release()) or mirror())
    reply = ok(server.act("rollback", to=1, pin=True, if_standing="served", if_pinned=False))
    assert (reply["version"], reply["pinned"]) == (1, True)
    assert {(own.version, own.head, own.pinned) for own in written if own.rewinds == 2} == {(1, 1, True)}
    assert (
        decisions(server)[-1]["text"] == "tiny@4 rolled back (admin): serving was pinned to version 1 with it"
    )
    publish_unchanged(server.policy)
    assert standings(server) == ["served", "live", "rejected", "rejected", "rejected", "never_served"]
    assert server.status()["previous_version"] == 0 and set(pull(server)) == {1}
    assert ok(server.act("resume", if_pinned=True, if_live=1))["version"] == 5


def test_whatever_ends_a_canary_leaves_an_entry_about_it(serve):
    server = serve(release=CANARY)
    ok(server.act("promote", version=publish_unchanged(server.policy)))
    endings = [
        ("rollback", {}, "serving was rolled back to version 0"),
        ("promote", {"version": 1}, "version 1 was promoted"),
        ("reload", {"version": 4}, "version 4 was pinned"),
    ]
    for action, body, cause in endings:
        candidate = publish_unchanged(server.policy)
        wait_for_canary(candidate, server)
        ok(server.act(action, **body))
        text = f"tiny@{candidate} trial ended (admin): its canary ended undecided, as {cause}"
        assert decisions(server)[-1]["text"] == text
    assert [version for action, _, version in actions(server) if action == "trial_ended"] == [2, 3, 4]


def test_a_withdrawal_that_ends_a_trial_says_so_of_the_candidate(redis):
    before = Release(version=1, head=3, stored=[1, 2, 3], trial={"number": 1, "candidate": 2, "share": 0.1})
    change = Change()
    _note(change, POLICY, before, releases.withdraw(before, [2, 3], 1, ReleaseConfig(**CANARY)), [2, 3])
    apply(redis, Keys(POLICY), [change])
    _, ending = all_decisions(redis, POLICY)
    assert ending["text"] == "tiny@2 trial ended (admin): its canary ended undecided, as it was withdrawn"


def test_a_version_that_a_pinning_rollback_has_undone_is_not_the_last_good_one(serve):
    server = serve()
    server.wait_for_version(publish_unchanged(server.policy))
    wait_for(lambda: pull(server) and watch(server)["good_version"] == 1, "a good version")
    ok(server.act("rollback", to=0, pin=True))
    assert watch(server)["good_version"] is None


def test_a_release_that_was_stored_without_standings_gets_them_at_the_next_start(serve):
    server = serve()
    publish_unchanged(server.policy, 3)
    ok(server.act("rollback", to=1, pin=True))
    publish_unchanged(server.policy)
    server.policy.registry.decide(lambda now, _: now.ClearField("past") or now)
    assert "rejected" not in standings(server)
    assert standings(serve()) == ["served", "live", "rejected", "rejected", "never_served"]


@pytest.mark.long
def test_a_workflow_is_refused_before_any_stage_moves_and_pins_them_all(serve_workflow):
    server = serve_workflow()
    stages = server.policy.stages.values()

    def state():
        return [(own.registry.release().version, own.registry.release().pinned) for own in stages]

    for number, stage in enumerate(stages, 1):
        publish_unchanged(stage)
        server.wait_for_version(number)
    refusal(server.act("rollback", to=1, pin=True, if_live=1), 409)
    assert refusal(server.act("rollback", stage="still", if_live=2), 400)["param"] == "stage"
    assert state() == [(1, False), (1, False)]

    assert ok(server.act("rollback", to=1, pin=True, if_live=2))["pinned"]
    for stage in stages:
        publish_unchanged(stage)
    refusal(server.act("resume", if_pinned=True, if_live=2), 409)
    assert state() == [(1, True), (0, True)] and server.status()["version"] == 1

    assert not ok(server.act("resume", if_pinned=True, if_live=1))["pinned"]
    assert state() == [(2, False), (2, False)]
    assert server.versions()[-1]["stage_versions"] == dict.fromkeys(STAGES, 2)
    assert actions(server) == [("rolled_back", "admin", 2), ("resumed", "admin", None)]


def test_the_audit_log_is_paged_backwards(serve):
    server = serve()
    for _ in range(5):
        ok(server.act("pause"))
    log = decisions(server)

    def older(**query):
        return server.http.get(f"/admin/policies/{POLICY}/decisions", params=query)

    assert ok(older(before=log[3]["id"], limit=2))["decisions"] == log[1:3]
    assert ok(older(before=log[0]["id"]))["decisions"] == ok(older(before="0"))["decisions"] == []
    assert refusal(older(before="soon"), 400)["param"] == "before"
