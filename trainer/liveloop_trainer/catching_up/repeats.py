"""Going over a few corrections again. They make only a few steps, which teach next to nothing.

Ratings are left alone: a few of them hold little, and some are wrong.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from liveloop_core.imports.jobs import KNOWN, Jobs
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Weights
from liveloop_trainer.catching_up.batches import ArchiveBatch
from liveloop_trainer.checks.screening import SCORING_ERRORS
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.rows import ForwardPass, Rows
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.replay.replayer import Replayer

MOST_FITS = 10  # of one row. A file gets about as many steps as one of so many batches

_WATCHED_ANSWERS = 16
_WATCHED_TOKENS = 16  # a text that spreads changes how answers begin, and a long one would hide that


def repeat_small_files(learner: Learner, jobs: Jobs, batch: ArchiveBatch, result: UpdateResult) -> None:
    """After the batch's own update, and into the same version. In a retraining too, or that would undo it."""
    if result.outcome != PUBLISHED or not learner.config.replays:
        return
    sources = {row.source for row in batch.examples}
    fits = {source: _fits(jobs, source, learner.config.batch_size) for source in sources}
    for done in range(1, max(fits.values())):
        pairs = zip(batch.samples, batch.examples, strict=True)
        again = _fit_again(learner, [sample for sample, row in pairs if fits[row.source] > done])
        if again is None:
            break
        _add_steps(result, again)


def repeat_reviews(
    learner: Learner, replayer: Replayer, parent: Weights, samples: Sequence[Sample], result: UpdateResult
) -> None:
    """Likewise for operators' corrections, until they have moved other answers by `reject_kl` in all.

    A file brings its own variety, but one correction alone could become the answer to everything.
    """
    corrected = [sample for sample in samples if sample.correction and "correction" in sample.reviewed]
    if not corrected or result.outcome != PUBLISHED or not learner.config.replays:
        return
    result.report["fits"] = 1
    recipe = learner.scorer.recipe
    kept = [recipe.shown(sample.answer).answer for sample in replayer.draw(_WATCHED_ANSWERS, samples)]
    others = Rows(learner.scorer, kept or recipe.anchors()[:_WATCHED_ANSWERS])
    if not others.answers:
        return
    try:
        before = learner.forward_under(parent, others, others.all)
    except SCORING_ERRORS:
        return
    for _ in range(1, MOST_FITS):
        weights = learner.weights
        optimizer_state = learner.optimizer_state()
        again = _fit_again(learner, corrected)
        if again is None:
            break
        moved = _moved_since(before)
        if not moved <= learner.config.reject_kl:
            learner.restore(weights, optimizer_state)
            break
        _add_steps(result, again)
        result.report |= {"fits": result.report["fits"] + 1, "others_kl": moved}


def _fit_again(learner: Learner, samples: Sequence[Sample]) -> UpdateResult | None:
    """Of their corrections. None if the weights are as they were."""
    corrected = [
        replace(sample, reward=None, revised=None, feedback=None, teacher=None)
        for sample in samples
        if sample.correction
    ]
    if not corrected:
        return None
    history = learner.feedback
    again = learner.update(corrected, draw_kept=lambda _: ())
    learner.feedback = history  # it is the same evidence
    return again if again.outcome == PUBLISHED else None


def _add_steps(result: UpdateResult, again: UpdateResult) -> None:
    result.probes = again.probes
    result.report["grad_norms"] = [*result.report.get("grad_norms", ()), *again.report["grad_norms"]]


def _moved_since(before: ForwardPass) -> float:
    """The KL of a token, at the start of an answer. Infinite if that cannot be told."""
    rows = before.of
    with suppress(*SCORING_ERRORS):
        moved = rows.forward(rows.all, before.scores).scores.moved
        return fmean(own[:_WATCHED_TOKENS].mean().item() for own in moved.split(rows.lengths.tolist()))
    return math.inf


def _fits(jobs: Jobs, source: str, batch_size: int) -> int:
    job = jobs.find(source) if source else None
    if job is None or not job.staged:
        return 1
    rows = job.examples + job.left_out.get(KNOWN, 0)
    return math.ceil(MOST_FITS * batch_size / max(rows, batch_size))
