"""The log as a file."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from liveloop_core.archive.filters import as_text
from liveloop_core.errors import Unavailable
from liveloop_server.admin import Json
from liveloop_server.privacy.log_rows import COLUMNS, log_rows
from liveloop_server.service import Service
from liveloop_server.stored_policy import StoredPolicy

_VALUES_PER_GROUP = 1 << 19  # of rows, which is what Parquet needs in memory


def export_log(
    service: Service,
    policy: StoredPolicy,
    path: Path,
    format: str,
    since_ms: int | None,
    until_ms: int | None,
    user: str | None = None,
) -> str:
    """`format` is "jsonl" or "parquet", and `path` has a scratch folder to itself. Returns the media type."""
    service.outbox.send([]).result()  # so that a caller sees its own requests
    rows = log_rows(policy, path.with_name("outcomes.sqlite"), since_ms, until_ms)
    if user:
        rows = (row for row in rows if user in (row["user"], row["user_alias"]))
    try:
        return (_write_parquet if format == "parquet" else _write_lines)(rows, path)
    except (OSError, sqlite3.Error) as error:
        raise Unavailable(f"the log does not fit on this replica's disk: {error}") from None


def _write_lines(rows: Iterable[Json], path: Path) -> str:
    with path.open("w", encoding="utf-8") as file:  # in ASCII, as some readers end a line at U+2028
        file.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    return "application/jsonl"


def _write_parquet(rows: Iterable[Json], path: Path) -> str:
    import pyarrow as arrow  # takes time and memory that most replicas never need
    from pyarrow import parquet

    types = {"text": arrow.string(), "integer": arrow.int64(), "number": arrow.float64()}
    for name in ("integer", "number"):
        types |= {
            f"{name}s": arrow.list_(types[name]),
            f"lists of {name}s": arrow.list_(arrow.list_(types[name])),
            f"{name} by name": arrow.map_(types["text"], types[name]),
        }
    types["boolean"] = arrow.bool_()
    types["JSON"] = types["text"]  # callers' keys differ from row to row
    schema = arrow.schema([(name, types[kind]) for name, kind in COLUMNS.items()])
    with parquet.ParquetWriter(path, schema) as writer:
        for group in _groups(map(_with_json_as_text, rows)):
            writer.write_table(arrow.Table.from_pylist(group, schema))
    return "application/vnd.apache.parquet"


def _with_json_as_text(row: Json) -> Json:
    return row | {"metadata": as_text(row["metadata"])} if row["metadata"] else row


def _groups(rows: Iterable[Json]) -> Iterator[list[Json]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += sum(len(value) if isinstance(value, list | str) else 1 for value in row.values())
        if size >= _VALUES_PER_GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group
