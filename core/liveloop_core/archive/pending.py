"""The `unarchived` stream. A change to the archive is named there by the very write that causes it.

It leaves only once the files have it, and applying it twice does no harm. So no crash loses or doubles a row.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from liveloop_core.archive.examples import Example
from liveloop_core.config import PolicyConfig
from liveloop_core.formats import decode, encode
from liveloop_core.log.dead_letters import UNREADABLE, add_dead_letter
from liveloop_core.log.fates import OUTRUN
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.redis.connection import Redis, entry_position, server_time_ms
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Cursor, salvage
from liveloop_core.redis.transaction import Change, apply
from liveloop_proto.v1.archive_pb2 import ArchiveChange

logger = logging.getLogger(__name__)

Kind = ArchiveChange.Kind
SETTLED = ArchiveChange.KIND_SETTLED
CHANGED = ArchiveChange.KIND_CHANGED
FOUND = ArchiveChange.KIND_FOUND
REVIEWED = ArchiveChange.KIND_REVIEWED
REVIEW_LEARNED = ArchiveChange.KIND_REVIEW_LEARNED

FIELD = b"change"
MAX_WAITING_BYTES = 1 << 30  # of steps, while the store fails

_ENTRIES_MEASURED = 8
_ENTRIES_PER_PAGE = 1024
_BYTES_PER_PAGE = 4 << 20
_COPIED_BYTES_PER_PAGE = 256 << 20  # a deletion waits while a page is applied


class Pending(NamedTuple):
    kind: Kind
    example: Example


class Page(NamedTuple):
    changes: list[Pending]
    done: Change  # takes them out of the stream


def queue_examples(
    change: Change, keys: Keys, config: PolicyConfig, examples: Iterable[Example], kind: Kind = SETTLED
) -> None:
    """An entry for each, so that a deletion can take one out and leave the others in order."""
    if not config.archive.retention:
        return
    for example in examples:
        entry = ArchiveChange(kind=kind, example=example.to_message())
        change.add("XADD", keys.unarchived, "*", FIELD, encode(entry))


def hand_down(client: Redis, stage: str, config: PolicyConfig, changes: Iterable[Pending]) -> None:
    """From a workflow to one of its stages. `config` is the workflow's."""
    keys = Keys(stage)
    change = Change()
    for kind, example in changes:
        queue_examples(change, keys, config, [example], kind)
    if not change.is_empty:
        apply(client, keys, [change])


def has_pending(lease: Lease) -> bool:
    return lease.client.xlen(lease.keys.unarchived) > 0


def trim_pending(lease: Lease, config: PolicyConfig) -> None:
    """While the files take nothing. What is past the archive's retention goes.

    Outrun examples keep coming with no update, and would fill Redis, so they stay only as long as the log.
    So would a camera's steps, of which only the newest stay.
    """
    keys = lease.keys
    now_ms = server_time_ms(lease.client, keys)
    expired_ms = max(0, now_ms - int(config.archive.retention * 1000))
    lease.apply(Change(commands=[("XTRIM", keys.unarchived, "MINID", expired_ms)]))
    if config.segmentation:
        _trim_to_size(lease)
    until_ms = now_ms - lifetime_ms(config)
    for page in Cursor(lease.client, keys.unarchived).pages():
        old = [(entry, fields) for entry, fields in page if entry_position(entry)[0] < until_ms]
        outrun = [
            entry for entry, fields in old if salvage(ArchiveChange, fields.get(FIELD)).example.fate == OUTRUN
        ]
        if outrun:
            lease.apply(Change(commands=[("XDEL", keys.unarchived, *outrun)]))
        if len(old) < len(page):
            return


def _trim_to_size(lease: Lease) -> None:
    """Roughly, by the sizes of its newest entries."""
    key = lease.keys.unarchived
    newest = [
        len(fields.get(FIELD, b"")) for _, fields in lease.client.xrevrange(key, count=_ENTRIES_MEASURED)
    ]
    count = lease.client.xlen(key)
    kept = MAX_WAITING_BYTES * len(newest) // max(1, sum(newest))
    if count > kept:
        logger.warning(
            "%d of the steps' rows that wait for the archive of %s are lost", count - kept, lease.instance
        )
        lease.apply(Change(commands=[("XTRIM", key, "MAXLEN", kept)]))


def wait_for_pending(client: Redis, instance: str, seconds: float) -> None:
    """Until the files have what is pending at this moment, or its trainer has had that long."""
    keys = Keys(instance)
    deadline = time.monotonic() + seconds
    for entry, _ in client.xrevrange(keys.unarchived, "+", "-", 1):
        while client.xrange(keys.unarchived, "-", entry, 1) and time.monotonic() < deadline:
            time.sleep(0.05)


def pending_pages(lease: Lease) -> Iterator[Page]:
    """Of what is there at the start. What cannot be read is set aside as its page is done."""
    keys = lease.keys
    page = Page([], Change())
    entries: list[str] = []
    size = 0
    copied = 0
    for entry, fields in Cursor(lease.client, keys.unarchived):
        entries.append(entry)
        try:
            stored = decode(ArchiveChange, fields[FIELD])
            example = Example.of_message(stored.example)
            page.changes.append(Pending(stored.kind, example))
            size += len(fields[FIELD])
            copied += sum(file.size for file in example.files_to_keep)
        except UNREADABLE as error:
            add_dead_letter(page.done, keys, "example", entry, error)
        if len(entries) >= _ENTRIES_PER_PAGE or size >= _BYTES_PER_PAGE or copied >= _COPIED_BYTES_PER_PAGE:
            page.done.add_many("XDEL", keys.unarchived, entries)
            yield page
            page = Page([], Change())
            entries = []
            size = 0
            copied = 0
    if entries:
        page.done.add_many("XDEL", keys.unarchived, entries)
        yield page
