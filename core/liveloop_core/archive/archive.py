"""An instance's archive, in the hands of the trainer that holds its lease."""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, islice

import pyarrow as pa
import pyarrow.compute as pc

from liveloop_core.archive.columns import EMPTY, Table, table_of
from liveloop_core.archive.contents import ContentOf
from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import ROWS_PER_FILE, File, Folder, are_demonstrations
from liveloop_core.archive.lock import ArchiveLock
from liveloop_core.archive.lookup import Lookup
from liveloop_core.archive.merging import merged
from liveloop_core.archive.pending import Pending, has_pending, pending_pages
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.archive.sharing import StoredRow, stored_row
from liveloop_core.config import ArchiveConfig
from liveloop_core.log.chains import Blocks
from liveloop_core.log.ids import Key
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.units import now_ms
from liveloop_core.versions.store import Store

_FILE_BYTES = 4 << 20  # before compression. The newest file is written anew with each addition
_FILES_PER_QUOTA = 4  # at the least, so that making room never takes most of the archive
_FOLDERS_PER_QUOTA = 16  # likewise, of a file's copies
# A file is written anew when a row of it expires, and loses those that are about to as well.
_EARLY_SHARE = 1 / 16
_EARLIEST_MS = 3_600_000

OnApplied = Callable[[Sequence[Pending]], None]


