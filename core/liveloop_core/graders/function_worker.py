"""The process that one reward function runs in. It reads a line of JSON per answer, and writes one back."""

import inspect
import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, SupportsFloat

from liveloop_core.graders.grades import MAX_TEXT_CHARACTERS, clip
from liveloop_core.user_code import describe_discreetly, describe_failure, load_function, require_arguments

_GRACE_SECONDS = 5.0
_VERDICTS = {
    *("true", "false", "none", "null", "yes", "no", "ok", "pass", "passed", "fail", "failed"),
    *("correct", "incorrect", "right", "wrong", "good", "bad"),
}


def main(call: str, timeout: float, memory_bytes: int) -> None:
    # The function may print or read as it likes, without garbling the replies.
    questions, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    try:
        function = _load(call)
    except BaseException as error:
        print(json.dumps({"error": describe_failure(error)}), file=replies)
        return
    print("{}", file=replies)
    for line in questions:
        # The trainer kills a function that hangs. The alarm does so if the trainer was killed first.
        signal.setitimer(signal.ITIMER_REAL, timeout + _GRACE_SECONDS)
        reply = _grade(function, json.loads(line))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), file=replies)


def _load(call: str) -> Callable[[Any], Any]:
    function = load_function(call)
    require_arguments(function, call, "one argument, the answer", 1)
    return function


def _grade(function: Callable[[Any], Any], answer: Any) -> dict[str, Any]:
    try:
        value = function(answer)
        if inspect.iscoroutine(value):
            import asyncio  # here, as it would double the time that a worker takes to start

            value = asyncio.run(value)
        return _as_reply(value)
    except MemoryError:
        return {"error": "it ran out of memory: see memory_gib", "is_spent": True}
    except Exception as error:
        return {"error": describe_discreetly(error, _source_of(function))}


def _source_of(function: Callable[[Any], Any]) -> str | None:
    """The file of its `def`, behind any decorators. For an object, that of its `__call__`."""
    inner = inspect.unwrap(function)
    if isinstance(inner, partial):
        return _source_of(inner.func)
    defined = inner if hasattr(inner, "__code__") else inspect.unwrap(type(inner).__call__)
    code = getattr(defined, "__code__", None)
    return code.co_filename if code else None


def _as_reply(result: object) -> dict[str, Any]:
    value = result
    text: object = None
    if isinstance(result, tuple) and len(result) == 2:
        value, text = result
    elif isinstance(result, str):
        if _spells_a_value(result):
            return {"error": "it returned a string that spells a value or a verdict, in place of a number"}
        value = None
        text = result
    is_number = isinstance(value, SupportsFloat) and not isinstance(value, str | bytes)
    if not (is_number or value is None) or not isinstance(text, str | None):
        kinds = " and ".join(type(own).__name__ for own in (value, text) if own is not None)
        return {"error": f"it returned {kinds}, which is neither a number, feedback, both nor None"}
    return {
        "value": float(value) if isinstance(value, SupportsFloat) else None,
        "feedback": clip(text or "", MAX_TEXT_CHARACTERS),
    }


def _spells_a_value(text: str) -> bool:
    """Such as a score that was read from a program's output: as feedback, the mistake would go unseen."""
    with suppress(ValueError):
        float(text)
        return True
    return text.strip().lower() in _VERDICTS


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
