"""Canaries on real servers, with nobody acting."""

import math

import pytest

from liveloop import Client
from tests import serving
from tests.control.live import training
from tests.releases.bandit import act, actions, decisions, play, publish, pull, until, wait_for_canary
from tests.serving import POLICY, ok
from tests.waiting import wait_for

TRAIN = {"batch_size": 128, "learning_rate": 0.02, "max_wait": "1h"}


def assert_within_share(versions, candidate, share):
    count = len(versions)
    assert 0 < versions.count(candidate) <= share * count + 3 * math.sqrt(share * (1 - share) * count)


def test_a_better_version_is_promoted_and_a_damaged_one_is_undone_without_the_trainer(serve):
    release = {"mode": "canary", "canary": {"share": 0.25, "min_units": 20, "margin": 0}}
    server, other = (serve(release=release, train=TRAIN) for _ in range(2))
    with training(server):
        promotion, _ = until(server, "promoted", lambda: pull(server, rewarded_at=other))
        wait_for(lambda: server.status()["backlog"]["ready"] < 128, "the trainer")
    assert (promotion["by"], promotion["evidence"]["verdict"]) == ("canary", "better")
    assert promotion["evidence"]["metrics"]["reward"]["low"] > 0
    good = ok(server.act("rollback", to=server.status()["released_version"]))[
        "version"
    ]  # ends any other trial
    assert good >= promotion["version"] > 0 and not server.status()["trainer_running"]

    damaged = publish(server, lean=-9)
    wait_for_canary(damaged, server, other)
    undoing, versions = until(server, "rolled_back", lambda: pull(server) + pull(other))
    assert (undoing["by"], undoing["version"], undoing["serving"]) == ("canary", damaged, good)
    assert set(versions) == {good, damaged}
    assert_within_share(versions, damaged, 0.25)
    wait_for_canary(0, server, other)
    assert set(pull(server) + pull(other)) == {good}

    with training(server):
        wait_for(lambda: pull(server) and server.status()["latest_version"] > damaged, "the next version")
    assert (
        next(version["parent"] for version in server.versions() if version["version"] == damaged + 1) == good
    )


def test_an_episode_keeps_its_arm_on_every_replica_and_the_test_outlives_its_replica(serve):
    release = {"mode": "canary", "canary": {"share": 0.25, "min_units": 60}}
    first = serve(release=release)
    wait_for_canary(publish(first, lean=9), first)  # so it holds the lease
    second = serve(release=release, grpc=True)
    wait_for_canary(1, second)
    episodes = play([first, second], 100)
    assert {frozenset(versions) for versions in episodes} == {frozenset([0]), frozenset([1])}
    units = {"candidate": episodes.count({1}), "live": episodes.count({0})}
    wait_for(lambda: second.status()["trial"]["units"] == units, "the episodes to be counted")
    assert "should be decided in about" in second.status()["diagnosis"]

    with Client(f"grpc://{second.grpc_address}") as client:
        steps = [{"episode_id": f"g{at}", "step": 0, "observation": [0, 0, 0]} for at in range(40)]
        acted = client.act(POLICY, steps).steps
        logged = [client.inference(step.id) for step in acted]
        assert {(each["arm"], each["policy_version"]) for each in logged} == {("live", 0), ("canary", 1)}
        assert [step.policy_version for step in acted] == [each["policy_version"] for each in logged]
        wait_for(lambda: client.status(POLICY)["trial"]["waiting"] == 40, "the open episodes")
        first.close()
        client.act(POLICY, [step | {"step": 1, "reward": 1, "terminated": True} for step in steps])
        wait_for(lambda: sum(client.status(POLICY)["trial"]["units"].values()) == 140, "the other replica")
    promotion, _ = until(second, "promoted", lambda: play([second]))
    assert promotion["evidence"]["metrics"]["reward"]["candidate"] > 1.7
    second.wait_for_version(1)


