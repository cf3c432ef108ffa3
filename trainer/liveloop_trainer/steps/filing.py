"""The steps of a control policy's episodes: from records to segments in the `ready` stream."""

from collections import defaultdict
from collections.abc import Sequence

from liveloop_core.config import PolicyConfig, Segmentation
from liveloop_core.formats import decode, encode
from liveloop_core.log.dead_letters import UNREADABLE, set_aside
from liveloop_core.log.ledger import fate_count
from liveloop_core.log.outcomes import INVALID
from liveloop_core.log.returns import enter_returns
from liveloop_core.log.step_rows import Layout, Row, layout_of, read_steps
from liveloop_core.log.steps import count_inferences
from liveloop_core.redis.commands import Argument
from liveloop_core.redis.connection import Redis, entry_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import OpenEpisode, ReadyGroup
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.steps.cutting import Cutter, Harvest
from liveloop_trainer.steps.linking import Episode

MAX_OPEN_EPISODES = 1 << 18  # beyond it, those that would expire next do so at once

_EPISODES_PER_LOOK = 512
_ENDED_MS = 60_000  # an episode that has ended is remembered so long, to know its late tries by
_REPEAT_MS = 600_000  # and a record at least so long, to know it when a spool sends it again

Arrival = tuple[Row, str, Layout]  # with its task


class StepFiling:
    """Adds to one change: call `add` or `expire`, once."""

    def __init__(
        self, client: Redis, keys: Keys, config: PolicyConfig, segmentation: Segmentation, change: Change
    ) -> None:
        self.harvest = Harvest()
        self._segmentation = segmentation
        self._client, self._keys, self._config, self._change = client, keys, config, change

    def add(self, records: Sequence[tuple[str, Record]]) -> None:
        """Each comes with its stream entry."""
        arrivals, heard_ms = self._sort(records)
        states: list[Argument] = []
        deadlines: list[Argument] = []
        window_ms = int(self._config.rewards.window * 1000)
        for name, stored in self._read(list(arrivals)).items():
            layout = layout_of(stored.columns) if stored.columns else arrivals[name][0][2]
            state = self._advance(name, self._open(name, stored, layout), arrivals[name])
            states += [name, encode(state)]
            deadlines += [heard_ms[name] + (window_ms if state.loose_ms else min(window_ms, _ENDED_MS)), name]
        self._change.add_many("HSET", self._keys.open, states)
        self._change.add_many("ZADD", self._keys.silent, deadlines)
        self._enter_harvest()

    def expire(self, now_ms: int) -> None:
        """Close the next few episodes that have been silent for too long."""
        keys, pipeline = self._keys, self._client.pipeline(transaction=False)
        due, count = pipeline.zcount(keys.silent, "-inf", now_ms).zcard(keys.silent).execute()
        if not (wanted := min(_EPISODES_PER_LOOK, max(due, count - MAX_OPEN_EPISODES))):
            return
        names = [name.decode() for name in self._client.zrange(keys.silent, 0, wanted - 1)]
        for name, stored in self._read(names).items():
            if stored.columns:
                self._open(name, stored, layout_of(stored.columns)).abandon()
        self._change.add_many("HDEL", keys.open, names)
        self._change.add_many("ZREM", keys.silent, names)
        self._enter_harvest()

    def _sort(self, records: Sequence[tuple[str, Record]]) -> tuple[dict[str, list[Arrival]], dict[str, int]]:
        """By episode: its rows, and when the last was logged."""
        arrivals: dict[str, list[Arrival]] = defaultdict(list)
        heard_ms: dict[str, int] = {}
        lifetime_ms = max(_REPEAT_MS, int(self._config.capture.retention * 1000))
        for entry, record in records:
            self._change.add("PEXPIRE", self._keys.inference(record.id), lifetime_ms)
            try:
                layout, names, tasks, rows = read_steps(record)
            except ValueError as error:
                set_aside(self._change, self._keys, "record", record.id, error)
                self._change.add("HINCRBY", self._keys.counts, fate_count(INVALID), count_inferences(record))
                continue
            for name, task, row in zip(names, tasks, rows, strict=True):
                arrivals[name].append((row, task, layout))
            heard_ms |= dict.fromkeys(names, entry_time_ms(entry))
        arrivals.pop("", None)  # rows that were deleted
        return arrivals, heard_ms

    def _read(self, names: list[str]) -> dict[str, OpenEpisode]:
        found = self._client.hmget(self._keys.open, names) if names else []
        return {name: self._decode(name, data or b"") for name, data in zip(names, found, strict=True)}

    def _decode(self, name: str, data: bytes) -> OpenEpisode:
        """An episode that cannot be read goes on as if its steps so far had never come."""
        try:
            stored = decode(OpenEpisode, data)
            if stored.columns:
                size = layout_of(stored.columns).size
                if len(stored.loose_rows) != size * len(stored.loose_ms) or len(stored.segment_rows) % size:
                    raise ValueError("its rows do not fit their columns")
        except (*UNREADABLE, ValueError) as error:
            set_aside(self._change, self._keys, "episode", name, error, data)
            self._change.add("DEL", self._keys.shelf(name))
            return OpenEpisode()
        return stored

    def _open(self, name: str, stored: OpenEpisode, layout: Layout) -> Episode:
        return Episode(stored, Cutter(name, stored, layout, self._segmentation, self.harvest, self._unshelve))

    def _advance(self, name: str, episode: Episode, arrivals: list[Arrival]) -> OpenEpisode:
        cutter = episode.cutter
        for row, task, layout in arrivals:
            if layout.columns != cutter.layout.columns:
                self.harvest.outcomes.settle([] if row.ends else [row.attempt], INVALID)
                continue
            if task or not row.step:
                cutter.task = task
            episode.add(row)
        if overflow := cutter.store(state := episode.store()):
            self._change.add("APPEND", self._keys.shelf(name), overflow)
        return state

    def _unshelve(self, name: str) -> bytes:
        self._change.add("DEL", self._keys.shelf(name))
        return bytes(self._client.get(self._keys.shelf(name)) or b"")

    def _enter_harvest(self) -> None:
        harvest, keys, change = self.harvest, self._keys, self._change
        for segment in harvest.segments:
            change.add("XADD", keys.ready, "*", "group", encode(ReadyGroup(segment=segment)))
        if harvest.segments:
            change.add("HINCRBY", keys.counts, "ready", sum(segment.steps for segment in harvest.segments))
        harvest.outcomes.enter(change, keys)
        enter_returns(self._client, change, keys, harvest.returns)
