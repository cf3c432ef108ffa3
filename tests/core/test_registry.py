import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from liveloop_core.config import ReleaseConfig
from liveloop_core.errors import BadVersion, ConfigError, NotFound, UnknownFormat
from liveloop_core.formats import FORMAT, LATEST
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions import release as releases
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.version_pb2 import Base, Manifest, Release
from tests.core.helpers import KEYS, POLICY
from tests.waiting import wait_for

LATER = LATEST["Manifest"] + 1
BASE = Base(kind="language", model="owner/name", hashes={"weights": "w", "tokenizer": "t"})


@pytest.fixture
def registry(redis, store):
    registry = Registry(redis, store, POLICY)
    registry.open(BASE, ["model"])
    return registry


def publish(registry):
    def decision(release, change):
        registry.add(change, Manifest(instance=POLICY, version=(number := registry.next_number(release))))
        return releases.publish(release, number, ReleaseConfig())

    version = registry.decide(decision).latest
    registry.archive(registry.manifest(version))
    return version


def test_a_new_instance_serves_its_base(registry):
    assert registry.release() == Release(format=FORMAT)
    assert (registry.manifest(0).base, list(registry.manifest(0).components)) == (BASE, ["model"])
    with pytest.raises(NotFound, match="assistant@1 does not exist"):
        registry.manifest(1)


def test_opening_again_changes_nothing_even_if_the_model_moved(registry):
    publish(registry)
    before = registry.release(), registry.manifests(10)
    registry.open(Base(model="/another/folder", hashes=BASE.hashes), ["model"])
    assert (registry.release(), registry.manifests(10)) == before


def test_an_empty_redis_is_restored_from_the_store(registry, redis):
    for _ in range(11):
        publish(registry)
    registry.decide(lambda release, _: releases.pin(releases.roll_back(release, 7), 3))
    manifests, release = registry.manifests(20), registry.release()
    redis.flushall()
    with pytest.raises(NotFound):
        registry.release()
    registry.open(BASE, ["model"])
    assert registry.manifests(20) == manifests
    assert registry.release() == release
    assert (release.version, release.pinned, release.head) == (3, True, 7)
    assert publish(registry) == 12


def test_a_number_is_not_given_twice_when_redis_loses_its_last_writes(registry, redis):
    earlier = redis.hget(KEYS.release, "state")
    publish(registry), publish(registry)
    redis.hset(KEYS.release, "state", earlier)
    assert publish(registry) == 3


@pytest.mark.parametrize("redis_is_lost", [False, True])
def test_a_changed_base_model_is_refused(registry, redis, redis_is_lost):
    if redis_is_lost:
        redis.flushall()
    with pytest.raises(ConfigError, match="other/model has other weights files"):
        registry.open(Base(model="other/model", hashes={"weights": "x", "tokenizer": "t"}), ["model"])
    assert registry.manifest(0).base == BASE


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (json.dumps({"format": LATER, "version": 1, "novel": 1}).encode(), UnknownFormat, "upgrade"),
        (b'{"format": 1, "vers', BadVersion, r"versions/1\.json in the store is not a manifest"),
        (b"\xff\xfe", BadVersion, "not a manifest"),
    ],
)
def test_a_stored_manifest_that_cannot_be_read_restores_nothing(
    registry, redis, store, content, error, message
):
    store.write(f"{POLICY}/versions/1.json", content)
    redis.flushall()
    with pytest.raises(error, match=message):
        registry.open(BASE, ["model"])
    assert redis.keys() == []


def test_versions_whose_base_is_unknown_are_not_restored(registry, redis, store):
    publish(registry)
    store.delete(f"{POLICY}/versions/0.json")
    redis.flushall()
    with pytest.raises(BadVersion, match=r"0\.json, which names the base model"):
        registry.open(BASE, ["model"])


def test_a_newer_format_in_redis_is_refused(registry, redis):
    redis.hset(KEYS.release, "state", Release(format=LATER).SerializeToString())
    redis.hset(KEYS.versions, 0, Manifest(format=LATER).SerializeToString())
    for read in (registry.release, lambda: registry.manifest(0)):
        with pytest.raises(UnknownFormat, match=f"format {LATER}"):
            read()


def test_a_release_that_another_encoder_wrote_can_be_replaced(registry, redis):
    fields_reversed = Release(pinned=True).SerializeToString() + Release(format=FORMAT).SerializeToString()
    redis.hset(KEYS.release, "state", fields_reversed)
    assert not registry.decide(lambda release, _: releases.resume(release, ReleaseConfig())).pinned


def test_simultaneous_decisions_all_take_effect(registry):
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda _: registry.decide(lambda release, _: releases.roll_back(release, 0)), range(40))
        )
    assert registry.release().rewinds == 40


def test_a_decision_without_the_lease_writes_nothing(registry, redis):
    redis.set(KEYS.lease, "theirs")
    change = Change()
    release = releases.publish(registry.read_for(change), 1, ReleaseConfig())
    registry.add(change, Manifest(instance=POLICY, version=1))
    with pytest.raises(LeaseLost):
        registry.try_replace(release, change, lease=Lease(redis, POLICY))
    assert (registry.release().latest, redis.hkeys(KEYS.versions)) == (0, [b"0"])


def test_a_decision_is_announced(registry, redis):
    with redis.pubsub() as listener:
        listener.subscribe(KEYS.release)
        wait_for(listener.get_message, "the subscription")
        publish(registry)
        assert wait_for(listener.get_message, "the announcement")["data"] == b"1"


def test_versions_are_listed_a_page_at_a_time(registry):
    for _ in range(4):
        publish(registry)
    pages = [
        registry.manifests(2),
        registry.manifests(2, 3),
        registry.manifests(2, 1),
        registry.manifests(2, 0),
    ]
    assert [[manifest.version for manifest in page] for page in pages] == [[3, 4], [1, 2], [0], []]
