"""The archive's folder: Parquet files that are each named after the first sequence that they may hold.

A row never moves to another file, and a file is only ever replaced whole under its own name. So a reader
sees each row once at any moment, whatever crashes. The newest file grows until it is full, and stays even
when it is empty, since it knows the next sequence.
"""

import json
import logging
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from liveloop_core.archive.chunks import Chunks, total_size
from liveloop_core.archive.columns import EXAMPLE_COLUMNS, SCHEMA, Table, examples_in
from liveloop_core.archive.copies import Copies, named_in
from liveloop_core.archive.examples import Example
from liveloop_core.archive.lock import ArchiveLock, archive_folder
from liveloop_core.archive.sharing import BLOCKS, blocks_in, runs_and_tails, whole_examples, with_blocks
from liveloop_core.formats import (
    ARCHIVE_FILE,
    CHUNKS_FORMAT,
    STEPS_FILE_FORMAT,
    TENSORS_FILE_FORMAT,
    require_known,
)
from liveloop_core.log.chains import Blocks, tips
from liveloop_core.versions.store import Store

logger = logging.getLogger(__name__)

ROWS_PER_FILE = 1024
READERS = 8  # threads, as a bucket is slow to answer

_ROWS_PER_GROUP = 128  # what is decoded to read one row
_FOOTER_BYTES = 80 << 10  # those groups need half of it, and the names of chunks a quarter
_FILE_SCHEMA = SCHEMA.append(BLOCKS)
_SUMMARY = b"liveloop"
_NAME = re.compile(r"(\d{15})\.parquet")
_DAMAGE = (pa.ArrowException, OSError, ValueError, LookupError, TypeError)  # of bytes that are in memory


class Summary(NamedTuple):
    """What a file's footer says of it. All else is 0 where `rows` is."""

    end: int  # past the last sequence that it has ever held
    rows: int = 0
    oldest: int = 0  # the lowest sequence that it holds
    kept_since_ms: int = 0  # the earliest
    first_created_ms: int = 0
    last_created_ms: int = 0
    has_copies: bool = False
    picture_bytes: int = 0  # in its folder of copies, tensors included
    chunks: str = ""  # the names of those that its rows need, with spaces between
    demonstrations: int = 0  # among its rows


class File(NamedTuple):
    start: int
    summary: Summary
    size: int
    stamp: str = ""  # the store's, which changes with the contents. Empty after a write of our own
    is_damaged: bool = False


