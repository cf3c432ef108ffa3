"""What clients send, both before a snapshot and after it."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

from liveloop_core.config import Config
from liveloop_trainer.daemon import run_trainer
from tests.serving import POLICY, ok
from tests.waiting import wait_for


def act(server, steps, policy=POLICY):
    replies = ok(server.http.post(f"/v1/policies/{policy}/act", json={"steps": steps}))["steps"]
    assert not any(reply.get("error") for reply in replies), replies
    return replies


def play(server, names, actions, policy=POLICY, ends=True, first=0, last=None, worth=None, **opening):
    """Episodes side by side, from the step `first`, which follows the replies `last`. Returns each step's."""
    steps = []
    for number in range(first, first + actions + ends):
        asked = [
            {"episode_id": name, "step": number, "observation": [at / 4, number % 5 / 4, -1]}
            | {"terminated": number == first + actions}
            for at, name in enumerate(names)
        ]
        for at, step in enumerate(asked):
            if number:
                reward = worth(last[at]) if worth else last[at]["action"] + (at + number) % 3 / 4
                step |= {"state": last[at]["state"], "reward": reward}
            else:
                step |= opening
        steps.append(last := act(server, asked, policy))
    return steps


def click_until(server, is_done):
    """Lone steps, of which every other one is clicked. Returns their ids."""
    ids = []
    while not is_done():
        wave = [reply["id"] for reply in act(server, [{"observation": [at / 8, 0, 1]} for at in range(8)])]
        ok(server.http.post("/v1/rewards", json=[{"id": own, "value": 1} for own in wave[::2]]))
        ids += wave
        time.sleep(0.5)  # an answer is silent only after a second
    return ids


def offer(server, count, user="", **features):
    """Four lone steps with so many candidates, of which the first is best. Returns the replies."""
    items = [[1 - at / 4, at % 2] for at in range(count)]
    candidates = [{"unnamed": item} | features for item in items] if features else items
    named = {"user": user} if user else {}
    return act(server, [{"observation": [at / 4, 0, 1], "candidates": candidates} | named for at in range(4)])


def film(server, name, first, end, ends=False, last=None, **labels):
    """Steps of the policy `camera`, each a stack of two frames. Returns the last reply that has an action."""
    for number in range(first, end):
        stack = [[[(frame * 7 + row) % 256] * 16 for row in range(16)] for frame in (number, number + 1)]
        step = {"episode_id": name, "step": number, "observation": stack} | labels
        if number:
            step |= {"state": last["state"], "reward": number % 2, "terminated": ends and number == end - 1}
        (reply,) = act(server, [step], "camera")
        last = last if step.get("terminated") else reply
    return last


def rate(server, replies):
    rewards = [{"id": reply["id"], "value": at % 2} for at, reply in enumerate(replies)]
    ok(server.http.post("/v1/rewards", json=rewards))


def ask(server, policy=POLICY, **fields):
    return server.chat(model=policy, messages=[{"role": "user", "content": "hello"}], **fields)["id"]


def teach(server, policy=POLICY, **fields):
    """Four answers to one prompt, of which one is picked."""
    ok(server.reward(id=(answer := ask(server, policy, n=4, **fields)), chosen=1))
    return answer


def status(server, policy=POLICY):
    return ok(server.http.get(f"/admin/policies/{policy}"))


def wait_until(server, policy=POLICY, **fields):
    """The status, once it has these."""
    wait_for(lambda: fields.items() <= status(server, policy).items(), fields)
    return status(server, policy)  # read again, since its books may predate its version


@contextmanager
def training(server):
    """Of all its policies. Yields what stops the trainer."""
    config = Config(policies={name: own.config for name, own in server.service.policies.items()})
    policy, stop = server.policy, threading.Event()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(run_trainer, config, policy.client, policy.registry.store, stop)
        try:
            yield stop
        finally:
            stop.set()
            run.result()


@contextmanager
def webhook():
    """Yields the decisions that are posted to $WEBHOOK."""
    posted = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response_only(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            with patch.dict(os.environ, WEBHOOK=f"http://127.0.0.1:{server.server_port}"):
                yield posted
        finally:
            server.shutdown()


def learn_chats(server, answer, user="ann"):
    """Queue a file of four."""
    turns = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": answer}]
    lines = f"{json.dumps({'messages': turns, 'user': user})}\n" * 4
    return ok(server.http.post(f"/admin/policies/{POLICY}/learn", content=lines))
