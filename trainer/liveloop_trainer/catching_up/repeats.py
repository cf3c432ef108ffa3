"""Going over a small file's answers again. A few rows make a few steps, which teach next to nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace

from liveloop_core.imports.jobs import KNOWN, Jobs
from liveloop_policies.training.samples import Sample
from liveloop_trainer.catching_up.batches import ArchiveBatch
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.update import Learner

MOST_FITS = 10  # of one row. A file gets about as many steps as one of so many batches


def repeat_small_files(learner: Learner, jobs: Jobs, batch: ArchiveBatch, result: UpdateResult) -> None:
    """In a retraining too, or that would undo it."""
    fits = {
        source: _fits(jobs, source, learner.config.batch_size)
        for source in {row.source for row in batch.examples}
    }
    repeat_corrections(learner, batch.samples, [fits[row.source] for row in batch.examples], result)


def repeat_corrections(
    learner: Learner, samples: Sequence[Sample], fits: Sequence[int], result: UpdateResult
) -> None:
    """After the batch's own update, and into the same version, until each has had so many fits.

    Ratings are left alone: a few of them hold little, and some are wrong.
    """
    if result.outcome != PUBLISHED or not learner.config.replays:
        return
    history = learner.feedback
    for done in range(1, max(fits)):
        corrected = [
            replace(sample, reward=None, revised=None, feedback=None, teacher=None)
            for sample, own_fits in zip(samples, fits, strict=True)
            if sample.correction and own_fits > done
        ]
        if not corrected:
            break
        again = learner.update(corrected, draw_kept=lambda _: ())
        if again.outcome != PUBLISHED:  # then the weights are as the fit before it left them
            break
        result.probes = again.probes
    learner.feedback = history


def _fits(jobs: Jobs, source: str, batch_size: int) -> int:
    """A file's job has its digest as its id, and outlives it."""
    job = jobs.find(source) if source else None
    if job is None or not job.staged:
        return 1
    rows = job.examples + job.left_out.get(KNOWN, 0)
    return math.ceil(MOST_FITS * batch_size / max(rows, batch_size))
