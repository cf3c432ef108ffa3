"""What a server reads of an instance's log to show it to people. Nothing here writes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from liveloop_core.log.blocks import whole_pages
from liveloop_core.log.events import read_events
from liveloop_core.log.links import Link, links_of
from liveloop_core.log.outcomes import Outcome, find_outcome
from liveloop_core.log.records import readable_records, records_in
from liveloop_core.log.returns import describe_returns
from liveloop_core.log.revisions import Word
from liveloop_core.log.slots import Feedback
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.connection import Redis, server_time_ms
from liveloop_core.redis.keys import RECORDS_GROUP, Keys
from liveloop_core.redis.streams import Cursor, salvage, served_since
from liveloop_core.redis.transaction import read_hashes
from liveloop_proto.v1.ledger_pb2 import StepOutcomes, TeacherScores
from liveloop_proto.v1.record_pb2 import Record

EventKind = Literal["events", "history", "decisions"]

_FIRST_PAGE = 4  # entries; one can hold 8 MiB
_LARGEST_PAGE = 128
_PAGE_BYTES = 4 << 20


class TrainerBacklog(NamedTuple):
    ready: int  # inferences that wait for a batch
    unjoined_records: int  # that the join has not finished with


class LogQueries:
    def __init__(self, client: Redis, instance: str) -> None:
        self._client = client
        self._keys = Keys(instance)

    def now_ms(self) -> int:
        """By the clock that stamps the log's entries."""
        return server_time_ms(self._client, self._keys)

    def events(
        self, kind: EventKind, limit: int, after: str | None = None, before: str | None = None
    ) -> list[dict[str, Any]]:
        """Oldest first: the next ones after an id, or else the newest."""
        keys = self._keys
        streams = {"events": keys.events, "history": keys.history, "decisions": keys.decisions}
        return read_events(self._client, streams[kind], limit, after, before)

    def dead_letters(self, limit: int) -> list[dict[str, Any]]:
        """The newest, without their contents."""
        return read_events(self._client, self._keys.dead_letters, limit)

    def length(self) -> int:
        """In entries, each of which has a record or more."""
        return self._client.xlen(self._keys.records)

    def newest_pages(self, last: str = "+") -> Iterator[list[tuple[str, list[Record]]]]:
        """The entries from `last` back, each with its records as they are stored. Pages begin small."""
        count = _FIRST_PAGE
        while found := self._client.xrevrange(self._keys.records, last, count=count):
            last = "(" + found[-1][0].decode()
            yield [(entry.decode(), readable_records(fields.get(b"batch"))) for entry, fields in found]
            size = sum(len(fields.get(b"batch", b"")) for _, fields in found)
            count = max(1, min(2 * count, _LARGEST_PAGE, _PAGE_BYTES * len(found) // max(size, 1)))

    def whole(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        """With their prompts, a few at a time."""
        return whole_pages(self._client, self._keys, records)

    def teacher_scores(self, records: Sequence[Record]) -> dict[tuple[str, int], TeacherScores | None]:
        """Of the choices that have any. None where they have left Redis for the archive, with the fate."""
        hashes = read_hashes(self._client, self._keys, [self._keys.inference(own.id) for own in records])
        found: dict[tuple[str, int], TeacherScores | None] = {}
        for record, fields in zip(records, hashes, strict=True):
            for index in range(len(record.outputs)):
                scores = Feedback.read(fields, index).teacher_scores()
                if scores is not None or Word.read(fields, index).teacher:
                    found[record.id, index] = scores
        return found

    def record_pages(self, since_ms: int, until_ms: float) -> Iterator[list[Record]]:
        """What was served from `since_ms` on and before `until_ms`, in the order of the log."""
        for page in Cursor(self._client, self._keys.records, served_since(since_ms)).pages():
            records = (record for _, fields in page for record in records_in(fields))
            asked = [record for record in records if since_ms <= record.created_ms < until_ms]
            yield from whole_pages(self._client, self._keys, asked)

    def links(self, records: Iterable[Record]) -> dict[str, Link]:
        return links_of(self._client, self._keys, records)

    def tombstones(self, records: Iterable[Record]) -> Tombstones:
        """A record that arrives after its user's deletion is in the log until the trainer drops it."""
        return Tombstones.of(self._client, self._keys, records)

    def step_outcome(self, attempt: int, logged_ms: int, is_greedy: bool) -> Outcome:
        return find_outcome(self._client, self._keys, attempt, logged_ms, is_greedy)

    def step_outcomes(self, since_ms: int) -> Iterator[StepOutcomes]:
        """All that may concern the steps served from that time on. A later one overrules an earlier."""
        for _, fields in Cursor(self._client, self._keys.outcomes, served_since(since_ms)):
            yield salvage(StepOutcomes, fields.get(b"outcomes"))

    def episode_returns(self) -> dict[str, float | None]:
        return describe_returns(self._client, self._keys)

    def trainer_backlog(self) -> TrainerBacklog | None:
        """None while no trainer runs. One round trip, since a replica asks many times a second."""
        keys = self._keys
        pipeline = self._client.pipeline(transaction=False)  # a full Redis 7.0 refuses even reads in MULTI
        pipeline.exists(keys.lease).hget(keys.counts, "ready").xinfo_groups(keys.records)
        is_training, ready, groups = pipeline.execute(raise_on_error=False)
        if not is_training:
            return None
        if not isinstance(groups, list):  # an error until there is a stream
            groups = []
        unjoined = sum(
            (group.get("lag") or 0) + group["pending"]
            for group in groups
            if group["name"] == RECORDS_GROUP.encode()
        )
        return TrainerBacklog(max(0, int(ready or 0)), unjoined)
