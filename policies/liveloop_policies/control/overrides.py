"""What was really done at each step, and what an operator's override teaches under the policy gradient."""

import numpy as np
import numpy.typing as npt

from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.blueprint import Blueprint
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.interfaces import Answer

Flags = npt.NDArray[np.bool_]
Floats = npt.NDArray[np.float32]

_ROUNDING = 0.05  # in deviations: a caller that reports its own action back may have rounded it


def executed_actions(rows: Steps, spaces: Spaces) -> Floats:
    """Of T + 1 rows: the T actions that were carried out."""
    actions = np.where(rows["overridden"][1:, None], rows["executed_action"][1:], rows["action"][:-1])
    return _within_bounds(actions, spaces)


def may_be_imitated(rows: Steps, spaces: Spaces) -> Flags:
    """Of the same T. Nobody chose a fallback, and the policy cannot take what its mask rules out."""
    is_own: Flags = ~rows["overridden"][1:]
    if spaces.show:  # a caller's list need not be one that the policy could draw
        return is_own
    mask = rows["action_mask"][:-1]
    chosen = executed_actions(rows, spaces)[:, spaces.action.columns_of("choices")].astype(np.int64)
    places = chosen + np.cumsum((0, *spaces.choices))[:-1]
    is_allowed = (places < mask.shape[1]) & np.take_along_axis(mask, places.clip(max=mask.shape[1] - 1), 1)
    may: Flags = is_own | (is_allowed.all(1) & ~rows["fallback"][1:])
    return may


def lesson_of(answer: Answer, blueprint: Blueprint) -> Answer | None:
    """The segment with the operator's actions, and only those credited. None if it has none to teach."""
    if not answer.output.uncredited:
        return None
    spaces = blueprint.spaces
    rows = blueprint.rows_of(answer).copy()
    taken = rows[:-1]
    executed = executed_actions(rows, spaces)
    numbers = spaces.action.columns_of("numbers")
    width = rows["distribution"].shape[1]
    means, log_spreads = np.split(taken["distribution"][:, width - 2 * len(numbers) :], 2, 1)
    spreads = np.exp(log_spreads)

    # With no state to compare it with, the server has taken any action that was reported for an override.
    tolerance = np.zeros_like(executed)
    tolerance[:, numbers] = _ROUNDING * spreads
    differs = (np.abs(executed - _within_bounds(taken["action"], spaces)) > tolerance).any(1)
    is_taught = rows["overridden"][1:] & differs & may_be_imitated(rows, spaces)
    if not is_taught.any():
        return None

    # The target lies one deviation from the mean, on the operator's side. A far action then pulls no harder
    # than a near one, and neither widens the deviation nor narrows it: it is an absolute error on the mean.
    wanted = executed[:, numbers]
    sides = np.select([wanted >= spaces.high, wanted <= spaces.low], [1, -1], np.sign(wanted - means))
    executed[:, numbers] = means + spreads * sides
    taken["action"][is_taught] = executed[is_taught]

    record = blueprint.segment_record(rows)
    record.id = answer.record.id
    record.context.CopyFrom(answer.record.context)
    record.outputs[0].uncredited[:] = np.flatnonzero(~is_taught).tolist()
    return Answer(record, was_sampled=False)


def _within_bounds(actions: Floats, spaces: Spaces) -> Floats:
    numbers = spaces.action.columns_of("numbers")
    bounded = actions.copy()
    bounded[:, numbers] = actions[:, numbers].clip(spaces.low, spaces.high)
    return bounded
