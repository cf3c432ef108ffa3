"""Which rows of the archive a version holds, by its lineage and that of its ancestors."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, takewhile

from liveloop_core.archive.examples import Example
from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.privacy.lineage import is_import, read_lineage
from liveloop_core.privacy.sources import Source, source_of
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.version_pb2 import Manifest

_READERS = 16
_VERSIONS_PER_READ = 256


def ancestry(registry: Registry, version: int) -> Iterator[Manifest]:
    """The version and those that it was trained from, newest first.

    It ends with version 0, with imported weights, or before one that has been forgotten.
    """
    page: dict[int, Manifest] = {}
    while True:
        if version not in page:
            numbers = list(range(max(0, version + 1 - _VERSIONS_PER_READ), version + 1))
            page = {manifest.version: manifest for manifest in registry.manifests_of(numbers)}
        if version not in page:
            return
        yield page[version]
        if not version or is_import(page[version]):
            return
        version = page[version].parent


def descends(registry: Registry, version: int, ancestor: int) -> bool:
    """Or is it. One that has been forgotten most likely was an ancestor."""
    for manifest in ancestry(registry, version):
        if manifest.version <= ancestor or is_import(manifest):
            return manifest.version == ancestor
    return True


def lineages(
    registry: Registry, manifests: Iterable[Manifest]
) -> Iterator[tuple[Manifest, list[Source] | None]]:
    """None where it is not known."""

    def read(manifest: Manifest) -> list[Source] | None:
        try:
            return read_lineage(registry, manifest)
        except (NotFound, BadVersion):
            return None

    remaining = iter(manifests)
    with ThreadPoolExecutor(_READERS) as pool:
        while some := list(islice(remaining, _VERSIONS_PER_READ)):
            yield from zip(some, pool.map(read, some), strict=True)


@dataclass(frozen=True)
class Selection:
    """Rows by their marks, which are only good within this process."""

    wanted: set[int] | None  # None: all but those that are held
    held: set[int]
    is_exact: bool = True  # else the undone versions may have learned from more than is known

    def __contains__(self, example: Example) -> bool:
        mark = mark_of_row(example)
        return mark not in self.held if self.wanted is None else mark in self.wanted


def mark_of(source: Source) -> int:
    """A segment that an earlier release began has no id."""
    return hash((source.id, source.choice) if source.steps is None else (source.episode, source.first_step))


def mark_of_row(example: Example) -> int:
    return mark_of(source_of(example.record, example.choice, ""))


def select(
    registry: Registry,
    base: int,
    undone: int | None,
    keep: Callable[[list[Source]], list[Source]] = lambda sources: sources,
) -> Selection:
    """What `base` has not learned from; with `undone`, what the versions from there to that one have."""
    wanted: set[int] = set()
    is_exact = True
    if undone is not None:
        later = takewhile(lambda manifest: manifest.version > base, ancestry(registry, undone))
        has_reached = undone == base
        for manifest, sources in lineages(registry, later):
            has_reached = manifest.parent == base or is_import(manifest)
            is_exact &= sources is not None
            wanted.update(map(mark_of, keep(_fresh(sources))))
        if is_exact and has_reached:
            return Selection(wanted, set())
    kept = lineages(registry, ancestry(registry, base))
    held = {mark_of(source) for _, sources in kept for source in _fresh(sources)}
    return Selection(None, held, is_exact=undone is None)


def _fresh(sources: list[Source] | None) -> list[Source]:
    """What was replayed is replayed again by itself."""
    return [source for source in sources or () if not source.is_replayed]
