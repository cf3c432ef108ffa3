"""Feeding a cohort from the log, with no help from the trainer. Its tally is kept in Redis. Blocks."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode
from liveloop_core.gates.canary.arms import CANARY
from liveloop_core.gates.canary.cohort import Cohort
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.log.dead_letters import UNREADABLE
from liveloop_core.log.ledger import FIRST
from liveloop_core.log.records import readable_records
from liveloop_core.log.silence import as_inferred, read_silence
from liveloop_core.log.step_rows import step_rewards
from liveloop_core.log.steps import holds_steps, row_episodes
from liveloop_core.log.writer import target_key
from liveloop_core.redis.connection import Redis, entry_time_ms, server_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Assignment, Record
from liveloop_proto.v1.version_pb2 import Trial

_ENTRIES_PER_READ = 256
_BYTES_PER_READ = 16 << 20  # one entry of steps can hold 8 MiB

# Whether a request is in the treated arm or the other. None: in neither.
Sorting = Callable[[Assignment], bool | None]


def read_tally(client: Redis, instance: str, name: str) -> Tally | None:
    text = client.get(Keys(instance).experiment(name))
    return Tally.decode(text) if text else None


def read_trial_tally(client: Redis, instance: str, trial: Trial) -> Tally | None:
    """None while what is stored is an earlier canary's."""
    tally = read_tally(client, instance, CANARY)
    return tally if tally and (tally.number, tally.began_ms) == (trial.number, trial.canary_ms) else None


def begin_experiment(lease: Lease, name: str, tally: Tally) -> None:
    """In place of the last one of that name, whose units may then count again."""
    change = Change()
    change.add("UNLINK", lease.keys.counted(name))
    change.add("SET", lease.keys.experiment(name), tally.encode())
    lease.apply(change)


class Experiment:
    """Units that still wait are only in memory. The lease's next holder reads them from the log again."""

    def __init__(
        self, client: Redis, instance: str, name: str, config: PolicyConfig, tally: Tally, sorting: Sorting
    ) -> None:
        keys = Keys(instance)
        self.tally = tally
        self.is_behind = False
        self._client = client
        self._keys = keys
        self._name = name
        self._sorting = sorting
        self._rewards = config.rewards
        self._cohort = Cohort(keys, config.rewards, config.release.canary)
        # Slots are read when their record is, so only rewards from now on are news.
        self._cursors = {keys.records: tally.cursor, keys.rewards: str(server_time_ms(client, keys))}
        self._counts = dict.fromkeys(self._cursors, 2)  # of entries in the next read
        self._horizon_ms = tally.began_ms

    @property
    def seconds_read(self) -> float:
        """Of the log, since the experiment began."""
        return (self._horizon_ms - self.tally.began_ms) / 1000

    @property
    def seconds_counted(self) -> float:
        """Of traffic, whose units are all final."""
        waiting = self._cohort.waiting
        return (waiting[0].began_ms - self.tally.began_ms) / 1000 if waiting else self.seconds_read

    def look(self) -> Change:
        """Read on. The change stores the tally, and unless it is applied this object must not be used."""
        self._horizon_ms = server_time_ms(self._client, self._keys)
        self.is_behind = False
        silence = read_silence(self._client, self._keys, self._rewards)
        self._cohort.rewards = as_inferred(self._rewards, silence)
        rewards = self._read(self._keys.rewards, b"reward")
        batches = self._read(self._keys.records, b"batch")
        self._hear({*self._rewarded(rewards), *self._add_records(batches)})
        change = Change()
        tally = self.tally
        counted = []
        for unit, metrics in self._cohort.close(self._horizon_ms):
            tally.add(unit.is_treated, unit.began_ms, metrics)
            counted += [_digest(unit.key)] if unit.key else []
        waiting = self._cohort.waiting
        tally.cursor = waiting[0].entry if waiting else self._cursors[self._keys.records]
        # A new holder of the lease has yet to read again some of those that waited.
        tally.waiting = max(len(waiting), tally.waiting) if self.is_behind else len(waiting)
        change.add_many("SADD", self._keys.counted(self._name), counted)
        change.add("SET", self._keys.experiment(self._name), tally.encode())
        return change

    def _read(self, stream: str, field: bytes) -> list[tuple[str, bytes]]:
        """Behind on a stream, time stands where the stream does."""
        count = self._counts[stream]
        found = self._client.xrange(stream, self._cursors[stream], count=count)
        # What a deletion leaves of an entry comes again, and its steps must not count twice.
        entries = [(entry.decode(), b"" if FIRST in own else own.get(field, b"")) for entry, own in found]
        if entries:
            self._cursors[stream] = f"({entries[-1][0]}"
            fitting = _BYTES_PER_READ // max(1, *(len(data) for _, data in entries))
            self._counts[stream] = max(1, min(fitting, 4 * count, _ENTRIES_PER_READ))
        if len(entries) == count:
            self._horizon_ms = min(self._horizon_ms, entry_time_ms(entries[-1][0]))
            self.is_behind = True
        return entries

    def _rewarded(self, rewards: list[tuple[str, bytes]]) -> Iterator[str]:
        for _, data in rewards:
            with suppress(*UNREADABLE):
                target = target_key(self._keys, decode(Reward, data))
                if self._cohort.is_watching(target):
                    yield target

    def _add_records(self, batches: list[tuple[str, bytes]]) -> Iterator[str]:
        arrivals = [arrival for entry, data in batches for arrival in self._arrivals(entry, data)]
        counted = self._counted({key for _, record, _ in arrivals for key in self._units_in(record)})
        for entry, record, is_treated in arrivals:
            self.tally.repeats += sum(map(counted.__contains__, self._units_in(record))) if counted else 0
            if holds_steps(record):
                with suppress(ValueError, TypeError, KeyError):  # the join counts a damaged record
                    self._add_steps(entry, record, is_treated, counted)
            elif record.outputs and self._cohort.key_of(record) not in counted:
                yield from self._cohort.add_record(entry, record, is_treated)

    def _arrivals(self, entry: str, data: bytes) -> Iterator[tuple[str, Record, bool]]:
        for record in readable_records(data):
            is_treated = self._sorting(record.assignment)
            if is_treated is not None:
                yield entry, record, is_treated

    def _units_in(self, record: Record) -> list[str]:
        if holds_steps(record):
            return self._cohort.keys_of_rows(record)
        return [self._cohort.key_of(record)]

    def _add_steps(self, entry: str, record: Record, is_treated: bool, counted: set[str]) -> None:
        rows = zip(self._units_in(record), row_episodes(record), step_rewards(record), strict=True)
        for key, episode_id, (step, reward, ends) in rows:
            if key in counted or not episode_id:  # a row with no episode was deleted
                continue
            run = self._cohort.run_of(key, is_treated, entry, episode_id)
            if run:
                run.add(step, reward, ends)

    def _counted(self, units: set[str]) -> set[str]:
        strangers = [key for key in units if key and not self._cohort.is_open(key)]
        digests = list(map(_digest, strangers))
        flags = self._client.smismember(self._keys.counted(self._name), digests) if digests else []
        return {key for key, is_counted in zip(strangers, flags, strict=True) if is_counted}

    def _hear(self, targets: set[str]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for target in targets:
            pipeline.hgetall(target)
        for target, fields in zip(targets, pipeline.execute(), strict=True):
            self._cohort.hear(target, fields)


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(), digest_size=8).digest()
