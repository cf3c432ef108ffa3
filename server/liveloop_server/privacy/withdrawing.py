"""Taking what is deleted out of an instance's `ready` stream and its open episodes, under its lock."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from liveloop_core.log import step_rows
from liveloop_core.log.ledger import DELETED
from liveloop_core.log.outcomes import Outcomes
from liveloop_core.privacy.fence import WITHDRAWALS, DeletionLock
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Cursor, entries_at, salvage
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadyGroup
from liveloop_proto.v1.record_pb2 import ControlInput
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.policy import Policy


class Withdrawing:
    """It follows the stream from outside the lock, so that the lock is held only for what is new."""

    def __init__(self, policy: Policy, ids: Collection[str], episode: str | None = None) -> None:
        self.keys, self._policy, self._client = Keys(policy.name), policy, policy.client
        self._ids, self._episode, self._ready = ids, episode, Cursor(policy.client, self.keys.ready)
        self._entries: dict[str, set[str]] = defaultdict(set)  # by inference, or by the episode of segments
        self._has_withdrawn = False

    def commit(self, build: Callable[[Change], None]) -> None:
        """One atomic write. It voids any update under way if it withdraws what that may have taken."""
        lock = DeletionLock(self._client, self._policy.name)

        def transition(release: Release, change: Change) -> Release:
            self._has_withdrawn = False
            self._catch_up()
            build(change)
            if self._has_withdrawn and not self._policy.stages:
                change.add("HINCRBY", self.keys.counts, WITHDRAWALS, 1)
                release.rewinds += 1
            lock.spend_on(change)
            return release

        self._catch_up()
        with lock.held():
            self._policy.registry.decide(transition)

    def choices(self, change: Change, ids: set[str]) -> None:
        """What is left of a group goes to the end of the stream."""
        for group in self._take(change, ids):
            left = [choice for choice in group.choices if choice.inference_id not in ids]
            change.add("HINCRBY", self.keys.counts, "ready", len(left) - len(group.choices))
            if left:
                records = [record for record in group.records if record.id not in ids]
                rest = ReadyGroup(format=group.format, unit=group.unit, choices=left, records=records)
                change.add("XADD", self.keys.ready, "*", "group", rest.SerializeToString())
            else:
                change.add("ZREM", self.keys.holds, group.unit)

    def steps(self, change: Change, episode: str) -> list[int]:
        """Returns the attempts of those that waited."""
        keys, waiting = self.keys, []
        for group in self._take(change, [episode]):
            change.add("HINCRBY", keys.counts, "ready", -group.segment.steps)
            with suppress(ValueError, TypeError):  # damaged rows go all the same
                rows = _rows(group.segment.columns, group.segment.rows)
                is_credited = ~rows["deterministic"][:-1] & ~rows["overridden"][1:]
                waiting += rows["attempt"][:-1][is_credited].tolist()
        state = salvage(OpenEpisode, self._client.hget(keys.open, episode))
        with suppress(ValueError, TypeError):
            shelved = self._client.get(keys.shelf(episode)) or b""
            rows = _rows(state.columns, shelved + state.segment_rows + state.loose_rows)
            is_settled = rows["deterministic"] | rows["terminated"] | rows["truncated"]
            waiting += rows["attempt"][~is_settled].tolist()
        change.add("HDEL", keys.open, episode)
        change.add("ZREM", keys.silent, episode)
        change.add("DEL", keys.shelf(episode))
        (outcomes := Outcomes()).settle(waiting, DELETED)
        outcomes.enter(change, keys)
        return waiting

    def _take(self, change: Change, names: Iterable[str]) -> list[ReadyGroup]:
        known = {entry for name in names for entry in self._entries.get(name, ())}
        found = entries_at(self._client, self.keys.ready, list(known))
        change.add_many("XDEL", self.keys.ready, [entry for entry, _ in found])
        self._has_withdrawn |= bool(found)
        return [salvage(ReadyGroup, fields.get(b"group")) for _, fields in found]

    def _catch_up(self) -> None:
        for entry, fields in self._ready:
            group = salvage(ReadyGroup, fields.get(b"group"))
            if group.segment.episode_id == self._episode:
                self._entries[group.segment.episode_id].add(entry)
            for choice in group.choices:
                if choice.inference_id in self._ids:
                    self._entries[choice.inference_id].add(entry)


def _rows(columns: bytes, data: bytes) -> step_rows.Steps:
    return step_rows.unpack(ControlInput(columns=salvage(ControlInput, columns).columns, rows=data))
