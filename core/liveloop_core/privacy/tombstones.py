"""Who has been deleted, and when: what was served to them before that is dropped wherever it turns up."""

from collections.abc import Iterable, Mapping
from typing import Self

from liveloop_core.log.ids import InferenceId
from liveloop_core.log.steps import row_episodes, row_users
from liveloop_core.privacy.subjects import EPISODE, USER, Subject
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record

TOMBSTONE_MS = 30 * 86_400_000
MAX_REMEMBERED = 1_000_000  # deletions, after their tombstones have gone


def add_tombstone(client: Redis, keys: Keys, subject: Subject, now_ms: int) -> None:
    """It works in a full Redis too."""
    change = Change()
    change.add("ZADD", keys.erased, "GT", now_ms, subject.digest)
    change.add("ZREMRANGEBYSCORE", keys.erased, "-inf", now_ms - TOMBSTONE_MS)
    change.add("PEXPIRE", keys.erased, TOMBSTONE_MS)
    change.add("ZADD", keys.deleted, "GT", now_ms, subject.digest)
    change.add("ZREMRANGEBYRANK", keys.deleted, 0, -MAX_REMEMBERED - 1)
    apply(client, keys, [change])


def deleted_until(client: Redis, keys: Keys, digests: list[str]) -> dict[str, float]:
    """When those that have been deleted were."""
    if not digests or not client.exists(keys.erased):
        return {}
    return {own: ms for own, ms in zip(digests, client.zmscore(keys.erased, digests), strict=True) if ms}


def ever_deleted(client: Redis, instance: str, digests: list[str]) -> dict[str, float]:
    """As `deleted_until`, however long ago."""
    keys = Keys(instance)
    times = client.zmscore(keys.deleted, digests) if digests else []
    remembered = {digest: ms for digest, ms in zip(digests, times, strict=True) if ms}
    return remembered | deleted_until(client, keys, digests)


class Tombstones:
    def __init__(self, until_ms: Mapping[Subject, float]) -> None:
        self._until_ms = until_ms

    @classmethod
    def of(cls, client: Redis, keys: Keys, items: Iterable[Record | Reward]) -> Self:
        """Those that may concern these. For what is newer than the last deletion it takes one read."""
        for _, last_ms in client.zrange(keys.erased, -1, -1, withscores=True):
            older = (item for item in items if _asked_ms(item) <= last_ms)
            subjects = list({subject for item in older for subject in _subjects(item)})
            if subjects:
                times = client.zmscore(keys.erased, [subject.digest for subject in subjects])
                return cls({subject: ms for subject, ms in zip(subjects, times, strict=True) if ms})
        return cls({})

    def cover(self, item: Record | Reward) -> bool:
        """Of a record of steps: any of its rows."""
        return bool(self._until_ms) and any(self._covers(subject, item) for subject in _subjects(item))

    def rows(self, record: Record) -> list[int]:
        if not self._until_ms:
            return []
        return [
            at
            for at, (episode, user) in enumerate(zip(row_episodes(record), row_users(record), strict=True))
            if self._covers(Subject(EPISODE, episode), record) or self._covers(Subject(USER, user), record)
        ]

    def _covers(self, subject: Subject, item: Record | Reward) -> bool:
        return subject in self._until_ms and _asked_ms(item) <= self._until_ms[subject]


def _subjects(item: Record | Reward) -> list[Subject]:
    if isinstance(item, Reward):
        return [Subject(EPISODE, item.episode_id)] if item.episode_id else []
    episodes = (Subject(EPISODE, name) for name in {item.context.episode_id, *row_episodes(item)})
    names = {item.context.user, item.context.user_alias, *item.control.users}
    users = (Subject(USER, name) for name in names)
    return [subject for subject in (*users, *episodes) if subject.name]


def _asked_ms(item: Record | Reward) -> int:
    """An extra sample is as old as the request whose prompt it repeats."""
    if isinstance(item, Reward):
        return item.received_us // 1000
    first = InferenceId.parse(item.context.group_id) if item.assignment.arm == "extra" else None
    return first.created_ms if first else item.created_ms