class Folder:
    def __init__(self, store: Store, instance: str) -> None:
        self._store = store
        self._folder = archive_folder(instance)
        self.copies = Copies(store, instance)
        self.files: list[File] = []  # oldest first. Replaced and never changed, so any thread may read it
        self._chunks = Chunks(store, instance)
        self._chunk_bytes: int | None = None  # until it is asked for
        self.may_have_strays = True  # as a crash leaves them

    def refresh(self) -> None:
        """Only the footers of files that have changed are read."""
        known = {(file.start, file.stamp): file for file in self.files}
        names = ((_NAME.fullmatch(file.name), file) for file in self._store.files(self._folder))
        listed = sorted((int(match[1]), file) for match, file in names if match)
        with ThreadPoolExecutor(READERS) as pool:
            inspected = {
                start: pool.submit(self.inspect, start, file.size, file.stamp)
                for start, file in listed
                if (start, file.stamp) not in known
            }
        files = (known.get((start, file.stamp)) or inspected[start].result() for start, file in listed)
        found = [file for file in files if file]
        if found != self.files:
            self.files = found
            self._chunk_bytes = None

    def size(self) -> int:
        """With the chunks and the copies. Not while another thread writes."""
        if self._chunk_bytes is None:
            self._chunk_bytes = total_size(self._chunk_lists())
        return self._chunk_bytes + sum(file.size + file.summary.picture_bytes for file in self.files)

    def remove_strays(self, lock: ArchiveLock) -> None:
        """Chunks and copies that no file names. `files` must be as they are under the lock."""
        self._chunks.remove_strays(lock, self._chunk_lists())
        starts = {file.start for file in self.files}
        for start in self.copies.starts():
            if start not in starts:
                self.copies.keep_only(lock, start, ())
            elif start == self.files[-1].start:  # where new rows go. It may never be written again
                self.copies.keep_only(lock, start, named_in(self.read(self.files[-1], ["media", "tensors"])))
        self.may_have_strays = False

    def read(self, file: File, columns: list[str] | None = None, sequences: list[int] | None = None) -> Table:
        """Its rows, or those with these sequences. A file that is gone or damaged has none."""
        return self._table_in(self._load(file.start), file.start, columns or SCHEMA.names, sequences)

    def examples(self, file: File, sequences: list[int] | None = None) -> Iterable[Example]:
        """Likewise. Records are made whole one at a time, as together they can far outgrow the file."""
        data = self._load(file.start)
        examples = examples_in(self._table_in(data, file.start, EXAMPLE_COLUMNS, sequences))
        if not any(example.record.HasField("shared") for example in examples):
            return examples
        blocks = blocks_in(self._table_in(data, file.start, [BLOCKS.name]))
        wanted = (tip for example in examples for tip in tips(example.record))
        self._chunks.gather(wanted, blocks, _chunks_named_in(data))
        return whole_examples(examples, blocks)

    def blocks(self, start: int) -> dict[bytes, bytes]:
        """All that its rows need."""
        data = self._load(start)
        blocks = blocks_in(self._table_in(data, start, [BLOCKS.name]))
        with ThreadPoolExecutor(READERS) as pool:
            for run in pool.map(self._chunks.read, _chunks_named_in(data).split()):
                blocks.update(run)
        return blocks

    def write(self, lock: ArchiveLock, start: int, end: int, table: Table, new: Blocks | None = None) -> None:
        """In place of the file that starts there, if there is one. `new` are blocks that it may lack.

        `files` must be as they are under the lock, since they tell which chunks are needed.
        """
        had_strays = self.may_have_strays
        self.may_have_strays = True  # if it fails on the way
        chunk_bytes = self._chunk_bytes
        self._chunk_bytes = None
        before = next((file.summary.chunks for file in self.files if file.start == start), "")
        blocks = {**self.blocks(start), **(new or {})} if table["tips"].null_count < len(table) else {}
        runs, inline = runs_and_tails(table, blocks)
        names, added_bytes = self._chunks.keep(lock, runs, before, self._chunk_lists())
        for run, name in zip(runs, names, strict=True):
            if not name:
                inline |= run
        self._replace(lock, start, end, with_blocks(table, inline), " ".join(filter(None, names)))
        freed_bytes = self._chunks.release(lock, set(before.split()) - set(names), self._chunk_lists())
        if chunk_bytes is not None:
            self._chunk_bytes = chunk_bytes + added_bytes - freed_bytes
        self.may_have_strays = had_strays

    def _replace(self, lock: ArchiveLock, start: int, end: int, table: Table, chunks: str) -> None:
        picture_bytes = self.copies.keep_only(lock, start, named_in(table))
        others = [file for file in self.files if file.start != start]
        if not len(table) and others and others[-1].start > start:
            lock.remove(self._path(start))
            self.files = others
            self.copies.remove(start)
            return
        summary = _summarise(table, end)._replace(picture_bytes=picture_bytes, chunks=chunks)
        metadata = {_SUMMARY: json.dumps({"format": _format_of(table)} | summary._asdict())}
        sink = pa.BufferOutputStream()
        pq.write_table(
            table.replace_schema_metadata(metadata),
            sink,
            row_group_size=_ROWS_PER_GROUP,
            compression="zstd",
            use_dictionary=False,
            write_statistics=["sequence", "created_ms"],
            write_page_checksum=True,
        )
        data = sink.getvalue().to_pybytes()
        lock.replace(self._path(start), data)
        self.files = sorted([*others, File(start, summary, len(data))], key=lambda file: file.start)

    def inspect(self, start: int, size: int = 0, stamp: str = "") -> File | None:
        """As its footer has it. None if it is gone."""
        path = self._path(start)
        try:
            footer = self._store.read_end(path, _FOOTER_BYTES)
        except FileNotFoundError:
            return None
        try:
            stored = _summary_in(footer)
            require_known(path, stored["format"], ARCHIVE_FILE)
            known = {name: stored[name] for name in Summary._fields if name in stored}
            return File(start, Summary(**known), size, stamp)
        except MemoryError:  # as in `_table_in`
            raise
        except _DAMAGE:
            return File(start, Summary(end=start + ROWS_PER_FILE), size, stamp, is_damaged=True)

    def _chunk_lists(self) -> list[str]:
        return [file.summary.chunks for file in self.files]

    def _load(self, start: int) -> bytes | None:
        try:
            return self._store.read(self._path(start))
        except FileNotFoundError:
            return None

    def _table_in(
        self, data: bytes | None, start: int, columns: list[str], sequences: list[int] | None = None
    ) -> Table:
        schema = pa.schema([_FILE_SCHEMA.field(name) for name in columns])
        nothing = schema.empty_table()
        if data is None:
            return nothing
        try:
            parquet = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            if sequences is None:
                table = parquet.read(columns, use_threads=False)
            else:
                table = _rows_at(parquet, sequences, columns)
            for field in schema:
                if field.name not in table.column_names:  # an earlier release wrote the file
                    table = table.append_column(field, pa.nulls(len(table), field.type))
            return table.select(columns)
        except MemoryError:  # Arrow's would pass for damage, and the file be written anew without its rows
            raise
        except _DAMAGE as error:
            logger.error("%s is damaged, and its rows are lost: %s", self._path(start), error)
            return nothing

    def _path(self, start: int) -> str:
        return f"{self._folder}/{start:015}.parquet"


