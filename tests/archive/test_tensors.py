"""The row of a finished picture has its latent and conditioning for as long as it lasts, and no longer."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from liveloop_core.archive import archive as archive_module
from liveloop_core.archive import pending
from liveloop_core.archive.archive import Archive
from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import Folder
from liveloop_core.archive.pending import pending_pages, queue_examples
from liveloop_core.config import WorkflowConfig
from liveloop_core.errors import UnknownFormat
from liveloop_core.formats import LATEST
from liveloop_core.log.files import files_of, finished_files, has_its_files
from liveloop_core.privacy.archived import erase_subject
from liveloop_core.privacy.erasing import erase_files
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms
from liveloop_core.versions.expiring import ExpiringFiles
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.version_pb2 import Base
from tests.archive.helpers import open_archive, rows_in, take_lease
from tests.core.helpers import POLICY, record

WORKFLOW = WorkflowConfig(kind="workflow", stages=["first", "second"])


@pytest.fixture
def finished(store):
    """The rows of one request, with a choice for each latent."""
    samples = ExpiringFiles(store, "samples", 3600, 1 << 30)

    def make(latents, prompt=b"prompt", is_picture=False, **context):
        made = record(**context)
        made.diffusion.prompt = "a wall"
        del made.outputs[:]
        for latent in latents:
            output = made.outputs.add(delivered=1).diffusion
            output.media.CopyFrom(samples.put(latent if is_picture else b"picture of " + latent))
            output.media_type = "image/png"
            output.finished.clean.blob.CopyFrom(samples.put(latent))
            for conditioning in (prompt, b"empty"):
                call = output.finished.levels.add().calls.add()
                call.tensors["text"].blob.CopyFrom(samples.put(conditioning))
        return [Example(record=made, choice=choice, reward=1.0) for choice in range(len(latents))]

    return make


def copies(store):
    return sorted(file.read_bytes() for file in Path(store.name).glob("*/archive-pictures/*/*"))


def test_rows_outlive_the_samples_and_share_copies_which_go_with_the_last_of_them(
    redis, store, finished, monkeypatch
):
    archive = open_archive(redis, store, retention="1h")
    old = finished([b"a", b"b"], b"old prompt")
    old[0].record.created_ms = now_ms() - 1_800_000
    (new,) = finished([b"c"])
    archive.add([*old, new])
    store.delete_folder("samples")
    archive.add([replace(new, reward=0.0)])  # a changed thumb comes with the request's own paths

    assert copies(store) == [b"a", b"b", b"c", b"empty", b"old prompt", b"prompt"]
    rows = list(archive.scan())
    read = [[store.get(file) for file in finished_files(row.record.outputs[row.choice])] for row in rows]
    assert read == [
        [b"a", b"old prompt", b"empty"],
        [b"b", b"old prompt", b"empty"],
        [b"c", b"prompt", b"empty"],
    ]
    assert all(has_its_files(store, row.record) for row in rows)
    assert [len(row["tensors"]) for row in rows_in(store)] == [3, 3, 3]
    for later_ms, left in ((1_900_000, [b"c", b"empty", b"prompt"]), (3_700_000, [])):
        monkeypatch.setattr(archive_module, "now_ms", lambda later_ms=later_ms: now_ms() + later_ms)
        archive.trim()
        assert copies(store) == left


def test_a_picture_that_is_its_own_latent_can_be_seen_for_as_long_as_its_row(redis, store, finished):
    open_archive(redis, store).add(finished([b"pixels"], is_picture=True))
    store.delete_folder("samples")
    (row,) = rows_in(store)
    assert row["media"].endswith(".png") and store.read(row["media"]) == b"pixels"
    assert copies(store) == [b"empty", b"pixels", b"prompt"]


@pytest.mark.parametrize(
    "word", [{"reward": None}, {"reward_weight": 0.0}, {"fate": "rejected"}, {"fate": "invalid"}]
)
def test_nothing_is_copied_until_a_row_can_teach(redis, store, finished, word):
    archive = open_archive(redis, store)
    (row,) = finished([b"a"])
    archive.add([replace(row, **word)])
    assert len(rows_in(store)) == 1 and copies(store) == []
    archive.add([row])  # as an operator's review does
    assert copies(store) == [b"a", b"empty", b"prompt"]


def test_a_workflows_row_has_no_copies_and_none_of_the_other_choices(redis, store, finished):
    stage = finished([b"a", b"b"])[0].record
    whole = Record(id=stage.id, created_ms=stage.created_ms, workflow={"stages": [stage]}, outputs=[{}, {}])
    archive = open_archive(redis, store)
    archive.add([Example(record=whole, choice=1, reward=1.0)])
    (row,) = archive.scan()
    assert [own.HasField("diffusion") for own in row.record.workflow.stages[0].outputs] == [False, True]
    assert copies(store) == []


def test_a_row_whose_latent_went_first_is_kept_and_known_to_lack_it(redis, store, finished):
    archive = open_archive(redis, store)
    rows = finished([b"a", b"b"])
    store.delete(rows[0].record.outputs[0].diffusion.finished.clean.blob.path)
    archive.add(rows)
    assert [has_its_files(store, row.record) for row in archive.scan()] == [False, True]


def test_a_deletion_takes_a_users_copies_and_leaves_what_another_shares(redis, store, finished):
    Registry(redis, store, POLICY).open(Base(), [])
    archive = open_archive(redis, store)
    archive.add([*finished([b"a"], b"ada's", user="ada"), *finished([b"b"], b"bob's", user="bob")])
    assert len(list(erase_subject(redis, store, POLICY, [], Subject(USER, "ada")))) == 1
    assert copies(store) == [b"b", b"bob's", b"empty"]


def test_a_deletion_takes_the_copies_of_a_row_that_a_crash_kept_from_being_written(
    redis, store, finished, monkeypatch
):
    Registry(redis, store, POLICY).open(Base(), [])
    archive = open_archive(redis, store)
    archive.add(finished([b"b"], b"bob's", user="bob"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Folder, "write", lambda *_: sys.exit())
        archive.add(finished([b"a"], b"ada's", user="ada"))
    assert b"ada's" in copies(store)
    assert not list(erase_subject(redis, store, POLICY, [], Subject(USER, "ada")))
    assert copies(store) == [b"b", b"bob's", b"empty"]


@pytest.mark.parametrize("waits_in", [POLICY, "second"])
def test_a_deletion_leaves_a_sample_that_anothers_row_waits_to_copy(redis, store, finished, waits_in):
    (ada,) = finished([b"a"], b"ada's", user="ada")
    (bob,) = finished([b"b"], b"bob's", user="bob")
    change = Change()
    queue_examples(change, Keys(waits_in), WORKFLOW, [ada, bob])
    apply(redis, Keys(waits_in), [change])
    tombstones = Tombstones({Subject(USER, "ada"): float("inf")})
    erase_files(redis, Keys(POLICY), WORKFLOW, store, set(files_of(ada.record)), tombstones)
    left = sorted(file.read_bytes() for file in Path(store.name).glob("samples/*/*"))
    assert left == [b"b", b"bob's", b"empty", b"picture of b"]


def test_large_conditioning_counts_once_and_never_takes_much_more_than_the_quota(
    redis, store, finished, monkeypatch
):
    quota = 1 << 21
    archive = open_archive(redis, store, max_gib=quota / 2**30)
    requests = [finished([os.urandom(500) for _ in range(4)], os.urandom(60_000)) for _ in range(50)]
    sizes = []
    make_room = Archive._make_room

    def measure(archive):
        files = Path(store.name).glob(f"{POLICY}/archive*/**/*")
        sizes.append(sum(file.stat().st_size for file in files if file.is_file()))
        make_room(archive)

    monkeypatch.setattr(Archive, "_make_room", measure)
    archive.add(row for rows in requests for row in rows)
    kept = list(archive.scan())
    assert max(sizes) < 1.1 * quota
    assert kept[-1].key == requests[-1][-1].key and all(has_its_files(store, row.record) for row in kept)
    assert sum(len(file) == 60_000 for file in copies(store)) == len(kept) / 4 > 0.6 * quota / 60_000


def test_a_backlog_is_applied_in_pages_of_limited_copying(redis, finished, monkeypatch):
    monkeypatch.setattr(pending, "_COPIED_BYTES_PER_PAGE", 2000)
    change = Change()
    rows = [row for _ in range(5) for row in finished([b"a"], os.urandom(1000))]
    queue_examples(change, Keys(POLICY), WORKFLOW, rows)
    apply(redis, Keys(POLICY), [change])
    assert [len(page.changes) for page in pending_pages(take_lease(redis))] == [2, 2, 1]


def test_an_earlier_release_refuses_the_file_whose_copies_it_would_remove(
    redis, store, finished, monkeypatch
):
    open_archive(redis, store).add(finished([b"a"]))
    monkeypatch.setitem(LATEST, "archive file", 4)
    with pytest.raises(UnknownFormat, match="is in format 5"):
        open_archive(redis, store).row_count()
