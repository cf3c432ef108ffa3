"""Taking a job's next batch from the archive, and moving its cursor as that is committed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, groupby

from liveloop_core.archive.archive import Archive
from liveloop_core.archive.examples import Example
from liveloop_core.archive.reviews import retrained
from liveloop_core.config import PolicyConfig
from liveloop_core.imports.demonstrations import MAX_BYTES, MAX_STEPS, is_demonstration, steps_in
from liveloop_core.imports.jobs import Job, Jobs
from liveloop_core.imports.selection import Selection, select
from liveloop_core.log.fates import INVALID, LIMITED, TRAINED
from liveloop_core.log.files import has_its_files
from liveloop_core.log.ids import Key
from liveloop_core.privacy.fence import WITHDRAWALS, wait_at_fence
from liveloop_core.privacy.sources import Source, source_of
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_policies.interfaces import Scorer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.archiving.samples import sample_of
from liveloop_trainer.batching.ancestry import Ancestry
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.checks.screening import Culprits
from liveloop_trainer.feedback.levels import Levels

_ROWS_PER_READ = 256
_MOST_BATCHES = 8  # the rows in one, silent ones included, as a multiple of train.batch_size
_SPARE = 1.25  # a record takes more than its steps alone


@dataclass(kw_only=True)
class ArchiveBatch(Batch):
    """It takes nothing from the queue."""

    job: Job  # as it is once the batch is committed, but for what the update makes of it
    examples: list[Example] = field(default_factory=list)  # one for each sample

    @property
    def has_demonstrations(self) -> bool:
        """Then it has nothing else."""
        return any(map(is_demonstration, self.examples))


class ArchiveBatches:
    noun = "archived examples"

    def __init__(
        self, lease: Lease, registry: Registry, archive: Archive, config: PolicyConfig, scorer: Scorer
    ) -> None:
        self._lease = lease
        self._registry = registry
        self._archive = archive
        self._config = config
        self._scorer = scorer
        self._jobs = Jobs(lease.client, registry.instance)
        self._selection: tuple[int, Selection] | None = None  # with the time of its job
        self._culprits: set[Key] = set()

    def next(self, job: Job, levels: Levels | None = None) -> ArchiveBatch:
        """Whole groups. With no samples, only the cursor has to move."""
        guards = wait_at_fence(self._lease.client, self._lease.keys, WITHDRAWALS)
        rows, cursor = self._take(job)
        if rows and is_demonstration(rows[0]):
            source = rows[0].source
            own = (row for row in self._archive.demonstrations() if row.source == source)
            rows = _within_limits(row for row in own if self._is_wanted(row, job))[::-1] or rows
            job = replace(job, imitated=[*job.imitated, source])
            # So that the job ends with its version, unless other rows follow.
            cursor = next((row.sequence for row in self._rows(replace(job, cursor=cursor))), job.end)
        fates = Counter(job.fates)
        batch = ArchiveBatch({}, guards=guards, job=job)
        for row in rows:
            is_whole = row.key not in self._culprits and has_its_files(self._registry.store, row.record)
            sample = sample_of(row, self._scorer, levels) if is_whole else None
            if sample:
                batch.samples.append(sample)
                batch.examples.append(row)
            else:
                fates[LIMITED if row.is_limited else INVALID] += 1
        state = "ended" if cursor >= job.end else job.state
        batch.job = replace(job, state=state, cursor=cursor, fates=dict(fates))
        return batch

    def taught_before(self, batch: ArchiveBatch) -> list[Sample]:
        """The other demonstrations that the weights in training hold, as many as there is room for."""
        is_in_head = cache(Ancestry(self._registry).is_in_head)
        new = {row.key for row in batch.examples}
        held = (
            row
            for row in self._archive.demonstrations()
            if row.key not in new and row.trained_into is not None and is_in_head(row.trained_into)
        )
        rows = _within_limits(chain(batch.examples, held))[len(new) :]
        return list(filter(None, (sample_of(row, self._scorer) for row in rows)))

    def leave_out(self, culprits: Culprits) -> None:
        """Of the batch that `next` forms again."""
        self._culprits.update(culprits)

    def lineage_sources(self, batch: Batch, fates: list[str], policy: str) -> list[Source]:
        assert isinstance(batch, ArchiveBatch)
        trained = (row for row, fate in zip(batch.examples, fates, strict=True) if fate == TRAINED)
        return [source_of(row.record, row.choice, row.source or policy) for row in trained]

    def consume(self, change: Change, batch: Batch, fates: list[str], version: int | None) -> None:
        assert isinstance(batch, ArchiveBatch)
        self._culprits = set()
        wait_at_fence(self._lease.client, self._lease.keys)
        change.expect_all(batch.guards)
        job = batch.job
        job = replace(job, fates=dict(Counter(job.fates) + Counter(fates)), version=version or job.version)
        self._jobs.enter(change, job)

    def note_fates(self, batch: ArchiveBatch, fates: list[str]) -> None:
        """After the commit, if it held. Replay goes by the version that a row went into."""
        job = self._jobs.find(batch.job.id)
        if not job or job.cursor != batch.job.cursor:
            return
        marks = {
            row.key: fate
            for row, fate in zip(batch.examples, fates, strict=True)
            if row.source or fate == TRAINED
        }

        def marked(row: Example) -> Example:
            fate = marks[row.key]
            return retrained(replace(row, fate=fate, trained_into=job.version if fate == TRAINED else None))

        self._archive.edit([row for row in batch.examples if row.key in marks], marked)

    def _take(self, job: Job) -> tuple[list[Example], int]:
        """A batch, and the sequence after it. A remainder too small to compare anything goes with it.

        A demonstration comes alone.
        """
        full = self._config.train.batch_size
        rows: list[Example] = []
        size = 0
        cut = None  # where the batch was full
        for _, members in groupby(self._rows(job), key=lambda row: row.group):
            group = list(members)
            if is_demonstration(group[0]):
                return (rows, group[0].sequence) if rows else (group[:1], group[0].sequence + 1)
            # Silent rows follow those that they are compared with, and fill no batch.
            may_cut = size >= full and not group[0].is_silent
            if cut is None and (may_cut or len(rows) >= _MOST_BATCHES * full):
                cut = len(rows)
            rows += group
            size += sum(map(_size, group))
            if cut is not None and (size >= 1.5 * full or len(rows) > _MOST_BATCHES * full):
                return rows[:cut], rows[cut].sequence
        return rows, job.end

    def _rows(self, job: Job) -> Iterator[Example]:
        for first in range(max(job.cursor, self._archive.sequences().start), job.end, _ROWS_PER_READ):
            rows = self._archive.read(range(first, min(first + _ROWS_PER_READ, job.end)))
            yield from (row for row in rows if self._is_wanted(row, job))

    def _is_wanted(self, row: Example, job: Job) -> bool:
        selection = self._select(job)
        is_own = job.is_retraining or row.source == job.source
        is_done = row.source in job.imitated and is_demonstration(row)
        is_due = job.cursor <= row.sequence < job.end and not is_done
        return (
            is_own and is_due and (row.has_feedback or row.is_silent) and (not selection or row in selection)
        )

    def _select(self, job: Job) -> Selection | None:
        if job.base is None:
            return None
        if not self._selection or self._selection[0] != job.created_ms:
            self._selection = job.created_ms, select(self._registry, job.base, job.undone)
        return self._selection[1]

    def forget(self) -> None:
        """When no job is queued."""
        self._selection = None


def _within_limits(rows: Iterable[Example]) -> list[Example]:
    """The first of these demonstrations, as many as one update holds in memory."""
    taken: list[Example] = []
    steps = 0
    size = 0
    for row in rows:
        steps += steps_in(row)
        size += row.record.ByteSize()
        if taken and (steps > MAX_STEPS or size > _SPARE * MAX_BYTES):
            break
        taken.append(row)
    return taken


def _size(row: Example) -> int:
    """In answers, or in the steps of a segment."""
    return 0 if row.is_silent else len(row.record.outputs[row.choice].rewards) or 1
