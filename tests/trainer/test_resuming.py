"""An update of several steps in the daemon: what it leaves behind, and how it goes on after a kill."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import safetensors

from liveloop_core.config import TrainConfig
from liveloop_core.log.updates import UpdateLog
from liveloop_core.redis.lease import Lease
from liveloop_core.versions.registry import Registry
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights, read_tensors, read_weights
from liveloop_trainer import journal
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.learner.update import Learner
from tests.core.helpers import KEYS, POLICY
from tests.trainer.serving import assert_identical

PPO = {
    "algorithm": "ppo",
    "batch_size": 12,
    "learning_rate": 1e-3,
    "checkpoint_interval": "0s",
    "max_wait": "0s",
}

KILLED_TRAINER = """
import json, os, signal, sys, threading
from liveloop_core.config import parse_config
from liveloop_core.redis.connection import connect
from liveloop_core.versions.store import Store
from liveloop_trainer.daemon import run_trainer
from liveloop_trainer.journal import StoredJournal

note_step = StoredJournal.note_step
def note_and_die(journal, event):
    note_step(journal, event)
    if event["step"] == 7:
        os.kill(os.getpid(), signal.SIGKILL)
StoredJournal.note_step = note_and_die
config = parse_config(json.loads(sys.argv[1]))
run_trainer(config, connect(sys.argv[2]), Store(sys.argv[3]), threading.Event())
"""


def steps(loop):
    return [json.loads(fields[b"event"])["step"] for _, fields in loop.client.xrange(KEYS.events)]


def assert_uninterrupted(loop, tmp_path, records, **train):
    """Version 1, its critic and its optimiser's state are those of a learner that nothing disturbed."""
    manifest, policy = loop.registry.manifest(1), loop.config(**train).policies[POLICY]
    report, by_id = json.loads(manifest.report), {made.id: (made, at % 2) for at, made in enumerate(records)}
    with safetensors.safe_open(tmp_path / "store" / report["details"], "pt") as details:
        order = [by_id[name] for name, _ in json.loads(details.metadata()["answers"])]
        advantages = details.get_tensor("advantages")
    learner = Learner(make_scorer(policy), policy.train)
    update = learner.update([Sample(Answer(made), reward, at) for at, (made, reward) in enumerate(order)])
    assert len(order) == len(records) and advantages.equal(update.details["advantages"])
    assert {name: report[name] for name in update.report} == update.report
    stored = read_weights(loop.store, manifest, learner.scorer.base_tensors).components
    assert stored.keys() == {"transformer", "critic"}
    for name, component in learner.weights.components.items():
        assert_identical(stored[name].tensors, component.tensors)
    assert_identical(read_tensors(loop.store, manifest.optimizer), learner.optimizer_state())


def test_a_killed_update_goes_on_where_it_stopped(loop, shared_redis, tmp_path):
    records = loop.send(loop.serving.records(10))
    arguments = [loop.config(**PPO).model_dump_json(), shared_redis.url, str(tmp_path / "store")]
    killed = subprocess.run([sys.executable, "-c", KILLED_TRAINER, *arguments], timeout=240)
    assert (killed.returncode, loop.registry.release().latest) == (-signal.SIGKILL, 0)
    loop.client.delete(KEYS.lease)  # it would lapse in ten seconds
    progress = json.loads(UpdateLog(Lease(loop.client, POLICY)).checkpoint().progress)
    assert progress["passes_completed"] == 1 and len(progress["remaining"]) == 2
    assert sorted(sum(progress["remaining"], progress["completed"])) == list(range(10))
    loop.send(loop.serving.records(2), [1, 1])  # which would fill the batch, were it formed afresh
    with loop.trainer(**PPO):
        loop.settle()
    assert steps(loop) == [1, 2, 3, 4, 5, 6, 7, 7, 8]
    assert_uninterrupted(loop, tmp_path, records, **PPO)
    assert not loop.client.exists(KEYS.checkpoint) and not loop.store.names(f"{POLICY}/checkpoints")


@pytest.mark.parametrize(
    ("last_step", "damage", "train", "expected"),
    [
        (5, False, {"lora_rank": 0, "learning_rate": 1e-5}, [*range(1, 6), *range(5, 9)]),
        (3, True, {}, [1, 2, 3, *range(1, 9)]),
    ],
    ids=["full weights, at the end of a pass", "a damaged checkpoint"],
)
def test_an_update_that_a_fault_interrupts_ends_the_same(
    loop, tmp_path, monkeypatch, last_step, damage, train, expected
):
    note_step, faults = journal.StoredJournal.note_step, [OSError("a fault")]

    def note_and_fail(stored, event):
        note_step(stored, event)
        if event["step"] == last_step and faults:
            if damage:
                loop.store.write(UpdateLog(Lease(loop.client, POLICY)).checkpoint().tensors.path, b"")
            raise faults.pop()

    monkeypatch.setattr(journal.StoredJournal, "note_step", note_and_fail)
    records = loop.send(loop.serving.records(12))
    with loop.trainer(**PPO | train):
        loop.settle()
    assert steps(loop) == expected
    assert_uninterrupted(loop, tmp_path, records, **PPO | train)


def test_the_fingerprint_is_that_of_checkpoints_which_earlier_releases_stored(redis, store):
    registry, lease = Registry(redis, store, POLICY), Lease(redis, POLICY)
    for settings in ({}, {"gradient_checkpointing": True}):
        config = TrainConfig(algorithm="ppo", **settings)
        learner = SimpleNamespace(weights=Weights(), config=config, checkpointer=None, scorer=None)
        stored = journal.StoredJournal(registry, UpdateLog(lease), Batch({}), learner)
        assert stored._fingerprint == "937ffdaedaa65837e983afc809f6fc2690911ba0503b0642a08c75927c84591e"


def test_only_the_latest_details_are_kept(loop, monkeypatch):
    monkeypatch.setattr(journal, "KEPT_DETAILS", 2)
    with loop.trainer():
        paths = [loop.train() and loop.report()["details"] for _ in range(3)]
    assert list(map(loop.store.exists, paths)) == [False, True, True]
