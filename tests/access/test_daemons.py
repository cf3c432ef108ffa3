"""Real daemons with everything on: keys, TLS, metrics and JSON logs."""

import asyncio
import json
import os
import ssl
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from liveloop import AsyncClient, Client, LiveloopError
from liveloop_cli.embedded_redis import find_server
from tests.access.helpers import (
    ADMIN_KEY,
    API_KEY,
    CONTROL,
    REWARD_KEY,
    STEP,
    Scrape,
    bearer,
    write_certificates,
)
from tests.ports import reserved_port
from tests.processes import LIVELOOP, run, write_config
from tests.serving import POLICY
from tests.waiting import wait_for

KEYS = {"LIVELOOP_API_KEY": API_KEY, "LIVELOOP_ADMIN_KEY": ADMIN_KEY, "LIVELOOP_REWARD_KEY": REWARD_KEY}


@pytest.fixture
def config(tmp_path):
    return write_config(tmp_path / "liveloop.toml", None, **CONTROL, train={"batch_size": 16})


@contextmanager
def running(command, folder):
    with (
        (folder / "log").open("ab") as log,
        subprocess.Popen(command, cwd=folder, env=os.environ | KEYS, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def answer(http, url, key=None):
    with suppress(httpx.TransportError):
        return http.get(url, headers=bearer(key))
    return None


@pytest.mark.long
def test_up_serves_and_trains_over_tls(config, tmp_path, monkeypatch, redis, shared_redis):
    authority, certificate, key = write_certificates(tmp_path)
    port, grpc_port, metrics_port = (reserved_port() for _ in range(3))
    flags = [f"--port={port}", f"--grpc-port={grpc_port}", f"--metrics-port={metrics_port}"]
    flags += ["--tls-cert", certificate.name, "--tls-key", key.name, "--log-format=json"]
    rest, grpc = f"https://127.0.0.1:{port}", f"grpcs://127.0.0.1:{grpc_port}"
    http = httpx.Client(verify=ssl.create_default_context(cafile=authority), trust_env=False)
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)

    async def policies(url):
        async with AsyncClient(url, ca_file=authority) as client:
            return await client.policies()

    with http, running([*LIVELOOP, "up", config, "--redis", shared_redis.url, *flags], tmp_path) as up:
        wait_for(lambda: up.poll() is not None or answer(http, f"{rest}/readyz"), "the server", 180)
        for url in (rest, grpc, rest.replace("https", "http"), grpc.replace("grpcs", "grpc")):
            with Client(url) as client, pytest.raises(LiveloopError, match="no answer"):
                client.policies()
        assert [asyncio.run(policies(url))[0]["policy"] for url in (rest, grpc)] == [POLICY] * 2
        monkeypatch.setenv("LIVELOOP_CA_FILE", str(authority))
        for url in (rest, grpc):
            with Client(url) as client:
                actions = client.act(POLICY, [STEP] * 8).steps
                client.rewards([{"id": each.id, "value": at % 2} for at, each in enumerate(actions)])
        metrics = f"https://127.0.0.1:{metrics_port}/metrics"
        assert wait_for(lambda: answer(http, metrics), "the trainer").status_code == 401

        def scrape():
            return Scrape.of(answer(http, metrics, API_KEY))

        wait_for(lambda: scrape()("trainer_updates_total") == 1, "an update")
        wait_for(lambda: scrape()("inferences_trained_total") == 16, "the books")
        assert scrape()("update_reward", policy=POLICY) == 0.5
        said = [
            answer(http, url, ADMIN_KEY).text
            for url in (metrics, f"{rest}/metrics", f"{rest}/admin/policies")
        ]
    assert up.returncode == 0
    log = (tmp_path / "log").read_text()
    entries = [json.loads(line) for line in log.splitlines()]
    assert {entry["process"] for entry in entries} >= {"serve", "train"}
    assert rest in log and grpc in log
    secrets = [*KEYS.values(), httpx.URL(shared_redis.url).password]
    assert not [secret for secret in secrets if secret in "".join([log, *said])]


def test_a_redis_that_quotes_its_password_leaks_nothing(config, tmp_path):
    redis_port, port, password = reserved_port(), reserved_port(), "password-of-redis"
    # With no AUTH, it answers "unknown command 'AUTH', with args beginning with: ...".
    redis = [find_server(), "--bind", "127.0.0.1", "--port", str(redis_port), "--rename-command", "AUTH", ""]
    serve = [*LIVELOOP, "serve", config, f"--redis=redis://:{password}@127.0.0.1:{redis_port}"]
    with (
        running(redis, tmp_path),
        running([*serve, f"--port={port}", "--grpc-port=0"], tmp_path),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        reply = wait_for(lambda: answer(http, "/admin/policies", ADMIN_KEY), "the server", 180)
        assert Scrape.of(answer(http, "/metrics", API_KEY))("redis_up") == 0
    for text in (reply.text, (tmp_path / "log").read_text()):
        assert "'***'" in text and password not in text


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("up", ["--tls-cert=none.pem", "--tls-key=none.pem"], "cannot read --tls-cert"),
        ("serve", ["--tls-cert=none.pem"], "go together"),
        ("train", ["--metrics-port=0", "--metrics-host=0.0.0.0"], "needs keys"),
    ],
)
def test_a_mistake_is_refused_before_a_model_is_looked_for(tmp_path, shared_redis, command, flags, cause):
    result = run(command, "--model=./none", "--redis", shared_redis.url, *flags, cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr
