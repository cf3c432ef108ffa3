"""Finding the answers that a scorer cannot cope with, so that they cost no others their update."""

from collections.abc import Sequence

from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.learner.rows import Rows

# Not OSError or RedisError, which are no fault of a record, and pass.
SCORING_ERRORS = (RuntimeError, ValueError, LookupError, TypeError, ArithmeticError, AssertionError)


def fault_of(scorer: Scorer, answer: Answer) -> str | None:
    try:
        return scorer.fault(answer)
    except SCORING_ERRORS as error:
        return f"checking it fails: {error!r}"


def find_culprits(scorer: Scorer, samples: Sequence[Sample]) -> dict[tuple[str, int], str]:
    """Why each fails on its own, by id and index. If all of them fail, the fault is not theirs."""
    culprits = {}
    failures = 0
    for sample in samples:
        reason = _failure(scorer, sample)
        if reason:
            culprits[sample.answer.record.id, sample.answer.index] = reason
            failures += 1
    return {} if failures == len(samples) else culprits


def _failure(scorer: Scorer, sample: Sample) -> str | None:
    try:
        rows = Rows(scorer, [sample.answer, *(sample.correction or ())])
        rows.forward(rows.all)
    except SCORING_ERRORS as error:
        return f"scoring it fails: {error!r}"
    return None
