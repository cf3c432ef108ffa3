"""The versions of one instance that this replica holds, and the requests that use them."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from liveloop_core.config import AnyPolicy, LanguageConfig
from liveloop_core.errors import BadVersion, Conflict, Overloaded, Unavailable
from liveloop_core.gates.canary.arms import FIXED, LIVE, Arm, Split, unit_of
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.release import require_stored
from liveloop_policies.growing import probes_for, read_version
from liveloop_policies.interfaces import Rollout, VersionHost
from liveloop_policies.openmp import dismiss_helpers
from liveloop_policies.weights import Weights
from liveloop_proto.v1.record_pb2 import Context
from liveloop_proto.v1.version_pb2 import Manifest, Release

MAX_FIXED = 4  # versions that clients name as policy@N


@dataclass(eq=False)
class Use:
    """One request's hold on a version."""

    arm: Arm
    split: Split  # whose versions are held too, for a request of many episodes
    unit: str | None  # None: it gets the live version
    episode_id: str = ""
    rollout: Rollout[Any] | None = None
    admitted: Future[None] = field(default_factory=Future)

    @property
    def version(self) -> int:
        return self.arm.version

    @property
    def is_fixed(self) -> bool:
        return self.arm.name == FIXED


class Versions:
    def __init__(self, sampler: VersionHost, registry: Registry, config: AnyPolicy) -> None:
        self.live: int | None = None
        self.split = Split(registry.instance)
        # Entered around the pause for full weights, so that the replicas of a fleet can take turns.
        self.turn: Callable[[], AbstractContextManager[None]] = nullcontext
        self._sampler, self._registry, self._sticky = sampler, registry, config.release.canary.sticky
        # These matter only to a sampler that holds one version.
        self._max_arrivals, self._drains = config.max_queue, True
        if isinstance(config, LanguageConfig):
            self._max_arrivals, self._drains = config.max_running + config.max_queue, config.swap == "drain"
        self._held: set[int] = set()
        self._fixed: list[int] = []  # least recently asked for first
        self._withdrawn: set[int] = set()
        self._uses: set[Use] = set()
        self._kept: Counter[int] = Counter()  # for workflows and gates
        self._arrivals: list[Use] | None = None  # a list while full weights are being swapped
        self._lock = threading.Lock()  # for the above; never held for long, as requests take it
        self._loading, self._one_load = threading.Lock(), asyncio.Lock()
        self._has_deltas = config.has_large_versions
        self._installed: Weights | None = None  # full weights, which the next delta builds on

    def held(self) -> list[int]:
        with self._lock:
            return sorted(self._held)

    @asynccontextmanager
    async def use(self, fixed: int | None = None, context: Context | None = None) -> AsyncIterator[Use]:
        """Keep a version from being dropped: a fixed one, else the context's arm's, else the live one."""
        use = self._arrive(fixed, context)
        try:
            if not use.admitted.done():
                await asyncio.wrap_future(use.admitted)
            if use.is_fixed and not self._holds(use.version):
                async with self._one_load:  # so that a crowd that waits for a load takes only one thread
                    await asyncio.to_thread(self._load_fixed, use.version)
            yield use
        finally:
            with self._lock:
                self._uses.discard(use)
                if self._arrivals and use in self._arrivals:
                    self._arrivals.remove(use)

    def swap(self, manifest: Manifest) -> None:
        """New requests get this version from the moment that it has passed every check. Blocks."""
        with self._loading, _refusing(manifest):
            if manifest.version in self._held:
                with self._lock:
                    self.live = manifest.version
                return
            weights = self._fetch(manifest)
            with self._making_way():
                self._load(weights, manifest)
                with self._lock:
                    self.live = manifest.version
                    if self._sampler.holds_one_version:
                        self._held = set()
                    self._held.add(manifest.version)

    def divide(self, split: Split) -> None:
        """New requests are split so from the moment that its versions are held. Blocks."""
        with ExitStack() as holds:
            for version in split.versions - self.split.versions:
                holds.enter_context(self.kept(version))
            with self._lock:
                self.split = split

    @contextmanager
    def kept(self, version: int) -> Iterator[None]:
        """Hold a version beside the live one. Blocks."""
        with self._loading:
            if version not in self._held:
                with _refusing(manifest := self.manifest(version)):
                    self._load(self._fetch(manifest), manifest)
            with self._lock:
                self._held.add(version)
                self._kept[version] += 1
        try:
            yield
        finally:
            with self._lock:
                self._kept -= Counter([version])

    def note_withdrawn(self, release: Release) -> None:
        """What a retraining has removed cannot be asked for as policy@N, even while it is still held."""
        with self._lock:
            self._withdrawn = {own for own in self._held if 0 < own <= release.latest} - set(release.stored)
            self._fixed = [version for version in self._fixed if version not in self._withdrawn]

    def drop_unused(self) -> None:
        with self._loading:
            with self._lock:
                used = {self.live, *(use.version for use in self._uses), *self._fixed, *self._kept}
                used.update(self.split.versions, *(use.split.versions for use in self._uses))
                unused = self._held - used
                self._held -= unused
            for version in unused:
                self._sampler.unload(version)

    def read(self, version: int) -> Weights:
        return self._read(self.manifest(version))

    def manifest(self, version: int) -> Manifest:
        manifest = self._registry.manifest(version)
        require_stored(self._registry.release(), version)
        return manifest

    def _read(self, manifest: Manifest) -> Weights:
        return read_version(self._registry.store, manifest, self._sampler, self._installed)

    def _fetch(self, manifest: Manifest) -> Weights:
        return self._sampler.stage(self._read(manifest))

    def _load(self, weights: Weights, manifest: Manifest) -> None:
        self._sampler.load(weights, probes_for(self._sampler, manifest))
        self._installed = weights if self._has_deltas else None
        dismiss_helpers()  # requests are computed on other threads

    def _arrive(self, fixed: int | None, context: Context | None) -> Use:
        unit = None if context is None else unit_of(context.user, context.episode_id, self._sticky)
        with self._lock:
            if self.live is None:
                raise Unavailable(f"{self._registry.instance} has no version loaded yet; retry soon")
            use = Use(Arm(LIVE, self.live) if fixed is None else Arm(FIXED, fixed), self.split, unit)
            use.episode_id = "" if context is None else context.episode_id
            use.admitted.set_running_or_notify_cancel()  # so that a request that leaves cannot cancel it
            if self._arrivals is None:
                self._admit(use)
            elif len(self._arrivals) < self._max_arrivals:
                self._arrivals.append(use)
            else:
                raise Overloaded("the queue is full while the weights are swapped; retry soon")
            return use

    def _admit(self, use: Use) -> None:
        if not use.is_fixed and self.live is not None:
            use.arm = Arm(LIVE, self.live)
            if use.unit is not None:
                use.arm = use.split.assign(use.unit, self.live, use.episode_id)
        self._uses.add(use)
        use.admitted.set_result(None)

    @contextmanager
    def _making_way(self) -> Iterator[None]:
        """For full weights: arrivals queue, and requests that must not change version end first."""
        if not self._sampler.holds_one_version:
            yield
            return
        arrivals: list[Use] = []
        with nullcontext() if self.live is None else self.turn():
            with self._lock:
                self._arrivals = arrivals
            try:
                while self._is_needed_as_it_is():
                    time.sleep(0.002)
                yield
            finally:
                with self._lock:
                    self._arrivals = None
                    for use in arrivals:
                        self._admit(use)

    def _is_needed_as_it_is(self) -> bool:
        """A client that is slow to read holds nothing up: only the model's own work counts."""
        with self._lock:
            return any(
                not use.rollout or (use.rollout.is_running and (use.is_fixed or self._drains))
                for use in self._uses
            )

    def _holds(self, version: int) -> bool:
        with self._lock:
            if version in self._fixed:
                self._fixed.remove(version)
                self._fixed.append(version)
            if self._sampler.holds_one_version and version != self.live:
                message = f"version {version} cannot be held beside {self.live}, as they are full weights"
                raise Conflict(message, param="model")
            return version in self._held and version not in self._withdrawn

    def _load_fixed(self, version: int) -> None:
        with self._loading:
            if self._holds(version):
                return
            manifest = self.manifest(version)
            with self._lock:
                idle = [other for other in self._fixed if all(use.version != other for use in self._uses)]
            if len(self._fixed) >= MAX_FIXED and not idle:
                message = f"version {version} cannot be held: {MAX_FIXED} fixed versions are in use already"
                raise Conflict(message, param="model")
            with _refusing(manifest):
                self._sampler.load(self._fetch(manifest), probes_for(self._sampler, manifest))
            with self._lock:
                self._held.add(version)
                self._fixed.append(version)
                if len(self._fixed) > MAX_FIXED:
                    self._fixed.remove(idle[0])
        self.drop_unused()


@contextmanager
def _refusing(manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except (BadVersion, OSError, RuntimeError) as error:
        raise BadVersion(f"{manifest.instance}@{manifest.version} is refused: {error}") from None
