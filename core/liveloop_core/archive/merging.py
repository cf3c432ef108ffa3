"""What a pending change makes of a row. Pure functions."""

from dataclasses import replace

from liveloop_core.archive.examples import Example
from liveloop_core.archive.pending import CHANGED, FOUND, Pending
from liveloop_core.log.fates import DISCARDED, TRAINED


def merged(row: Example | None, change: Pending) -> Example | None:
    """None stands for no row."""
    new = change.example
    if change.kind == FOUND:
        return row or new
    if new.fate == DISCARDED:
        return None
    if new.is_silent:
        return row if row and not row.is_silent else new
    if row is None or row.is_silent:
        # A revision that needs no batch may be a return to the very word that was trained on.
        is_final = change.kind != CHANGED or new.fate == TRAINED
        return new if is_final and new.has_feedback else row
    result = _revised(row, new) if change.kind == CHANGED else _settled(row, new)
    return result if result.has_feedback else None


def _settled(row: Example, new: Example) -> Example:
    """A batch holds only what is new, so an edit comes without the thumb that went before it."""
    if new.reward is None:
        result = replace(row, fate=new.fate)
    else:
        result = replace(new, correction=row.correction, correction_weight=row.correction_weight)
    if new.correction is not None:
        result = replace(result, correction=new.correction, correction_weight=new.correction_weight)
    return replace(result, trained_into=new.trained_into or row.trained_into)


def _revised(row: Example, new: Example) -> Example:
    """What was changed or withdrawn is so at once. What is added waits for a batch to give it its weight."""
    if new.fate:  # no batch will follow
        return replace(row, reward=new.reward, correction=new.correction, fate=new.fate)
    reward = None if row.reward is None else new.reward
    correction = None if new.correction is None else row.correction
    return replace(row, reward=reward, correction=correction)
