"""Finding a page: the inferences that rank first after a cursor, in the whole of the log and the archive.

The log has no index, and is read from its end for as long as it may hold a better one. The archive then gives
leads in order, each of which is held against the log, whose feedback is the fresher. A search is a generator
that yields between steps, so that a request can leave it unfinished and the next one go on.
"""

from bisect import insort
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from liveloop_core.archive.filters import FIRST_TIE, Filter, Rank
from liveloop_core.log.ledger import ChoiceState
from liveloop_core.log.steps import holds_steps
from liveloop_core.redis.connection import SKEW_MS, entry_time_ms
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.explore.entries import Choice, Entries, Entry, StoreFails, reading_archive, takes_request
from liveloop_server.explore.query import Cursor
from liveloop_server.logged_steps import StepOutcomeTable, steps_in

_LOOK_AHEAD = 32  # entries, among which one of a replica whose clock is ahead would show that
POLLED_SECONDS = 10.0  # for which the archive's list of files serves a page that the log has filled


class Hit(NamedTuple):
    rank: Rank
    id: str


class Page(NamedTuple):
    hits: list[Hit]
    has_more: bool
    # Newest first: entries of the log, each with the earliest time of what was read from it up to the next.
    read: list[tuple[str, int]]
    is_complete: bool = True

    def cursor_after(self, hit: Hit, cursor: Cursor) -> Cursor:
        """A list by time need not read again what is newer than this."""
        unlisted = (entry for entry, created_ms in self.read if created_ms <= -hit.rank.age)
        return cursor.past(hit.rank, next(unlisted, self.read[-1][0] if self.read else cursor.entry))


def is_plain(wanted: Filter, cursor: Cursor) -> bool:
    """Whether that is just the newest, as the dashboard asks every few seconds."""
    return wanted == Filter() and cursor.after is None


