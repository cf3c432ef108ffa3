"""What an update leaves behind as it goes: events, checkpoints, and tensors for inspection."""

import hashlib
import json
import logging
from dataclasses import asdict
from typing import Any

import safetensors.torch

from liveloop_core.errors import BadVersion
from liveloop_core.formats import FORMAT
from liveloop_core.log.updates import UpdateLog
from liveloop_core.units import now_ms
from liveloop_core.versions.registry import Registry
from liveloop_policies.growing import Growing
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.ledger_pb2 import UpdateCheckpoint
from liveloop_trainer.batching.batches import Batch
from liveloop_trainer.learner.steps import Journal, Progress
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.reporting.reports import as_json

logger = logging.getLogger(__name__)

KEPT_DETAILS = 64


class StoredJournal(Journal):
    """Of the update that the learner is about to make from this batch."""

    def __init__(self, registry: Registry, log: UpdateLog, batch: Batch, learner: Learner) -> None:
        self.parent = learner.weights.version
        self._store = registry.store
        self._instance = registry.instance
        self._log = log
        self._batch = batch
        self._checkpointer = learner.checkpointer
        self._checkpoints = f"{registry.instance}/checkpoints"
        self._answers = [[sample.answer.record.id, sample.answer.index] for sample in batch.samples]
        # A checkpoint fits only an update from the same version, answers and settings.
        identity = json.dumps([self.parent, self._answers, learner.config.fingerprint()])
        if isinstance(learner.scorer, Growing):
            identity += learner.scorer.growth
        self._fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    def recall(self) -> tuple[Progress, Tensors] | None:
        checkpoint = self._log.checkpoint()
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
            first_entry=next(iter(self._batch.groups), ""),
            last_entry=next(reversed(self._batch.groups), ""),
            tensors=whole,
            shards=shards,
            progress=json.dumps(asdict(progress)),
        )
        self._log.save_checkpoint(checkpoint)
        self._delete(self._checkpoints, earlier)

    def note_step(self, event: dict[str, Any]) -> None:
        heading = {"format": FORMAT, "kind": "step", "time_ms": now_ms(), "parent": self.parent}
        self._log.note_step(as_json(heading | event))

    def save_details(self, details: Tensors) -> str:
        """Returns the file's path in the store."""
        folder = f"{self._instance}/updates"
        tensors = dict(details)
        answers = [self._answers[position] for position in tensors.pop("positions").tolist()]
        metadata = {"format": str(FORMAT), "answers": json.dumps(answers)}
        self._delete(folder, sorted(self._store.names(folder))[: 1 - KEPT_DETAILS])
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # safetensors takes no views
        return self._store.put(folder, safetensors.torch.save(tensors, metadata), ".safetensors").path

    def delete_checkpoints(self) -> None:
        """Their files, after the update's commit."""
        self._delete(self._checkpoints, self._store.names(self._checkpoints))

    def _delete(self, folder: str, names: list[str]) -> None:
        for name in names:
            self._store.delete(f"{folder}/{name}")
