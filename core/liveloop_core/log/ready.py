"""The `ready` stream: closed groups and segments, which wait there until a batch of them is committed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode, encode
from liveloop_core.log.dead_letters import UNREADABLE, add_dead_letter
from liveloop_core.log.ledger import enter_fate, fate_count, lifetime_ms
from liveloop_core.log.outcomes import INVALID, OUTRUN, Outcomes
from liveloop_core.log.step_rows import credited
from liveloop_core.privacy.fence import Guards, fenced, wait_at_fence
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Cursor, Fields, entries_at, salvage
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import ReadyGroup

_ENTRIES_PER_READ = 256


class ChoiceFate(NamedTuple):
    inference_id: str
    choice: int
    fate: str


class QueuedSegment(NamedTuple):
    entry: str
    attempts: list[int]  # of the steps that await its fate


def enqueue(change: Change, keys: Keys, groups: Sequence[ReadyGroup]) -> None:
    for group in groups:
        change.add("XADD", keys.ready, "*", "group", encode(group))
    if groups:
        inferences = sum(len(group.choices) + group.segment.steps for group in groups)
        change.add("HINCRBY", keys.counts, "ready", inferences)


class ReadyQueue:
    """One thread at a time, but for the methods that only add to a change."""

    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._lease = lease
        self._client = lease.client
        self._keys = lease.keys
        self._config = config
        self._unlisted = Cursor(lease.client, lease.keys.ready)
        self._is_in_doubt = False

    def groups(self, per_read: int, after: str = "") -> Iterator[tuple[str, ReadyGroup]]:
        """By entry, oldest first. What cannot be read is set aside on the way."""
        self._require_certainty()
        for entry, fields in self._entries(per_read, after):
            try:
                group = _read_group(fields)
            except (*UNREADABLE, ValueError) as error:
                self._dead_letter(entry, error)
            else:
                yield entry, group

    def length(self) -> int:
        """In entries."""
        return self._client.xlen(self._keys.ready)

    def inference_count(self) -> int:
        """Choices and steps, with those of the batch that is being trained on."""
        self._require_certainty()
        return int(self._client.hget(self._keys.counts, "ready") or 0)

    def oldest_entry(self) -> str | None:
        found = self._client.xrange(self._keys.ready, count=1)
        return found[0][0].decode() if found else None

    def new_choice_entries(self) -> list[str]:
        """The entries that hold choices, and have come since the last call."""
        return [
            entry for entry, fields in self._unlisted if salvage(ReadyGroup, fields.get(b"group")).choices
        ]

    def segments(self, after: str) -> tuple[list[QueuedSegment], str]:
        """Those after an entry, and the last entry that was read."""
        segments = []
        last = after
        for entry, fields in self._entries(_ENTRIES_PER_READ, after):
            last = entry
            with suppress(*UNREADABLE, ValueError):  # it is set aside when a batch comes to it
                segment = _read_group(fields).segment
                if segment.steps:
                    segments.append(QueuedSegment(entry, credited(segment)))
        return segments, last

    def skip_groups(self, entries: list[str]) -> None:
        """They are dropped as `outrun`."""
        is_applied = False
        while not is_applied:  # else a deletion came between
            fence = wait_at_fence(self._client, self._keys)
            change = Change()
            for entry, fields in entries_at(self._client, self._keys.ready, entries):
                self._drop(change, entry, fields, OUTRUN)
            is_applied = self._apply(fence, change)

    def skip_segments(self, segments: Sequence[QueuedSegment], fence: Guards) -> bool:
        """They are dropped as `outrun`, unless a deletion has come since `fence`. Says whether they were."""
        outcomes = Outcomes()
        for segment in segments:
            outcomes.settle(segment.attempts, OUTRUN)
        change = Change()
        steps = sum(len(segment.attempts) for segment in segments)
        self.remove_segments(change, [segment.entry for segment in segments], steps, outcomes, None)
        return self._apply(fence, change)

    def remove_groups(
        self,
        change: Change,
        groups: Mapping[str, ReadyGroup],
        fates: Sequence[ChoiceFate],
        version: int | None,
    ) -> None:
        """Give their choices these fates, and let go of their records. `version` was trained on them."""
        keys = self._keys
        for inference_id, index, fate in fates:
            enter_fate(change, keys, inference_id, index, fate)
        for entry, group in groups.items():
            for inference_id in {choice.inference_id for choice in group.choices}:
                if version is not None:
                    change.add("HSET", keys.inference(inference_id), "into", version)
                if not group.records:  # else its workflow has yet to read the fates
                    change.add("PEXPIRE", keys.inference(inference_id), lifetime_ms(self._config))
            change.add("XDEL", keys.ready, entry)
            change.add("ZREM", keys.holds, group.unit)
            change.add("HINCRBY", keys.counts, "ready", -len(group.choices))

    def remove_segments(
        self, change: Change, entries: list[str], steps: int, outcomes: Outcomes, version: int | None
    ) -> None:
        outcomes.enter(change, self._keys, version)
        change.add_many("XDEL", self._keys.ready, entries)
        change.add("HINCRBY", self._keys.counts, "ready", -steps)

    def _entries(self, per_read: int, after: str) -> Iterator[tuple[str, Fields]]:
        start = f"({after}" if after else "-"
        while entries := self._client.xrange(self._keys.ready, start, count=per_read):
            start = "(" + entries[-1][0].decode()
            for entry, fields in entries:
                yield entry.decode(), fields

    def _dead_letter(self, entry: str, error: Exception) -> None:
        is_applied = False
        while not is_applied:  # else a deletion came between
            fence = wait_at_fence(self._client, self._keys)
            change = Change()
            for _, fields in entries_at(self._client, self._keys.ready, [entry]):
                add_dead_letter(change, self._keys, "group", entry, error, fields.get(b"group"))
                self._drop(change, entry, fields, INVALID)
            is_applied = self._apply(fence, change)

    def _drop(self, change: Change, entry: str, fields: Fields, fate: str) -> None:
        """As much of it as can be made out is counted."""
        group = salvage(ReadyGroup, fields.get(b"group"))
        if group.segment.steps:
            change.add("HINCRBY", self._keys.counts, fate_count(fate), group.segment.steps)
            change.add("HINCRBY", self._keys.counts, "ready", -group.segment.steps)
        fates = [ChoiceFate(choice.inference_id, choice.index, fate) for choice in group.choices]
        self.remove_groups(change, {entry: group}, fates, None)

    def _apply(self, fence: Guards, change: Change) -> bool:
        self._is_in_doubt = True  # and it stays so if the call raises
        (is_applied,) = self._lease.apply(*fenced(fence, change))
        self._is_in_doubt = False
        return is_applied

    def _require_certainty(self) -> None:
        """A write that failed may yet be applied, so nothing that is read can be used under this lease."""
        if self._is_in_doubt:
            raise LeaseLost


def _read_group(fields: Fields) -> ReadyGroup:
    """Raises one of UNREADABLE, or ValueError."""
    group = decode(ReadyGroup, fields[b"group"])
    trainable = credited(group.segment) if group.segment.steps else group.choices
    if not trainable:
        raise ValueError("it holds nothing to train on")
    return group
