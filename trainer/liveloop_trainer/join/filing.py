"""Arrivals: each record is filed under its unit, and each reward calls for another look at its own."""

from collections.abc import Sequence

from liveloop_core.config import PolicyConfig
from liveloop_core.connection import Redis, entry_time_ms
from liveloop_core.formats import decode, encode
from liveloop_core.keys import Keys
from liveloop_core.ledger import enter_fate, lifetime_ms
from liveloop_core.log import target_key
from liveloop_core.transaction import Change
from liveloop_proto.v1.ledger_pb2 import Header, Reward
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_trainer.join.units import MAX_MEMBERS, sealed_at

UNIT, ORPHAN = "unit:", "orphan:"  # what a member of the `due` set begins with


class Filing:
    """Builds one change. It remembers what that change will write, since later arrivals build on it."""

    def __init__(self, client: Redis, keys: Keys, config: PolicyConfig) -> None:
        self.change = Change()
        self._client, self._keys, self._config = client, keys, config
        self._pointers: dict[str, str] = {}
        self._members: dict[str, list[Header]] = {}

    def add_record(self, entry: str, record: Record) -> None:
        keys, change, logged_ms = self._keys, self.change, entry_time_ms(entry)
        reasons = list(map(_drop_reason, record.outputs))
        header = Header(
            entry=entry, created_ms=record.created_ms, context=record.context, drop_reasons=reasons
        )
        for index, reason in enumerate(reasons):
            if reason:
                enter_fate(change, keys, record.id, index, reason)
        if all(reasons) and not header.context.episode_id and not header.context.group_id:
            change.add("PEXPIRE", keys.inference(record.id), lifetime_ms(self._config))
            return
        unit = self._join(header, record.id)
        self._members.setdefault(unit, []).append(header)
        self._point(keys.inference(record.id), unit)
        change.add("HSET", keys.unit(unit), record.id, encode(header))
        change.add("ZADD", keys.due, "LT", logged_ms, UNIT + unit)
        change.add("ZADD", keys.holds, "LT", logged_ms, unit)

    def add_rewards(self, rewards: Sequence[tuple[str, Reward]]) -> None:
        """Their slots are written already, by the server that accepted them."""
        targets = [target_key(self._keys, reward) for _, reward in rewards]
        pipeline = self._client.pipeline(transaction=False)
        for target in targets:
            pipeline.hmget(target, "unit", "entry")
        for (entry, _), target, (unit, logged) in zip(rewards, targets, pipeline.execute(), strict=True):
            if unit:
                self.change.add(
                    "ZADD", self._keys.due, "XX", "LT", entry_time_ms(entry), UNIT + unit.decode()
                )
            elif not logged and target not in self._pointers:
                deadline = entry_time_ms(entry) + int(self._config.rewards.window * 1000)
                self.change.add("ZADD", self._keys.due, "NX", deadline, ORPHAN + target)

    def _join(self, header: Header, inference_id: str) -> str:
        """The unit of the record's episode, else of its group, else a new one named after the record."""
        context = header.context
        if not context.episode_id:
            return self._join_group(header, inference_id)
        key = self._keys.episode(context.episode_id)
        if closed_ms := self._client.hget(key, "closed"):
            # A turn that was slow to be logged still earns the episode's reward. A later one stands alone.
            context.ClearField("group_id")
            if header.created_ms > int(closed_ms):
                context.ClearField("episode_id")
            return inference_id
        unit = self._unit_at(key)
        if not unit:
            unit = self._join_group(header, inference_id)
        elif len(self._members[unit]) >= MAX_MEMBERS:
            context.ClearField("group_id")
            unit = inference_id
        self._point(key, unit)
        return unit

    def _join_group(self, header: Header, inference_id: str) -> str:
        if not header.context.group_id:
            return inference_id
        key = self._keys.group(header.context.group_id)
        unit = self._unit_at(key)
        if not unit or entry_time_ms(header.entry) >= sealed_at(self._members[unit], self._config.rewards):
            self._point(key, unit := inference_id)
            self.change.add("PEXPIRE", key, lifetime_ms(self._config))
        return unit

    def _unit_at(self, key: str) -> str | None:
        """The open unit that an episode's or group's hash points to."""
        unit = self._pointers.get(key) or (self._client.hget(key, "unit") or b"").decode()
        if unit and unit not in self._members:
            self._members[unit] = [decode(Header, data) for data in self._client.hvals(self._keys.unit(unit))]
        return unit if unit and self._members[unit] else None

    def _point(self, key: str, unit: str) -> None:
        self._pointers[key] = unit
        self.change.add("HSET", key, "unit", unit)
        self.change.add("PERSIST", key)  # an early reward may have been taken for an orphan


def _drop_reason(output: Output) -> str:
    if output.deterministic:
        return "greedy"
    return "" if output.delivered else "undelivered"
