"""Units that are due for a look: reading each with its rewards, and then putting it off or closing it."""

from dataclasses import dataclass, field

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode
from liveloop_core.log.dead_letters import UNREADABLE, add_dead_letter
from liveloop_core.log.finality import Turn, turn_order
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ledger import HOLD, ORPHAN, UNIT, enter_fate, lifetime_ms, withdraw_greedy
from liveloop_core.log.outcomes import INVALID
from liveloop_core.log.ready import enqueue
from liveloop_core.log.slots import Slots
from liveloop_core.redis.connection import entry_position, entry_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Fields
from liveloop_core.redis.transaction import Change, read_hashes
from liveloop_proto.v1.ledger_pb2 import Header, ReadyChoice, ReadyGroup


@dataclass(slots=True)
class JoinedTurn(Turn):
    id: str
    header: Header
    snapshot: Fields  # of its hash, which closing expects to be unchanged


@dataclass(slots=True)
class JoinedEpisode:
    """An inference that names no episode is one with an empty id, and no slots."""

    id: str
    slots: Slots | None
    snapshot: Fields
    turns: list[JoinedTurn] = field(default_factory=list)  # in order


@dataclass
class Settlement:
    """What becomes of a unit's choices."""

    ready: list[ReadyChoice] = field(default_factory=list)
    dropped: list[tuple[str, int, str]] = field(default_factory=list)  # inference, index, fate


@dataclass
class Due:
    units: dict[str, list[JoinedEpisode]]  # without the turns whose headers cannot be read
    repairs: list[Change]  # they set those headers aside, and go before any change to their units
    expiries: list[Change]  # of rewards whose record never came, and of holds on the log


