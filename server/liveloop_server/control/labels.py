"""The `metadata` of steps: the caller's own keys, under the limits that a chat's have."""

import json

import numpy as np

from liveloop_core.errors import InvalidRequest
from liveloop_server.control.checking import Checked
from liveloop_server.metadata import Metadata

_KEY = ("metadata",)


def check_metadata(texts: list[str], checked: Checked) -> list[str]:
    """Each step's as it is logged. A step whose metadata is wrong is refused."""
    if not any(texts):
        return texts
    # The steps of a request often share theirs.
    places: dict[str, list[int]] = {}
    for at, text in enumerate(texts):
        if text:
            places.setdefault(text, []).append(at)
    logged = {"": ""}
    for text, positions in places.items():
        try:
            logged[text] = _as_logged(text)
        except ValueError as error:
            checked.refuse(np.array(positions), _KEY, str(error))
    return [logged.get(text, "") for text in texts]


def _as_logged(text: str) -> str:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("is not JSON, or is nested too deeply") from None
    if not isinstance(data, dict):
        raise ValueError("must be an object")
    # In a chat these keys have a meaning. Passed over, `capture` would log a step against its caller's wish.
    reserved = sorted(data.keys() & Metadata.model_fields.keys())
    if reserved:
        advice = "send episode_id and task as fields of the step, and capture beside the steps"
        raise ValueError(f"holds only your own keys, and not {reserved[0]}: {advice}")
    try:
        return Metadata.check(data).own_json()
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except InvalidRequest as error:
        raise ValueError(f"cannot be logged: {error}") from None
