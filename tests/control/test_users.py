"""A step's `user` and `metadata`, on a real server."""

import json

import pytest

from liveloop_core.log.ids import InferenceId
from tests.control.live import client_of, publish, training
from tests.privacy.helpers import files_with, places_of
from tests.redis_server import RedisServer
from tests.serving import POLICY
from tests.waiting import wait_for

SEEN = [0.5, -1.0, 2.0]
ADA = "ada@example.com"
OWN = {"page": "her basket", "tried": [1, {"deep": True}]}


def play(client, user, name, actions=2, **more):
    """Returns the answer to each step. The reward is 1 for the second action."""
    answers = []
    for number in range(actions + 1):
        step = {"episode_id": name, "step": number, "observation": SEEN, "user": user, **more}
        if answers:
            step |= {"reward": answers[-1].action, "terminated": number == actions}
        answers += client.act(POLICY, [step]).steps
    assert not any(answer.error for answer in answers)
    return answers


def test_they_are_shown_and_filtered_by_and_wrong_ones_are_refused(serve, tmp_path):
    server = serve()
    for transport in ("rest", "grpc"):
        user = f"{transport} é\n"
        with client_of(server, transport) as client:
            steps = [{"observation": SEEN, "user": user, "metadata": OWN}, {"observation": SEEN}]
            own, _ = client.act(POLICY, steps).steps
            first, second, end = play(client, user, transport, metadata={"shift": transport})
            shown = [client.inference(each.id) for each in (own, first)]
            assert [(each["user"], each["metadata"]) for each in shown] == [
                (user, OWN),
                (user, {"shift": transport}),
            ]
            found = {each["id"] for each in client.inferences(POLICY, user=user)}
            assert found == {own.id, first.id, second.id}
            found = {each["id"] for each in client.inferences(POLICY, metadata={"shift": transport})}
            assert found == {first.id, second.id}
            file = client.export_log(POLICY, tmp_path / f"{transport}.jsonl", user=user)
            rows = [json.loads(line) for line in file.read_text().splitlines()]
            assert {row["id"]: row["metadata"] for row in rows} == {own.id: OWN} | {
                each.id: {"shift": transport} for each in (first, second, end)
            }

            wrong = [
                ({"user": "x" * 257}, "user is longer than 256"),
                ({"user": 7}, "user must be a string"),
                ({"metadata": [1]}, "metadata must be an object"),
                ({"metadata": {"capture": "false"}}, "capture beside the steps"),
                ({"metadata": {"note": "x" * 70_000}}, "may take 65536"),
            ]
            *refused, served = client.act(
                POLICY, [{"observation": SEEN} | fields for fields, _ in [*wrong, ({"metadata": {}}, "")]]
            ).steps
            for answer, (_, complaint) in zip(refused, wrong, strict=True):
                assert complaint in str(answer.error)
            assert not served.error

            step = {"episode_id": f"{transport}-2", "step": 0, "observation": SEEN}
            client.act(POLICY, [step | {"user": user}])
            for other in ({}, {"user": "bob"}):
                assert "user" in str(client.act(POLICY, [step | {"step": 1} | other]).steps[0].error)


@pytest.mark.parametrize(
    "release", [{"holdback": {"share": 0.4}}, {"mode": "canary", "canary": {"share": 0.5}}], ids=str
)
def test_a_user_keeps_one_arm_for_lone_steps_and_episodes(serve, release, monkeypatch):
    server = serve(release=release)
    monkeypatch.setattr(server, "wait_for_version", lambda _: None)  # a candidate does not go live
    publish(server)
    users = [f"user-{number}" for number in range(24)]
    with client_of(server) as client:

        def versions(**fields):
            steps = [{"observation": SEEN, "user": user} | fields for user in users]
            return [answer.policy_version for answer in client.act(POLICY, steps).steps]

        wait_for(lambda: 1 in versions(), "the second arm")
        arms = versions()
        assert set(arms) == {0, 1} and versions() == arms
        for name in "abc":
            assert versions(episode_id=name, step=0) == arms


def test_capture_rate_draws_by_step_or_episode_and_leaves_nothing_of_the_rest(serve, redis, tmp_path):
    server = serve(capture={"rate": 0.5})
    steps = [{"observation": SEEN, "user": ADA, "metadata": {"n": f"lone-{n:02}"}} for n in range(48)]
    with client_of(server) as client:
        ids = [answer.id for answer in client.act(POLICY, steps).steps]
        left_out = [at for at, own in enumerate(ids) if not InferenceId.parse(own).captured]
        assert 0 < len(left_out) < 48 and server.books()["logged"] == 48 - len(left_out)
        assert places_of(redis, tmp_path, *(f"lone-{at:02}" for at in left_out)) == []
        assert client.replaced(ids[left_out[0]]).reason == "not_captured"


def test_a_deletion_reaches_the_archive_and_names_the_versions(serve, redis, tmp_path):
    server = serve(train={"batch_size": 32, "segment_length": 16})
    with client_of(server) as client, training(server):
        play(client, "bob", "his-first", 32)
        server.wait_for_version(1)
        play(client, ADA, "ada-visit", 32, metadata=OWN)
        server.wait_for_version(2)
        wait_for(lambda: files_with(tmp_path, "her basket"), "the archive")
        reply = client.retrain(POLICY, user=ADA)
        assert (reply["deleted"], reply["versions"]) == (32, [f"{POLICY}@2"])
        assert reply["withdrawn"] == [f"{POLICY}@2"] and server.status()["version"] == 1
        assert places_of(redis, tmp_path, ADA, "ada-visit", "her basket") == []
        assert len(list(client.inferences(POLICY, user="bob"))) == 32


def test_a_deletion_reaches_the_spool(serve, tmp_path):
    with RedisServer(tmp_path / "redis") as own_redis:
        server = serve(redis_url=own_redis.url)
        own_redis.kill()
        steps = [
            {"observation": SEEN, "user": user, "metadata": {"page": f"basket of {user}"}} | place
            for user in (ADA, "bob")
            for place in ({}, {"episode_id": f"visit of {user}", "step": 0})
        ]
        with client_of(server) as client:
            client.act(POLICY, steps)
            own_redis.start()
            wait_for(lambda: server.http.get(f"/admin/policies/{POLICY}").is_success, "Redis")
            assert client.delete(POLICY, user=ADA)["deleted"] == 2
            wait_for(lambda: len(list(client.inferences(POLICY, user="bob"))) == 2, "the spool")
        assert places_of(server.policy.client, tmp_path / "store", ADA) == []
        assert files_with(tmp_path, ADA) == []
        server.close()
