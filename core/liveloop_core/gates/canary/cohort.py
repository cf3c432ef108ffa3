"""The units of an experiment, from their first request until their outcome is final.

Each gives one observation, however much it asks for. They leave in the order that they came, so one that is
still waiting holds up those behind it: otherwise the test would see quick feedback before slow.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from liveloop_core.config import CanaryConfig, RewardsConfig
from liveloop_core.gates.canary.arms import unit_of
from liveloop_core.gates.canary.outcomes import Dialogue, MeasuredTurn, Metrics, Run
from liveloop_core.log.finality import turn_order, window_ms
from liveloop_core.log.records import has_gradient
from liveloop_core.log.slots import Slots
from liveloop_core.log.steps import row_episodes, row_users
from liveloop_core.redis.connection import entry_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1.record_pb2 import Output, Record

MAX_WAITING = 50_000  # requests, or control episodes; units that come beyond them are left out
_MAX_UNIT_TURNS = 1024


@dataclass(slots=True)
class _Running:
    began_ms: int
    stepped_ms: int  # when it was last heard from
    run: Run = field(default_factory=Run)


@dataclass(slots=True)
class Unit:
    key: str  # empty for a request that stands alone
    is_treated: bool  # a canary's candidate, or all that is not held back
    entry: str  # of its first record
    began_ms: int
    dialogues: dict[str, Dialogue] = field(default_factory=dict)  # by the Redis key of each one's slots
    runs: dict[str, _Running] = field(default_factory=dict)  # by episode; a user may have several
    watched: dict[str, Slots] = field(default_factory=dict)  # by Redis key
    size: int = 0


class Cohort:
    def __init__(self, keys: Keys, rewards: RewardsConfig, config: CanaryConfig) -> None:
        self.waiting: deque[Unit] = deque()
        self._keys = keys
        self.rewards = rewards
        self._config = config
        self._span_ms = config.span * 1000
        self._open: dict[str, Unit] = {}
        self._slots: dict[str, list[Slots]] = {}  # by Redis key; users may share an episode
        self._size = 0

    def key_of(self, record: Record) -> str:
        return unit_of(record.context.user, record.context.episode_id, self._config.sticky)

    def keys_of_rows(self, record: Record) -> list[str]:
        rows = zip(row_users(record), row_episodes(record), strict=True)
        return [unit_of(user, episode_id, self._config.sticky) for user, episode_id in rows]

    def is_open(self, key: str) -> bool:
        return key in self._open

    def is_watching(self, target: str) -> bool:
        return target in self._slots

    def add_record(self, entry: str, record: Record, is_treated: bool) -> list[str]:
        """Of a unit that has not been counted yet. Returns the Redis keys whose slots are now watched."""
        unit = self._unit(self.key_of(record), is_treated, entry)
        episode_id = record.context.episode_id
        own = self._keys.inference(record.id)
        name = self._keys.episode(episode_id) if episode_id else own
        if not unit or not self._takes(unit, name, entry_time_ms(entry)):
            return []
        watched = {}
        if name not in unit.dialogues:
            if episode_id:
                watched[name] = Slots.silent()
            unit.dialogues[name] = Dialogue(watched.get(name))
        turn = self._measure(entry, record)
        unit.dialogues[name].add(turn)
        watched[own] = turn.slots
        for target, slots in watched.items():
            self._slots.setdefault(target, []).append(slots)
        unit.watched |= watched
        self._grow(unit)
        return list(watched)

    def run_of(self, key: str, is_treated: bool, entry: str, episode_id: str = "") -> Run | None:
        """For the steps of a control episode, whose unit has not been counted yet."""
        unit = self._unit(key, is_treated, entry)
        if not unit:
            return None
        logged_ms = entry_time_ms(entry)
        running = unit.runs.get(episode_id)
        if not running:
            if unit.size and not self._takes(unit, episode_id, logged_ms):
                return None
            running = unit.runs[episode_id] = _Running(logged_ms, logged_ms)
            self._grow(unit)
        if logged_ms >= self._run_ends_ms(running):
            return None
        running.stepped_ms = logged_ms
        return running.run

    def hear(self, target: str, fields: Mapping[bytes, bytes]) -> None:
        for slots in self._slots.get(target, ()):
            slots.read(fields, self.rewards)
            # A teacher's word is no verdict on a version, and its scores are large.
            slots.feedback = [told.without_teacher() for told in slots.feedback]

    def close(self, now_ms: int) -> Iterator[tuple[Unit, Metrics]]:
        """All records and rewards up to this time must have been given."""
        while self.waiting and self._is_final(self.waiting[0], now_ms):
            unit = self.waiting.popleft()
            self._forget(unit)
            parts = [each.metrics(self.rewards, self._config.guards) for each in unit.dialogues.values()]
            parts += [running.run.metrics() for running in unit.runs.values()]
            names = {name for part in parts for name in part}
            yield unit, {name: fmean(part[name] for part in parts if name in part) for name in names}

    def _unit(self, key: str, is_treated: bool, entry: str) -> Unit | None:
        if key in self._open or self._size >= MAX_WAITING:
            return self._open.get(key)
        unit = Unit(key, is_treated, entry, entry_time_ms(entry))
        self.waiting.append(unit)
        if key:
            self._open[key] = unit
        return unit

    def _grow(self, unit: Unit) -> None:
        unit.size += 1
        self._size += 1

    def _measure(self, entry: str, record: Record) -> MeasuredTurn:
        context = record.context
        outputs = record.outputs
        return MeasuredTurn(
            order=turn_order(context.step, record.created_ms, entry),
            logged_ms=entry_time_ms(entry),
            ends_episode=bool(context.episode_end),
            passed_over=[not self._may_be_rewarded(record, output) for output in outputs],
            slots=Slots.silent(len(outputs)),
            length=fmean(_length(output) for output in outputs),
            errors=fmean(output.finish_reason == "cancelled" for output in outputs),
        )

    def _may_be_rewarded(self, record: Record, output: Output) -> bool:
        """If not, a request that names no episode is not waited for. An episode's last turn always is.

        Users rate even an answer that cannot be trained on. Only graders pass over one that stands alone.
        """
        is_graded = bool(record.context.episode_id) or has_gradient(record, output)
        return bool(output.delivered) and (is_graded or not self.rewards.graders)

    def _takes(self, unit: Unit, name: str, logged_ms: int) -> bool:
        """An episode that has begun may go on past the span, since its reward tends to come last."""
        patience_ms = self._span_ms
        if name in unit.dialogues:
            patience_ms += window_ms(self.rewards)
        has_room = unit.size < _MAX_UNIT_TURNS and self._size < 2 * MAX_WAITING
        return has_room and logged_ms < unit.began_ms + patience_ms

    def _run_ends_ms(self, running: _Running) -> float:
        """Cut off while it still steps, an episode whose reward comes last would score 0 in both arms."""
        latest_ms = running.began_ms + window_ms(self.rewards)
        return min(max(running.began_ms, running.stepped_ms), latest_ms) + self._span_ms

    def _is_final(self, unit: Unit, now_ms: int) -> bool:
        if unit.key.startswith("user:") and now_ms < unit.began_ms + self._span_ms:
            return False  # they may ask again
        have_ended = all(own.run.has_ended or now_ms >= self._run_ends_ms(own) for own in unit.runs.values())
        return have_ended and all(each.is_final(now_ms, self.rewards) for each in unit.dialogues.values())

    def _forget(self, unit: Unit) -> None:
        self._open.pop(unit.key, None)
        self._size -= unit.size
        for target, own in unit.watched.items():
            self._slots[target] = [slots for slots in self._slots[target] if slots is not own]
            if not self._slots[target]:
                del self._slots[target]


def _length(output: Output) -> int:
    """In tokens where it has any, since a long option is only one action. Otherwise in actions."""
    kind = output.WhichOneof("actions")
    tokens = getattr(getattr(output, kind), "token_ids", ()) if kind else ()
    return len(tokens) or len(output.logprobs)
