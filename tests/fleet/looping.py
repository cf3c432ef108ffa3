"""The whole loop in one process, with control policies, which start fastest."""

import threading
from contextlib import ExitStack, closing, contextmanager

from liveloop import Client
from liveloop_core.config import Config
from liveloop_core.redis.connection import connect
from liveloop_trainer.daemon import run_trainer
from tests.serving import POLICY, Server
from tests.waiting import wait_for

BATCH = 16
BANDIT = {
    "kind": "control",
    "hidden_size": 8,
    "observation_space": {"type": "box", "shape": [1]},
    "action_space": {"type": "discrete", "n": 2},
    "train": {"batch_size": BATCH, "minibatches": 1, "critic_epochs": 1},
}


@contextmanager
def running_loop(redis_url, store, folder, others=(), **settings):
    """A replica and a trainer of POLICY and of `others`. Yields a client and the replica."""
    table, stop = BANDIT | settings, threading.Event()
    with ExitStack() as stack:
        server = Server(
            None, redis_url, store, folder / "spool", others=dict.fromkeys(others, table), **table
        )
        stack.enter_context(closing(server))
        config = Config(policies=dict.fromkeys((POLICY, *others), server.policy.config))
        arguments = (config, stack.enter_context(connect(redis_url)), store, stop)
        (trainer := threading.Thread(target=run_trainer, args=arguments)).start()
        stack.callback(trainer.join)
        stack.callback(stop.set)
        yield stack.enter_context(Client(server.url)), server


def play(client, policy=POLICY):
    """One batch of rewarded actions. Returns the rewards' statuses."""
    steps = client.act(policy, [{"observation": [at / BATCH]} for at in range(BATCH)]).steps
    items = [{"id": step.id, "value": at % 3 + step.action} for at, step in enumerate(steps)]
    return {receipt.status for receipt in client.rewards(items)}


def wait_until_served(client, batches, policy=POLICY):
    """Until exactly that many are trained on, and every replica serves the result."""

    def is_served():
        try:
            status = client.status(policy)
        except Exception as error:
            assert getattr(error, "code", None) == "unavailable", error
            return False
        served = {replica["version"] for replica in status["replicas"]}
        return (
            status["inferences"]["trained"] >= batches * BATCH
            and served == {status["latest_version"]}
            and status
        )

    status = wait_for(is_served, f"{batches} batches of {policy} to be trained on and served", 120)
    assert status["inferences"] == {
        "logged": batches * BATCH,
        "waiting": 0,
        "trained": batches * BATCH,
        "dropped": {},
    }
    assert status["latest_version"] > 0
    return status
