"""The pictures of requests are named after whose they are, so that a deletion finds them with no record."""

from liveloop_core.privacy.subjects import Subject, subjects_in
from liveloop_core.versions.store import Store
from liveloop_proto.v1.record_pb2 import Context


def pictures_folder(instance: str) -> str:
    return f"{instance}/pictures"


def picture_suffix(context: Context) -> str:
    return "".join(f".{subject.digest}" for subject in subjects_in(context)) + ".png"


def erase_pictures(store: Store, instance: str, subject: Subject) -> None:
    """A file outlives its record by up to `rewards.window`."""
    folder = pictures_folder(instance)
    mark = f".{subject.digest}."
    for generation in store.names(folder):
        for name in store.names(f"{folder}/{generation}"):
            if mark in name:
                store.delete(f"{folder}/{generation}/{name}")
