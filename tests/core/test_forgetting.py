import json

import pytest

from liveloop_core.log.events import read_events
from liveloop_core.versions import publishing
from liveloop_core.versions import release as releases
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replicas
from liveloop_proto.v1.version_pb2 import Base, Manifest
from tests.core.helpers import KEYS, POLICY, policy_config

BASE = Base(kind="language", model="owner/name")


@pytest.fixture
def registry(redis, store):
    registry = Registry(redis, store, POLICY)
    registry.open(BASE, ["model"])
    return registry


@pytest.fixture
def publish(registry, redis, store):
    """Version N is made at N seconds, just after its one step."""

    def describe(release, change):
        number = registry.next_number(release)
        change.add("XADD", KEYS.events, 1000 * number - 1, "event", json.dumps({"parent": number - 1}))
        report = json.dumps({"lineage": store.put(f"{POLICY}/lineage/0", b"", ".json.gz").path})
        return Manifest(instance=POLICY, version=number, created_ms=1000 * number, report=report)

    def publish(count, **release):
        config = policy_config(release={"keep": 2} | release)
        for _ in range(count):
            publishing.publish(registry, Replicas(redis, POLICY), config, describe)

    return publish


def known(registry):
    return [manifest.version for manifest in registry.manifests(1000)]


def test_only_the_newest_versions_and_the_base_are_remembered(registry, publish, redis, store):
    publish(12, remember=5)
    assert known(registry) == [0, 8, 9, 10, 11, 12]
    assert len(store.names(f"{POLICY}/lineage/0")) == 5
    assert [event["parent"] for event in read_events(redis, KEYS.events, 100)] == [7, 8, 9, 10, 11]
    redis.flushall()
    registry.open(BASE, ["model"])
    assert known(registry) == [0, 8, 9, 10, 11, 12]
    publish(1, remember=5)
    assert known(registry) == [0, 9, 10, 11, 12, 13]


def test_a_version_is_remembered_for_as_long_as_it_keeps_its_weights(registry, publish):
    publish(1)
    registry.decide(lambda release, _: releases.pin(release, 1))
    publish(9, remember=3)
    assert known(registry) == [0, 1, 8, 9, 10]
    assert [manifest.version for manifest in registry.manifests(2, before=9)] == [1, 8]  # a page is full
    registry.decide(lambda release, _: releases.resume(release, policy_config().release))
    publish(3, remember=3)
    assert known(registry) == [0, 11, 12, 13]


def test_a_lowered_limit_is_reached_by_degrees(registry, publish):
    publish(80)
    publish(1, remember=4)
    assert known(registry) == [0, *range(65, 82)]
    publish(1, remember=4)
    assert known(registry) == [0, 79, 80, 81, 82]
