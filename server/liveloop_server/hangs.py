"""Ending a replica in which a thread hangs. Only a new process gets rid of it, and of its device's state."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from liveloop_policies import watchdog
from liveloop_server.service import Service

logger = logging.getLogger(__name__)

PATIENCE_LOOKS = 30  # in which the thread may go on, and a balancer turns away from the replica


@contextmanager
def ending_if_hung(service: Service) -> Iterator[None]:
    """Its supervisor then starts it again. An orderly end would wait for that thread."""
    left = threading.Event()

    def watch() -> None:
        looks = 0
        while not left.wait(watchdog.LOOK_SECONDS):
            hung = [name for name, policy in service.policies.items() if policy.is_hung]
            looks = looks + 1 if hung else 0
            if looks >= PATIENCE_LOOKS:
                logger.critical("%s still hangs, so this server ends, to be started again", hung[0])
                os._exit(1)

    threading.Thread(target=watch, name="hangs", daemon=True).start()
    try:
        yield
    finally:
        left.set()
