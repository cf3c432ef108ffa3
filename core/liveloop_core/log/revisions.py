"""Feedback that changes after its unit has closed: what each choice was queued with, and what was learned.

A closed unit is opened again under a name that begins with `CLOSED`, and takes no new members.
"""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from liveloop_core.config import PolicyConfig, RewardsConfig
from liveloop_core.log.fates import TRAINED
from liveloop_core.log.finality import window_ms
from liveloop_core.log.ledger import HOLD, enter_fate, withdraw_fate
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Fields
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import ReadyChoice

_GRACE_MS = 120_000
_HOLD_MS = 60_000  # the span of records that share a hold


class Word(NamedTuple):
    """What a choice has been told, as far as training goes."""

    reward: float | None = None
    # Digests of its correction, its written feedback, its teacher's scores and its positions' rewards.
    edit: str | None = None
    note: str | None = None
    teacher: str | None = None
    positions: str | None = None

    @classmethod
    def of(cls, choice: ReadyChoice) -> Self:
        reward = choice.reward if choice.HasField("reward") else None
        return cls(
            reward,
            edit=_digest(choice.correction.encode()) if choice.HasField("correction") else None,
            note=_digest(choice.feedback.encode()) if choice.HasField("feedback") else None,
            teacher=_digest(choice.teacher.SerializeToString()) if choice.HasField("teacher") else None,
            positions=_digest(repr(choice.position_rewards[:]).encode()) if choice.position_rewards else None,
        )

    @classmethod
    def read(cls, fields: Fields, index: int, prefix: str = "") -> Self:
        stored = (fields.get(name.encode(), b"").decode() or None for name in _word_fields(index, prefix))
        reward, *digests = stored
        return cls(float(reward) if reward else None, *digests)

    def write(self, change: Change, key: str, index: int, prefix: str = "") -> None:
        for name, part in zip(_word_fields(index, prefix), self, strict=True):
            if part is not None:
                change.add("HSET", key, name, str(part))

    def overwrite(self, change: Change, key: str, index: int, prefix: str = "") -> None:
        change.add("HDEL", key, *_word_fields(index, prefix))
        self.write(change, key, index, prefix)


def _word_fields(index: int, prefix: str) -> list[str]:
    return [f"{prefix}{name}:{index}" for name in ("reward", "edit", "note", "scored", "positions")]


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()


class Standing(NamedTuple):
    """Of a choice whose unit has closed."""

    inference_id: str
    choice: int
    fate: str | None  # None while it is queued
    word: Word  # what it was last closed with
    learned: Word | None  # None if it was never trained on

    @classmethod
    def read(cls, inference_id: str, index: int, fields: Fields) -> Self:
        fate = fields.get(b"fate:%d" % index, b"").decode() or None
        word = Word.read(fields, index)
        if fate == TRAINED:
            return cls(inference_id, index, fate, word, word)
        was_trained = b"learned:%d" % index in fields
        learned = Word.read(fields, index, "learned_") if was_trained else None
        return cls(inference_id, index, fate, word, learned)

    def move(self, change: Change, keys: Keys, word: Word, fate: str | None) -> None:
        """To another word and fate. The change is void if a batch has given it a fate since the read."""
        key = keys.inference(self.inference_id)
        change.expect(key, f"fate:{self.choice}", (self.fate or "").encode())
        word.overwrite(change, key, self.choice)
        if self.learned is not None:
            change.add("HSET", key, f"learned:{self.choice}", 1)
            self.learned.overwrite(change, key, self.choice, "learned_")
        if self.fate:
            withdraw_fate(change, keys, self.inference_id, self.choice, self.fate)
        if fate:
            enter_fate(change, keys, self.inference_id, self.choice, fate)


class Peers(NamedTuple):
    """The rewards of the batch that an answer was first trained in, against which a changed one is judged."""

    mean: float
    deviation: float
    size: int

    @classmethod
    def read(cls, client: Redis, keys: Keys, inference_id: str) -> Self | None:
        stored = client.hget(keys.inference(inference_id), "peers")
        if not stored:
            return None
        mean, deviation, size = stored.split()
        return cls(float(mean), float(deviation), int(size))

    def write(self, change: Change, keys: Keys, inference_id: str) -> None:
        change.add("HSET", keys.inference(inference_id), "peers", f"{self.mean} {self.deviation} {self.size}")


@dataclass
class Revision:
    """What the last word changes in a closed unit. An empty one leaves the books and the queue alone."""

    ready: list[ReadyChoice] = field(default_factory=list)  # in place of all that the unit has in the queue
    moves: list[tuple[Standing, Word, str | None]] = field(default_factory=list)  # as `Standing.move` takes
    positions: dict[str, tuple[float, ...]] = field(default_factory=dict)  # lists' rewards, by inference

    @property
    def queued_ids(self) -> list[str]:
        """The inferences that are in the queue with an earlier word."""
        return [standing.inference_id for standing, _, _ in self.moves if standing.fate is None]


def teaches_alone(choice: ReadyChoice) -> bool:
    """Whether it has feedback that, unlike a reward, needs no other answer to be compared with."""
    return choice.HasField("correction") or choice.HasField("feedback") or choice.HasField("teacher")


def trained_into(client: Redis, keys: Keys, inference_id: str) -> int:
    """The last version that was trained on it, or 0."""
    return int(client.hget(keys.inference(inference_id), "into") or 0)


def grace_ms(config: RewardsConfig) -> int:
    """For which records outlast their window, so that spools can be replayed."""
    return min(_GRACE_MS, window_ms(config))


def hold_records(change: Change, keys: Keys, config: PolicyConfig, since_ms: int, until_ms: int) -> int:
    """Keep what was logged from one time on until another. Returns for how long it is then kept."""
    expires_ms = since_ms + int(config.capture.retention * 1000)
    if expires_ms >= until_ms:
        return expires_ms
    start = since_ms - since_ms % _HOLD_MS
    change.add("ZADD", keys.holds, start, f"{HOLD}{start}")
    change.add("ZADD", keys.due, "GT", until_ms, f"{HOLD}{start}")
    return until_ms
