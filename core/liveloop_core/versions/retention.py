"""Letting go of what describes the oldest versions, which would otherwise fill Redis and the store."""

import json
from collections.abc import Iterable

from liveloop_core.config import PolicyConfig
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.version_pb2 import Release

_AT_ONCE = 64  # so that a limit that has been lowered is reached by degrees


def forget_old_versions(
    registry: Registry, config: PolicyConfig, release: Release, were_stored: Iterable[int]
) -> None:
    """After a commit. A version that keeps its weights is passed over, and goes when they do."""
    horizon = release.latest - config.release.remember
    if horizon < 1 or not config.forgets_versions:
        return
    begun = registry.forgotten_through()
    reached = min(horizon, begun + _AT_ONCE)
    passed_over = (version for version in were_stored if version <= begun)
    numbers = sorted({*passed_over, *range(begun + 1, reached + 1)} - {0, *release.stored})
    manifests = registry.manifests_of(numbers)
    for manifest in manifests:
        lineage = json.loads(manifest.report or "{}").get("lineage")
        if lineage:
            registry.store.delete(lineage)
    registry.forget(numbers, max(begun, reached), max((each.created_ms for each in manifests), default=0))
