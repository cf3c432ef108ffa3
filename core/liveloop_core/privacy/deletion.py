"""Removing the records of a user or an episode.

A record leaves the log after its files and rewards, so a deletion that was cut short can be sent again.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from liveloop_core.archive.examples import Example
from liveloop_core.config import PolicyConfig
from liveloop_core.errors import Unavailable
from liveloop_core.graders.grading import failure_report
from liveloop_core.log.fates import TRAINED
from liveloop_core.log.files import files_of
from liveloop_core.log.ledger import HANDED, JOINED
from liveloop_core.log.step_rows import attempts_at
from liveloop_core.log.steps import blank_rows, holds_steps, row_episodes
from liveloop_core.log.writer import target_key
from liveloop_core.monitoring.prompt_follower import forget_prompts
from liveloop_core.privacy.erasing import (
    Erasure,
    covered,
    erase_files,
    erase_rewards,
    reward_targets,
)
from liveloop_core.privacy.leftovers import erase_leftovers
from liveloop_core.privacy.pictures import erase_pictures
from liveloop_core.privacy.scrubbing import scrub_streams
from liveloop_core.privacy.subjects import EPISODE, Subject
from liveloop_core.privacy.tombstones import Tombstones, add_tombstone
from liveloop_core.privacy.withdrawal import Withdrawal
from liveloop_core.redis.connection import Redis, entry_position
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.keys import RECORDS_GROUP, Keys
from liveloop_core.redis.streams import Cursor, Fields, entries_at, group_info
from liveloop_core.redis.transaction import Change
from liveloop_core.responses import erase_responses
from liveloop_core.units import now_ms
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record

Trained = set[tuple[str, int]]  # instances and their versions
Edit = Callable[[Record | Reward], Record | Reward | None]  # gives what is to be kept of an item

_ENTRIES_PER_WRITE = 64  # or open episodes


class Deletion:
    """Of one policy. `stages` are a workflow's, which hold copies of its records."""

    def __init__(
        self,
        client: Redis,
        registry: Registry,
        config: PolicyConfig,
        stages: Sequence[Registry],
        subject: Subject,
    ) -> None:
        self.trained: Trained = set()  # the versions that the books name for what was deleted
        self._client = client
        self._registry = registry
        self._config = config
        self._stages = stages
        self._subject = subject
        self._keys = Keys(registry.instance)
        self._instances = [own.instance for own in (registry, *stages)]
        self._episode = subject.name if subject.kind == EPISODE else None
        self._everything = Tombstones({subject: math.inf})
        self._records = Cursor(client, self._keys.records)

        # What has been found so far.
        self._choices: dict[str, int] = {}  # by inference
        self._attempts: set[int] = set()  # of steps
        self._step_episodes = {self._episode} if self._episode else set[str]()  # that those were of
        self._targets = {self._keys.episode(self._episode)} if self._episode else set[str]()  # of rewards
        self._files: set[str] = set()
        self._spooled: list[Record] = []
        self._archived: set[tuple[str, int]] = set()  # choices, which the log may have had too

    @property
    def count(self) -> int:
        """Of the choices and steps that were deleted."""
        only_archived = sum(inference_id not in self._choices for inference_id, _ in self._archived)
        return sum(self._choices.values()) + len(self._attempts) + only_archived

    def run(self, edit_spool: Callable[[Edit], None]) -> None:
        """`edit_spool` goes through what waits on this replica's disk. Raises OSError if the store fails."""
        # First, so that what is replayed meanwhile is found in the log.
        edit_spool(self._edit_spooled)
        # Before the tombstone, or the join could drop some of them uncounted.
        entries = self._find(self._everything)
        edit_spool(self._edit_spooled)  # the rewards of those records
        # Twice. The first ends the reading of its stored responses, and the second covers all who read them.
        add_tombstone(self._client, self._keys, self._subject, now_ms())
        until_ms = now_ms()
        add_tombstone(self._client, self._keys, self._subject, until_ms)
        erase_responses(self._client, self._keys, self._subject)
        late = Tombstones({self._subject: until_ms})
        self._erase(entries + self._find(late))
        while entries := self._find(late):  # another deletion has moved them meanwhile
            self._erase(entries)
        if self._spooled:
            self._erase_spooled()
        if self._config.segmentation:
            self._erase_steps()
        if self._episode:
            self._erase_episode(self._episode)
        erase_pictures(self._registry.store, self._registry.instance, self._subject)
        self._erase_archived()
        erase_leftovers(self._client, self._keys, self._config)
        self._erase_quotations()
        self._erase_details()
        for instance in self._instances:
            forget_prompts(self._client, Keys(instance))
            scrub_streams(self._client, instance)

    def _find(self, tombstones: Tombstones) -> list[str]:
        """Reads on in the log, and notes what the subject has there. Returns the entries that hold it."""
        entries = {}
        for entry, record in covered(self._records, tombstones):
            entries[entry] = True
            self._note(record, tombstones)
        return list(entries)

    def _note(self, record: Record, tombstones: Tombstones) -> None:
        if holds_steps(record):
            rows = tombstones.rows(record)
            self._attempts.update(attempts_at(record, rows))
            self._step_episodes.update(row_episodes(record)[at] for at in rows)
        else:
            self._choices[record.id] = len(record.outputs)
            self._targets |= reward_targets(self._keys, record)
            self._files.update(files_of(record))

    def _edit_spooled(self, item: Record | Reward) -> Record | Reward | None:
        if isinstance(item, Reward):
            return None if target_key(self._keys, item) in self._targets else item
        if not self._everything.cover(item):
            return item
        self._note(item, self._everything)
        if not holds_steps(item):
            self._spooled.append(item)
            return None
        blank_rows(item, self._everything.rows(item))
        return item if any(row_episodes(item)) else None

    def _erase(self, entries: list[str]) -> None:
        client = self._client
        keys = self._keys
        rewards = Cursor(client, keys.rewards)
        if self._targets:
            erase_rewards(client, keys, rewards, self._targets)
        erase_files(client, keys, self._config, self._registry.store, self._files, self._everything)

        own = Withdrawal(client, self._registry, self._choices, has_updates=not self._stages)
        stages = {stage.instance: Withdrawal(client, stage, self._choices) for stage in self._stages}
        for start in range(0, len(entries), _ENTRIES_PER_WRITE):
            own.commit(partial(self._erase_entries, own, stages, entries[start : start + _ENTRIES_PER_WRITE]))
        if self._targets:
            erase_rewards(client, keys, rewards, self._targets)  # those accepted meanwhile

    def _erase_entries(
        self, own: Withdrawal, stages: dict[str, Withdrawal], entries: list[str], change: Change
    ) -> None:
        erasure = Erasure(self._client, self._keys, self._config, change)
        found = entries_at(self._client, self._keys.records, entries)
        ids = {record.id for _, record in covered(found, self._everything) if not holds_steps(record)}
        for name, stage in stages.items():  # under the workflow's lock too, so that it settles none of them
            stage.commit(partial(self._erase_copies, name, stage, ids))
        for inference_id in ids:
            fields = self._client.hgetall(self._keys.inference(inference_id))
            self._note_version(self._registry.instance, fields)
        joined = self._joined([entry for entry, _ in found])
        for entry, stored in found:
            erasure.add(entry, stored, self._everything, JOINED in stored or entry in joined)
        erasure.finish()
        own.choices(change, ids)

    def _erase_copies(self, name: str, stage: Withdrawal, ids: set[str], change: Change) -> None:
        for inference_id in ids:
            self._note_version(name, self._client.hgetall(stage.keys.inference(inference_id)))
        choices = {inference_id: self._choices[inference_id] for inference_id in ids}
        erase_copies(self._client, self._config, stage, choices, change)

    def _erase_spooled(self) -> None:
        """Another replica may have accepted their rewards."""

        def build(change: Change) -> None:
            erasure = Erasure(self._client, self._keys, self._config, change)
            for record in self._spooled:
                erasure.add_unlogged(record)
            erasure.finish()

        Withdrawal(self._client, self._registry, ()).commit(build)

    def _erase_steps(self) -> None:
        """Those that the join has taken from the log: in open episodes, and in segments that are ready."""
        own = Withdrawal(self._client, self._registry, (), self._subject)

        def build(episodes: list[str], change: Change) -> None:
            self._attempts.update(own.steps(change, episodes))

        names = own.open_episodes()
        for start in range(0, len(names) or 1, _ENTRIES_PER_WRITE):
            own.commit(partial(build, names[start : start + _ENTRIES_PER_WRITE]))
        self._step_episodes |= own.episodes

    def _erase_episode(self, name: str) -> None:
        own = Withdrawal(self._client, self._registry, (), has_updates=not self._stages)

        def build(change: Change) -> None:
            erasure = Erasure(self._client, self._keys, self._config, change)
            erasure.add_episode(name)
            erasure.finish()

        own.commit(build)

    def _erase_archived(self) -> None:
        """After the queue, from which nothing of the subject's can then be committed."""
        from liveloop_core.privacy.archived import erase_subject  # pyarrow would slow a server's start

        instance, *stages = self._instances
        try:
            for example in erase_subject(self._client, self._registry.store, instance, stages, self._subject):
                self._note_archived(example)
        except LeaseLost:
            raise Unavailable("the store was too slow for the deletion to finish; send it again") from None

    def _note_archived(self, example: Example) -> None:
        steps = len(example.record.outputs[example.choice].rewards)
        if steps:
            self._attempts.update(attempts_at(example.record, list(range(steps))))
            self._step_episodes.add(example.record.context.episode_id)
        else:
            self._archived.add(example.key)

    def _erase_quotations(self) -> None:
        """A dead letter may hold anything, and so may a grader's failure that an earlier release noted."""
        if self._choices:
            for name in self._client.hgetall(self._keys.reports):  # those of former graders too
                if name.decode().startswith(failure_report("")):
                    self._client.hdel(self._keys.reports, name)
        segments = (f"{episode}/" for episode in self._step_episodes if episode)  # as their ids begin
        names = [name.encode() for name in (self._subject.name, *self._choices, *segments)]
        for keys in map(Keys, self._instances):
            for entry, fields in Cursor(self._client, keys.dead_letters):
                if any(name in value for value in fields.values() for name in names):
                    self._client.xdel(keys.dead_letters, entry)

    def _erase_details(self) -> None:
        """The files of the last updates hold their answers' rewards, and name a segment by its episode."""
        store = self._registry.store
        episodes = self._step_episodes
        for folder in (f"{name}/updates" for name in self._instances):
            for path in (f"{folder}/{name}" for name in store.names(folder)):
                with suppress(FileNotFoundError, ValueError, KeyError):
                    ids = _answers_in(store.read(path))
                    if any(own in self._choices or own.rsplit("/", 2)[0] in episodes for own in ids):
                        store.delete(path)

    def _note_version(self, instance: str, fields: Fields) -> None:
        if b"into" in fields and TRAINED.encode() in fields.values():
            self.trained.add((instance, int(fields[b"into"])))

    def _joined(self, entries: Iterable[str]) -> set[str]:
        """Those that the join has read and acknowledged."""
        stream = self._keys.records
        group = group_info(self._client, stream, RECORDS_GROUP)
        if group is None:
            return set()
        last = entry_position(group["last-delivered-id"].decode())
        read = (entry for entry in entries if entry_position(entry) <= last)
        return {
            entry for entry in read if not self._client.xpending_range(stream, RECORDS_GROUP, entry, entry, 1)
        }


def erase_copies(
    client: Redis, config: PolicyConfig, stage: Withdrawal, choices: Mapping[str, int], change: Change
) -> None:
    """What a stage has of a workflow's inferences, which are given with their numbers of choices.

    Each is left marked as handed over, which turns away a hand-over that is under way.
    """
    erasure = Erasure(client, stage.keys, config, change)
    for inference_id, count in choices.items():
        key = stage.keys.inference(inference_id)
        fields = client.hgetall(key)
        marks = [f"{HANDED}:{index}" for index in range(count)]
        handed = [index for index, mark in enumerate(marks) if mark.encode() in fields]
        erasure.forget(inference_id, count, fields, handed)
        for mark in marks:
            change.add("HSET", key, mark, 1)
    stage.choices(change, set(choices))


def _answers_in(details: bytes) -> list[str]:
    header = json.loads(details[8 : 8 + int.from_bytes(details[:8], "little")])  # safetensors'
    return [answer_id for answer_id, _ in json.loads(header["__metadata__"]["answers"])]
