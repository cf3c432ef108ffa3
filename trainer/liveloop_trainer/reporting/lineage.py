"""Noting which inferences a version is trained on."""

from liveloop_core.privacy.lineage import Source, write_lineage
from liveloop_core.versions.registry import Registry


def save_lineage(registry: Registry, sources: list[Source]) -> str:
    """Before the version's commit. Returns the file's path in the store, which its report keeps."""
    return write_lineage(registry, registry.next_number(registry.release()), sources)
