"""Finding the answers that a scorer cannot cope with, so that they cost no others their update."""

from collections.abc import Callable, Sequence

import torch

from liveloop_core.errors import InvalidRequest
from liveloop_core.user_code import describe_discreetly
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Sample

# Not OSError or RedisError, which are no fault of a record, and pass.
SCORING_ERRORS = (RuntimeError, ValueError, LookupError, TypeError, ArithmeticError, AssertionError)
CORRECTING_ERRORS = (InvalidRequest, *SCORING_ERRORS)  # a tokenizer may be unable to spell a correction

Culprits = dict[tuple[str, int], str]  # why each fails on its own, by id and index


def describe_error(error: Exception) -> str:
    """Of a step that tokenises a user's text, which a message may quote. No deletion reaches a log."""
    if type(error) in (RuntimeError, torch.OutOfMemoryError):  # PyTorch's, which has seen only numbers
        return repr(error)
    if isinstance(error, InvalidRequest) and error.code == "context_length_exceeded":
        return str(error)
    return describe_discreetly(error)


def fault_of(scorer: Scorer, answer: Answer) -> str | None:
    try:
        return scorer.fault(answer)
    except SCORING_ERRORS as error:
        return f"checking it fails: {error!r}"


def find_culprits(attempt: Callable[[Answer], None], samples: Sequence[Sample]) -> Culprits:
    """If all of them fail, the fault is not theirs."""
    culprits = {}
    failures = 0
    for sample in samples:
        reason = _failure(attempt, sample)
        if reason:
            culprits[sample.answer.record.id, sample.answer.index] = reason
            failures += 1
    return {} if failures == len(samples) else culprits


def _failure(attempt: Callable[[Answer], None], sample: Sample) -> str | None:
    try:
        for answer in (sample.answer, *(sample.correction or ())):
            attempt(answer)
    except SCORING_ERRORS as error:
        return f"scoring it fails: {error!r}"
    return None
