"""One policy as a replica serves it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from liveloop_core.config import AnyPolicy
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.silence import may_infer_silence
from liveloop_core.redis.connection import Redis
from liveloop_core.units import now_ms
from liveloop_core.versions.replicas import Replicas
from liveloop_core.versions.store import Store
from liveloop_policies.interfaces import VersionHost
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_server.follower import Follower
from liveloop_server.monitoring.launch import Launch
from liveloop_server.outbox import Outbox
from liveloop_server.stored_policy import StoredPolicy
from liveloop_server.versions import Versions


@dataclass(frozen=True)
class Surroundings:
    """What a replica's policies have in common."""

    replica_id: str
    client: Redis
    store: Store
    outbox: Outbox
    folder: Path


class Policy(StoredPolicy):
    """What every family has: its versions, and its books."""

    config: AnyPolicy
    stages: Mapping[str, "Policy"]

    def __init__(self, name: str, config: AnyPolicy, sampler: VersionHost, around: Surroundings) -> None:
        super().__init__(name, config, around.client, around.store, around.folder)
        self.sampler = sampler
        self.replicas = Replicas(around.client, name)
        self.versions = Versions(sampler, self.registry, config)
        self.follower = Follower(
            around.replica_id, around.client, self.registry, sampler, self.versions, config.own_release
        )
        self.started_ms = now_ms()
        self.launch = Launch()  # which the command that serves it replaces
        self._outbox = around.outbox

    @cached_property
    def tokenizer(self) -> Any:
        return getattr(self.sampler, "tokenizer", None)

    @property
    def is_ready(self) -> bool:
        return self.versions.live is not None and self.sampler.is_ready

    @property
    def is_hung(self) -> bool:
        return self.sampler.is_hung

    @property
    def max_context(self) -> int | None:
        return getattr(self.sampler, "max_context", None)

    @property
    def values_silence(self) -> bool:
        """Or may come to, if the feedback turns out to have only one side."""
        return self.config.rewards.missing != "drop" or may_infer_silence(self.config.rewards)

    def note_unread(self, ids: Iterable[str]) -> None:
        """These answers did not reach their client, whatever their records say, so silence is no reward."""
        self._note_delivery(ids, Slot(delivered=False))

    def note_fetched(self, inference_id: str, index: int) -> None:
        """One that was unread has reached its client after all."""
        self._note_delivery([inference_id], Slot(index=index, delivered=True))

    def _note_delivery(self, ids: Iterable[str], slot: Slot) -> None:
        if self.values_silence:
            notes = [Reward(inference_id=text, slots=[slot]) for text in ids if _awaits_reward(text)]
            self._outbox.send([(self.name, note) for note in notes])

    def close(self) -> None:
        self.sampler.close()


def _awaits_reward(text: str) -> bool:
    """By its id, which a step of an episode does not."""
    parsed = InferenceId.parse(text)
    return parsed is not None and parsed.captured and not parsed.is_step
