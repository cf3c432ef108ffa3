"""When rewards are final, and what each choice has earned. Pure functions.

A unit is what closes together: a group of episodes, one episode, or one inference.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from liveloop_core.config import RewardsConfig
from liveloop_core.log.ledger import GREEDY
from liveloop_core.log.slots import Feedback, weighted_sum
from liveloop_core.redis.connection import entry_position, entry_time_ms
from liveloop_proto.v1.ledger_pb2 import Header, ReadyChoice
from liveloop_proto.v1.record_pb2 import EPISODE_END_TRUNCATED

MAX_MEMBERS = 1024

Fields = Mapping[bytes, bytes]


@dataclass(frozen=True)
class Turn:
    id: str
    header: Header
    fields: Fields
    feedback: list[Feedback]  # by choice

    @classmethod
    def read(cls, inference_id: str, header: Header, fields: Fields, config: RewardsConfig) -> "Turn":
        choices = range(len(header.drop_reasons))
        return cls(inference_id, header, fields, [Feedback.read(fields, index, config) for index in choices])


@dataclass(frozen=True)
class Episode:
    """Turns in order. An inference that names no episode is one with an empty id."""

    id: str
    turns: list[Turn]
    fields: Fields
    feedback: Feedback  # for the whole of it


@dataclass
class Settlement:
    ready: list[ReadyChoice] = field(default_factory=list)
    dropped: list[tuple[str, int, str]] = field(default_factory=list)  # inference, index, reason


def arrange(
    turns: Iterable[Turn], episode_fields: Mapping[str, Fields], config: RewardsConfig
) -> list[Episode]:
    episodes: dict[tuple[str, str], Episode] = {}
    for turn in sorted(turns, key=lambda turn: _order(turn.header)):
        name = turn.header.context.episode_id
        if (key := (name, "" if name else turn.id)) not in episodes:
            fields = episode_fields.get(name, {})
            episodes[key] = Episode(name, [], fields, Feedback.read(fields, config=config))
        episodes[key].turns.append(turn)
    return list(episodes.values())


def _order(header: Header) -> tuple[int, int, tuple[int, int]]:
    return header.context.step, header.created_ms, entry_position(header.entry)


def sealed_at(headers: list[Header], config: RewardsConfig) -> int:
    """The time from which a unit takes no new episode: at once, unless it is a group that is not full."""
    contexts = [header.context for header in headers]
    if not any(context.group_id for context in contexts) or len(headers) >= MAX_MEMBERS:
        return 0
    episodes = len({context.episode_id for context in contexts if context.episode_id})
    choices = sum(len(header.drop_reasons) for header in headers if not header.context.episode_id)
    if 0 < max(context.group_size for context in contexts) <= episodes + choices:
        return 0
    return min(entry_time_ms(header.entry) for header in headers) + int(config.window * 1000)


def closes_at(episodes: list[Episode], config: RewardsConfig) -> int:
    """When the unit becomes final, if nothing more arrives."""
    sealed = sealed_at([turn.header for episode in episodes for turn in episode.turns], config)
    return max(sealed, *(_episode_closes_at(episode, config) for episode in episodes))


def _episode_closes_at(episode: Episode, config: RewardsConfig) -> int:
    deadline = max(entry_time_ms(turn.header.entry) for turn in episode.turns) + int(config.window * 1000)
    if config.missing != "drop" or not _is_complete(episode, config):
        return deadline
    stamps = [
        fields.get(b"rewarded", b"0") for fields in (episode.fields, *(t.fields for t in episode.turns))
    ]
    return min(deadline, max(entry_time_ms(stamp.decode()) for stamp in stamps) + int(config.settle * 1000))


def _is_complete(episode: Episode, config: RewardsConfig) -> bool:
    overall, last = episode.feedback, episode.turns[-1]
    if overall.discarded:
        return True
    ended = not episode.id or overall.values or any(turn.header.context.episode_end for turn in episode.turns)
    turns = episode.turns if ended and config.graders else []
    if not all(_is_graded(told, config) for turn in turns for told in _awaited(episode, turn)):
        return False
    awaited = [(told.heard | overall.heard, told.correction) for told in _awaited(episode, last)]
    # A correction stands in for no weighted name: closing on it would shut out the rewards that are due.
    return bool(ended) and all(
        (names or correction) and names.issuperset(config.weights) for names, correction in awaited
    )


def _awaited(episode: Episode, turn: Turn) -> Iterator[Feedback]:
    """In an episode even a choice that cannot be trained on brings the reward for the turns before it."""
    for feedback, reason in zip(turn.feedback, turn.header.drop_reasons, strict=True):
        if not (feedback.discarded or feedback.failed) and (episode.id or not reason):
            yield feedback


def _is_graded(feedback: Feedback, config: RewardsConfig) -> bool:
    return feedback.heard.issuperset(config.graders)


def settle(episodes: list[Episode], config: RewardsConfig) -> Settlement:
    settlement = Settlement()
    number = 0
    for episode in episodes:
        places = {turn.id: place for place, turn in enumerate(episode.turns)}
        unfinished = _is_unfinished(episode)
        for turn, index, own, total, correction in _returns(episode, config):
            if isinstance(total, str):
                settlement.dropped.append((turn.id, index, total))
                continue
            settlement.ready.append(
                ReadyChoice(
                    inference_id=turn.id,
                    index=index,
                    entry=turn.header.entry,
                    episode=number if episode.id else number + index,
                    reward=total,
                    step_reward=own,
                    turn=places[turn.id],
                    unfinished=unfinished,
                    correction=correction,
                )
            )
        number += 1 if episode.id else len(episode.turns[0].header.drop_reasons)
    return settlement


def _is_unfinished(episode: Episode) -> bool:
    endings = [turn.header.context.episode_end for turn in episode.turns if turn.header.context.episode_end]
    return endings[-1:] == [EPISODE_END_TRUNCATED] and not episode.feedback.values


def _returns(
    episode: Episode, config: RewardsConfig
) -> Iterator[tuple[Turn, int, float | None, float | str | None, str | None]]:
    """For each choice that awaits a fate: its own reward; that plus all that followed, or why it is dropped;
    and its correction.
    """
    overall = episode.feedback
    following = weighted_sum(overall.values, config) if overall.values else None
    has_gap = False  # a later turn lacks a grade, which a sum would count as 0
    for turn in reversed(episode.turns):
        rewards, told = [], turn.feedback
        for index, feedback in enumerate(told):
            counts = feedback.values and not feedback.discarded and _is_graded(feedback, config)
            own = weighted_sum(feedback.values, config) if counts else None
            if own is not None:
                rewards.append(own)
            correction = None if overall.discarded else feedback.correction
            if reason := turn.header.drop_reasons[index]:
                if reason == GREEDY and correction:
                    yield turn, index, None, None, correction
            elif feedback.discarded or overall.discarded:
                yield turn, index, own, "discarded", None
            elif has_gap or not _is_graded(feedback, config):
                yield turn, index, None, None if correction else "ungraded", correction
            elif own is not None or following is not None:
                yield turn, index, own, (own or 0.0) + (following or 0.0), correction
            elif config.missing != "drop":
                yield turn, index, own, config.missing, correction
            else:
                yield turn, index, own, None if correction else "no_reward", correction
        if rewards:
            following = fmean(rewards) + (following or 0.0)
        elif not all(feedback.discarded or _is_graded(feedback, config) for feedback in told):
            has_gap = True
