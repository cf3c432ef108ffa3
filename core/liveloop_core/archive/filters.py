"""What is asked of the log and the archive, and the order of the answers. Pure functions."""

import json
import re
import unicodedata
import zlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Sort = Literal["newest", "worst", "best"]

# The random part of an inference's id, or of a segment's, which is that of its first step.
_NONCE = re.compile(r"(?:-[0-9a-f]{16}([0-9a-f]{16})[0-9a-f]{8}|/([0-9a-f]{16}))\Z")


class Rank(NamedTuple):
    """A place in a list, lowest first. Traffic that arrives moves nobody else's."""

    reward: float  # negated for the best first, and 0 for the newest first
    age: int  # minus its time
    tie: int  # minus the random part of its id


FIRST_TIE = -(2**64)


@dataclass(frozen=True)
class Filter:
    """One choice has to meet all of it. None is no condition."""

    text: str = ""  # folded
    labels: frozenset[str] = frozenset()  # as `label` and `metadata_labels` write them
    fate: str | None = None
    version: int | None = None
    trained_into: int | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    since_ms: int = 0
    until_ms: int = 2**62
    sort: Sort = "newest"

    @property
    def needs_reward(self) -> bool:
        return self.sort != "newest" or self.min_reward is not None or self.max_reward is not None

    @property
    def needs_outcome(self) -> bool:
        return self.needs_reward or self.fate is not None or self.trained_into is not None

    @property
    def sign(self) -> int:
        return {"newest": 0, "worst": 1, "best": -1}[self.sort]

    def takes_outcome(self, reward: float | None, fate: str, trained_into: int | None) -> bool:
        if self.fate not in (None, fate) or self.trained_into not in (None, trained_into):
            return False
        if reward is None:
            return not self.needs_reward
        is_low = self.min_reward is not None and reward < self.min_reward
        is_high = self.max_reward is not None and reward > self.max_reward
        return not (is_low or is_high)

    def rank(self, inference_id: str, created_ms: int, reward: float | None) -> Rank:
        return Rank(self.sign * (reward or 0.0), -created_ms, -nonce_of(inference_id))


def fold(text: str) -> str:
    """For comparing without case, and without regard to how an accent was typed."""
    return unicodedata.normalize("NFC", text.casefold())


def label(name: str, value: str) -> str:
    return f"{name}={value}"


def metadata_labels(metadata: str) -> set[str]:
    """Of its JSON. A string stands for itself, and any other value is written as JSON."""
    values: dict[str, Any] = json.loads(metadata) if metadata else {}
    return {label("metadata", f"{key}={as_text(value)}") for key, value in values.items()}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def nonce_of(record_id: str) -> int:
    match = _NONCE.search(record_id[-41:])
    return int(match[1] or match[2], 16) if match else zlib.crc32(record_id.encode())
