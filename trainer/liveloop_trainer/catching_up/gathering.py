"""Putting a job's rows in the archive. A step that is made again after a crash adds and counts none twice."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from liveloop_core.archive.archive import Archive
from liveloop_core.archive.examples import WEIGHTS, Example
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.config import PolicyConfig
from liveloop_core.errors import ConfigError, InvalidRequest
from liveloop_core.imports.deleted import without_deleted
from liveloop_core.imports.demonstrations import is_demonstration
from liveloop_core.imports.jobs import DELETED, KNOWN, Job
from liveloop_core.imports.staging import read_part
from liveloop_core.log.files import has_its_files, pictures_of
from liveloop_core.redis.connection import Redis
from liveloop_core.versions.former import find_origin
from liveloop_core.versions.registry import Registry
from liveloop_policies.adoption import Adopt, make_adopter
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.archiving.samples import sample_of
from liveloop_trainer.checks.screening import fault_of
from liveloop_trainer.feedback.history import FeedbackHistory
from liveloop_trainer.feedback.influence import Influence

_ROWS_PER_STEP = 512
_MAX_REASONS = 8


class Gatherer:
    def __init__(
        self, client: Redis, registry: Registry, archive: Archive, config: PolicyConfig, scorer: Scorer
    ) -> None:
        self._client = client
        self._registry = registry
        self._archive = archive
        self._config = config
        self._scorer = scorer
        self._origin: tuple[int, ArchiveReader, Adopt] | None = None  # with the time of its job

    def step(self, job: Job) -> Job:
        """The job as it is to be stored afterwards."""
        end = self._archive.sequences().stop
        if job.arrived_from is None:  # stored before any row is added, to tell this run's from the others
            start = end if job.start is None else job.start
            is_again = job.base is not None
            return replace(job, arrived_from=end, start=start, cursor=job.cursor if is_again else end)
        if job.position >= job.last_position:
            return replace(job, state="learning", end=end, feedback="")
        try:
            return self._from_origin(job) if job.origin else self._from_file(job)
        except (InvalidRequest, ConfigError) as error:
            return replace(job, state="ended", reason=str(error))

    def _from_file(self, job: Job) -> Job:
        try:
            rows = read_part(self._registry.store, job.staged, job.position)
        except (FileNotFoundError, ValueError):
            raise InvalidRequest("the checked copy of the file is gone or damaged: send it again") from None
        rows = [replace(row, source=job.source) for row in rows]  # a digest is known only at a file's end
        known = self._known(job, rows)
        new = [row for row in rows if row.key not in known]
        history = FeedbackHistory.from_json(job.feedback.encode())
        new, influence = self._limited(new, history.influence)
        job = self._add(job, new, Counter({KNOWN: len(rows) - len(new)}))
        return replace(
            job, position=job.position + 1, feedback=replace(history, influence=influence).to_json()
        )

    def _from_origin(self, job: Job) -> Job:
        origin, adopt = self._open_origin(job)
        position = min(job.position + _ROWS_PER_STEP, job.last_position)
        rows = [
            replace(
                row,
                source=job.source,
                fate="",
                trained_into=None,
                review=None,
                prompt="",
                answer="",
                options=(),
            )
            for row in origin.read(range(job.position, position))
            if row.has_feedback or row.is_silent
        ]
        known = self._known(job, rows)
        left_out = Counter[str]()
        new = []
        for row in rows:
            copy = known.get(row.key)
            # For replay. What an operator has said of the copy stands.
            if copy and copy.source == job.source and copy.review is None and copy.reward != row.reward:
                self._archive.add([replace(copy, reward=row.reward, reward_weight=row.reward_weight)])
            if copy or row.archived_ms < job.origin_since_ms:
                left_out[KNOWN] += 1
                continue
            if not has_its_files(self._registry.store, row.record):
                lack = "their pictures are gone" if pictures_of(row.record) else "their latents have expired"
                left_out[lack] += 1
                continue
            try:
                record, correction = adopt(row.record, row.choice, row.correction)
                fault = fault_of(self._scorer, Answer(record, row.choice, was_sampled=False))
            except InvalidRequest as error:
                is_long = error.code == "context_length_exceeded"
                fault = "it is longer than the model's context" if is_long else str(error)
            if fault:
                left_out[fault[:200]] += 1
                continue
            # A teacher's scores are of token ids, which mean nothing once the text is tokenised again.
            teacher = row.teacher if record is row.record else None
            adopted = replace(row, record=record, correction=correction, teacher=teacher)
            if adopted.has_feedback or adopted.is_silent:
                new.append(adopted)
            else:
                left_out["a teacher has scored another tokenizer's tokens"] += 1
        return replace(self._add(job, new, left_out), position=position)

    def _open_origin(self, job: Job) -> tuple[ArchiveReader, Adopt]:
        if not self._origin or self._origin[0] != job.created_ms:
            store = self._registry.store
            adopt = make_adopter(
                self._config, self._scorer.base, find_origin(self._client, store, job.origin)
            )
            self._origin = job.created_ms, ArchiveReader(store, job.origin), adopt
        return self._origin[1:]

    def _known(self, job: Job, rows: Sequence[Example]) -> dict[tuple[str, int], Example]:
        """The rows that these have in the archive, unless an interrupted step has just put them there."""
        found = self._archive.find(rows)
        return {key: row for key, row in found.items() if not _is_of_run(row, job)}

    def _add(self, job: Job, rows: list[Example], left_out: Counter[str]) -> Job:
        allowed = without_deleted(self._client, self._registry.instance, rows)
        self._archive.add(allowed)
        left_out[DELETED] += len(rows) - len(allowed)
        reasons = Counter(job.left_out)
        for reason, count in (+left_out).items():
            reasons[reason if reason in reasons or len(reasons) < _MAX_REASONS else "other reasons"] += count
        return replace(job, examples=job.examples + len(allowed), left_out=dict(reasons))

    def _limited(self, rows: list[Example], influence: Influence) -> tuple[list[Example], Influence]:
        """A file's users have the say that they would have had in traffic, and their rows keep it.

        Demonstrations are learned all at once, and their users' shares are limited then.
        """
        weighed = []
        for some in _in_batches(rows, self._config.train.batch_size):
            samples = {row.key: sample_of(row, self._scorer) for row in some if not is_demonstration(row)}
            scorable = {key: sample for key, sample in samples.items() if sample}
            allowed, influence = influence.limit(list(scorable.values()), self._config.train)
            left = dict(zip(scorable, allowed, strict=True))
            weighed += [_weighed(row, left[row.key]) if row.key in left else row for row in some]
        return weighed, influence


def _weighed(row: Example, allowed: Sample | None) -> Example:
    weights: dict[str, Any] = {
        weight: getattr(allowed, weight) if allowed else 0.0
        for kind, weight in WEIGHTS.items()
        if getattr(row, kind) is not None
    }
    return replace(row, **weights)


def _is_of_run(row: Example, job: Job) -> bool:
    return row.source == job.source and row.sequence >= (job.arrived_from or 0)


def _in_batches(rows: list[Example], size: int) -> Iterator[list[Example]]:
    batch: list[Example] = []
    for _, group in groupby(rows, key=lambda row: row.group):
        batch += group
        if len(batch) >= size:
            yield batch
            batch = []
    if batch:
        yield batch
