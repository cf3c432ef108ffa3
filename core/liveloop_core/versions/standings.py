"""What has become of each version, which decides what a person is offered for it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from liveloop_proto.v1.version_pb2 import Manifest, Past, Release

Standing = Literal["live", "candidate", "served", "rejected", "never_served", "not_stored"]


def standing_of(release: Release, version: int) -> Standing:
    if version == release.version:
        return "live"
    if not version:  # the base model is served first, and needs no store
        return "served"
    if version == release.trial.candidate:
        return "candidate"
    if version not in release.stored:
        return "not_stored"
    if version in release.history or version in release.past.served:
        return "served"
    return "rejected" if version in release.past.rejected else "never_served"


def standing_with_stages(release: Release, manifest: Manifest, stages: Mapping[str, Release]) -> Standing:
    """A workflow keeps more of its versions than its stages keep weights for."""
    standing = standing_of(release, manifest.version)
    parts = [standing_of(own, manifest.stages.get(name, 0)) for name, own in stages.items()]
    return "not_stored" if "not_stored" in parts and standing not in ("live", "candidate") else standing


def last_served_before(release: Release) -> int | None:
    """Of those older than the live version. Under a pin, the one released before it may be newer."""
    if not release.version:
        return None
    return next((version for version in reversed(release.history) if version < release.version), 0)


def past_from_audit_log(release: Release, entries: Iterable[dict[str, Any]]) -> Past:
    """For a release that was stored without one. The entries come oldest first."""
    served: set[int] = set()
    rejected: set[int] = set()
    chosen: set[int] = set()  # by a person or a trial, and so not served merely for being the newest
    candidate = 0
    for entry in entries:
        action = entry["action"]
        version = entry["version"] or 0
        serving = entry["serving"]
        if action == "rolled_back":
            undone = {version, candidate, *served}
            if version not in chosen:  # `auto` served each in turn, which leaves no entry
                undone.update(own for own in release.stored if own < version)
            rejected.update(own for own in undone if own > serving)
            served -= rejected
        if action in ("gate_passed", "canary_started"):
            candidate = version
        elif action in ("rolled_back", "promoted", "skipped", "pinned", "imported"):
            candidate = 0
        if action in ("gate_passed", "canary_started", "promoted", "pinned"):
            chosen.add(version)
        served.add(serving)
        rejected.discard(serving)
    unlisted = set(release.stored) - {release.version, *release.history}
    return Past(served=sorted(served & unlisted), rejected=sorted(rejected & unlisted))
