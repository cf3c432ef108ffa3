"""Filing records under the units that they wait in. `due.py` reads those back, and closes them.

A unit is what closes together: a group of episodes, one episode, or one inference. It is a hash of its
members' headers. The hashes of its inferences, episodes and group each point to it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import encode
from liveloop_core.log.finality import window_ms
from liveloop_core.log.ids import CLOSED
from liveloop_core.log.ledger import ORPHAN, UNIT, enter_fate, lifetime_ms
from liveloop_core.log.records import readable_records
from liveloop_core.log.revisions import grace_ms, hold_records
from liveloop_core.log.writer import CORRECTION_HOLD, target_key
from liveloop_core.redis.connection import entry_position, entry_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import entries_at, salvage
from liveloop_core.redis.transaction import Change, read_each
from liveloop_proto.v1.ledger_pb2 import Header, Reward
from liveloop_proto.v1.record_pb2 import Record


class LateWord(NamedTuple):
    """An inference or episode whose feedback came once it had closed, or a greedy answer's first."""

    key: str
    inference_id: str  # empty for an episode, as is the next
    entry: str
    unit: str  # empty if it was never in one
    is_closed: bool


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

    def rewarded_among(self, inference_ids: list[str]) -> list[str]:
        """Those that have had feedback of any kind."""
        hashes = [self._keys.inference(name) for name in inference_ids]
        flags = read_each(self._client, self._keys, "HEXISTS", hashes, "rewarded")
        return [name for name, is_rewarded in zip(inference_ids, flags, strict=True) if is_rewarded]

    def late_words(self, rewards: Sequence[tuple[str, Reward]]) -> list[LateWord]:
        """The targets of these rewards that wait in no open unit, and have been told something new."""
        targets = {target_key(self._keys, reward): reward.inference_id for _, reward in rewards}
        names = ("closed", "revised", "correctable", "rewarded", "unit", "entry")
        found = read_each(self._client, self._keys, "HMGET", list(targets), *names)
        words = []
        for key, (closed, revised, correctable, rewarded, unit, entry) in zip(targets, found, strict=True):
            if not revised and not (correctable and rewarded):
                continue
            pointer = (unit or b"").decode()
            if pointer.startswith(CLOSED) or not self._unit_at(key):
                words.append(LateWord(key, targets[key], (entry or b"").decode(), pointer, bool(closed)))
        return words

    def reopen(self, word: LateWord) -> bool:
        """The closed unit that was kept for it. False if that is gone, or its records are."""
        unit = self._unit_at(word.key)
        if not unit:
            return False
        oldest = min((header.entry for header in self._members[unit]), key=entry_position)
        if not entries_at(self._client, self._keys.records, [oldest]):
            return False
        self._change.add("PERSIST", self._keys.unit(unit))
        self._make_due(unit, entry_time_ms(oldest))
        return True

    def record_of(self, word: LateWord) -> Record | None:
        entries = entries_at(self._client, self._keys.records, [word.entry] if word.entry else [])
        records = (record for _, fields in entries for record in readable_records(fields.get(b"batch")))
        return next((record for record in records if record.id == word.inference_id), None)

    def count_too_late(self, word: LateWord) -> None:
        """It lay in a spool for longer than its record was kept."""
        counted, rewarded = self._client.hmget(word.key, "counted", "rewarded")
        if counted and counted == rewarded:  # else it only changed a reward, which stays accepted
            self._change.add("HINCRBY", self._keys.counts, "rewards:accepted", -1)
        self._change.add("HINCRBY", self._keys.counts, "rewards:too_late", 1)
        self._change.add("HDEL", word.key, "revised", "revisable", "corrected", "counted")
        self._change.add("PEXPIRE", word.key, lifetime_ms(self._config))

    def end_revisions(self, episode_id: str) -> None:
        """Its id is in use again, so a further reward may be meant for the later turns."""
        self._change.add("HDEL", self._keys.episode(episode_id), "revisable")

    def add(self, unit: str, inference_id: str, header: Header) -> None:
        """The unit is due for a look at once, and keeps the record in the log while it is open."""
        self._members.setdefault(unit, []).append(header)
        self._point(self._keys.inference(inference_id), unit)
        self._change.add("HSET", self._keys.unit(unit), inference_id, encode(header))
        self._make_due(unit, entry_time_ms(header.entry))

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

    def await_feedback(self, inference_id: str, header: Header) -> None:
        """Let servers take feedback on a greedy answer throughout its window."""
        self._change.add("HSET", self._keys.inference(inference_id), "correctable", len(header.drop_reasons))
        logged_ms = entry_time_ms(header.entry)
        until_ms = logged_ms + window_ms(self._config.rewards) + grace_ms(self._config.rewards)
        hold_records(self._change, self._keys, self._config, logged_ms, until_ms)

    def release_holds(self, entries: list[str]) -> None:
        """Servers hold the records that these rewards correct or revise, until the join has seen them."""
        self._change.add_many("ZREM", self._keys.holds, [CORRECTION_HOLD + entry for entry in entries])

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

    def _make_due(self, unit: str, logged_ms: int) -> None:
        self._change.add("ZADD", self._keys.due, "LT", logged_ms, UNIT + unit)
        self._change.add("ZADD", self._keys.holds, "LT", logged_ms, unit)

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
