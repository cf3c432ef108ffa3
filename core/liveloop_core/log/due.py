"""Units that are due for a look: reading each with its rewards, and then putting it off or closing it."""

from dataclasses import dataclass, field

from liveloop_core.archive.pending import CHANGED, queue_examples
from liveloop_core.archive.unbatched import masked_examples, revised_examples, unshown_examples
from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode, encode
from liveloop_core.log.dead_letters import UNREADABLE, add_dead_letter
from liveloop_core.log.fates import GREEDY, INVALID
from liveloop_core.log.finality import Turn, turn_order, window_end
from liveloop_core.log.ids import CLOSED, InferenceId
from liveloop_core.log.ledger import (
    HOLD,
    ORPHAN,
    REVISED,
    UNIT,
    Ledger,
    enter_fate,
    lifetime_ms,
    withdraw_fate,
)
from liveloop_core.log.ready import QueuedGroups, enqueue
from liveloop_core.log.revisions import Revision, Word, grace_ms, hold_records
from liveloop_core.log.slots import Slots, is_unread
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

    def was_delivered(self, index: int) -> bool:
        """Wholly, as far as the servers know. Otherwise its user's silence says nothing of it."""
        return index not in self.header.cut_short and not is_unread(self.snapshot, index)

    @property
    def is_queued(self) -> bool:
        """Once it has closed."""
        return any(b"fate:%d" % index not in self.snapshot for index in range(len(self.passed_over)))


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
        self._queued = QueuedGroups(lease)
        self._ledger = Ledger(lease.client, lease.instance)

    def read(self, now_ms: int, limit: int) -> Due:
        found = self._client.zrangebyscore(self._keys.due, "-inf", now_ms, 0, limit)
        members = [member.decode() for member in found]
        names = [member.removeprefix(UNIT) for member in members if member.startswith(UNIT)]
        headers, repairs = self._read_headers(names, now_ms)
        units = self._with_rewards(headers)
        expiries = [self._count_orphan(member) for member in members if member.startswith(ORPHAN)]
        expiries += [self._release_hold(member) for member in members if member.startswith(HOLD)]
        return Due(units, repairs, expiries)

    def oldest(self, limit: int, now_ms: int) -> Due:
        """The units that are due first, however long that is yet."""
        names: list[str] = []
        start = 0
        while len(names) < limit and (found := self._client.zrange(self._keys.due, start, start + limit - 1)):
            members = (member.decode() for member in found)
            names += [member.removeprefix(UNIT) for member in members if member.startswith(UNIT)]
            start += limit
        headers, repairs = self._read_headers(names[:limit], now_ms)
        return Due(self._with_rewards(headers), repairs, [])

    def put_off(self, unit: str, until_ms: int) -> Change:
        return Change(commands=[("ZADD", self._keys.due, until_ms, UNIT + unit)])

    def mask_unshown(self, change: Change, episodes: list[JoinedEpisode]) -> None:
        """Safe to repeat. A silent list stays open, and its row must not wait for the window's end."""
        turns = (turn for episode in episodes for turn in episode.turns)
        queue_examples(change, self._keys, self._config, masked_examples(self._ledger, turns), CHANGED)

    def close(self, unit: str, episodes: list[JoinedEpisode], settlement: Settlement, now_ms: int) -> Change:
        """A reward accepted since the read voids the change, and the unit, still due, is read again."""
        keys = self._keys
        change = self._put_away(unit, episodes, {choice.inference_id for choice in settlement.ready}, now_ms)
        turns = {turn.id: turn for episode in episodes for turn in episode.turns}
        oldest_ms = _oldest_ms(episodes)
        for episode in episodes:
            revisable = f"{window_end(episode.turns, self._config.rewards)} {oldest_ms}"
            for key in self._snapshots(unit, episode):
                change.add("HSET", key, "closed", now_ms, "revisable", revisable)
                change.add("HDEL", key, "correctable")
        settled = [(inference_id, index) for inference_id, index, _ in settlement.dropped]
        settled += [(choice.inference_id, choice.index) for choice in settlement.ready]
        for inference_id, index in settled:
            if turns[inference_id].snapshot.get(b"fate:%d" % index) == GREEDY.encode():  # until its feedback
                withdraw_fate(change, keys, inference_id, index, GREEDY)
        for inference_id, index, fate in settlement.dropped:
            enter_fate(change, keys, inference_id, index, fate)
        for choice in settlement.ready:
            Word.of(choice).write(change, keys.inference(choice.inference_id), choice.index)
        queue_examples(
            change, keys, self._config, unshown_examples(self._ledger, turns, settlement.dropped), CHANGED
        )
        self.mask_unshown(change, episodes)  # again, in case its row was still on its way
        if settlement.ready:
            enqueue(change, keys, [ReadyGroup(unit=unit, choices=settlement.ready)])
        else:
            change.add("ZREM", keys.holds, unit)
        return change

    def revise(
        self, unit: str, episodes: list[JoinedEpisode], revision: Revision, now_ms: int
    ) -> Change | None:
        """Close it once more. None while the trainer has taken its group, whose fate must be known first."""
        keys = self._keys
        turns = [turn for episode in episodes for turn in episode.turns]
        if revision.moves:
            queued = {choice.inference_id for choice in revision.ready}
        else:
            queued = {turn.id for turn in turns if turn.is_queued}
        change = self._put_away(unit, episodes, queued, now_ms)
        change.add("ZREM", keys.holds, unit)
        if not self._queued.withdraw(change, revision.queued_ids):
            return None
        for standing, word, fate in revision.moves:
            standing.move(change, keys, word, fate)
        queue_examples(change, keys, self._config, revised_examples(self._ledger, turns, revision), CHANGED)
        if not revision.ready:
            return change
        # A group that is replaced in the queue has not been trained on, so its successor keeps its number.
        number = times_queued_again(episodes) + (0 if revision.queued_ids else 1)
        for turn in turns:
            change.add("HSET", keys.inference(turn.id), "revision", number)
        for inference_id in queued:
            change.add("PERSIST", keys.inference(inference_id))
        group = ReadyGroup(unit=f"{unit}:queued", choices=revision.ready, revision=number)
        change.add("ZADD", keys.holds, _oldest_ms(episodes), group.unit)
        enqueue(change, keys, [group])
        return change

    def _put_away(self, unit: str, episodes: list[JoinedEpisode], queued: set[str], now_ms: int) -> Change:
        """What ends any closing. All that a revision needs is kept for the rest of the window."""
        keys = self._keys
        change = Change()
        change.add("ZREM", keys.due, UNIT + unit)
        change.add("DEL", keys.unit(unit))
        turns = [turn for episode in episodes for turn in episode.turns]
        if not turns:
            return change
        # A unit that closes late may have waited out an outage, whose rewards are still in a spool.
        until_ms = max(window_end(turns, self._config.rewards), now_ms) + grace_ms(self._config.rewards)
        kept_ms = hold_records(change, keys, self._config, _oldest_ms(episodes), until_ms)

        name = unit.removeprefix(CLOSED)
        if any(turn.header.context.episode_id or turn.header.context.group_id for turn in turns):
            name = CLOSED + name
            for turn in turns:
                change.add("HSET", keys.unit(name), turn.id, encode(_without_user(turn.header)))
            # A deletion finds it only by its records, and those are swept once their hashes have expired.
            change.add("PEXPIREAT", keys.unit(name), min(kept_ms, now_ms + lifetime_ms(self._config)))

        lasting = {keys.inference(inference_id) for inference_id in queued}
        for episode in episodes:
            for key, snapshot in self._snapshots(unit, episode).items():
                change.expect(key, "rewarded", snapshot.get(b"rewarded"))
                change.add("HDEL", key, "corrected", REVISED)
                if name != unit:
                    change.add("HSET", key, "unit", name)
                if key not in lasting:
                    self._expire(change, key)
        return change

    def _snapshots(self, unit: str, episode: JoinedEpisode) -> dict[str, Fields]:
        """By key, of the hashes that close with the unit."""
        snapshots = {self._keys.inference(turn.id): turn.snapshot for turn in episode.turns}
        if episode.snapshot.get(b"unit") == unit.encode():  # a long one goes on in another unit
            snapshots[self._keys.episode(episode.id)] = episode.snapshot
        return snapshots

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
            passed_over=[
                bool(reason) and index not in header.rewardable
                for index, reason in enumerate(header.drop_reasons)
            ],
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


def times_queued_again(episodes: list[JoinedEpisode]) -> int:
    """Each time, a batch had used up all that the unit had in the queue."""
    counts = (int(turn.snapshot.get(b"revision", 0)) for episode in episodes for turn in episode.turns)
    return max(counts, default=0)


def _oldest_ms(episodes: list[JoinedEpisode]) -> int:
    return min((turn.logged_ms for episode in episodes for turn in episode.turns), default=0)


def _without_user(header: Header) -> Header:
    kept = Header()
    kept.CopyFrom(header)
    kept.context.ClearField("user")
    kept.context.ClearField("user_alias")
    return kept
