"""Files in the store that expire, and that together stay within a quota.

A writer fills one generation at a time: a folder named after the moment that it began, whose files are named
by their checksums. So equal contents are kept once in a generation, and removal needs no index.
"""

import hashlib
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress

from liveloop_core.errors import NotOwner
from liveloop_core.units import now_ms
from liveloop_core.versions.store import Store
from liveloop_proto.v1.tensor_pb2 import Blob

_GENERATIONS = 16  # in a lifetime, and in a quota
_MAX_FILES = 50_000  # in a generation
_REQUEST_MS = 60_000
_SMALLEST_FILE = 4096  # what one takes on a disk

Needed = Callable[[int, int], bool]  # from the first and last milliseconds of a generation's records


class ExpiringFiles:
    def __init__(
        self, store: Store, folder: str, seconds: float, quota: int, is_needed: Needed = lambda *_: False
    ) -> None:
        """A generation that is needed outlasts its lifetime, but not the quota."""
        self._is_needed = is_needed
        self._store = store
        self._folder = folder
        self._quota = quota
        self._lifetime_ms = int(seconds * 1000)
        self._span_ms = self._lifetime_ms // _GENERATIONS
        self._lock = threading.Lock()
        self._sweeping = threading.Lock()
        self._begin()

    def put(self, data: bytes) -> Blob:
        """Raises OSError."""
        blob, write = self.reserve(data)
        write()
        return blob

    def reserve(self, data: bytes, suffix: str = "") -> tuple[Blob, Callable[[], None]]:
        """Its name, with no call to the store, and a function that writes it or raises OSError."""
        digest = hashlib.sha256(data).hexdigest()
        name = digest + suffix
        with self._lock:
            is_full = self._size > self._quota // _GENERATIONS or len(self._written) >= _MAX_FILES
            if is_full or now_ms() - self._began_ms > self._span_ms:
                self._begin()
            blob = Blob(path=f"{self._folder}/{self._current}/{name}", sha256=digest, size=len(data))
            written = self._written
            is_new = name not in self._written
            self._size += is_new * max(len(data), _SMALLEST_FILE)

        def write() -> None:
            # A replica that starts while Redis is down cannot tell whose the store is, and still serves.
            if is_full:
                with suppress(NotOwner):
                    self.sweep()
            if is_new or not self._store.exists(blob.path):  # a deletion may have removed it
                self._store.write_unfenced(blob.path, data, durably=False)
                written.add(name)

        return blob, write

    def sweep(self) -> None:
        """Remove every writer's generations that have expired, and then the oldest past the quota."""
        with self._sweeping:
            names = [name for name in self._store.names(self._folder) if name.partition("-")[0].isdecimal()]
            # Room is left for the current generation, and for the one below.
            capacity = self._quota - 2 * (self._quota // _GENERATIONS)
            for name in sorted(names, key=_began_ms, reverse=True):
                if name == self._current and now_ms() - _began_ms(name) <= self._span_ms:
                    continue
                # The first that does not fit stays, so that one larger than the quota is not lost at once.
                if capacity < 0 or self._is_done_with(name):
                    self._store.delete_folder(f"{self._folder}/{name}")
                else:
                    capacity -= self._store.size_of_folder(f"{self._folder}/{name}")

    def _is_done_with(self, name: str) -> bool:
        # A record is logged as its request ends, which may be after the next generation has begun.
        last_ms = _began_ms(name) + self._span_ms + max(self._span_ms, _REQUEST_MS)
        return _has_expired(name, self._lifetime_ms) and not self._is_needed(_began_ms(name), last_ms)

    def _begin(self) -> None:
        self._began_ms = now_ms()
        self._size = 0
        self._current = f"{self._began_ms}-{secrets.token_hex(4)}"
        self._written: set[str] = set()


def _began_ms(name: str) -> int:
    return int(name.partition("-")[0])


def remove_expired(store: Store, folder: str, seconds: float) -> None:
    """For a folder that has no writer, and so needs no quota."""
    for name in store.names(folder):
        if name.partition("-")[0].isdecimal() and _has_expired(name, int(seconds * 1000)):
            store.delete_folder(f"{folder}/{name}")


def _has_expired(name: str, lifetime_ms: int) -> bool:
    """Its last file may be as much younger as a generation lasts."""
    return now_ms() - _began_ms(name) > lifetime_ms + lifetime_ms // _GENERATIONS
