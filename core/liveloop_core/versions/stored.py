"""The store's copies of a policy's manifests and release, which are read without Redis."""

from typing import TypeVar

from google.protobuf import json_format

from liveloop_core.errors import BadVersion
from liveloop_core.formats import require_known
from liveloop_core.versions.store import Store
from liveloop_proto.v1.version_pb2 import Manifest, Release

Archived = TypeVar("Archived", Manifest, Release)


def stored_head(store: Store, instance: str) -> Manifest | None:
    """The store's copy of the version that training goes on from. None before the first start."""
    if not store.exists(f"{instance}/release.json"):
        return None
    release = read_archived(store, f"{instance}/release.json", Release())
    return stored_manifest(store, instance, release.head)


def stored_manifest(store: Store, instance: str, version: int) -> Manifest:
    return read_archived(store, f"{instance}/versions/{version}.json", Manifest())


def read_archived(store: Store, path: str, message: Archived) -> Archived:
    try:
        json_format.Parse(store.read(path), message, ignore_unknown_fields=True)
    except (json_format.ParseError, UnicodeDecodeError) as error:
        kind = type(message).__name__.lower()
        raise BadVersion(f"{path} in the store is not a {kind}: {error}") from None
    require_known(path, message.format, type(message).__name__)
    return message
