"""A trainer daemon on a thread, and what a server would do around it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from liveloop_core.config import parse_config
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.writer import Log
from liveloop_core.versions import release as releases
from liveloop_core.versions.registry import Registry
from liveloop_policies.weights import read_weights
from liveloop_server.monitoring.diagnosis import Evidence, diagnose
from liveloop_trainer.daemon import run_trainer
from liveloop_trainer.learner.update import Learner
from tests.core.helpers import POLICY, reward
from tests.waiting import wait_for


class Loop:
    def __init__(self, client, store, folder, serving):
        self.client, self.store, self.serving = client, store, serving
        self.ledger, self.registry = Ledger(client, POLICY), Registry(client, store, POLICY)
        self.registry.open(serving.sampler.base, serving.sampler.components)
        self._policy = {"kind": "language", "model": str(folder), "device": "cpu"}
        self._runs = []

    def config(self, **train):
        train = {"batch_size": 4, "max_wait": "1h", "learning_rate": 3e-3, "lora_rank": 4} | train
        return parse_config({"policies": {POLICY: self._policy | {"train": train}}})

    @contextmanager
    def trainer(self, **train):
        """Yields once some trainer holds the lease, or has reported."""
        self._config, stop, before = self.config(**train), threading.Event(), self.report()
        with ThreadPoolExecutor(1) as pool:
            self._runs.append(run := pool.submit(run_trainer, self._config, self.client, self.store, stop))
            try:
                self.wait(lambda: self.ledger.trainer_is_running() or self.report() != before, "a trainer")
                yield
            finally:
                stop.set()
        run.result()

    def wait(self, condition, what):
        """Fails at once, and with the cause, if a trainer has died."""
        return wait_for(lambda: any(run.result() for run in self._runs if run.done()) or condition(), what)

    def send(self, records, values=None):
        """Log each record with its reward: by default 0 and 1 in turn."""
        values = values or [at % 2 for at in range(len(records))]
        items = [
            item for made, value in zip(records, values, strict=True) for item in (made, reward(made, value))
        ]
        Log(self.client).append([(POLICY, item) for item in items])
        return records

    def settle(self, waiting=0):
        self.wait(lambda: self.ledger.books().waiting == waiting, "the books to settle")
        return self.ledger.books()

    def train(self, version=0):
        """One whole batch of new answers, made by `version`."""
        records = self.send(self.serving.records(4, version))
        self.settle()
        return records

    def serve(self, version):
        manifest = self.registry.manifest(version)
        self.serving.sampler.load(read_weights(self.store, manifest), manifest.probes)

    def roll_back(self, version):
        self.registry.decide(lambda release, _: releases.roll_back(release, version))

    def tensors(self, version):
        (component,) = read_weights(self.store, self.registry.manifest(version)).components.values()
        return component.tensors

    def report(self, name="last_update"):
        return self.ledger.reports().get(name)

    def diagnosis(self):
        config, books, release = self._config.policies[POLICY], self.ledger.books(), self.registry.release()
        running = self.ledger.trainer_is_running()
        return diagnose(
            Evidence(config, books, books, release, [], running, self.report(), self.report("audit"))
        )


@contextmanager
def held_update():
    """Yields an event that is set once an update is made. Its commit waits for the block's end."""
    reached, released, update = threading.Event(), threading.Event(), Learner.update

    def update_and_wait(learner, *arguments):
        result = update(learner, *arguments)
        reached.set()
        released.wait()
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "update", update_and_wait)
        try:
            yield reached
        finally:
            released.set()
