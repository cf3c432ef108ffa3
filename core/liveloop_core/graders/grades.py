"""What a reward function or a judge makes of one answer."""

from dataclasses import dataclass

from liveloop_core.redaction import redact

_MAX_REASON = 300  # characters


@dataclass(frozen=True)
class Failure:
    """Why a grader gave no reward. It may quote an answer, so it is one short printable line."""

    reason: str

    def __post_init__(self) -> None:
        reason = redact(self.reason)[:_MAX_REASON]
        line = "".join(letter if letter.isprintable() else " " for letter in reason)
        object.__setattr__(self, "reason", line.strip())


Grade = float | Failure | None  # None: no opinion
