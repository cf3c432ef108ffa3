"""What each choice of a closed unit has earned, or why it is dropped. Pure functions."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from liveloop_core.config import RewardsConfig
from liveloop_core.log.comparisons import names_comparison
from liveloop_core.log.due import JoinedEpisode, JoinedTurn, Settlement
from liveloop_core.log.fates import GREEDY, NO_REWARD, UNDELIVERED
from liveloop_core.log.finality import is_graded
from liveloop_core.log.slots import SILENCE, Feedback, join_texts, weighted_sum
from liveloop_proto.v1.ledger_pb2 import ReadyChoice
from liveloop_proto.v1.record_pb2 import EPISODE_END_TRUNCATED


class _Ratings(NamedTuple):
    """The rewards that were sent for single turns, from some turn of an episode to its end."""

    first: float | None = None
    later: float = 0.0  # the sum of the rest
    turns: int = 0

    def after(self, rating: float | None) -> "_Ratings":
        """As seen from a turn before them, which has this rating or none."""
        return self if rating is None else _Ratings(rating, (self.first or 0.0) + self.later, self.turns + 1)


class _Earned(NamedTuple):
    own: float | None = None  # the choice's own reward
    total: float | None = None  # that or else the next rating, plus the episode's reward
    lesson: ReadyChoice | None = None  # its feedback that is no reward
    drop_reason: str = ""
    ratings: _Ratings = _Ratings()
    overall: float | None = None  # the episode's reward


def settle(episodes: list[JoinedEpisode], config: RewardsConfig) -> Settlement:
    settlement = Settlement()
    number = 0  # of the episode within its group. Each choice of a lone inference is an episode to itself.
    for episode in episodes:
        places = {turn.id: place for place, turn in enumerate(episode.turns)}
        unfinished = _is_unfinished(episode)
        for turn, index, earned in _returns(episode, config):
            if earned.drop_reason == NO_REWARD and index in turn.header.rewardable:
                continue  # it stays `greedy`
            if earned.drop_reason:
                settlement.dropped.append((turn.id, index, earned.drop_reason))
                continue
            choice = ReadyChoice(
                inference_id=turn.id,
                index=index,
                entry=turn.header.entry,
                episode=number if episode.id else number + index,
                reward=earned.total,
                step_reward=earned.own,
                turn=places[turn.id],
                unfinished=unfinished,
            )
            told = turn.slots.feedback[index]
            choice.position_rewards.extend(position_rewards(told.positions, told.unshown, config))
            if earned.lesson:
                choice.MergeFrom(earned.lesson)
            if episode.id:
                choice.MergeFrom(ReadyChoice(episode_reward=earned.overall))
                choice.ratings_left = earned.ratings.turns
                choice.later_ratings = earned.ratings.later
            settlement.ready.append(choice)
        number += 1 if episode.id else len(episode.turns[0].passed_over)
    return settlement


def position_rewards(
    values: Mapping[int, Mapping[str, float]], unshown: frozenset[int], config: RewardsConfig
) -> list[float]:
    """Of a ranked list, up to the last position that anything was said of. NaN for one that was not shown."""
    count = 1 + max([*values, *unshown], default=-1)
    return [math.nan if at in unshown else weighted_sum(values.get(at, {}), config) for at in range(count)]


def _returns(episode: JoinedEpisode, config: RewardsConfig) -> Iterator[tuple[JoinedTurn, int, _Earned]]:
    """For each choice that awaits a fate, from the last turn back to the first."""
    overall = _overall(episode)
    overall_reward = weighted_sum(overall.values, config) if overall.values else None
    following = _Ratings()
    has_gap = False  # a later turn lacks a grade, which a sum would count as 0
    for turn in reversed(episode.turns):
        told = turn.slots.feedback
        if overall.is_judged:
            told = [feedback.without_guess() for feedback in told]
        rewards = [_own_reward(feedback, config) for feedback in told]
        for index, feedback in enumerate(told):
            lesson = _lesson(feedback, overall)
            if turn.passed_over[index]:  # it had its fate on arrival
                if turn.header.drop_reasons[index] == GREEDY and lesson and lesson.correction:
                    yield turn, index, _Earned(lesson=lesson)
            elif feedback.discarded or overall.discarded:
                yield turn, index, _Earned(drop_reason="discarded")
            elif not feedback.is_picked and names_comparison(turn.id):  # whatever silence is worth
                yield turn, index, _Earned(drop_reason=NO_REWARD)
            elif has_gap or not is_graded(feedback, config):
                yield turn, index, _without_reward(lesson, "ungraded")
            else:
                earned = _earned(rewards[index], following, overall_reward, lesson)
                yield turn, index, earned or _in_silence(lesson, turn.was_delivered(index), config)
        # Nobody says which choice the episode went on from, so earlier turns get the mean.
        given = [reward for reward in rewards if reward is not None]
        if given:
            following = following.after(fmean(given))
        elif not all(feedback.discarded or is_graded(feedback, config) for feedback in told):
            has_gap = True


def _lesson(own: Feedback, overall: Feedback) -> ReadyChoice | None:
    """What is written of an episode is said of each of its turns."""
    text = join_texts([own.text, overall.text])
    if own.discarded or overall.discarded or not (own.correction or text or own.teacher):
        return None
    return ReadyChoice(
        correction=own.correction,
        corrected_by_teacher=own.corrected_by_teacher,
        feedback=text,
        teacher=own.teacher_scores(),
    )


def _own_reward(feedback: Feedback, config: RewardsConfig) -> float | None:
    if not feedback.values or feedback.discarded or not is_graded(feedback, config):
        return None
    return weighted_sum(feedback.values, config)


def _earned(
    own: float | None, following: _Ratings, overall: float | None, lesson: ReadyChoice | None
) -> _Earned | None:
    """None if no reward was sent for it, for a later turn or for its episode."""
    ratings = following.after(own)
    if ratings.first is None and overall is None:
        return None
    total = (ratings.first or 0.0) + (overall or 0.0)
    return _Earned(own, total, lesson, ratings=ratings, overall=overall)


def _in_silence(lesson: ReadyChoice | None, was_delivered: bool, config: RewardsConfig) -> _Earned:
    if config.missing == "drop":
        return _without_reward(lesson, NO_REWARD)
    if not was_delivered:
        return _without_reward(lesson, UNDELIVERED)
    return _Earned(None, config.missing, lesson)


def _without_reward(lesson: ReadyChoice | None, drop_reason: str) -> _Earned:
    """Any other feedback is trained on all the same."""
    return _Earned(lesson=lesson) if lesson else _Earned(drop_reason=drop_reason)


def _is_unfinished(episode: JoinedEpisode) -> bool:
    """Whether it was cut short, so that more reward would have followed."""
    endings = [turn.header.context.episode_end for turn in episode.turns if turn.ends_episode]
    return endings[-1:] == [EPISODE_END_TRUNCATED] and not _overall(episode).values


def _overall(episode: JoinedEpisode) -> Feedback:
    return episode.slots.feedback[0] if episode.slots else SILENCE
