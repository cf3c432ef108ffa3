"""What the join makes of a real server's answers, once their window has passed."""

from liveloop_core.log.records import records_in
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_trainer.join.joiner import Joiner
from tests.serving import POLICY
from tests.trainer.joining import PAST_WINDOW, clock_ahead
from tests.waiting import wait_for

MISSING = {"rewards": {"missing": 0}}
KEYS = Keys(POLICY)


def logged_id(redis, position):
    wait_for(lambda: redis.xlen(KEYS.records) > position, "the record")
    (record,) = records_in(redis.xrange(KEYS.records)[position][1])
    return record.id


def is_marked_unread(redis, inference_id):
    return redis.hexists(KEYS.inference(inference_id), "unread")


def after_the_window(server, *ids):
    """For each choice: the reward that it is queued with, or why it is dropped."""
    server.status()  # which waits for the outbox
    lease = Lease(server.policy.client, POLICY)
    lease.client.set(KEYS.lease, lease.token)
    joiner = Joiner(lease, server.policy.config, lambda _: None)
    with clock_ahead(PAST_WINDOW):
        joiner.step()
    choices = [choice for name in ids for choice in _choices(server.inference(name))]
    return [choice["reward"] if choice["fate"] == "waiting" else choice["fate"] for choice in choices]


def _choices(inference):
    """A step is its own only choice."""
    return inference.get("choices", [inference])
