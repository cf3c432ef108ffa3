"""Buffers that follow the archive: they start with its newest rows, and gain, change and lose rows with it.

So deletion and retention reach them by way of the files. Only a fresh sample is held ahead of its row, which
takes seconds to be written.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from liveloop_core.archive.columns import position_cells
from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import File, Folder
from liveloop_core.config import PolicyConfig
from liveloop_core.log.files import files_of
from liveloop_core.log.ids import Key
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.lease import Lease
from liveloop_core.versions.registry import Registry
from liveloop_policies.interfaces import Scorer
from liveloop_policies.training.own_update import OwnUpdate, key_of
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.version_pb2 import Release
from liveloop_trainer.archiving.samples import sample_of
from liveloop_trainer.replay.keeper import Keeper
from liveloop_trainer.replay.replayer import REFUSED, versions_of

_AWAITED_SECONDS = 60.0  # a fresh sample whose row takes longer is let go, and comes back with that row
_LOOK_SECONDS = 5.0  # between updates
_VERSIONS_PER_READ = 256
_COLUMNS = ["sequence", "id", "index", "reward", "reward_weight", "position_rewards", "fate"]

# A reward, its weight and those of a list's positions, which are all that may change of a row.
Word = tuple[float | None, float, list[float | None] | None]


class Awaited(NamedTuple):
    sample: Sample
    until: float


class Undone(NamedTuple):
    """What the head does not descend from."""

    versions: set[int]
    times: list[range]  # in which they were made, in milliseconds

    def covers(self, example: Example) -> bool:
        # One that was outrun names no version, but the next one that was made has drawn on it.
        is_unmarked = example.trained_into is None and not example.source
        if is_unmarked and any(example.archived_ms in span for span in self.times):
            return True
        return not self.versions.isdisjoint(versions_of(example))


class ArchiveKeeper(Keeper):
    def __init__(
        self, family: OwnUpdate, scorer: Scorer, registry: Registry, lease: Lease, config: PolicyConfig
    ) -> None:
        super().__init__(family, registry.instance)
        self._scorer = scorer
        self._registry = registry
        self._lease = lease
        self._awaited_seconds = min(_AWAITED_SECONDS, config.archive.retention)
        self._folder = Folder(registry.store, registry.instance)
        self._files: dict[int, File] = {}  # as they were last read, by their start
        self._words: dict[int, dict[Key, Word]] = {}  # likewise: of the rows that are held
        self._read_until = 0  # a sequence
        self._awaited: dict[Key, Awaited] = {}
        self._rewinds: int | None = None
        self._undone = Undone(set(), [])
        self._look_at = 0.0

    def add_fresh(self, samples: Iterable[Sample]) -> None:
        self.follow()
        until = time.monotonic() + self._awaited_seconds
        for sample in samples:
            self._put(sample)
            key = key_of(sample)
            if not any(key in words for words in self._words.values()):
                self._awaited[key] = Awaited(sample, until)

    def tend(self) -> None:
        """So that what is deleted leaves the memory of an idle or paused trainer too."""
        if time.monotonic() >= self._look_at:
            self.follow()

    def follow(self) -> None:
        """Raises OSError if the store fails."""
        release = self._registry.release()
        self._folder.refresh()
        files = {file.start: file for file in self._folder.files}
        if release.rewinds != self._rewinds:
            self._fill(release)
        else:
            gone = [key for start in self._words.keys() - files.keys() for key in self._words.pop(start)]
            for start, file in files.items():
                if file != self._files.get(start):
                    gone += self._read_changes(file)
            self._remove([*gone, *self._given_up()])
        self._files = files
        self._read_until = max((file.summary.end for file in files.values()), default=0)
        # Newest first, since the oldest are the first to be evicted.
        self._words = {
            start: words
            for start, words in self._words.items()
            if any(key in self._sources for key in reversed(words))
        }
        self._look_at = time.monotonic() + _LOOK_SECONDS

    def _fill(self, release: Release) -> None:
        """At the start, and after a rollback. It reads no further back than the buffers have room for."""
        self._remove(list(self._sources))
        self._words = {}
        self._awaited = {}
        self._undone = _find_undone(self._registry, release)
        room: dict[bool, int] = {}  # in steps, by whether they are copies
        wanted = []
        for file in reversed(self._folder.files):
            has_room = room.get(False, 1) > 0 or (file.summary.has_copies and room.get(True, 1) > 0)
            for example in reversed(list(self._folder.examples(file))) if has_room else ():
                is_copy = bool(example.source)
                sample = self._sample_of(example) if room.get(is_copy, 1) > 0 else None
                steps = self.family.steps_of(sample) if sample else None
                if sample and steps is not None and len(steps):
                    room[is_copy] = room.get(is_copy, self.traffic.limit(steps)) - len(steps)
                    wanted.append((file.start, example, sample))
        while wanted:
            start, example, sample = wanted.pop()
            self._put(sample, example.source)
            self._words.setdefault(start, {})[example.key] = _word_of(example)
        self._rewinds = release.rewinds

    def _read_changes(self, file: File) -> list[Key]:
        """Only new and changed rows are decoded. Returns the keys of those that have to go."""
        before = self._words.get(file.start, {})
        words: dict[Key, Word] = {}
        unread = {}
        columns = self._folder.read(file, _COLUMNS).to_pydict()
        rows = zip(*map(columns.get, _COLUMNS), strict=True)
        for sequence, name, choice, reward, weight, positions, fate in rows:
            key = name, choice
            is_new = sequence >= self._read_until
            if fate in REFUSED or not (is_new or key in self._sources):
                continue
            words[key] = reward, weight, positions
            awaited = self._awaited.get(key)
            held = _word_of(awaited.sample) if awaited else before.get(key)
            # A fresh sample names files that expire, and its row names the archive's copies of them.
            if words[key] != held or (awaited and any(files_of(awaited.sample.answer.record))):
                unread[sequence] = key
        gone = dict.fromkeys([*(before.keys() - words.keys()), *unread.values()])
        for example in self._folder.examples(file, list(unread)) if unread else ():
            sample = self._sample_of(example)
            if sample:
                self._put(sample, example.source)
                del gone[example.key]
        self._words[file.start] = {key: word for key, word in words.items() if key not in gone}
        for key in self._words[file.start]:
            self._awaited.pop(key, None)
        # One that a retraining has just learned again is ahead of its row, which names an undone version.
        return [key for key in gone if key not in self._awaited]

    def _given_up(self) -> list[Key]:
        """Of the fresh samples that have no row yet: those that were deleted meanwhile, or will get none."""
        records = [own.sample.answer.record for own in self._awaited.values()]
        tombstones = Tombstones.of(self._lease.client, self._lease.keys, records)
        now = time.monotonic()
        keys = [
            key
            for key, own in self._awaited.items()
            if own.until <= now or tombstones.cover(own.sample.answer.record)
        ]
        for key in keys:
            del self._awaited[key]
        return keys

    def _sample_of(self, example: Example) -> Sample | None:
        # What a guard has refused, or a rollback has undone, must not come back this way.
        if example.fate in REFUSED or self._undone.covers(example):
            return None
        sample = sample_of(example, self._scorer)
        return sample if sample and sample.reward is not None else None


def _word_of(own: Example | Sample) -> Word:
    return own.reward, own.reward_weight, position_cells(own.position_rewards)


def _find_undone(registry: Registry, release: Release) -> Undone:
    """A version that has been forgotten most likely was an ancestor."""
    undone = Undone(set(), [])
    if not release.rewinds:
        return undone
    until = 0  # when the newest was made of those that are undone since the last ancestor
    ancestor = release.head
    for last in range(release.latest, 0, -_VERSIONS_PER_READ):
        numbers = list(range(last, max(0, last - _VERSIONS_PER_READ), -1))
        manifests = {manifest.version: manifest for manifest in registry.manifests_of(numbers)}
        for version in numbers:
            manifest = manifests.get(version)
            if version != ancestor:
                undone.versions.add(version)
                until = until or (manifest.created_ms if manifest else 0)
                continue
            if until and manifest:
                undone.times.append(range(manifest.created_ms, until))
            until = 0
            ancestor = manifest.parent if manifest else version - 1
    if until:
        undone.times.append(range(until))
    return undone
