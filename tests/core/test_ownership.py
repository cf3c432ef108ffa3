"""A store knows whose it is."""

import json
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack

import pytest

from liveloop_core.config import Config
from liveloop_core.errors import ConfigError, NotOwner
from liveloop_core.redis.connection import connect
from liveloop_core.units import now_ms
from liveloop_core.versions import ownership, publishing
from liveloop_core.versions.expiring import ExpiringFiles
from liveloop_core.versions.ownership import (
    Ownership,
    note_redis_folder,
    owning,
    require_no_other_redis_folder,
)
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replicas
from liveloop_core.versions.store import Store
from liveloop_proto.v1.version_pb2 import Base, Manifest, Release
from liveloop_trainer.daemon import run_trainer
from tests.control.stepping import SPACES
from tests.core.helpers import policy_config
from tests.ports import reserved_port
from tests.processes import LIVELOOP, Up
from tests.s3_server import BUCKET, S3Server
from tests.serving import POLICY, ok, publish
from tests.waiting import wait_for

RELEASE = f"{POLICY}/release.json"


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    """A silence is waited out only where a test shortens this further."""
    monkeypatch.setattr(ownership, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(ownership, "_SILENT_BEATS", 1000)


@pytest.fixture
def other_redis(redis, shared_redis):
    with connect(f"{shared_redis.url}/1") as client:
        yield client


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.long)])
def location(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return str(tmp_path / "store")
    request.getfixturevalue("s3").use(monkeypatch)
    return f"s3://{BUCKET}/{tmp_path.name}"


def run(stack, client, location):
    """What a daemon does at its start."""
    store = Store(location)
    stack.enter_context(owning(client, store, [POLICY]))
    registry = Registry(client, store, POLICY)
    registry.open(Base(), [])
    return registry


def advance(registry):
    """Releases one more version, and returns its number."""

    def next_version(release, change):
        manifest = registry.manifest(0)
        manifest.version = release.latest + 1
        registry.add(change, manifest)
        return Release(version=manifest.version, head=manifest.version, latest=manifest.version)

    return registry.decide(next_version).version


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.json")}


def test_a_second_deployment_is_refused_before_it_writes(
    server, start_server, other_redis, shared_redis, store, tmp_path, probing_scorer
):
    publish(server.policy, probing_scorer)
    ok(server.act("pause"))
    before = files_in(tmp_path / "store")
    with pytest.raises(ConfigError, match=f"{POLICY} in the store .* belongs to another deployment"):
        start_server(f"{shared_redis.url}/1")
    config = Config(policies={POLICY: server.policy.config})
    stop = threading.Event()
    with pytest.raises(ConfigError, match="--store of its own"):
        run_trainer(config, other_redis, store, stop, on_loaded=stop.set)
    assert files_in(tmp_path / "store") == before and other_redis.dbsize() == 0


def test_a_redis_that_loses_its_data_under_a_running_process_is_still_the_owner(redis, other_redis, location):
    with ExitStack() as stack:
        advance(run(stack, redis, location))
        redis.flushall()
        assert advance(run(stack, redis, location)) == 2
        with pytest.raises(ConfigError, match="is running with another Redis"):
            run(stack, other_redis, location)


@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_a_new_redis_restores_what_nobody_runs(redis, other_redis, location, monkeypatch, ending):
    store = Store(location)
    with ExitStack() as stack:
        advance(run(stack, redis, location))
        paths = [f"{POLICY}/owner/{name}" for name in store.names(f"{POLICY}/owner") if name[0] != "."]
        left = {path: store.read(path) for path in paths}
    if ending == "killed":
        monkeypatch.setattr(ownership, "_SILENT_BEATS", 2)
        for path, data in left.items():
            store.write(path, data)
    with ExitStack() as stack:
        assert advance(run(stack, other_redis, location)) == 2


def test_the_first_comes_back_only_to_a_store_that_is_free_and_as_it_left_it(redis, other_redis, location):
    with ExitStack() as first:
        advance(run(first, redis, location))
    with ExitStack() as second:
        run(second, other_redis, location)
        with pytest.raises(ConfigError, match="is running with another Redis"):
            run(second, redis, location)
    with ExitStack() as first:
        assert run(first, redis, location).release().version == 1
    with ExitStack() as second:
        assert advance(run(second, other_redis, location)) == 2
    with ExitStack() as first:
        with pytest.raises(ConfigError, match=f"has trained on.* remove {POLICY}/owner"):
            run(first, redis, location)
        Store(location).delete_folder(f"{POLICY}/owner")
        assert run(first, redis, location).release().version == 1


@pytest.mark.parametrize("is_named", [True, False])
def test_the_first_finds_its_weights_after_a_second_has_trained_on(
    redis, other_redis, location, monkeypatch, is_named
):
    def train(registry, client):
        """Returns the weights of as many versions as are kept."""
        blobs = [registry.store.put(f"{POLICY}/weights", b"weights", "") for _ in range(config.kept_versions)]
        for blob in blobs:

            def describe(release, _, blob=blob):
                return Manifest(version=release.latest + 1, components={"model": {"weights": blob}})

            publishing.publish(registry, Replicas(client, POLICY), config, describe)
        return blobs

    config, store = policy_config(release={"keep": 2}), Store(location)
    with ExitStack() as first:
        kept = train(run(first, redis, location), redis)
    if not is_named:  # as the first release left it
        store.delete_folder(f"{POLICY}/owner")
    with ExitStack() as second:
        registry = run(second, other_redis, location)
        time.sleep(0.002)
        own = train(registry, other_redis)
        for _ in range(4):
            train(registry, other_redis)
        assert all(map(store.get, kept)) and not store.exists(own[0].path)
        later = now_ms() + 31 * 86_400_000
        for module in (ownership, publishing):
            monkeypatch.setattr(module, "now_ms", lambda: later)
        train(registry, other_redis)
        assert not any(store.exists(blob.path) for blob in kept)


def test_a_redis_folder_keeps_a_second_one_out_until_it_is_lost(location, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    store = Store(location)
    note_redis_folder(store, POLICY, first)
    require_no_other_redis_folder(store, POLICY, first)
    with pytest.raises(ConfigError, match=f"another deployment, whose Redis is in {first}"):
        require_no_other_redis_folder(Store(f"{location}/"), POLICY, second)

    note = f"{POLICY}/owner/redis.json"
    assert json.loads(store.read(note)) == {"format": 1, "folder": str(first), "store": location}
    copy = Store(str(tmp_path / "copy"))
    copy.write(note, store.read(note))
    require_no_other_redis_folder(copy, POLICY, second)
    first.rmdir()
    require_no_other_redis_folder(store, POLICY, second)


def test_an_owner_that_was_replaced_while_it_froze_changes_nothing(redis, other_redis, location, monkeypatch):
    with ExitStack() as first, ExitStack() as second:
        with monkeypatch.context() as patch:
            patch.setattr(Ownership, "_keep_beating", lambda own: own._stop.wait())
            frozen = run(first, redis, location)
        with monkeypatch.context() as patch:
            patch.setattr(ownership, "_SILENT_BEATS", 3)
            successor = run(second, other_redis, location)
        before = successor.store.read(RELEASE)
        advance(frozen)
        with pytest.raises(NotOwner, match="belongs to another deployment"):
            frozen.store.delete(RELEASE)
        assert successor.store.read(RELEASE) == before


def test_a_process_that_starts_while_redis_is_down_serves_and_collects_nothing(store):
    store.write(expired := f"{POLICY}/samples/1-old/file", b"")
    with connect(f"redis://127.0.0.1:{reserved_port()}") as down, owning(down, store, [POLICY]):
        files = ExpiringFiles(store, f"{POLICY}/samples", 0.001, 1 << 20)
        assert store.get(files.put(b"picture")) == b"picture"
        with pytest.raises(NotOwner, match="while Redis is down"):
            files.sweep()
    assert store.exists(expired)


def test_a_store_that_names_no_owner_is_adopted(redis, other_redis, location):
    earlier = Registry(redis, Store(location), POLICY)
    earlier.open(Base(), [])
    advance(earlier)
    with ExitStack() as stack:
        assert advance(run(stack, redis, location)) == 2
        with pytest.raises(ConfigError, match="another deployment"):
            run(stack, other_redis, location)


@pytest.mark.long
def test_up_refuses_the_store_of_another_and_restores_its_own(tmp_path):
    up = Up(tmp_path, None, **SPACES, kind="control")
    state = tmp_path / ".liveloop"
    with up:
        ok(up.act("pause"))
        places = [f"--dir={tmp_path / 'second'}", f"--store={state / 'store'}", "--port=0", "--grpc-port=0"]

        def assert_a_second_is_refused():
            before = files_in(state / "store")
            second = subprocess.run([*LIVELOOP, "up", up.config, *places], capture_output=True, timeout=120)
            assert second.returncode == 2 and b"belongs to another deployment" in second.stderr
            assert files_in(state / "store") == before

        wait_for((state / "store" / POLICY / "owner" / "redis.json").exists, "the note")
        assert_a_second_is_refused()
        up.process.kill()
        up.process.wait()
        wait_for(lambda: not up.is_ready(), "the server to end")
        assert_a_second_is_refused()
        shutil.rmtree(state / "redis")
        up.start()
        assert up.status()["paused"]
