"""Removing rows from archives, with or without their trainers."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from liveloop_core.archive.columns import EMPTY, Table, examples_in
from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import READERS, File, Folder
from liveloop_core.archive.lock import ArchiveLock
from liveloop_core.archive.pending import FIELD
from liveloop_core.errors import NotOwner
from liveloop_core.privacy.scrubbing import scrub_streams
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.privacy.withdrawal import Withdrawal
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.streams import Cursor, salvage
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.versions.former import former_config
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store
from liveloop_proto.v1.archive_pb2 import ArchiveChange

Goes = Callable[[Example], bool]


def erase_subject(
    client: Redis, store: Store, instance: str, stages: list[str], subject: Subject
) -> Iterator[Example]:
    """From a policy's archive and its stages', and from what others have copied of it. Gives what has gone.

    Call it once the tombstone is there, which keeps the subject's rows from being added again.
    """
    columns = ["user", "user_alias"] if subject.kind == USER else ["episode_id"]

    def is_subjects(example: Example) -> bool:
        return any(getattr(example.record.context, column) == subject.name for column in columns)

    def came_from_here(example: Example) -> bool:
        return is_subjects(example) and instance in example.origins

    yield from _Eraser(client, store, instance, is_subjects, has_updates=not stages).erase(
        columns, subject.name
    )
    for other in _other_policies(client, store, instance):
        eraser = _Eraser(client, store, other, came_from_here)
        yield from eraser.erase(columns, subject.name, only_copies=other not in stages)


def erase_workflow(client: Redis, store: Store, stage: str, workflow: str) -> int:
    """What a stage has archived of a workflow's requests. Returns how much that was."""
    eraser = _Eraser(client, store, stage, lambda row: row.record.policy == workflow and not row.source)
    return sum(1 for _ in eraser.erase(["policy"], workflow))


def _other_policies(client: Redis, store: Store, instance: str) -> Iterator[str]:
    """Those of this deployment, in the config or not."""
    for name in sorted(set(store.names("")) - {instance}):
        try:
            if former_config(client, store, name):
                store.require_owned(name)
                yield name
        except NotOwner:
            continue


class _Eraser:
    def __init__(
        self, client: Redis, store: Store, instance: str, goes: Goes, has_updates: bool = True
    ) -> None:
        self._has_updates = has_updates  # a workflow has none
        self._client = client
        self._keys = Keys(instance)
        self._registry = Registry(client, store, instance)
        self._goes = goes
        self._folder = Folder(store, instance)
        self._lock = ArchiveLock(client, store, instance)

    def erase(self, columns: list[str], name: str, only_copies: bool = False) -> Iterator[Example]:
        """Only rows that have the name in one of these columns are looked at."""
        was_pending = False
        for example in self._erase_pending():
            was_pending = True
            yield example
        if was_pending and only_copies:  # a reviewed one. The deletion scrubs only its own policy's streams
            scrub_streams(self._client, self._registry.instance)
        # Whoever held the lock has finished, and whoever takes it later sees the tombstone. As rows never
        # move, the files can then be searched without holding up the trainer.
        with self._lock.held():
            pass
        self._folder.refresh()
        files = [file for file in self._folder.files if file.summary.has_copies or not only_copies]

        def may_have_name(file: File) -> bool:
            table = self._folder.read(file, columns)
            return _is_unreadable(file, table) or len(_named(table, columns, name)) > 0

        with ThreadPoolExecutor(READERS) as pool:
            found = list(compress(files, pool.map(may_have_name, files)))
        erased = 0
        for file in found:
            going = self._erase_in(file.start, columns, name)
            erased += len(going)
            yield from going
        if erased:  # an update may be replaying them
            Withdrawal(self._client, self._registry, (), has_updates=self._has_updates).void_update()
        with self._lock.held():  # a chunk that a crash has left names no user
            self._folder.refresh()
            self._folder.remove_strays(self._lock)

    def _erase_pending(self) -> Iterator[Example]:
        for page in Cursor(self._client, self._keys.unarchived).pages():
            examples = {
                entry: Example.of_message(salvage(ArchiveChange, fields.get(FIELD)).example)
                for entry, fields in page
            }
            going = {entry: example for entry, example in examples.items() if self._goes(example)}
            change = Change()
            change.add_many("XDEL", self._keys.unarchived, list(going))
            apply(self._client, self._keys, [change])
            yield from going.values()

    def _erase_in(self, start: int, columns: list[str], name: str) -> list[Example]:
        with self._lock.held() as has_changed:
            if has_changed:  # the newest may have grown, and any may name other chunks
                self._folder.refresh()
            file = next((file for file in self._folder.files if file.start == start), None)
            if file is None:
                return []
            table = self._folder.read(file)
            if _is_unreadable(file, table):  # its rows are lost, but its bytes may still show the subject's
                self._folder.write(self._lock, start, file.summary.end, EMPTY)
                return []
            going = list(filter(self._goes, examples_in(_named(table, columns, name))))
            if going:
                goes = pc.is_in(table["sequence"], pa.array([example.sequence for example in going]))
                self._folder.write(self._lock, start, file.summary.end, table.filter(pc.invert(goes)))
            return going


def _is_unreadable(file: File, table: Table) -> bool:
    """`table` is what reading it gave."""
    return file.is_damaged or (file.summary.rows > 0 and not len(table))


def _named(table: Table, columns: list[str], name: str) -> Table:
    is_named: Any = pa.scalar(False)
    for column in columns:
        is_named = pc.or_kleene(is_named, pc.equal(table[column], name))
    return table.filter(is_named)
