"""The main loop, for as long as one lease is held: join, batch, audit, update, publish."""

import json
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from liveloop_core.config import PolicyConfig
from liveloop_core.redis.lease import RENEW_SECONDS, Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_policies.training.samples import Sample
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.checks.audit import Arrivals, Auditor
from liveloop_trainer.checks.off_policy import Estimator
from liveloop_trainer.checks.parity import Parity
from liveloop_trainer.hindsight import HindsightLearner
from liveloop_trainer.intake import open_intake
from liveloop_trainer.journal import StoredJournal, unfinished_update
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.offline import Offline
from liveloop_trainer.publisher import Overtaken, Publisher
from liveloop_trainer.reporting.history import enter_point
from liveloop_trainer.reporting.lineage import save_lineage
from liveloop_trainer.reporting.metrics import count_update
from liveloop_trainer.reporting.reports import describe_audit, describe_update

logger = logging.getLogger(__name__)


class Training:
    def __init__(
        self,
        learner: Learner,
        registry: Registry,
        lease: Lease,
        config: PolicyConfig,
        arrivals: Arrivals | None = None,
    ) -> None:
        self._learner, self._lease, self._config = learner, lease, config
        self._registry = registry
        self._auditor = Auditor(learner, registry, arrivals)
        learner.history = self._auditor.weights_of
        self._intake = open_intake(lease, registry, config, learner.scorer, self._auditor.arrivals.notice)
        self._estimator = Estimator(learner, lease, config)
        self._offline = Offline.of(learner, lease.client)
        self._publisher = Publisher(learner, registry, lease, config)
        self._ended = threading.Event()

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set. The join and the lease have threads, so that a long update delays neither."""
        with ThreadPoolExecutor(2, f"{self._registry.instance}-helper") as pool:
            helpers = [pool.submit(self._intake.run_join), pool.submit(self._repeat, self._renew)]
            try:
                while not stop.is_set() and not any(helper.done() for helper in helpers):
                    if not self.step():
                        self._intake.wait_for_batch()
            finally:
                self._ended.set()
                self._intake.stop()
        for helper in helpers:
            helper.result()

    def step(self) -> bool:
        """Says whether there was a batch."""
        self._publisher.follow_head()
        if parity := self._auditor.audit_arrivals():
            self._report_audit(parity)
        if (release := self._registry.release()).paused:
            return False
        begun = unfinished_update(self._lease.client, self._lease.keys).last_entry
        offline = self._offline if self._offline and self._offline.is_due else None
        if (offline and offline.is_resting) or not (
            batch := Batch({}) if offline else self._intake.next_batch(begun)
        ):
            return False
        self._forget_deleted()
        evidence = self._estimator.weigh(batch, release)
        started, parent = time.monotonic(), self._learner.weights.version
        journal = StoredJournal(
            self._registry, self._lease, batch, parent, self._config.train, self._learner.checkpointer
        )
        if offline:
            update = offline.update(journal)
        else:
            update = self._audit_batch(batch.samples) or self._learner.update(batch.samples, journal)
        if update.outcome == "rejected" and self._intake.screen(batch):
            return True  # it is formed again, without the answers that cannot be scored
        update.report["details"] = journal.save_details(update.details) if update.details else None
        if update.outcome == PUBLISHED:
            update.report["lineage"] = save_lineage(
                self._registry, self._intake.lineage_sources(batch, update.fates)
            )
        update.report = describe_update(
            batch, update, parent, time.monotonic() - started, self._auditor.latest
        )
        self._commit(batch, update, journal, evidence)
        count_update(self._registry.instance, update.report)
        journal.tidy()
        return True

    def _forget_deleted(self) -> None:
        learner, lease = self._learner, self._lease
        if isinstance(learner, HindsightLearner) and learner.forget_deleted(lease.client, lease.keys):
            lease.apply(Change(commands=[("DEL", lease.keys.checkpoint)]))  # its windows were drawn from them

    def _audit_batch(self, samples: list[Sample]) -> UpdateResult | None:
        """Refuse a batch that must not be trained on. It is audited in full unless the last audit passed."""
        if not samples:
            return UpdateResult("invalid", [])
        audit_only, latest = self._config.train.learning_rate == 0, self._auditor.latest
        in_doubt, audited = (
            audit_only or not latest or not latest.passed,
            UpdateResult("audited", ["audit_only"] * len(samples)),
        )
        if in_doubt and (parity := self._auditor.audit([sample.answer for sample in samples])):
            self._report_audit(parity)
            if not parity.passed:
                return parity.refusal().enter(audited)
        return audited if audit_only else None

    def _commit(self, batch: Batch, update: UpdateResult, journal: StoredJournal, evidence: Change) -> None:
        instance = self._registry.instance

        def enter(change: Change, version: int | None) -> None:
            self._intake.consume(change, batch, update.fates, version)
            journal.end(change)
            change.commands += evidence.commands
            report = update.report | {"version": version}
            change.add("HSET", self._lease.keys.reports, "last_update", json.dumps(report))
            enter_point(change, self._lease, batch, report)

        if update.outcome != PUBLISHED:
            enter(change := Change(), None)
            self._lease.apply(change)
            logger.info("%s: no new version: %s", instance, update.report.get("reason", update.outcome))
            return
        try:
            version = self._publisher.publish(update, enter)
        except Overtaken:
            logger.info("the release of %s changed during an update, which is made again", instance)
        else:
            reward = update.report["reward_mean"]
            feedback = "all corrected" if reward is None else f"mean reward {reward:.3g}"
            taught = f"{batch.size} {self._intake.noun}, {feedback}" if batch.samples else "trained offline"
            logger.info("%s@%d: %s", instance, version, taught)

    def _report_audit(self, parity: Parity) -> None:
        text = json.dumps(describe_audit(parity))
        self._lease.apply(Change(commands=[("HSET", self._lease.keys.reports, "audit", text)]))

    def _repeat(self, action: Callable[[], None]) -> None:
        while not self._ended.is_set():
            action()

    def _renew(self) -> None:
        self._lease.renew()
        self._ended.wait(RENEW_SECONDS)
