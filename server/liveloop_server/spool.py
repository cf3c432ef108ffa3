"""Records and rewards that wait on this machine's disk for Redis to come back."""

import logging
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from liveloop_core.errors import ConfigError
from liveloop_core.formats import FORMAT, require_known
from liveloop_core.privacy.deletion import Edit
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record

logger = logging.getLogger(__name__)

MAX_SPOOL_BYTES = 1 << 30

Item = tuple[str, Record | Reward]  # with its model instance

_KINDS: dict[str, type[Record | Reward]] = {"Record": Record, "Reward": Reward}
_SCHEMA = f"""
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS items
        (number INTEGER PRIMARY KEY AUTOINCREMENT, instance TEXT, kind TEXT, content BLOB);
    PRAGMA user_version = {FORMAT};
"""


class Spool:
    """Replicas may share one file: an item that two of them replay is still logged once."""

    def __init__(self, path: Path, max_bytes: int = MAX_SPOOL_BYTES) -> None:
        self._lock = threading.Lock()
        self._replayed = 0  # the last item that is in Redis, which a full disk may keep in the file
        try:
            path.touch(0o600)
            self._database = database = sqlite3.connect(path, check_same_thread=False)
            require_known(str(path), version := database.execute("PRAGMA user_version").fetchone()[0])
            page_size = database.execute("PRAGMA page_size").fetchone()[0]
            if not version:  # else nothing is written, so that a replica can start again on a full disk
                database.executescript(_SCHEMA)
            database.execute(f"PRAGMA max_page_count = {max_bytes // page_size}")
        except (sqlite3.Error, OSError) as error:
            raise ConfigError(f"cannot use the spool {path}: {error}") from None

    def add(self, items: Sequence[Item]) -> None:
        """All are on disk when this returns, or none is and sqlite3.Error is raised."""
        rows = [(instance, type(item).__name__, item.SerializeToString()) for instance, item in items]
        with self._lock, self._database:
            self._database.executemany("INSERT INTO items VALUES (NULL, ?, ?, ?)", rows)

    def oldest(self, limit: int) -> dict[int, Item]:
        """Past `limit` only to end a list of rewards, since what was sent together must count together."""
        items: dict[int, Item] = {}
        number, last = 0, None
        query = "SELECT * FROM items WHERE number > ? ORDER BY number"
        with self._lock, closing(self._database.execute(query, [self._replayed])) as rows:
            for number, instance, kind, data in rows:
                try:
                    item = _KINDS[kind].FromString(data)
                except (DecodeError, KeyError):
                    logger.error("item %d of the spool is damaged, and is skipped", number)
                    continue
                if len(items) >= limit and not _is_next_in_list(last, item):
                    break
                items[number], last = (instance, item), item
        if number and not items:
            self.remove_through(number)
        return items

    def remove_through(self, number: int) -> None:
        """Deleting takes room for a journal, so on a full disk it waits until nothing is left to protect."""
        database = self._database
        with self._lock:
            self._replayed = number
            try:
                self._delete_replayed()
            except sqlite3.OperationalError:
                if database.execute("SELECT 1 FROM items WHERE number > ? LIMIT 1", [number]).fetchall():
                    return
                database.execute("PRAGMA journal_mode = MEMORY").fetchall()
                try:
                    with suppress(sqlite3.OperationalError):  # the next removal takes these too
                        self._delete_replayed()
                finally:
                    database.execute("PRAGMA journal_mode = DELETE").fetchall()

    def edit(self, instance: str, edit: Edit) -> None:
        """Keep of each of its items what `edit` returns. The file then holds no trace of anything else."""
        database = self._database
        with self._lock:
            with database:
                numbers = database.execute("SELECT number FROM items WHERE instance = ?", [instance])
                for (number,) in numbers.fetchall():
                    self._edit_item(number, edit)
            database.execute("VACUUM")  # SQLite leaves deleted rows in the free parts of its pages

    def close(self) -> None:
        self._database.close()

    def _edit_item(self, number: int, edit: Edit) -> None:
        database = self._database
        rows = database.execute("SELECT kind, content FROM items WHERE number = ?", [number])
        for kind, data in rows.fetchall():  # none if a replica that shares the file has replayed it
            try:
                item = _KINDS[kind].FromString(data)
            except (DecodeError, KeyError):
                item = None  # it would never be replayed, and may be anyone's
            kept = None if item is None else edit(item)
            if kept is None:
                database.execute("DELETE FROM items WHERE number = ?", [number])
            elif kept.SerializeToString() != data:
                content = kept.SerializeToString()
                database.execute("UPDATE items SET content = ? WHERE number = ?", [content, number])

    def _delete_replayed(self) -> None:
        with self._database:
            self._database.execute("DELETE FROM items WHERE number <= ?", [self._replayed])


def _is_next_in_list(last: Record | Reward | None, item: Record | Reward) -> bool:
    return isinstance(last, Reward) and isinstance(item, Reward) and item.received_us == last.received_us + 1
