"""A cell of a table as a reward."""

import math
import re
import unicodedata
from typing import Any

from liveloop_core.config.rewards import MAX_REWARD

_UP = ("true", "yes", "up", "thumbs up", "thumb up", "good", "like", "positive", "\N{THUMBS UP SIGN}")
_DOWN = (
    "false",
    "no",
    "down",
    "thumbs down",
    "thumb down",
    "bad",
    "dislike",
    "negative",
    "\N{THUMBS DOWN SIGN}",
)
_WORDS = dict.fromkeys(_UP, 1.0) | dict.fromkeys(_DOWN, 0.0)
_UNRATED = ("", "-", "n/a", "#n/a", "na", "nan", "null", "none", "\\n")
_DECIMAL_COMMA = re.compile(r"[+-]?(\d+,\d{1,2}|0,\d+)")  # three digits could be thousands


def read_rating(cell: Any, column: str) -> float | None:
    """None where there is none. Raises ValueError."""
    value = _from_text(cell) if isinstance(cell, str) else cell
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"{column!r} must be a number, or a word such as up or down, not {cell!r:.80}"
        ) from None
    if not abs(number) <= MAX_REWARD:
        raise ValueError(f"{column!r} must be between -{MAX_REWARD:g} and {MAX_REWARD:g}, not {cell!r:.80}")
    return number


def _from_text(cell: str) -> float | str | None:
    text = unicodedata.normalize("NFKC", cell).casefold().strip().replace("\N{MINUS SIGN}", "-")
    if text in _UNRATED:
        return None
    return _WORDS.get(
        text.replace("_", " "), text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    )
