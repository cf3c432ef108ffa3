"""With `rewards.missing`, silence is a reward only for what its client has received whole."""

import asyncio
import json
import select
import socket
import threading

import pytest

from liveloop_server.outbox import Outbox
from tests.policies.helpers import NO_END, rationed
from tests.rpc.stubs import Stubs, chat
from tests.server.silence import MISSING, after_the_window, is_marked_unread, logged_id
from tests.serving import ENDLESS, HELLO, POLICY, ok
from tests.waiting import wait_for

ROUTES = {
    "/v1/completions": {"prompt": "hello", "max_tokens": 60, "logit_bias": ENDLESS},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 60, "logit_bias": ENDLESS},
    "/v1/responses": {"input": "hello", "max_output_tokens": 60, "logit_bias": ENDLESS},
}
BANDIT = {
    "kind": "control",
    "observation_space": {"type": "box", "shape": [1]},
    "action_space": {"type": "discrete", "n": 3},
}


def post(server, route, body):
    """On a socket that nobody reads."""
    text = json.dumps(body)
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    connection.sendall(
        f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    )
    return connection


def wait_until_sent(connection, ending):
    def has_come():
        is_readable = select.select([connection], [], [], 0)[0]
        return is_readable and connection.recv(1 << 20, socket.MSG_PEEK).endswith(ending)

    wait_for(has_come, "the whole reply")


@pytest.mark.parametrize("route", ROUTES)
def test_silence_on_a_stream_that_was_closed_early_is_no_reward_but_a_thumb_is(start_server, redis, route):
    server, body = start_server(**MISSING), {"model": POLICY, "stream": True} | ROUTES[route]
    ids = []
    for _ in range(2):
        with rationed(server.policy.sampler, 40):
            with server.http.stream("POST", route, json=body) as reply:
                lines = reply.iter_lines()
                for _ in range(24):
                    next(lines)
            ids.append(logged_id(redis, len(ids)))
    assert all(0 < server.inference(name)["choices"][0]["delivered"] < 60 for name in ids)
    ok(server.reward(id=ids[1], value=1))
    assert server.http.post(route, json=body).is_success
    assert after_the_window(server, *ids, logged_id(redis, 2)) == ["undelivered", 1, 0]


def test_nor_is_it_on_a_grpc_stream_that_was_cancelled(start_server, redis):
    server = start_server(grpc=True, **MISSING)
    stubs = Stubs(server.grpc_address)
    with rationed(server.policy.sampler, 40):
        call = stubs.inference.StreamChat(chat(max_tokens=60, logit_bias=NO_END))
        for _ in range(4):
            next(call)
        call.cancel()
        cancelled = logged_id(redis, 0)
    list(stubs.inference.StreamChat(chat()))
    stubs.channel.close()
    assert after_the_window(server, cancelled, logged_id(redis, 1)) == ["undelivered", 0]


@pytest.mark.parametrize("stream", [True, False])
def test_nor_on_a_short_answer_that_lay_unread_in_its_socket(start_server, redis, stream):
    server, body = (
        start_server(**MISSING),
        {"model": POLICY, "prompt": "a", "max_tokens": 3, "stream": stream},
    )
    for is_read in (True, False):
        with post(server, "/v1/completions", body) as connection:
            wait_until_sent(connection, b"0\r\n\r\n" if stream else b"}")
            if is_read:
                connection.recv(1 << 20)
    read, unread = logged_id(redis, 0), logged_id(redis, 1)
    wait_for(lambda: is_marked_unread(redis, unread), "the reset")
    assert after_the_window(server, read, unread) == [0, "undelivered"]
    assert server.status()["rewards"]["accepted"] == 0


@pytest.mark.parametrize("when", ["before the reply", "after it"])
def test_nor_on_a_step_whose_caller_has_gone(start_server, redis, monkeypatch, when):
    server, body = start_server(**BANDIT, **MISSING), {"steps": [{"observation": [1.0]}]}
    heard = ok(server.http.post(f"/v1/policies/{POLICY}/act", json=body))["steps"][0]["id"]
    has_gone, secure = threading.Event(), Outbox.secure

    async def slowly(outbox):
        await asyncio.to_thread(has_gone.wait)
        await secure(outbox)

    if when == "before the reply":
        monkeypatch.setattr(Outbox, "secure", slowly)
    with post(server, f"/v1/policies/{POLICY}/act", body) as connection:
        unheard = logged_id(redis, 1)
        if when == "after it":
            wait_until_sent(connection, b"}")
    has_gone.set()
    wait_for(lambda: is_marked_unread(redis, unheard), "the server to notice")
    assert after_the_window(server, heard, unheard) == [0, "undelivered"]
