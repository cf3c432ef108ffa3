"""What a pending change makes of a row. Pure functions."""

from dataclasses import replace

from liveloop_core.archive.examples import Example
from liveloop_core.archive.pending import CHANGED, FOUND, REVIEW_LEARNED, REVIEWED, Pending
from liveloop_core.archive.reviews import learned, outlasting, reviewed
from liveloop_core.log.fates import DISCARDED, TRAINED


def merged(row: Example | None, change: Pending) -> Example | None:
    """None stands for no row."""
    new = change.example
    if change.kind == REVIEWED and new.review is not None:
        return reviewed(row or replace(new, review=None), new.review)
    if change.kind == REVIEW_LEARNED:
        return row and learned(row, new)
    result = _by_traffic(row, change)
    return outlasting(row, result, new) if row and row.review is not None else result


def _by_traffic(row: Example | None, change: Pending) -> Example | None:
    new = change.example
    if change.kind == FOUND:
        return row or new
    if new.fate == DISCARDED:
        return None
    if new.is_silent and change.kind == CHANGED:  # a word on which positions of its list were shown
        return replace(row, position_rewards=new.position_rewards) if row and row.is_silent else row
    if new.is_silent:
        return row if row and row.is_judged else _with_teaching(new, row)
    if row is None or row.is_silent:
        # A revision that needs no batch may be a return to the very word that was trained on.
        is_final = change.kind != CHANGED or new.fate == TRAINED
        if not (is_final and new.has_feedback):
            return row
        # Silence ends only when someone judges the answer, which a teacher does not.
        return _with_teaching(row, new) if row and not new.is_judged else _with_teaching(new, row)
    result = _revised(row, new) if change.kind == CHANGED else _settled(row, new)
    return result if result.has_feedback else None


def _settled(row: Example, new: Example) -> Example:
    """A batch holds only what is new, so an edit comes without the thumb that went before it."""
    result = replace(row, fate=new.fate) if new.reward is None else new
    for own in (row, new):
        if own.feedback is not None:
            result = replace(result, feedback=own.feedback, feedback_weight=own.feedback_weight)
        if own.teacher is not None:
            result = replace(result, teacher=own.teacher, teacher_weight=own.teacher_weight)
    corrected = [own for own in (new, row) if own.correction is not None]
    if corrected:  # a user's before a teacher's, and else the later
        result = _with_correction(result, min(corrected, key=lambda own: own.corrected_by_teacher))
    return replace(result, trained_into=new.trained_into or row.trained_into)


def _revised(row: Example, new: Example) -> Example:
    """What was changed or withdrawn is so at once. What is added waits for a batch to give it its weight.

    A teacher's scores are never withdrawn, and a text that is replaced gets a batch.
    """
    result = replace(row, feedback=None if new.feedback is None else row.feedback)
    result = replace(result, position_rewards=new.position_rewards)
    if new.fate:  # no batch will follow
        return replace(
            result,
            reward=new.reward,
            correction=new.correction,
            corrected_by_teacher=new.corrected_by_teacher,
            fate=new.fate,
        )
    if new.correction is None:
        result = replace(result, correction=None, corrected_by_teacher=False)
    return replace(result, reward=None if row.reward is None else new.reward)


def _with_teaching(row: Example, other: Example | None) -> Example:
    """With what a teacher has said of the other, where the row has no such thing."""
    if other is None:
        return row
    result = row
    if row.teacher is None and other.teacher is not None:
        result = replace(result, teacher=other.teacher, teacher_weight=other.teacher_weight)
    if row.correction is None and other.corrected_by_teacher:
        result = _with_correction(result, other)
    return result if result is row else replace(result, trained_into=row.trained_into or other.trained_into)


def _with_correction(row: Example, corrected: Example) -> Example:
    return replace(
        row,
        correction=corrected.correction,
        correction_weight=corrected.correction_weight,
        corrected_by_teacher=corrected.corrected_by_teacher,
    )