def test_the_newest_version_comes_next_and_a_time_out_leaves_the_trainer_alone(serve):
    server = serve(release={"mode": "canary", "canary": {"timeout": "1s"}})
    assert [publish(server, lean=0) for _ in range(3)] == [1, 2, 3]
    wait_for(lambda: len(decisions(server)) == 4, "two trials")
    assert actions(server) == [
        (action, "canary", version) for version in (1, 3) for action in ("canary_started", "skipped")
    ]
    release = server.policy.registry.release()
    assert (release.version, release.head, release.rewinds, server.status()["trial"]) == (0, 3, 0, None)


def test_a_window_that_outlasts_the_time_out_is_named(serve):
    server = serve(release={"mode": "canary", "canary": {"timeout": "1h"}})
    wait_for_canary(publish(server, lean=0), server)
    act(server, [{"observation": [0, 0, 0]}])
    wait_for(lambda: '`rewards.window = "15m"`' in server.status()["diagnosis"], "the advice")


def test_a_language_user_keeps_an_arm_and_a_damaged_adapter_is_undone(start_server, probing_scorer):
    server = start_server(release={"mode": "canary", "canary": {"share": 0.5, "min_units": 10, "span": "1s"}})
    known = server.chat(temperature=0)["choices"][0]["message"]
    serving.publish(server.policy, probing_scorer)
    wait_for_canary(1, server)
    versions = {}
    for user in [*range(40), *range(10)]:
        answer = server.chat(temperature=0, user=f"u{user}", metadata={"capture": user not in versions})
        server.reward(id=answer["id"], value=answer["choices"][0]["message"] == known)
        assert versions.setdefault(user, answer["policy_version"]) == answer["policy_version"]
        if len(versions) == 10:
            assert server.chat(model=f"{POLICY}@0", user=f"u{user}")["policy_version"] == 0
        if server.status()["trial"] is None:
            break
    wait_for(lambda: actions(server)[-1] == ("rolled_back", "canary", 1), "the rollback")
    wait_for(lambda: server.policy.versions.held() == [0], "the adapter to be unloaded")


def test_the_holdback_shows_the_lift_and_catches_a_decline(serve, monkeypatch):
    # The watch would see this decline too, and on a busy machine sooner.
    monkeypatch.setattr("liveloop_core.gates.decline.watch.LOOK_EVERY", 10**9)
    release = {"holdback": {"share": 0.3, "period": "1ms"}, "canary": {"min_units": 20}, "keep": 1}
    server = serve(release=release)
    server.wait_for_version(good := publish(server, lean=9))
    wait_for(lambda: pull(server) and server.policy.registry.release().vouched == good, "a good period")
    lift = server.status()["holdback"]["last_period"]["reward"]
    assert lift["low"] < 0.5 < lift["high"] and lift["low"] > -0.02
    for lean in (-6, -7, -8, -9):
        server.wait_for_version(worst := publish(server, lean))
    undoing, versions = until(server, "rolled_back", lambda: pull(server))
    assert (undoing["by"], undoing["version"], undoing["serving"]) == ("holdback", worst, good)
    assert_within_share(versions, 0, 0.3)
    assert server.policy.registry.release().head == good


@pytest.mark.parametrize(("setting", "action"), [("pause", "paused"), ("report", "declined")])
def test_a_decline_may_only_pause_or_report(serve, setting, action):
    server = serve(release={"holdback": {"share": 0.4, "on_decline": setting}, "canary": {"min_units": 10}})
    server.wait_for_version(publish(server, lean=-9))
    until(server, action, lambda: pull(server))
    assert (server.status()["version"], server.status()["paused"]) == (1, setting == "pause")


def test_a_policy_with_no_trials_and_no_decline_has_no_decisions(serve):
    server = serve()
    server.wait_for_version(publish(server, lean=1))
    assert set(pull(server)) == {1} and decisions(server) == []
