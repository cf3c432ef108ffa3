"""An inference with its freshest feedback, from the log or else the archive. Every function blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from liveloop_core.archive.contents import Content
from liveloop_core.archive.examples import Example, version_of
from liveloop_core.archive.filters import Filter, Rank, fold, label, metadata_labels, nonce_of
from liveloop_core.archive.merging import merged
from liveloop_core.archive.pending import Pending
from liveloop_core.archive.reviews import Reviews, kinds_in
from liveloop_core.errors import Unavailable
from liveloop_core.log.comparisons import is_comparison
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ledger import ChoiceState
from liveloop_core.log.queries import LogQueries
from liveloop_core.privacy.sources import source_of
from liveloop_policies.contents import Contents
from liveloop_proto.v1.archive_pb2 import Review
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.logged_steps import Json, steps_in
from liveloop_server.stored_policy import StoredPolicy

if TYPE_CHECKING:
    from liveloop_core.archive.search import ArchiveSearch

_REMEMBERED_BYTES = 1 << 20


class StoreFails(Unavailable):
    """As the archive is read."""


@dataclass(frozen=True)
class Choice:
    state: ChoiceState
    review: Review | None = None

    def to_json(self) -> Json:
        review = self.review
        if review is None:
            return asdict(self.state) | {"review": None}
        said = {kind: getattr(review, kind) for kind in kinds_in(review)}
        shown = {"value": said.get("reward"), "correction": said.get("correction")}
        shown |= {"feedback": said.get("feedback"), "withdrawn": review.withdrawn}
        return asdict(self.state) | {"review": shown | {"time_ms": review.time_us // 1000}}


@dataclass(frozen=True)
class Entry:
    """A step of an episode has a record of its own here, and a segment goes by its first step's id."""

    id: str
    record: Record
    choices: dict[int, Choice]  # by index. The archive has only those that got feedback, and an end has none
    source: str = ""  # of a copy
    is_archived: bool = False  # and no longer in the log


