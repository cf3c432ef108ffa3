"""A system prompt as short digests of its parts, so that what requests share is told from what varies."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

MAX_CHARACTERS = 1 << 16  # the rest of a longer prompt is not looked at
_PARTS = 64
_PART_BYTES = 3

# Not the point in "2. Mai" or "Jan. 2".
_SENTENCE_END = re.compile(r"[.!?](?<! \d.)(?<! \d\d.) (?!\d)|[\n\u3002]")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WEEKDAY = re.compile(r"(?:mon|tues|wednes|thurs|fri|satur|sun)day")
# A year, a time of day, a date in digits or with an English month, or a timestamp.
_DATE = re.compile(
    rf"(?<!\d)20[2-9]\d(?!\d)|\d:\d\d|\d[/.-]\d\d?[/.-]\d|\d{{8}}"
    rf"|\b{_MONTH}\.? \d|\d(?:st|nd|rd|th)? (?:of )?{_MONTH}"
)
_DIGIT = re.compile(r"\d")


def system_prompt_parts(messages: Iterable[Mapping[str, Any]]) -> bytes:
    """For a record's `turn`. A sentence is a part, and those that hold a date are left out.

    Only in a long prompt do sentences share parts, as there one that varies makes its neighbours seem to.
    """
    texts = []
    for message in messages:
        if message["role"] != "system":
            break
        texts.append(message["content"][:MAX_CHARACTERS])
    sentences = _SENTENCE_END.split("\n".join(texts)[:MAX_CHARACTERS].lower())
    distinct = {" ".join(sentence.split()).rstrip(".!?") for sentence in sentences}
    digests = [zlib.crc32(own.encode(errors="replace")) for own in distinct if own and not _holds_date(own)]
    parts: defaultdict[int, int] = defaultdict(int)
    for digest in digests:
        parts[digest % _PARTS if len(digests) > _PARTS else digest] += digest // _PARTS
    return b"".join((parts[at] % 256**_PART_BYTES).to_bytes(_PART_BYTES) for at in sorted(parts))


def read_parts(packed: bytes) -> frozenset[int]:
    starts = range(0, min(len(packed), _PARTS * _PART_BYTES), _PART_BYTES)
    return frozenset(int.from_bytes(packed[at : at + _PART_BYTES]) for at in starts)


def _holds_date(sentence: str) -> bool:
    """The quick tests come first, as this runs for every request."""
    if "day" in sentence and _WEEKDAY.search(sentence):
        return True
    return bool(_DIGIT.search(sentence) and _DATE.search(sentence))
