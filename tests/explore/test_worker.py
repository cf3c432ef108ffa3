"""The process that searches a large log or archive, and the indexes that it keeps."""

import os
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from liveloop_core.archive import search
from liveloop_core.archive.examples import Example
from liveloop_core.archive.files import File, Summary
from liveloop_core.archive.filters import Filter
from liveloop_core.archive.index import Texts
from liveloop_core.archive.index_cache import IndexCache, Name
from liveloop_core.log.writer import Log
from liveloop_core.privacy.archived import erase_subject
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.versions.store import Store
from liveloop_policies.contents import Contents
from liveloop_server.explore import searcher
from liveloop_server.explore.worker import Worker
from tests.explore.helpers import LIST, archive_of, ids, listed, post_review, record_of, search_apart
from tests.s3_server import BUCKET, S3Server
from tests.serving import POLICY, Server, ok, refusal

ONE_ROW = np.zeros(1, np.uint16)


def workers():
    children = psutil.Process().children()
    return [own for own in children if own.status() != "zombie" and Worker.__module__ in own.cmdline()]


def in_temporary_files(text):
    """Those of this process that have no name, as SQLite's have none."""
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if str(path.readlink()).endswith("(deleted)") and text in path.read_bytes():
                return True
    return False


def erase(server, user):
    policy = server.policy
    assert list(erase_subject(policy.client, policy.registry.store, POLICY, [], Subject(USER, user)))


def test_a_worker_of_lower_priority_gives_what_the_replica_does(start_server, monkeypatch):
    server = start_server(rewards={"functions": {"size": {"call": "builtins:len"}}, "window": "10m"})
    logged = record_of(server, "a Refund please", ["no", "yes"], task="billing", metadata='{"prompt":2}')
    Log(server.policy.client).append([(POLICY, logged)])
    ok(post_review(server, logged.id, index=1, correction="at once"))
    long = record_of(server, "the REFUND " + "and so on " * 400, user="ada")
    long.turn.follows = b"an earlier turn"
    archive_of(server).add([Example(record=long, reward=-1.0, feedback="too long")])
    queries = [{"q": "refund", "limit": 1}, {"sort": "worst"}, {"q": "at once"}]
    monkeypatch.setattr(searcher, "_is_large", lambda _: False)
    expected = [listed(server, **asked) for asked in queries]
    assert list(map(len, expected)) == [2, 1, 1] and not workers()

    monkeypatch.undo()
    search_apart(monkeypatch)
    assert [listed(server, **asked) for asked in queries] == expected
    (worker,) = workers()
    assert worker.nice() == min(19, os.nice(0) + 1)
    assert not any("libtorch" in mapped.path for mapped in worker.memory_maps())
    assert refusal(server.http.get(LIST, params={"q": "a", "cursor": "x"}), 400)["param"] == "cursor"
    erase(server, "ada")
    assert ids(server, q="refund") == [logged.id]
    server.close()
    assert not worker.is_running()


def test_a_deleted_users_text_leaves_the_indexes_without_a_search(server, shared_redis, store, monkeypatch):
    monkeypatch.setattr(search, "CACHE", IndexCache(1 << 30, keeps_texts=True))
    search.CACHE._database.execute("PRAGMA cache_size = 1")  # or so little would stay in memory
    rows = [
        Example(record=record_of(server, "hi", user=user), feedback=f"{user}'s secret " * 9000)
        for user in "ab"
    ]
    archive_of(server).add(rows)
    assert len(ids(server, q="secret")) == 2 and not workers()
    worker = Worker(shared_redis.url, store.location)
    worker.look_at(POLICY)
    assert in_temporary_files(b"a's secret")
    erase(server, "a")
    worker.look_at(POLICY)
    assert in_temporary_files(b"b's secret") and not in_temporary_files(b"a's secret")

    listed_before = search.ArchiveSearch(search.listing_of(store, POLICY), Contents())
    search.CACHE.keep_only(f"{store.name}/{POLICY}", [])
    store.delete_folder(f"{POLICY}/archive")
    for _ in range(2):
        assert not any(lead.is_row for lead in listed_before.leads(Filter(text="secret"), None))
    assert not in_temporary_files(b"b's secret")


def test_the_cache_keeps_to_its_size_and_does_without_a_full_disk():
    texts = Texts.of(["x" * 100_000], ONE_ROW)
    cache = IndexCache(max_bytes=350_000, keeps_texts=True)
    built = []

    def get(start):
        name = Name(False, start, "archive", start, "first", -1)
        return cache.get(Texts, name, lambda: built.append(start) or texts).rows_with(b"xx").tolist()

    assert [get(start) for start in [*range(5)] * 2] == [[0]] * 10
    assert built == [0, 1, 2, 3, 4, 0, 1]
    cache.keep_only("archive", [File(4, Summary(0), 1, "first"), File(3, Summary(0), 1, "second")])
    assert 100_000 < cache.nbytes < 101_000

    cache = IndexCache(max_bytes=1 << 30, keeps_texts=True)
    cache._database.execute("PRAGMA max_page_count = 12")
    assert [get(start) for start in (1, 0, 1, 0)] == [[0]] * 4 and built[7:] == [1, 0, 0]


@pytest.mark.long
def test_a_bucket_is_watched_from_the_start_and_a_lost_worker_is_replaced(
    folder, redis, shared_redis, tmp_path, monkeypatch
):
    def start():
        return closing(Server(folder, shared_redis.url, Store(f"s3://{BUCKET}/own"), tmp_path / "spool"))

    monkeypatch.setattr("liveloop_core.archive.archive.ROWS_PER_FILE", 4)
    monkeypatch.setattr(searcher, "WATCHED_FROM_START", 0)
    monkeypatch.setattr(searcher, "NICENESS", 1)
    with S3Server(tmp_path / "s3") as s3:
        s3.use(monkeypatch)
        with start() as server:
            records = [record_of(server, f"order {number % 2}", user=f"u{number}") for number in range(10)]
            archive_of(server).add([Example(record=own, reward=at) for at, own in enumerate(records)])
            odd = [record.id for record in records[1::2]]
            assert ids(server, q="ORDER 1", sort="worst", limit=2) == odd and not workers()
        with start() as server:
            server.http.timeout = 300  # a busy machine is slow to start a worker
            (worker,) = workers()
            assert ids(server, q="ORDER 1", sort="worst", limit=2) == odd
            assert server.inference(odd[0])["archived"]
            erase(server, "u1")
            assert ids(server, q="order 1", sort="worst") == odd[1:]

            worker.kill()
            worker.wait()
            assert ids(server, q="order 1", sort="worst") == odd[1:]

            s3.process.kill()
            assert "store fails" in refusal(server.http.get(LIST, params={"q": "order"}), 503)["message"]
