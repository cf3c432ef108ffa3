"""Between the learner and the registry: loading the head version, and storing and naming the next.

`commit.py` says when, and what else goes into the same write.
"""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from liveloop_core.config import PolicyConfig
from liveloop_core.errors import BadVersion
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_core.versions import publishing
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.replicas import Replicas
from liveloop_policies.growing import Growing, read_version
from liveloop_policies.weights import (
    ComponentWeights,
    Tensors,
    base_as_parent,
    write_component,
)
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.version_pb2 import Manifest, Release
from liveloop_trainer.learner.update import Learner

logger = logging.getLogger(__name__)


class Overtaken(Exception):
    """A rollback, an import, a deletion or a pause came while the update ran, so the update is void."""


class Publisher:
    def __init__(self, learner: Learner, registry: Registry, lease: Lease, config: PolicyConfig) -> None:
        self._learner = learner
        self._registry = registry
        self._lease = lease
        self._config = config
        self._replicas = Replicas(lease.client, registry.instance)
        self._position: tuple[int, int] | None = None  # of the release, when the learner took up its head
        self._holds_head = False  # not from an update's storing until it is named

    def follow_head(self) -> None:
        """Bring the learner to the version that training continues from, unless it is there."""
        release = self._registry.release()
        if self._holds_head and _position_of(release) == self._position:
            return
        self._head = self._registry.manifest(release.head)
        scorer = self._learner.scorer
        weights = read_version(self._registry.store, self._head, scorer)
        state = self._optimizer_state(self._head)
        if isinstance(scorer, Growing):
            state = scorer.carried_state(state, self._head.base)
        self._learner.restore(weights, state)
        # One that has grown is not in the store as it now is.
        self._parents = {name: part for name, part in weights.components.items() if part.stored}
        self._position = _position_of(release)
        self._holds_head = True
        logger.info("training %s from version %d", self._registry.instance, release.head)

    def store(self, report: dict[str, Any], probes: Sequence[Record]) -> Manifest:
        """Write the learner's weights and optimiser's state, for the version that the report names."""
        self._holds_head = False
        store = self._registry.store
        instance = self._registry.instance
        learner = self._learner
        version = report["version"]
        with ThreadPoolExecutor(1, f"{instance}-weights") as pool:  # both mostly wait for the store
            written = {
                name: pool.submit(write_component, store, instance, version, weights, self._parent(name))
                for name, weights in learner.weights.components.items()
                # One that no step reached keeps its number.
                if name not in self._parents or self._parents[name].tensors is not weights.tensors
            }
            if self._config.has_large_versions:
                wait(written.values())  # or both would be in memory as bytes at once
            optimizer, shards = learner.checkpointer.write(
                store, f"{instance}/optimizer", learner.optimizer_state()
            )
        components = dict(self._head.components) | {name: each.result() for name, each in written.items()}
        return Manifest(
            instance=instance,
            version=version,
            parent=self._head.version,
            created_ms=now_ms(),
            base=learner.scorer.base if isinstance(learner.scorer, Growing) else self._head.base,
            components=components,
            probes=probes,
            report=json.dumps(report),
            optimizer=optimizer,
            optimizer_shards=shards,
        )

    def try_name(self, manifest: Manifest, change: Change) -> bool:
        """Name the stored version, in one write with `change`. Says whether that held. Raises Overtaken."""
        before = self._registry.read_for(change)
        if _position_of(before) != self._position or before.latest >= manifest.version or before.paused:
            raise Overtaken
        release = publishing.try_publish(
            self._registry, self._replicas, self._config, manifest, before, change, lease=self._lease
        )
        if release is None:
            return False
        self._learner.name_version(manifest.version)
        trained = self._learner.weights.components
        self._parents = {
            name: replace(part, stored=manifest.components[name]) for name, part in trained.items()
        }
        self._head = manifest
        self._position = _position_of(release)
        self._holds_head = True
        return True

    def _chain_is_refused(self) -> bool:
        """One damaged delta spoils all that follow it, so the way out is a snapshot."""
        return any(replica.failed_version for replica in self._replicas.live())

    def _parent(self, name: str) -> ComponentWeights | None:
        """What the component may be stored as a delta from."""
        scorer = self._learner.scorer
        if not (self._config.has_large_versions and name in scorer.components) or self._chain_is_refused():
            return None
        return self._parents.get(name) or base_as_parent(
            scorer.base_tensors(name, scorer.dtype), scorer.dtype
        )

    def _optimizer_state(self, manifest: Manifest) -> Tensors:
        if not manifest.optimizer.path:
            return {}
        try:
            return self._learner.checkpointer.read(
                self._registry.store, manifest.optimizer, manifest.optimizer_shards
            )
        except BadVersion as error:
            logger.warning("the optimiser starts afresh from version %d: %s", manifest.version, error)
            return {}


def _position_of(release: Release) -> tuple[int, int]:
    """A rollback to the head itself changes only the count of rewinds."""
    return release.head, release.rewinds
