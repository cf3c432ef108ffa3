"""The `ready` stream itself: reading past what is damaged, taking groups out, and bounding its length."""

import hashlib
from collections.abc import Iterator

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode
from liveloop_core.log.dead_letters import UNREADABLE, set_aside
from liveloop_core.log.ledger import enter_fate, fate_count, lifetime_ms
from liveloop_core.log.outcomes import INVALID, OUTRUN
from liveloop_core.log.step_rows import credited
from liveloop_core.privacy.fence import Guards, wait_at_fence
from liveloop_core.redis.connection import Redis, entry_position
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Cursor, Fields, entries_at, salvage
from liveloop_core.redis.transaction import Change, apply
from liveloop_proto.v1.ledger_pb2 import ReadyGroup

MAX_READY_GROUPS = 1 << 16  # beside those that are being trained on
_SLACK = 16  # one in so many places is freed at a time
_GROUPS_PER_WRITE = 256


class ReadyStream:
    """One thread at a time. `lease` is the token that fences its writes."""

    def __init__(self, client: Redis, keys: Keys, config: PolicyConfig, lease: str) -> None:
        self._client, self._keys, self._config, self._lease = client, keys, config, lease
        self._limit = max(MAX_READY_GROUPS, 2 * config.train.batch_size)
        self._cursor = Cursor(client, keys.ready)
        self._index: list[str] = []  # the entries that hold choices, read only once the stream is long
        self._is_in_doubt = False

    def groups(self, per_read: int, start: str = "-") -> Iterator[tuple[str, ReadyGroup]]:
        """Oldest first. What cannot be read is set aside on the way."""
        if self._is_in_doubt:  # a write that failed may yet be applied, so nothing that is read can be used
            raise LeaseLost
        while entries := self._client.xrange(self._keys.ready, start, count=per_read):
            start = "(" + entries[-1][0].decode()
            for entry, fields in entries:
                try:
                    group = read_group(fields)
                except (*UNREADABLE, ValueError) as error:
                    self._set_aside(entry.decode(), error)
                else:
                    yield entry.decode(), group

    def thin(self, after: str) -> None:
        """Skip whole groups while too many wait after an entry.

        Each has a lot that only its entry decides, and the lowest lots stay. So over many calls those that
        stay are an even sample of all that came, whatever their rewards, sizes or order.
        """
        if self._client.xlen(self._keys.ready) <= self._limit:
            return
        self._index += [e for e, fields in self._cursor if salvage(ReadyGroup, fields.get(b"group")).choices]
        if len(self._index) <= self._limit:
            return
        oldest = [entry_position(e.decode()) for e, _ in self._client.xrange(self._keys.ready, count=1)]
        first = min(oldest, default=(0, 0))
        self._index = [entry for entry in self._index if entry_position(entry) >= first]
        taken = entry_position(after or "0-0")
        if len(spare := [entry for entry in self._index if entry_position(entry) > taken]) <= self._limit:
            return
        skipped = sorted(spare, key=_lot)[self._limit - self._limit // _SLACK :]
        for start in range(0, len(skipped), _GROUPS_PER_WRITE):
            while not self._skip(skipped[start : start + _GROUPS_PER_WRITE]):
                pass  # a deletion came between
        self._index = list(set(self._index).difference(skipped))

    def _skip(self, entries: list[str]) -> bool:
        guards, change = wait_at_fence(self._client, self._keys), Change()
        for entry, fields in entries_at(self._client, self._keys.ready, entries):
            self._drop(change, entry, fields, OUTRUN)
        return self._apply(guards, change)

    def _set_aside(self, entry: str, error: Exception) -> None:
        guards, change = wait_at_fence(self._client, self._keys), Change()
        for _, fields in entries_at(self._client, self._keys.ready, [entry]):
            set_aside(change, self._keys, "group", entry, error, fields.get(b"group"))
            self._drop(change, entry, fields, INVALID)
        if not self._apply(guards, change):
            self._set_aside(entry, error)

    def _drop(self, change: Change, entry: str, fields: Fields, fate: str) -> None:
        keys, group = self._keys, salvage(ReadyGroup, fields.get(b"group"))
        for choice in group.choices:
            enter_fate(change, keys, choice.inference_id, choice.index, fate)
        if steps := group.segment.steps:
            change.add("HINCRBY", keys.counts, fate_count(fate), steps)
            change.add("HINCRBY", keys.counts, "ready", -steps)
        consume_group(change, keys, self._config, entry, group, None)

    def _apply(self, guards: Guards, change: Change) -> bool:
        self._is_in_doubt = True
        (is_applied,) = apply(self._client, self._keys, [Change(guards, change.commands)], lease=self._lease)
        self._is_in_doubt = False
        return is_applied


def read_group(fields: Fields) -> ReadyGroup:
    """Raises one of UNREADABLE, or ValueError."""
    group = decode(ReadyGroup, fields[b"group"])
    if not (credited(group.segment) if group.segment.steps else group.choices):
        raise ValueError("it holds nothing to train on")
    return group


def consume_group(
    change: Change, keys: Keys, config: PolicyConfig, entry: str, group: ReadyGroup, version: int | None
) -> None:
    """Take a group whose choices have their fates out of the `ready` stream."""
    for inference_id in {choice.inference_id for choice in group.choices}:
        if version is not None:
            change.add("HSET", keys.inference(inference_id), "into", version)
        if not group.records:  # else its workflow has yet to read the fates
            change.add("PEXPIRE", keys.inference(inference_id), lifetime_ms(config))
    change.add("XDEL", keys.ready, entry)
    change.add("ZREM", keys.holds, group.unit)
    change.add("HINCRBY", keys.counts, "ready", -len(group.choices))


def _lot(entry: str) -> bytes:
    return hashlib.blake2b(entry.encode(), digest_size=8).digest()
