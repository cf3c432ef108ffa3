"""Units whose time has come: closed, with their choices dropped or queued for a batch, or put off."""

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode, encode
from liveloop_core.log.dead_letters import UNREADABLE, set_aside
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ledger import HOLD, ORPHAN, UNIT, enter_fate, lifetime_ms, withdraw_greedy
from liveloop_core.log.outcomes import INVALID
from liveloop_core.redis.connection import Redis, entry_position
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, read_hashes
from liveloop_proto.v1.ledger_pb2 import Header, ReadyGroup
from liveloop_trainer.join.units import Episode, Fields, Turn, arrange, closes_at, settle

UNITS_PER_LOOK = 256


class Closing:
    def __init__(self, client: Redis, keys: Keys, config: PolicyConfig) -> None:
        self._client, self._keys, self._config = client, keys, config

    def changes(self, now_ms: int) -> list[Change]:
        """One change for each of the next few things that are due."""
        found = self._client.zrangebyscore(self._keys.due, "-inf", now_ms, 0, UNITS_PER_LOOK)
        due = [member.decode() for member in found]
        names = [member.removeprefix(UNIT) for member in due if member.startswith(UNIT)]
        faults: list[Change] = []
        units = self._read(names, faults, now_ms)
        return [
            *faults,
            *(self._look_at(unit, episodes, now_ms) for unit, episodes in units.items()),
            *(self._count_orphan(member) for member in due if member.startswith(ORPHAN)),
            *(self._release(member) for member in due if member.startswith(HOLD)),
        ]

    def _read(self, units: list[str], faults: list[Change], now_ms: int) -> dict[str, list[Episode]]:
        """Without the turns whose headers cannot be read, which `faults` set aside."""
        keys = self._keys
        stored = self._hashes({unit: keys.unit(unit) for unit in units})
        headers = {}
        for unit in units:
            for name, data in stored[unit].items():
                try:
                    headers[name.decode()] = header = decode(Header, data)
                    entry_position(header.entry)
                except (*UNREADABLE, ValueError) as error:
                    headers.pop(name.decode(), None)
                    faults.append(self._set_aside(unit, name.decode(), data, error, now_ms))
        inferences = self._hashes({name: keys.inference(name) for name in headers})
        episode_ids = {header.context.episode_id for header in headers.values()} - {""}
        episodes = self._hashes({name: keys.episode(name) for name in episode_ids})
        rewards = self._config.rewards
        turns = {
            name.encode(): Turn.read(name, own, inferences[name], rewards) for name, own in headers.items()
        }
        return {
            unit: arrange((turns[name] for name in stored[unit] if name in turns), episodes, rewards)
            for unit in units
        }

    def _set_aside(self, unit: str, inference_id: str, data: bytes, error: Exception, now_ms: int) -> Change:
        keys, change, parsed = self._keys, Change(), InferenceId.parse(inference_id)
        set_aside(change, keys, "header", inference_id, error, data)
        change.add("HDEL", keys.unit(unit), inference_id)
        fields = self._client.hgetall(key := keys.inference(inference_id))
        for index in range(parsed.choices if parsed and fields else 0):
            if b"fate:%d" % index not in fields:
                enter_fate(change, keys, inference_id, index, INVALID)
        change.add("HSET", key, "closed", now_ms)
        change.add("PEXPIRE", key, lifetime_ms(self._config))
        return change

    def _hashes(self, keys: dict[str, str]) -> dict[str, Fields]:
        return dict(zip(keys, read_hashes(self._client, self._keys, list(keys.values())), strict=True))

    def _look_at(self, unit: str, episodes: list[Episode], now_ms: int) -> Change:
        keys, change = self._keys, Change()
        if episodes and (final_ms := closes_at(episodes, self._config.rewards)) > now_ms:
            change.add("ZADD", keys.due, final_ms, UNIT + unit)
            return change
        change.add("ZREM", keys.due, UNIT + unit)
        change.add("DEL", keys.unit(unit))
        settlement = settle(episodes, self._config.rewards)
        unfinished = {choice.inference_id for choice in settlement.ready}
        for episode in episodes:
            if episode.fields.get(b"unit") == unit.encode():
                self._close(change, keys.episode(episode.id), episode.fields, now_ms, finished=True)
            for turn in episode.turns:
                self._close(change, keys.inference(turn.id), turn.fields, now_ms, turn.id not in unfinished)
        for inference_id, index, reason in settlement.dropped:
            enter_fate(change, keys, inference_id, index, reason)
        headers = {turn.id: turn.header for episode in episodes for turn in episode.turns}
        for choice in settlement.ready:
            key = keys.inference(choice.inference_id)
            if choice.HasField("reward"):
                change.add("HSET", key, f"reward:{choice.index}", repr(choice.reward))
            elif headers[choice.inference_id].drop_reasons[choice.index]:
                withdraw_greedy(change, keys, choice.inference_id, choice.index)
                change.add("HDEL", key, "correctable")
        if settlement.ready:
            change.add(
                "XADD", keys.ready, "*", "group", encode(ReadyGroup(unit=unit, choices=settlement.ready))
            )
            change.add("HINCRBY", keys.counts, "ready", len(settlement.ready))
        else:
            change.add("ZREM", keys.holds, unit)
        return change

    def _close(self, change: Change, key: str, fields: Fields, now_ms: int, finished: bool) -> None:
        # A reward accepted since the read voids the change, and the unit, still due, is read again.
        change.expect(key, "rewarded", fields.get(b"rewarded"))
        change.add("HSET", key, "closed", now_ms)
        if b"corrected" in fields:
            change.add("HDEL", key, "corrected")
        if finished:
            change.add("PEXPIRE", key, lifetime_ms(self._config))

    def _release(self, member: str) -> Change:
        return Change(commands=[("ZREM", self._keys.due, member), ("ZREM", self._keys.holds, member)])

    def _count_orphan(self, member: str) -> Change:
        key, change = member.removeprefix(ORPHAN), Change()
        change.add("ZREM", self._keys.due, member)
        if not any(self._client.hmget(key, "unit", "entry")):
            change.add("HINCRBY", self._keys.counts, "rewards:orphan", 1)
            change.add("PEXPIRE", key, lifetime_ms(self._config))
        return change
