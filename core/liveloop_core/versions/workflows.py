"""A workflow's versions. Each maps every stage to a version of its own, and has no weights."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress

from liveloop_core.config import PolicyConfig
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_core.versions import publishing
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replicas
from liveloop_proto.v1.version_pb2 import Base, Manifest, Release

_THEN = " + "


class _IsNeedless(Exception):
    pass


def workflow_base(config: PolicyConfig) -> Base:
    chain = _THEN.join(config.stage_names)
    return Base(kind="workflow", model=chain, hashes={"stages": hashlib.sha256(chain.encode()).hexdigest()})


def stages_in(base: Base) -> list[str]:
    """None unless it is a workflow's."""
    return base.model.split(_THEN) if "stages" in base.hashes else []


def stage_versions(manifest: Manifest, stages: Iterable[str]) -> dict[str, int]:
    return {name: manifest.stages.get(name, 0) for name in stages}


def compose(
    registry: Registry,
    replicas: Replicas,
    config: PolicyConfig,
    stages: Mapping[str, Registry],
    *,
    unless_pinned: bool = False,
) -> None:
    """Give what the stages have released a number, unless it has the newest. Any replica may."""

    def describe(release: Release, _: Change) -> Manifest:
        # Read after the release, so that of two replicas the one with the older news has to look again.
        released = {name: stage.release().version for name, stage in stages.items()}
        head = registry.manifest(release.head)
        if stage_versions(head, stages) == released or (unless_pinned and release.pinned):
            raise _IsNeedless
        return Manifest(
            instance=registry.instance,
            version=registry.next_number(release),
            parent=release.head,
            created_ms=now_ms(),
            base=head.base,
            stages=released,
        )

    with suppress(_IsNeedless):
        publishing.publish(registry, replicas, config, describe)
