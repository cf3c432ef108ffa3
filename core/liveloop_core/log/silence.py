"""Finding the answers that got no feedback, for a policy whose rewards are all one value.

They are read from the log as they lie, and are neither closed nor given a fate. `batching/silence.py` in the
trainer decides when they are wanted, and how many.
"""

import random
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from liveloop_core.config import PolicyConfig, RewardsConfig
from liveloop_core.formats import decode, encode
from liveloop_core.log.comparisons import is_comparison
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.log.records import has_gradient, is_cut_short, readable_records
from liveloop_core.log.slots import Feedback, is_told, is_unread
from liveloop_core.privacy.fence import Guards, fenced
from liveloop_core.redis.connection import Redis, entry_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Cursor, Entry, Fields, salvage
from liveloop_core.redis.transaction import Change, read_each, read_hashes
from liveloop_proto.v1.ledger_pb2 import Header, ReadyChoice, Silence
from liveloop_proto.v1.record_pb2 import Record

LEAST_AGE_MS = 1000  # of a silent answer, however quick the feedback is: one client may have stalled

# The fields of the `silence` hash. The second is what the first becomes when the batch in hand is committed.
_COMMITTED = "state"
_DRAWN = "drawn"

# A stream can be entered by time but not by rank, and a time that is drawn at random favours quiet spells. So
# one entry in so many is a milestone, and the stretches between milestones are drawn by their rank.
_ENTRIES_PER_STRETCH = 16
_LONGEST_STRETCH = 256
_STRETCHES_PER_READ = 8


class Logged(NamedTuple):
    """A choice that reached its user, and was either rewarded or told nothing at all."""

    entry: str
    record: Record
    choice: int
    is_rated: bool
    drawn_by: int | None  # the number of the batch that has taken it as silent
    unshown: frozenset[int] = frozenset()  # positions of a ranked list


def may_infer_silence(config: RewardsConfig) -> bool:
    """Not where the config says what it is worth, nor where it would be a grader that has failed."""
    return config.missing == "drop" and not config.graders


def read_silence(client: Redis, keys: Keys, config: RewardsConfig) -> Silence:
    """As the last batch left it. Blank under a config that infers none."""
    stored = client.hget(keys.silence, _COMMITTED) if may_infer_silence(config) else None
    return decode(Silence, stored or b"")


def as_inferred(config: RewardsConfig, silence: Silence) -> RewardsConfig:
    """For judging versions. Rewards that are all one value would show none to be worse than another."""
    return config.model_copy(update={"missing": silence.reward}) if silence.HasField("reward") else config


def kind_of(record: Record, choice: int) -> int:
    """Nobody could rate a batch job, or an evaluation at temperature 0, so its silence says nothing."""
    is_greedy = any(output.deterministic for output in record.outputs[choice : choice + 1])
    return zlib.crc32(f"{is_greedy} {record.context.task}".encode())


def add_milestones(change: Change, keys: Keys, entries: Iterable[str]) -> None:
    chosen = {entry_time_ms(own) for own in entries if zlib.crc32(own.encode()) % _ENTRIES_PER_STRETCH == 0}
    change.add_many("ZADD", keys.milestones, [part for time_ms in chosen for part in (time_ms, time_ms)])


def trim_milestones(change: Change, keys: Keys, config: PolicyConfig, now_ms: int) -> None:
    change.add("ZREMRANGEBYSCORE", keys.milestones, "-inf", now_ms - lifetime_ms(config))


def withdraw_drawn(client: Redis, keys: Keys, change: Change, ids: set[str]) -> bool:
    """For a deletion. Says whether the batch in hand has drawn any of these, and so must be formed again."""
    drawn = salvage(Silence, client.hget(keys.silence, _DRAWN))
    if ids.isdisjoint(choice.inference_id for choice in drawn.choices):
        return False
    change.add("HDEL", keys.silence, _DRAWN)
    return True


