"""The right to train one model instance. Its token fences every write, so a stalled holder can do no harm."""

import secrets
from contextlib import suppress

from redis import RedisError, ResponseError

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Argument, Change, LeaseLost, apply

LEASE_MS = 10_000
RENEW_SECONDS = 2.0


class Lease:
    def __init__(self, client: Redis, instance: str) -> None:
        self.client = client
        self.keys = Keys(instance)
        self.token = secrets.token_hex(16)

    def acquire(self) -> bool:
        """A full Redis refuses a plain SET, and only a trainer can make room in it."""
        taking = Change(commands=[("SET", self.keys.lease, self.token, "NX", "PX", LEASE_MS)])
        apply(self.client, self.keys, [taking])
        return bool(self.client.get(self.keys.lease) == self.token.encode())

    def create_group(self, stream: str, group: str) -> None:
        """Unless it is there. This too works in a full Redis."""
        creation = Change(commands=[("XGROUP", "CREATE", stream, group, 0, "MKSTREAM")])
        try:
            apply(self.client, self.keys, [creation])
        except ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise

    def renew(self) -> None:
        self._run("PEXPIRE", self.keys.lease, LEASE_MS)

    def give_up(self) -> None:
        with suppress(RedisError, LeaseLost):  # it lapses by itself
            self._run("DEL", self.keys.lease)

    def apply(self, *changes: Change) -> list[bool]:
        """Raises LeaseLost, having written nothing, unless the lease is still held."""
        return apply(self.client, self.keys, list(changes), lease=self.token)

    def _run(self, *command: Argument) -> None:
        self.apply(Change(commands=[command]))
