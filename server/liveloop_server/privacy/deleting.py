"""Removing the records of a user or an episode.

A record leaves the log after its files and rewards, so a deletion that was cut short can be sent again.
"""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from liveloop_core.config import ControlConfig
from liveloop_core.errors import Unavailable
from liveloop_core.graders.grading import failure_report
from liveloop_core.log import step_rows
from liveloop_core.log.ledger import HANDED, JOINED, TRAINED
from liveloop_core.log.steps import holds_steps
from liveloop_core.privacy.erasing import (
    Erasure,
    covered,
    erase_files,
    erase_rewards,
    files_of,
    reward_targets,
)
from liveloop_core.privacy.tombstones import EPISODE, USER, Subject, Tombstones, bury
from liveloop_core.redis.connection import entry_position
from liveloop_core.redis.errors import ResponseError
from liveloop_core.redis.keys import RECORDS_GROUP, Keys
from liveloop_core.redis.streams import Cursor, Fields, entries_at
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms
from liveloop_core.versions.decisions import Decision
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.admin import Json
from liveloop_server.policy import Policy
from liveloop_server.privacy.lineage import Trained, learners
from liveloop_server.privacy.withdrawing import Withdrawing
from liveloop_server.service import Service

_ENTRIES_PER_WRITE = 64
_VERSIONS_AUDITED = 100


def delete(service: Service, policy: Policy, user: str | None, episode_id: str | None) -> Json:
    """Exactly one of the two is given."""
    subject = Subject(USER, user) if user is not None else Subject(EPISODE, episode_id or "")
    service.outbox.send([]).result()  # so that a caller's own requests are found
    deletion = _Deletion(policy, subject)
    try:
        deletion.run()
        versions = learners(policy, subject, deletion.trained)
    except OSError as error:
        raise Unavailable(f"the store fails, so send the deletion again: {error}") from None
    whose = "a user" if subject.kind == USER else "an episode"
    evidence = {"deleted": deletion.count, "versions": versions[:_VERSIONS_AUDITED]}
    decision = Decision("deleted", "admin", None, f"the records of {whose} were deleted", evidence)
    decision.enter(change := Change(), policy.name, policy.registry.release().version)
    apply(policy.client, Keys(policy.name), [change])
    return {"policy": policy.name, "deleted": deletion.count, "versions": versions}


