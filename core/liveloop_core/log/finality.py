"""When the rewards of an episode are final. The join and the canary both close by this rule.

An inference that names no episode is an episode of one turn. Times are Redis's, in milliseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from liveloop_core.config import RewardsConfig
from liveloop_core.log.slots import SILENCE, Feedback, Slots, awaited_names
from liveloop_core.redis.connection import entry_position

TurnOrder = tuple[int, int, tuple[int, int]]


@dataclass(slots=True)
class Turn:
    """One inference of an episode."""

    order: TurnOrder
    logged_ms: int
    ends_episode: bool
    passed_over: list[bool]  # by choice: whether the reader has no use for its reward
    slots: Slots


def turn_order(step: int, created_ms: int, entry: str) -> TurnOrder:
    """The log's own order comes last, since a spool may deliver a turn after those that followed it."""
    return step, created_ms, entry_position(entry)


def window_ms(config: RewardsConfig) -> int:
    return int(config.window * 1000)


def window_end(turns: Sequence[Turn], config: RewardsConfig) -> int:
    return max(turn.logged_ms for turn in turns) + window_ms(config)


def final_at(
    turns: Sequence[Turn], episode: Slots | None, config: RewardsConfig, teacher_suffices: bool = False
) -> int:
    """The time from which these turns, given in order, are final if nothing more arrives.

    `episode` is what the episode as a whole was told, and None for an inference that names none.
    """
    end_ms = window_end(turns, config)
    is_picked = any(feedback.is_picked for feedback in turns[0].slots.feedback)
    # Where silence has a value, all wait alike. Otherwise quick feedback would be over-represented.
    if not is_picked and (
        config.missing != "drop" or not _is_complete(turns, episode, config, teacher_suffices)
    ):
        return end_ms
    rewarded_ms = max(turn.slots.rewarded_ms for turn in turns)
    if episode:
        rewarded_ms = max(rewarded_ms, episode.rewarded_ms)
    return min(end_ms, rewarded_ms + int(config.settle * 1000))


def is_graded(feedback: Feedback, config: RewardsConfig) -> bool:
    return feedback.is_picked or feedback.heard.issuperset(config.graders)


def _is_complete(
    turns: Sequence[Turn], episode: Slots | None, config: RewardsConfig, teacher_suffices: bool
) -> bool:
    """Whether all that is awaited has come."""
    in_episode = episode is not None
    overall = episode.feedback[0] if episode else SILENCE
    if overall.discarded:
        return True
    if in_episode and not overall.is_judged and not any(turn.ends_episode for turn in turns):
        return False
    # Graders speak on every turn, but users are only waited for on the last.
    if config.graders and not all(
        is_graded(feedback, config) for turn in turns for feedback in _awaited(turn, in_episode)
    ):
        return False
    last = _awaited(turns[-1], in_episode)
    return all(_has_every_name(feedback, overall, config, teacher_suffices) for feedback in last)


def _awaited(turn: Turn, in_episode: bool) -> list[Feedback]:
    """In an episode even a choice that is passed over brings the reward for the turns before it.

    A choice whose grader failed can never have a whole reward, so nothing more is awaited for it.
    """
    return [
        feedback
        for feedback, is_passed_over in zip(turn.slots.feedback, turn.passed_over, strict=True)
        if not feedback.discarded and not feedback.failed and (in_episode or not is_passed_over)
    ]


def _has_every_name(own: Feedback, overall: Feedback, config: RewardsConfig, teacher_suffices: bool) -> bool:
    """Only a value stands for a weighted name: closing on an edit would shut out the rewards that are due."""
    names = own.heard | overall.heard
    has_any = bool(names) or own.is_judged or overall.is_judged or (teacher_suffices and own.is_taught)
    return has_any and names.issuperset(awaited_names(config))
