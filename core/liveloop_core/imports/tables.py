"""Reading a table from CSV, JSONL or Parquet, as people and spreadsheets save them."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import ftfy
from pydantic_core import from_json

from liveloop_core.errors import InvalidRequest

MAX_BYTES = 256 << 20
MAX_ROWS = 1_000_000
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # rows; a title or an export's details may come first

Cells = dict[str, Any]
Rows = Iterator[tuple[str, Cells]]  # each with its place in the file, such as "line 7"


@dataclass
class Table:
    path: Path
    rows: list[tuple[str, Cells]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the user should know of how it was read


def read_table(path: Path, columns: Sequence[str], name: Path | None = None) -> Table:
    """Each row has `columns` under those very names, however the file spells them.

    `name` is what its user calls the file, where `path` is a copy.
    """
    name = name or path
    reader = _READERS.get(name.suffix.lower())
    if reader is None:
        raise InvalidRequest(f"{name} must end in .csv, .tsv, .jsonl or .parquet: save it as one of those")
    table = Table(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        table.rows = list(islice(reader(content, columns, table.notes), MAX_ROWS + 1))
        _name_columns(table, columns)
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror or error}") from None
    except ValueError as error:
        raise InvalidRequest(f"{name}: {error}") from None
    return table


def tidy(text: str) -> str:
    """Without the differences that nobody can see."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def cell_text(cell: Any, column: str) -> str:
    """Empty where it has nothing. Raises ValueError."""
    if isinstance(cell, list | dict | bytes):
        raise ValueError(f"{column!r} must be text or a number, not {cell!r:.80}")
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, float) and cell.is_integer():  # as pandas keeps whole numbers beside a gap
        return str(int(cell))
    return str(cell)


def _name_columns(table: Table, columns: Sequence[str]) -> None:
    if not table.rows:
        raise ValueError("it has no rows")
    if len(table.rows) > MAX_ROWS:
        raise ValueError(f"it has more than {MAX_ROWS:,} rows")
    names = list(dict.fromkeys(name for _, cells in table.rows for name in cells))
    for column in columns:
        name = _find_column(column, names)
        for _, cells in table.rows:
            cells[column] = cells.get(name)


def _find_column(column: str, names: Sequence[str]) -> str:
    found = [name for name in names if name == column] or [name for name in names if _is_alike(name, column)]
    if not found:
        raise ValueError(f"it has no column {column!r}. Its columns are {_listed(names)}")
    if len(found) > 1:
        raise ValueError(f"{len(found)} of its columns are named {column!r}: rename all but one")
    return found[0]


def _is_alike(name: str, column: str) -> bool:
    return tidy(name).casefold() == tidy(column).casefold()


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in islice(filter(None, names), 100))


def _decode(content: bytes, notes: list[str]) -> str:
    text, encoding = ftfy.guess_bytes(content)
    if not encoding.startswith("utf"):
        name = encoding.removeprefix("sloppy-")
        notes.append(f"it is not UTF-8, and was read as {name}. If it is not that either, save it as UTF-8")
    return text.removeprefix("\N{BYTE ORDER MARK}")


def _csv_rows(content: bytes, columns: Sequence[str], notes: list[str]) -> Rows:
    text = _decode(content, notes)
    if not text.strip():
        return
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text, newline=None).readlines()
    separator, header, header_end = _find_header(lines, columns)
    for column in columns:
        _find_column(column, header)
    while not header[-1]:  # a separator that ends every row makes no column
        header.pop()
    reader = csv.reader(lines[header_end:], delimiter=separator, skipinitialspace=True, strict=True)
    line = header_end + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise ValueError(
                    f"line {line} has {len(cells)} cells, and the header {len(header)}: "
                    f"put quotes around a text that holds {separator!r}"
                )
            if (
                any(cells) and list(map(tidy, cells[: len(header)])) != header
            ):  # joined exports repeat their header
                cells += [""] * (len(header) - len(cells))
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = header_end + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line} has a quote that does not close at the end of its cell ({error}): "
            "in a quoted text, write each quote twice"
        ) from None


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[str, list[str], int]:
    """The separator, the names, and the header's last line.

    It is the first row that names most of `columns`, so the separator needs no guess. Where none names
    any, it is the first row of several cells, whose names the refusal then lists.
    """
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for row in islice(reader, _HEADER_WITHIN):
            names = [tidy(cell) for cell in row]
            named = sum(any(_is_alike(name, column) for name in names) for column in columns)
            is_wide = sum(map(bool, names)) > 1
            rank = (named, is_wide, -reader.line_num, len(names))
            candidates.append((rank, (separator, names, reader.line_num)))
    return max(candidates)[1]


def _json_rows(content: bytes, _: Sequence[str], notes: list[str]) -> Rows:
    text = _decode(content, notes)
    if text.lstrip().startswith("["):
        for number, value in enumerate(_parse_json(text, "its list"), 1):
            yield _json_row(f"item {number}", value)
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        # What typing or pasting leaves, where it can mean only one thing.
        line = re.sub(r",\s*}$", "}", line.strip().removesuffix(","))
        if line and not line.startswith(("//", "#", "```")):
            yield _json_row(f"line {number}", _parse_json(line, f"line {number}"))


def _parse_json(text: str, place: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        cause = str(error).replace(" at line 1 ", " at ")
        raise ValueError(f"{place} is not JSON ({cause}): {text.strip()!r:.80}") from None


def _json_row(place: str, value: Any) -> tuple[str, Cells]:
    if not isinstance(value, dict):
        raise ValueError(f"{place} is not a JSON object, with a key for each column")
    return place, value


def _parquet_rows(content: bytes, columns: Sequence[str], _: list[str]) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        for column in columns:
            _find_column(column, file.schema_arrow.names)
        rows = size = 0
        for batch in file.iter_batches(1024):
            size += batch.nbytes
            if size > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES >> 20} MiB")
            for cells in batch.to_pylist():
                rows += 1
                yield f"row {rows}", cells
    except pyarrow.ArrowException as error:
        raise ValueError(f"it cannot be read as Parquet: {error}") from None


_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], _csv_rows),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _json_rows),
    ".parquet": _parquet_rows,
}
