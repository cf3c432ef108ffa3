"""Release decisions: pure functions from one release state to the next."""

from liveloop_core.config import ReleaseConfig
from liveloop_core.errors import Conflict
from liveloop_proto.v1.version_pb2 import Release

MAX_HISTORY = 256


def publish(release: Release, version: int, config: ReleaseConfig) -> Release:
    follows = config.mode == "auto" and not release.pinned
    after = _serving(release, version if follows else release.version)
    after.head = after.latest = version
    return after


def pin(release: Release, version: int) -> Release:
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
