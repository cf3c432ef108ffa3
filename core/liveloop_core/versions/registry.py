"""An instance's versions and release state. Redis decides; the store keeps a copy of both."""

import logging
from collections.abc import Callable

from google.protobuf import json_format

from liveloop_core.errors import BadVersion, ConfigError, NotFound
from liveloop_core.formats import QUANTIZATION, decode, encode, format_of
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.errors import RedisError
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.units import now_ms
from liveloop_core.versions.decisions import all_decisions
from liveloop_core.versions.standings import past_from_audit_log
from liveloop_core.versions.store import Store
from liveloop_core.versions.stored import read_archived
from liveloop_proto.v1.version_pb2 import Base, Component, Manifest, Release

logger = logging.getLogger(__name__)

Transition = Callable[[Release, Change], Release]


# The parts of a base that are settings, and not files.
_PARTS = {
    "module": "tensors' names or shapes, state_size or spaces in the network of your own",
    QUANTIZATION: "quantization",
    "rope_scaling": "rope_scaling settings",
    "spaces": "spaces (env, observation_space, action_space, critic_observation_space or candidates)",
    "network": "network settings (network, hidden_size, layers, train.seed or transformer)",
}


class Registry:
    def __init__(self, client: Redis, store: Store, instance: str) -> None:
        self.instance = instance
        self.store = store
        self._client = client
        self._keys = Keys(instance)
        self._release_path = f"{instance}/release.json"

    def open(self, base: Base, components: list[str]) -> None:
        """Register version 0, or check that it is the base that the stored versions were trained from."""
        is_known = self._client.hexists(self._keys.release, "state")
        if not is_known:
            self.store.require_owned(self.instance)
            first = Manifest(instance=self.instance, created_ms=now_ms(), base=base)
            for name in components:
                first.components[name].CopyFrom(Component())
            self._start_from(self._archived() or [first])
        require_same_base(self.instance, self.manifest(0), base)
        if is_known:
            self._recall_past()
        self.mirror()

    def last_known(self, base: Base) -> Manifest:
        """What to serve while Redis is down: the store's copy of the released version."""
        release = self._mirrored_release()
        if not release:
            return Manifest(instance=self.instance, base=base)
        manifest = read_archived(self.store, self._archive_path(release.version), Manifest())
        require_same_base(self.instance, manifest, base)
        return manifest

    def is_behind_store(self) -> bool:
        """Whether the store's copy of the release knows of later versions than Redis does."""
        state = self._client.hget(self._keys.release, "state")
        mirrored = self._mirrored_release()
        return state is not None and mirrored is not None and mirrored.latest > decode(Release, state).latest

    def release(self) -> Release:
        return decode(Release, self._state())

    def decide(self, decision: Transition) -> Release:
        """Replace the release state atomically, together with whatever the decision adds to the change."""
        while True:
            change = Change()
            after = decision(self.read_for(change), change)
            if self.try_replace(after, change):
                return after

    def read_for(self, change: Change) -> Release:
        """The release state, which must still be the same when the change is applied."""
        state = self._state()
        change.expect(self._keys.release, "state", state)
        return decode(Release, state)

    def try_replace(self, release: Release, change: Change, *, lease: Lease | None = None) -> bool:
        """With a change that `read_for` has seen. Says whether its expectations held."""
        change.add("HSET", self._keys.release, "state", encode(release))
        change.add("PUBLISH", self._keys.release, release.version)
        (is_applied,) = lease.apply(change) if lease else apply(self._client, self._keys, [change])
        if not is_applied:
            return False
        self.mirror()
        return True

    def mirror(self) -> None:
        """Copy the release to the store, so that no rollback is undone if Redis loses its data."""
        try:
            copied = None
            state = self._state()
            while copied != state:
                release = decode(Release, state)
                for version in {0, release.version, release.head, release.latest, release.trial.candidate}:
                    if not self.store.exists(self._archive_path(version)):
                        self.archive(self.manifest(version))
                self.store.write(self._release_path, _as_json(release))
                copied = state
                state = self._state()  # if it has changed, our older copy may have landed last
        except (OSError, RedisError, NotFound) as error:  # a rollback must work on a full disk too
            logger.warning("the store's copy of the release of %s is behind: %s", self.instance, error)

    def manifest(self, version: int) -> Manifest:
        data = self._client.hget(self._keys.versions, version)
        if data is None:
            raise NotFound(f"{self.instance}@{version} does not exist", code="version_not_found")
        return decode(Manifest, data)

    def manifests(self, limit: int, before: int | None = None) -> list[Manifest]:
        """The newest `limit` versions below `before`, oldest first."""
        release = self.release()
        end = release.latest + 1 if before is None else min(before, release.latest + 1)
        # Of the forgotten stretch, only the base and those that keep their weights are left.
        start = max(self.forgotten_through() + 1, end - limit)
        spared = sorted(version for version in (0, *release.stored) if version < min(start, end))
        return self.manifests_of([*spared, *range(start, end)][-limit:])

    def manifests_of(self, numbers: list[int]) -> list[Manifest]:
        found = self._client.hmget(self._keys.versions, numbers) if numbers else []
        return [decode(Manifest, data) for data in found if data]

    def add(self, change: Change, manifest: Manifest) -> None:
        change.add("HSET", self._keys.versions, manifest.version, encode(manifest))

    def next_number(self, release: Release) -> int:
        """Above every number in use, even if Redis has lost its last writes and the store has not."""
        number = release.latest + 1
        while self.store.exists(self._archive_path(number)):
            number += 1
        return number

    def archive(self, manifest: Manifest) -> None:
        self.store.write(self._archive_path(manifest.version), _as_json(manifest))

    def forgotten_through(self) -> int:
        return int(self._client.hget(self._keys.release, "forgotten") or 0)

    def forget(self, numbers: list[int], through: int, until_ms: int) -> None:
        """These manifests, with the optimiser steps and the figures from before that time."""
        for number in numbers:
            self.store.delete(self._archive_path(number))
        change = Change()
        change.add_many("HDEL", self._keys.versions, numbers)
        change.add("HSET", self._keys.release, "forgotten", through)
        for stream in (self._keys.events, self._keys.history):
            change.add("XTRIM", stream, "MINID", until_ms)
        apply(self._client, self._keys, [change])

    def _recall_past(self) -> None:
        """Once, for a release that was stored without saying which versions its rollbacks rejected."""
        release = self.release()
        if not release.rewinds or release.HasField("past"):
            return
        past = past_from_audit_log(release, all_decisions(self._client, self.instance))

        def recall(now: Release, _: Change) -> Release:
            if not now.HasField("past"):  # another process may have been first
                now.past.CopyFrom(past)
                now.past.SetInParent()
            return now

        self.decide(recall)

    def _state(self) -> bytes:
        data: bytes | None = self._client.hget(self._keys.release, "state")
        if data is None:
            raise NotFound(f"Redis holds no release of {self.instance!r}")
        return data

    def _archive_path(self, version: int) -> str:
        return f"{self.instance}/versions/{version}.json"

    def _archived(self) -> list[Manifest]:
        folder = f"{self.instance}/versions"
        names = [name for name in self.store.names(folder) if name.removesuffix(".json").isdecimal()]
        manifests = [read_archived(self.store, f"{folder}/{name}", Manifest()) for name in names]
        if manifests and "0.json" not in names:
            raise BadVersion(f"{folder}/0.json, which names the base model, is missing from the store")
        return sorted(manifests, key=lambda manifest: manifest.version)

    def _mirrored_release(self) -> Release | None:
        exists = self.store.exists(self._release_path)
        return read_archived(self.store, self._release_path, Release()) if exists else None

    def _start_from(self, manifests: list[Manifest]) -> None:
        """Versions that the store's copy of the release does not know are kept, but not served."""
        release = self._mirrored_release() or Release()
        release.stored.extend(m.version for m in manifests if m.version > release.latest)
        release.latest = max(release.latest, manifests[-1].version)
        change = Change()
        change.expect(self._keys.release, "state", None)
        change.add("HSET", self._keys.release, "state", encode(release))
        for manifest in manifests:
            self.add(change, manifest)
        if apply(self._client, self._keys, [change])[0] and release.latest:
            logger.warning("Redis knew nothing of %s: restored its versions from the store", self.instance)


def require_same_base(instance: str, registered: Manifest, base: Base) -> None:
    earlier = registered.base.hashes
    changed = [part for part in {*earlier, *base.hashes} if base.hashes.get(part) != earlier.get(part)]
    if changed == [QUANTIZATION]:
        before, now = (hashes.get(QUANTIZATION, "none") for hashes in (earlier, base.hashes))
        raise ConfigError(
            f'policy {instance!r} was started with quantization = "{before}", and here that comes to '
            f'"{now}". Its servers and its trainer must round alike: set "{before}" for all of them, '
            f'or set "{now}" and give the policy a new name'
        )
    if changed:
        raise ConfigError(
            f"policy {instance!r} was started from {registered.base.model}, but {base.model} has "
            f"other {' and '.join(_PARTS.get(part, f'{part} files') for part in sorted(changed))}: "
            "restore them, or give the policy a new name"
        )


def _as_json(message: Manifest | Release) -> bytes:
    message.format = format_of(message)
    return json_format.MessageToJson(message, preserving_proto_field_name=True, indent=None).encode()
