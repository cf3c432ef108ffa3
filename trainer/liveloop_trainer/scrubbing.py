"""Ridding Redis's files of what the join has dropped because its user or episode was deleted before."""

import logging
import threading
from collections.abc import Collection

from liveloop_core.errors import Unavailable
from liveloop_core.privacy.late_arrivals import scrub_late_arrivals
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import LeaseLost, RedisError

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 10.0  # so that the replay of a spool costs few copies of the log


def keep_scrubbing(client: Redis, instances: Collection[str], stop: threading.Event) -> None:
    """On a thread of its own, since a copy of the log would hold the join up."""
    while not stop.wait(_LOOK_SECONDS):
        for instance in instances:
            try:
                scrub_late_arrivals(client, instance)
            except (RedisError, LeaseLost):
                pass  # the policies that are trained report an outage
            except Unavailable:
                logger.warning("Redis's files hold deleted records of %s for now: see its log", instance)
