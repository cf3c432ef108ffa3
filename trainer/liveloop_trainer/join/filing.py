"""Arrivals: each record is filed under its unit, and each reward calls for another look at its own."""

from collections.abc import Sequence

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import encode
from liveloop_core.log.ledger import GREEDY, HOLD, ORPHAN, UNIT, enter_fate, lifetime_ms
from liveloop_core.log.writer import CORRECTION_HOLD, target_key
from liveloop_core.redis.connection import Redis, entry_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import salvage
from liveloop_core.redis.transaction import Change, read_each
from liveloop_proto.v1.ledger_pb2 import Header, Reward
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_trainer.join.units import MAX_MEMBERS, sealed_at

_HOLD_MS = 60_000  # the span of greedy records that share a hold, and how long it outlasts their window


class Filing:
    """Builds one change. It remembers what that change will write, since later arrivals build on it."""

    def __init__(self, client: Redis, keys: Keys, config: PolicyConfig) -> None:
        self.change = Change()
        self._client, self._keys, self._config = client, keys, config
        self._pointers: dict[str, str] = {}
        self._members: dict[str, list[Header]] = {}
        self._unfiled: dict[str, Header] = {}  # greedy answers that need no unit unless they are corrected

    def add_record(self, entry: str, record: Record) -> None:
        keys, change = self._keys, self.change
        reasons = list(map(_drop_reason, record.outputs))
        header = Header(
            entry=entry, created_ms=record.created_ms, context=record.context, drop_reasons=reasons
        )
        for index, reason in enumerate(reasons):
            if reason:
                enter_fate(change, keys, record.id, index, reason)
        if correctable := all(reasons) and GREEDY in reasons:
            change.add("HSET", keys.inference(record.id), "correctable", len(reasons))
            self._keep_for_window(entry_time_ms(entry))
        if not all(reasons) or header.context.episode_id or header.context.group_id:
            self._file(self._join(header, record.id), record.id, header)
            return
        change.add("PEXPIRE", keys.inference(record.id), lifetime_ms(self._config))
        if correctable:
            self._unfiled[record.id] = header

    def add_rewards(self, rewards: Sequence[tuple[str, Reward]]) -> None:
        """Call it after the records. The slots are written already, by the server that accepted them."""
        self._file_early_corrections()
        targets = [target_key(self._keys, reward) for _, reward in rewards]
        found = read_each(self._client, self._keys, "HMGET", targets, "unit", "entry")
        for (entry, reward), target, (unit, logged) in zip(rewards, targets, found, strict=True):
            if any(slot.HasField("correction") for slot in reward.slots):
                self._reopen_if_greedy(entry, reward.inference_id)
                self.change.add("ZREM", self._keys.holds, CORRECTION_HOLD + entry)
            if unit:
                self.change.add(
                    "ZADD", self._keys.due, "XX", "LT", entry_time_ms(entry), UNIT + unit.decode()
                )
            elif not logged and target not in self._pointers:
                deadline = entry_time_ms(entry) + int(self._config.rewards.window * 1000)
                self.change.add("ZADD", self._keys.due, "NX", deadline, ORPHAN + target)

    def _file(self, unit: str, inference_id: str, header: Header) -> None:
        keys, logged_ms = self._keys, entry_time_ms(header.entry)
        self._members.setdefault(unit, []).append(header)
        self._point(keys.inference(inference_id), unit)
        self.change.add("HSET", keys.unit(unit), inference_id, encode(header))
        self.change.add("ZADD", keys.due, "LT", logged_ms, UNIT + unit)
        self.change.add("ZADD", keys.holds, "LT", logged_ms, unit)

    def _keep_for_window(self, logged_ms: int) -> None:
        """A retention shorter than the window must not trim a record that can still be corrected."""
        start = logged_ms - logged_ms % _HOLD_MS
        needed_ms = int(self._config.rewards.window * 1000) + 2 * _HOLD_MS
        if self._config.capture.retention * 1000 < needed_ms:
            self.change.add("ZADD", self._keys.holds, start, f"{HOLD}{start}")
            self.change.add("ZADD", self._keys.due, start + needed_ms, f"{HOLD}{start}")

    def _file_early_corrections(self) -> None:
        hashes = list(map(self._keys.inference, self._unfiled))
        found = read_each(self._client, self._keys, "HEXISTS", hashes, "corrected")
        for (inference_id, header), corrected in zip(self._unfiled.items(), found, strict=True):
            if corrected:
                self._file(inference_id, inference_id, header)

    def _reopen_if_greedy(self, entry: str, inference_id: str) -> None:
        """A corrected greedy answer that is in no open unit gets one to itself."""
        key = self._keys.inference(inference_id)
        choices, corrected, logged = self._client.hmget(key, "correctable", "corrected", "entry")
        if choices and corrected and not self._unit_at(key):
            fates = self._client.hmget(key, [f"fate:{index}" for index in range(int(choices))])
            reasons = [(fate or b"").decode() for fate in fates]
            header = Header(entry=(logged or b"").decode(), drop_reasons=reasons)
            # The bare id may name a closed group or episode, which others still point to.
            self._file(f"{inference_id}:{entry}", inference_id, header)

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
            headers = (salvage(Header, data) for data in self._client.hvals(self._keys.unit(unit)))
            self._members[unit] = [header for header in headers if header.entry]
        return unit if unit and self._members[unit] else None

    def _point(self, key: str, unit: str) -> None:
        self._pointers[key] = unit
        self.change.add("HSET", key, "unit", unit)
        self.change.add("PERSIST", key)  # an early reward may have been taken for an orphan


def _drop_reason(output: Output) -> str:
    if not output.delivered:
        return "undelivered"
    return GREEDY if output.deterministic else ""
