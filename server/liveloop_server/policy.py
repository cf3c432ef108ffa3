"""One policy as a replica serves it, and the capture of its requests."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from liveloop_core.config import LanguageConfig
from liveloop_core.connection import Redis
from liveloop_core.ids import InferenceId
from liveloop_core.ledger import Ledger
from liveloop_core.registry import Registry
from liveloop_core.replicas import Replicas
from liveloop_core.store import Store
from liveloop_core.units import now_ms
from liveloop_policies.interfaces import Rollout, Sampler
from liveloop_proto.v1.record_pb2 import Assignment, Context, Record
from liveloop_server.follower import Follower
from liveloop_server.outbox import Outbox
from liveloop_server.versions import Versions


@dataclass(frozen=True)
class Inference:
    id: InferenceId
    version: int
    rollout: Rollout[Any]


@dataclass(frozen=True)
class Surroundings:
    """What a replica's policies have in common."""

    replica_id: str
    client: Redis
    store: Store
    outbox: Outbox
    folder: Path


class Policy:
    def __init__(
        self, name: str, config: LanguageConfig, sampler: Sampler[Any, Any], around: Surroundings
    ) -> None:
        self.name, self.config, self.sampler, self.folder = name, config, sampler, around.folder
        self.registry = Registry(around.client, around.store, name)
        self.ledger, self.replicas = Ledger(around.client, name), Replicas(around.client, name)
        self.versions = Versions(sampler, self.registry, config)
        self.follower = Follower(around.replica_id, around.client, self.registry, sampler, self.versions)
        self.started_ms = now_ms()
        self._outbox = around.outbox

    @property
    def is_ready(self) -> bool:
        return self.versions.live is not None and self.sampler.is_ready

    @asynccontextmanager
    async def infer(
        self, request: object, inference_id: InferenceId, context: Context, fixed_version: int | None
    ) -> AsyncIterator[Inference]:
        """However the block ends, the work stops, and what was delivered is logged."""
        async with self.versions.use(fixed_version) as use:
            use.rollout = self.sampler.begin(request, use.version)
            inference = Inference(inference_id, use.version, use.rollout)
            try:
                yield inference
            finally:
                record = inference.rollout.close()
                if inference_id.captured:
                    self._capture(record, inference, context, "live" if fixed_version is None else "fixed")

    def _capture(self, record: Record, inference: Inference, context: Context, arm: str) -> None:
        record.id, record.created_ms = str(inference.id), inference.id.created_ms
        record.policy = record.instance = self.name
        record.version = inference.version
        record.context.CopyFrom(context)
        explores = not inference.id.greedy
        record.assignment.CopyFrom(Assignment(arm=arm, arm_probability=1, explore_probability=explores))
        self._outbox.send([(self.name, record)])
