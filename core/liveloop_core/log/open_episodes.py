"""Episodes of steps that are under way, as the join keeps them from one read of the log to the next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from liveloop_core.formats import decode, encode
from liveloop_core.log.dead_letters import UNREADABLE, add_dead_letter
from liveloop_core.log.fates import INVALID
from liveloop_core.log.ledger import fate_count
from liveloop_core.log.outcomes import Outcomes
from liveloop_core.log.pieces import named_by
from liveloop_core.log.ready import enqueue
from liveloop_core.log.records import readable_records
from liveloop_core.log.returns import enter_returns
from liveloop_core.log.step_rows import layout_of
from liveloop_core.log.steps import count_inferences, holds_steps
from liveloop_core.redis.commands import Argument
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Cursor
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadyGroup, ReadySegment
from liveloop_proto.v1.record_pb2 import Piece, Record


class EpisodeState(NamedTuple):
    id: str
    stored: OpenEpisode
    expires_ms: int  # unless more of it comes


def step_records(client: Redis, policy: str) -> Iterator[Record]:
    """Without their pieces, and up to the log's present end: the policy may log faster than this reads."""
    for _, fields in Cursor(client, Keys(policy).records):
        yield from filter(holds_steps, readable_records(fields.get(b"batch")))


class OpenEpisodes:
    """Adds to one change. Its reads do not see that change."""

    def __init__(self, lease: Lease, change: Change) -> None:
        self._client = lease.client
        self._keys = lease.keys
        self._change = change

    def read(self, names: list[str]) -> dict[str, OpenEpisode]:
        """Blank for one that is new. One that cannot be read goes on as if its steps had never come."""
        found = self._client.hmget(self._keys.open, names) if names else []
        return {name: self._decode(name, data or b"") for name, data in zip(names, found, strict=True)}

    def expiring(self, now_ms: int, max_open: int, limit: int) -> list[str]:
        """Those that have expired, or that would do so next while more than `max_open` are open."""
        pipeline = self._client.pipeline(transaction=False)
        expired, total = pipeline.zcount(self._keys.silent, "-inf", now_ms).zcard(self._keys.silent).execute()
        count = min(limit, max(expired, total - max_open))
        if not count:
            return []
        return [name.decode() for name in self._client.zrange(self._keys.silent, 0, count - 1)]

    def save(self, episodes: Sequence[EpisodeState]) -> None:
        states: list[Argument] = []
        deadlines: list[Argument] = []
        for name, stored, expires_ms in episodes:
            states += [name, encode(stored)]
            deadlines += [expires_ms, name]
        self._change.add_many("HSET", self._keys.open, states)
        self._change.add_many("ZADD", self._keys.silent, deadlines)

    def forget(self, names: list[str]) -> None:
        self._change.add_many("HDEL", self._keys.open, names)
        self._change.add_many("ZREM", self._keys.silent, names)

    def spill(self, name: str, rows: bytes) -> None:
        """Keep rows of a long segment apart from the episode's state, which is rewritten with every read."""
        self._change.add("APPEND", self._keys.shelf(name), rows)

    def spilled(self, name: str) -> bytes:
        return self._client.get(self._keys.shelf(name)) or b""

    def take_spilled(self, name: str) -> bytes:
        self._change.add("DEL", self._keys.shelf(name))
        return self.spilled(name)

    def move_pieces(
        self, name: str, new: Mapping[bytes, bytes], segments: Sequence[ReadySegment], kept: set[bytes]
    ) -> None:
        """Give an episode's segments their pieces, and keep only those that it still names.

        A piece that is lost is left out, and its segment is then found to be invalid.
        """
        key = self._keys.pieces(name)
        held = set(self._client.hkeys(key))
        wanted = [dict.fromkeys(named_by(layout_of(own.columns).blank, own.rows)) for own in segments]
        stored = list({piece for names in wanted for piece in names if piece in held and piece not in new})
        known = {**dict(zip(stored, self._client.hmget(key, stored) if stored else [], strict=True)), **new}
        for segment, names in zip(segments, wanted, strict=True):
            segment.pieces.extend(Piece(name=own, data=known[own]) for own in names if own in known)
        for piece, data in new.items():
            if piece not in held and piece in kept:
                self._change.add("HSET", key, piece, data)
        self._change.add_many("HDEL", key, list(held - kept))

    def remember_record(self, record: Record, lifetime_ms: int) -> None:
        """For so long its steps can be looked up, and a repeat of it is not logged."""
        self._change.add("PEXPIRE", self._keys.inference(record.id), lifetime_ms)

    def drop_record(self, record: Record, error: Exception) -> None:
        add_dead_letter(self._change, self._keys, "record", record.id, error)
        self._change.add("HINCRBY", self._keys.counts, fate_count(INVALID), count_inferences(record))

    def enter(self, segments: Sequence[ReadySegment], outcomes: Outcomes, returns: Sequence[float]) -> None:
        """Queue whole segments, and note what became of steps and how the episodes that ended went."""
        enqueue(self._change, self._keys, [ReadyGroup(segment=segment) for segment in segments])
        outcomes.enter(self._change, self._keys)
        enter_returns(self._client, self._change, self._keys, returns)

    def _decode(self, name: str, data: bytes) -> OpenEpisode:
        try:
            stored = decode(OpenEpisode, data)
            if stored.columns:
                size = layout_of(stored.columns).size
                if len(stored.loose_rows) != size * len(stored.loose_ms) or len(stored.segment_rows) % size:
                    raise ValueError("its rows do not fit their columns")
        except (*UNREADABLE, ValueError) as error:
            add_dead_letter(self._change, self._keys, "episode", name, error, data)
            self._change.add("DEL", self._keys.shelf(name), self._keys.pieces(name))
            return OpenEpisode()
        return stored
