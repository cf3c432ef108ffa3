"""Committing a new version, whoever made it, and collecting the files that it makes needless."""

import logging
from collections.abc import Callable, Iterable

from liveloop_core.config import PolicyConfig
from liveloop_core.redis.errors import RedisError
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_core.versions import release as releases
from liveloop_core.versions.decisions import Decision, enter_ended_trial
from liveloop_core.versions.ownership import spared_until_ms
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replicas
from liveloop_core.versions.retention import forget_old_versions
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_proto.v1.version_pb2 import Component, Manifest, Release

logger = logging.getLogger(__name__)

KEPT_OPTIMIZER_STATES = 4
_KEPT_FULL_OPTIMIZER_STATES = 2  # each is up to four times the model's size
# A file that no version names may belong to one that is about to be committed.
_ORPHAN_MS = 86_400_000


def publish(
    registry: Registry,
    replicas: Replicas,
    config: PolicyConfig,
    describe: Callable[[Release, Change], Manifest],
    *,
    is_import: bool = False,
) -> Release:
    """Tries until it is done. `describe` names the version each time, given the release before it."""
    while True:
        change = Change()
        before = registry.read_for(change)
        manifest = describe(before, change)
        release = try_publish(registry, replicas, config, manifest, before, change, is_import=is_import)
        if release is not None:
            return release


def try_publish(
    registry: Registry,
    replicas: Replicas,
    config: PolicyConfig,
    manifest: Manifest,
    before: Release,
    change: Change,
    *,
    lease: Lease | None = None,
    is_import: bool = False,
) -> Release | None:
    """Name a version whose files are stored, in one write with `change`. None if an expectation failed.

    `before` is what `Registry.read_for` gave for that change.
    """
    live = replicas.live()
    manifest.adapter_settings.update(config.adapter_settings)
    registry.add(change, manifest)
    # An import does not descend from the candidate, so the candidate's rollback must not undo it.
    settled = releases.without_comparison(releases.skip(before)) if is_import else before
    if is_import:
        settled.held = False  # that is a rest from what the trainer makes
    after = releases.publish(settled, manifest.version, config.own_release)
    why = Decision("imported", "admin", manifest.version) if is_import else None
    if why:
        why.enter(change, registry.instance, after.version)
    enter_ended_trial(change, registry.instance, before, after, why)
    if live and all(replica.failed_version == before.version for replica in live):
        # Never served, so no rollback should land on it, nor should it push out one that was.
        after.history[:] = [version for version in after.history if version != before.version]
    known = list(after.stored)
    served = [version for replica in live for version in replica.held]
    release = releases.collect(after, config.kept_versions, served)
    if not registry.try_replace(release, change, lease=lease):
        return None

    try:
        delete_files(registry, registry.manifests_of(known), release, config)
        forget_old_versions(registry, config, release, known)
    except (OSError, RedisError) as error:
        logger.warning("old files of %s stay for now: %s", registry.instance, error)
    return release


def blobs_of(component: Component) -> list[Blob]:
    """In the order of their writing."""
    return [blob for blob in (component.weights, *component.full.deltas) if blob.path]


def delete_files(registry: Registry, known: list[Manifest], release: Release, config: PolicyConfig) -> None:
    """Those of the known versions that the release no longer needs."""
    kept = [manifest for manifest in known if manifest.version in release.stored]
    if len(kept) < len(release.stored):
        return  # Redis has just lost its data, so what is needed is not known
    resumable = kept[-(_KEPT_FULL_OPTIMIZER_STATES if config.has_large_versions else KEPT_OPTIMIZER_STATES) :]
    if config.own_release.has_trials:  # a rejection goes back to whichever of these is live by then
        resumable += [each for each in kept if each.version in (release.version, release.trial.candidate)]
    if not config.has_large_versions:
        resumable += [each for each in kept if each.version in release.good]
    needed = _weight_paths(kept) | _optimizer_paths(resumable)
    committed = _weight_paths(known) | _optimizer_paths(known)
    spared_ms = spared_until_ms(registry.store, registry.instance)
    for folder in (f"{registry.instance}/weights", f"{registry.instance}/optimizer"):
        for name in registry.store.names(folder):
            written = name.lstrip(".").partition("-")[0]
            path = f"{folder}/{name}"
            if written.isdecimal() and int(written) <= spared_ms:
                continue
            is_orphan = written.isdecimal() and now_ms() - int(written) > _ORPHAN_MS
            if path not in needed and (path in committed or is_orphan):
                registry.store.delete(path)


def _optimizer_paths(manifests: Iterable[Manifest]) -> set[str]:
    return {blob.path for manifest in manifests for blob in (manifest.optimizer, *manifest.optimizer_shards)}


def _weight_paths(manifests: Iterable[Manifest]) -> set[str]:
    return {
        blob.path
        for manifest in manifests
        for part in manifest.components.values()
        for blob in blobs_of(part)
    }
