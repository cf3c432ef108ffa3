"""What a server and a trainer do because `up` has put them on one machine, and so perhaps on one card."""

import logging
import os
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from liveloop_core.config import Config, DiffusionConfig, LanguageConfig

if TYPE_CHECKING:
    from liveloop_policies.memory.plan import Plan

logger = logging.getLogger(__name__)

SERVER_ADDRESS = "LIVELOOP_UP_SERVER"  # which `up` sets for both, as HOST:PORT
_POLL_SECONDS = 0.1


def require_room_for_both(config: Config) -> "Plan | None":
    """Under `up` neither may count on the other's being elsewhere. None unless it is for a card."""
    has_large = any(isinstance(own, LanguageConfig | DiffusionConfig) for own in config.policies.values())
    if SERVER_ADDRESS not in os.environ or not has_large:
        return None
    from liveloop_policies.families import may_need_a_plan

    if not may_need_a_plan(config.policies):
        return None
    from liveloop_policies.memory.start import make_wish, require_plan

    return require_plan(make_wish(config.policies))


def take_turn(config: Config) -> None:
    """For the trainer. vLLM measures a card as it starts, and takes any change for its own."""
    plan = require_room_for_both(config)
    if plan is None:
        return
    host, _, port = os.environ[SERVER_ADDRESS].rpartition(":")
    if not is_listening(host, int(port)):
        logger.info("waiting for the server to take its share of the GPU")
    while not is_listening(host, int(port)):
        time.sleep(_POLL_SECONDS)
    from liveloop_policies.memory.start import keep_out_of_servers_share

    keep_out_of_servers_share(plan)


def is_listening(host: str, port: int) -> bool:
    """A server listens only once its models are loaded."""
    with suppress(OSError), socket.create_connection((host, port), _POLL_SECONDS):
        return True
    return False
