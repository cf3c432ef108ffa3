"""The archive's files share a conversation's chunks, against a plain list of whole records."""

import gzip
import random
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest

from liveloop_core.archive import archive as archive_module
from liveloop_core.archive import chunks, sharing
from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import Folder
from liveloop_core.archive.pending import CHANGED, Pending
from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.log.chains import BLOCK_BYTES, NAME_BYTES, split
from liveloop_core.log.fates import DISCARDED
from liveloop_core.privacy.archived import erase_subject
from liveloop_core.privacy.subjects import EPISODE, USER, Subject
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.units import now_ms
from tests.archive.helpers import example, open_archive, rows_in
from tests.conversations.helpers import archived, chunk_files, parquet_files, rated, stored_bytes, turns
from tests.core.helpers import KEYS, POLICY
from tests.privacy.helpers import Admin
from tests.trainer.joining import Join

DAY_MS = 86_400_000
KEPT_DAYS = 3


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(sharing, "BLOCKS_PER_CHUNK", 2)
    monkeypatch.setattr(sharing, "MAX_WHOLE_TOKENS", 0)
    monkeypatch.setattr(archive_module, "ROWS_PER_FILE", 3)


def stored_text(store):
    """The bytes of every block that is anywhere in the store, read with none of liveloop's code."""
    found = set()
    for path in parquet_files(store):
        cells = pq.ParquetFile(path).read(["blocks"])["blocks"].drop_null().to_pylist()
        found |= {block[NAME_BYTES:] for cell in cells for block in cell}
    for path in chunk_files(store):
        text = gzip.decompress(path.read_bytes())[1 + NAME_BYTES :]
        found |= {text[start : start + BLOCK_BYTES] for start in range(0, len(text), BLOCK_BYTES)}
    return found


class Killed(BaseException):
    pass


class History:
    """Random things happen to an archive, and each may be killed or overtaken at any change to the store."""

    def __init__(self, redis, store, seed):
        self.redis = redis
        self.store = store
        self.chance = random.Random(seed)
        self.began_ms = now_ms()
        self.day = 0
        self.rows = {}  # by id: what must be there
        self.said = []  # all turns so far, also those that have gone
        self.mishaps = set()
        Admin(Join(redis), store)
        self.restart()

    def now_ms(self):
        return self.began_ms + self.day * DAY_MS + DAY_MS // 2

    def restart(self, **settings):
        self.archive = open_archive(self.redis, self.store, retention=f"{KEPT_DAYS}d", **settings)

    def new_turns(self, after=None):
        """Of a new chat, or a branch from any turn, in any order."""
        chance = self.chance
        if after is None and self.said and chance.random() < 0.8:
            after = chance.choice(self.said[-6:])
        user = after.context.user if after else chance.choice(["ada", "bob", ""])
        context = {"user": user, "episode_id": chance.choice("xyz")}
        made = turns(chance.randint(1, 3), chance.random(), 200, after, **context)
        for own in made:
            own.created_ms = self.began_ms + self.day * DAY_MS
        self.said += made
        return chance.sample(made, len(made))

    def some_row(self):
        return self.chance.choice(list(self.rows.values()))

    def add(self):
        made = self.new_turns()
        self.attempt(lambda: self.archive.add(rated(made)))
        self.rows |= {own.id: own for own in made}

    def edit(self):
        row = self.some_row()
        self.attempt(lambda: self.archive.edit(rated([row]), lambda own: replace(own, reward=0.0)))

    def discard(self):
        row = self.some_row()
        change = Pending(CHANGED, Example(record=row, fate=DISCARDED))
        self.attempt(lambda: self.archive.apply([change], lambda _: None), [row])

    def delete(self):
        context = self.some_row().context
        by_user = context.user and self.chance.random() < 0.3
        subject = Subject(USER, context.user) if by_user else Subject(EPISODE, context.episode_id)
        field = "user" if by_user else "episode_id"
        going = [own for own in self.rows.values() if getattr(own.context, field) == subject.name]
        self.attempt(lambda: list(erase_subject(self.redis, self.store, POLICY, [], subject)), going, False)

    def expire(self):
        self.day += 1
        going = [own for own in self.rows.values() if own.created_ms < self.now_ms() - KEPT_DAYS * DAY_MS]
        self.attempt(lambda: self.archive.trim(), going)

    def shrink(self):
        before = [own.id for own in archived(self.store)]
        limit = stored_bytes(self.store) - 1
        self.restart(max_gib=limit / 2**30)
        self.archive.trim()
        kept = [own.id for own in archived(self.store)]
        assert 1 <= len(before) - len(kept) <= archive_module.ROWS_PER_FILE
        assert kept == before[len(before) - len(kept) :] and stored_bytes(self.store) <= limit
        self.rows = {own: self.rows[own] for own in kept}
        self.restart()

    def attempt(self, action, going=(), may_be_continued=True):
        """What fails is done again, as a pending change is, and a deletion that is sent again."""
        for own in going:
            del self.rows[own.id]

        def kill():
            self.mishaps.add("killed")
            raise Killed

        def overtake():
            self.mishaps.add("overtaken")
            self.redis.delete(KEYS.archiving)  # as it lapses
            self.restart()
            # The worst that a successor can do is to need the very text that is about to be removed.
            made = self.new_turns(self.chance.choice(going) if going else None) if may_be_continued else []
            self.archive.trim()
            self.archive.add(rated(made))
            self.rows |= {own.id: own for own in made}

        mishap = self.chance.choice([kill, overtake])
        with self.interrupted(mishap) as happened, suppress(Killed, LeaseLost, FileNotFoundError):
            action()
        if happened:
            self.check_rows()
            if mishap is kill:
                self.restart()
                self.archive.trim()
                self.check_text(archived(self.store))
            action()

    @contextmanager
    def interrupted(self, mishap):
        """Just before one of the block's changes to the store, if it makes so many."""
        left = [self.chance.randrange(10)]
        happened = []

        def before(real):
            def change(*arguments):
                left[0] -= 1
                if left[0] == -1:
                    happened.append(True)
                    mishap()
                return real(*arguments)

            return change

        changes = {name: before(getattr(self.store, name)) for name in ("write", "move", "delete")}
        with patch.multiple(self.store, **changes):
            yield happened

    def check_rows(self):
        """All that must be there is, and every row of a file is whole."""
        found = archived(self.store)
        said = {own.id: own for own in self.said}
        assert found == [said[own.id] for own in found]
        assert len(found) == sum(pq.read_metadata(path).num_rows for path in parquet_files(self.store))
        assert self.rows.keys() <= {own.id for own in found}
        return found

    def check_text(self, records):
        needed = {block[NAME_BYTES:] for own in records for block in split(own).blocks.values()}
        assert stored_text(self.store) == needed

    def step(self):
        others = [self.edit, self.discard, self.discard, self.delete, self.expire, self.expire, self.shrink]
        self.chance.choice([self.add] * 5 + others if self.rows else [self.add])()
        assert len(self.check_rows()) == len(self.rows)
        self.check_text(self.rows.values())
        self.archive.find([example()])  # which lets it see what a deletion has changed
        assert self.archive._folder.size() == stored_bytes(self.store)


