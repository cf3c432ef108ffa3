"""The queue in which the steps of many callers become one batch."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from liveloop_core.errors import Overloaded

Kind = TypeVar("Kind", bound=Hashable)
Work = TypeVar("Work")
Result = TypeVar("Result")

MAX_METADATA = 8 << 20  # characters in a batch, which is logged as one record


@dataclass
class _Job(Generic[Kind, Work, Result]):
    kind: Kind
    work: Work
    steps: int
    metadata_size: int
    result: asyncio.Future[Result]


class Batcher(Generic[Kind, Work, Result]):
    """Used only on the event loop. Nothing waits for company: a batch is what came while the last one ran."""

    def __init__(
        self,
        run: Callable[[Kind, list[Work]], Awaitable[list[Result]]],
        abandon: Callable[[Result], None],
        max_batch: int,
        max_queue: int,
    ) -> None:
        """`abandon` is given each result whose caller left while its batch ran."""
        self._abandon = abandon
        self._run, self._max_batch, self._max_queue = run, max_batch, max_queue
        self._jobs: list[_Job[Kind, Work, Result]] = []
        self._queued = 0
        self._worker: asyncio.Task[None] | None = None

    def require_room(self, steps: int) -> None:
        if self._queued + steps > self._max_queue:
            raise Overloaded(
                f"{self._queued} steps are waiting, and max_queue is {self._max_queue}; retry soon"
            )

    async def submit(self, kind: Kind, work: Work, steps: int, metadata_size: int = 0) -> Result:
        """Only work of the same kind shares a batch."""
        self.require_room(steps)
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._jobs.append(_Job(kind, work, steps, metadata_size, result))
        self._queued += steps
        self._worker = self._worker or asyncio.create_task(self._work())
        return await result

    async def _work(self) -> None:
        try:
            while self._jobs:
                if batch := self._next_batch():
                    await self._answer(batch)
                await asyncio.sleep(0)
        finally:
            self._worker = None

    def _next_batch(self) -> list[_Job[Kind, Work, Result]]:
        """The oldest job, and those of its kind that fit."""
        batch, rest, room = [], [], self._max_batch
        metadata_room = max(MAX_METADATA, self._jobs[0].metadata_size)
        for job in self._jobs:
            if job.kind == self._jobs[0].kind and job.steps <= room and job.metadata_size <= metadata_room:
                batch.append(job)
                room -= job.steps
                metadata_room -= job.metadata_size
            else:
                rest.append(job)
        self._jobs, self._queued = rest, self._queued - (self._max_batch - room)
        return [job for job in batch if not job.result.cancelled()]

    async def _answer(self, batch: list[_Job[Kind, Work, Result]]) -> None:
        try:
            results = await self._run(batch[0].kind, [job.work for job in batch])
        except Exception as error:
            for job in batch:
                if not job.result.cancelled():
                    job.result.set_exception(error)
            return
        for job, result in zip(batch, results, strict=True):
            if job.result.cancelled():
                self._abandon(result)
            else:
                job.result.set_result(result)
