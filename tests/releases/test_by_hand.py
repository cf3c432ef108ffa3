"""Promoting, pausing and rolling back; the audit log and its webhook; the bounds on swaps and the log."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from liveloop import Client
from liveloop_cli.main import main
from liveloop_core.config import ReleaseConfig, parse_config
from liveloop_core.errors import ConfigError
from liveloop_core.versions import release as releases
from liveloop_core.versions.publishing import KEPT_OPTIMIZER_STATES
from liveloop_core.versions.webhooks import webhook_url
from liveloop_server.release import webhook
from tests.control.live import training
from tests.releases.bandit import CANARY, act, actions, decisions, play, publish, pull, wait_for_canary
from tests.serving import POLICY, ok, refusal
from tests.trainer.running import held_update
from tests.waiting import wait_for


@pytest.mark.parametrize("transport", ["rest", "grpc"])
def test_a_person_overrules_the_canary(serve, transport):
    server = serve(release=CANARY, grpc=True)
    with Client(server.url if transport == "rest" else f"grpc://{server.grpc_address}") as client:
        wait_for_canary(publish(server, lean=1), server)
        assert client.rollback(POLICY)["version"] == 0 and set(pull(server)) == {0}
        wait_for_canary(publish(server, lean=2), server)
        publish(server, lean=3)
        assert client.promote(POLICY)["version"] == 2
        wait_for_canary(3, server)
        assert client.reload(POLICY, 2)["pinned"] and client.status(POLICY)["trial"] is None
        assert set(pull(server)) == {2} and client.resume(POLICY)["version"] == 2
        wait_for_canary(3, server)
        assert client.rollback(POLICY)["version"] == server.policy.registry.release().head == 0
        log = client.decisions(POLICY)
        assert log == decisions(server) and client.decisions(POLICY, after=log[0]["id"], limit=1) == log[1:2]
    assert [(action, version) for action, by, version in actions(server) if by == "admin"] == [
        ("rolled_back", 1), ("promoted", 2), ("pinned", 2), ("trial_ended", 3), ("resumed", None),
        ("rolled_back", 2), ("trial_ended", 3),
    ]  # fmt: skip


def test_manual_mode_from_a_shell(serve, capsys):
    server = serve(release={"mode": "manual"})
    publish(server, lean=1), publish(server, lean=2)
    assert refusal(server.act("promote", version=9), 404)["code"] == "version_not_found"
    for command in ("promote", "pause", "decisions"):
        assert main([command, POLICY, "--url", server.url]) == 0
    printed = capsys.readouterr().out
    assert "version 2 on 1 replica, training paused" in printed and "tiny@2 promoted (admin)" in printed
    publish(server, lean=3)
    assert (server.status()["version"], server.status()["pinned"]) == (2, False)


def test_a_pause_voids_the_update_under_way_and_loses_nothing(serve):
    server = serve(train={"batch_size": 32, "max_wait": "1h"})
    with training(server):
        with held_update() as reached:
            pull(server)
            assert reached.wait(60) and ok(server.act("pause"))["paused"]
        pull(server)
        wait_for(lambda: server.status()["backlog"]["ready"] == 64, "the join, which goes on")
        assert server.status()["latest_version"] == 0 and "paused" in server.status()["diagnosis"]
        assert not ok(server.act("resume"))["paused"]
        wait_for(lambda: server.books()["trained"] == 64, "both batches")


def test_a_rejection_finds_the_live_versions_optimiser_state(serve, store):
    server = serve(release=CANARY)
    ok(server.act("promote", version=publish(server, lean=0)))
    for _ in range(KEPT_OPTIMIZER_STATES + 2):
        publish(server, lean=0)
    kept = [store.exists(server.policy.registry.manifest(at).optimizer.path) for at in (1, 2, 3, 4)]
    assert kept == [True, True, False, True]


def test_the_shell_shows_the_lift(serve, capsys):
    server = serve(release={"holdback": {"share": 0.4}})
    wait_for(lambda: pull(server) and server.status()["holdback"]["reward"]["low"], "an interval")
    assert main(["status", "--url", server.url]) == 0
    assert server.status()["verdict"]["sentence"] in capsys.readouterr().out


def test_an_import_ends_the_trial_and_is_tried_next(serve, tmp_path):
    server = serve(release=CANARY)
    wait_for_canary(publish(server, lean=1), server)
    with Client(server.url) as client:
        client.export_version(POLICY, 1, tmp_path / "weights")
        assert not client.import_version(POLICY, tmp_path / "weights")["released"]
    wait_for_canary(2, server)
    assert [entry["text"] for entry in decisions(server)[1:3]] == [
        "tiny@2 imported (admin)",
        "tiny@1 trial ended (admin): its canary ended undecided, as version 2 was imported",
    ]


@pytest.fixture
def hook(monkeypatch):
    """A receiver that answers with `statuses`, and then with 200."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            receiver.heard.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(receiver.statuses.pop(0) if receiver.statuses else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.heard, receiver.statuses = [], []
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{receiver.server_port}/secret-path")
        monkeypatch.setattr(webhook, "_FIRST_PAUSE", 0.01)
        threading.Thread(target=receiver.serve_forever, args=[0.02]).start()
        yield receiver
        receiver.shutdown()


