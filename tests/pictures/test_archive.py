"""A row of the archive has its pictures for as long as it lasts, and no longer."""

import os
from dataclasses import replace

import pytest

from liveloop_core.archive import archive as archive_module
from liveloop_core.archive.lock import ArchiveLock
from liveloop_core.log.files import has_its_files
from liveloop_core.units import now_ms
from tests.archive.helpers import example, open_archive, rows_in
from tests.pictures.models import stored

FOLDER = "archive-pictures"


def pictured(store, *files):
    row = example()
    for file in files:
        row.record.language.pictures.add(file=store.put("requests", file, ".png"))
    return row


def test_rows_share_a_copy_which_goes_with_the_last_of_them(redis, store, monkeypatch):
    archive = open_archive(redis, store, retention="1h")
    old, new = pictured(store, b"shared", b"own"), pictured(store, b"shared")
    old.record.created_ms = now_ms() - 1_800_000
    archive.add([old, example(), new])
    store.delete_folder("requests")
    archive.add([replace(new, reward=0.0)])  # a changed thumb comes with the request's own paths
    assert [len((row["media"] or "").split()) for row in rows_in(store)] == [2, 0, 1]
    assert all(has_its_files(store, row.record) for row in archive.scan())
    for later_ms, left in ((1_900_000, [b"shared"]), (3_700_000, [])):
        monkeypatch.setattr(archive_module, "now_ms", lambda later_ms=later_ms: now_ms() + later_ms)
        archive.trim()
        assert [file.read_bytes() for file in stored(store, FOLDER)] == left


def test_pictures_count_towards_the_size_and_the_oldest_go(redis, store):
    archive = open_archive(redis, store, max_gib=2**-9)
    rows = [pictured(store, os.urandom(50_000)) for _ in range(60)]
    archive.add(rows)
    kept = list(archive.scan())
    assert 20 < len(kept) == len(stored(store, FOLDER)) <= 2**21 / 50_000
    assert kept[-1].key == rows[-1].key and all(has_its_files(store, row.record) for row in kept)


def test_a_copy_whose_row_was_never_written_is_removed_by_the_next_trainer(redis, store, monkeypatch):
    put_in_place = ArchiveLock.replace

    def fail_for_rows(lock, path, data):
        if path.endswith(".parquet"):
            raise OSError("no space left")
        put_in_place(lock, path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(ArchiveLock, "replace", fail_for_rows)
        open_archive(redis, store).add([pictured(store, b"stray")])
    assert stored(store, FOLDER)
    open_archive(redis, store).find([example()])
    assert not stored(store, FOLDER)
