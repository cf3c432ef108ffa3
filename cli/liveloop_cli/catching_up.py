"""What `learn` and `delete --retrain` print of a catch-up."""

import sys
import time
from typing import Any

Json = dict[str, Any]

_LINE_SECONDS = 2.0


class ProgressLines:
    """On standard error: each change of state, and the count every few seconds."""

    def __init__(self) -> None:
        self._notes: set[str] = set()
        self._line = ""
        self._phase: object = None
        self._printed_at = 0.0

    def __call__(self, state: Json) -> None:
        for note in state["notes"]:
            if note not in self._notes:
                self._notes.add(note)
                print(note, file=sys.stderr)
        line = _describe_progress(state)
        phase = (state["policy"], state["state"], state["obstacle"])
        is_due = phase != self._phase or time.monotonic() > self._printed_at + _LINE_SECONDS
        if line != self._line and is_due:
            print(line, file=sys.stderr, flush=True)
            self._line = line
            self._phase = phase
            self._printed_at = time.monotonic()


def describe_outcome(state: Json) -> str:
    learned = f"learned from {state['examples']:,} examples" if state["examples"] else "nothing new to learn"
    served = "is served" if state["served"] else f"is not served yet: {state['reason']}"
    lines = [f"{state['policy']}: {learned}; version {state['version']} {served}"]
    lines += [f"  {count:,} left out: {reason}" for reason, count in state["left_out"].items()]
    lines += [f"  {count:,} dropped as {fate}" for fate, count in state["fates"].items() if fate != "trained"]
    return "\n".join(lines)


def _describe_progress(state: Json) -> str:
    if state["state"] == "archiving":
        line = f"{state['policy']}: {state['examples']:,} examples gathered"
    else:
        line = f"{state['policy']}: {state['seen']:,} of {state['examples']:,} examples"
    is_waiting = state["obstacle"] and state["state"] != "done"
    return f"{line}; waiting, as {state['reason']}" if is_waiting else line
