"""Restarts, rivals, rollbacks and outages: no answer is lost or counted twice, and versions only rise."""

import threading
from contextlib import ExitStack

import pytest
import torch

from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.errors import ConfigError
from liveloop_core.redis.connection import connect
from liveloop_policies.families import make_scorer
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.version_pb2 import Base
from liveloop_trainer.daemon import run_trainer
from liveloop_trainer.learner.steps import Journal
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.replay.replayer import Replayer
from tests.archive.helpers import rows_in, wait_for_rows
from tests.core.helpers import KEYS, POLICY
from tests.redis_server import RedisServer
from tests.trainer.running import Loop, held_update


def assert_made_by(loop, version, *batches):
    """The version's weights are those of an undisturbed learner that saw just these batches."""
    policy = loop.config().policies[POLICY]
    learner = Learner(make_scorer(policy), policy.train)
    sequences = {row["id"]: row["sequence"] for row in rows_in(loop.store)}
    seen = {made.id for records in batches for made in records}
    versions = {row["trained_into"] for row in rows_in(loop.store) if row["id"] in seen}
    replayer = Replayer(learner, ArchiveReader(loop.store, POLICY), versions.__contains__)
    for records in batches:
        samples = [Sample(Answer(made), at % 2, at) for at, made in enumerate(records)]
        replayer.learn(samples, Journal(), before=min(sequences[made.id] for made in records))
        learner.name_version(learner.weights.version + 1)
    (component,) = learner.weights.components.values()
    torch.testing.assert_close(loop.tensors(version), component.tensors, atol=1e-6, rtol=0)
    archived = {row["id"]: row["reward"] for row in rows_in(loop.store)}
    assert all(archived[made.id] == at % 2 for records in batches for at, made in enumerate(records))


def test_a_restart_equals_an_uninterrupted_run(loop):
    batches = []
    for _ in range(3):
        with loop.trainer():
            batches.append(loop.train())
    assert_made_by(loop, 3, *batches)


def test_a_second_trainer_waits_and_then_takes_over(loop, caplog):
    with ExitStack() as first:
        first.enter_context(loop.trainer())
        token = loop.client.get(KEYS.lease)
        with loop.trainer():
            loop.wait(lambda: "another trainer holds its lease" in caplog.text, "the second trainer")
            batches = [loop.train()]
            assert loop.client.get(KEYS.lease) == token
            first.close()
            batches.append(loop.train())
    assert_made_by(loop, 2, *batches)


@pytest.mark.parametrize("values", [[0, 1, 0, 1], [1] * 4], ids=["a version", "no signal"])
def test_a_trainer_that_lost_its_lease_writes_nothing(loop, caplog, values):
    with loop.trainer():
        with held_update() as reached:
            records = loop.send(loop.serving.records(4), values)
            loop.wait(reached.is_set, "the update")
            loop.client.set(KEYS.lease, "a rival's")
        loop.wait(lambda: "its lease was lost" in caplog.text, "the trainer to notice")
        assert (loop.registry.release().latest, loop.ledger.books().waiting, loop.report()) == (0, 4, None)
        assert loop.store.names(f"{POLICY}/versions") == ["0.json"] and rows_in(loop.store) == []
        assert loop.client.getdel(KEYS.lease) == b"a rival's"
        assert loop.settle().settled == 4
    if 0 in values:
        assert_made_by(loop, 1, records)


def test_a_rollback_during_an_update_voids_it_and_rewinds_the_trainer(loop):
    with loop.trainer():
        first, _ = loop.train(), loop.train()
        with held_update() as reached:
            third = loop.send(loop.serving.records(4))
            loop.wait(reached.is_set, "the update")
            loop.roll_back(1)
        assert loop.settle().counts["trained"] == 12
    release = loop.registry.release()
    assert (release.version, release.latest, list(release.history)) == (3, 3, [0, 1])
    assert loop.registry.manifest(3).parent == 1
    assert_made_by(loop, 3, first, third)


def test_redis_killed_during_an_update_and_started_again(
    tmp_path, store, folder, serving, caplog, monkeypatch
):
    monkeypatch.setattr("liveloop_core.redis.lease.TRAINER.lapse_ms", 3_600_000)  # too long to wait out
    with RedisServer(tmp_path / "redis") as server, connect(server.url) as client:
        loop = Loop(client, store, folder, serving)
        with loop.trainer():
            batches = [loop.train()]
            with held_update() as reached:
                batches.append(loop.send(serving.records(4)))
                loop.wait(reached.is_set, "the update")
                server.kill()
            loop.wait(lambda: "Redis fails" in caplog.text, "the trainer to notice")
            server.start()
            assert loop.settle().counts["trained"] == 8
        assert loop.registry.release().latest == 2
        assert_made_by(loop, 2, *batches)


def test_when_redis_loses_everything_training_goes_on_from_the_store(loop):
    with loop.trainer():
        batches = [loop.train()]
        loop.wait(lambda: loop.store.exists(f"{POLICY}/versions/1.json"), "the manifest's copy")
        wait_for_rows(loop.client, loop.store)
        loop.client.flushall()
        batches.append(loop.train())
    assert_made_by(loop, 2, *batches)


def test_a_store_that_fails_delays_the_update_and_loses_nothing(loop):
    loop.store.write(f"{POLICY}/optimizer", b"a file where a folder belongs")
    with loop.trainer():
        records = loop.send(loop.serving.records(4))
        loop.wait(lambda: "the store fails" in loop.diagnosis(), "the trainer to notice")
        assert (loop.registry.release().latest, loop.ledger.books().waiting) == (0, 4)
        loop.store.delete(f"{POLICY}/optimizer")
        loop.settle()
    assert_made_by(loop, 1, records)


def test_corrupt_weights_are_not_trained_from_and_a_rollback_is_the_way_out(loop):
    with loop.trainer():
        loop.train()
    (component,) = loop.registry.manifest(1).components.values()
    loop.store.write(component.weights.path, b"")
    records = loop.send(loop.serving.records(4))
    with loop.trainer():
        loop.wait(lambda: "`liveloop rollback POLICY`" in loop.diagnosis(), "the trainer to notice")
        assert loop.ledger.books().waiting == 4
        loop.roll_back(0)
        loop.settle()
        assert loop.diagnosis().startswith("Training")
    assert_made_by(loop, 2, records)


def test_a_trainer_with_another_base_model_refuses_to_start(loop):
    loop.client.flushall()
    loop.store.delete(f"{POLICY}/versions/0.json")
    loop.registry.open(Base(model="other/model", hashes={"weights": "other"}), ["model"])
    with pytest.raises(ConfigError, match="was started from other/model"):
        run_trainer(loop.config(), loop.client, loop.store, threading.Event())
