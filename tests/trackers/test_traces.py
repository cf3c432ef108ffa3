"""The real OTLP exporters, sending to a collector on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from liveloop import Client
from liveloop_core.config import Config
from liveloop_core.log.ids import InferenceId
from liveloop_core.tracing.switch import active_spans, exporting_traces
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1 import inference_pb2 as pb
from liveloop_trainer.daemon import run_trainer
from liveloop_trainer.trackers.feed import reporting
from tests.diffusion.pipelines import build, table
from tests.processes import Up
from tests.rpc.stubs import Stubs, chat
from tests.serving import ENDLESS, POLICY, Server, ok
from tests.trackers import reading
from tests.waiting import wait_for

PRIVATE = "a private matter"
CALLER = ("4a" * 16, "7b" * 8)
TRACEPARENT = "00-{}-{}-01".format(*CALLER)
SERVER_KIND = 2
BANDIT = {
    "kind": "control",
    "observation_space": {"type": "box", "shape": [2]},
    "action_space": {"type": "discrete", "n": 3},
}


def root_of(inference_id):
    """As the docs tell a user to find it."""
    digest = hashlib.sha256(inference_id.encode()).hexdigest()
    return digest[:32], digest[32:48]


def only(spans, **wanted):
    (span,) = (own for own in spans if all(getattr(own, name) == value for name, value in wanted.items()))
    return span


def test_a_request_leads_to_its_reward_on_another_replica_and_on_to_the_version(
    collector, start_server, folder, redis, shared_redis, store, tmp_path
):
    settings = {"train": {"batch_size": 4, "lora_rank": 2, "algorithm": "reinforce"}}
    body = {"model": POLICY, "messages": [{"role": "user", "content": PRIVATE}], "user": PRIVATE}
    body |= {"max_tokens": 3, "logit_bias": ENDLESS, "metadata": {"task": PRIVATE}}
    with exporting_traces():
        server = start_server(grpc=True, **settings)
        stubs = Stubs(server.grpc_address)
        plain = server.chat(**body, request_id=PRIVATE)
        headers = {"traceparent": TRACEPARENT, "baggage": f"who={PRIVATE}"}
        streamed = server.http.post("/v1/chat/completions", json=body | {"stream": True}, headers=headers)
        ids = [plain["id"], json.loads(streamed.text.splitlines()[0].removeprefix("data: "))["id"]]
        ids.append(stubs.inference.Chat(chat()).id)
        ids.append(stubs.inference.Chat(chat(), metadata=[("traceparent", TRACEPARENT)]).id)
        server.status()
        stubs.channel.close()
        server.close()

    # Each block has a new provider, which knows as little of the last as another process would.
    other = Server(folder, shared_redis.url, store, tmp_path / "other.sqlite", grpc=True, **settings)
    with closing(other), exporting_traces():
        stubs = Stubs(other.grpc_address)
        ok(other.reward(policy=POLICY, request_id=PRIVATE, value=0))
        ok(other.http.post("/v1/rewards", json={"id": ids[1], "value": 1}, headers=headers))
        items = [{"id": ids[2], "value": 2}, {"id": ids[3], "value": 3}]
        stubs.inference.SendRewards(pb.SendRewardsRequest(rewards=items))
        stubs.channel.close()
        other.close()
    config = Config(policies={POLICY: other.policy.config})
    stop = threading.Event()
    with (
        exporting_traces(),
        reporting(["tensorboard"], redis, tmp_path) as trackers,
        ThreadPoolExecutor(1) as pool,
    ):
        run = pool.submit(run_trainer, config, redis, store, stop, trackers=trackers)
        try:
            wait_for(lambda: run.done() or Registry(redis, store, POLICY).release().latest, "a version")
        finally:
            stop.set()
    run.result()

    spans = collector.spans()
    update = only(spans, name=f"update {POLICY}")
    assert update.attributes["liveloop.version"] == 1
    for value, inference_id in enumerate(ids):
        root = only(spans, at=root_of(inference_id))
        request = root if value % 2 == 0 else only(spans, at=root.links[0])
        assert (request.name, request.kind, request.service) == (f"chat {POLICY}", SERVER_KIND, "liveloop")
        assert request.attributes["gen_ai.response.id"] == inference_id
        assert (request.parent, request.links) == ((CALLER, [root.at]) if value % 2 else (None, []))
        reward = only(spans, name=f"reward {POLICY}", parent=root.at)
        assert reward.attributes["liveloop.reward.value"] == value
        trained = only(spans, name=f"train {POLICY}", parent=root.at)
        assert trained.attributes["liveloop.trained_into"] == 1
        assert trained.links == [update.at] and trained.at in update.links

    assert only(spans, at=root_of(ids[0])).attributes == {
        "http.request.method": "POST",
        "http.route": "/v1/chat/completions",
        "http.response.status_code": 200,
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "liveloop",
        "gen_ai.request.model": POLICY,
        "gen_ai.request.choice.count": 1,
        "gen_ai.response.model": f"{POLICY}@0",
        "gen_ai.response.id": ids[0],
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": plain["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 3,
        "liveloop.policy": POLICY,
        "liveloop.inference.id": ids[0],
        "liveloop.version": 0,
        "liveloop.captured": True,
    }
    assert only(spans, at=root_of(ids[2])).attributes["rpc.method"] == "liveloop.v1.Inference/Chat"
    rewarding = only(spans, name="POST /v1/rewards", parent=CALLER)
    reward = only(spans, at=rewarding.links[0])
    assert (reward.parent, reward.links) == (root_of(ids[1]), [rewarding.at])
    assert reward.attributes["liveloop.reward.status"] == "accepted"
    assert len(spans) == 4 + 2 + 3 + 4 + 4 + 1  # and none for a status or a probe
    assert all(span.seconds >= 0 for span in spans)
    assert PRIVATE.encode() not in collector.everything

    (curves,) = reading.tensorboard(tmp_path / "tensorboard").values()
    assert {name: points[0][2] for name, points in curves.items()}.items() >= {
        "version": 1,
        "samples": 4,
        "reward/mean": 1.5,
    }.items()
    assert {"kl", "entropy", "reward/low", "reward/high"} <= set(curves)


def test_other_requests_are_traced_without_their_text(collector, start_server, tmp_path):
    others = {"bandit": BANDIT, "painter": table(build("flux", tmp_path / "flux"))}
    with exporting_traces():
        server = start_server(others=others, grpc=True)
        body = {"model": POLICY, "prompt": [PRIVATE, "hello"], "max_tokens": 2}
        several = ok(server.http.post("/v1/completions", json=body, headers={"traceparent": PRIVATE}))["id"]
        ok(server.reward(id=several, index=1, correction=PRIVATE))
        ok(server.reward(id=several, index=0, value=1, name="private", feedback=PRIVATE))
        assert server.post_chat(model=PRIVATE).status_code == 404
        assert server.http.get(f"/v1/models/{PRIVATE}").status_code == 404
        assert server.http.get(f"/v1/{PRIVATE}").status_code == 404
        picture = ok(server.http.post("/v1/images/generations", json={"model": "painter", "prompt": PRIVATE}))
        steps = [{"observation": [0, 1]}, {"observation": [0, 1], "episode_id": PRIVATE}]
        with Client(f"grpc://{server.grpc_address}") as client:
            acted = [client.act("bandit", steps) for _ in range(2)]
        server.close()

    spans = collector.spans()
    parts = [root_of(str(part)) for part in InferenceId.parse(several).parts()]
    assert only(spans, name=f"text_completion {POLICY}", parent=None).links == parts
    kinds = [only(spans, parent=part).attributes["liveloop.reward.kinds"] for part in parts]
    assert kinds == [["text", "value"], ["correction"]]
    for name in ("POST /v1/chat/completions", "GET /v1/models/{model}"):
        refused = only(spans, name=name)
        assert (refused.attributes["http.response.status_code"], refused.has_failed) == (404, False)
    assert only(spans, at=root_of(picture["id"])).name == "generate_content painter"
    acts = [span.at for span in collector.spans("liveloop.v1.Inference/Act")]
    assert acts == [root_of(reply.steps[0].id) for reply in acted]
    assert b"private" not in collector.everything


def test_all_processes_keep_the_same_inferences_under_a_sampler_and_over_grpc(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.grpc_url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    for name, place in (("request", "ids"), ("reward", "parent")):
        with exporting_traces():
            spans = active_spans()
            for number in range(200):
                spans.end(spans.start(name, {}, 1, **{place: spans.root_of(str(number))}))
    roots = [span.at for span in collector.spans("request")]
    assert 30 < len(roots) < 70
    assert [span.parent for span in collector.spans("reward")] == roots
    assert {path for path, _ in collector.requests} == {"grpc"}
    assert {span.service for span in collector.spans()} == {"mine"}


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "true", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", ""),
        ("OTEL_TRACES_EXPORTER", "zipkin", "must be otlp or none"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "must be http/protobuf or grpc"),
    ],
)
def test_tracing_stays_off_and_a_wrong_variable_stops_nothing(
    collector, monkeypatch, caplog, name, value, warning
):
    monkeypatch.setenv(name, value)
    with exporting_traces():
        assert active_spans() is None
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


def test_without_its_package_tracing_names_the_extra(collector, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "liveloop_core.tracing.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with exporting_traces():
        assert active_spans() is None
    assert "install liveloop[otel]" in caplog.text


def test_what_is_off_is_not_imported():
    code = """
import sys, liveloop_server.tracing, liveloop_trainer.trackers.feed
from liveloop_core.tracing.switch import exporting_traces
with exporting_traces():
    assert not {"opentelemetry.sdk.trace", "wandb", "mlflow", "tensorboard"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.long
def test_up_sends_traces_and_curves_from_its_own_processes(collector, tmp_path):
    up = Up(tmp_path, None, **BANDIT, train={"batch_size": 8})
    up.config.write_text('report_to = ["tensorboard"]\n' + up.config.read_text())
    with up, Client(up.url) as client:
        ids = [action.id for action in client.act(POLICY, [{"observation": [0, 1]}] * 8).steps]
        for value, inference_id in enumerate(ids):
            ok(up.reward(id=inference_id, value=value))
        wait_for(lambda: up.status()["latest_version"], "a version")
    for inference_id in ids:
        names = {span.name for span in collector.spans() if span.at[0] == root_of(inference_id)[0]}
        assert names == {f"{kind} {POLICY}" for kind in ("inference", "reward", "train")}
    (curves,) = reading.tensorboard(tmp_path / ".liveloop" / "tensorboard").values()
    assert curves["reward/mean"][0][2] == 3.5
