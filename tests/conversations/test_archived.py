"""A long conversation is stored once in the archive, and each row comes back whole."""

from dataclasses import replace

from liveloop_core.archive import archive as archive_module
from liveloop_core.archive import backfill
from liveloop_core.archive.sharing import MAX_WHOLE_TOKENS
from liveloop_core.units import now_ms
from tests.archive.helpers import open_archive, rows_in
from tests.archive.test_feedback import Site
from tests.conversations.helpers import archived, newest_words, rated, stored_bytes, turns
from tests.core.helpers import POLICY, reward
from tests.privacy.helpers import Admin, files_with
from tests.trainer.joining import Join


def test_the_archive_grows_in_proportion_to_a_conversations_length(redis, store):
    archive = open_archive(redis, store)
    made = turns(120, tokens=300)
    sizes = []
    for some in (made[:12], made[12:60], made[60:]):
        archive.add(rated(some))
        sizes.append(stored_bytes(store))
    assert sizes[2] < 10 * sizes[0] and sizes[2] < 2 * sizes[1]
    assert archived(store) == made
    assert [row.record for row in archive.read([119, 3, 50])] == [made[119], made[3], made[50]]
    for row, own in zip(rows_in(store), made, strict=True):
        tokens = own.language.prompt_token_ids
        assert row["prompt_token_ids"] == (tokens if len(tokens) <= MAX_WHOLE_TOKENS else None)


def test_each_file_needs_no_other_and_keeps_to_its_size(redis, store, monkeypatch):
    monkeypatch.setattr(archive_module, "_FILE_BYTES", 70_000)
    made = turns(30, tokens=300)
    open_archive(redis, store).add(rated(made))
    *others, last = sorted(store.files(f"{POLICY}/archive"), key=lambda file: file.name)
    assert len(others) >= 2 and all(file.size < 70_000 for file in others) and archived(store) == made
    for file in others:
        store.delete(f"{POLICY}/archive/{file.name}")
    assert archived(store) == made[int(last.name.removesuffix(".parquet")) :]


def test_rows_stay_whole_as_earlier_turns_change_and_expire(redis, store, monkeypatch):
    made = turns(6, tokens=MAX_WHOLE_TOKENS)
    for own in made[:4]:
        own.created_ms -= 86_400_000
    archive = open_archive(redis, store, retention="2d")
    archive.add(rated(made))
    archive.edit(rated(made[1::2]), lambda row: replace(row, reward=0.0))
    assert archived(store) == made and [row["reward"] for row in rows_in(store)] == [1, 0] * 3
    monkeypatch.setattr(archive_module, "now_ms", lambda: now_ms() + 100_000_000)
    archive.trim()
    assert archived(store) == made[4:]


def test_a_deletion_takes_the_blocks_that_only_its_rows_had(redis, store, tmp_path):
    kept = turns(3, tokens=MAX_WHOLE_TOKENS, user="ada", episode_id="kept")
    going = turns(2, 1, tokens=MAX_WHOLE_TOKENS, after=kept[1], user="ada", episode_id="going")
    open_archive(redis, store).add(rated([*going, *kept]))
    secrets = [words for own in going for words in newest_words(own)]
    assert files_with(tmp_path, *secrets)
    assert Admin(Join(redis), store).delete(episode_id="going")["deleted"] == 2
    assert not files_with(tmp_path, *secrets) and archived(store) == kept


def test_a_backfill_makes_only_so_many_bytes_whole_at_once(redis, store, monkeypatch):
    monkeypatch.setattr(backfill, "_PAGE_BYTES", 20_000)
    made = turns(20, tokens=100)
    Site(redis, store, archive={"retention": "0s"}).commit(*made, *(reward(own, 1) for own in made))
    site = Site(redis, store)
    pages = [
        [own.example.record for own in page] for page in backfill.backfill_pages(site.lease, site.config)
    ]
    assert [own for page in pages for own in page] == made
    assert all(sum(own.ByteSize() for own in page[:-1]) < 20_000 for page in pages)
