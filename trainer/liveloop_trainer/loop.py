"""The main loop, for as long as one lease is held: take a batch, update the weights, commit the result."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from liveloop_core.config import PolicyConfig
from liveloop_core.log.fates import LIMITED, OVERRULED
from liveloop_core.log.updates import UpdateLog
from liveloop_core.redis.lease import RENEW_SECONDS, Lease
from liveloop_core.versions.registry import Registry
from liveloop_policies.contents import Contents
from liveloop_proto.v1.version_pb2 import Release
from liveloop_trainer.archiving.archiver import Archiver
from liveloop_trainer.batching.ancestry import Ancestry
from liveloop_trainer.catching_up.catch_up import CatchUp
from liveloop_trainer.checks.audit import Arrivals, Auditor
from liveloop_trainer.checks.off_policy import OffPolicyEstimator
from liveloop_trainer.checks.screening import find_culprits
from liveloop_trainer.commit import Committer
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.intake import open_intake
from liveloop_trainer.journal import StoredJournal
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.publisher import Publisher
from liveloop_trainer.replay.following import ArchiveKeeper
from liveloop_trainer.replay.replayer import Replayer
from liveloop_trainer.sources import OfflineSource, TrafficSource


class TrainingLoop:
    def __init__(
        self,
        learner: Learner,
        registry: Registry,
        lease: Lease,
        config: PolicyConfig,
        arrivals: Arrivals | None = None,
        between: Callable[[], bool] = lambda: False,
    ) -> None:
        """`between` is other work for the model, done between updates. It says whether there was any."""
        self._between = between
        self._learner = learner
        self._registry = registry
        self._lease = lease
        self._log = UpdateLog(lease)
        self._archiver = Archiver(lease, registry.store, config, Contents(learner.scorer.recipe.tokenizer))
        archive = self._archiver.archive
        self._auditor = Auditor(learner, registry, self._log, arrivals)
        learner.history = self._auditor.weights_of
        self._intake = open_intake(lease, registry, config, learner.scorer, self._auditor.arrivals.notice)
        replayer = Replayer(learner, archive, Ancestry(registry).is_in_head)
        self._keeper: ArchiveKeeper | None = None
        if learner.keeper:
            self._keeper = ArchiveKeeper(learner.keeper.family, learner.scorer, registry, lease, config)
            learner.keeper = self._keeper
        self._traffic = TrafficSource(learner, self._intake, self._auditor, self._log, replayer)
        self._offline = OfflineSource(learner, lease.client)
        self._estimator = OffPolicyEstimator(learner, lease, config)
        self._publisher = Publisher(learner, registry, lease, config)
        self._committer = Committer(registry, lease, self._intake, self._publisher, self._auditor)
        self._catch_up = CatchUp(
            learner, registry, lease, config, archive, replayer, self._publisher, self._auditor
        )
        self._is_catch_ups_turn = False

    def step(self) -> bool:
        """Says whether there was a batch."""
        self._publisher.follow_head()  # a rollback or an import may have moved it
        self._auditor.audit_arrivals()
        if self._keeper:
            self._keeper.tend()
        release = self._registry.release()
        if release.paused:
            return False
        # Live traffic and a catch-up take turns, so that neither starves the other.
        had_turn = self._is_catch_ups_turn
        self._is_catch_ups_turn = not had_turn
        if had_turn:
            return self._catch_up.step() or self._take_batch(release)
        return self._take_batch(release) or self._catch_up.step()

    def _take_batch(self, release: Release) -> bool:
        recipe = self._learner.scorer.recipe
        source = self._offline if recipe.has_offline_work else self._traffic
        batch = source.next_batch()
        if batch is None:
            return False
        if batch.overruled and not (batch.samples or batch.invalid):  # which is no update, and gets no report
            self._intake.drop(batch, range(len(batch.groups)), OVERRULED)
            return True
        learner = self._learner
        learner.feedback = FeedbackHistory.from_json(self._log.feedback_history())  # as last committed
        limited = learner.feedback.limited_groups(batch.samples, learner.config)
        if limited:
            # The batch is formed again, or a flood would leave honest answers nothing to be compared with.
            self._intake.drop(batch, limited, LIMITED)
            return True
        if not self._intake.add_silence(batch):
            return False
        allowed, _ = learner.feedback.influence.limit(batch.samples, learner.config)
        batch.allowed = dict(enumerate(allowed))
        self._archiver.catch_up()
        if recipe.forget(self._log.deleted_until):
            self._log.discard_checkpoint()  # it may have been trained on what was deleted

        alongside = self._estimator.weigh(batch, release)  # before any version has been trained on the batch
        began = time.monotonic()
        journal = StoredJournal(self._registry, self._log, batch, self._learner)
        result = source.learn(batch, journal)
        if result.outcome == "rejected" and (culprits := find_culprits(learner.try_alone, batch.samples)):
            self._intake.leave_out(culprits)
            return True  # the batch is formed again, without the answers that cannot be scored
        self._log.keep_feedback_history(alongside, learner.feedback.to_json())
        self._committer.commit(batch, result, journal, alongside, began)
        self._archiver.catch_up()
        return True

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set. The join, the lease and the archive have threads, which no update delays."""
        self._archiver.backfill()
        ended = threading.Event()
        with ThreadPoolExecutor(3, f"{self._registry.instance}-helper") as pool:
            helpers = [pool.submit(self._intake.run_join), pool.submit(self._keep_lease, ended)]
            helpers.append(pool.submit(self._archiver.run, ended))
            try:
                while not stop.is_set() and not any(helper.done() for helper in helpers):
                    was_busy = self._between()
                    if not self.step() and not was_busy:
                        self._intake.wait_for_batch()
            finally:
                ended.set()
                self._intake.stop()
        for helper in helpers:
            helper.result()

    def _keep_lease(self, ended: threading.Event) -> None:
        while not ended.is_set():
            self._lease.renew()
            ended.wait(RENEW_SECONDS)
