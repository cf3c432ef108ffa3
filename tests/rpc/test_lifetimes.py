"""Calls that end early, and servers that start and stop."""

import re
import socket
import subprocess
import threading

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from liveloop_core.formats import decode
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1 import admin_pb2 as admin
from liveloop_proto.v1.record_pb2 import RecordBatch
from tests.policies.helpers import paused
from tests.processes import LIVELOOP, run, write_config
from tests.rpc.stubs import Stubs, chat, refusal
from tests.serving import POLICY
from tests.waiting import wait_for


def admitted(server):
    return len(server.policy.sampler._engine._admitted)


def logged_outputs(server, redis):
    wait_for(lambda: server.books()["logged"], "the record")
    ((_, fields),) = redis.xrange(Keys(POLICY).records)
    return decode(RecordBatch, fields[b"batch"]).records[0].outputs


@pytest.mark.parametrize("ending", ["CANCELLED", "DEADLINE_EXCEEDED"])
def test_a_call_that_ends_early_frees_its_place_and_nothing_is_delivered(start_rpc, redis, ending):
    server, stubs = start_rpc(max_running=1, max_queue=0)
    stubs.inference.Chat(chat(metadata={"capture": False}))  # what is slow only once is off the deadline
    with paused(server.policy.sampler):
        call = stubs.inference.Chat.future(chat(), timeout=None if ending == "CANCELLED" else 5)
        if ending == "CANCELLED":
            wait_for(lambda: admitted(server), "the request")
            assert refusal(stubs.inference.Chat, chat())[:2] == ("RESOURCE_EXHAUSTED", "overloaded")
            assert ("grpc-retry-pushback-ms", "1000") in stubs.inference.Chat.future(
                chat()
            ).trailing_metadata()
            call.cancel()
        (output,) = logged_outputs(server, redis)
    assert (call.code().name, output.finish_reason, output.delivered) == (ending, "cancelled", 0)
    assert stubs.inference.Chat(chat()).choices


@pytest.mark.parametrize("method", ["StreamChat", "Chat"])
def test_what_piles_up_behind_a_stalled_client_is_not_delivered(start_rpc, redis, method):
    server, _ = start_rpc()
    stubs = Stubs(server.grpc_address, ("grpc.http2.bdp_probe", 0))  # so that its window stays at 64 KiB
    call = stubs.channel.stream_stream(f"/liveloop.v1.Inference/{method}")
    with paused(server.policy.sampler):
        unread = call(iter([chat(n=16, max_tokens=50, top_logprobs=20).SerializeToString()]))
        wait_for(lambda: admitted(server), "the request")
    wait_for(lambda: not admitted(server), "the last token")
    unread.cancel()
    stubs.channel.close()
    delivered = sum(output.delivered for output in logged_outputs(server, redis))
    assert 0 < delivered < 400 if method == "StreamChat" else delivered == 0


def test_a_cancelled_import_leaves_nothing(start_rpc, tmp_path):
    def messages():
        yield admin.ImportVersionRequest(policy=POLICY, size=1000, data=b"part")
        cancelled.wait(60)

    (server, stubs), cancelled = start_rpc(), threading.Event()
    call = stubs.admin.ImportVersion.future(messages())
    wait_for(lambda: list(tmp_path.glob("transfer-*")), "the upload")
    call.cancel()
    cancelled.set()
    wait_for(lambda: not list(tmp_path.glob("transfer-*")), "its removal")
    assert len(server.versions()) == 1


def test_a_failing_model_gives_an_error_and_the_server_carries_on(start_rpc):
    def fail(*_):
        raise RuntimeError("out of memory")

    server, stubs = start_rpc()
    hook = server.policy.sampler._engine._network.model.register_forward_pre_hook(fail)
    for method in (stubs.inference.Chat, stubs.inference.StreamChat):
        assert refusal(method, chat())[0] == "INTERNAL"
    hook.remove()
    assert stubs.inference.Chat(chat()).choices


def test_health_follows_readiness(start_rpc, monkeypatch):
    server, stubs = start_rpc()
    news = stubs.health.Watch(HealthCheckRequest(service="liveloop.v1.Inference"))
    assert next(news).status == HealthCheckResponse.SERVING
    with monkeypatch.context() as dead_engine:
        dead_engine.setattr(type(server.policy.sampler), "is_ready", False)
        assert (server.is_ready(), stubs.state()) == (False, "NOT_SERVING")
        assert next(news).status == HealthCheckResponse.NOT_SERVING
    assert (next(news).status, stubs.state()) == (HealthCheckResponse.SERVING, "SERVING")
    assert refusal(stubs.health.Check, HealthCheckRequest(service="other"))[0] == "NOT_FOUND"


def test_a_drain_tells_health_refuses_new_calls_and_finishes_the_rest(start_rpc):
    server, stubs = start_rpc()
    news = stubs.health.Watch(HealthCheckRequest())
    assert next(news).status == HealthCheckResponse.SERVING
    with paused(server.policy.sampler):
        call = stubs.inference.Chat.future(chat())
        wait_for(lambda: admitted(server), "the request")
        server.stop.set()
        assert [each.status for each in news] == [HealthCheckResponse.NOT_SERVING]
        wait_for(lambda: not server.is_ready(), "REST's port to close")
        assert stubs.state() == "NOT_SERVING"
        assert refusal(stubs.inference.Chat, chat())[:2] == ("UNAVAILABLE", "unavailable")
    assert call.result().usage.completion_tokens == 4


def test_the_port_is_not_shared(start_rpc):
    server, _ = start_rpc()
    host, port = server.grpc_address.split(":")
    with pytest.raises(OSError, match="already in use"):
        socket.create_server((host, int(port)), reuse_port=True)


@pytest.mark.parametrize("command", ["up", "serve"])
def test_a_port_in_use_is_refused_before_the_model_is_looked_for(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run(command, "--model=./absent", "--port=0", f"--grpc-port={port}", cwd=tmp_path)
    assert result.returncode == 2
    assert re.fullmatch(rf"liveloop: .* port {port}: .*already in use; see --grpc-port\n", result.stderr)


def test_serve_logs_its_port_and_on_sigterm_ends_its_streams_and_exits_0(
    folder, redis, shared_redis, tmp_path
):
    config = write_config(tmp_path / "liveloop.toml", folder, max_running=1)
    command = [*LIVELOOP, "serve", config, "--port=0", "--grpc-port=0", f"--redis={shared_redis.url}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if "grpc://" in line).split("grpc://")[1].strip()
            stubs = Stubs(address)
            wait_for(lambda: stubs.state() == "SERVING", "readiness")
            assert "version 0 on" in run("status", "--url", f"grpc://{address}").stdout
            stream = stubs.inference.StreamChat(chat(n=4, max_tokens=200))
            next(stream)
        finally:
            process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 800
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0
    ((_, fields),) = redis.xrange(Keys(POLICY).records)
    assert [output.delivered for output in decode(RecordBatch, fields[b"batch"]).records[0].outputs] == [
        200
    ] * 4
    with stubs.channel, pytest.raises(grpc.RpcError):
        stubs.state()
