"""Taking what is deleted out of an instance's `ready` stream and its open episodes, under its lock."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from liveloop_core.log import step_rows
from liveloop_core.log.fates import DELETED
from liveloop_core.log.outcomes import Outcomes
from liveloop_core.log.silence import withdraw_drawn
from liveloop_core.privacy.fence import WITHDRAWALS, DeletionLock
from liveloop_core.privacy.subjects import EPISODE, USER, Subject
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Cursor, entries_at, salvage
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadyGroup
from liveloop_proto.v1.version_pb2 import Release

_SEGMENTS = ""  # in place of an inference's id: the subject's segments
_EPISODES_PER_READ = 64


class Withdrawal:
    """It follows the stream from outside the lock, so that the lock is held only for what is new."""

    def __init__(
        self,
        client: Redis,
        registry: Registry,
        ids: Collection[str],
        subject: Subject | None = None,  # whose steps are taken
        *,
        has_updates: bool = True,  # a workflow has none: its stages do
    ) -> None:
        self.keys = Keys(registry.instance)
        self.episodes: set[str] = set()  # of which it has taken steps
        self._client = client
        self._registry = registry
        self._ids = ids
        self._subject = subject
        self._has_updates = has_updates
        self._ready = Cursor(client, self.keys.ready)
        self._entries: dict[str, set[str]] = defaultdict(set)  # by inference
        self._has_withdrawn = False

    def commit(self, build: Callable[[Change], None]) -> None:
        """One atomic write. It voids any update under way if it withdraws what that may have taken."""
        lock = DeletionLock(self._client, self._registry.instance)

        def transition(release: Release, change: Change) -> Release:
            self._has_withdrawn = False
            self._catch_up()
            build(change)
            if self._has_withdrawn and self._has_updates:
                change.add("HINCRBY", self.keys.counts, WITHDRAWALS, 1)
                release.rewinds += 1
            lock.spend_on(change)
            return release

        self._catch_up()
        with lock.held():
            self._registry.decide(transition)

    def void_update(self) -> None:
        """Any that is under way is made again."""

        def build(_: Change) -> None:
            self._has_withdrawn = True

        self.commit(build)

    def choices(self, change: Change, ids: set[str]) -> None:
        """What is left of a group goes to the end of the stream."""
        self._has_withdrawn |= withdraw_drawn(self._client, self.keys, change, ids)
        for group in self._take(change, ids):
            left = [choice for choice in group.choices if choice.inference_id not in ids]
            change.add("HINCRBY", self.keys.counts, "ready", len(left) - len(group.choices))
            if left:
                records = [record for record in group.records if record.id not in ids]
                rest = ReadyGroup(format=group.format, unit=group.unit, choices=left, records=records)
                rest.silent.extend(choice for choice in group.silent if choice.inference_id not in ids)
                change.add("XADD", self.keys.ready, "*", "group", rest.SerializeToString())
            else:
                change.add("ZREM", self.keys.holds, group.unit)

    def open_episodes(self) -> list[str]:
        """Those that may be the subject's. No index leads from a user to them, so all are read."""
        assert self._subject
        if self._subject.kind == EPISODE:
            return [self._subject.name]
        names = set()
        cursor = 0
        while True:
            cursor, page = self._client.hscan(self.keys.open, cursor, count=_EPISODES_PER_READ)
            for name, data in page.items():
                if self._is_subjects(name.decode(), salvage(OpenEpisode, data).user):
                    names.add(name.decode())
            if not cursor:
                return sorted(names)

    def steps(self, change: Change, open_episodes: list[str]) -> list[int]:
        """All the subject's segments, and these of its open episodes. Returns the attempts that waited."""
        waiting = []
        for group in self._take(change, [_SEGMENTS]):
            self.episodes.add(group.segment.episode_id)
            change.add("HINCRBY", self.keys.counts, "ready", -group.segment.steps)
            with suppress(ValueError):  # damaged rows go all the same
                waiting += step_rows.credited(group.segment)
        for episode in open_episodes:
            waiting += self._close(change, episode)
        outcomes = Outcomes()
        outcomes.settle(waiting, DELETED)
        outcomes.enter(change, self.keys)
        return waiting

    def _close(self, change: Change, episode: str) -> list[int]:
        keys = self.keys
        state = salvage(OpenEpisode, self._client.hget(keys.open, episode))
        if not self._is_subjects(episode, state.user):  # another user has taken over its id
            return []
        self.episodes.add(episode)
        shelved = self._client.get(keys.shelf(episode)) or b""
        change.add("HDEL", keys.open, episode)
        change.add("ZREM", keys.silent, episode)
        change.add("DEL", keys.shelf(episode), keys.pieces(episode))
        with suppress(ValueError):
            return step_rows.awaiting_fate(state.columns, shelved + state.segment_rows + state.loose_rows)
        return []

    def _is_subjects(self, episode: str, user: str) -> bool:
        return self._subject == (EPISODE, episode) or (bool(user) and self._subject == (USER, user))

    def _take(self, change: Change, names: Iterable[str]) -> list[ReadyGroup]:
        known = {entry for name in names for entry in self._entries.get(name, ())}
        found = entries_at(self._client, self.keys.ready, list(known))
        change.add_many("XDEL", self.keys.ready, [entry for entry, _ in found])
        self._has_withdrawn |= bool(found)
        return [salvage(ReadyGroup, fields.get(b"group")) for _, fields in found]

    def _catch_up(self) -> None:
        for entry, fields in self._ready:
            group = salvage(ReadyGroup, fields.get(b"group"))
            if group.segment.episode_id and self._is_subjects(group.segment.episode_id, group.segment.user):
                self._entries[_SEGMENTS].add(entry)
            for choice in (*group.choices, *group.silent):
                if choice.inference_id in self._ids:
                    self._entries[choice.inference_id].add(entry)
