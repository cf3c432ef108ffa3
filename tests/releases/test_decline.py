"""Declines on real servers, with no setting under `release`."""

import time
from itertools import count, islice
from statistics import fmean

import pytest

from liveloop import Client
from liveloop_core.config import TrainConfig
from liveloop_core.redis.keys import Keys
from liveloop_server.release import watcher
from tests import serving
from tests.control.live import training
from tests.policies.helpers import start_scorer
from tests.releases.bandit import (
    act,
    actions,
    become_good,
    damage,
    decisions,
    play,
    publish,
    pull,
    until,
    wait_for_canary,
    watch,
)
from tests.serving import POLICY, ok
from tests.waiting import wait_for

TRAIN = {"batch_size": 64, "learning_rate": 0.02, "max_wait": "1h"}


def rate(server, reward_of, how_many=64):
    """Lone steps, rewarded as `reward_of` their action. Returns the actions."""
    steps = act(server, [{"observation": [0, 0, 0]}] * how_many)
    rewards = [{"id": step["id"], "value": reward_of(step["action"])} for step in steps]
    ok(server.http.post("/v1/rewards", json=rewards))
    return [step["action"] for step in steps]


def test_a_decline_is_undone_on_every_replica_though_keep_is_one(serve, redis):
    server = serve(release={"keep": 1})
    wait_for(lambda: redis.exists(Keys(POLICY).release_controller), "the lease")
    other = serve(release={"keep": 1}, grpc=True)
    good = publish(server, lean=2)
    become_good(server, good, lambda: pull(server))
    for lean in (1, 0, -1, -2):
        server.wait_for_version(worst := publish(server, lean))
    until(other, "compared", lambda: pull(other))
    server.close()  # so the other replica goes on from what is stored
    with Client(f"grpc://{other.grpc_address}") as client:
        assert client.status(POLICY)["watch"]["kept_versions"][0] == good
    undoing, versions = until(other, "rolled_back", lambda: pull(other))
    assert (undoing["by"], undoing["version"], undoing["serving"]) == ("watch", worst, good)
    assert undoing["evidence"]["reward"]["high"] < 0 and set(versions) == {good, worst}
    assert other.policy.registry.release().head == good
    wait_for(lambda: other.policy.versions.held() == [good], "the worse version to be let go")
    assert set(pull(other)) == {good}
    assert f"Version {worst} was rolled back to version {good}" in other.status()["diagnosis"]


def test_harder_traffic_is_compared_and_nothing_is_rolled_back(serve):
    server = serve()
    become_good(server, publish(server, lean=2), lambda: pull(server))
    server.wait_for_version(newest := publish(server, lean=2.5))
    until(server, "cleared", lambda: rate(server, lambda action: action - 1))
    assert actions(server)[:2] == [("compared", "watch", newest), ("cleared", "watch", newest)]
    wait_for(
        lambda: set(rate(server, lambda action: action - 1) and pull(server, 1)) == {newest}, "one version"
    )
    assert server.policy.registry.release().rewinds == 0


def test_the_returns_of_episodes_are_watched(serve):
    server = serve()
    good = publish(server, lean=3)
    become_good(server, good, lambda: play([server]))
    server.wait_for_version(publish(server, lean=-3))
    undoing, _ = until(server, "rolled_back", lambda: play([server]))
    assert undoing["serving"] == good and undoing["evidence"]["reward"]["earlier"] > 1.5


def test_silence_that_has_a_value_is_watched(serve):
    server = serve(rewards={"missing": 0, "window": "500ms"})

    def thumbs_up_only():
        steps = act(server, [{"observation": [0, 0, 0]}] * 16)
        for step in filter(lambda step: step["action"], steps):
            server.http.post("/v1/rewards", json={"id": step["id"], "value": 1})
        return steps

    good = publish(server, lean=3)
    become_good(server, good, thumbs_up_only)
    server.wait_for_version(publish(server, lean=-3))
    assert until(server, "rolled_back", thumbs_up_only)[0]["serving"] == good


def test_a_decline_may_only_be_reported(serve):
    server = serve(release={"holdback": {"on_decline": "report"}})
    become_good(server, publish(server, lean=3), lambda: pull(server))
    server.wait_for_version(bad := publish(server, lean=-3))
    report, _ = until(server, "declined", lambda: pull(server))
    assert (report["by"], report["serving"], watch(server)["comparison"]) == ("watch", bad, None)


