"""Fitting a reward to its request's choices, which a reward that goes by a name cannot know beforehand."""

from collections.abc import Iterator, Sequence

from liveloop_core.log.ids import InferenceId
from liveloop_core.log.verdicts import Verdict
from liveloop_proto.v1.ledger_pb2 import Reward, Slot

_FOR_ONE_CHOICE = ("correction", "accepted_chars")


def count_choices(inference: InferenceId) -> int:
    """Those of all its prompts, which its reply numbers through."""
    return len(inference.parts()) * inference.choices


def addressed(slots: Sequence[Slot], inference: InferenceId) -> list[Reward] | Verdict:
    """A reward for each record that the slots concern, or why there is none.

    Beside slots with an index, one with none stands for the other choices, as in a pick.
    """
    if not inference.captured:
        return Verdict.NOT_CAPTURED
    if inference.positions:
        return _for_list(slots, inference)
    choices = count_choices(inference)
    if any(slot.index >= choices for slot in slots):
        return Verdict.UNKNOWN_INDEX
    for_all = [slot for slot in slots if not slot.HasField("index")]
    if choices > 1 and any(slot.WhichOneof("feedback") in _FOR_ONE_CHOICE for slot in for_all):
        return Verdict.MISSING_INDEX
    is_pick = 0 < len(for_all) < len(slots)
    rewards = []
    for number, part in enumerate(inference.parts()):
        indices = range(number * part.choices, (number + 1) * part.choices)
        own = list(_for_part(_pick(slots, for_all[0], indices) if is_pick else slots, indices))
        if own:
            rewards.append(Reward(inference_id=str(part), slots=own))
    return rewards


def _for_list(slots: Sequence[Slot], inference: InferenceId) -> list[Reward] | Verdict:
    """A ranked list is one choice, and a slot's index is a position in it."""
    if any(slot.index >= inference.positions for slot in slots):
        return Verdict.UNKNOWN_INDEX
    reward = Reward(inference_id=str(inference), slots=slots)
    for slot in reward.slots:
        if slot.HasField("index"):
            slot.position = slot.index
            slot.ClearField("index")
    return [reward]


def _pick(slots: Sequence[Slot], of_others: Slot, indices: range) -> list[Slot]:
    named = {slot.index: slot for slot in slots if slot.HasField("index")}
    each = [Slot(index=index) for index in indices]
    for slot in each:
        slot.MergeFrom(named.get(slot.index, of_others))
    return each


def _for_part(slots: Sequence[Slot], indices: range) -> Iterator[Slot]:
    for slot in slots:
        if not slot.HasField("index"):
            yield slot
        elif slot.index in indices:
            own = Slot()
            own.CopyFrom(slot)
            own.index -= indices.start
            if len(indices) == 1:  # one slot, whether or not the only choice is named
                own.ClearField("index")
            yield own
