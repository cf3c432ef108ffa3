"""What /metrics says, and that the Grafana dashboard and the manual ask only for that."""

import json
import re
import signal
import threading
from pathlib import Path

from prometheus_client import generate_latest

from liveloop import Client
from liveloop_core import metrics
from liveloop_core.metrics import FIGURES, Statuses, make_registry
from liveloop_proto.v1.inference_pb2 import ActRequest, GetModelRequest
from liveloop_server import admin
from liveloop_server.language.replies import ChatReply
from liveloop_trainer.reporting.metrics import trainer_registry
from tests.access.helpers import CONTROL, STEP, Scrape
from tests.control.live import training
from tests.redis_server import RedisServer
from tests.rpc.stubs import Stubs, refusal
from tests.serving import POLICY, ok, publish
from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]
ACT = "POST /v1/policies/{policy}/act"
INTERVAL = {"difference": 0.1, "low": -0.2, "high": None}
TRIAL = {
    "candidate": 2,
    "share": 0.1,
    "began_ms": 5000,
    "units": {"candidate": 10, "live": 90},
    "waiting": 3,
    "margin": 0.05,
    "eta_seconds": 60,
    "metrics": {"reward": {"candidate": 0.6, "live": 0.5} | INTERVAL},
}
HOLDBACK = {"share": 0.1, "units": {"served": 9, "base": 1}, "reward": {"served": 1, "base": 0.9} | INTERVAL}


def scrape(server):
    return Scrape.of(server.http.get("/metrics"))


def act(server, policy=POLICY, count=1):
    return server.http.post(f"/v1/policies/{policy}/act", json={"steps": [STEP] * count})


def test_requests_count_by_route_policy_and_status(serve):
    server = serve(others={"other": CONTROL})
    for policy in (POLICY, f"{POLICY}@0", "other", "made-up", "made-up-too"):
        act(server, policy)
    ok(server.http.get("/admin/policies"))
    server.http.get("/made-up")
    server.http.request("PURGE", "/v1/models")
    with (stubs := Stubs(server.grpc_address)).channel:
        assert len(list(stubs.inference.Act(iter([ActRequest(policy=POLICY)] * 3)))) == 3
        refusal(stubs.inference.GetModel, GetModelRequest(model="made-up"))
    wait_for(lambda: scrape(server)("requests_total", route="liveloop.v1.Inference/GetModel"), "the count")
    found = scrape(server)
    counts = {
        tuple(sample.labels[name] for name in ("route", "policy", "status")): sample.value
        for sample in found.samples
        if sample.name == "liveloop_requests_total"
        and not re.search("metrics|health", sample.labels["route"])
    }
    assert counts == {
        (ACT, POLICY, "200"): 2,
        (ACT, "other", "200"): 1,
        (ACT, "", "404"): 2,
        ("GET /admin/policies", "", "200"): 1,
        ("other", "", "404"): 1,
        ("other", "", "405"): 1,
        ("liveloop.v1.Inference/Act", POLICY, "200"): 3,
        ("liveloop.v1.Inference/GetModel", "", "404"): 1,
    }
    assert found("request_duration_seconds_count", route=ACT, policy=POLICY) == 2
    assert found("request_duration_seconds_sum", route=ACT, policy=POLICY) > 0


def test_a_failure_counts_as_one_even_in_mid_stream(server, monkeypatch):
    async def failing(_):
        yield {}
        raise RuntimeError

    server.chat()
    monkeypatch.setattr(ChatReply, "chunks", failing)
    monkeypatch.setattr(ChatReply, "whole", lambda _: 1 / 0)
    assert [server.post_chat(stream=stream).status_code for stream in (True, False)] == [200, 500]
    chats = {"route": "POST /v1/chat/completions", "policy": POLICY}
    wait_for(lambda: scrape(server)("requests_total", **chats) == 3, "the counts")
    assert scrape(server)("requests_total", **chats, status="500") == 2


