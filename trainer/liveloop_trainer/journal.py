"""What an update leaves behind as it goes: events, checkpoints, and tensors for inspection."""

import hashlib
import json
import logging
from dataclasses import asdict
from typing import Any

import safetensors.torch

from liveloop_core.config import TrainConfig, UpdateConfig
from liveloop_core.errors import BadVersion
from liveloop_core.formats import FORMAT, decode, encode
from liveloop_core.log.events import add_event
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_core.versions.registry import Registry
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.ledger_pb2 import UpdateCheckpoint
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.learner.checkpoint import ONE_PROCESS, Checkpointer
from liveloop_trainer.learner.progress import Journal, Progress
from liveloop_trainer.reporting.reports import as_json

logger = logging.getLogger(__name__)

KEPT_DETAILS = 64


def unfinished_update(client: Redis, keys: Keys) -> UpdateCheckpoint:
    """Blank if there is none."""
    return decode(UpdateCheckpoint, client.hget(keys.checkpoint, "state") or b"")


class StoredJournal(Journal):
    def __init__(
        self,
        registry: Registry,
        lease: Lease,
        batch: Batch,
        parent: int,
        config: UpdateConfig,
        checkpointer: Checkpointer = ONE_PROCESS,
    ) -> None:
        self._store, self._instance, self._lease = registry.store, registry.instance, lease
        self._batch, self._parent, self._checkpointer = batch, parent, checkpointer
        self._answers = [[sample.answer.record.id, sample.answer.index] for sample in batch.samples]
        settings = config.model_dump_json(exclude=_left_out(config))
        self._fingerprint = hashlib.sha256(json.dumps([parent, self._answers, settings]).encode()).hexdigest()
        self._checkpoints = f"{self._instance}/checkpoints"

    def recall(self) -> tuple[Progress, Tensors] | None:
        checkpoint = unfinished_update(self._lease.client, self._lease.keys)
        if checkpoint.fingerprint != self._fingerprint:
            return None
        try:
            tensors = self._checkpointer.read(self._store, checkpoint.tensors, checkpoint.shards)
        except BadVersion as error:
            logger.warning("the update of %s begins again: %s", self._instance, error)
            return None
        progress = Progress(**json.loads(checkpoint.progress))
        logger.info("the update of %s goes on after step %d", self._instance, len(progress.grad_norms))
        return progress, tensors

    def save(self, progress: Progress, tensors: Tensors) -> None:
        earlier = self._store.names(self._checkpoints)
        whole, shards = self._checkpointer.write(self._store, self._checkpoints, tensors)
        checkpoint = UpdateCheckpoint(
            fingerprint=self._fingerprint,
            last_entry=next(reversed(self._batch.groups), ""),
            tensors=whole,
            shards=shards,
            progress=json.dumps(asdict(progress)),
        )
        self._lease.apply(
            Change(commands=[("HSET", self._lease.keys.checkpoint, "state", encode(checkpoint))])
        )
        self._delete(self._checkpoints, earlier)

    def note_step(self, event: dict[str, Any]) -> None:
        heading = {"format": FORMAT, "kind": "step", "time_ms": now_ms(), "parent": self._parent}
        add_event(change := Change(), self._lease.keys.events, as_json(heading | event))
        self._lease.apply(change)

    def save_details(self, details: Tensors) -> str:
        """Returns the file's path in the store."""
        folder, tensors = f"{self._instance}/updates", dict(details)
        answers = [self._answers[position] for position in tensors.pop("positions").tolist()]
        metadata = {"format": str(FORMAT), "answers": json.dumps(answers)}
        self._delete(folder, sorted(self._store.names(folder))[: 1 - KEPT_DETAILS])
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # safetensors takes no views
        return self._store.put(folder, safetensors.torch.save(tensors, metadata), ".safetensors").path

    def end(self, change: Change) -> None:
        """With the commit of the batch."""
        change.add("DEL", self._lease.keys.checkpoint)

    def tidy(self) -> None:
        """After that commit."""
        self._delete(self._checkpoints, self._store.names(self._checkpoints))

    def _delete(self, folder: str, names: list[str]) -> None:
        for name in names:
            self._store.delete(f"{folder}/{name}")


def _left_out(config: UpdateConfig) -> set[str]:
    """Of a fingerprint. A later key must not change it at its default, or an upgrade would cost an update."""
    keys = {"deadline", "checkpoint_interval"}
    if isinstance(config, TrainConfig):
        keys.add("gradient_checkpointing")
    if config.max_user_share == UpdateConfig.model_fields["max_user_share"].default:
        keys.add("max_user_share")
    return keys
