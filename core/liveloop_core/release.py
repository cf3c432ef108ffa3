"""Release decisions: pure functions from one release state to the next."""

from collections.abc import Iterable

from liveloop_core.config import ReleaseConfig
from liveloop_core.errors import Conflict, NotFound
from liveloop_proto.v1.version_pb2 import Release

MAX_HISTORY = 256


def publish(release: Release, version: int, config: ReleaseConfig) -> Release:
    follows = config.mode == "auto" and not release.pinned
    after = _serving(release, version if follows else release.version)
    after.head = after.latest = version
    after.stored.append(version)
    return after


def collect(release: Release, keep: int, served: Iterable[int]) -> Release:
    """Let go of all but the newest versions, the last released, and those in use."""
    after = _serving(release, release.version)
    needed = {release.version, release.head, *served, *release.history[-keep:], *release.stored[-keep:]}
    after.stored[:] = [version for version in release.stored if version in needed]
    after.history[:] = [version for version in release.history if not version or version in needed]
    return after


def require_stored(release: Release, version: int) -> None:
    if version and version not in release.stored:
        message = f"the weights of version {version} have been collected: release.keep says how many stay"
        raise NotFound(message, code="version_collected")


def pin(release: Release, version: int) -> Release:
    require_stored(release, version)
    after = _serving(release, version)
    after.pinned = True
    return after


def resume(release: Release, config: ReleaseConfig) -> Release:
    after = _serving(release, release.head if config.mode == "auto" else release.version)
    after.pinned = False
    return after


def previous(release: Release) -> int:
    if not release.history:
        raise Conflict(f"nothing was released before version {release.version}; name a version with `to`")
    return release.history[-1]


def roll_back(release: Release, version: int) -> Release:
    """Serve `version` and train on from it. What came after leaves the history, so the next goes further."""
    require_stored(release, version)
    after = _serving(release, version)
    history = list(release.history)
    kept = history[: history.index(version)] if version in history else [v for v in history if v < version]
    after.history[:] = kept
    after.head = version
    after.rewinds += 1
    return after


def _serving(release: Release, version: int) -> Release:
    after = Release()
    after.CopyFrom(release)
    if version != release.version:
        after.version = version
        after.history[:] = [*(v for v in release.history if v != version), release.version][-MAX_HISTORY:]
    return after
