"""A control policy's steps and actions as JSON."""

import binascii
import json
from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np
from pydantic import SkipValidation
from pydantic_core import to_json

from liveloop_policies.control.spaces import Spaces
from liveloop_server.control.checking import ActRequest
from liveloop_server.control.fields import Key
from liveloop_server.control.policy import ActReply, ControlPolicy
from liveloop_server.control.values import Part
from liveloop_server.rest.errors import explain
from liveloop_server.rest.step_values import Shape, Values, leaves, read_values
from liveloop_server.validation import Checked, Label


class ActStep(Checked):
    """Steps are checked one by one, against their policy's spaces."""

    observation: Any
    episode_id: Label | None = None
    step: int | None = None
    state: str | None = None
    reward: float | None = None
    executed_action: Any = None
    fallback: bool = False
    terminated: bool = False
    truncated: bool = False
    action_mask: list[bool] | None = None
    critic_observation: Any = None
    candidates: Any = None
    task: Label | None = None
    user: Label | None = None
    metadata: dict[str, Any] | None = None
    deterministic: bool = False
    target_return: float | None = None
    attention: bool = False


class ActBody(Checked):
    steps: list[SkipValidation[ActStep]]
    capture: bool = True


def read_steps(body: ActBody, policy: ControlPolicy) -> ActRequest:
    """Values of the same field and shape become one array, as gRPC would have brought them."""
    steps: list[Any] = body.steps
    count = len(steps)
    policy.require_room(count)
    request = ActRequest([""] * count, [""] * count, [b""] * count, body.capture)
    labels = {"episode_id": request.episode_ids, "task": request.tasks, "user": request.users}
    groups: dict[tuple[Key, str, Shape, bool], dict[int, Values]] = defaultdict(dict)
    unread: dict[Key, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        for key, value in leaves(step if isinstance(step, dict) else {}, (), policy.fields):
            field = policy.fields.get(policy.fields.renamed.get(key, key))
            values = read_values(value, field) if field else None
            if values:
                groups[key, values.dtype, values.shape, bool(values.missing)][at] = values
            elif key[0] in labels and isinstance(value, str) and value:
                labels[key[0]][at] = value
            elif key[0] == "state" and isinstance(value, str):
                request.states[at] = _state(value)
            elif key[0] == "metadata":
                request.metadata[at] = json.dumps(value)
            else:
                unread[key].append(at)
                break
    request.parts += [_part(key, rows) for (key, *_), rows in groups.items()]
    request.parts += [Part(key, np.array(at, np.intp), None) for key, at in unread.items()]
    return request


def _part(key: Key, rows: dict[int, Values]) -> Part:
    first = next(iter(rows.values()))
    shape = (len(rows), *first.shape)
    data: list[Any] = [row.data for row in rows.values()]
    if first.dtype == "O":
        values = np.fromiter(chain.from_iterable(data), object)
    else:
        values = np.frombuffer(b"".join(data), first.dtype)
    missing = None
    if first.missing:
        missing = np.frombuffer(b"".join(row.missing for row in rows.values()), bool).reshape(shape)
    return Part(key, np.array(list(rows), np.intp), values.reshape(shape), missing)


def _state(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        return b"damaged"


def write_reply(reply: ActReply, spaces: Spaces) -> bytes:
    actions, steps = reply.actions, []
    plain = spaces.plain_actions(actions.values)
    columns = (plain, actions.logprobs.tolist(), reply.has_ended.tolist(), actions.states)
    versions = reply.versions or [reply.version] * len(actions.ids)
    for step_id, version, action, logprob, has_ended, state in zip(
        actions.ids, versions, *columns, strict=True
    ):
        step: dict[str, Any] = {
            "id": step_id,
            "action": action,
            "logprob": logprob,
            "policy_version": version,
        }
        if has_ended:
            step["action"] = step["logprob"] = None
        elif state:
            step["state"] = binascii.b2a_base64(state, newline=False).decode()
        steps.append(step)
    for at, layers in actions.attention.items():
        steps[at]["attention"] = [layer.tolist() for layer in layers]
    for at, error in reply.errors.items():
        steps[at] = explain(error)[1]
    return to_json({"steps": steps} | ({"backlog": reply.backlog} if reply.backlog else {}))
