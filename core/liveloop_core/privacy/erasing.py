"""Removing records with all that hangs on them: for a deletion, and for the join when one arrives late."""

from collections.abc import Collection, Iterable, Iterator

from liveloop_core.archive.pending import FIELD
from liveloop_core.config import PolicyConfig
from liveloop_core.log.blocks import whole_records
from liveloop_core.log.fates import DELETED
from liveloop_core.log.files import files_of
from liveloop_core.log.ledger import FIRST, JOINED, MOVED, ORPHAN, UNIT, fate_count, lifetime_ms
from liveloop_core.log.links import answer_keys
from liveloop_core.log.names import name_digest
from liveloop_core.log.records import records_in
from liveloop_core.log.steps import blank_rows, count_inferences, holds_steps, row_episodes
from liveloop_core.log.writer import CORRECTION_HOLD, target_key
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.commands import Argument
from liveloop_core.redis.connection import Redis, server_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Cursor, Entry, Fields, salvage, served_since
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.versions.store import Store
from liveloop_proto.v1.archive_pb2 import ArchiveChange
from liveloop_proto.v1.ledger_pb2 import Header, Reward
from liveloop_proto.v1.record_pb2 import Record, RecordBatch


class Erasure:
    """Adds to one change, which must be fenced: `add` each entry, and then `finish`."""

    def __init__(self, client: Redis, keys: Keys, config: PolicyConfig, change: Change) -> None:
        self._client = client
        self._keys = keys
        self._config = config
        self._change = change
        self._now_ms = server_time_ms(client, keys)
        self._ids: set[str] = set()
        self._episodes: set[str] = set()
        self._groups: set[str] = set()

    def add(self, entry: str, fields: Fields, tombstones: Tombstones, is_joined: bool) -> None:
        """A stream's entry cannot be edited, so what is left of one moves to the end."""
        batch = salvage(RecordBatch, fields.get(b"batch"))
        left = []
        for record in batch.records:
            if holds_steps(record):
                if record.shared.pieces:  # its blocks go with its entry, so what is left holds its own pieces
                    record = next(iter(whole_records(self._client, self._keys, [record])), record)
                    record.ClearField("shared")
                erased = blank_rows(record, tombstones.rows(record))
                self._count(0 if is_joined else count_inferences(erased))
                if any(row_episodes(record)):
                    left.append(record)
                else:
                    self._expire(self._keys.inference(record.id))
            elif tombstones.cover(record):
                self._add_record(record)
            else:
                left.append(record)
        self._change.add("XDEL", self._keys.records, entry)
        if left:
            rest = RecordBatch(format=batch.format, records=left).SerializeToString()
            notes = [FIRST, fields.get(FIRST, entry), *((JOINED, "1") if is_joined else ())]
            self._change.add("XADD", self._keys.records, "*", "batch", rest, *notes)
        for key in (self._keys.inference(record.id) for record in left):
            if self._client.exists(key):
                self._change.add("HSET", key, MOVED, self._now_ms)

    def forget(self, inference_id: str, choices: int, fields: Fields, waiting: Iterable[int]) -> None:
        """Leave of its hash only what refuses a reward, and a repeat from a spool. Count what waited."""
        key = self._keys.inference(inference_id)
        kept: list[Argument] = []
        for index in range(choices):
            kept += [f"fate:{index}", fields.get(b"fate:%d" % index, DELETED)]
        self._count(sum(b"fate:%d" % index not in fields for index in waiting))
        self._change.add("DEL", key)
        self._change.add("HSET", key, "entry", fields.get(b"entry", "0-0"), "closed", self._now_ms, *kept)
        self._expire(key)

    def add_unlogged(self, record: Record) -> None:
        """One that was taken out of a spool. It enters the books as deleted, unless it was in the log too."""
        choices = len(record.outputs)
        key = self._keys.inference(record.id)
        if not self._client.hexists(key, "entry"):
            self._change.add("HINCRBY", self._keys.counts, "logged", choices)
            self.forget(record.id, choices, {}, range(choices))
            self._change.add("DEL", self._keys.job(record.id))
        self.add_episode(record.context.episode_id)

    def add_episode(self, name: str) -> None:
        self._episodes.add(name)

    def finish(self) -> None:
        """An episode or group stays while the turns of others wait in it."""
        keys = self._keys
        for name in self._episodes - {""}:
            if all(header.context.episode_id != name for header in self._others(keys.episode(name))):
                self._change.add("DEL", keys.episode(name))
                self._change.add("ZREM", keys.due, ORPHAN + keys.episode(name))
        for name in self._groups - {""}:
            if not self._others(keys.group(name)):
                self._change.add("DEL", keys.group(name))

    def _add_record(self, record: Record) -> None:
        keys = self._keys
        change = self._change
        choices = len(record.outputs)
        fields = self._client.hgetall(keys.inference(record.id))
        if fields:  # else it was settled so long ago that it has expired
            self.forget(record.id, choices, fields, range(choices))
        unit = fields.get(b"unit", b"").decode()
        if unit:
            change.add("HDEL", keys.unit(unit), record.id)
            change.add("ZADD", keys.due, "XX", "LT", self._now_ms, UNIT + unit)
        change.add("ZREM", keys.unfilled, record.id)
        change.add("DEL", keys.job(record.id), *answer_keys(keys, record))
        self._ids.add(record.id)
        self._episodes.add(record.context.episode_id)
        self._groups.add(record.context.group_id)

    def _others(self, pointer: str) -> list[Header]:
        unit = self._client.hget(pointer, "unit")
        members = self._client.hgetall(self._keys.unit(unit.decode())) if unit else {}
        return [salvage(Header, data) for name, data in members.items() if name.decode() not in self._ids]

    def _count(self, waiting: int) -> None:
        if waiting:
            self._change.add("HINCRBY", self._keys.counts, fate_count(DELETED), waiting)

    def _expire(self, key: str) -> None:
        self._change.add("PEXPIRE", key, lifetime_ms(self._config))