class _Deletion:
    def __init__(self, policy: Policy, subject: Subject) -> None:
        self.trained: Trained = set()
        self._policy, self._client, self._keys = policy, policy.client, Keys(policy.name)
        self._subject, self._episode = subject, subject.name if subject.kind == EPISODE else None
        self._everything = Tombstones({subject: math.inf})
        self._records = Cursor(policy.client, self._keys.records)
        self._choices: dict[str, int] = {}  # by inference
        self._attempts: set[int] = set()  # of steps
        self._targets = {self._keys.episode(self._episode)} if self._episode else set[str]()  # of rewards
        self._files: set[str] = set()

    @property
    def count(self) -> int:
        return sum(self._choices.values()) + len(self._attempts)

    def run(self) -> None:
        # Before the tombstone, or the join could drop some of them uncounted.
        entries = self._find(self._everything)
        bury(self._client, self._keys, self._subject, until_ms := now_ms())
        late = Tombstones({self._subject: until_ms})
        self._erase(entries + self._find(late))
        while entries := self._find(late):  # another deletion has moved them meanwhile
            self._erase(entries)
        if self._episode:
            self._erase_episode(self._episode)
        self._erase_quotations()
        self._erase_details()

    def _find(self, tombstones: Tombstones) -> list[str]:
        entries = {}
        for entry, record in covered(self._records, tombstones):
            entries[entry] = True
            if holds_steps(record):
                self._attempts.update(_attempts(record, tombstones.rows(record)))
            else:
                self._choices[record.id] = len(record.outputs)
                self._targets |= reward_targets(self._keys, record)
                self._files.update(files_of(record))
        return list(entries)

    def _erase(self, entries: list[str]) -> None:
        policy, client, keys = self._policy, self._client, self._keys
        rewards = Cursor(client, keys.rewards)
        if self._targets:
            erase_rewards(client, keys, rewards, self._targets)
        erase_files(client, keys, policy.registry.store, self._files, self._everything)
        own = Withdrawing(policy, self._choices)
        stages = {name: Withdrawing(stage, self._choices) for name, stage in policy.stages.items()}
        for start in range(0, len(entries), _ENTRIES_PER_WRITE):
            own.commit(partial(self._erase_entries, own, stages, entries[start : start + _ENTRIES_PER_WRITE]))
        if self._targets:
            erase_rewards(client, keys, rewards, self._targets)  # those accepted meanwhile

    def _erase_entries(
        self, own: Withdrawing, stages: dict[str, Withdrawing], entries: list[str], change: Change
    ) -> None:
        erasure = Erasure(self._client, self._keys, self._policy.config, change)
        found = entries_at(self._client, self._keys.records, entries)
        ids = {record.id for _, record in covered(found, self._everything) if not holds_steps(record)}
        for name, stage in stages.items():  # under the workflow's lock too, so that it settles none of them
            stage.commit(partial(self._erase_copies, name, stage, ids))
        for inference_id in ids:
            self._note_version(self._policy.name, self._client.hgetall(self._keys.inference(inference_id)))
        joined = self._joined([entry for entry, _ in found])
        for entry, fields in found:
            erasure.add(entry, fields, self._everything, JOINED in fields or entry in joined)
        erasure.finish()
        own.choices(change, ids)

    def _erase_copies(self, name: str, stage: Withdrawing, ids: set[str], change: Change) -> None:
        """Each is left marked as handed over, which turns away a hand-over that is under way."""
        erasure = Erasure(self._client, stage.keys, self._policy.config, change)
        for inference_id in ids:
            key, choices = stage.keys.inference(inference_id), self._choices[inference_id]
            self._note_version(name, fields := self._client.hgetall(key))
            marks = [f"{HANDED}:{index}" for index in range(choices)]
            handed = [index for index, mark in enumerate(marks) if mark.encode() in fields]
            erasure.forget(inference_id, choices, fields, handed)
            for mark in marks:
                change.add("HSET", key, mark, 1)
        stage.choices(change, ids)

    def _erase_episode(self, name: str) -> None:
        own = Withdrawing(self._policy, (), name)

        def build(change: Change) -> None:
            if isinstance(self._policy.config, ControlConfig):
                self._attempts.update(own.steps(change, name))
            (erasure := Erasure(self._client, self._keys, self._policy.config, change)).add_episode(name)
            erasure.finish()

        own.commit(build)

    def _erase_quotations(self) -> None:
        """A grader's last failure may quote an answer, and what was set aside may hold anything."""
        if self._choices:
            for name in self._policy.config.rewards.graders:
                self._client.hdel(self._keys.reports, failure_report(name))
        names = [name.encode() for name in (self._subject.name, *self._choices)]
        for keys in map(Keys, (self._policy.name, *self._policy.stages)):
            for entry, fields in Cursor(self._client, keys.set_aside):
                if any(name in value for value in fields.values() for name in names):
                    self._client.xdel(keys.set_aside, entry)

    def _erase_details(self) -> None:
        """The files of the last updates hold their answers' rewards, and name a segment by its episode."""
        store = self._policy.registry.store
        for folder in (f"{name}/updates" for name in (self._policy.name, *self._policy.stages)):
            for path in (f"{folder}/{name}" for name in store.names(folder)):
                with suppress(FileNotFoundError, ValueError, KeyError):
                    ids = _answers_in(store.read(path))
                    if any(own in self._choices or own.rsplit("/", 2)[0] == self._episode for own in ids):
                        store.delete(path)

    def _note_version(self, instance: str, fields: Fields) -> None:
        if b"into" in fields and TRAINED.encode() in fields.values():
            self.trained.add((instance, int(fields[b"into"])))

    def _joined(self, entries: Iterable[str]) -> set[str]:
        """Those that the join has read and acknowledged."""
        stream, groups = self._keys.records, []
        with suppress(ResponseError):  # nothing is logged yet
            groups = self._client.xinfo_groups(stream)
        for group in groups:
            if group["name"].decode() == RECORDS_GROUP:
                last = entry_position(group["last-delivered-id"].decode())
                read = (entry for entry in entries if entry_position(entry) <= last)
                return {e for e in read if not self._client.xpending_range(stream, RECORDS_GROUP, e, e, 1)}
        return set()


def _answers_in(details: bytes) -> list[str]:
    header = json.loads(details[8 : 8 + int.from_bytes(details[:8], "little")])  # safetensors'
    return [answer_id for answer_id, _ in json.loads(header["__metadata__"]["answers"])]


def _attempts(record: Record, at: list[int]) -> list[int]:
    """Of those rows that were given an action."""
    try:
        rows = step_rows.unpack(record.control)[at]
        attempts: list[int] = rows["attempt"][~(rows["terminated"] | rows["truncated"])].tolist()
    except (ValueError, TypeError, IndexError):
        return []
    return attempts
