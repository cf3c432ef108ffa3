"""Weights in and out of a policy, as tar archives of flat folders. Every function blocks."""

import json
import re
import shutil
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from liveloop_core.config import ControlConfig
from liveloop_core.errors import BadVersion, InvalidRequest, Unavailable
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_core.versions import publishing
from liveloop_policies.weights import write_component
from liveloop_proto.v1.version_pb2 import Component, Manifest, Release
from liveloop_server.admin import Json
from liveloop_server.policy import Policy
from liveloop_server.stored_policy import StoredPolicy

MAX_FILES = 1024
_ABANDONED_SECONDS = 86_400

_one_at_a_time = threading.Lock()  # each may build a whole model in memory


def max_import_bytes(policy: Policy) -> int:
    """The model in float32 twice over, which leaves room for an untied head."""
    return 8 * policy.sampler.parameter_count + (64 << 20)


@contextmanager
def scratch_file(policy: StoredPolicy) -> Iterator[Path]:
    with _scratch_folder(policy) as folder:
        yield folder / "weights.tar"


def import_archive(policy: Policy, archive: Path) -> Json:
    """Store the weights as the next version, which is released as a trained one would be."""
    with _one_at_a_time, _scratch_folder(policy) as folder:
        _unpack(archive, folder)
        archive.unlink()
        try:
            weights = policy.sampler.read_folder(folder)
        except BadVersion as error:
            raise InvalidRequest(f"the weights are refused: {error}", code=error.code) from None
        registry = policy.registry
        written = {
            name: write_component(registry.store, policy.name, 0, part) for name, part in weights.items()
        }

    def describe(release: Release, _: Change) -> Manifest:
        version = registry.next_number(release)
        for component in written.values():
            component.version = version
        return Manifest(
            instance=policy.name,
            version=version,
            parent=release.head,
            created_ms=now_ms(),
            base=policy.sampler.base,
            components={name: Component() for name in policy.sampler.components} | written,
            report=json.dumps({"outcome": "imported", "version": version}),
        )

    release = publishing.publish(registry, policy.replicas, policy.config, describe, is_import=True)
    return {"policy": policy.name, "version": release.latest, "released": release.version == release.latest}


def export_archive(policy: Policy, version: int, merged: bool, archive: Path, onnx: bool = False) -> None:
    with _one_at_a_time, _scratch_folder(policy) as folder, tarfile.open(archive, "w") as tar:
        if onnx:
            _write_onnx(policy, version, folder)
        else:
            policy.sampler.write_folder(policy.versions.read(version), folder, merged)
        for path in sorted(filter(Path.is_file, folder.iterdir())):
            tar.add(path, path.name)
            path.unlink()


def _write_onnx(policy: Policy, version: int, folder: Path) -> None:
    if not isinstance(policy.config, ControlConfig):
        raise InvalidRequest(
            f"only a control policy exports to ONNX, and {policy.name} is none", param="onnx"
        )
    # Other families' servers do without Gymnasium.
    from liveloop_policies.control.blueprint import Blueprint
    from liveloop_policies.control.to_onnx.export import write_onnx

    assert isinstance(policy.sampler, Blueprint)
    write_onnx(policy.config, policy.sampler, policy.versions.read(version), folder / "policy.onnx")


@contextmanager
def _scratch_folder(policy: StoredPolicy) -> Iterator[Path]:
    """In the state folder, as the system's temporary one is often small, or is memory."""
    for left in policy.folder.glob("transfer-*"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(left)
    try:
        with tempfile.TemporaryDirectory(prefix="transfer-", dir=policy.folder) as folder:
            yield Path(folder)
    except OSError as error:
        raise Unavailable(f"the server's disk or store fails: {error}") from None


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with tarfile.open(archive, "r:") as tar:
            for count, member in enumerate(tar, 1):
                if count > MAX_FILES:
                    raise InvalidRequest(f"the archive holds more than {MAX_FILES} files")
                name = re.fullmatch(
                    r"(?:\./)?(\w[\w .-]{0,200}\.(?:safetensors|json))", member.name, re.ASCII
                )
                if name and member.isfile() and not member.issparse() and (source := tar.extractfile(member)):
                    with (folder / name[1]).open("wb") as target:
                        shutil.copyfileobj(source, target, 1 << 20)
    except (tarfile.TarError, ValueError, MemoryError, OverflowError) as error:
        raise InvalidRequest(f"the body is not a whole, uncompressed tar archive: {error}") from None
