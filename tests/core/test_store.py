import hashlib

import pytest

from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.versions.store import Store


@pytest.fixture(params=["folder", "fsspec"])
def store(request, tmp_path):
    return Store(str(tmp_path / "store") if request.param == "folder" else f"memory://{tmp_path.name}/")


def test_every_blob_gets_a_new_name(store):
    blob = store.put("a/weights", b"content", ".bin")
    assert blob.sha256 == hashlib.sha256(b"content").hexdigest()
    assert store.put("a/weights", b"content", ".bin").path != blob.path
    assert store.get(blob) == b"content"


@pytest.mark.parametrize(
    ("damaged", "message"), [(b"cont", "truncated"), (b"", "truncated"), (b"cOntent", "checksum")]
)
def test_a_damaged_blob_is_refused(store, damaged, message):
    blob = store.put("a", b"content", ".bin")
    store.write(blob.path, damaged)
    with pytest.raises(BadVersion, match=message):
        store.get(blob)


def test_a_deleted_blob_is_missing(store):
    blob = store.put("a", b"content", ".bin")
    store.delete(blob.path)
    store.delete(blob.path)
    assert not store.exists(blob.path)
    with pytest.raises(BadVersion, match="missing"):
        store.get(blob)


def test_a_listing_holds_only_whole_files(store):
    assert store.names("a") == []
    store.write("a/1.json", b"first")
    store.write("a/1.json", b"second")
    assert store.names("a") == ["1.json"]
    assert store.read("a/1.json") == b"second"


def test_a_path_cannot_leave_the_store(store):
    with pytest.raises(BadVersion, match="outside the store"):
        store.write("a/../../beside", b"")


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "a" / "taken").mkdir(parents=True)
    store = Store(str(tmp_path))
    with pytest.raises(IsADirectoryError):
        store.write("a/taken", b"content")
    assert store.names("a") == ["taken"]


def test_an_unknown_protocol_is_named():
    with pytest.raises(ConfigError, match="nosuch://bucket"):
        Store("nosuch://bucket")
