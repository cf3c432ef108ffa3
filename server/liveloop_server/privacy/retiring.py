"""The admin API's removal of all that a policy has stored."""

import sqlite3

from liveloop_core.errors import Conflict, Unavailable
from liveloop_core.privacy.retirement import require_unused, retire
from liveloop_server.admin import Json
from liveloop_server.policy import Policy
from liveloop_server.service import Service


def retire_policy(service: Service, name: str) -> Json:
    policy = service.find_stored(name)
    if isinstance(policy, Policy):
        message = f"{policy.name} is still in this server's config: take it out, and restart"
        raise Conflict(message, code="in_use")
    require_unused(policy.client, name)
    try:
        service.outbox.edit_spool(name, lambda _: None)
        retire(policy.client, policy.registry, policy.config)
    except (OSError, sqlite3.Error) as error:
        raise Unavailable(f"the store or the spool fails, so retire it again: {error}") from None
    return {"policy": name, "retired": True}
