"""The archive's files: what is added can be read, once, within the limits, whoever stalls or fails."""

import os
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest

from liveloop_core.archive import archive as archive_module
from liveloop_core.archive import files
from liveloop_core.archive.examples import Example
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.errors import UnknownFormat
from liveloop_core.formats import ARCHIVE_FILE, LATEST
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.units import now_ms
from tests.archive.helpers import example, open_archive, rows_in
from tests.core.helpers import POLICY, record

FOLDER = f"{POLICY}/archive"
HOUR_MS = 3_600_000


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(archive_module, "ROWS_PER_FILE", 8)
    monkeypatch.setattr(files, "_ROWS_PER_GROUP", 3)


def aged(hours, **fields):
    old = example(**fields)
    old.record.created_ms -= int(hours * HOUR_MS)
    return old


def test_what_is_added_is_read_back_whole(redis, store):
    archive = open_archive(redis, store)
    assert archive.sequences() == range(0) and archive.read([0]) == [] and list(archive.scan()) == []
    given = Example(
        record=record(n=2, user="ada"),
        choice=1,
        reward=0.0,
        correction="=1+1\n\x00é",
        reward_weight=0.25,
        source="other",
        fate="stale",
        prompt="Which?",
        answer="b",
        options=("a", "b"),
        group=7,
        turn=2,
        episode_reward=0.0,
    )
    archive.add([given])
    (found,) = ArchiveReader(store, POLICY).read([0])
    given.record.outputs[0].Clear()
    assert found == replace(given, sequence=0, archived_ms=found.archived_ms)
    (row,) = rows_in(store)
    assert (row["user"], row["index"], row["reward"], row["logprobs"]) == ("ada", 1, 0.0, [-1.0])
    assert (row["prompt"], row["answer"], row["correction"]) == ("Which?", "b", given.correction)


def test_small_additions_fill_few_files_and_any_row_can_be_read(redis, store, small_files):
    archive = open_archive(redis, store)
    for first in range(0, 20, 2):
        archive.add([example(first), example(first + 1)])
    assert len(store.names(FOLDER)) == 3 and len(rows_in(store)) == archive.row_count() == 20
    assert archive.sequences() == range(20)
    assert [row.reward for row in archive.read([19, 3, 20, -1, 8, 3])] == [19, 3, 8, 3]
    assert [row.reward for row in archive.scan(7)] == list(range(7, 20))


def test_a_key_that_is_there_is_replaced_in_its_place_also_after_a_restart(redis, store, small_files):
    examples = [aged(20 - hours) for hours in range(20)]
    open_archive(redis, store).add(examples)
    copy = example(5.0, source="digest")
    copy.record.id = examples[9].record.id  # with another time
    archive = open_archive(redis, store)
    archive.add([replace(examples[1], reward=-1.0), replace(examples[1], reward=-2.0)])
    archive.add([copy])
    assert [row["reward"] for row in rows_in(store)] == [1, -2, *[1] * 7, 5, *[1] * 10]


def test_rows_expire_and_their_sequences_are_not_used_again(redis, store, small_files, monkeypatch):
    archive = open_archive(redis, store, retention="10h")
    archive.add([aged(11), *(aged(9) for _ in range(9)), aged(1), aged(1000, source="old logs")])
    assert len(rows_in(store)) == 11
    monkeypatch.setattr(archive_module, "now_ms", lambda: now_ms() + 2 * HOUR_MS)
    archive.trim()
    assert [row["sequence"] for row in rows_in(store)] == [9, 10] and archive.sequences() == range(9, 11)
    monkeypatch.setattr(archive_module, "now_ms", lambda: now_ms() + 10 * HOUR_MS)
    archive.trim()
    assert rows_in(store) == []
    monkeypatch.undo()
    open_archive(redis, store).add([example()])
    assert [row["sequence"] for row in rows_in(store)] == [11]


def test_a_retention_of_nothing_empties_it(redis, store):
    open_archive(redis, store).add([example()])
    archive = open_archive(redis, store, retention="0s")
    archive.trim()
    archive.add([example(), example(source="digest")])
    assert rows_in(store) == []


def test_the_oldest_go_beyond_the_size_also_when_it_is_lowered(redis, store):
    archive = open_archive(redis, store, max_gib=2**-12)  # 256 KiB
    archive.add(replace(example(number), prompt=os.urandom(4000).hex()) for number in range(100))
    assert 2**17 < store.size_of_folder(FOLDER) <= 2**18
    kept = [row["reward"] for row in rows_in(store)]
    assert kept == list(range(100 - len(kept), 100))
    open_archive(redis, store, max_gib=2**-13).trim()
    assert 2**16 < store.size_of_folder(FOLDER) <= 2**17 and rows_in(store)[-1]["reward"] == 99


@pytest.mark.parametrize("stalled_in", ["write", "move"])
def test_a_trainer_that_stalls_and_loses_its_lease_overwrites_nothing(redis, store, monkeypatch, stalled_in):
    former = open_archive(redis, store)
    former.add([example(0)])
    real = getattr(store, stalled_in)

    def stalled(*arguments):
        monkeypatch.undo()
        open_archive(redis, store).add([example(2)])
        real(*arguments)

    monkeypatch.setattr(store, stalled_in, stalled)
    with pytest.raises((LeaseLost, FileNotFoundError)):
        former.add([example(1)])
    assert [row["reward"] for row in rows_in(store)] == [0, 2]
    assert store.names(f"{POLICY}/archive-staging") == []


def test_a_damaged_file_costs_only_its_own_rows(redis, store, small_files, caplog):
    open_archive(redis, store).add(example(number) for number in range(20))
    damaged = Path(store.name, FOLDER, sorted(store.names(FOLDER))[1])
    damaged.write_bytes(damaged.read_bytes()[:-100])
    archive = open_archive(redis, store)
    assert [row.reward for row in archive.read([0, 9, 19])] == [0, 19]
    archive.trim()
    assert [row["reward"] for row in rows_in(store)] == [*range(8), *range(16, 20)]
    assert f"{damaged.name} is damaged" in caplog.text


def test_a_lack_of_memory_is_not_taken_for_damage(redis, store, monkeypatch):
    archive = open_archive(redis, store)
    archive.add([example(0)])

    def fail(*_, **__):
        raise pyarrow.ArrowMemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(files.pq, "ParquetFile", fail)
        archive.add([example(1)])
    assert [row["reward"] for row in rows_in(store)] == [0]


def test_a_file_of_a_later_format_is_left_alone(redis, store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "CHUNKS_FORMAT", LATEST[ARCHIVE_FILE] + 1)
        open_archive(redis, store).add([example()])
    with pytest.raises(UnknownFormat, match="upgrade"):
        open_archive(redis, store).add([example()])
    assert len(rows_in(store)) == 1
