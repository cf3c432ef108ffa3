import inspect
import subprocess
import sys

import numpy as np
import pytest

import liveloop
from liveloop import AsyncClient, Client, LiveloopError
from liveloop_core.log.events import add_event
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.writer import Log
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.access import Access
from tests.policies.helpers import NO_END, paused, rationed
from tests.ports import reserved_port
from tests.serving import HELLO, POLICY, publish
from tests.waiting import wait_for

OPTIONS = {"max_tokens": 20, "seed": 3, "logit_bias": NO_END}


def test_generating(connect, server):
    client = connect(server.address + "/v1/")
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


def test_logprobs_are_those_logged(connect, server):
    client, options = connect(server.address), OPTIONS | {"logprobs": True}
    for whole, stream, prompt in [
        (client.chat, client.stream_chat, HELLO),
        (client.complete, client.stream_complete, "hello"),
    ]:
        answer = whole(POLICY, prompt, top_logprobs=1, **options)
        found, logged = answer.choices[0].logprobs, client.inference(answer.id)["choices"][0]["logprobs"]
        assert [entry.logprob for entry in found] == pytest.approx(logged, abs=1e-6)
        assert all(len(entry.top) == 1 and max(entry.top.values()) >= entry.logprob - 1e-6 for entry in found)
        streamed = [entry for delta in stream(POLICY, prompt, **options) for entry in delta.logprobs]
        assert [(entry.token, entry.top) for entry in streamed] == [(entry.token, {}) for entry in found]
        assert whole(POLICY, prompt, **OPTIONS).choices[0].logprobs == []


def test_metadata_is_recorded_in_any_spelling(connect, server):
    client = connect(server.address)

    def ask(**metadata):
        return client.chat(POLICY, HELLO, max_tokens=1, user="u", metadata=metadata).id

    for ending, expected in [(True, "terminated"), ("Truncated", "truncated"), ("false", None)]:
        found = client.inference(ask(episode_id=7, episode_end=ending, group_id="g", group_size="4", own="x"))
        labels = [found[name] for name in ("episode_id", "episode_end", "group_id", "task", "user")]
        assert labels == ["7", expected, "g", None, "u"]
    assert client.reward(ask(capture=False), 1).reason == "not_captured"


def test_a_closed_stream_stops_its_generation(server):
    with Client(server.address) as client, rationed(server.policy.sampler, 100):
        deltas = client.stream_chat(POLICY, HELLO, n=2, max_tokens=230, logit_bias=NO_END)
        first = next(deltas)
        deltas.close()
        wait_for(lambda: server.books()["logged"], "its record")
        assert client.inference(first.id)["choices"][0]["finish_reason"] == "cancelled"


def test_a_server_that_says_nothing_times_out(connect, server):
    with paused(server.policy.sampler), pytest.raises(LiveloopError, match="no answer from") as caught:
        connect(server.address, timeout=0.2).chat(POLICY, HELLO)
    assert caught.value.status is None


def test_rewarding(connect, server):
    client = connect(server.address)
    first, second = (client.chat(POLICY, HELLO, n=3, max_tokens=1).id for _ in range(2))
    receipts = [
        client.pick(first, 1, shown=range(2)),
        client.reward(second, np.float32(0.5), index=2, name="thumb"),
        client.discard(second, index=0),
        client.reward_episode(POLICY, "e", True),
        client.correct(second, "né\0\n", index=1),
        client.reward("nonsense", 1),
    ]
    assert [receipt.status for receipt in receipts] == ["accepted"] * 5 + ["invalid_id"]
    assert [choice["reward"] for choice in client.inference(first)["choices"]] == [0, 1, None]
    assert client.inference(second)["choices"][2]["rewards"] == {"thumb": 0.5}
    assert len(client.rewards([{"id": "nonsense", "value": 1}] * 1500)) == 1500
    assert client.inference(second)["choices"][1]["correction"] == "né\0\n"
    assert len(client.rewards([{"id": "nonsense", "correction": "語" * 65_536}] * 50)) == 50


def test_events_are_read_in_order_from_any_point(connect, server, redis):
    client, keys = connect(server.address), Keys(POLICY)
    assert client.events(POLICY) == []
    for step in range(120):
        add_event(change := Change(), keys.events, {"step": step, "kl": {"a": float("nan")}})
        apply(redis, keys, [change])
    newest = client.events(POLICY)
    assert [event["step"] for event in newest] == list(range(20, 120))
    assert newest[0] == {"id": newest[0]["id"], "step": 20, "kl": {"a": None}}
    assert client.events(POLICY, after=newest[0]["id"], limit=2) == newest[1:3]
    assert client.events(POLICY, after=newest[-1]["id"]) == []
    assert client.events(POLICY, after="0", limit=1)[0]["step"] == 0
    for param, value in [("limit", 0), ("limit", 1001), ("after", "+"), ("after", "9" * 20)]:
        with pytest.raises(LiveloopError, match=param) as caught:
            client.events(POLICY, **{param: value})
        assert caught.value.status == 400


