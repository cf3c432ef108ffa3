"""The versions of one instance that this replica holds. One is dropped only when no request uses it."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from liveloop_core.errors import BadVersion, Conflict, Unavailable
from liveloop_core.registry import Registry
from liveloop_policies.interfaces import Sampler
from liveloop_policies.weights import read_weights

MAX_FIXED = 4  # versions that clients name as policy@N


class Versions:
    def __init__(self, sampler: Sampler[Any, Any], registry: Registry) -> None:
        self.live: int | None = None
        self._sampler, self._registry = sampler, registry
        self._held: set[int] = set()
        self._users: Counter[int] = Counter()
        self._fixed: deque[int] = deque()  # least recently asked for first
        self._lock = threading.Lock()  # for the above; never held for long, as requests take it
        self._loading = threading.Lock()

    @contextmanager
    def use(self, fixed: int | None = None) -> Iterator[int]:
        """Keep the live version, or a fixed one, from being dropped. A fixed one may still need `load`."""
        with self._lock:
            if self.live is None:
                raise Unavailable(f"{self._registry.instance} has no version loaded yet; retry soon")
            version = self.live if fixed is None else fixed
            self._users[version] += 1
        try:
            yield version
        finally:
            with self._lock:
                self._users -= Counter([version])

    def holds(self, version: int) -> bool:
        with self._lock:
            if version in self._fixed:
                self._fixed.remove(version)
                self._fixed.append(version)
            return version in self._held

    def load(self, version: int) -> None:
        """Fetch, check and probe a version that is in use. Blocks."""
        with self._loading:
            self._load(version)

    def load_fixed(self, version: int) -> None:
        with self._loading:
            if self.holds(version):
                return
            with self._lock:
                idle = [other for other in self._fixed if not self._users[other]]
                if len(self._fixed) >= MAX_FIXED and not idle:
                    raise Conflict(
                        f"version {version} cannot be held: {MAX_FIXED} fixed versions are in use already",
                        param="model",
                    )
            self._load(version)
            with self._lock:
                self._fixed.append(version)
                if len(self._fixed) > MAX_FIXED:
                    self._fixed.remove(idle[0])
        self.drop_unused()

    def swap(self, version: int) -> None:
        """New requests get `version` from the moment that it has passed every check."""
        with self._loading:
            self._load(version)
            with self._lock:
                self.live = version

    def drop_unused(self) -> None:
        with self._loading:
            with self._lock:
                unused = self._held - {self.live, *self._users, *self._fixed}
                self._held -= unused
            for version in unused:
                self._sampler.unload(version)

    def _load(self, version: int) -> None:
        if version in self._held:
            return
        manifest = self._registry.manifest(version)
        try:
            self._sampler.load(read_weights(self._registry.store, manifest), manifest.probes)
        except (BadVersion, OSError, RuntimeError) as error:
            raise BadVersion(f"{manifest.instance}@{version} is refused: {error}") from None
        with self._lock:
            self._held.add(version)
