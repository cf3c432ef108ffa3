"""Filing records under the units that they wait in. `due.py` reads those back, and closes them.

A unit is what closes together: a group of episodes, one episode, or one inference. It is a hash of its
members' headers. The hashes of its inferences, episodes and group each point to it.
"""

from collections.abc import Sequence

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import encode
from liveloop_core.log.finality import window_ms
from liveloop_core.log.ledger import HOLD, ORPHAN, UNIT, enter_fate, lifetime_ms
from liveloop_core.log.writer import CORRECTION_HOLD, target_key
from liveloop_core.redis.connection import entry_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import salvage
from liveloop_core.redis.transaction import Change, read_each
from liveloop_proto.v1.ledger_pb2 import Header, Reward

_HOLD_MS = 60_000  # the span of greedy records that share a hold, and how long it outlasts their window


class OpenUnits:
    """Adds to one change. Its reads see what that change will write, since later arrivals build on it."""

    def __init__(self, lease: Lease, config: PolicyConfig, change: Change) -> None:
        self._client = lease.client
        self._keys = lease.keys
        self._config = config
        self._change = change
        self._pointers: dict[str, str] = {}  # units, by the key of the hash that points to each
        self._members: dict[str, list[Header]] = {}

    def unit_of_inference(self, inference_id: str) -> str | None:
        """None unless it is open. So too the next two."""
        return self._unit_at(self._keys.inference(inference_id))

    def unit_of_episode(self, episode_id: str) -> str | None:
        return self._unit_at(self._keys.episode(episode_id))

    def unit_of_group(self, group_id: str) -> str | None:
        return self._unit_at(self._keys.group(group_id))

    def members(self, unit: str) -> list[Header]:
        """Of a unit that one of those three has returned."""
        return self._members[unit]

    def episode_closed_ms(self, episode_id: str) -> int | None:
        closed = self._client.hget(self._keys.episode(episode_id), "closed")
        return int(closed) if closed else None

    def corrected_among(self, inference_ids: list[str]) -> list[str]:
        """Those with a correction that the join has not dealt with."""
        hashes = [self._keys.inference(name) for name in inference_ids]
        flags = read_each(self._client, self._keys, "HEXISTS", hashes, "corrected")
        return [name for name, is_corrected in zip(inference_ids, flags, strict=True) if is_corrected]

    def header_to_reopen(self, inference_id: str) -> Header | None:
        """For a greedy answer that has been corrected and is in no open unit."""
        key = self._keys.inference(inference_id)
        choices, corrected, entry = self._client.hmget(key, "correctable", "corrected", "entry")
        if not choices or not corrected or self.unit_of_inference(inference_id):
            return None
        fates = self._client.hmget(key, [f"fate:{index}" for index in range(int(choices))])
        return Header(entry=(entry or b"").decode(), drop_reasons=[(fate or b"").decode() for fate in fates])

    def add(self, unit: str, inference_id: str, header: Header) -> None:
        """The unit is due for a look at once, and keeps the record in the log while it is open."""
        logged_ms = entry_time_ms(header.entry)
        self._members.setdefault(unit, []).append(header)
        self._point(self._keys.inference(inference_id), unit)
        self._change.add("HSET", self._keys.unit(unit), inference_id, encode(header))
        self._change.add("ZADD", self._keys.due, "LT", logged_ms, UNIT + unit)
        self._change.add("ZADD", self._keys.holds, "LT", logged_ms, unit)

    def link_episode(self, episode_id: str, unit: str) -> None:
        self._point(self._keys.episode(episode_id), unit)

    def link_group(self, group_id: str, unit: str) -> None:
        key = self._keys.group(group_id)
        self._point(key, unit)
        self._change.add("PEXPIRE", key, lifetime_ms(self._config))

    def drop_choice(self, inference_id: str, index: int, fate: str) -> None:
        enter_fate(self._change, self._keys, inference_id, index, fate)

    def leave_out(self, inference_id: str) -> None:
        """It needs no unit, and is forgotten in due course."""
        self._change.add("PEXPIRE", self._keys.inference(inference_id), lifetime_ms(self._config))

    def keep_correctable(self, inference_id: str, header: Header) -> None:
        """Let servers take a correction of a greedy answer throughout its window."""
        self._change.add("HSET", self._keys.inference(inference_id), "correctable", len(header.drop_reasons))
        needed_ms = window_ms(self._config.rewards) + 2 * _HOLD_MS
        if self._config.capture.retention * 1000 < needed_ms:  # or its record would be trimmed too soon
            logged_ms = entry_time_ms(header.entry)
            start = logged_ms - logged_ms % _HOLD_MS
            self._change.add("ZADD", self._keys.holds, start, f"{HOLD}{start}")
            self._change.add("ZADD", self._keys.due, start + needed_ms, f"{HOLD}{start}")

    def release_correction(self, entry: str) -> None:
        """The server that took this correction held its record in the log, until the join had seen it."""
        self._change.add("ZREM", self._keys.holds, CORRECTION_HOLD + entry)

    def wake(self, rewards: Sequence[tuple[str, Reward]]) -> None:
        """Make each reward's unit due. One whose record has not come is looked at again after a window."""
        targets = [target_key(self._keys, reward) for _, reward in rewards]
        found = read_each(self._client, self._keys, "HMGET", targets, "unit", "entry")
        for (entry, _), target, (unit, is_logged) in zip(rewards, targets, found, strict=True):
            rewarded_ms = entry_time_ms(entry)
            if unit:
                # XX: a unit that has closed stays closed.
                self._change.add("ZADD", self._keys.due, "XX", "LT", rewarded_ms, UNIT + unit.decode())
            elif not is_logged and target not in self._pointers:
                deadline = rewarded_ms + window_ms(self._config.rewards)
                self._change.add("ZADD", self._keys.due, "NX", deadline, ORPHAN + target)

    def count_repeated_seed(self, choices: int) -> None:
        self._change.add("HINCRBY", self._keys.counts, "repeated_seed", choices)

    def _unit_at(self, key: str) -> str | None:
        unit = self._pointers.get(key) or (self._client.hget(key, "unit") or b"").decode()
        if not unit:
            return None
        if unit not in self._members:
            headers = (salvage(Header, data) for data in self._client.hvals(self._keys.unit(unit)))
            self._members[unit] = [header for header in headers if header.entry]
        return unit if self._members[unit] else None  # a pointer outlives its unit

    def _point(self, key: str, unit: str) -> None:
        self._pointers[key] = unit
        self._change.add("HSET", key, "unit", unit)
        self._change.add("PERSIST", key)  # an early reward may have been taken for an orphan
