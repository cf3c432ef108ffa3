"""What a reward function or a judge makes of one answer."""

from dataclasses import dataclass
from typing import NamedTuple

from liveloop_core.redaction import redact

MAX_TEXT_CHARACTERS = 8192  # of written feedback under one name
_MAX_REASON = 300  # characters
_GAP = " [...] "


@dataclass(frozen=True)
class Failure:
    """Why a grader gave no reward, as one short printable line.

    It goes to the process's log, which no deletion reaches. So it must quote nothing that a user, a model or
    an API has written, nor the message of an exception that may.
    """

    reason: str

    def __post_init__(self) -> None:
        reason = redact(self.reason)[:_MAX_REASON]
        line = "".join(letter if letter.isprintable() else " " for letter in reason)
        object.__setattr__(self, "reason", line.strip())


Grade = float | Failure | None  # None: no opinion


class Review(NamedTuple):
    grade: Grade
    feedback: str = ""  # written


def clip(text: str, most: int) -> str:
    """Valid Unicode of at most so many characters. Both ends stay: a traceback says the most at its end."""
    text = text.strip()
    if len(text) > most:
        kept = (most - len(_GAP)) // 2
        text = text[:kept] + _GAP + text[-kept:]
    return text.encode(errors="replace").decode()
