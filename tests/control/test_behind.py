"""A bandit whose steps come faster than the real trainer learns."""

import threading

import pytest

from liveloop_core.log.ledger import Ledger
from liveloop_core.redis.keys import Keys
from liveloop_trainer.batching import order
from liveloop_trainer.learner.update import Learner
from tests.control.live import client_of, training
from tests.serving import POLICY
from tests.waiting import wait_for

BATCH, ITEMS = 24, 3
SPACES = {
    "observation_space": {"type": "box", "shape": [1]},
    "action_space": {"type": "discrete", "n": ITEMS},
}
TRAIN = {
    "batch_size": BATCH,
    "passes": 6,
    "minibatches": 1,
    "critic_epochs": 1,
    "learning_rate": 0.005,
    "entropy_bonus": 0.4,
}


@pytest.fixture
def turns(monkeypatch):
    """The trainer makes one update for each release of this, so that the test sets the pace."""
    turns, update = threading.Semaphore(0), Learner.update

    def update_in_turn(*arguments):
        turns.acquire()
        return update(*arguments)

    monkeypatch.setattr(Learner, "update", update_in_turn)
    return turns


@pytest.mark.long
def test_it_follows_a_new_best_item_and_the_backlog_does_not_teach_the_old_one_back(
    start_server, redis, turns, monkeypatch
):
    monkeypatch.setattr(order, "PLENTY", 8 * BATCH)
    monkeypatch.setattr("liveloop_trainer.intake._UPDATING_GATHER_SECONDS", 0)
    monkeypatch.setattr("liveloop_trainer.intake._GATHER_SECONDS", 0)
    server, ledger = start_server(kind="control", train=TRAIN, **SPACES), Ledger(redis, POLICY)

    def share(item):
        steps = client.act(POLICY, [{"observation": [1.0]}] * 512, capture=False).steps
        return sum(step.action == item for step in steps) / 512

    def update_once():
        done = redis.xlen(Keys(POLICY).history)
        turns.release()
        wait_for(lambda: redis.xlen(Keys(POLICY).history) > done, "the update")

    def flood(best, updates):
        """Three batches come for each that is trained on."""
        for _ in range(updates):
            steps = client.act(POLICY, [{"observation": [1.0]}] * 3 * BATCH).steps
            client.rewards([{"id": step.id, "value": float(step.action == best)} for step in steps])
            wait_for(lambda: (books := ledger.books()).waiting == books.counts["ready"], "the join")
            update_once()
            server.wait_for_version(server.status()["released_version"])

    with client_of(server) as client, training(server):
        try:
            flood(best=0, updates=6)
            old = share(0)
            flood(best=1, updates=20)
            new = share(1)
        finally:
            turns.release(10_000)
        wait_for(lambda: ledger.books().waiting < BATCH, "the rest")
        server.wait_for_version(server.status()["released_version"])
        assert old > 0.5 and new > 0.5 and share(1) > 0.5
