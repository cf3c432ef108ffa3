import asyncio
import inspect
import subprocess
import sys

import numpy as np
import pytest

import liveloop
from liveloop import AsyncClient, Client, LiveloopError
from liveloop_cli.embedded_redis import free_port
from liveloop_server.access import Access
from tests.policies.helpers import NO_END
from tests.serving import HELLO, POLICY, publish

OPTIONS = {"max_tokens": 20, "seed": 3, "logit_bias": NO_END}


class Blocking:
    """An AsyncClient behind the calls of a Client."""

    def __init__(self, runner, client):
        self._runner, self._client = runner, client

    def __getattr__(self, name):
        async def call(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return [delta async for delta in result] if inspect.isasyncgen(result) else await result

        return lambda *arguments, **options: self._runner.run(call(*arguments, **options))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    with asyncio.Runner() as runner:
        clients = []

        def make(url, **options):
            is_sync = request.param == "sync"
            clients.append(
                Client(url, **options) if is_sync else Blocking(runner, AsyncClient(url, **options))
            )
            return clients[-1]

        yield make
        for client in clients:
            client.close() if request.param == "sync" else client.aclose()


def test_generating(connect, server):
    client = connect(server.url + "/v1/")
    for whole, stream, prompt in [
        (client.chat, client.stream_chat, HELLO),
        (client.complete, client.stream_complete, (1, 2)),
    ]:
        answer = whole(POLICY, prompt, n=2, **OPTIONS)
        deltas = list(stream(POLICY, prompt, n=2, **OPTIONS))
        assert (answer.policy_version, answer.completion_tokens) == (0, 40)
        for index, choice in enumerate(answer.choices):
            assert "".join(delta.text for delta in deltas if delta.index == index) == choice.text != ""
        assert client.inference(deltas[0].id)["choices"][0]["delivered"] == 20


def test_rewarding(connect, server):
    client = connect(server.url)
    first, second = (client.chat(POLICY, HELLO, n=3, max_tokens=1).id for _ in range(2))
    receipts = [
        client.pick(first, 1, shown=range(2)),
        client.reward(second, np.float32(0.5), index=2, name="thumb"),
        client.discard(second, index=0),
        client.reward_episode(POLICY, "e", 1),
        client.reward("nonsense", 1),
    ]
    assert [receipt.status for receipt in receipts] == ["accepted"] * 4 + ["invalid_id"]
    assert [choice["reward"] for choice in client.inference(first)["choices"]] == [0, 1, None]
    assert client.inference(second)["choices"][2]["rewards"] == {"thumb": 0.5}
    assert len(client.rewards([{"id": "nonsense", "value": 1}] * 1500)) == 1500


def test_administering_with_keys_from_the_environment(connect, start_server, probing_scorer, monkeypatch):
    server = start_server(access=Access("a", "b"))
    monkeypatch.setenv("LIVELOOP_URL", server.url)
    monkeypatch.setenv("LIVELOOP_ADMIN_KEY", "b")
    client = connect(None, api_key="a")
    for _ in range(2):
        publish(server.policy, probing_scorer)
    assert client.reload(POLICY, 1)["version"] == client.chat(POLICY, HELLO, max_tokens=1).policy_version == 1
    assert client.resume(POLICY)["version"] == client.policies()[0]["version"] == 2
    assert client.rollback(POLICY, to=0)["version"] == client.status(POLICY)["version"] == 0
    assert [version["version"] for version in client.versions(POLICY, limit=1, before=2)] == [1]


def test_refusals_are_raised_with_their_cause(connect, server):
    client = connect(server.url)
    with pytest.raises(LiveloopError, match="does not exist") as caught:
        list(client.stream_chat("other", HELLO))
    assert (caught.value.status, caught.value.code, caught.value.param) == (404, "model_not_found", "model")
    with pytest.raises(LiveloopError, match="finite"):
        client.reward("id", float("nan"))
    with pytest.raises(LiveloopError, match=r"'\.\./x\?' does not exist"):
        client.status("../x?")
    with pytest.raises(LiveloopError, match="no answer from") as caught:
        connect(f"127.0.0.1:{free_port()}").status(POLICY)
    assert caught.value.status is None


def test_both_clients_take_the_same_arguments():
    def methods(kind):
        public = {
            name: method for name, method in vars(kind).items() if name[0] != "_" and "close" not in name
        }
        return {name: inspect.signature(method).parameters for name, method in public.items()}

    assert methods(Client) == methods(AsyncClient) != {}


def test_the_exports():
    names = "Answer AsyncClient Choice Client Delta LiveloopError Logprob Options Receipt RewardItem"
    assert liveloop.__all__ == [name for name in dir(liveloop) if name[0] != "_"] == names.split()


def test_the_client_and_the_admin_commands_import_nothing_heavy():
    code = "import sys, liveloop_cli.main, liveloop_cli.admin; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "redis", "pydantic", "numpy", "google.protobuf"} & set(modules)
