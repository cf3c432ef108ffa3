"""The examples whose rows change with no batch: those that are skipped, and those that are revised."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import TYPE_CHECKING, Any

from liveloop_core.archive.examples import Example, weights_of
from liveloop_core.config import PolicyConfig
from liveloop_core.log.fates import DISCARDED
from liveloop_core.log.ids import number_of
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.revisions import Revision
from liveloop_core.log.slots import names_a_position
from liveloop_core.log.step_rows import as_record
from liveloop_proto.v1.ledger_pb2 import ReadyGroup
from liveloop_proto.v1.record_pb2 import Record

if TYPE_CHECKING:
    from liveloop_core.log.due import JoinedTurn


def segment_example(record: Record, **more: Any) -> Example:
    return Example(record=record, reward=fmean(record.outputs[0].rewards), group=number_of(record.id), **more)


def unreviewed_examples(
    ledger: Ledger, config: PolicyConfig, groups: Sequence[ReadyGroup], fate: str
) -> Iterator[Example]:
    """Of groups that leave the queue in no batch. What is damaged is left out."""
    logged = [choice.entry for group in groups if not group.records for choice in group.choices]
    records = ledger.records(logged)
    records |= {record.id: record for group in groups for record in group.records}
    for group in groups:
        if group.segment.steps:
            with suppress(ValueError, IndexError):
                yield segment_example(as_record(group.segment), fate=fate)
        for choice in group.choices:
            record = records.get(choice.inference_id)
            if record and choice.index < len(record.outputs):
                weights = weights_of(unreviewed_weight(record, config))
                yield Example.of_choice(choice, record, group.unit, fate=fate, **weights)


def revised_examples(ledger: Ledger, turns: Sequence["JoinedTurn"], revision: Revision) -> Iterator[Example]:
    """With their last word. Those that are queued again have no fate."""
    by_id = {turn.id: turn for turn in turns}
    records = ledger.records(by_id[standing.inference_id].header.entry for standing, _, _ in revision.moves)
    for standing, word, fate in revision.moves:
        if standing.inference_id in records:
            told = by_id[standing.inference_id].slots.feedback[standing.choice]
            record = records[standing.inference_id]
            # An empty text leaves the row's, which may be its episode's.
            text = told.text or ("" if record.context.episode_id else None)
            yield Example(
                record=record,
                choice=standing.choice,
                reward=word.reward,
                position_rewards=revision.positions.get(standing.inference_id, ()),
                correction=told.correction if word.edit else None,
                corrected_by_teacher=bool(word.edit) and told.corrected_by_teacher,
                feedback=text if word.note else None,
                fate=fate or "",
                group=number_of(standing.inference_id),
                episode=standing.choice,
            )


def unshown_examples(
    ledger: Ledger, turns: Mapping[str, "JoinedTurn"], dropped: Sequence[tuple[str, int, str]]
) -> Iterator[Example]:
    """Those that were taken as silent, and then turn out to be discarded."""
    for inference_id, index, fate in dropped:
        turn = turns[inference_id]
        if fate == DISCARDED and b"silent:%d" % index in turn.snapshot:
            record = ledger.records([turn.header.entry]).get(inference_id)
            if record:
                yield Example(record=record, choice=index, fate=fate)


def masked_examples(ledger: Ledger, turns: Iterable["JoinedTurn"]) -> Iterator[Example]:
    """Lists that were taken as silent, perhaps before some of their positions were reported as unshown."""
    for turn in turns:
        # Any such report counts, since it may since have been taken back.
        if b"silent:0" not in turn.snapshot or not names_a_position(turn.snapshot):
            continue
        record = ledger.records([turn.header.entry]).get(turn.id)
        if record:
            unshown = turn.slots.feedback[0].unshown
            rewards = tuple(math.nan if at in unshown else 0.0 for at in range(max(unshown, default=-1) + 1))
            yield Example(record=record, is_silent=True, position_rewards=rewards)


def unreviewed_weight(record: Record, config: PolicyConfig) -> float:
    """Nothing was counted against its user's say, so a flood must not come back through replay."""
    if config.train.max_user_share == 1:
        return 1.0
    return 0.0 if record.context.user else 1 / len(record.outputs)