class Entries:
    """Of one policy, for one request. One thread at a time."""

    def __init__(self, policy: StoredPolicy) -> None:
        self.policy = policy
        self._reviews = Reviews(policy.client, policy.name)
        # A page's entries are found, and then shown.
        self._stored: dict[tuple[int, int, bool], list[Example]] = {}
        self._stored_bytes = 0

    def contents(self, record: Record, choice: int) -> Content:
        """A policy that is not served has to look for its tokenizer, so only text asks for it."""
        return (self._decoder if record.HasField("language") else Contents())(record, choice)

    @cached_property
    def _decoder(self) -> Contents:
        return Contents(self.policy.tokenizer)

    @cached_property
    def unarchived(self) -> list[Pending]:
        """Reviews, and their outcomes, on their way to the files."""
        may_wait = bool(self.policy.config.stage_names) or self._reviews.count() > 0
        return self._reviews.unarchived() if may_wait else []

    @cached_property
    def archive(self) -> "ArchiveSearch":
        return self.open_archive()

    def open_archive(self, max_age: float = 0.0) -> "ArchiveSearch":
        """With a list of its files that is at most so many seconds old."""
        from liveloop_core.archive.search import ArchiveSearch, listing_of  # and pyarrow

        _ = self.unarchived  # first, or a review could pass from there to the files unseen
        with reading_archive():
            listing = listing_of(self.policy.registry.store, self.policy.name)
            return ArchiveSearch(listing, self.contents, max_age)

    def find(self, inference_id: str, created_ms: int | None = None) -> Entry | None:
        """`created_ms` saves looking among the copies."""
        return self._in_log(inference_id) or self._in_archive(inference_id, created_ms)

    def at(self, rank: Rank) -> list[Entry | None]:
        """Those that have a row of this rank in the archive."""
        ids = dict.fromkeys(map(self.id_of, self._read(-rank.tie, -rank.age)))
        return [self.find(name, -rank.age) for name in ids]

    def logged(self, records: Sequence[Record]) -> list[Entry]:
        """Without those that have expired."""
        found = self.policy.ledger.states_of(records, self.policy.config.rewards)
        marked = self._reviews.marked([record.id for record, _ in found])
        return [self._logged(record, states, record.id in marked) for record, states in found]

    def rows(self, inference_id: str, created_ms: int | None) -> dict[int, Example]:
        """The archive's, by choice, with the reviews that are on their way to them."""
        parsed = InferenceId.parse(inference_id)
        time_ms = (parsed.created_ms if parsed else 0) if created_ms is None else created_ms
        stored = self._read(nonce_of(inference_id), time_ms)
        if not stored and created_ms is None:  # which may take an index of every file
            stored = self._read(nonce_of(inference_id), time_ms, among_copies=True)
        rows = {row.choice: row for row in stored if inference_id in (row.record.id, self.id_of(row))}
        for change in self.unarchived:
            if change.example.record.id == inference_id:
                row = merged(rows.get(change.example.choice), change)
                rows |= {row.choice: row} if row else {}
        return rows

    def id_of(self, row: Example) -> str:
        return source_of(row.record, row.choice, self.policy.name).id or row.record.id

    def matching(self, entry: Entry, wanted: Filter) -> list[int]:
        """The choices that meet it, in its order."""
        record = entry.record
        if not takes_request(wanted, record):
            return []
        if wanted.needs_reward and is_comparison(record):  # a pick is on no scale of rewards
            return []
        found = []
        for index, choice in entry.choices.items():
            state = choice.state
            is_of_version = wanted.version in (None, version_of(record, index))
            if is_of_version and wanted.takes_outcome(state.reward, state.fate, state.trained_into):
                found.append(index)
        if wanted.text:
            found = self._with_text(entry, found, wanted.text)
        return sorted(found, key=lambda index: wanted.sign * (entry.choices[index].state.reward or 0))

    def _read(self, nonce: int, created_ms: int, among_copies: bool = False) -> list[Example]:
        asked = nonce, created_ms, among_copies
        if asked in self._stored:
            return self._stored[asked]
        with reading_archive():
            rows = self.archive.rows(*asked)
        self._stored_bytes += sum(row.record.ByteSize() for row in rows)
        if rows and self._stored_bytes < _REMEMBERED_BYTES:
            self._stored[asked] = rows
        return rows

    def _with_text(self, entry: Entry, indexes: list[int], text: str) -> list[int]:
        found: list[int] = []
        for index in indexes:
            content = self.contents(entry.record, index)
            if text in fold(content.prompt or ""):
                return indexes
            state = entry.choices[index].state
            if any(text in fold(part or "") for part in (content.answer, state.correction, state.feedback)):
                found.append(index)
        return found

    def _in_log(self, inference_id: str) -> Entry | None:
        policy = self.policy
        parsed = InferenceId.parse(inference_id)
        if parsed and parsed.is_step:
            return self._step(parsed) if parsed.choices else None
        found = policy.ledger.look_up(inference_id, policy.config.rewards)
        if not found or not found[1]:
            return None
        return self._logged(*found, is_marked=bool(self._reviews.marked([inference_id])))

    def _step(self, step_id: InferenceId) -> Entry | None:
        policy = self.policy
        record_id, row = step_id.place()
        found = policy.ledger.look_up(record_id, policy.config.rewards)
        if not found or row in policy.queries.tombstones([found[0]]).rows(found[0]):
            return None
        for step in steps_in(found[0], [row]):
            record = step.record()
            if step.is_end:  # it was given no action, so it is no inference
                return Entry(record.id, record, {})
            logged_ms = policy.ledger.logged_ms(record_id) or 0
            outcome = policy.queries.step_outcome(step.attempt, logged_ms, step.is_greedy)
            state = ChoiceState(outcome.fate, outcome.reward, {}, outcome.trained_into)
            return Entry(record.id, record, {0: Choice(state)})
        return None

    def _logged(self, record: Record, states: list[ChoiceState], is_marked: bool) -> Entry:
        choices = {index: Choice(state) for index, state in enumerate(states)}
        for index, row in self.rows(record.id, record.created_ms).items() if is_marked else ():
            if row.review is not None:
                choices[index] = Choice(_under_review(states[index], row), row.review)
        return Entry(record.id, record, choices)

    def _in_archive(self, inference_id: str, created_ms: int | None) -> Entry | None:
        rows = [row for _, row in sorted(self.rows(inference_id, created_ms).items())]
        if not rows or self._is_deleted(rows[0]):
            return None
        record = Record()
        record.CopyFrom(max(rows, key=lambda row: len(row.record.outputs)).record)
        for row in rows:
            record.outputs[row.choice].CopyFrom(row.record.outputs[row.choice])
            for stage, own in zip(record.workflow.stages, row.record.workflow.stages, strict=True):
                stage.outputs[row.choice].CopyFrom(own.outputs[row.choice])
        choices = {row.choice: Choice(_state_of(row), row.review) for row in rows}
        return Entry(self.id_of(rows[0]), record, choices, rows[0].source, is_archived=True)

    def _is_deleted(self, row: Example) -> bool:
        """A deletion leaves its tombstone first, and may fail before it has reached the files."""
        logs = (LogQueries(self.policy.client, name) for name in row.origins | {self.policy.name})
        return any(log.tombstones([row.record]).cover(row.record) for log in logs)


def takes_request(wanted: Filter, record: Record) -> bool:
    """By what its choices have in common, but for the prompt."""
    if not wanted.since_ms <= record.created_ms < wanted.until_ms:
        return False
    if not wanted.labels:
        return True
    context = record.context
    own = {label(name, getattr(context, name)) for name in ("task", "user", "episode_id")}
    missing = wanted.labels - own
    return not missing or missing <= metadata_labels(context.metadata)


@contextmanager
def reading_archive() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreFails(f"the archive cannot be read, as the store fails: {error}") from None


def _state_of(row: Example) -> ChoiceState:
    """A copy has no fate until its turn comes. What silence was taken for is nobody's reward."""
    reward = None if row.is_silent else row.reward
    return ChoiceState(row.fate or "waiting", reward, {}, row.trained_into, row.correction, row.feedback)


def _under_review(state: ChoiceState, row: Example) -> ChoiceState:
    """The log has the user's latest word, which may not have reached the row."""
    assert row.review is not None
    if row.review.withdrawn:
        return _state_of(row)
    said = {kind: getattr(row.review, kind) for kind in kinds_in(row.review)}
    trained_into = max(state.trained_into or 0, row.trained_into or 0) or None
    return replace(state, **said, fate=row.fate, trained_into=trained_into)
