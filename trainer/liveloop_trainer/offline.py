"""Offline training: the updates that the main loop makes before it takes a policy's own traffic."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from liveloop_core.config import OfflineConfig
from liveloop_core.errors import ConfigError
from liveloop_core.log.step_rows import Steps, segment_record, segment_rows
from liveloop_core.redis.connection import Redis
from liveloop_policies.control.hindsight import replay
from liveloop_policies.control.hindsight.minari_episodes import minari_episodes
from liveloop_policies.control.scorer import ControlScorer
from liveloop_policies.interfaces import Answer
from liveloop_trainer.hindsight import HindsightLearner
from liveloop_trainer.learner.progress import Journal
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.steps.logged_episodes import whole_episodes

_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.5, 30.0
_SHAPED_BY_SPACES = ("observation", "action", "executed_action", "action_mask", "candidates")
_COPIED = (*_SHAPED_BY_SPACES, "step", "reward", "overridden", "terminated", "truncated")


class Offline:
    def __init__(self, learner: HindsightLearner, config: OfflineConfig, client: Redis) -> None:
        self._learner, self._config, self._client = learner, config, client
        self._source = f"the policy {config.policy}" if config.policy else f"the dataset {config.minari}"
        self._rest, self._rested_at = _FIRST_REST_SECONDS, 0.0

    @classmethod
    def of(cls, learner: Learner, client: Redis) -> "Offline | None":
        if isinstance(learner, HindsightLearner) and learner.train.offline and learner.train.learning_rate:
            return cls(learner, learner.train.offline, client)
        return None

    @property
    def is_due(self) -> bool:
        """By the version in hand, so a restart goes on and a rollback goes back."""
        study = self._learner.study
        return study.source != self._source or study.updates_done < self._config.updates

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rested_at

    def update(self, journal: Journal) -> UpdateResult:
        try:
            if self._learner.study.source != self._source:
                self._read()
        except ConfigError as error:
            update = UpdateResult(
                "failed", [], {"reason": f"train.offline cannot use {self._source}: {error}"}
            )
        else:
            update = self._learner.rehearse(journal)
        if update.outcome != PUBLISHED:
            self._rested_at = time.monotonic() + self._rest
            self._rest = min(2 * self._rest, _LONGEST_REST_SECONDS)
        return update

    def _read(self) -> None:
        config, scorer = self._config, self._learner.scorer
        if config.minari:
            episodes = minari_episodes(Path(config.minari), scorer)
        else:
            episodes = logged_episodes(self._client, str(config.policy), scorer)
        self._learner.take_in(self._source, episodes, config.min_episodes)


def logged_episodes(client: Redis, policy: str, scorer: ControlScorer) -> Iterator[replay.Episode]:
    """Those that were sampled throughout. Raises ConfigError unless they are of the scorer's spaces."""
    for segment in whole_episodes(client, policy):
        logged = segment_rows(segment)
        rows = _converted(logged, scorer)
        if not logged["deterministic"][:-1].any() and (episode := replay.relabel(rows, segment.task)):
            if fault := scorer.fault(Answer(segment_record(rows))):
                raise ConfigError(f"the episode {segment.episode_id!r} does not fit: {fault}")
            yield episode


def _converted(logged: Steps, scorer: ControlScorer) -> Steps:
    rows = np.zeros(len(logged), scorer.row_type)
    for name in _COPIED:
        if (theirs := logged[name].shape[1:]) != (ours := rows[name].shape[1:]):
            raise ConfigError(f"its spaces differ: {name} is shaped {theirs} there, and {ours} here")
        rows[name] = logged[name]
    return rows
