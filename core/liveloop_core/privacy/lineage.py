"""What each version was trained on: a file in the store, which outlives the records that it names."""

import gzip
import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from liveloop_core.errors import BadVersion, NotFound
from liveloop_core.formats import FORMAT, require_known
from liveloop_core.log.ids import InferenceId
from liveloop_core.privacy.sources import Source
from liveloop_core.privacy.subjects import Subject
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.version_pb2 import Manifest

VERSIONS_PER_FOLDER = 1000
KEPT_FOLDERS = 100  # beside the one that is being filled
_READERS = 16


def is_import(manifest: Manifest) -> bool:
    """Such weights do not descend from the version's parent."""
    return bool(json.loads(manifest.report or "{}").get("outcome") == "imported")


def write_lineage(registry: Registry, version: int, sources: list[Source]) -> str:
    """Returns its path. Only the version whose report names that path was trained so."""
    store = registry.store
    root = f"{registry.instance}/lineage"
    number = version // VERSIONS_PER_FOLDER
    # Forgetting a version removes its file, but not those of void updates, and media policies forget nothing.
    for name in store.names(root):
        if name.isdecimal() and int(name) < number - KEPT_FOLDERS:
            store.delete_folder(f"{root}/{name}")
    text = json.dumps({"format": FORMAT, "version": version, "sources": sources}, separators=(",", ":"))
    return store.put(f"{root}/{number}", gzip.compress(text.encode(), 6, mtime=0), ".json.gz").path


def read_lineage(registry: Registry, manifest: Manifest) -> list[Source]:
    """Nothing for the base model and for an import. Raises NotFound where it is not known."""
    report = json.loads(manifest.report or "{}")
    name = f"{registry.instance}@{manifest.version}"
    if not manifest.version or is_import(manifest):
        return []
    path = report.get("lineage")
    if not path:
        raise NotFound(f"{name} was made by a release that kept no lineage", code="lineage_unknown")
    try:
        return _sources(_parse(path, _read(registry, path)))
    except FileNotFoundError:
        kept = VERSIONS_PER_FOLDER * KEPT_FOLDERS
        message = f"the lineage of {name} is no longer in the store, which keeps that of {kept} versions"
        raise NotFound(message, code="lineage_unknown") from None


def versions_trained_on(registry: Registry, subject: Subject, policy: str | None = None) -> Iterator[int]:
    """The versions that were trained on a user or an episode. With `policy`, only on its inferences."""
    root = f"{registry.instance}/lineage"
    digest = subject.digest

    def version_in(path: str) -> int | None:
        try:
            text = _read(registry, path)
            if digest.encode() not in text:
                return None
            stored = _parse(path, text)
        except (FileNotFoundError, BadVersion):
            return None  # one bad file must not keep anybody from being deleted
        own = (
            source
            for source in _sources(stored)
            if digest in (source.user, source.user_alias, source.episode)
        )
        return stored["version"] if any(policy in (None, _policy_of(source)) for source in own) else None

    with ThreadPoolExecutor(_READERS) as pool:
        for folder in filter(str.isdecimal, registry.store.names(root)):
            paths = [f"{root}/{folder}/{name}" for name in registry.store.names(f"{root}/{folder}")]
            for path, version in zip(paths, pool.map(version_in, paths), strict=True):
                for manifest in registry.manifests_of([version] if version else []):
                    if json.loads(manifest.report or "{}").get("lineage") == path:  # else its update was void
                        yield manifest.version


def _read(registry: Registry, path: str) -> bytes:
    data = registry.store.read(path)
    try:
        return gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadVersion(f"{path} is corrupt: {error}") from None


def _parse(path: str, text: bytes) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(text)
        require_known(path, stored["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise BadVersion(f"{path} is corrupt: {error!r}") from None
    return stored


def _sources(stored: dict[str, Any]) -> list[Source]:
    return [Source(*fields[: len(Source._fields)]) for fields in stored["sources"]]


def _policy_of(source: Source) -> str:
    parsed = InferenceId.parse(source.id or "")
    return parsed.policy if parsed else ""
