import json

from liveloop_core.versions.replicas import DEAD_AFTER_MS, Replica, Replicas
from tests.core.helpers import KEYS, POLICY


def test_each_replica_is_listed_with_its_latest_beat_until_it_leaves(redis):
    replicas = Replicas(redis, POLICY)
    for replica in (Replica("b", 0), Replica("a", None), Replica("b", 1, 2, "its checksum does not match")):
        replicas.beat(replica)
    assert replicas.live() == [Replica("a", None), Replica("b", 1, 2, "its checksum does not match")]
    assert Replicas(redis, "other").live() == []
    replicas.leave("b")
    assert replicas.live() == [Replica("a", None)]


def test_a_silent_replica_is_forgotten(redis):
    replicas = Replicas(redis, POLICY)
    replicas.beat(Replica("a", 0))
    entry = json.loads(redis.hget(KEYS.replicas, "a"))
    redis.hset(KEYS.replicas, "a", json.dumps(entry | {"seen_ms": entry["seen_ms"] - DEAD_AFTER_MS - 1}))
    assert replicas.live() == []
    assert not redis.exists(KEYS.replicas)
