"""Committing an update. One atomic write uses up its batch and names its version, so a reward counts once."""

import logging
import time
from dataclasses import replace
from typing import Any, Protocol

from liveloop_core.log.updates import UpdateLog
from liveloop_core.privacy.lineage import write_lineage
from liveloop_core.privacy.sources import Source, source_of
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.checks.audit import Auditor
from liveloop_trainer.journal import StoredJournal
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.publisher import Overtaken, Publisher
from liveloop_trainer.reporting.history import history_point
from liveloop_trainer.reporting.metrics import count_update
from liveloop_trainer.reporting.reports import describe_update
from liveloop_trainer.tracing import trace_update

logger = logging.getLogger(__name__)

Json = dict[str, Any]


class BatchOwner(Protocol):
    """What a batch was taken from: the log's `Intake`, or the archive."""

    noun: str

    def lineage_sources(self, batch: Batch, fates: list[str], policy: str) -> list[Source]: ...

    def consume(self, change: Change, batch: Batch, fates: list[str], version: int | None) -> None: ...


class Committer:
    def __init__(
        self, registry: Registry, lease: Lease, intake: BatchOwner, publisher: Publisher, auditor: Auditor
    ) -> None:
        self._registry = registry
        self._lease = lease
        self._log = UpdateLog(lease)
        self._intake = intake
        self._publisher = publisher
        self._auditor = auditor

    def commit(
        self, batch: Batch, result: UpdateResult, journal: StoredJournal, alongside: Change, began: float
    ) -> None:
        """`alongside` goes into the same write: the off-policy gate's evidence, the feedback's history."""
        batch = replace(batch, judged=result.rewards, levels=result.levels)
        # Files go first. Until the write names them they are nobody's, so a crash leaves nothing half done.
        version = None
        files = {"details": journal.save_details(result.details) if result.details else None}
        if result.outcome == PUBLISHED:
            version = self._registry.next_number(self._registry.release())
            files["lineage"] = write_lineage(self._registry, version, self._sources(batch, result))
        seconds = time.monotonic() - began
        report = describe_update(batch, result, journal.parent, seconds, self._auditor.latest)
        report |= files | {"version": version}

        is_committed = True
        if version is None:
            self._lease.apply(self._closing(batch, result, report, alongside))
            logger.info(
                "%s: no new version: %s", self._registry.instance, report.get("reason", result.outcome)
            )
        else:
            is_committed = self._commit_version(batch, result, report, alongside)
        if is_committed:
            trace_update(self._registry.instance, batch, result.fates, report)
        count_update(self._registry.instance, report)
        journal.delete_checkpoints()

    def _sources(self, batch: Batch, result: UpdateResult) -> list[Source]:
        policy = self._registry.instance
        answers = (sample.answer for sample in result.replayed)
        replayed = dict.fromkeys(source_of(answer.record, answer.index, policy) for answer in answers)
        fresh = self._intake.lineage_sources(batch, result.fates, policy)
        return fresh + [source._replace(is_replayed=True) for source in (*replayed, *result.kept_sources)]

    def _commit_version(self, batch: Batch, result: UpdateResult, report: Json, alongside: Change) -> bool:
        """Says whether the version exists."""
        instance = self._registry.instance
        manifest = self._publisher.store(report, result.probes)
        try:
            # The write is void if anyone else changed the release meanwhile, as a canary's stages do.
            while not self._publisher.try_name(manifest, self._closing(batch, result, report, alongside)):
                pass
        except Overtaken:
            logger.info("the release of %s changed during an update, which is made again", instance)
            if report["details"]:  # a deletion may have voided it, and they name its episodes
                self._registry.store.delete(report["details"])
            return False
        reward = report["reward_mean"]
        feedback = "none with a reward" if reward is None else f"mean reward {reward:.3g}"
        taught = f"{batch.size} {self._intake.noun}, {feedback}" if batch.samples else "trained offline"
        logger.info("%s@%d: %s", instance, manifest.version, taught)
        return True

    def _closing(self, batch: Batch, result: UpdateResult, report: Json, alongside: Change) -> Change:
        """What ends any update: each sample's fate, the report, and the point on the dashboard's charts."""
        change = Change()
        self._intake.consume(change, batch, result.fates, report["version"])
        self._log.end_update(change, report, history_point(self._log, batch, report))
        change.include(alongside)
        return change
