"""Keeps a replica on the released version of one instance, and tells the fleet what it serves."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from liveloop_core.config import ReleaseConfig
from liveloop_core.errors import BadVersion, ConfigError, LiveloopError, NotFound
from liveloop_core.gates.canary.arms import Split
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import RedisError
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.announcements import WaitForAnnouncement, release_announcements
from liveloop_core.versions.registry import Registry, Transition
from liveloop_core.versions.release import served
from liveloop_core.versions.replicas import HEARTBEAT_SECONDS, Replica, Replicas
from liveloop_policies.critic import CRITIC
from liveloop_policies.interfaces import VersionHost
from liveloop_proto.v1.version_pb2 import Release
from liveloop_server.release.turns import Turns
from liveloop_server.versions import Versions

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0
_SLICE_SECONDS = 0.1


class Follower:
    def __init__(
        self,
        replica_id: str,
        client: Redis,
        registry: Registry,
        sampler: VersionHost,
        versions: Versions,
        config: ReleaseConfig,
    ) -> None:
        self._id = replica_id
        self._client = client
        self._registry = registry
        self._sampler = sampler
        self._versions = versions
        self._replicas = Replicas(client, registry.instance)
        self._config = config
        self._turns = Turns(client, registry.instance, replica_id)
        versions.turn = self._turns.taken
        self._failure: tuple[int | None, str | None] = (None, None)
        self._retry_at = 0.0
        self._watched = list[str]()
        self._look_at_watched = lambda: None
        self._syncing = threading.Lock()
        self._beating = threading.Lock()
        self._stop = threading.Event()
        # Heartbeats have a thread of their own, so that a replica that loads for long is not taken for dead.
        self._threads = [
            threading.Thread(target=run, daemon=True) for run in (self._follow, self._keep_beating)
        ]

    def watch(self, instances: list[str], action: Callable[[], None]) -> None:
        """Take `action` before each look at the release, and look when those instances' releases change."""
        self._watched = instances
        self._look_at_watched = action

    def start(self) -> None:
        """Load the release now. Raises if the model is not the one that was trained."""
        try:
            self._open()
            self._require_servable_kind()
            self.sync()
        except RedisError:
            if self._versions.live is None:
                with suppress(BadVersion, OSError):
                    self._versions.swap(self._registry.last_known(self._sampler.base))
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        with suppress(RedisError):
            self._replicas.leave(self._id)

    def sync(self, *, retry: bool = True) -> None:
        """Swap to the released version. Without `retry`, one that has just failed is left alone."""
        with self._syncing:
            self._look_at_watched()
            release = self._registry.release()
            self._end_stale_arms(release)
            self._versions.note_withdrawn(release)
            version = served(release)
            if version != self._versions.live and (retry or not self._is_resting(version)):
                self._swap(release)
                self._beat()
            if version == self._versions.live:
                self._divide(release)
        self._versions.drop_unused()

    def lead(self, version: int, decision: Transition) -> Release:
        """Load first and decide after, so that a version that this replica refuses is never released."""
        with self._syncing:
            manifest = self._registry.manifest(version)
            decision(self._registry.release(), Change())  # not applied: what is refused already loads nothing
            with self._trying(version):
                release = self._registry.decide(decision)
                if served(release) == version:  # else the release has moved on, and the next look follows it
                    self._versions.swap(manifest)
                    logger.info("serving %s@%d", self._registry.instance, version)
            self._failure = (None, None)
            self._end_stale_arms(release)
            self._beat()
        return release

    @contextmanager
    def _trying(self, version: int) -> Iterator[None]:
        """The version is loaded meanwhile, and gets no traffic unless there is room for only one."""
        if not self._sampler.holds_one_version:
            with self._versions.kept(version):
                yield
            return
        before = None if self._versions.live is None else self._registry.manifest(self._versions.live)
        self._versions.swap(self._versions.manifest(version))
        try:
            yield
        except (RedisError, LiveloopError):
            if before:
                with suppress(BadVersion):  # it may have been collected, and the next look swaps anyway
                    self._versions.swap(before)
            raise

    def _swap(self, release: Release) -> None:
        version = served(release)
        try:
            self._versions.swap(self._registry.manifest(version))
            self._failure = (None, None)
            logger.info("serving %s@%d", self._registry.instance, version)
        except LiveloopError as error:
            self._note_failure(version, error)
            # A replica that has just started has no old version to go on with, so it takes the one before.
            for earlier in (*reversed(release.history), 0):
                if self._versions.live is None:
                    with suppress(BadVersion, NotFound):
                        self._versions.swap(self._registry.manifest(earlier))

    def _end_stale_arms(self, release: Release) -> None:
        """At once, as a swap may take long."""
        split = self._versions.split
        if split.trial not in (0, release.trial.number):
            split = replace(split, trial=0, candidate=0, share=0.0)
        if split.comparison not in (0, release.comparison.number):
            split = replace(split, comparison=0, earlier=0, takes_turns=False)
        if split != self._versions.split:
            self._versions.divide(split)

    def _divide(self, release: Release) -> None:
        """A replica takes part in a test only with both its versions, so that the arms stay comparable."""
        trial = release.trial
        comparison = release.comparison
        versions = self._versions
        if versions.split.holdback != self._config.holdback.share:
            versions.divide(replace(versions.split, holdback=self._config.holdback.share))
        has_all = True
        if comparison.number:
            wanted = replace(
                versions.split,
                comparison=comparison.number,
                earlier=comparison.version,
                takes_turns=self._sampler.holds_one_version,
            )
            has_all &= self._try_divide(wanted, comparison.version)
        if trial.share and self._config.mode == "canary":
            wanted = replace(versions.split, trial=trial.number, candidate=trial.candidate, share=trial.share)
            has_all &= self._try_divide(wanted, trial.candidate)
        if has_all:
            self._failure = (None, None)

    def _try_divide(self, wanted: Split, version: int) -> bool:
        """Says whether the version that this adds is held."""
        if self._is_resting(version):
            return False
        try:
            if wanted != self._versions.split:
                self._versions.divide(wanted)
        except LiveloopError as error:
            self._note_failure(version, error)
            return False
        return True

    def _is_resting(self, version: int) -> bool:
        return version == self._failure[0] and time.monotonic() < self._retry_at

    def _note_failure(self, version: int, error: LiveloopError) -> None:
        if self._failure != (version, str(error)):
            logger.error("%s", error)
        self._failure = (version, str(error))
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _require_servable_kind(self) -> None:
        """Falling back to the base model would hide a mistake in the config."""
        manifest = self._registry.manifest(self._registry.release().version)
        is_full = any(part.HasField("full") for name, part in manifest.components.items() if name != CRITIC)
        if is_full and self._sampler.base.kind == "language" and not self._sampler.holds_one_version:
            raise ConfigError(
                f"{manifest.instance}@{manifest.version} is full weights: set train.lora_rank = 0"
            )

    def _open(self) -> None:
        self._registry.open(self._sampler.base, self._sampler.components)

    def _follow(self) -> None:
        reported = ""
        while not self._stop.is_set():
            try:
                instances = (self._registry.instance, *self._watched)
                with release_announcements(self._client, instances) as announced:
                    self._open()
                    while not self._stop.is_set():
                        # An announcement makes the swap prompt; looking anyway makes it certain.
                        self.sync(retry=self._wait_for(announced))
                        reported = ""
            except Exception as error:  # whatever it was, the replica serves on and must go on following
                if str(error) != reported:
                    is_expected = isinstance(error, RedisError | OSError | NotFound | ConfigError)
                    logger.warning(
                        "cannot follow %s: %s", self._registry.instance, error, exc_info=not is_expected
                    )
                reported = str(error)
                self._stop.wait(HEARTBEAT_SECONDS / 2)

    def _wait_for(self, announced: WaitForAnnouncement) -> bool:
        """For a heartbeat, in slices, so that a replica that stops is not kept waiting."""
        deadline = time.monotonic() + HEARTBEAT_SECONDS
        while not self._stop.is_set() and time.monotonic() < deadline:
            if announced(_SLICE_SECONDS):
                return True
        return False

    def _keep_beating(self) -> None:
        while not self._stop.wait(HEARTBEAT_SECONDS):
            with suppress(RedisError):
                self._beat()
                self._turns.renew()

    def _beat(self) -> None:
        with self._beating:
            self._replicas.beat(Replica(self._id, self._versions.live, *self._failure, self._versions.held()))
