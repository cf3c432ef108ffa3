"""Retention for policies that have left the config: their windows close and their data expires as ever."""

import logging
import threading
import time
from collections.abc import Collection

from liveloop_core.config import PolicyConfig
from liveloop_core.errors import LiveloopError
from liveloop_core.log.grading_consumer import GradingConsumer
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.privacy.late_arrivals import scrub_late_arrivals
from liveloop_core.privacy.retirement import expire_files, expire_queue
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import LeaseLost, RedisError
from liveloop_core.redis.lease import Lease
from liveloop_core.versions.former import former_config
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replicas
from liveloop_core.versions.store import Store
from liveloop_trainer.archiving.former import FormerArchives
from liveloop_trainer.join.joiner import Joiner
from liveloop_trainer.steps.joiner import StepJoiner

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 10.0
_LONGEST_RESTART_SECONDS = 3600.0


def keep_trimming_former(
    client: Redis, store: Store, configured: Collection[str], stop: threading.Event
) -> None:
    announced = set[str]()
    unused_since: dict[str, float] = {}
    archives = FormerArchives()
    while not stop.is_set():
        try:
            # The store lists them at once, where Redis would have to go through all its keys.
            names = sorted(set(store.names("")).difference(configured))
        except OSError:
            names = []  # the policies that are trained report an outage
        for name in names:
            if _trim(client, store, name, stop, unused_since, archives) and name not in announced:
                logger.info(
                    "%s is not in the config: its log expires, and `liveloop retire` removes all", name
                )
                announced.add(name)
        stop.wait(_LOOK_SECONDS)


def _trim(
    client: Redis,
    store: Store,
    name: str,
    stop: threading.Event,
    unused_since: dict[str, float],
    archives: FormerArchives,
) -> bool:
    """Says whether it is a policy of this Redis that nobody serves or trains."""
    lease = Lease(client, name)
    try:
        if not _has_left(lease, store, unused_since) or not lease.acquire():
            return False
        config = former_config(client, store, name)  # under the lease, since it may just have been retired
        if config is None or not config.is_retention_known:  # a guess could cut short what was to be kept
            return False
        registry = Registry(client, store, name)
        GradingConsumer(lease).unsubscribe()
        archiver = archives.open(lease, registry, config)
        archiver.backfill()
        expire_queue(lease, registry, config)
        joiner = _joiner(lease, config, store)
        while joiner.is_busy and not stop.is_set():
            lease.renew()
            joiner.step()
        archiver.tend()
        lease.give_up()  # the store may take longer than it lasts
        expire_files(registry, config)
        scrub_late_arrivals(client, name)
    except (RedisError, LeaseLost):
        return False
    except Exception as error:  # whatever it was, the configured policies must go on training
        is_expected = isinstance(error, OSError | LiveloopError)
        logger.warning("the expired data of %s stays for now: %s", name, error, exc_info=not is_expected)
    finally:
        lease.give_up()
    return True


def _has_left(lease: Lease, store: Store, unused_since: dict[str, float]) -> bool:
    """A policy of another config is unused too while that restarts, and must find its queues as they were."""
    name = lease.instance
    config = former_config(lease.client, store, name)
    if config is None or Replicas(lease.client, name).live() or lease.holder():
        unused_since.pop(name, None)
        return False
    since = unused_since.setdefault(name, time.monotonic())
    return time.monotonic() - since >= min(lifetime_ms(config) / 1000, _LONGEST_RESTART_SECONDS)


def _joiner(lease: Lease, config: PolicyConfig, store: Store) -> Joiner:
    if config.segmentation:
        return StepJoiner(lease, config, config.segmentation, lambda _: None, store)
    return Joiner(lease, config, lambda _: None, store)
