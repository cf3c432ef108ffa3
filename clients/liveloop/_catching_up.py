"""Starting a catch-up, and following it to its end."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from liveloop._archives import OneFile
from liveloop._datasets import as_one_file
from liveloop._transport import Call, Transport
from liveloop._types import Json, LiveloopError
from liveloop._wire import call

Progress = Callable[[Json], None]

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0
PATIENCE_SECONDS = 120.0  # for a trainer or a server that is starting again
_PASSING = (None, 502, 503, 504)


def learn_file(
    transport: Transport, given_up: threading.Event, request: Call, file: Path, on_progress: Progress | None
) -> Json:
    with as_one_file(file) as whole:
        state = transport.upload(request, OneFile(whole, given_up))
    return _follow(transport, given_up, state, on_progress)


def learn_from(
    transport: Transport, given_up: threading.Event, request: Call, on_progress: Progress | None
) -> Json:
    return _follow(transport, given_up, transport.send(request), on_progress)


def retrain(
    transport: Transport, given_up: threading.Event, request: Call, on_progress: Progress | None
) -> Json:
    reply: Json = transport.send(request)
    ended = [_follow(transport, given_up, own, on_progress) for own in reply["catch_ups"]]
    return reply | {"catch_ups": ended}


def _follow(
    transport: Transport, given_up: threading.Event, state: Json, on_progress: Progress | None
) -> Json:
    request = call("GetCatchUp", policy=state["policy"], id=state["id"])
    pause = _FIRST_PAUSE_SECONDS
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        if on_progress:
            on_progress(state)
        if state["state"] == "done":
            return state
        if state["state"] == "failed":
            raise LiveloopError(state["reason"], code="not_learned")
        if state["obstacle"] == "paused" or (state["obstacle"] and time.monotonic() > deadline):
            message = f"{state['reason']}. The rest stays queued, and is learned once the trainer goes on"
            raise LiveloopError(message, code=state["obstacle"])
        if given_up.wait(pause):
            raise LiveloopError("the wait was cancelled, and the trainer goes on")
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        try:
            state = transport.send(request)
        except LiveloopError as error:
            if error.status not in _PASSING or time.monotonic() > deadline:
                raise
        else:
            if not state["obstacle"]:
                deadline = time.monotonic() + PATIENCE_SECONDS
