"""A language policy as a replica serves it, and the capture of its requests."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from liveloop_core.config import LanguageConfig
from liveloop_core.gates.canary.arms import Arm
from liveloop_core.log.ids import InferenceId
from liveloop_policies.interfaces import Rollout, Sampler, VersionHost
from liveloop_policies.precision import choose_device
from liveloop_proto.v1.record_pb2 import Context, Record
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_server.capacity import Capacity
from liveloop_server.policy import Policy, Surroundings
from liveloop_server.tracing import note_answer

if TYPE_CHECKING:
    from liveloop_policies.language.chat.recovery import Recovery
    from liveloop_policies.language.sampler import LanguageSampler


@dataclass(frozen=True)
class Inference:
    id: InferenceId
    version: int
    rollout: Rollout[Any]


@dataclass(frozen=True)
class Order:
    """A request for the sampler, with what its record is to say of it."""

    work: object
    id: InferenceId
    context: Context
    fixed_version: int | None = None
    explore_probability: float = 1.0
    watch: Callable[[Rollout[Any]], Rollout[Any]] = lambda rollout: rollout  # may add to the record
    files: Sequence[Blob] = ()  # of its pictures, if the store has them
    uploads: Sequence[bytes] = ()  # else their PNGs


class LanguagePolicy(Policy):
    config: LanguageConfig
    sampler: Sampler[Any, Any]

    def __init__(self, name: str, config: LanguageConfig, sampler: VersionHost, around: Surroundings) -> None:
        super().__init__(name, config, sampler, around)
        # A GPU decodes a few more sequences almost for free. Elsewhere each one slows the others.
        self.capacity = Capacity(config.max_running, is_shared=choose_device(config.device).type == "cuda")
        from liveloop_server.language.pictures import RequestPictures  # what reads text is slow to import

        sight = cast("LanguageSampler", sampler).sight
        self.pictures = RequestPictures(name, config, sight, around.store, around.client)

    @cached_property
    def recovery(self) -> "Recovery":
        from liveloop_policies.language.chat.recovery import Recovery

        return Recovery(self.tokenizer, cast("LanguageSampler", self.sampler).prompts)

    @asynccontextmanager
    async def infer(self, order: Order) -> AsyncIterator[Inference]:
        """However the block ends, the work stops, and what was delivered is logged."""
        # This runs only if the request must wait, as it does for a swap, which in turn waits for extras.
        hurry = asyncio.get_running_loop().call_soon(self.capacity.evict_extras)
        async with self.versions.use(order.fixed_version, order.context) as use:
            hurry.cancel()
            with self.capacity.taken(order.id.choices):
                use.rollout = order.watch(self.sampler.begin(order.work, use.version))
                # Only now is it sure to have a record. The files are written while the model answers.
                files, written = self.pictures.keep(order.uploads, order.context)
                try:
                    yield Inference(order.id, use.version, use.rollout)
                    await written()
                finally:
                    record = use.rollout.close()
                    note_answer(order.id, use.version, record)
                    if order.id.captured:
                        self._capture(record, replace(order, files=files), use.arm)

    async def sample_extras(self, order: Order) -> bool:
        """Says whether there was room. A request that needs it cancels this, and then nothing is logged."""
        async with self.versions.use() as use:
            if not self.capacity.has_spare(order.id.choices):
                return False
            use.rollout = rollout = order.watch(self.sampler.begin(order.work, use.version))
            try:
                with self.capacity.lent(order.id.choices, rollout):
                    async for _ in rollout.events():
                        rollout.mark_delivered()
            finally:
                record = rollout.close()
            self._capture(record, order, Arm("extra", use.version))
            return True

    def close(self) -> None:
        self.pictures.close()
        super().close()

    def _capture(self, record: Record, order: Order, arm: Arm) -> None:
        record.id, record.created_ms = str(order.id), order.id.created_ms
        record.policy = record.instance = self.name
        record.version = arm.version
        record.context.CopyFrom(order.context)
        record.assignment.CopyFrom(arm.assignment(order.explore_probability))
        for file in order.files:
            record.language.pictures.add(file=file)
        self._outbox.send([(self.name, record)])