class Search:
    def __init__(self, entries: Entries, wanted: Filter, cursor: Cursor, limit: int) -> None:
        self._entries = entries
        self._queries = entries.policy.queries
        self._wanted = wanted
        self._cursor = cursor
        self._after = cursor.after
        self._is_plain = is_plain(wanted, cursor)
        self._size = limit + 1  # one more tells whether the list goes on
        self._hits: list[Hit] = []
        self._read: list[tuple[str, int]] = []

    def run(self) -> Generator[None, None, Page]:
        with ExitStack() as stack:
            outcomes = None
            if self._wanted.needs_outcome and self._entries.policy.config.segmentation:
                outcomes = stack.enter_context(closing(StepOutcomeTable("")))
                for note in self._queries.step_outcomes(self._wanted.since_ms):
                    outcomes.add(note)
                    yield
            yield from self._search_log(outcomes)
        is_complete = True
        try:
            yield from self._search_archive()
        except StoreFails:
            if not self._is_plain:
                raise
            is_complete = False  # the newest are what one looks at during an outage
        return Page(self._hits[: self._size - 1], len(self._hits) == self._size, self._read, is_complete)

    def _search_log(self, outcomes: StepOutcomeTable | None) -> Iterator[None]:
        wanted = self._wanted
        ahead_ms = 0  # by which a record's time has been later than its entry's
        too_old = 0
        for page in self._queries.newest_pages(self._cursor.entry):
            records = [record for _, own in page for record in own]
            self._consider_records([record for record in records if not holds_steps(record)])
            for record in filter(holds_steps, records):
                self._consider_steps(record, outcomes)
            logged_ms = entry_time_ms(page[-1][0])
            if logged_ms + SKEW_MS < wanted.since_ms:
                return
            if not wanted.sign:
                self._read.append((page[0][0], min((own.created_ms for own in records), default=logged_ms)))
                leads = (record.created_ms - entry_time_ms(entry) for entry, own in page for record in own)
                ahead_ms = max([ahead_ms, *leads])
                is_too_old = self._is_beaten(Rank(0.0, -(logged_ms + ahead_ms + 1), 0))
                too_old = too_old + max(len(page), _LOOK_AHEAD // 4) if is_too_old else 0
                if too_old > _LOOK_AHEAD:
                    return
            yield

    def _consider_records(self, records: Sequence[Record]) -> None:
        """The cheapest tests come first: each later one is a call to Redis or to the tokenizer."""
        wanted = self._wanted
        records = [record for record in records if takes_request(wanted, record) and self._may_fit(record)]
        tombstones = self._queries.tombstones(records)
        entries = self._entries.logged([record for record in records if not tombstones.cover(record)])
        if not wanted.text:
            for entry in entries:
                self._consider(entry)
            return
        without_text = replace(wanted, text="")
        by_id = {entry.id: entry for entry in entries if self._fits(self._hit_of(entry, without_text))}
        for some in self._queries.whole([entry.record for entry in by_id.values()]):
            for record in some:
                self._consider(replace(by_id[record.id], record=record))

    def _consider_steps(self, record: Record, outcomes: StepOutcomeTable | None) -> None:
        if self._wanted.text or (
            not self._wanted.sign and self._is_beaten(Rank(0.0, -record.created_ms, FIRST_TIE))
        ):
            return
        deleted = set(self._queries.tombstones([record]).rows(record))
        rows = [row for row in reversed(range(len(record.control.episode_ids))) if row not in deleted]
        steps = [step for step in steps_in(record, rows) if not step.is_end]
        known = outcomes.of(steps) if outcomes else {}
        for step in steps:
            outcome = known.get(step.attempt)
            state = ChoiceState("", None, {}, None)  # where the filter does not ask
            if outcome:
                state = ChoiceState(outcome.fate, outcome.reward, {}, outcome.trained_into)
            rank = Rank(self._wanted.sign * (state.reward or 0.0), -record.created_ms, -step.attempt)
            if self._is_ahead(rank) and self._wanted.takes_outcome(
                state.reward, state.fate, state.trained_into
            ):
                own = step.record()
                self._consider(Entry(own.id, own, {0: Choice(state)}))

    def _search_archive(self) -> Iterator[None]:
        entries = self._entries
        for record in {
            change.example.record.id: change.example.record for change in entries.unarchived
        }.values():
            self._consider(entries.find(record.id, record.created_ms))
            yield
        last = self._hits[-1].rank if len(self._hits) == self._size else None
        is_polled = last is not None and self._is_plain
        archive = entries.open_archive(POLLED_SECONDS) if is_polled else entries.archive
        with reading_archive():
            for lead in archive.leads(self._wanted, self._after, last):
                if self._is_beaten(lead.rank):
                    return
                if lead.is_row and all(hit.rank[1:] != lead.rank[1:] for hit in self._hits):
                    for entry in entries.at(lead.rank):
                        self._consider(entry)
                yield

    def _consider(self, entry: Entry | None) -> None:
        hit = entry and self._hit_of(entry, self._wanted)
        if hit and self._fits(hit):
            insort(self._hits, hit)
            del self._hits[self._size :]

    def _hit_of(self, entry: Entry, wanted: Filter) -> Hit | None:
        """An inference stands where the first of its matching choices does, and so only once."""
        for index in self._entries.matching(entry, wanted):
            reward = entry.choices[index].state.reward
            return Hit(wanted.rank(entry.id, entry.record.created_ms, reward), entry.id)
        return None

    def _fits(self, hit: Hit | None) -> bool:
        return hit is not None and self._is_ahead(hit.rank) and all(hit.id != own.id for own in self._hits)

    def _may_fit(self, record: Record) -> bool:
        wanted = self._wanted
        return bool(wanted.sign) or self._is_ahead(wanted.rank(record.id, record.created_ms, None))

    def _is_ahead(self, rank: Rank) -> bool:
        """Whether that is past the cursor, and would be on the page as it stands."""
        return (self._after is None or rank > self._after) and not self._is_beaten(rank)

    def _is_beaten(self, rank: Rank) -> bool:
        return len(self._hits) == self._size and rank >= self._hits[-1].rank
