"""The only way to write and read a control policy's logged steps."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from liveloop_core.log import step_rows
from liveloop_core.log.step_rows import Steps
from liveloop_policies.control import steps
from liveloop_policies.control.features import INPUTS
from liveloop_policies.control.flat import HASHES
from liveloop_policies.control.packing import Packing, Reading, Unreadable
from liveloop_policies.control.spaces import Flat, Spaces
from liveloop_policies.control.steps import Columns
from liveloop_policies.interfaces import Answer
from liveloop_proto.v1.record_pb2 import ControlInput, Record


class LoggedRows:
    """It gives rows with today's features, whichever they were logged with."""

    def __init__(self, spaces: Spaces, first_spaces: Spaces, state_size: int) -> None:
        """`state_size` is of the state that is logged."""
        self.spaces = spaces
        self.first_spaces = first_spaces  # of version 0
        self.row_type = steps.row_type(spaces, state_size)
        self.columns = step_rows.describe(self.row_type)
        self._floats = [column.name for column in self.columns if "f" in column.dtype]
        self._packing = Packing(spaces, self.row_type, first_spaces)

    def pack(self, rows: Steps) -> ControlInput:
        """As they are logged: with each frame once, and with no padding for candidates."""
        return self._packing.pack(rows)

    def lone_record(self, row: Steps) -> Record:
        """Of one row that is an episode to itself, and is rewarded by its id."""
        return steps.lone_record(row, self.pack(row))

    def segment_record(self, rows: Steps) -> Record:
        """Of consecutive rows of an episode, as the join would make it."""
        return step_rows.segment_record(rows, self.pack(rows))

    def rows_in(self, packed: ControlInput, any_state: bool = False, with_pieces: bool = True) -> Steps:
        """As `row_type`, with more room only if `max` or `show` has been lowered. Raises Unreadable."""
        rows, _ = self._packing.read([packed], Reading(self.spaces.candidates[0], any_state, with_pieces))
        return rows

    def rows_of(self, answer: Answer) -> Steps:
        return self.rows_in(answer.record.control)

    def all_rows(self, answers: Sequence[Answer]) -> tuple[Steps, list[int]]:
        """End to end, with room for the most candidates that were offered, and how many each answer has."""
        return self._packing.read([answer.record.control for answer in answers], Reading())

    def taken(self, answers: Sequence[Answer]) -> Columns:
        """Of the rows that were given an action, end to end."""
        rows, counts = self.all_rows(answers)
        lengths = [answer.output.delivered for answer in answers]
        return steps.as_columns(rows[_places(counts) < np.repeat(lengths, counts)])

    def pad(self, answers: Sequence[Answer]) -> tuple[Columns, torch.Tensor]:
        """Columns shaped (answers, steps + 1, ...), zero where an answer has ended, and each one's length."""
        rows, counts = self.all_rows(answers)
        lengths = [answer.output.delivered for answer in answers]
        padded = np.zeros((len(answers), max(lengths) + 1), rows.dtype)
        whole = f"V{rows.itemsize}"  # copied field by field, rows take many times as long
        padded.view(whole)[np.repeat(np.arange(len(answers)), counts), _places(counts)] = rows.view(whole)
        return steps.as_columns(padded), torch.tensor(lengths)

    def fault(self, answer: Answer) -> str | None:
        """Why these networks cannot score it, if they cannot."""
        try:
            rows, _ = self.all_rows([answer])
        except Unreadable as error:
            return str(error)
        output = answer.output
        is_whole = len(rows) == len(output.values) == len(output.rewards) + 1
        if not is_whole or not 0 < output.delivered == len(output.logprobs) == max(1, len(output.rewards)):
            return "its steps, rewards and log-probabilities do not match up"
        for name in self._floats:
            # Among the features, NaN is one that is missing.
            if np.isinf(rows[name]).any() if name in INPUTS else not np.isfinite(rows[name]).all():
                return "it holds a number that is not finite"
        spaces = self.spaces
        flats = (spaces.observation, spaces.critic_observation, spaces.candidate)
        for name, flat in zip(INPUTS, flats, strict=True):
            if _is_outside(rows[name], flat):
                return f"its {name} is outside its space"
        actions = rows["action"]
        if self.spaces.candidates[0]:
            is_list = bool(self.spaces.show) or actions.shape[1] > 1  # its 0 is an empty place
            choices = rows["action_mask"].shape[1] + is_list
            taken = actions[: output.delivered]
            is_outside = bool(((taken < 0) | (taken >= choices)).any())
        else:
            is_outside = _is_outside(actions, self.spaces.action)
        return "its action is outside its space" if is_outside else None


def _places(counts: list[int]) -> npt.NDArray[np.int64]:
    """Of each row in its own answer."""
    ends = np.cumsum(counts)
    places: npt.NDArray[np.int64] = np.arange(sum(counts)) - np.repeat(ends - counts, counts)
    return places


def _is_outside(column: npt.NDArray[np.float32], flat: Flat) -> bool:
    """NaN is not: it is missing."""
    leaves = (leaf for leaf in flat.leaves if leaf.kind in ("choices", "category"))
    choices = ((column[..., leaf.columns], leaf.sizes or HASHES) for leaf in leaves)
    return any(((held < 0) | (held >= sizes)).any() for held, sizes in choices)
