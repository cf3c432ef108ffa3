import io
import os
import tarfile
import threading
import tracemalloc

import pytest

from liveloop import LiveloopError
from liveloop._archives import CHUNK_BYTES, Archive, unpack
from tests.serving import HELLO, POLICY, publish

NEVER = threading.Event()


def contents(paths):
    return {path.name: path.read_bytes() for path in paths}


def test_a_version_goes_out_and_comes_back_through_symlinks(connect, server, probing_scorer, tmp_path):
    client = connect(server.address)
    publish(server.policy, probing_scorer)
    files = client.export_version(POLICY, 1, tmp_path / "new" / "out")
    assert sorted((tmp_path / "new" / "out").iterdir()) == files
    (linked := tmp_path / "snapshot").mkdir()
    for path in files:
        (linked / path.name).symlink_to(path)
    assert client.import_version(POLICY, str(linked)) == {"policy": POLICY, "version": 2, "released": True}
    first, second, base = (client.chat(f"{POLICY}@{n}", HELLO, seed=1, max_tokens=12).text for n in (1, 2, 0))
    assert first == second != base
    merged = client.export_version(POLICY, 2, tmp_path / "merged", merged=True)
    assert {"config.json", "model.safetensors"} <= set(contents(merged))


def test_a_refused_transfer_says_why_and_leaves_nothing(connect, server, tmp_path):
    client, folder = connect(server.address), tmp_path / "weights"
    with pytest.raises(LiveloopError, match="@9 does not exist"):
        client.export_version(POLICY, 9, folder / "deep")
    with pytest.raises(LiveloopError, match=r"does not exist.*Pickles.*never loaded"):
        client.import_version(POLICY, folder)
    folder.mkdir()
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(LiveloopError, match=r"no \*\.safetensors.*Pickles.*never loaded"):
        client.import_version(POLICY, folder)
    with pytest.raises(LiveloopError, match="not an empty folder"):
        client.export_version(POLICY, 9, folder)
    (folder / "model.safetensors").write_bytes(bytes(10 << 20))  # more than a message can hold
    with pytest.raises(LiveloopError, match="'other' does not exist"):
        client.import_version("other", folder)
    with pytest.raises(LiveloopError, match="the weights are refused"):
        client.import_version(POLICY, folder)
    os.truncate(folder / "model.safetensors", 70 << 20)
    with pytest.raises(LiveloopError, match="larger than") as caught:
        client.import_version(POLICY, folder)
    assert (caught.value.status, caught.value.code) == (413, "too_large")
    assert len(client.versions(POLICY)) == 1


def test_a_file_that_changes_under_way_is_not_imported(server, tmp_path, monkeypatch, connect):
    def measure_then_cut(*arguments):
        archive = Archive(*arguments)
        os.truncate(path, 10)
        return archive

    (path := tmp_path / "model.safetensors").write_bytes(bytes(100))
    monkeypatch.setattr("liveloop._connecting.Archive", measure_then_cut)
    with pytest.raises(LiveloopError, match="changed while it was being sent"):
        connect(server.address).import_version(POLICY, tmp_path)
    assert len(server.versions()) == 1


def test_only_weights_travel_and_never_whole_in_memory(tmp_path):
    wanted = [tmp_path / name for name in ("adapter_config.json", "a.safetensors", "é" * 99 + ".safetensors")]
    for path, size in zip(
        [*wanted, tmp_path / "optimizer.pt"], [0, 24 * CHUNK_BYTES + 1, 512, 1], strict=True
    ):
        path.write_bytes(os.urandom(size))
    archive = Archive(tmp_path, NEVER)
    assert sum(map(len, archive)) == archive.size
    tracemalloc.start()
    files = unpack(archive, tmp_path / "out", NEVER)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * CHUNK_BYTES
    assert contents(files) == contents(wanted)


def tar_ending_in(name, kind=tarfile.REGTYPE):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        first, last = tarfile.TarInfo("first"), tarfile.TarInfo(name)
        first.size, last.type, last.linkname = 2000, kind, "first"
        tar.addfile(first, io.BytesIO(bytes(2000)))
        tar.addfile(last)
    return data.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        tar_ending_in("../outside"),
        tar_ending_in("inner/file"),
        tar_ending_in("link", tarfile.SYMTYPE),
        tar_ending_in("link", tarfile.LNKTYPE),
        tar_ending_in("fine")[:1000],
        b"<html>",
    ],
    ids=["parent", "nested", "symlink", "hard link", "cut short", "no tar"],
)
def test_only_a_whole_archive_of_flat_files_is_written(data, tmp_path):
    with pytest.raises(LiveloopError, match="the server sent"):
        unpack([data], tmp_path, NEVER)
    assert not list(tmp_path.iterdir())


def test_a_download_that_fails_or_is_given_up_at_its_end_leaves_nothing(tmp_path):
    def failing():
        yield tar_ending_in("fine")
        raise LiveloopError("no answer")

    def abandoned():
        yield tar_ending_in("fine")
        given_up.set()
        yield b""

    given_up = threading.Event()
    for chunks, cause in [(failing(), "no answer"), (abandoned(), "cancelled")]:
        with pytest.raises(LiveloopError, match=cause):
            unpack(chunks, tmp_path / "out", given_up)
        assert not list(tmp_path.iterdir())
