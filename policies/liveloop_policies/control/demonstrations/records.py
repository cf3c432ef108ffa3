"""From an episode that was read somewhere to records of the policy's own layout."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from liveloop_core.log.ids import InferenceId
from liveloop_core.log.step_rows import Steps
from liveloop_core.units import now_ms
from liveloop_policies.control.blueprint import Blueprint
from liveloop_proto.v1.record_pb2 import Record

MAX_MAGNITUDE = 1e12  # a kept number that overflows in the network would fail every later update

_RECORD_STEPS = 4096
_RECORD_BYTES = 16 << 20


@dataclass(frozen=True)
class Episode:
    """Or a stretch of one. As in a segment, the row after an action brings its reward."""

    rows: Steps
    episode_id: str = ""
    user: str = ""
    task: str = ""
    policy: str = ""  # that served it, where a deletion may have been sent
    created_ms: int = 0


def blank_rows(blueprint: Blueprint, steps: int) -> Steps:
    """For so many actions, all of which are allowed."""
    rows = np.zeros(steps + 1, blueprint.row_type)
    rows["step"] = np.arange(steps + 1)
    rows["action_mask"] = True
    return rows


class Recorder:
    """Ids come of what a record holds, so one that a later file repeats is known."""

    def __init__(self, blueprint: Blueprint, policy: str) -> None:
        self._blueprint = blueprint
        self._policy = policy
        self._created_ms = now_ms()
        self._repeats = Counter[bytes]()

    def records(self, episode: Episode) -> Iterator[Record]:
        rows = episode.rows
        content = hashlib.sha256(episode.episode_id.encode(errors="replace") + rows.tobytes()).digest()
        self._repeats[content] += 1  # the same episode twice is two demonstrations
        content = hashlib.sha256(content + self._repeats[content].to_bytes(4)).digest()
        policy = episode.policy or self._policy
        length = max(1, min(_RECORD_STEPS, _RECORD_BYTES // rows.itemsize))
        for start, end in pairwise([*range(0, len(rows) - 1, length), len(rows) - 1]):
            record = self._blueprint.segment_record(rows[start : end + 1])
            nonce = hashlib.blake2b(content + start.to_bytes(4), digest_size=8).digest()
            record.id = str(InferenceId(policy, captured=False, created_ms=episode.created_ms, nonce=nonce))
            record.policy = policy
            record.created_ms = episode.created_ms or self._created_ms
            record.context.episode_id = episode.episode_id or f"demonstration-{content.hex()[:16]}"
            record.context.user = episode.user
            record.context.task = episode.task
            yield record


def adopted(record: Record, blueprint: Blueprint) -> Record:
    """Of a policy with the same spaces, and any network. Raises Unreadable."""
    rows = blueprint.rows_in(record.control, any_state=True).copy()
    rows["state"] = 0  # that network's memory means nothing to this one
    own = Record()
    own.CopyFrom(record)
    own.control.CopyFrom(blueprint.pack(rows))
    return own
