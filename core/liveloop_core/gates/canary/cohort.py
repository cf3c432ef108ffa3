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
from liveloop_core.gates.canary.outcomes import Dialogue, Metrics, Run, Slots, Turn
from liveloop_core.redis.connection import entry_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_proto.v1.record_pb2 import Record

MAX_WAITING = 50_000  # requests, or control episodes; units that come beyond them are left out
_MAX_UNIT_TURNS = 1024


@dataclass(slots=True)
class Unit:
    key: str  # empty for a request that stands alone
    is_treated: bool  # a canary's candidate, or all that is not held back
    entry: str  # of its first record
    began_ms: int
    dialogues: dict[str, Dialogue] = field(default_factory=dict)  # by the Redis key of each one's slots
    run: Run | None = None
    watched: dict[str, Slots] = field(default_factory=dict)  # by Redis key
    size: int = 0


class Cohort:
    def __init__(self, keys: Keys, rewards: RewardsConfig, config: CanaryConfig) -> None:
        self.waiting: deque[Unit] = deque()
        self._keys, self._rewards, self._config = keys, rewards, config
        self._span_ms, self._window_ms = config.span * 1000, rewards.window * 1000
        self._open: dict[str, Unit] = {}
        self._slots: dict[str, list[Slots]] = {}  # by Redis key; users may share an episode
        self._size = 0

    def key_of(self, record: Record) -> str:
        return unit_of(record.context.user, record.context.episode_id, self._config.sticky)

    def is_open(self, key: str) -> bool:
        return key in self._open

    def is_watching(self, target: str) -> bool:
        return target in self._slots

    def add_record(self, entry: str, record: Record, is_treated: bool) -> list[str]:
        """Of a unit that has not been counted yet. Returns the Redis keys whose slots are now watched."""
        unit, context = self._unit(self.key_of(record), is_treated, entry), record.context
        own, logged_ms, outputs = self._keys.inference(record.id), entry_time_ms(entry), record.outputs
        name = self._keys.episode(context.episode_id) if context.episode_id else own
        if not unit or not self._takes(unit, name, logged_ms):
            return []
        length = fmean(len(output.language.token_ids) or len(output.logprobs) for output in outputs)
        errors = fmean(output.finish_reason == "cancelled" for output in outputs)
        turn = Turn.unrewarded(
            logged_ms, length, errors, len(outputs) if self._may_be_rewarded(record) else 0
        )
        watched = {own: turn.slots}
        if not (dialogue := unit.dialogues.get(name)):
            dialogue = unit.dialogues[name] = Dialogue()
            watched = {name: dialogue.slots} | watched
        dialogue.turns.append(turn)
        dialogue.has_last_turn |= bool(context.episode_end or not context.episode_id)
        for target, slots in watched.items():
            self._slots.setdefault(target, []).append(slots)
        unit.watched |= watched
        unit.size, self._size = unit.size + 1, self._size + 1
        return list(watched)

    def run_of(self, key: str, is_treated: bool, entry: str) -> Run | None:
        """For the steps of a control episode that has not been counted yet."""
        unit = self._unit(key, is_treated, entry)
        if not unit or entry_time_ms(entry) >= unit.began_ms + self._span_ms:
            return None
        if not unit.run:
            unit.run, unit.size, self._size = Run(), unit.size + 1, self._size + 1
        return unit.run

    def hear(self, target: str, fields: Mapping[bytes, bytes]) -> None:
        for slots in self._slots.get(target, ()):
            slots.read(fields, self._rewards)

    def close(self, now_ms: int) -> Iterator[tuple[Unit, Metrics]]:
        """All records and rewards up to this time must have been given."""
        while self.waiting and self._is_final(unit := self.waiting[0], now_ms):
            self._forget(self.waiting.popleft())
            parts = [each.metrics(self._rewards, self._config.guards) for each in unit.dialogues.values()]
            parts += [unit.run.metrics()] if unit.run else []
            names = {name for part in parts for name in part}
            yield unit, {name: fmean(part[name] for part in parts if name in part) for name in names}

    def _unit(self, key: str, is_treated: bool, entry: str) -> Unit | None:
        if key in self._open or self._size >= MAX_WAITING:
            return self._open.get(key)
        self.waiting.append(unit := Unit(key, is_treated, entry, entry_time_ms(entry)))
        if key:
            self._open[key] = unit
        return unit

    def _may_be_rewarded(self, record: Record) -> bool:
        """Or else waiting for it would hold up the others in vain. Graders pass over a lone greedy answer."""
        needs_chance = bool(self._rewards.graders) and not record.context.episode_id
        return any(
            output.delivered and not (needs_chance and output.deterministic) for output in record.outputs
        )

    def _takes(self, unit: Unit, name: str, logged_ms: int) -> bool:
        """An episode that has begun may go on past the span, since its reward tends to come last."""
        patience_ms = self._span_ms + self._window_ms * (name in unit.dialogues)
        has_room = unit.size < _MAX_UNIT_TURNS and self._size < 2 * MAX_WAITING
        return has_room and logged_ms < unit.began_ms + patience_ms

    def _is_final(self, unit: Unit, now_ms: int) -> bool:
        is_past_span = now_ms >= unit.began_ms + self._span_ms
        if unit.run:
            return is_past_span or unit.run.has_ended
        may_ask_again = unit.key.startswith("user:") and not is_past_span
        return not may_ask_again and all(
            each.is_final(now_ms, self._rewards) for each in unit.dialogues.values()
        )

    def _forget(self, unit: Unit) -> None:
        self._open.pop(unit.key, None)
        self._size -= unit.size
        for target, own in unit.watched.items():
            self._slots[target] = [slots for slots in self._slots[target] if slots is not own]
            if not self._slots[target]:
                del self._slots[target]
