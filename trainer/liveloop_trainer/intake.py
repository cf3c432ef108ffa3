"""The trainer's way from the log to a batch, behind one object.

The log has two formats, and any family may use either: answers, whose rewards come by id, and streamed steps
of episodes, which are cut into segments. `open_intake` is the one place that chooses between them.
"""

import threading
import time
from collections.abc import Callable, Container

from liveloop_core.config import PolicyConfig
from liveloop_core.log.ready import Span
from liveloop_core.privacy.sources import Source
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_policies.interfaces import Scorer
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.batching.ancestry import Ancestry
from liveloop_trainer.batching.batches import Batch, Batches
from liveloop_trainer.checks.screening import Culprits
from liveloop_trainer.join.joiner import Joiner
from liveloop_trainer.steps.batches import StepBatches
from liveloop_trainer.steps.joiner import StepJoiner

_IDLE_SECONDS = 0.2
_GATHER_SECONDS = 0.05  # steps are joined in bulk: a read costs as much as a hundred of them
_UPDATING_GATHER_SECONDS = 0.4  # more, while an update has to share the interpreter with the join


class Intake:
    """One thread calls `run_join`, so that a long update does not delay the join. Another takes batches."""

    noun = "answers"  # what a batch's size counts

    def __init__(self, joiner: Joiner, batches: Batches) -> None:
        self._joiner = joiner
        self._batches = batches
        self._has_caught_up = False
        self._batch_may_be_ready = threading.Event()
        self._trainer_is_idle = threading.Event()
        self._stopped = threading.Event()

    def run_join(self) -> None:
        """Until `stop` is called."""
        while not self._stopped.is_set():
            started = time.monotonic()
            self.join_once()
            self._pace(started)

    def join_once(self) -> None:
        if self._joiner.step():
            self._batches.bound()
            self._batch_may_be_ready.set()
        self._has_caught_up |= not self._joiner.is_behind

    def stop(self) -> None:
        self._stopped.set()
        self._trainer_is_idle.set()

    def next_batch(self, begun: Span | None = None) -> Batch | None:
        """None unless one is due. It comes again until the change that consumes it has been applied.

        `begun` is a batch whose update was interrupted, which is then formed again.
        """
        if not self._has_caught_up:  # what the join files until then came while no trainer ran
            self._batches.rest()
        return self._batches.next(begun)

    def add_silence(self, batch: Batch) -> bool:
        """Add unrated answers as samples, if the feedback has only one side. False: the batch must wait."""
        return self._batches.add_silence(batch)

    @property
    def is_plentiful(self) -> bool:
        return self._batches.is_plentiful

    def wait_for_batch(self) -> None:
        """Until the join has closed something, but only briefly: a batch also becomes due by its age."""
        self._batches.rest()
        self._trainer_is_idle.set()
        self._batch_may_be_ready.wait(_IDLE_SECONDS)
        self._batch_may_be_ready.clear()
        self._trainer_is_idle.clear()

    def leave_out(self, culprits: Culprits) -> None:
        self._batches.leave_out(culprits)

    def consume(self, change: Change, batch: Batch, fates: list[str], version: int | None) -> None:
        """Add to the change what gives each sample its fate, and takes the batch out of the queue."""
        self._batches.consume(change, batch, fates, version)

    def drop(self, batch: Batch, groups: Container[int], fate: str) -> None:
        """Give these groups of the batch a fate at once. The next batch is formed without them."""
        self._batches.drop(batch, groups, fate)

    def lineage_sources(self, batch: Batch, fates: list[str], policy: str) -> list[Source]:
        """The samples that were trained on, as a version's lineage names them."""
        return batch.sources(fates, policy)

    def _pace(self, started: float) -> None:
        """Answers need no pause: the join's read blocks while nothing comes."""


class StepIntake(Intake):
    noun = "steps"

    def _pace(self, started: float) -> None:
        if not self._joiner.is_behind:
            self._stopped.wait(started + _GATHER_SECONDS - time.monotonic())
            self._trainer_is_idle.wait(_UPDATING_GATHER_SECONDS)


def open_intake(
    lease: Lease,
    registry: Registry,
    config: PolicyConfig,
    scorer: Scorer,
    on_record: Callable[[Record], None],
) -> Intake:
    """`on_record` is shown what arrives, on the join's thread, for the parity audit."""
    is_in_head = Ancestry(registry).is_in_head
    segmentation = config.segmentation
    if segmentation is None:
        return Intake(
            Joiner(lease, config, on_record, registry.store),
            Batches(lease, registry.instance, config, scorer, is_in_head),
        )
    return StepIntake(
        StepJoiner(lease, config, segmentation, on_record, registry.store),
        StepBatches(lease, registry.instance, config, segmentation, scorer, is_in_head),
    )