def reward_targets(keys: Keys, record: Record) -> set[str]:
    targets = {keys.inference(record.id)}
    if record.context.episode_id:
        targets.add(keys.episode(record.context.episode_id))
    if record.context.request_id:  # by which a reward in a spool may go
        targets.add(keys.request_name(name_digest(record.context.request_id)))
    return targets


def erase_rewards(client: Redis, keys: Keys, rewards: Cursor, targets: Collection[str]) -> None:
    """From the stream, as far as the cursor has yet to read. The slots go with their hashes."""
    for page in rewards.pages():
        found = [entry for entry, fields in page if target_key(keys, reward_in(fields)) in targets]
        if found:
            change = Change()
            drop_rewards(change, keys, found)
            apply(client, keys, [change])


def drop_rewards(change: Change, keys: Keys, entries: list[str]) -> None:
    change.add_many("XDEL", keys.rewards, entries)
    change.add_many("ZREM", keys.holds, [CORRECTION_HOLD + entry for entry in entries])


def reward_in(fields: Fields | None) -> Reward:
    return salvage(Reward, (fields or {}).get(b"reward"))


def erase_files(
    client: Redis, keys: Keys, config: PolicyConfig, store: Store, paths: set[str], tombstones: Tombstones
) -> None:
    """Equal contents share a file, such as the embedding of an empty prompt: it stays if others name it."""
    if not paths:
        return
    own = set(paths)
    # A file's folder is named after the time when it was begun, so no earlier record can name the file.
    generations = (path.rpartition("/")[0].rpartition("/")[2].partition("-")[0] for path in own)
    start = served_since(min(int(began) if began.isdecimal() else 0 for began in generations))
    for _, fields in Cursor(client, keys.records, start):
        for record in records_in(fields):
            if not tombstones.cover(record):
                own.difference_update(files_of(record))
    # A row that waits for the archive's copies may have outlived its record in the log.
    for archive in (keys, *map(Keys, config.trained_stages)) if own else ():
        for _, fields in Cursor(client, archive.unarchived, start):
            record = salvage(ArchiveChange, fields.get(FIELD)).example.record
            if not tombstones.cover(record):
                own.difference_update(files_of(record))
    for path in own:
        store.delete(path)


def covered(entries: Iterable[Entry], tombstones: Tombstones) -> Iterator[tuple[str, Record]]:
    for entry, fields in entries:
        yield from ((entry, record) for record in records_in(fields) if tombstones.cover(record))
