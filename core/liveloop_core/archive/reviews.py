"""An operator's review of an answer: a rating, a correction, a text or a withdrawal, at any age.

It goes to the answer's row by way of the `unarchived` stream, and the trainer learns it from there. So it
needs no open window, is no user's say, and enters nothing in the books. Where the log still has the answer,
a mark keeps the feedback that the review overrules from being trained on.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from liveloop_core.archive.examples import Example
from liveloop_core.archive.pending import FIELD, REVIEWED, Pending, queue_examples
from liveloop_core.config import PolicyConfig
from liveloop_core.errors import Conflict
from liveloop_core.log.fates import DISCARDED, TRAINED, WAITING
from liveloop_core.log.ids import Key
from liveloop_core.log.revisions import Standing
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Cursor, salvage
from liveloop_core.redis.transaction import Change, apply, read_each
from liveloop_proto.v1.archive_pb2 import ArchiveChange, Review
from liveloop_proto.v1.record_pb2 import Record

KINDS = ("reward", "correction", "feedback")
WITHDRAWN = "withdrawn"
MAX_WAITING = 4096

_MARK = "reviewed"  # in an inference's hash. With a choice's index: the kinds that are overruled


class Ticket(NamedTuple):
    """Of a review that waits to be learned. It only says where the row is, and so is nobody's data."""

    time_us: int
    created_ms: int
    is_copy: int
    choice: int
    id: str

    @classmethod
    def parse(cls, member: bytes) -> Self:
        time_us, created_ms, is_copy, choice, name = member.decode().split(" ", 4)
        return cls(int(time_us), int(created_ms), int(is_copy), int(choice), name)

    @property
    def member(self) -> str:
        return " ".join(map(str, self))

    @property
    def example(self) -> Example:
        """As much as `Archive.find` needs."""
        record = Record(id=self.id, created_ms=self.created_ms)
        return Example(record=record, choice=self.choice, source="copy" if self.is_copy else "")


class Reviews:
    """Of one instance."""

    def __init__(self, client: Redis, instance: str) -> None:
        self._client = client
        self._keys = Keys(instance)

    def send(self, config: PolicyConfig, example: Example, is_trained: bool = True) -> None:
        """A workflow has no trainer of its own to learn it: its stages are sent their own."""
        assert example.review is not None
        keys = self._keys
        if self.count() >= MAX_WAITING:
            raise Conflict(f"{MAX_WAITING} reviews wait for the trainer already; retry later")
        change = Change()
        queue_examples(change, keys, config, [example], REVIEWED)
        if is_trained:
            record = example.record
            is_copy = int(bool(example.source))
            ticket = Ticket(example.review.time_us, record.created_ms, is_copy, example.choice, record.id)
            change.add("ZADD", keys.reviews, ticket.time_us, ticket.member)
        apply(self._client, keys, [change])

    def learned_so_far(self, inference_id: str, choice: int) -> Review:
        """Where a user has changed a reward since it was trained on, the row no longer has that one."""
        fields = self._client.hgetall(self._keys.inference(inference_id))
        standing = Standing.read(inference_id, choice, fields)
        if standing.fate == TRAINED or standing.learned is None or standing.learned.reward is None:
            return Review()
        return Review(learned_reward=standing.learned.reward, learned_into=int(fields.get(b"into", 0)))

    def mark(self, inference_id: str, choice: int, review: Review) -> None:
        """`review` is all that the operator has said of it. A hash that has expired does not come back."""
        key = self._keys.inference(inference_id)
        entry = self._client.hget(key, "entry")
        if entry:
            overruled = [WITHDRAWN] if review.withdrawn else kinds_in(review)
            change = Change()
            change.expect(key, "entry", entry)
            change.add("HSET", key, _MARK, 1, f"{_MARK}:{choice}", " ".join(overruled))
            apply(self._client, self._keys, [change])

    def marked(self, ids: Sequence[str]) -> set[str]:
        """Those inferences of the log that have a review."""
        hashes = [self._keys.inference(name) for name in ids]
        marks = read_each(self._client, self._keys, "HEXISTS", hashes, _MARK)
        return {name for name, is_marked in zip(ids, marks, strict=True) if is_marked}

    def overruled(self, choices: Sequence[Key]) -> dict[Key, list[str]]:
        """For those that have a review: some of KINDS, or WITHDRAWN."""
        marked = self.marked([name for name, _ in choices])
        found = {
            (name, index): self._client.hget(self._keys.inference(name), f"{_MARK}:{index}")
            for name, index in choices
            if name in marked
        }
        return {key: kinds.decode().split() for key, kinds in found.items() if kinds}

    def count(self) -> int:
        return self._client.zcount(self._keys.reviews, "-inf", "+inf")

    def waiting(self, limit: int) -> list[Ticket]:
        """Oldest first."""
        return [Ticket.parse(member) for member in self._client.zrange(self._keys.reviews, 0, limit - 1)]

    def finish(self, change: Change, tickets: Sequence[Ticket]) -> None:
        change.add_many("ZREM", self._keys.reviews, [ticket.member for ticket in tickets])

    def unarchived(self) -> list[Pending]:
        """The reviews, and their outcomes, that the files do not have yet. Oldest first."""
        changes = (
            salvage(ArchiveChange, fields.get(FIELD))
            for _, fields in Cursor(self._client, self._keys.unarchived)
        )
        return [
            Pending(change.kind, Example.of_message(change.example))
            for change in changes
            if change.example.HasField("review")
        ]


