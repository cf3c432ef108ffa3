"""Noting which inferences a version is trained on."""

from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ledger import TRAINED
from liveloop_core.privacy.lineage import Source, write_lineage
from liveloop_core.privacy.tombstones import EPISODE, USER, Subject
from liveloop_core.versions.registry import Registry
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.join.step_rows import layout_of
from liveloop_trainer.samples import Sample


def save_lineage(registry: Registry, batch: Batch, fates: list[str]) -> str:
    """Before the version's commit. Returns the file's path in the store, which its report keeps."""
    groups, sources = list(batch.groups.values()), []
    for sample, fate in zip(batch.samples, fates, strict=True):
        if fate != TRAINED:
            continue
        source = _source(sample)
        if (segment := groups[sample.group].segment).steps:
            rows = layout_of(segment.columns).array(segment.rows)
            nonce = int(rows["attempt"][0]).to_bytes(8)
            first = InferenceId(registry.instance, created_ms=segment.first_ms, nonce=nonce, is_step=True)
            source = source._replace(
                id=str(first) if segment.first_ms else None,
                first_step=int(rows["step"][0]),
                steps=len(rows) - 1,
            )
        sources.append(source)
    return write_lineage(registry, registry.next_number(registry.release()), sources)


def _source(sample: Sample) -> Source:
    record = sample.answer.record
    subjects = Subject(USER, record.context.user), Subject(EPISODE, record.context.episode_id)
    user, episode = (subject.digest if subject.name else None for subject in subjects)
    return Source(record.id, sample.answer.index, user, episode)
