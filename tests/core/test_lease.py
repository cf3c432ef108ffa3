import pytest

from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import DELETION, RELEASE_CONTROLLER, TRAINER, Lease, swap_turn
from liveloop_core.redis.transaction import Change

KEYS = Keys("desk")
# Each role, with the key and the field that docs/formats.md gives it.
STORED = {
    "lease": (TRAINER, None),
    "steward": (RELEASE_CONTROLLER, "holder"),
    "erasing": (DELETION, "token"),
    "turn:2": (swap_turn(2, 5000), "holder"),
}
pytestmark = pytest.mark.parametrize("name", STORED)


def count():
    return Change(commands=[("HINCRBY", KEYS.counts, "writes", 1)])


def test_a_lease_has_one_holder_and_is_stored_as_its_format_says(redis, name):
    role, field = STORED[name]
    key = KEYS.prefix + name
    first = Lease(redis, "desk", role)
    second = Lease(redis, "desk", role)
    assert first.acquire() and not second.acquire()
    assert (redis.hget(key, field) if field else redis.get(key)) == first.token.encode()
    assert 0 < redis.pttl(key) <= role.lapse_ms

    second.give_up()
    assert second.holder() == first.token
    first.give_up()
    assert second.holder() == "" and second.acquire()


def test_a_holder_whose_lease_has_lapsed_is_fenced_off(redis, name):
    role, _ = STORED[name]
    stalled = Lease(redis, "desk", role)
    assert stalled.acquire() and stalled.apply(count()) == [True]

    redis.delete(KEYS.prefix + name)
    with pytest.raises(LeaseLost):
        stalled.renew()
    assert Lease(redis, "desk", role).acquire()
    with pytest.raises(LeaseLost):
        stalled.apply(count())
    assert redis.hget(KEYS.counts, "writes") == b"1"


def test_renewing_puts_off_the_lapse(redis, name):
    role, _ = STORED[name]
    lease = Lease(redis, "desk", role)
    assert lease.acquire()
    redis.persist(KEYS.prefix + name)
    lease.renew()
    assert 0 < redis.pttl(KEYS.prefix + name) <= role.lapse_ms
