"""Feeding the watch on system prompts from the log, for as long as one lease is held. Blocks."""

from liveloop_core.gates.decline.samples import group_of
from liveloop_core.gates.decline.sampling import Allowance, Tail, is_watched
from liveloop_core.log.records import readable_records
from liveloop_core.monitoring.changes import SYSTEM_PROMPT, Changes
from liveloop_core.monitoring.prompt_changes import Prompt, PromptWatch
from liveloop_core.monitoring.prompt_parts import read_parts
from liveloop_core.monitoring.stored import decode_field, write_field
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms

_FIELD = "system_prompts"
_ENTRIES_PER_SECOND = 50  # beyond them it reads a sample
_ENTRIES_AT_ONCE = 1000


def forget_prompts(client: Redis, keys: Keys) -> None:
    """For a deletion, as an episode's own lines may be among the parts. The time tells a running follower."""
    change = Change()
    write_field(change, keys, _FIELD, PromptWatch({}).encode() | {"forgotten_ms": now_ms()})
    apply(client, keys, [change])


class PromptFollower:
    def __init__(self, lease: Lease, since_ms: int) -> None:
        self._lease = lease
        self._watch = PromptWatch({})
        self._stored: bytes | None = None  # as it was last read or written
        self._records = Tail(lease.client, lease.keys.records, b"batch", since_ms)
        self._allowance = Allowance(_ENTRIES_PER_SECOND, _ENTRIES_AT_ONCE)

    def step(self, until_ms: int) -> bool:
        """Says whether there is more to read at once."""
        self._follow_stored()
        self._store(self._read(until_ms))
        return self._records.is_behind

    def _follow_stored(self) -> None:
        """At the start, and after a deletion has emptied it."""
        stored = self._lease.client.hget(self._lease.keys.monitoring, _FIELD)
        if stored != self._stored:
            self._watch = PromptWatch.decode(decode_field(_FIELD, stored))
            self._stored = stored

    def _read(self, until_ms: int) -> list[int]:
        """Returns the times of changes."""
        if self._allowance.is_spent:
            self._records.skip(until_ms)
            return []
        entries = self._records.read(until_ms)
        self._allowance.spend(len(entries))
        times = []
        for record in (record for _, data in entries for record in readable_records(data)):
            if is_watched(record) and record.turn.HasField("system"):
                user = group_of(record.context.user) if record.context.user else None
                prompt = Prompt(read_parts(record.turn.system), user, record.created_ms)
                times.append(self._watch.observe(record.context.task, prompt))
        return [time_ms for time_ms in times if time_ms is not None]

    def _store(self, changed_ms: list[int]) -> None:
        keys = self._lease.keys
        while self._watch.has_news:
            change = Change()
            change.expect(keys.monitoring, _FIELD, self._stored)
            written = write_field(change, keys, _FIELD, self._watch.encode())
            if changed_ms:
                changes = Changes.read_for_update(self._lease.client, keys, change)
                for time_ms in changed_ms:
                    changes.add(SYSTEM_PROMPT, time_ms, [])
                changes.write(change, keys)
            if self._lease.apply(change)[0]:
                self._stored = written
                self._watch.has_news = False
            else:
                self._follow_stored()