class Archive(ArchiveReader):
    """Any thread may use it. What writes raises LeaseLost, or OSError if the store fails."""

    def __init__(
        self,
        lease: Lease,
        store: Store,
        config: ArchiveConfig,
        content_of: ContentOf,
        folder: Folder | None = None,
    ) -> None:
        super().__init__(store, lease.instance, folder)
        self._lease = lease
        self._content_of = content_of
        self._retention_ms = int(config.retention * 1000)
        self._max_bytes = config.max_bytes
        self._file_bytes = min(_FILE_BYTES, config.max_bytes // _FILES_PER_QUOTA)
        self._copy_bytes = config.max_bytes // _FOLDERS_PER_QUOTA
        self._lookup = Lookup(self._folder)
        self._lock = ArchiveLock(lease.client, store, lease.instance, lease)
        self._turn = threading.RLock()  # among this process's threads

    def add(self, examples: Iterable[Example]) -> None:
        """Each takes the place of any row that has its key. Those of deleted users are left out."""
        remaining = iter(examples)
        while some := list(islice(remaining, ROWS_PER_FILE)):
            with self._writing():
                deleted = self._deleted(some)
                self._put(self._lookup.find(some), {row.key: row for row in some if row.key not in deleted})

    def find(self, examples: Sequence[Example]) -> dict[Key, Example]:
        """The rows that have the keys of these."""
        if not examples:
            return {}
        with self._writing():
            return self._lookup.find(examples)

    def edit(self, examples: Sequence[Example], change: Callable[[Example], Example]) -> None:
        """The rows that have the keys of these, as they now stand. One that has gone does not come back."""
        with self._writing():
            stored = self._lookup.find(examples)
            self._put(stored, {key: change(row) for key, row in stored.items()})

    def flush(self, on_applied: OnApplied = lambda _: None) -> None:
        """Apply what is pending."""
        if not has_pending(self._lease):
            return
        with self._turn:
            for page in pending_pages(self._lease):
                self.apply(page.changes, on_applied)
                self._lease.apply(page.done)

    def apply(self, changes: Sequence[Pending], on_applied: OnApplied) -> None:
        """`on_applied` is shown them under the lock, without those of deleted users."""
        if not changes:
            return
        with self._writing():
            examples = [change.example for change in changes]
            deleted = self._deleted(examples)
            changes = [change for change in changes if change.example.key not in deleted]
            stored = self._lookup.find(examples)
            rows: dict[Key, Example | None] = dict(stored)
            for change in changes:
                key = change.example.key
                rows[key] = merged(rows.get(key), change)
            self._put(stored, rows)
            on_applied(changes)

    def trim(self) -> None:
        """Remove what is past the retention or the size, and what a crash has left. Else it costs nothing."""
        with self._turn:
            if any(map(self._is_due, self._files())) or self._folder.may_have_strays or self._is_over_size():
                with self._writing():
                    self._expire()
                    self._make_room()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._turn, self._lock.held() as has_changed:
            if has_changed or self._folder.may_have_strays or not self._is_listed:
                self._list()
                self._folder.remove_strays(self._lock)
            try:
                yield
            except BaseException:
                self._is_listed = False  # a write that failed may have happened all the same
                raise

    def _list(self) -> None:
        with self._turn:
            super()._list()

    def _put(self, stored: dict[Key, Example], rows: dict[Key, Example | None]) -> None:
        """`stored` are the rows that these keys have so far."""
        arrived_ms = now_ms()
        changed: dict[int, Example | None] = {}
        added = []
        for key, row in rows.items():
            old = stored.get(key)
            if row is old:
                continue
            if old:
                changed[old.sequence] = row and replace(
                    row, sequence=old.sequence, archived_ms=old.archived_ms
                )
            elif row:
                added.append(replace(row, archived_ms=arrived_ms))
        self._change(changed)
        self._append([row for row in added if row.kept_since_ms > arrived_ms - self._retention_ms])
        self._make_room()

    def _deleted(self, rows: Sequence[Example]) -> set[Key]:
        """Under the lock, which a deletion takes after leaving its tombstone. So it or we see each row."""
        by_origin: dict[str, list[Example]] = defaultdict(list)
        for row in rows:
            for instance in row.origins | {self._lease.instance}:
                by_origin[instance].append(row)
        deleted = set()
        for instance, own in by_origin.items():
            tombstones = Tombstones.of(self._lease.client, Keys(instance), [row.record for row in own])
            deleted |= {row.key for row in own if tombstones.cover(row.record)}
        return deleted

    def _change(self, rows: dict[int, Example | None]) -> None:
        """By sequence. None removes a row."""
        files = self._folder.files
        by_file: dict[File, list[int]] = defaultdict(list)
        for sequence in rows:
            by_file[files[bisect_right(files, sequence, key=lambda file: file.start) - 1]].append(sequence)
        for file, sequences in by_file.items():
            table = self._folder.read(file)
            others = table.filter(pc.invert(pc.is_in(table["sequence"], pa.array(sequences))))
            stored = [stored_row(row, self._content_of) for row in map(rows.get, sequences) if row]
            new = self._table_in(file.start, stored)
            self._rewrite(file, pa.concat_tables([others, new]).sort_by("sequence"), _blocks_of(stored))

    def _append(self, rows: Sequence[Example]) -> None:
        if not rows:
            return
        newest = self._folder.files[-1] if self._folder.files else None
        end = newest.summary.end if newest else 0
        numbered = [
            stored_row(replace(row, sequence=end + place), self._content_of) for place, row in enumerate(rows)
        ]
        waiting = table_of([row.example for row in numbered], self._content_of)
        start = newest.start if newest else 0
        table = self._folder.read(newest) if newest else EMPTY
        held_bytes = newest.summary.picture_bytes if newest else 0
        held_blocks = self._folder.blocks(start) if table["tips"].null_count < len(table) else {}
        while len(waiting):
            row_bytes = waiting.nbytes / len(waiting)
            sizes = list(accumulate(row_bytes + size for size in _new_block_bytes(numbered, held_blocks)))
            free = self._file_bytes - table.nbytes - sum(map(len, held_blocks.values()))
            room = min(start + ROWS_PER_FILE - end, bisect_right(sizes, free))
            examples = [row.example for row in numbered]
            has_files = any(example.files_to_keep for example in examples)
            added = (
                self._folder.copies.added_bytes(start, table, examples) if has_files else [0] * len(examples)
            )
            copied = list(accumulate(added))
            if has_files:
                room = min(room, bisect_right(copied, self._copy_bytes - held_bytes))
            if room <= 0 and start < end:
                if has_files:  # or the copies of one page could pass the quota by gigabytes
                    self._make_room()
                start = end
                table = EMPTY
                held_bytes = 0
                held_blocks = {}
                continue
            count = min(max(room, 1), len(waiting))  # a row that is larger than a file gets one to itself
            end += count
            new = self._table_in(start, numbered[:count]) if has_files else waiting.slice(0, count)
            table = pa.concat_tables([table, new])
            held_bytes += copied[count - 1]
            held_blocks |= _blocks_of(numbered[:count])
            waiting = waiting.slice(count)
            del numbered[:count]
            self._folder.write(self._lock, start, end, table, held_blocks)

    def _table_in(self, start: int, rows: Sequence[StoredRow]) -> Table:
        """Of rows for that file, whose folder gets copies of what they need."""
        housed = self._folder.copies.with_copies(self._lock, start, [row.example for row in rows])
        return table_of(housed, self._content_of)

    def _is_due(self, file: File) -> bool:
        if not file.summary.rows:
            return file.is_damaged or file is not self._folder.files[-1]
        return file.summary.kept_since_ms <= now_ms() - self._retention_ms

    def _expire(self) -> None:
        early_ms = min(int(_EARLY_SHARE * self._retention_ms), _EARLIEST_MS)
        for file in list(filter(self._is_due, self._folder.files)):
            table = self._folder.read(file)
            is_kept = pc.greater(table["kept_since_ms"], now_ms() - self._retention_ms + early_ms)
            self._rewrite(file, table.filter(is_kept))

    def _is_over_size(self) -> bool:
        return self._folder.size() > self._max_bytes and any(file.summary.rows for file in self._folder.files)

    def _make_room(self) -> None:
        """The oldest rows go, but for demonstrations while those take no more than half of the room."""
        while self._is_over_size():
            files = self._folder.files
            spared = [file for file in files if 0 < file.summary.rows == file.summary.demonstrations]
            others = [file for file in files if file.summary.rows > file.summary.demonstrations]
            if not others or sum(file.size for file in spared) > self._max_bytes // 2:
                self._rewrite(files[0], EMPTY)
                continue
            oldest = next(file for file in files if file.is_damaged or file is others[0])
            table = self._folder.read(oldest) if oldest.summary.demonstrations else EMPTY
            self._rewrite(oldest, table.filter(are_demonstrations(table)))

    def _rewrite(self, file: File, table: Table, blocks: Blocks | None = None) -> None:
        self._folder.write(self._lock, file.start, file.summary.end, table, blocks)


def _blocks_of(rows: Iterable[StoredRow]) -> dict[bytes, bytes]:
    return {name: block for row in rows for name, block in row.blocks.items()}


def _new_block_bytes(rows: Iterable[StoredRow], held: Blocks) -> Iterator[int]:
    """What each adds to a file that has these blocks, and the rows before it."""
    known = set(held)
    for row in rows:
        yield sum(len(row.blocks[name]) for name in row.blocks.keys() - known)
        known.update(row.blocks)
