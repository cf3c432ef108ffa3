"""One step of the job whose turn it is: a part of its rows into the archive, or one update."""

import time
from dataclasses import replace

from liveloop_core.archive.archive import Archive
from liveloop_core.config import PolicyConfig
from liveloop_core.imports.jobs import Job, Jobs
from liveloop_core.imports.staging import remove_abandoned
from liveloop_core.log.updates import UpdateLog
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_policies.imitation import make_imitator
from liveloop_trainer.catching_up.batches import ArchiveBatch, ArchiveBatches
from liveloop_trainer.catching_up.gathering import Gatherer
from liveloop_trainer.catching_up.imitating import NOTE, learn_demonstrations
from liveloop_trainer.catching_up.repeats import repeat_reviews, repeat_small_files
from liveloop_trainer.catching_up.reviewing import Reviewer
from liveloop_trainer.catching_up.unlimited import Unlimited
from liveloop_trainer.checks.audit import Auditor
from liveloop_trainer.checks.screening import find_culprits
from liveloop_trainer.commit import Committer
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.feedback.levels import THUMBS
from liveloop_trainer.journal import StoredJournal
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.publisher import Publisher
from liveloop_trainer.replay.replayer import Replayer

_SWEEP_SECONDS = 600.0


class CatchUp:
    def __init__(
        self,
        learner: Learner,
        registry: Registry,
        lease: Lease,
        config: PolicyConfig,
        archive: Archive,
        replayer: Replayer,
        publisher: Publisher,
        auditor: Auditor,
    ) -> None:
        self._learner = learner
        self._registry = registry
        self._lease = lease
        self._config = config
        self._archive = archive
        self._replayer = replayer
        self._log = UpdateLog(lease)
        self._jobs = Jobs(lease.client, registry.instance)
        self._gatherer = Gatherer(lease.client, registry, archive, config, learner.scorer)
        self._batches = ArchiveBatches(lease, registry, archive, config, learner.scorer)
        self._committer = Committer(registry, lease, self._batches, publisher, auditor)
        self._reviewer = Reviewer(learner, registry, lease, config, archive, replayer, publisher, auditor)
        self._sweep_at = time.monotonic() + _SWEEP_SECONDS

    def step(self) -> bool:
        """Says whether there was anything to do."""
        if self._reviewer.step():  # an operator waits for it, and a job may take hours
            return True
        queued = self._jobs.queued()
        if time.monotonic() > self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
            remove_abandoned(self._registry.store, self._registry.instance, [job.staged for job in queued])
        if not queued:
            self._batches.forget()
            return False
        self._archive.flush()  # all that was committed is then among its rows
        job = queued[0]
        if job.state == "learning":
            self._learn(job)
            return True
        job = self._gatherer.step(job)
        self._store(job)
        if job.staged and job.state != "archiving":
            self._registry.store.delete_folder(job.staged)
        return True

    def _learn(self, job: Job) -> None:
        learner = self._learner
        history = FeedbackHistory.from_json(job.feedback.encode())
        if not job.feedback:  # the traffic's rows are replayed beside its own, so they share a scale
            history = replace(history, scale=FeedbackHistory.from_json(self._log.feedback_history()).scale)
        batch = self._batches.next(job, history.scale.levels or THUMBS)
        if not batch.samples:
            self._store(batch.job)
            return
        learner.feedback = replace(history, influence=Unlimited())
        if learner.scorer.recipe.forget(self._log.deleted_until):
            self._log.discard_checkpoint()

        began = time.monotonic()
        journal = StoredJournal(self._registry, self._log, batch, learner)
        result = self._imitate(batch) if batch.has_demonstrations else self._update(batch, journal)
        if result is None:
            return
        reason = "" if result.outcome == PUBLISHED else result.report.get("reason", "")
        batch.job = replace(batch.job, feedback=learner.feedback.to_json(), reason=reason)
        result.report["catch_up"] = job.id
        self._committer.commit(batch, result, journal, Change(), began)
        self._batches.note_fates(batch, result.fates)

    def _imitate(self, batch: ArchiveBatch) -> UpdateResult:
        earlier = self._batches.taught_before(batch)
        result = learn_demonstrations(self._learner, make_imitator(self._config), batch.samples, earlier)
        batch.job = replace(batch.job, note=result.report.pop(NOTE, ""))
        return result

    def _update(self, batch: ArchiveBatch, journal: StoredJournal) -> UpdateResult | None:
        """None if the batch has to be formed again, without the answers that cannot be scored."""
        learner = self._learner
        parent = learner.weights
        result = self._replayer.learn(batch.samples, journal, before=batch.examples[0].sequence)
        if result.outcome == "rejected" and (culprits := find_culprits(learner.try_alone, batch.samples)):
            self._batches.leave_out(culprits)
            return None
        repeat_small_files(learner, self._jobs, batch, result)
        repeat_reviews(learner, self._replayer, parent, batch.samples, result)
        return result

    def _store(self, job: Job) -> None:
        change = Change()
        self._jobs.enter(change, job)
        self._lease.apply(change)
