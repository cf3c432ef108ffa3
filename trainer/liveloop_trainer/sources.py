"""Where the loop's batches come from: the policy's own traffic, or offline data that comes before it."""

import time
from functools import partial

from liveloop_core.errors import ConfigError
from liveloop_core.log.fates import INVALID
from liveloop_core.log.updates import UpdateLog
from liveloop_core.redis.connection import Redis
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.checks.audit import Auditor
from liveloop_trainer.intake import Intake
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.steps import Journal
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.replay.replayer import Replayer
from liveloop_trainer.steps.logged_episodes import whole_episodes

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0


class TrafficSource:
    def __init__(
        self, learner: Learner, intake: Intake, auditor: Auditor, log: UpdateLog, replayer: Replayer
    ) -> None:
        self._learner = learner
        self._replayer = replayer
        self._intake = intake
        self._auditor = auditor
        self._log = log

    def next_batch(self) -> Batch | None:
        """That of an interrupted update comes again, so that its checkpoint fits."""
        return self._intake.next_batch(self._log.begun())

    def learn(self, batch: Batch, journal: Journal) -> UpdateResult:
        if not batch.samples:
            return UpdateResult(INVALID, [])
        # An update audits only the answers of its own version. In doubt, all are audited under theirs.
        is_audit_only = self._learner.config.learning_rate == 0
        audited = UpdateResult("audited", ["audit_only"] * len(batch.samples))
        if is_audit_only or not self._auditor.has_passed:
            parity = self._auditor.audit([sample.answer for sample in batch.samples])
            if parity and not parity.passed:
                audited.refuse(parity.refusal())
                return audited
        if is_audit_only:
            return audited
        if self._learner.config.replays and not self._intake.is_plentiful:
            return self._replayer.learn(batch.samples, journal)
        return self._learner.update(batch.samples, journal)


class OfflineSource:
    """Its batches take nothing from the log: the family's recipe holds the data."""

    def __init__(self, learner: Learner, client: Redis) -> None:
        self._learner = learner
        self._logged_episodes = partial(whole_episodes, client)
        self._pause = _FIRST_PAUSE_SECONDS
        self._due_at = 0.0

    def next_batch(self) -> Batch | None:
        return Batch({}) if time.monotonic() >= self._due_at else None

    def learn(self, batch: Batch, journal: Journal) -> UpdateResult:
        try:
            self._learner.scorer.recipe.read_offline_data(self._logged_episodes)
        except ConfigError as error:
            result = UpdateResult("failed", [], {"reason": str(error)})
        else:
            result = self._learner.update(batch.samples, journal)
        if result.outcome != PUBLISHED:  # nothing else would keep it from failing again at once
            self._due_at = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return result
