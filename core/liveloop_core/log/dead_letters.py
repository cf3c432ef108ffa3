"""Dead letters: what the trainer cannot read or score. The status and the docs call them `set_aside`.

Each is kept with its reason, so that the rest can go on.
"""

import json
import logging

from google.protobuf.message import DecodeError

from liveloop_core.errors import UnknownFormat
from liveloop_core.formats import FORMAT
from liveloop_core.graders.grades import Failure
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms

logger = logging.getLogger(__name__)

MAX_DEAD_LETTERS = 1000
MAX_CONTENT_BYTES = 64 << 10
UNREADABLE = (DecodeError, UnknownFormat, KeyError)  # the last: an entry lacks its field


def add_dead_letter(
    change: Change, keys: Keys, kind: str, name: str, why: Exception | str, content: bytes | None = None
) -> None:
    """`name` is an inference's id, or a stream's entry. What is still in the log needs no `content`."""
    reason = Failure(why if isinstance(why, str) else f"{type(why).__name__}: {why}").reason
    logger.warning("the %s %r of %s is set aside: %s", kind, name, keys.prefix.rstrip(":"), reason)
    event = {"format": FORMAT, "time_ms": now_ms(), "kind": kind, "name": name, "reason": reason}
    fields = ("event", json.dumps(event, ensure_ascii=False), "content", (content or b"")[:MAX_CONTENT_BYTES])
    change.add("XADD", keys.dead_letters, "MAXLEN", MAX_DEAD_LETTERS, "*", *fields)
    change.add("HINCRBY", keys.counts, "set_aside", 1)
