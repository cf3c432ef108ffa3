"""A logged step of a control policy, as the admin API shows it."""

from dataclasses import asdict
from typing import Any

import numpy as np
import numpy.typing as npt

from liveloop_core.log import step_rows
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.outcomes import Outcome
from liveloop_policies.control.spaces import Flat, Spaces
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.control.policy import ControlPolicy

Json = dict[str, Any]


def look_up_step(policy: ControlPolicy, step_id: InferenceId) -> Json | None:
    record_id, at = step_id.place() if step_id.is_step else (str(step_id), 0)
    found = policy.ledger.look_up(record_id, policy.config.rewards) if step_id.choices else None
    if not found:
        return None
    record, states = found
    rows = step_rows.unpack(record.control)
    if at >= len(rows) or record.control.episode_ids[at : at + 1] == [""]:
        return None  # a row with no episode has been deleted
    row = rows[at]
    ending = next((name for name in ("terminated", "truncated") if row[name]), None)
    shown = _heading(record, at) | {"id": str(step_id), "policy_version": int(row["version"])}
    shown |= {"step": int(row["step"]), "episode_end": ending} | _inputs(row, policy.sampler.spaces)
    action = _action(row, policy.sampler.spaces)
    if states:
        return shown | action | asdict(Outcome(states[0].fate, states[0].reward, states[0].trained_into))
    if ending:  # it was given no action, so it is no inference
        return shown | dict.fromkeys([*action, *asdict(Outcome())])
    logged_ms = policy.ledger.logged_ms(record_id) or 0
    is_greedy = bool(row["deterministic"])
    outcome = policy.queries.step_outcome(int(row["attempt"]), logged_ms, is_greedy)
    return shown | action | asdict(outcome)


def _heading(record: Record, at: int) -> Json:
    packed = record.control
    return {
        "policy": record.policy,
        "created_ms": record.created_ms,
        "arm": record.assignment.arm,
        "episode_id": packed.episode_ids[at] if packed.episode_ids else None,
        "task": (packed.tasks[at] if packed.tasks else record.context.task) or None,
    }


def _inputs(row: np.void, spaces: Spaces) -> Json:
    return {
        "observation": _unflatten(row["observation"], spaces.observation),
        "critic_observation": _unflatten(row["critic_observation"], spaces.critic_observation),
        "candidates": row["candidates"].tolist() or None,
        "action_mask": row["action_mask"].tolist(),
        "state": row["state"].tolist(),
        "value": float(row["value"]),
    }


def _action(row: np.void, spaces: Spaces) -> Json:
    return {
        "action": spaces.as_actions(row["action"][None])[0].tolist(),
        "sampled_action": _unflatten(row["action"], spaces.action),
        "logprob": float(row["logprob"]),
    }


def _unflatten(numbers: npt.NDArray[np.float32], flat: Flat) -> Any:
    """As the caller would write it. None where there is no such space."""
    tree: Json = {}
    for leaf in flat.leaves:
        part = numbers[leaf.columns].astype(np.int64) + leaf.starts if leaf.sizes else numbers[leaf.columns]
        branch = tree
        *path, last = ("", *leaf.path)
        for key in path:
            branch = branch.setdefault(key, {})
        branch[last] = part.reshape(leaf.shape).tolist()
    return tree.get("")