@pytest.mark.parametrize("seed", [0, *(pytest.param(own, marks=pytest.mark.long) for own in range(1, 6))])
def test_rows_stay_whole_and_no_text_outlives_them_whatever_happens(redis, store, small, monkeypatch, seed):
    history = History(redis, store, seed)
    monkeypatch.setattr(archive_module, "now_ms", history.now_ms)
    for _ in range(40):
        history.step()
    assert history.mishaps == {"killed", "overtaken"}
    assert {row["id"] for row in rows_in(store)} == history.rows.keys()


def test_a_writer_that_stalls_as_it_removes_a_chunk_takes_none_that_is_needed_again(redis, store, small):
    _, going, later = turns(3, tokens=400)
    former = open_archive(redis, store)
    former.add(rated([going]))

    def stalled(path):
        del store.delete
        open_archive(redis, store).add(rated([later]))
        store.delete(path)

    store.delete = stalled
    with pytest.raises(LeaseLost):
        former.apply([Pending(CHANGED, Example(record=going, fate=DISCARDED))], lambda _: None)
    assert archived(store) == [later]


def test_a_conversation_is_stored_once_though_each_turn_is_in_a_file_of_its_own(redis, store, monkeypatch):
    monkeypatch.setattr(archive_module, "ROWS_PER_FILE", 1)
    made = turns(24, tokens=4000)
    sizes = []
    for some in (made[:6], made[6:12], made[12:]):
        open_archive(redis, store).add(rated(some))
        sizes.append(stored_bytes(store))
    assert sizes[1] < 2.2 * sizes[0] and sizes[2] < 2.2 * sizes[1]
    assert ArchiveReader(store, POLICY).read([23])[0].record == made[23]


def test_a_damaged_chunk_costs_the_rows_that_need_it_and_no_later_one(redis, store, small, caplog):
    _, *adas, later = turns(6, tokens=400, user="ada")
    bobs = turns(3, 1, tokens=400, user="bob")
    archive = open_archive(redis, store)
    archive.add(rated(adas[:1]))
    damaged = chunk_files(store)[0]
    archive.add(rated([*adas[1:], *bobs]))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert archived(store) == bobs and f"{damaged.name} is damaged" in caplog.text
    assert len(rows_in(store)) == 7
    archive.add(rated([later]))
    assert archived(store) == [*bobs, later]


def test_a_damaged_file_costs_no_other_files_rows_and_its_chunks_go(redis, store, small):
    adas = turns(5, tokens=400, user="ada")
    bob = turns(2, 1, tokens=400, user="bob")[1]
    open_archive(redis, store).add(rated([bob, *adas]))
    parquet_files(store)[0].write_bytes(b"damaged")
    open_archive(redis, store).trim()
    assert archived(store) == adas[2:]
    assert not stored_text(store) & {block[NAME_BYTES:] for block in split(bob).blocks.values()}


@pytest.mark.parametrize("limit", ["MAX_PER_FILE", "MAX_NAMES"])
def test_beyond_a_limit_on_names_a_file_keeps_its_own_blocks(redis, store, small, monkeypatch, limit):
    monkeypatch.setattr(chunks, limit, 2)
    made = turns(3, tokens=800)
    open_archive(redis, store).add(rated(made))
    assert archived(store) == made and len(chunk_files(store)) == 2


def test_the_footer_of_a_full_file_with_the_most_names_can_be_read(redis, store):
    archive = open_archive(redis, store)
    archive.add(example() for _ in range(archive_module.ROWS_PER_FILE))
    folder = archive._folder
    (file,) = folder.files
    names = " ".join(["f" * 20] * chunks.MAX_PER_FILE)
    with archive._lock.held():
        folder._replace(archive._lock, 0, file.summary.end, sharing.with_blocks(folder.read(file), {}), names)
    assert Folder(store, POLICY).inspect(0).summary.chunks == names