def test_the_webhook_gets_each_decision_in_order_from_one_replica(serve, hook, caplog):
    hook.statuses += [503, 200, 400]
    server, other = (serve(release={"webhook_env": "HOOK"}) for _ in range(2))
    ok(server.act("pause")), ok(other.act("resume")), ok(server.act("reload", version=0))
    wait_for(lambda: len(hook.heard) == 4, "the posts")
    log = decisions(server)
    assert hook.heard == [log[0], *log]
    assert "503" in caplog.text and "400" in caplog.text and "secret-path" not in caplog.text


def test_the_webhook_is_told_while_redis_is_full(serve, hook, redis):
    server = serve(release={"webhook_env": "HOOK"})
    redis.config_set("maxmemory", 1)
    try:
        ok(server.act("pause"))
        assert wait_for(lambda: hook.heard, "the post")[0]["action"] == "paused"
    finally:
        redis.config_set("maxmemory", 0)


@pytest.mark.parametrize(("value", "words"), [("", "is not set"), ("ftp://secret", "holds no http")])
def test_a_bad_webhook_is_named_but_not_shown(monkeypatch, value, words):
    monkeypatch.setenv("HOOK", value)
    with pytest.raises(ConfigError, match=f"HOOK, which {words}") as caught:
        webhook_url(ReleaseConfig(webhook_env="HOOK"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"train": {"lora_rank": 0}, "release": {"mode": "canary"}}, "only one set of full weights"),
        ({"train": {"lora_rank": 0}, "release": {"holdback": {"share": 0.1}}}, "release.holdback needs two"),
        ({"train": {"strict_on_policy": True}, "release": {"mode": "canary"}}, "strict_on_policy needs"),
        (
            {"rewards": {"weights": {"a": 1}}, "release": {"canary": {"guards": {"b": {"max_drop": 0}}}}},
            "'b'",
        ),
        ({"release": {"canary": {"guards": {"length": {}}}}}, "give max_drop"),
        ({"release": {"webhook_env": "https://example.org"}}, "name of an environment variable"),
    ],
)
def test_a_config_that_cannot_work_is_refused(table, words):
    with pytest.raises(ConfigError, match=words):
        parse_config({"policies": {"p": {"kind": "language", "model": "m"} | table}})


def test_swaps_rest_and_then_pass_over_what_came_between(serve, monkeypatch):
    server = serve(release={"min_interval": "1h"})
    assert [publish(server, lean) for lean in (1, 2, 3)] == [1, 2, 3]
    server.wait_for_version(1)
    assert server.status()["released_version"] == 1
    later = releases.now_ms() + 3_600_000
    monkeypatch.setattr(releases, "now_ms", lambda: later)
    server.wait_for_version(3)
    assert list(server.policy.registry.release().history) == [0, 1]
    assert ok(server.act("rollback"))["version"] == 1


def test_the_capture_rate_logs_whole_episodes_and_refuses_no_reward(serve):
    server = serve(capture={"rate": 0.25})
    play([server], 200)
    logged = server.books()["logged"]
    assert 60 <= logged <= 140
    with training(server):
        wait_for(lambda: server.status()["episodes"]["finished"] == logged / 2, "whole episodes")
    receipts = [ok(server.reward(id=s["id"], value=1)) for s in act(server, [{"observation": [0] * 3}] * 40)]
    kept = [receipt["reason"] for receipt in receipts].count(None)
    assert 0 < kept == server.books()["logged"] - logged == server.status()["rewards"]["accepted"] < 20


def test_the_capture_rate_of_text(start_server):
    server = start_server(capture={"rate": 0.5})
    reasons = []
    for name in map(str, range(12)):
        turns = [server.chat(max_tokens=1, metadata={"episode_id": name})["id"] for _ in range(2)]
        targets = [{"id": turn} for turn in turns] + [{"policy": POLICY, "episode_id": name}]
        reasons += {ok(server.reward(**target, value=1))["reason"] for target in targets}
    assert len(reasons) == 12 and set(reasons) == {None, "not_captured"}
    assert server.books()["logged"] == 2 * reasons.count(None)
