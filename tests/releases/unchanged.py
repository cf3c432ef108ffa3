"""Versions of any family that cost nothing to make, for tests of what is released."""

from liveloop_core.versions import publishing
from liveloop_proto.v1.version_pb2 import Manifest


def publish_unchanged(policy, count=1):
    """Each has the base model's weights. Returns the last one's number."""
    base = policy.registry.manifest(0)

    def describe(release, _):
        manifest = Manifest()
        manifest.CopyFrom(base)
        manifest.version = release.latest + 1
        manifest.parent = release.head
        return manifest

    for _ in range(count):
        release = publishing.publish(policy.registry, policy.replicas, policy.config, describe)
    return release.latest
