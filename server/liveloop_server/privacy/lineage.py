"""Which inferences a version was trained on, and which versions learned from a user or an episode."""

from collections.abc import Iterator

from liveloop_core.log.comparisons import names_comparison
from liveloop_core.privacy.deletion import Trained
from liveloop_core.privacy.lineage import read_lineage, versions_trained_on
from liveloop_core.privacy.sources import Source
from liveloop_core.privacy.subjects import Subject
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.workflows import stage_versions
from liveloop_proto.v1.version_pb2 import Manifest
from liveloop_server.admin import Json
from liveloop_server.stored_policy import StoredPolicy

_VERSIONS_PER_READ = 256


def lineage(policy: StoredPolicy, version: int) -> Json:
    manifest = policy.registry.manifest(version)
    if policy.stages:
        found = [
            (source, {"stage": name, "stage_version": own.version})
            for name, own in _taken_up(policy, manifest)
            for source in read_lineage(policy.stages[name].registry, own)
        ]
    else:
        found = [(source, {}) for source in read_lineage(policy.registry, manifest)]
    return {
        "policy": policy.name,
        "version": version,
        "parent": manifest.parent if manifest.HasField("parent") else None,
        "inferences": [_describe(source) | stage for source, stage in found if not source.is_replayed],
        "replayed": [_describe(source) | stage for source, stage in found if source.is_replayed],
    }


def learners(policy: StoredPolicy, subject: Subject, known: Trained) -> list[str]:
    """`known` is what the books say, which covers recent versions that have no lineage."""
    found = known | {(policy.name, version) for version in versions_trained_on(policy.registry, subject)}
    for name, stage in policy.stages.items():
        found |= {(name, version) for version in versions_trained_on(stage.registry, subject, policy.name)}
    if policy.stages and found:
        found |= {(policy.name, version) for version in _first_to_hold(policy, found)}
    return [f"{name}@{version}" for name, version in sorted(found)]


def _describe(source: Source) -> Json:
    span = {} if source.steps is None else {"first_step": source.first_step, "steps": source.steps}
    labels = {"user_digest": source.user, "episode_digest": source.episode}
    kind = {"is_comparison": True} if names_comparison(source.id or "") else {}
    return {"id": source.id, "index": source.choice} | labels | span | kind


def _taken_up(workflow: StoredPolicy, manifest: Manifest) -> Iterator[tuple[str, Manifest]]:
    """The stages' versions that went into a version of the workflow, and not into its parent."""
    before = stage_versions(workflow.registry.manifest(manifest.parent), workflow.stages)
    for name, version in stage_versions(manifest, workflow.stages).items():
        for own in _ancestors_beyond(workflow.stages[name].registry, version, before[name]):
            yield name, own


def _ancestors_beyond(registry: Registry, version: int, other: int) -> list[Manifest]:
    """Oldest first, and the version included. A parent's number is always lower than its child's."""
    found = []
    while version != other:
        if version > other:
            manifest = registry.manifest(version)
            found.append(manifest)
            version = manifest.parent
        else:
            other = registry.manifest(other).parent
    return found[::-1]


def _first_to_hold(workflow: StoredPolicy, trained: Trained) -> Iterator[int]:
    """From the newest version back to the time of the oldest of these."""
    since_ms = min(workflow.stages[name].registry.manifest(number).created_ms for name, number in trained)
    before = None
    while manifests := workflow.registry.manifests(_VERSIONS_PER_READ, before):
        for manifest in manifests:
            if any((name, own.version) in trained for name, own in _taken_up(workflow, manifest)):
                yield manifest.version
        if manifests[0].created_ms < since_ms:
            return
        before = manifests[0].version