class SilenceLog:
    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._lease = lease
        self._client = lease.client
        self._keys = lease.keys
        self._config = config.rewards

    def committed(self) -> Silence:
        return read_silence(self._client, self._keys, self._config)

    def drawn(self) -> Silence:
        """Blank unless a batch that is not committed yet has drawn some answers."""
        return decode(Silence, self._client.hget(self._keys.silence, _DRAWN) or b"")

    def keep_drawn(self, drawn: Silence, fence: Guards) -> bool:
        """Mark its answers as taken. False if a deletion has come since `fence`."""
        change = Change()
        change.add("HSET", self._keys.silence, _DRAWN, encode(drawn))
        marks = [self._mark(choice, drawn.batches) for choice in drawn.choices]
        is_kept, *_ = self._lease.apply(*fenced(fence, change, *marks))
        return is_kept

    def commit(self, change: Change, drawn: Silence) -> None:
        state = Silence()
        state.CopyFrom(drawn)
        state.ClearField("choices")
        state.ClearField("entries")
        change.add("HSET", self._keys.silence, _COMMITTED, encode(state))
        change.add("HDEL", self._keys.silence, _DRAWN)

    def rewarded_ms(self, records: Sequence[Record]) -> list[int]:
        """When each last had feedback, or its episode had, or another of these that is of its episode."""
        keys = self._keys
        owners = [
            keys.episode(own.context.episode_id) if own.context.episode_id else keys.inference(own.id)
            for own in records
        ]
        hashes = [keys.inference(record.id) for record in records]
        names = list({*owners, *hashes})
        stamps = read_each(self._client, keys, "HGET", names, "rewarded")
        times = {name: entry_time_ms((own or b"0").decode()) for name, own in zip(names, stamps, strict=True)}
        for owner, own in zip(owners, hashes, strict=True):
            times[owner] = max(times[owner], times[own])
        return [times[owner] for owner in owners]

    def has_feedback_since(self, time_ms: int) -> bool:
        return bool(self._client.xrange(self._keys.rewards, time_ms, count=1))

    def sample(self, first_ms: int, last_ms: int, entries: int, chance: random.Random) -> Iterator[Logged]:
        """From about so many of the entries that were logged in this period, each as likely as another."""
        stretches = self._stretches(first_ms, last_ms, entries // _ENTRIES_PER_STRETCH, chance)
        heard: dict[str, bool] = {}
        for start in range(0, len(stretches), _STRETCHES_PER_READ):
            pipeline = self._client.pipeline(transaction=False)
            for first, last in stretches[start : start + _STRETCHES_PER_READ]:
                pipeline.xrange(self._keys.records, first, last, _LONGEST_STRETCH)
            found = [(entry.decode(), fields) for own in pipeline.execute() for entry, fields in own]
            yield from self._logged(found, heard)

    def in_order(self, first_ms: int, last_ms: int, most: int) -> tuple[list[Logged], int]:
        """All from the start of this period, until there are about so many; and where the rest begins."""
        found: list[Logged] = []
        heard: dict[str, bool] = {}
        for page in Cursor(self._client, self._keys.records, str(first_ms)).pages():
            entries = [(entry, fields) for entry, fields in page if entry_time_ms(entry) <= last_ms]
            found += self._logged(entries, heard)
            if len(entries) < len(page):
                break
            if len(found) >= most:  # those of one millisecond stay together
                last_ms = entry_time_ms(page[-1][0])
        return found, max(first_ms, last_ms + 1)

    def _logged(self, entries: Iterable[Entry], heard: dict[str, bool]) -> Iterator[Logged]:
        logged = [
            (entry, record)
            for entry, fields in entries
            for record in readable_records(fields.get(b"batch"))
            if record.outputs and not is_comparison(record)
        ]
        hashes = read_hashes(self._client, self._keys, [self._keys.inference(own.id) for _, own in logged])
        for (entry, record), fields in zip(logged, hashes, strict=True):
            yield from self._choices(entry, record, fields, heard)

    def _stretches(self, first_ms: int, last_ms: int, most: int, chance: random.Random) -> list[list[int]]:
        """Each one's first and last millisecond."""
        key = self._keys.milestones
        pipeline = self._client.pipeline(transaction=False)
        before, inside = pipeline.zcount(key, "-inf", first_ms).zcount(key, f"({first_ms}", last_ms).execute()
        numbers = sorted(chance.sample(range(inside + 1), min(most, inside + 1)))
        # Stretch n lies between the period's milestones n and n + 1, where the first and last are its ends.
        needed = sorted({own for number in numbers for own in (number, number + 1) if 0 < own <= inside})
        for number in needed:
            pipeline.zrange(key, before + number - 1, before + number - 1)
        # The join may have trimmed some meanwhile, so that ranks have moved.
        found = (int(own[0]) if own else last_ms + 1 for own in pipeline.execute())
        edges = {0: first_ms, inside + 1: last_ms + 1} | dict(zip(needed, found, strict=True))
        return [[edges[number], min(edges[number + 1] - 1, last_ms)] for number in numbers]

    def _choices(
        self, entry: str, record: Record, fields: Fields, heard: dict[str, bool]
    ) -> Iterator[Logged]:
        if b"entry" not in fields:  # it is forgotten, and so is any feedback that it had
            return
        for index, output in enumerate(record.outputs):
            if not has_gradient(record, output):
                continue
            told = Feedback.read(fields, index, self._config).without_teacher()
            was_seen = output.delivered and not is_cut_short(output) and not is_unread(fields, index)
            if told.discarded:
                continue
            if told.values or b"reward:%d" % index in fields:
                yield Logged(entry, record, index, True, None)
            elif told.is_silent and was_seen and not self._may_be_credited(record, fields, heard):
                mark = fields.get(b"silent:%d" % index)
                yield Logged(entry, record, index, False, int(mark) if mark else None, told.unshown)

    def _may_be_credited(self, record: Record, fields: Fields, heard: dict[str, bool]) -> bool:
        """Whether it is a turn that may answer for a reward that was sent for another, or for its episode."""
        episode = record.context.episode_id
        if not episode:
            return False
        if self._client.hexists(self._keys.episode(episode), "rewarded"):
            return True
        if b"closed" in fields or b"unit" not in fields:  # then it would have its reward
            return False
        if episode not in heard:
            members = self._client.hgetall(self._keys.unit(fields[b"unit"].decode()))
            turns = [
                self._keys.inference(name.decode())
                for name, header in members.items()
                if salvage(Header, header).context.episode_id == episode
            ]
            heard[episode] = any(map(is_told, read_each(self._client, self._keys, "HKEYS", turns)))
        return heard[episode]

    def _mark(self, choice: ReadyChoice, batch: int) -> Change:
        key = self._keys.inference(choice.inference_id)
        change = Change()
        change.expect(key, "entry", choice.entry.encode())  # or a hash that has expired would be made anew
        change.add("HSET", key, f"silent:{choice.index}", batch)
        return change
