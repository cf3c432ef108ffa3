"""A checked file's examples, in the store until the trainer has put them in the archive."""

import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress

from liveloop_core.archive.contents import Content
from liveloop_core.archive.examples import Example
from liveloop_core.privacy.subjects import Subject, subjects_of
from liveloop_core.units import now_ms
from liveloop_core.versions.store import Store

_ABANDONED_MS = 3_600_000  # far longer than a server takes between its first part and its job


def new_folder(instance: str) -> str:
    return f"{_root(instance)}/{now_ms()}-{secrets.token_hex(6)}"


def write_part(store: Store, folder: str, number: int, examples: Sequence[Example]) -> None:
    """As a file of the archive, without the columns that are only for people."""
    import pyarrow as arrow  # takes time and memory that most replicas never need
    from pyarrow import parquet

    from liveloop_core.archive.columns import EXAMPLE_COLUMNS, table_of

    table = table_of(examples, lambda *_: Content()).select(EXAMPLE_COLUMNS)
    sink = arrow.BufferOutputStream()
    parquet.write_table(table, sink, compression="zstd", write_statistics=False)
    store.write(f"{folder}/{number}.parquet", sink.getvalue().to_pybytes())


def read_part(store: Store, folder: str, number: int) -> list[Example]:
    """Raises FileNotFoundError if it is gone, and ValueError if it is damaged."""
    import pyarrow as arrow
    from pyarrow import parquet

    from liveloop_core.archive.columns import examples_in

    data = store.read(f"{folder}/{number}.parquet")
    try:
        return examples_in(parquet.ParquetFile(arrow.BufferReader(data)).read(use_threads=False))
    except (OSError, arrow.ArrowException) as error:
        raise ValueError(f"{folder}/{number}.parquet is damaged: {error}") from None


def erase_staged(store: Store, instance: str, subject: Subject) -> None:
    for folder in _folders(store, instance):
        numbers = (name.removesuffix(".parquet") for name in store.names(folder))
        for number in map(int, filter(str.isdecimal, numbers)):
            with suppress(FileNotFoundError, ValueError):  # the trainer has it, or will fail and remove it
                examples = read_part(store, folder, number)
                kept = [example for example in examples if subject not in subjects_of(example.record)]
                if len(kept) < len(examples):
                    write_part(store, folder, number, kept)


def remove_abandoned(
    store: Store, instance: str, in_use: Collection[str], age_ms: int = _ABANDONED_MS
) -> None:
    """What a server or a trainer left behind as it died, or a policy as it left the config."""
    for folder in _folders(store, instance):
        began = folder.rpartition("/")[2].partition("-")[0]
        if folder not in in_use and began.isdecimal() and now_ms() - int(began) > age_ms:
            store.delete_folder(folder)


def _folders(store: Store, instance: str) -> list[str]:
    return [f"{_root(instance)}/{name}" for name in store.names(_root(instance))]


def _root(instance: str) -> str:
    return f"{instance}/imports"
