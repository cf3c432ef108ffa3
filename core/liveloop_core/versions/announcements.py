"""Hearing that a release has changed. An announcement can be lost, so a listener also looks by itself."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys

# Waits up to so many seconds, and says whether an announcement came.
WaitForAnnouncement = Callable[[float], bool]


@contextmanager
def release_announcements(client: Redis, instances: Iterable[str]) -> Iterator[WaitForAnnouncement]:
    with client.pubsub(ignore_subscribe_messages=True) as subscription:
        subscription.subscribe(*(Keys(name).release for name in instances))
        yield lambda seconds: subscription.get_message(timeout=seconds) is not None