def kinds_in(review: Review) -> list[str]:
    return [kind for kind in KINDS if review.HasField(kind)]


def reviewed(row: Example, sent: Review) -> Example:
    """The row after a review. What an earlier one said stays, unless this one replaces or withdraws it."""
    earlier = row.review
    if earlier is not None and sent.time_us == earlier.time_us:  # it was applied before a crash
        return row
    review = Review()
    if earlier is not None:
        review.CopyFrom(earlier)
    elif _taught_its_reward(row):
        _note_learned(review, row.reward, row.trained_into)
    if sent.HasField("learned_reward"):
        _note_learned(review, sent.learned_reward, sent.learned_into)
    unlearned = {*review.unlearned, *kinds_in(sent)}
    if sent.withdrawn:
        for kind in KINDS:
            review.ClearField(kind)
        unlearned = {"reward"}  # which is then taken back
    for name in ("time_us", "withdrawn", *kinds_in(sent)):
        setattr(review, name, getattr(sent, name))
    review.unlearned[:] = sorted(unlearned)
    return under_review(row, review)


def learned(row: Example, taken: Example) -> Example:
    """The row after an update. `taken` is the row as that update had it, with its outcome."""
    if row.review is None or taken.review is None:
        return row
    review = Review()
    review.CopyFrom(row.review)
    if taken.review.time_us == review.time_us:
        # A workflow hears from each of its stages, and one that has learned is enough.
        review.fate = taken.fate if review.unlearned or review.fate != TRAINED else TRAINED
        del review.unlearned[:]
    else:  # what a later review has changed waits for an update of its own
        review.unlearned[:] = [kind for kind in review.unlearned if not _is_alike(review, taken.review, kind)]
        review.fate = taken.fate
    if taken.fate != TRAINED:
        return under_review(row, review)
    if "reward" in taken.review.unlearned:
        reward = taken.review.reward if taken.review.HasField("reward") else None
        _note_learned(review, reward, taken.trained_into)
    return under_review(replace(row, trained_into=taken.trained_into), review)


def retrained(row: Example) -> Example:
    """A row that a job has just trained on as it stands."""
    if row.review is None or not _taught_its_reward(row):
        return row
    review = Review()
    review.CopyFrom(row.review)
    _note_learned(review, row.reward, row.trained_into)
    return replace(row, review=review)


def outlasting(row: Example, changed: Example | None, change: Example) -> Example:
    """A reviewed row after a change by its user or the trainer, which alone would have made `changed`."""
    assert row.review is not None
    review = Review()
    review.CopyFrom(row.review)
    # The review has no rating, or the batch was under way as it came. One with no feedback was an undoing.
    if _taught_its_reward(change) or (change.trained_into and not change.has_feedback):
        _note_learned(review, change.reward, change.trained_into)
    result = changed or _without_feedback(row)
    if result.is_silent:
        result = row
    trained_into = max(row.trained_into or 0, result.trained_into or 0) or None
    return under_review(replace(result, trained_into=trained_into), review)


def under_review(row: Example, review: Review) -> Example:
    """With the operator's feedback in place of the user's, at its whole weight."""
    if review.withdrawn:
        return replace(_without_feedback(row), review=review, fate=DISCARDED)
    if row.is_silent:
        row = replace(row, reward=None, is_silent=False)
    if review.HasField("reward"):
        # It is a rating of this answer alone, whatever its episode came to.
        row = replace(row, is_rated=True, ratings_left=0, later_ratings=0.0, episode_reward=None)
        row = replace(row, reward=review.reward, reward_weight=1.0, standing=None)
    if review.HasField("correction"):
        row = replace(row, correction=review.correction, correction_weight=1.0, corrected_by_teacher=False)
    if review.HasField("feedback"):
        row = replace(row, feedback=review.feedback, feedback_weight=1.0)
    return replace(row, review=review, fate=WAITING if review.unlearned else review.fate)


def _note_learned(review: Review, reward: float | None, version: int | None) -> None:
    """Unless a later version has been noted, as when changes are applied again after a crash."""
    if (version or 0) < review.learned_into:
        return
    review.learned_into = version or 0
    review.ClearField("learned_reward")
    if reward is not None:
        review.learned_reward = reward


def _is_alike(later: Review, taken: Review, kind: str) -> bool:
    """Whether the later review says nothing new of that kind."""
    said = [(own.withdrawn, kind in kinds_in(own), getattr(own, kind)) for own in (later, taken)]
    return kind in taken.unlearned and said[0] == said[1]


def _without_feedback(row: Example) -> Example:
    row = replace(row, reward=None, correction=None, feedback=None, teacher=None)
    return replace(row, corrected_by_teacher=False, is_silent=False)


def _taught_its_reward(row: Example) -> bool:
    """A file's rating is on a scale of its own, and silence is no word to take back."""
    is_plain = row.reward is not None and row.standing is None and not row.is_silent
    return is_plain and row.trained_into is not None and row.reward_weight > 0
