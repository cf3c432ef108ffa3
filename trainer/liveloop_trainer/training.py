"""The main loop, for as long as one lease is held: join, batch, audit, update, publish."""

import json
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

from liveloop_core.config import PolicyConfig
from liveloop_core.registry import Registry
from liveloop_core.transaction import Change
from liveloop_core.units import now_ms
from liveloop_trainer.audit import Auditor
from liveloop_trainer.batches import Batch, Batches
from liveloop_trainer.join.joiner import Joiner
from liveloop_trainer.learner import PUBLISHED, Learner, Parity, Sample, Update, refuse_for_parity
from liveloop_trainer.lease import RENEW_SECONDS, Lease
from liveloop_trainer.publisher import Overtaken, Publisher

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.2


class Training:
    def __init__(self, learner: Learner, registry: Registry, lease: Lease, config: PolicyConfig) -> None:
        self._learner, self._lease, self._config = learner, lease, config
        self._instance = registry.instance
        self._auditor = Auditor(learner, registry)
        self._joiner = Joiner(lease, config, self._auditor.notice)
        self._batches = Batches(lease.client, registry.instance, config, learner.scorer.fault)
        self._publisher = Publisher(learner, registry, lease, config)
        self._batch_may_be_ready, self._ended = threading.Event(), threading.Event()

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set. The join and the lease have threads, so that a long update delays neither."""
        with ThreadPoolExecutor(2, f"{self._instance}-helper") as pool:
            helpers = [pool.submit(self._repeat, self._join), pool.submit(self._repeat, self._renew)]
            try:
                while not stop.is_set() and not any(helper.done() for helper in helpers):
                    self._batch_may_be_ready.clear()
                    if not self.step():
                        self._batch_may_be_ready.wait(_IDLE_SECONDS)
            finally:
                self._ended.set()
        for helper in helpers:
            helper.result()

    def step(self) -> bool:
        """Says whether there was a batch."""
        self._publisher.follow_head()
        if parity := self._auditor.audit_arrivals():
            self._report_audit(parity)
        if not (batch := self._batches.next()):
            return False
        started = time.monotonic()
        update = self._audit_batch(batch.samples) or self._learner.update(batch.samples)
        update.report = self._report(batch, update, time.monotonic() - started)
        self._commit(batch, update)
        return True

    def _audit_batch(self, samples: list[Sample]) -> Update | None:
        """Refuse a batch that must not be trained on. It is audited in full unless the last audit passed."""
        if not samples:
            return Update("invalid", [])
        audit_only, latest = self._config.train.learning_rate == 0, self._auditor.latest
        in_doubt = audit_only or not latest or not latest.passed
        if in_doubt and (parity := self._auditor.audit([sample.answer for sample in samples])):
            self._report_audit(parity)
            if not parity.passed:
                return refuse_for_parity(samples, parity)
        return Update("audited", ["audit_only"] * len(samples)) if audit_only else None

    def _commit(self, batch: Batch, update: Update) -> None:
        def enter(change: Change, version: int | None) -> None:
            self._batches.consume(change, batch, update.fates, version)
            report = json.dumps(update.report | {"version": version})
            change.add("HSET", self._lease.keys.reports, "last_update", report)

        if update.outcome != PUBLISHED:
            enter(change := Change(), None)
            self._lease.apply(change)
            logger.info("%s: no new version: %s", self._instance, update.report.get("reason", update.outcome))
            return
        try:
            version = self._publisher.publish(update, enter)
        except Overtaken:
            logger.info(
                "%s was rolled back or imported into during an update, which is made again", self._instance
            )
        else:
            reward = update.report["reward_mean"]
            logger.info(
                "%s@%d: %d answers, mean reward %.3g", self._instance, version, len(batch.samples), reward
            )

    def _report(self, batch: Batch, update: Update, seconds: float) -> dict[str, Any]:
        rewards, parent = [sample.reward for sample in batch.samples], self._learner.weights.version
        report = {
            "outcome": update.outcome,
            "time_ms": now_ms(),
            "seconds": seconds,
            "parent": parent,
            "samples": len(rewards),
            "fates": Counter(update.fates + ["invalid"] * len(batch.invalid)),
            "reward_mean": fmean(rewards) if rewards else None,
            "reward_min": min(rewards, default=None),
            "reward_max": max(rewards, default=None),
            "parity_error": self._auditor.latest.error if self._auditor.latest else None,
        }
        return _as_json(report | update.report)

    def _report_audit(self, parity: Parity) -> None:
        report = {
            "outcome": "audited",
            "time_ms": now_ms(),
            "passed": parity.passed,
            "actions": parity.actions,
        }
        text = json.dumps(_as_json(report | {"parity_error": parity.error, "parity_limit": parity.limit}))
        self._lease.apply(Change(commands=[("HSET", self._lease.keys.reports, "audit", text)]))

    def _repeat(self, action: Callable[[], None]) -> None:
        while not self._ended.is_set():
            action()

    def _join(self) -> None:
        if self._joiner.step():
            self._batch_may_be_ready.set()

    def _renew(self) -> None:
        self._lease.renew()
        self._ended.wait(RENEW_SECONDS)


def _as_json(report: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in report.items()}