def _format_of(table: Table) -> int:
    if table["tensors"].null_count < len(table):
        return TENSORS_FILE_FORMAT
    return STEPS_FILE_FORMAT if table["actions"].null_count < len(table) else CHUNKS_FORMAT


def _summary_in(data: bytes) -> dict[str, Any]:
    """Of a file, or of its end."""
    return dict(json.loads(pq.read_metadata(pa.BufferReader(data)).metadata[_SUMMARY]))


def _chunks_named_in(data: bytes | None) -> str:
    """By these very bytes, since a file may have been replaced after it was listed."""
    try:
        return str(_summary_in(data).get("chunks", "")) if data else ""
    except MemoryError:  # as in `_table_in`
        raise
    except _DAMAGE:
        return ""


def _rows_at(parquet: pq.ParquetFile, sequences: list[int], columns: list[str]) -> Table:
    groups = []
    for number in range(parquet.num_row_groups):
        held = parquet.metadata.row_group(number).column(0).statistics
        if held and any(held.min <= sequence <= held.max for sequence in sequences):
            groups.append(number)
    table = parquet.read_row_groups(groups, columns, use_threads=False)
    return table.filter(pc.is_in(table["sequence"], pa.array(sequences, pa.int64())))


def are_demonstrations(table: Table) -> Any:
    """For each row, what `is_demonstration` says of its example."""
    return pc.and_(pc.is_valid(table["source"]), pc.is_valid(table["step_rewards"]))


def _summarise(table: Table, end: int) -> Summary:
    if not len(table):
        return Summary(end)
    return Summary(
        end=end,
        rows=len(table),
        oldest=table["sequence"][0].as_py(),
        kept_since_ms=pc.min(table["kept_since_ms"]).as_py(),
        first_created_ms=pc.min(table["created_ms"]).as_py(),
        last_created_ms=pc.max(table["created_ms"]).as_py(),
        has_copies=table["source"].null_count < len(table),
        demonstrations=pc.sum(are_demonstrations(table)).as_py(),
    )