def test_the_figures_are_the_status_s_and_all_that_grafana_asks_for(serve, monkeypatch):
    monkeypatch.setattr(metrics, "_PATIENCE_SECONDS", 9)  # or a busy machine would show an earlier read
    server = serve(train={"batch_size": 8})
    trainer = trainer_registry(server.policy.client, [POLICY])

    def scrape_trainer():
        return Scrape(generate_latest(trainer).decode())

    def published():
        return scrape_trainer()("trainer_updates_total", policy=POLICY, outcome="published")

    assert scrape(server)("update_kl") is None is scrape(server)("trial_share")
    before = published()
    with training(server), Client(server.url) as client:
        client.act(POLICY, [STEP | {"deterministic": True}, STEP])
        actions = client.act(POLICY, [STEP] * 8).steps
        client.rewards([{"id": each.id, "value": at} for at, each in enumerate(actions)])
        wait_for(lambda: published() == before + 1, "an update")
        server.wait_for_version(1)
    status = admin.status
    monkeypatch.setattr(admin, "status", lambda *of: status(*of) | {"trial": TRIAL, "holdback": HOLDBACK})
    found, update = scrape(server), server.status()["last_update"]
    for source in (found, scrape_trainer()):
        books = [source(f"inferences_{part}") for part in ("logged_total", "trained_total", "waiting")]
        assert (books, source("inferences_dropped", reason="greedy")) == ([10, 8, 1], 1)
        assert (source("update_reward"), source("update_kl")) == (3.5, update["kl"])
    assert [found(name) for name in ("version", "replicas", "paused", "redis_up")] == [1, 1, 0, 1]
    assert found("rewards_total", status="accepted") == 8
    assert [found("trial_effect", metric="reward", estimate=name) for name in INTERVAL] == [0.1, -0.2, None]
    assert (found("trial_start_timestamp_seconds"), found("holdback_reward", arm="base")) == (5, 0.9)

    labels = {
        sample.name: {*sample.labels, "instance"} for sample in found.samples + scrape_trainer().samples
    }
    dashboard = json.loads((ROOT / "deploy" / "grafana" / "liveloop.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries = [target["expr"] + target["legendFormat"] for target in targets]
    for query in [*queries, dashboard["templating"]["list"][1]["query"]]:
        (name,) = re.findall(r"liveloop_\w+", query)
        used = re.findall(r'(\w+)=~?"', query) + re.findall(r"{{(\w+)}}", query)
        used += [label for group in re.findall(r"by \((.*?)\)", query) for label in group.split(", ")]
        assert labels[name] >= set(used), query
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    names = {re.sub("_(bucket|sum|count)$", "", name) for name in labels if name.startswith("liveloop_")}
    names = {name.removeprefix("liveloop_") for name in names} | {figure.name for figure in FIGURES}
    assert names == set(
        re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\| `[^|]*", manual.split("## Logs")[0])))
    )


def test_a_real_trial_and_holdback_show(start_server, probing_scorer):
    server = start_server(release={"mode": "canary", "canary": {"share": 0.25}, "holdback": {"share": 0.125}})
    publish(server.policy, probing_scorer)
    wait_for(lambda: scrape(server)("trial_share") == 0.25, "the canary")
    found = scrape(server)
    assert [found(name) for name in ("trial_candidate", "version", "holdback_share")] == [1, 0, 0.125]
    assert (found("trial_units", arm="live"), found("holdback_units", arm="base")) == (0, 0)
    assert found("trial_effect") is None


def test_a_scrape_is_answered_while_redis_hangs_or_is_gone(serve, tmp_path):
    with RedisServer(tmp_path / "redis") as redis:
        server = serve(redis_url=redis.url)
        redis.process.send_signal(signal.SIGSTOP)
        assert (scrape(server)("redis_up"), scrape(server)("ready")) == (0, 1)
    empty = scrape(server)("spool_bytes")
    ok(act(server, count=200))
    wait_for(lambda: scrape(server)("spool_bytes") > empty, "the spool")
    found = scrape(server)
    assert (found("redis_up"), found("spooling"), found("inferences_logged_total")) == (0, 1, None)


def test_a_slow_status_is_read_once_and_shown_by_a_later_scrape():
    reads, may_end = [], threading.Event()

    def read():
        reads.append(1)
        may_end.wait()
        return [{"policy": POLICY, "paused": True}]

    def paused():
        return Scrape(generate_latest(registry).decode())("paused")

    registry = make_registry(Statuses(read))
    assert ([paused() for _ in range(3)], len(reads)) == ([None] * 3, 1)
    may_end.set()
    assert wait_for(paused, "the read") == 1