class DueUnits:
    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._client = lease.client
        self._keys = lease.keys
        self._config = config

    def read(self, now_ms: int, limit: int) -> Due:
        found = self._client.zrangebyscore(self._keys.due, "-inf", now_ms, 0, limit)
        members = [member.decode() for member in found]
        names = [member.removeprefix(UNIT) for member in members if member.startswith(UNIT)]
        headers, repairs = self._read_headers(names, now_ms)
        units = self._with_rewards(headers)
        expiries = [self._count_orphan(member) for member in members if member.startswith(ORPHAN)]
        expiries += [self._release_hold(member) for member in members if member.startswith(HOLD)]
        return Due(units, repairs, expiries)

    def put_off(self, unit: str, until_ms: int) -> Change:
        return Change(commands=[("ZADD", self._keys.due, until_ms, UNIT + unit)])

    def close(self, unit: str, episodes: list[JoinedEpisode], settlement: Settlement, now_ms: int) -> Change:
        """A reward accepted since the read voids the change, and the unit, still due, is read again."""
        keys = self._keys
        change = Change()
        change.add("ZREM", keys.due, UNIT + unit)
        change.add("DEL", keys.unit(unit))
        queued = {choice.inference_id for choice in settlement.ready}
        for episode in episodes:
            if episode.snapshot.get(b"unit") == unit.encode():  # a long one goes on in another unit
                self._refuse_rewards(change, keys.episode(episode.id), episode.snapshot, now_ms)
                self._expire(change, keys.episode(episode.id))
            for turn in episode.turns:
                self._refuse_rewards(change, keys.inference(turn.id), turn.snapshot, now_ms)
                if turn.id not in queued:
                    self._expire(change, keys.inference(turn.id))
        for inference_id, index, fate in settlement.dropped:
            enter_fate(change, keys, inference_id, index, fate)
        if settlement.ready:
            self._enqueue(change, unit, episodes, settlement.ready)
        else:
            change.add("ZREM", keys.holds, unit)
        return change

    def _read_headers(
        self, units: list[str], now_ms: int
    ) -> tuple[dict[str, dict[str, Header]], list[Change]]:
        """By unit and inference; and what sets aside those that cannot be read."""
        headers: dict[str, dict[str, Header]] = {unit: {} for unit in units}
        repairs = []
        for unit, members in self._hashes({unit: self._keys.unit(unit) for unit in units}).items():
            for name, data in members.items():
                try:
                    header = decode(Header, data)
                    entry_position(header.entry)  # raises unless it names an entry
                    headers[unit][name.decode()] = header
                except (*UNREADABLE, ValueError) as error:
                    repairs.append(self._dead_letter(unit, name.decode(), data, error, now_ms))
        return headers, repairs

    def _with_rewards(self, units: dict[str, dict[str, Header]]) -> dict[str, list[JoinedEpisode]]:
        headers = {name: header for members in units.values() for name, header in members.items()}
        inferences = self._hashes({name: self._keys.inference(name) for name in headers})
        episode_ids = {header.context.episode_id for header in headers.values()} - {""}
        episodes = self._hashes({name: self._keys.episode(name) for name in episode_ids})
        joined = {}
        for unit, members in units.items():
            turns = [self._turn(name, header, inferences[name]) for name, header in members.items()]
            joined[unit] = self._arrange(turns, episodes)
        return joined

    def _turn(self, inference_id: str, header: Header, fields: Fields) -> JoinedTurn:
        context = header.context
        return JoinedTurn(
            order=turn_order(context.step, header.created_ms, header.entry),
            logged_ms=entry_time_ms(header.entry),
            ends_episode=bool(context.episode_end),
            passed_over=[bool(reason) for reason in header.drop_reasons],
            slots=self._slots(fields, len(header.drop_reasons)),
            id=inference_id,
            header=header,
            snapshot=fields,
        )

    def _arrange(self, turns: list[JoinedTurn], hashes: dict[str, Fields]) -> list[JoinedEpisode]:
        """In the order of their first turns."""
        episodes = []
        named: dict[str, JoinedEpisode] = {}
        for turn in sorted(turns, key=lambda turn: turn.order):
            name = turn.header.context.episode_id
            if not name:
                episodes.append(JoinedEpisode("", None, {}, [turn]))
            elif name in named:
                named[name].turns.append(turn)
            else:
                named[name] = JoinedEpisode(name, self._slots(hashes[name], 1), hashes[name], [turn])
                episodes.append(named[name])
        return episodes

    def _slots(self, fields: Fields, choices: int) -> Slots:
        slots = Slots.silent(choices)
        slots.read(fields, self._config.rewards)
        return slots

    def _hashes(self, keys: dict[str, str]) -> dict[str, Fields]:
        return dict(zip(keys, read_hashes(self._client, self._keys, list(keys.values())), strict=True))

    def _dead_letter(
        self, unit: str, inference_id: str, data: bytes, error: Exception, now_ms: int
    ) -> Change:
        key = self._keys.inference(inference_id)
        change = Change()
        add_dead_letter(change, self._keys, "header", inference_id, error, data)
        change.add("HDEL", self._keys.unit(unit), inference_id)
        parsed = InferenceId.parse(inference_id)  # the id, too, tells the number of choices
        fields = self._client.hgetall(key)
        for index in range(parsed.choices if parsed and fields else 0):
            if b"fate:%d" % index not in fields:
                enter_fate(change, self._keys, inference_id, index, INVALID)
        change.add("HSET", key, "closed", now_ms)
        self._expire(change, key)
        return change

    def _refuse_rewards(self, change: Change, key: str, snapshot: Fields, now_ms: int) -> None:
        change.expect(key, "rewarded", snapshot.get(b"rewarded"))
        change.add("HSET", key, "closed", now_ms)
        if b"corrected" in snapshot:
            change.add("HDEL", key, "corrected")

    def _enqueue(
        self, change: Change, unit: str, episodes: list[JoinedEpisode], choices: list[ReadyChoice]
    ) -> None:
        turns = {turn.id: turn for episode in episodes for turn in episode.turns}
        for choice in choices:
            key = self._keys.inference(choice.inference_id)
            if choice.HasField("reward"):
                change.add("HSET", key, f"reward:{choice.index}", repr(choice.reward))
            elif turns[choice.inference_id].passed_over[choice.index]:  # greedy, and corrected
                withdraw_greedy(change, self._keys, choice.inference_id, choice.index)
                change.add("HDEL", key, "correctable")
        enqueue(change, self._keys, [ReadyGroup(unit=unit, choices=choices)])

    def _count_orphan(self, member: str) -> Change:
        key = member.removeprefix(ORPHAN)
        change = Change()
        change.add("ZREM", self._keys.due, member)
        if not any(self._client.hmget(key, "unit", "entry")):  # else its record has come since
            change.add("HINCRBY", self._keys.counts, "rewards:orphan", 1)
            self._expire(change, key)
        return change

    def _release_hold(self, member: str) -> Change:
        return Change(commands=[("ZREM", self._keys.due, member), ("ZREM", self._keys.holds, member)])

    def _expire(self, change: Change, key: str) -> None:
        change.add("PEXPIRE", key, lifetime_ms(self._config))
