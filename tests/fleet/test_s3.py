"""The store on a real S3 server."""

import random
import signal
import sys
from contextlib import closing

import fsspec
import pytest

from liveloop_core.archive.reader import ArchiveReader
from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.privacy.archived import erase_subject
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.versions import expiring
from liveloop_core.versions import store as stores
from liveloop_core.versions.expiring import ExpiringFiles
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store
from liveloop_proto.v1.version_pb2 import Base
from tests.archive.helpers import example, open_archive
from tests.catching_up.site import TRAIN, Site, chat
from tests.fleet.looping import BANDIT, play, running_loop, wait_until_served
from tests.ports import reserved_port
from tests.s3_server import BUCKET, KEY, SECRET
from tests.serving import POLICY, Server


@pytest.fixture
def location(s3, monkeypatch, tmp_path):
    s3.use(monkeypatch)
    return f"s3://{BUCKET}/{tmp_path.name}"


@pytest.fixture
def store(location):
    return Store(location)


@pytest.fixture
def impatient(location, monkeypatch):
    """Makes a store that soon gives up."""
    quick = {"read_timeout": 0.1, "retries": {"total_max_attempts": 1}}
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": quick})
    return lambda: Store(location)


def assert_every_use_fails(store, cause=None):
    uses = (store.read, store.exists, store.names, store.delete, store.size_of_folder, store.delete_folder)
    for use in (*uses, lambda path: store.write(path, b"x")):
        with pytest.raises(OSError, match=cause) as raised:
            use("a/b")
        assert not isinstance(raised.value, FileNotFoundError), "which would pass for a lost version"
        assert f"s3://{BUCKET}/" in str(raised.value)
        assert KEY not in str(raised.value) and SECRET not in str(raised.value)


def test_files_are_written_listed_checked_and_deleted(store, location):
    elsewhere = Store(location)
    assert (elsewhere.names("a"), elsewhere.size_of_folder("a"), elsewhere.exists("a/1.json")) == (
        [],
        0,
        False,
    )
    blob = store.put("a", b"content", ".bin")
    for text in (b"first", b"second"):
        store.write("a/1.json", text)
        assert elsewhere.read("a/1.json") == text
    store.write("ab/other", b"")
    assert sorted(elsewhere.names("a")) == sorted(["1.json", blob.path[2:]])
    assert (elsewhere.size_of_folder("a"), elsewhere.get(blob)) == (13, b"content")
    store.write(blob.path, b"cOntent")
    with pytest.raises(BadVersion, match="checksum"):
        elsewhere.get(blob)
    for _ in range(2):
        store.delete(blob.path)
        store.delete_folder("a")
    with pytest.raises(BadVersion, match="missing"):
        elsewhere.get(blob)
    assert (elsewhere.names("a"), elsewhere.names("ab")) == ([], ["other"])


def test_an_archive_is_added_to_and_erased_from(store, location, redis):
    Registry(redis, store, POLICY).open(Base(), [])
    archive = open_archive(redis, store, POLICY)
    archive.add([example(0, user="ada"), example(1)])
    assert len(list(erase_subject(redis, Store(location), POLICY, [], Subject(USER, "ada")))) == 1
    archive.add([example(2)])
    assert [row.reward for row in ArchiveReader(Store(location), POLICY).read(range(3))] == [1, 2]
    assert len(store.names(f"{POLICY}/archive")) == 1 and store.names(f"{POLICY}/archive-staging") == []
    with pytest.raises(FileNotFoundError):  # on which the fence against a former holder of the lock rests
        store.move(f"{POLICY}/archive-staging/cleared", f"{POLICY}/archive/file")


@pytest.mark.long
def test_a_large_file_travels_in_parts(store):
    data = random.randbytes(110 << 20)
    assert store.get(store.put("a", data, ".bin")) == data