def test_an_inference_shows_its_options_and_the_critic_s_value(connect, server, redis):
    made = Record(
        id=str(InferenceId(POLICY)),
        language={"options": [{"token_ids": ids} for ids in ([1, 2], [3], [4])]},
        outputs=[
            {
                "logprobs": [-0.5],
                "values": [0.25],
                "alternatives": [{"ids": [2, 0], "logprobs": [-1, -0.5], "complete": True}],
                "language": {"token_ids": [1, 2]},
            }
        ],
    )
    Log(redis).append([(POLICY, made)])
    client = connect(server.address)
    found, plain = (client.inference(each) for each in (made.id, server.chat(logprobs=True)["id"]))
    first = {"token_ids": [1, 2], "text": server.policy.tokenizer.decode([1, 2])}
    assert (found["options"][0], len(found["options"]), plain["options"]) == (first, 3, [])
    names = ("value", "option", "distribution")
    distribution = [{"option": 2, "logprob": -1}, {"option": 0, "logprob": -0.5}]
    assert [found["choices"][0][name] for name in names] == [0.25, 0, distribution]
    assert [plain["choices"][0][name] for name in names] == [None, None, []]


def test_administering_with_keys_from_the_environment(connect, start_server, probing_scorer, monkeypatch):
    server = start_server(access=Access("a", "b"))
    monkeypatch.setenv("LIVELOOP_URL", server.address)
    monkeypatch.setenv("LIVELOOP_ADMIN_KEY", "b")
    client = connect(None, api_key="a")
    for _ in range(2):
        publish(server.policy, probing_scorer)
    assert client.reload(POLICY, 1)["version"] == client.chat(POLICY, HELLO, max_tokens=1).policy_version == 1
    assert client.resume(POLICY)["version"] == client.policies()[0]["version"] == 2
    assert client.rollback(POLICY, to=0)["version"] == client.status(POLICY)["version"] == 0
    assert [version["version"] for version in client.versions(POLICY, limit=1, before=2)] == [1]
    with pytest.raises(LiveloopError, match="LIVELOOP_ADMIN_KEY") as caught:
        connect(None, admin_key="a").policies()
    assert (caught.value.status, caught.value.code) == (401, "invalid_api_key")


def test_refusals_are_raised_with_their_cause(connect, server, scheme):
    client = connect(server.address)
    with pytest.raises(LiveloopError, match="does not exist") as caught:
        list(client.stream_chat("other", HELLO))
    assert (caught.value.status, caught.value.code, caught.value.param) == (404, "model_not_found", "model")
    with pytest.raises(LiveloopError, match="finite"):
        client.reward("id", float("nan"))
    with pytest.raises(LiveloopError, match=r"'\.\./x\?' does not exist"):
        client.status("../x?")
    with pytest.raises(LiveloopError, match="no answer from") as caught:
        connect(f"{scheme}://127.0.0.1:{reserved_port()}".removeprefix("http://")).status(POLICY)
    assert caught.value.status is None


def test_bad_requests_get_the_same_status_code_and_param(connect, server):
    client = connect(server.address)

    def refusal(call, *arguments, **options):
        with pytest.raises(LiveloopError) as caught:
            call(*arguments, **options)
        return caught.value.status, caught.value.code, caught.value.param

    for name, value in {"n": -1, "temperature": "hot", "seed": 2**70, "top_p": float("inf")}.items():
        assert refusal(client.chat, POLICY, HELLO, **{name: value}) == (400, "invalid_request", name)
    assert refusal(client.chat, POLICY, HELLO, use_beam_search=True)[1:] == (
        "unsupported_parameter",
        "use_beam_search",
    )
    assert refusal(client.chat, POLICY, [{"role": "x", "content": "y"}])[2] == "messages.0.role"
    assert refusal(client.rewards, [{"id": "x", "value": 1}, {"id": 5, "value": 1}])[2] == "[1].id"
    assert refusal(client.pick, "x", 0, shown=[]) == (400, "invalid_request", "[0]")
    assert refusal(client.complete, POLICY, "x" * (8 << 20)) == (413, "too_large", None)
    assert refusal(client.reload, POLICY, -1) == (400, "invalid_request", "version")
    assert refusal(client.reload, POLICY, 9)[0] == refusal(client.inference, "x")[0] == 404
    assert refusal(client.versions, POLICY, limit=0)[0] == 400
    assert refusal(client.rollback, POLICY)[0] == 409


def test_grpc_names_its_extra_where_it_is_missing():
    code = "import sys, liveloop; sys.modules['grpc'] = None; liveloop.Client('grpc://127.0.0.1:1')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "LiveloopError: a grpc:// URL needs grpc: install liveloop[grpc]" in result.stderr


def test_both_clients_take_the_same_arguments():
    def methods(kind):
        public = {
            name: method for name, method in vars(kind).items() if name[0] != "_" and "close" not in name
        }
        return {name: inspect.signature(method).parameters for name, method in public.items()}

    assert methods(Client) == methods(AsyncClient) != {}


def test_the_exports():
    names = """Acted Action Answer AsyncClient Choice Client CompareOptions Conditions Delta Filters Images
        LiveloopError Logprob MediaOptions Named Options Receipt RewardItem Step Video"""
    public = set(dir(liveloop)) - {"gym", "image_rewards", "realtime"}  # there once anything imports them
    assert liveloop.__all__ == sorted(name for name in public if name[0] != "_") == names.split()


def test_the_client_and_the_admin_commands_import_nothing_heavy():
    code = "import sys, liveloop_cli.main, liveloop_cli.admin; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "redis", "pydantic", "numpy", "google.protobuf", "grpc"} & set(modules)
