"""The trainer's latest events, such as each optimiser step, in a stream of bounded length."""

import json
from typing import Any

from liveloop_core.keys import Keys
from liveloop_core.transaction import Change

MAX_EVENTS = 10_000


def add_event(change: Change, keys: Keys, event: dict[str, Any]) -> None:
    change.add("XADD", keys.events, "MAXLEN", "~", MAX_EVENTS, "*", "event", json.dumps(event))