def test_a_decline_is_undone_beside_a_canary_and_a_holdback(serve):
    release = {"mode": "canary", "canary": {"min_units": 10_000}, "holdback": {"share": 0.1}}
    server = serve(release=release)
    ok(server.act("promote", version=(good := publish(server, lean=3))))
    become_good(server, good, lambda: pull(server))
    ok(server.act("promote", version=(bad := publish(server, lean=-3))))
    wait_for_canary(candidate := publish(server, lean=-3), server)
    undoing, versions = until(server, "rolled_back", lambda: pull(server))
    assert (undoing["by"], undoing["serving"], server.status()["trial"]) == ("watch", good, None)
    assert set(versions) == {0, good, bad, candidate}


def test_a_rest_is_lifted_by_hand(serve):
    server = serve()
    good = publish(server, lean=3)
    become_good(server, good, lambda: pull(server))
    for _ in range(2):
        server.wait_for_version(publish(server, lean=-3))
        until(server, "rolled_back", lambda: pull(server))
    assert "no new version is served for the next" in server.status()["diagnosis"]
    newest = publish(server, lean=4)
    assert server.status()["released_version"] == good
    assert ok(server.act("resume"))["version"] == newest and not watch(server)["rests_for"]


@pytest.mark.parametrize("action", ["import", "promote"])
def test_a_persons_version_does_not_answer_for_the_decline_before_it(serve, tmp_path, action):
    server = serve(release={"mode": "manual"} if action == "promote" else {})
    ok(server.act("promote", version=(good := publish(server, lean=3))))
    become_good(server, good, lambda: pull(server))
    ok(server.act("promote", version=publish(server, lean=-3)))
    until(server, "compared", lambda: pull(server, 4))
    if action == "promote":
        ok(server.act("promote", version=publish(server, lean=3)))
    else:
        with Client(server.url) as client:
            client.export_version(POLICY, good, tmp_path / "weights")
            client.import_version(POLICY, tmp_path / "weights")
    server.wait_for_version(3)
    assert watch(server)["comparison"] is None and set(pull(server, 16)) == {3}


def test_a_damaged_good_version_is_named_and_given_up_though_new_versions_keep_coming(serve, monkeypatch):
    monkeypatch.setattr(watcher, "REFUSAL_MS", 2500)
    server = serve()
    become_good(server, good := publish(server, lean=3), lambda: pull(server))
    server.wait_for_version(publish(server, lean=-3))
    wait_for(lambda: good not in server.policy.versions.held(), "it to be unloaded")
    damage(server, good)
    until(server, "compared", lambda: pull(server))
    with training(server):
        wait_for(lambda: f"refused version {good}" in server.status()["diagnosis"], "the refusal")
    assert "half of the traffic" not in server.status()["diagnosis"]

    def train():
        """Just after each heartbeat that tells of the refusal. The swap's own tells of none."""
        if server.policy.replicas.live()[0].failed_version:
            time.sleep(0.4)
            server.wait_for_version(publish(server, lean=-3))
        return []

    def cleared():
        """On a slow machine that has come already, while the trainer stopped."""
        return train() or [entry for entry in decisions(server) if entry["action"] == "cleared"]

    assert "corrupt" in wait_for(cleared, "the comparison's end", 120)[0]["reason"]
    wait_for(lambda: watch(server)["good_version"] == 0, "the watch, which is stored just after its decision")


def test_a_pin_is_left_alone(serve):
    server = serve()
    become_good(server, publish(server, lean=3), lambda: pull(server))
    bad = publish(server, lean=-3)
    ok(server.act("reload", version=bad))
    assert {version for _ in range(10) for version in pull(server)} == {bad}
    ok(server.act("resume"))
    until(server, "rolled_back", lambda: pull(server))
    assert [action for action, by, _ in actions(server)][:3] == ["pinned", "resumed", "compared"]