def test_versions_are_swapped_in_collected_and_outlive_redis(
    store, location, redis, shared_redis, tmp_path, monkeypatch
):
    # The watch keeps a good version: whichever is live when it first looks, and any that it vouches for.
    monkeypatch.setattr("liveloop_core.gates.decline.watch.Watch.observe", lambda *_, **__: [])
    with running_loop(shared_redis.url, store, tmp_path, release={"keep": 1}) as (client, _):
        for batches in range(1, 5):
            play(client)
            latest = wait_until_served(client, batches)["latest_version"]
        kept = [version["version"] for version in client.versions(POLICY) if version["stored"]]
        back = client.rollback(POLICY)["version"]
    assert latest == 4 and 1 not in kept and back == 3
    assert len(store.names(f"{POLICY}/weights")) == 2 * (len(kept) - 1)  # an actor and a critic, but for 0

    redis.flushall()
    with closing(Server(None, shared_redis.url, Store(location), tmp_path / "late", **BANDIT)) as late:
        assert late.is_ready() and late.status()["version"] == back


@pytest.mark.long
def test_media_files_expire_and_keep_to_their_quota(store, monkeypatch):
    clock = [10**12]
    monkeypatch.setattr(expiring, "now_ms", lambda: clock[0])
    files, blobs = ExpiringFiles(store, "media", 160, 16 * 5000), []
    for _ in range(10):
        clock[0] += 1
        blobs.append(files.put(random.randbytes(20_000)))
    assert [store.exists(blob.path) for blob in blobs] == [False] * 5 + [True] * 5
    clock[0] += 171_000
    later = files.put(b"later")
    files.sweep()
    assert store.get(later) == b"later" and not any(store.exists(blob.path) for blob in blobs)


def test_wrong_credentials_and_an_absent_server_are_os_errors(impatient, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}-wrong")
    assert_every_use_fails(impatient())
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{KEY}\n")  # as `echo` leaves it in a secret
    assert_every_use_fails(impatient())
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserved_port()}")
    assert_every_use_fails(impatient(), "Could not connect")


@pytest.mark.long
def test_a_server_that_hangs_is_given_up_on(s3, store, impatient, monkeypatch):
    monkeypatch.setattr(stores, "_WRITE_SECONDS", 0.2)
    monkeypatch.setattr(stores, "_SLOWEST_BYTES_PER_SECOND", float("inf"))
    s3.process.send_signal(signal.SIGSTOP)
    try:
        assert_every_use_fails(impatient(), "(?i)timeout")
        with pytest.raises(OSError, match="Timeout"):
            store.write("large", bytes(30 << 20))
    finally:
        s3.process.send_signal(signal.SIGCONT)
    assert not store.exists("large")


@pytest.mark.parametrize(
    "location", ["s3://", f"s3://{KEY}:{SECRET}/x@bucket", f"s3://bucket?secret={SECRET}"]
)
def test_a_location_holds_a_bucket_and_no_credentials(location):
    with pytest.raises(ConfigError, match="s3://BUCKET/PREFIX") as raised:
        Store(location)
    assert SECRET not in str(raised.value)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(ConfigError, match=r"install liveloop\[s3\]"):
        Store("s3://bucket")


@pytest.mark.long
def test_a_file_is_learned_and_its_user_unlearned(start_server, store, capsys, tmp_path):
    site = Site(start_server(train=TRAIN), capsys, tmp_path)
    path = site.write("a.jsonl", [chat(f"q{at}", "yes", user=f"user{at % 4}") for at in range(16)])
    with site.client, site.trainer():
        assert site.run("learn", POLICY, path)["version"] == 2
        (caught_up,) = site.run("delete", POLICY, "--user", "user0", "--retrain")["catch_ups"]
    assert caught_up["served"] and len(site.rows()) == 12
    # This server goes on listing a folder that has no files.
    assert not any(store.names(f"{POLICY}/imports/{name}") for name in store.names(f"{POLICY}/imports"))
