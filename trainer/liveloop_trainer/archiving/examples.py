"""From a batch to the rows that it leaves in the archive."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from liveloop_core.archive.examples import WEIGHTS, Example, weights_of
from liveloop_core.archive.unbatched import segment_example
from liveloop_core.log.fates import INVALID, LIMITED, TRAINED
from liveloop_core.log.ids import number_of
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.record_pb2 import Record

if TYPE_CHECKING:
    from liveloop_trainer.batching.batches import Batch


def examples_of(batch: "Batch", fates: list[str], version: int | None) -> Iterator[Example]:
    """With the feedback as it was sent, which a sample may not have: a withdrawn thumb becomes a mean."""
    queued = {
        (choice.inference_id, choice.index): (choice, group.unit)
        for group in batch.groups.values()
        for choice in group.choices
    }
    for position, (sample, fate) in enumerate(zip(batch.samples, fates, strict=True)):
        record = sample.answer.record
        key = record.id, sample.answer.index
        allowed = None if fate == LIMITED else batch.allowed.get(position, sample)
        more = _weights(sample, allowed) | {
            "fate": fate,
            "trained_into": version if fate == TRAINED else None,
        }
        if sample.is_silent:
            yield _of_silence(sample, more)
        elif key in queued:
            choice, unit = queued[key]
            yield Example.of_choice(choice, record, unit, **more)
        else:
            yield segment_example(record, **more)


def invalid_examples(batch: "Batch", records: Mapping[str, Record]) -> Iterator[Example]:
    """They could not be scored, and so have no weight. Those whose records are gone leave no row."""
    for choice in batch.invalid:
        record = records.get(choice.inference_id)
        if record and choice.index < len(record.outputs):
            yield Example.of_choice(choice, record, record.id, fate=INVALID, **weights_of(0.0))


def _weights(sample: Sample, allowed: Sample | None) -> dict[str, Any]:
    """The limit leaves a weight of 0 for feedback that a sample lacks, which a row need not show."""
    if allowed is None:
        return weights_of(0.0)
    return {
        weight: 1.0 if getattr(sample, kind) is None else getattr(allowed, weight)
        for kind, weight in WEIGHTS.items()
    }


def _of_silence(sample: Sample, more: dict[str, Any]) -> Example:
    record = sample.answer.record
    return Example(
        record=record,
        choice=sample.answer.index,
        reward=sample.reward,
        position_rewards=sample.position_rewards,
        is_silent=True,
        group=number_of(record.id),
        episode=sample.episode,
        turn=sample.turn,
        **more,
    )
