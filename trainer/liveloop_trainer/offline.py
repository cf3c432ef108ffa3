"""Offline training: the updates that the main loop makes before it takes a policy's own traffic."""

import time
from pathlib import Path

from liveloop_core.config import OfflineConfig
from liveloop_core.errors import ConfigError
from liveloop_core.redis.connection import Redis
from liveloop_trainer.hindsight import HindsightLearner
from liveloop_trainer.learner import Learner
from liveloop_trainer.logged_episodes import logged_episodes
from liveloop_trainer.minari_episodes import minari_episodes
from liveloop_trainer.progress import Journal
from liveloop_trainer.samples import PUBLISHED, Update

_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.5, 30.0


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

    def update(self, journal: Journal) -> Update:
        try:
            if self._learner.study.source != self._source:
                self._read()
        except ConfigError as error:
            update = Update("failed", [], {"reason": f"train.offline cannot use {self._source}: {error}"})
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