def test_inverted_thumbs_leave_no_worse_model_and_honest_ones_teach_again(serve):
    server = serve(train=TRAIN, release={"keep": 2})

    def teach(reward_of):
        taken = rate(server, reward_of)
        wait_for(lambda: server.status()["backlog"]["ready"] < 64, "the trainer")
        return taken

    def honest():
        return teach(lambda action: action)

    with training(server):
        wait_for(lambda: fmean(honest()) > 0.9 and watch(server)["trend"]["to"] > 0.9, "learning", 120)
        learned = server.status()["released_version"]
        wait_for(lambda: fmean(teach(lambda action: 1 - action)) < 0.05, "the wrong lesson", 120)
        misled = server.status()["released_version"]
    # With the trainer away, only a rollback can bring the right action back.
    wait_for(
        lambda: fmean(rate(server, lambda action: action)) > 0.7 and not watch(server)["comparison"],
        "it",
        120,
    )
    undoing = [entry for entry in decisions(server) if entry["action"] == "rolled_back"][-1]
    good = undoing["serving"]
    assert 0 < good <= learned + 1 < misled
    with training(server):
        latest = server.status()["latest_version"]
        wait_for(lambda: honest() and server.status()["released_version"] > latest, "a new version", 120)
        assert next(each["parent"] for each in server.versions() if each["version"] == latest + 1) == good
        wait_for(lambda: fmean(honest()) > 0.95, "learning again", 120)


@pytest.mark.long
def test_rewards_that_lead_the_trainer_downhill_are_undone_and_then_given_a_rest(serve):
    """Each wrong action earns a little more than a right one, and lowers what its whole version earns."""
    server = serve(train=TRAIN, release={"keep": 2})

    def misled():
        steps = act(server, [{"observation": [0, 0, 0]}] * 64)
        rewards = []
        for step in steps:
            alike = [each["action"] for each in steps if each["policy_version"] == step["policy_version"]]
            rewards.append({"id": step["id"], "value": fmean(alike) + 0.3 * (1 - step["action"])})
        ok(server.http.post("/v1/rewards", json=rewards))
        return [step["action"] for step in steps]

    good = publish(server, lean=2)
    become_good(server, good, misled)
    with training(server):
        wait_for(lambda: misled() and watch(server)["rests_for"], "a rest", 120)
        undone = [entry for entry in decisions(server) if entry["action"] == "rolled_back"]
        assert len(undone) >= 2 and {entry["by"] for entry in undone} == {"watch"}
        restored = undone[-1]["serving"]
        assert "Training has made the model worse several times" in server.status()["diagnosis"]
        server.wait_for_version(restored)
        assert fmean(misled() + misled() + misled()) > 0.7
        assert server.status()["released_version"] == restored
        resumed, _ = until(server, "resumed", misled)
        assert (resumed["by"], resumed["serving"]) == ("watch", restored)
        wait_for(lambda: misled() and server.status()["released_version"] > restored, "a new version")


@pytest.mark.parametrize("rank", [8, 0])
def test_one_user_has_a_language_model_restored(start_server, folder, rank):
    """An adapter is held beside the other, and full weights take turns. Half of the chats are episodes."""
    server = start_server(train={"lora_rank": rank})
    scorer = start_scorer(folder, train=TrainConfig(lora_rank=rank))
    chats = count()
    arms = set()

    def ask():
        for number in islice(chats, 10):
            metadata = {"episode_id": f"chat-{number}"} if number % 2 else {}
            answer = server.chat(max_tokens=1, user="ada", metadata=metadata)
            target = {"policy": POLICY, **metadata} if metadata else {"id": answer["id"]}
            ok(server.reward(**target, value=300 if answer["policy_version"] == 0 else 100))
        arms.add((server.inference(answer["id"])["arm"], answer["policy_version"]))
        return [answer["policy_version"]]

    wait_for(lambda: ask() and watch(server)["trend"]["to"] == 300, "the base model's reward")
    serving.publish(server.policy, scorer)
    undoing, _ = until(server, "rolled_back", ask)
    assert (undoing["version"], undoing["serving"], undoing["evidence"]["reward"]["difference"]) == (
        1,
        0,
        -200,
    )
    assert arms <= {("live", 0), ("live", 1), ("earlier", 0)} and ("live", 1) in arms
    wait_for(lambda: server.policy.versions.held() == [0], "the base model alone")
