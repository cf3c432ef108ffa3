"""A thread that hangs in a model: its requests fail, the replica says so, and it recovers or ends."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from liveloop_policies import watchdog
from tests.control.stepping import SPACES
from tests.diffusion.pipelines import build, table
from tests.ports import reserved_port
from tests.processes import write_config
from tests.serving import POLICY, Api, ok, refusal
from tests.waiting import wait_for

HANGING_SERVER = """
import sys, threading
from liveloop_cli.main import main
from liveloop_policies import watchdog
from liveloop_policies.language.runners import PackedRunner
watchdog.LOOK_SECONDS = 0.02
PackedRunner.step = lambda *_: threading.Event().wait()
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.02)


@contextmanager
def hanging(model):
    released = threading.Event()
    hook = model.register_forward_pre_hook(lambda *_: released.wait() and None)
    try:
        yield
    finally:
        hook.remove()
        released.set()


def is_serving(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        return HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def assert_fails_and_recovers(server, model, ask):
    with hanging(model):
        for _ in ("under way", "new"):
            assert "hangs" in refusal(ask(), 503)["message"]
        assert not server.is_ready() and not is_serving(server)
    wait_for(server.is_ready, "the step's end")
    assert is_serving(server) and ok(ask())


def test_a_language_model_that_hangs(start_server):
    server = start_server(grpc=True)
    assert_fails_and_recovers(server, server.policy.sampler._engine._network.model, server.post_chat)


def test_a_pipeline_that_hangs(start_server, tmp_path):
    server = start_server(grpc=True, **table(build("flux", tmp_path / "flux")))

    def ask():
        return server.http.post("/v1/images/generations", json={"model": POLICY, "prompt": "red"})

    assert_fails_and_recovers(server, server.policy.sampler.pipeline.transformer, ask)


def test_a_control_policy_that_hangs(start_server, monkeypatch):
    monkeypatch.setattr("liveloop_server.control.policy._LIGHT_WORK", 0)  # so that it runs on a thread
    server = start_server(grpc=True, kind="control", **SPACES)
    acting, released = server.policy._acting, threading.Event()
    monkeypatch.setattr(server.policy, "_acting", lambda *work: released.wait() and acting(*work))

    def ask():
        return server.http.post(f"/v1/policies/{POLICY}/act", json={"steps": [{"observation": [0] * 4}]})

    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(ask)
        try:
            wait_for(lambda: not server.is_ready(), "the hang to be noticed", 10)
            assert server.policy.is_hung and not is_serving(server)
            assert "hangs" in refusal(ask(), 503)["message"]
        finally:
            released.set()
    assert ok(under_way.result()) and server.is_ready()


@pytest.mark.parametrize(
    ("is_on_cpu", "cpu_seconds", "looks"),
    [(True, lambda _: 7.0, 21), (True, float, 1800), (False, float, 300), (False, lambda _: None, 300)],
    ids=["idle", "a long prefill", "spinning", "unknown"],
)
def test_a_step_that_computes_gets_far_longer_than_one_that_does_not(is_on_cpu, cpu_seconds, looks):
    silence = watchdog.Silence(is_on_cpu)
    for look in range(1, looks + 1):
        assert not silence.is_hang
        silence.look(cpu_seconds(look))
    assert silence.is_hang


def test_a_server_whose_thread_stays_stuck_ends_so_as_to_be_restarted(folder, redis, shared_redis, tmp_path):
    config, port = write_config(tmp_path / "liveloop.toml", folder), reserved_port()
    flags = [f"--dir={tmp_path}", f"--redis={shared_redis.url}", f"--port={port}", "--grpc-port=0"]
    command = [sys.executable, "-c", HANGING_SERVER, "serve", config, *flags]
    api = Api(f"http://127.0.0.1:{port}")
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server, closing(api):
        try:
            wait_for(api.is_ready, "the server", 240)
            assert "hangs" in refusal(api.post_chat(), 503)["message"]
            assert "still hangs, so this server ends" in server.communicate(timeout=60)[1]
            assert server.returncode == 1
        finally:
            server.kill()
