"""What the trainer cannot read or score. It is kept here with the reason, so that the rest can go on."""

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

MAX_SET_ASIDE, MAX_CONTENT_BYTES = 1000, 64 << 10
UNREADABLE = (DecodeError, UnknownFormat, KeyError)  # the last: an entry lacks its field


def set_aside(
    change: Change, keys: Keys, kind: str, name: str, why: Exception | str, content: bytes | None = None
) -> None:
    """`name` is an inference's id, or a stream's entry. What is still in the log needs no `content`."""
    reason = Failure(why if isinstance(why, str) else f"{type(why).__name__}: {why}").reason
    logger.warning("the %s %r of %s is set aside: %s", kind, name, keys.prefix.rstrip(":"), reason)
    event = {"format": FORMAT, "time_ms": now_ms(), "kind": kind, "name": name, "reason": reason}
    fields = ("event", json.dumps(event, ensure_ascii=False), "content", (content or b"")[:MAX_CONTENT_BYTES])
    change.add("XADD", keys.set_aside, "MAXLEN", MAX_SET_ASIDE, "*", *fields)
    change.add("HINCRBY", keys.counts, "set_aside", 1)
