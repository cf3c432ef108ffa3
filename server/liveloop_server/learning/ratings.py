"""A cell of a table as a reward."""

import math
import re
import unicodedata
from typing import Any

from liveloop_core.config.rewards import MAX_REWARD

# Each with its opposite, and without spaces. PostgreSQL exports a boolean as t or f.
_OPPOSITES = {
    "true": "false",
    "t": "f",
    "yes": "no",
    "y": "n",
    "up": "down",
    "thumbup": "thumbdown",
    "thumbsup": "thumbsdown",
    "upvote": "downvote",
    "good": "bad",
    "like": "dislike",
    "liked": "disliked",
    "positive": "negative",
    "\N{THUMBS UP SIGN}": "\N{THUMBS DOWN SIGN}",
}
_WORDS = dict.fromkeys(_OPPOSITES, 1.0) | dict.fromkeys(_OPPOSITES.values(), 0.0)
_ORNAMENTS = re.compile("[ _\\-\N{VARIATION SELECTOR-16}\U0001f3fb-\U0001f3ff]")  # the last are skin tones
_STARS = re.compile("([\N{BLACK STAR}\N{WHITE MEDIUM STAR}]+)\N{WHITE STAR}*")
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
    word = _ORNAMENTS.sub("", text)
    if word in _WORDS:
        return _WORDS[word]
    stars = _STARS.fullmatch(word)
    if stars:
        return len(stars[1])
    number = re.sub(r" ?stars?$", "", text)
    return number.replace(",", ".") if _DECIMAL_COMMA.fullmatch(number) else number
