"""The right to change an archive's files, which its trainer and a deletion take in turn.

A store knows nothing of leases, and a holder may stall for any time. So a file is first staged, then the lock
is checked, and then the file is moved into place. Whoever takes the lock clears what is staged before reading
anything. A former holder thus either fails the check, or finds nothing to move, or has moved it in time.
"""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import LeaseLost
from liveloop_core.redis.lease import ARCHIVING, RENEW_SECONDS, Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.store import Store

_TRAINERS = "trainer:"  # what their tokens begin with
_WRITER = "writer"  # in the `archive` hash: who last changed a file
_POLL_SECONDS = 0.01


def archive_folder(instance: str) -> str:
    return f"{instance}/archive"


def staging_folder(instance: str) -> str:
    return f"{instance}/archive-staging"


class ArchiveLock:
    """One thread at a time. `trainer` is the lease of the trainer that uses it, which binds it too."""

    def __init__(self, client: Redis, store: Store, instance: str, trainer: Lease | None = None) -> None:
        self._store = store
        self._staging = staging_folder(instance)
        self._trainer = trainer
        self._lease = Lease(
            client, instance, ARCHIVING, (_TRAINERS if trainer else "") + secrets.token_hex(16)
        )
        self._keys = self._lease.keys
        self._renew_at = 0.0

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Gives whether somebody else may have changed the files since it was last held."""
        while not self._acquire():
            time.sleep(_POLL_SECONDS)
        try:
            for name in self._store.names(self._staging):
                self._store.delete(f"{self._staging}/{name}")
            yield self._lease.client.hget(self._keys.archive, _WRITER) != self._lease.token.encode()
        finally:
            self._lease.give_up()

    def renew(self) -> None:
        """Raises LeaseLost unless it is still held."""
        if self._trainer:
            self._trainer.require_held()
        self._lease.renew()
        self._renew_at = time.monotonic() + RENEW_SECONDS

    def replace(self, path: str, data: bytes) -> None:
        self.replace_each([(path, data)])

    def replace_each(self, files: Iterable[tuple[str, bytes]]) -> None:
        """By path. One check covers all that is staged, so many small files cost Redis no more than one."""
        paths: dict[str, str] = {}  # by where each is staged
        try:
            for path, data in files:
                if not paths or time.monotonic() >= self._renew_at:
                    self.renew()
                staged = f"{self._staging}/{secrets.token_hex(16)}"
                paths[staged] = path  # first, as a write that fails may have happened all the same
                self._store.write(staged, data)
            if paths:
                self._announce()
            for staged, path in paths.items():
                if time.monotonic() >= self._renew_at:
                    self.renew()
                self._store.move(staged, path)
        except (LeaseLost, OSError):
            with suppress(OSError):  # they may hold what has been deleted since
                for staged in paths:
                    self._store.delete(staged)
            raise

    def remove(self, path: str) -> None:
        """Only a file that can never get new rows, since nothing stops a former holder from removing it."""
        self._announce()
        self._store.delete(path)

    def _announce(self) -> None:
        self.renew()
        self._lease.apply(Change(commands=[("HSET", self._keys.archive, _WRITER, self._lease.token)]))

    def _acquire(self) -> bool:
        if self._trainer:
            self._trainer.require_held()
        if self._lease.acquire():
            return True
        holder = self._lease.holder()
        if self._trainer and holder.startswith(_TRAINERS):  # a predecessor, who need not be waited for
            change = Change(commands=[("DEL", self._keys.archiving)])
            change.expect(*self._lease.held_by(holder))
            self._trainer.apply(change)
        return False
