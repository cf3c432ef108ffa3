"""Which updates the weights in training hold, and which a rollback has undone."""

from functools import lru_cache

from liveloop_core.versions.registry import Registry

_REMEMBERED_PARENTS = 1 << 16


class Ancestry:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._parent_of = lru_cache(_REMEMBERED_PARENTS)(self._read_parent)

    def is_in_head(self, version: int) -> bool:
        release = self._registry.release()
        if not release.rewinds:
            return True
        ancestor = release.head
        while ancestor > version:
            ancestor = self._parent_of(ancestor)
        return ancestor == version

    def _read_parent(self, version: int) -> int:
        """One that has been forgotten most likely followed the number before it."""
        manifests = self._registry.manifests_of([version])
        return manifests[0].parent if manifests else version - 1
