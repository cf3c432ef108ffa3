import pytest
from redis import DataError, ResponseError

from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import connect
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change, apply, read_each, read_hashes
from tests.core.helpers import KEYS, POLICY, record
from tests.redis_server import RedisServer


def write(name, *guards):
    change = Change()
    for field, value in guards:
        change.expect(KEYS.reports, field, value)
    change.add("HSET", KEYS.marks, name, b"\x00\xff")
    change.add("HINCRBY", KEYS.counts, "writes", 1)
    return change


def test_each_change_is_applied_whole_or_not_at_all(redis):
    redis.hset(KEYS.reports, "held", "1")
    changes = [
        write("a", ("held", b"1"), ("absent", None)),
        write("b", ("held", b"2"), ("absent", None)),
        write("c", ("held", b"1"), ("absent", b"1")),
        write("d", ("held", None)),
        Change(),
        write("e"),
    ]
    assert apply(redis, KEYS, changes) == [True, False, False, False, True, True]
    assert redis.hgetall(KEYS.marks) == {b"a": b"\x00\xff", b"e": b"\x00\xff"}
    assert redis.hget(KEYS.counts, "writes") == b"2"


@pytest.mark.parametrize("holder", [None, "theirs"])
def test_a_lease_that_lapsed_or_was_taken_fences_every_change(redis, holder):
    if holder:
        redis.set(KEYS.lease, holder)
    with pytest.raises(LeaseLost):
        Lease(redis, POLICY, token="mine").apply(write("a"), write("b"))
    assert not redis.exists(KEYS.marks, KEYS.counts)


def test_the_holder_of_the_lease_writes(redis):
    redis.set(KEYS.lease, "mine")
    lease = Lease(redis, POLICY, token="mine")
    assert lease.apply(write("a")) == [True]
    assert lease.apply() == []


def test_a_change_may_hold_more_arguments_than_lua_unpacks_at_once(redis):
    assert apply(redis, KEYS, [Change(commands=[("HINCRBY", KEYS.counts, "n", 1)] * 5000)]) == [True]
    assert redis.hget(KEYS.counts, "n") == b"5000"


def test_a_full_redis_refuses_records_and_can_still_be_trimmed(tmp_path):
    with RedisServer(tmp_path) as server, connect(server.url) as client:
        Log(client).append([(POLICY, record())])
        client.config_set("maxmemory", 1)
        with pytest.raises(ResponseError, match="maxmemory"):
            Log(client).append([(POLICY, record())])
        apply(client, KEYS, [Change(commands=[("XTRIM", KEYS.records, "MAXLEN", 0)])])
        assert (client.xlen(KEYS.records), client.hget(KEYS.counts, "logged")) == (0, b"1")


def test_many_keys_are_read_in_order_with_the_missing_ones(redis):
    names = [KEYS.inference(str(number)) for number in range(600)]
    for name in names[1::2]:
        redis.hset(name, "own", name)
    assert read_hashes(redis, KEYS, names) == [redis.hgetall(name) for name in names]
    assert read_each(redis, KEYS, "HMGET", names[:2], "absent", "own") == [
        [None, None],
        [None, names[1].encode()],
    ]
    assert read_hashes(redis, KEYS, []) == []


def test_every_kind_of_argument_arrives_as_it_was_and_others_are_refused(redis):
    values = ["é €", b"\x00\xff\r\n", 2**64, -1, 0.1, 1e-300, ""]
    apply(redis, KEYS, [Change(commands=[("RPUSH", KEYS.extras, *values)])])
    assert redis.lrange(KEYS.extras, 0, -1) == [
        v if isinstance(v, bytes) else str(v).encode() for v in values
    ]
    with pytest.raises(DataError):
        redis.set(KEYS.lease, None)
