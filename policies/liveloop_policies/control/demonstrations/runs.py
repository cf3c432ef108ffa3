"""Demonstrations as runs of consecutive steps, and which of those are held out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.overrides import executed_actions, may_be_imitated
from liveloop_policies.imitation import Demonstrated
from liveloop_proto.v1.record_pb2 import Record

_HELD_OUT = 5  # one in so many


@dataclass(frozen=True)
class Run:
    """T + 1 rows. `action` is the one that was carried out, and `target_return` is what followed."""

    rows: Steps
    weights: npt.NDArray[np.float32]  # of each row's action: 0 where it is not to be imitated, as in the last
    record: Record  # its first
    is_new: bool

    @property
    def steps(self) -> int:
        return len(self.rows) - 1

    @property
    def ends(self) -> bool:
        return bool(self.rows["terminated"][-1] or self.rows["truncated"][-1])

    def cut(self, length: int) -> list["Run"]:
        """Into runs of up to so many steps."""
        bounds = pairwise([*range(0, self.steps, length), self.steps])
        return [
            replace(
                self,
                rows=self.rows[start : end + 1],
                weights=np.append(self.weights[start:end], np.float32(0)),
            )
            for start, end in bounds
        ]


def runs_of(demonstrations: Sequence[Demonstrated], blueprint: Blueprint) -> list[Run]:
    """Segments of an episode that follow each other are joined, in whatever order they come."""
    rows, counts = blueprint.all_rows([own.answer for own in demonstrations])
    parts = np.split(rows, np.cumsum(counts)[:-1])
    chains: list[list[int]] = []
    awaited: dict[tuple[str, int, bytes], list[int]] = {}
    for at in sorted(range(len(parts)), key=lambda at: int(parts[at]["step"][0])):
        episode = demonstrations[at].answer.record.context.episode_id
        # An id may have been used again, so the row that two segments share has to be the same.
        first, last = (
            (episode, int(row["step"]), row["observation"].tobytes()) for row in parts[at][[0, -1]]
        )
        chain = awaited.pop(first, [])
        if not chain:
            chains.append(chain)
        chain.append(at)
        if not (parts[at]["terminated"][-1] or parts[at]["truncated"][-1]):
            awaited[last] = chain
    return [
        _joined([parts[at] for at in chain], [demonstrations[at] for at in chain], blueprint)
        for chain in chains
    ]


def split(runs: Sequence[Run], noise: np.random.Generator) -> tuple[list[Run], list[Run]]:
    """Those to fit, and those to hold out: whole episodes, since the steps of one are much alike."""
    episodes: dict[str, list[Run]] = {}
    for run in runs:
        episodes.setdefault(run.record.context.episode_id, []).append(run)
    groups = list(episodes.values())
    if len(groups) == 1:  # then stretches of it
        length = -(-sum(run.steps for run in runs) // _HELD_OUT)
        groups = [[part] for run in runs for part in run.cut(length) if part.weights.any()]
    order = noise.permutation(len(groups)).tolist()
    count = max(1, len(groups) // _HELD_OUT)
    return [run for at in order[count:] for run in groups[at]], [
        run for at in order[:count] for run in groups[at]
    ]


def _joined(parts: list[Steps], demonstrations: list[Demonstrated], blueprint: Blueprint) -> Run:
    rows = np.concatenate([parts[0][:1], *(part[1:] for part in parts)])
    # The row that two segments share has its action in the later one.
    start = 0
    for part in parts:
        rows["action"][start] = part["action"][0]
        start += len(part) - 1
    weights = np.repeat([own.weight for own in demonstrations], [len(part) - 1 for part in parts])
    weights = np.append(weights * may_be_imitated(rows, blueprint.spaces), 0).astype(np.float32)
    rows["action"][:-1] = executed_actions(rows, blueprint.spaces)
    rows["overridden"] = False
    rows["target_return"] = np.append(rows["reward"][:0:-1].cumsum()[::-1], 0)
    return Run(rows, weights, demonstrations[0].answer.record, any(own.is_new for own in demonstrations))
