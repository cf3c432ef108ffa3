"""A Decision Transformer's batch: windows to imitate, drawn from a replay buffer of whole episodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from liveloop_core.config import ControlConfig, HindsightConfig, UpdateConfig
from liveloop_core.errors import ConfigError
from liveloop_core.log.fates import GREEDY, INVALID
from liveloop_core.log.step_rows import Steps
from liveloop_core.privacy.subjects import EPISODE, USER, subjects_of
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.hindsight.logged_episodes import relabelled_episodes
from liveloop_policies.control.hindsight.minari_episodes import minari_episodes
from liveloop_policies.control.hindsight.replay import (
    RelabelledEpisode,
    ReplayBuffer,
    as_tensor,
    from_tensor,
    relabel,
)
from liveloop_policies.training.batch import DeletedUntil, LoggedEpisodes, Recipe, Row, TrainBatch
from liveloop_policies.training.samples import Sample
from liveloop_policies.training.trajectories import has_spread
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import Record

_PREFIX = "hindsight/"
_PROGRESS = "study"  # its tensor's name in the stored state


@dataclass(frozen=True)
class OfflineProgress:
    source: str = ""
    episodes: int = 0  # that were read
    steps: int = 0
    updates_done: int = 0


class HindsightRecipe(Recipe):
    def __init__(self, config: ControlConfig, blueprint: Blueprint) -> None:
        assert isinstance(config.train, HindsightConfig)
        self.train = config.train
        self.replay = ReplayBuffer(blueprint.row_type, config.train.replay_steps)
        self.progress = OfflineProgress()
        self._blueprint = blueprint
        self._context = config.transformer.context
        self._drawn_from = (
            self.replay
        )  # with the episodes of the batch in hand, which stay if it is published
        self._refusals = 0  # in a row

    def make_batch(self, samples: Sequence[Sample], config: UpdateConfig, version: int) -> TrainBatch:
        """Each sample is a whole episode. It is `trained` once it has entered the replay buffer."""
        if not samples:
            return self._offline_batch(version)
        fresh = {}
        dropped = {}
        for position, sample in enumerate(samples):
            found = self._episode(sample)
            if isinstance(found, str):
                dropped[position] = found
            else:
                fresh[position] = found
        if not fresh:
            return TrainBatch(dropped=dropped, empty_outcome=INVALID)

        episodes = list(fresh.values())
        totals = [episode.total for episode in episodes]
        report = {"returns": {"mean": sum(totals) / len(totals), "min": min(totals), "max": max(totals)}}
        if not self._has_signal(episodes):
            return TrainBatch(dropped=dropped, report=report)
        return TrainBatch(
            imitated=self._draw(episodes, version),
            # The rate follows the share of a batch that is new, and not the number of windows.
            full_size=1,
            rate_scale=min(1.0, sum(episode.steps for episode in episodes) / config.batch_size),
            dropped=dropped,
            pooled=list(fresh),
            report=report,
        )

    def conclude(
        self, batch: TrainBatch, is_published: bool, report: Mapping[str, Any], config: UpdateConfig
    ) -> dict[str, Any]:
        is_offline = not batch.pooled
        if is_published:
            self._refusals = 0
            self.replay = self._drawn_from
            self.progress = replace(self.progress, updates_done=self.progress.updates_done + is_offline)
        else:
            self._refusals += 1
        more: dict[str, Any] = {"replay": {"episodes": len(self.replay.episodes), "steps": self.replay.steps}}
        if is_offline and self.train.offline:
            more["offline"] = asdict(self.progress) | {"updates": self.train.offline.updates}
        return more

    def state(self) -> Tensors:
        own = self.replay.tensors() | {_PROGRESS: as_tensor(asdict(self.progress))}
        return {_PREFIX + name: tensor for name, tensor in own.items()}

    def restore(self, state: Tensors) -> None:
        own = {name.removeprefix(_PREFIX): t for name, t in state.items() if name.startswith(_PREFIX)}
        self.replay = self._drawn_from = self.replay.restored(own)
        self.progress = OfflineProgress(**from_tensor(own[_PROGRESS])) if own else OfflineProgress()

    def forget(self, deleted_until: DeletedUntil) -> bool:
        """The next version is the first without them."""
        before = self.replay.episodes
        digests = {digest for each in before for digest in (each.digest, each.user) if digest}
        self.replay = self.replay.without(deleted_until(list(digests)))
        return len(self.replay.episodes) < len(before)

    @property
    def has_offline_work(self) -> bool:
        """By the version in hand, so a restart goes on and a rollback goes back."""
        offline = self.train.offline
        if not offline or not self.train.learning_rate:
            return False
        return self.progress.source != offline.source or self.progress.updates_done < offline.updates

    def read_offline_data(self, logged_episodes: LoggedEpisodes) -> None:
        offline = self.train.offline
        assert offline
        if self.progress.source == offline.source:
            return
        if offline.minari:
            episodes = minari_episodes(Path(offline.minari), self._blueprint)
        else:
            episodes = relabelled_episodes(logged_episodes(str(offline.policy)), self._blueprint)
        try:
            self.take_in(offline.source, episodes, offline.min_episodes)
        except ConfigError as error:
            raise ConfigError(f"train.offline cannot use {offline.source}: {error}") from None

    def take_in(self, source: str, episodes: Iterable[RelabelledEpisode], at_least: int = 1) -> None:
        """Begin offline training. The next version is the first to hold these episodes."""
        lengths = []

        def measured(episode: RelabelledEpisode) -> RelabelledEpisode:
            lengths.append(episode.steps)
            return episode

        # They are read one by one, since all of them may not fit in memory.
        replay = self.replay.adding(map(measured, episodes))
        if len(lengths) < at_least:
            raise ConfigError(f"it has {len(lengths)} finished episodes, and min_episodes is {at_least}")
        self.replay = replay
        self.progress = OfflineProgress(source, len(lengths), sum(lengths))

    def keep(self, demonstrations: Iterable[tuple[Steps, Record]]) -> None:
        """Each is an episode's rows, and the record that they begin in."""
        episodes = (_owned(rows, record) for rows, record in demonstrations)
        self.replay = self._drawn_from = self.replay.adding(filter(None, episodes))

    def _offline_batch(self, version: int) -> TrainBatch:
        """From the replay buffer alone, whatever its returns, at a falling rate."""
        assert self.train.offline
        left = 1 - self.progress.updates_done / self.train.offline.updates
        return TrainBatch(imitated=self._draw([], version), full_size=1, rate_scale=left)

    def _draw(self, fresh: list[RelabelledEpisode], version: int) -> list[Row]:
        self._drawn_from = self.replay.adding(fresh)
        # With no new episodes, the same windows would be refused again.
        seed = [self.train.seed, version, 0 if fresh else self._refusals]
        count = self.train.windows * self.train.minibatches
        return [Row(window) for window in self._drawn_from.draw(fresh, count, self._context, seed)]

    def _episode(self, sample: Sample) -> RelabelledEpisode | str:
        """Or its fate."""
        rows = self._blueprint.rows_of(sample.answer)
        if rows["deterministic"][: sample.answer.output.delivered].any():
            return GREEDY
        if len(rows) == 1:  # a lone step, rewarded by its id
            rows = rows.repeat(2)
            rows["reward"] = sample.reward or 0
            rows["overridden"] = rows["fallback"] = False
        return _owned(rows, sample.answer.record) or INVALID

    def _has_signal(self, fresh: list[RelabelledEpisode]) -> bool:
        """Imitating its own samples only makes a policy drift, unless their returns tell it something."""
        for task in {episode.task for episode in fresh}:
            totals = [episode.total for episode in fresh if episode.task == task]
            known = [episode.total for episode in self.replay.episodes if episode.task == task]
            nearest = [min(known, key=lambda total: abs(total - totals[0]))] if known else []
            if has_spread(torch.tensor(totals + nearest, dtype=torch.float64)):
                return True
        return False


def _owned(rows: Steps, record: Record) -> RelabelledEpisode | None:
    """With all that a deletion finds it by. None if a number is out of range."""
    episode = relabel(rows, record.context.task or "default")
    if episode is None:
        return None
    digests = {subject.kind: subject.digest for subject in subjects_of(record)}
    return replace(
        episode, digest=digests.get(EPISODE, ""), user=digests.get(USER, ""), began_ms=record.created_ms
    )
