"""A thread that hands each logged entry to one kind of grader, and starts again after any fault."""

import asyncio
import logging
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Protocol

from liveloop_core.graders.grades import Failure
from liveloop_core.log.grading_consumer import GradingConsumer
from liveloop_core.log.writer import Log, Verdict
from liveloop_core.redis.errors import LeaseLost, OutOfMemoryError, RedisError
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record

logger = logging.getLogger(__name__)

_BLOCK_MS = 100
_ENTRIES_PER_READ = 64
_RETRY_SECONDS = 0.5
_LOG_SECONDS = 10.0


class Handler(Protocol):
    most_entries: int  # that it has in hand at once

    def open(self, stack: AsyncExitStack) -> None:
        """On each new event loop. The stack closes what this opens."""

    async def handle(self, entry: str, records: list[Record]) -> None:
        """It acknowledges the entry. One that it has not comes again after a restart."""


@contextmanager
def reading(log: GradingConsumer, instance: str, handler: Handler | None) -> Iterator[None]:
    """While the block runs. With no handler, the log keeps nothing for this kind of grader."""
    if handler is None:
        log.leave()
        yield
        return
    log.subscribe()  # before the join can trim what is still to be read
    ended = threading.Event()
    thread = threading.Thread(target=_run, args=(log, handler, ended), name=f"{instance}-{log.group}")
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _run(log: GradingConsumer, handler: Handler, ended: threading.Event) -> None:
    while not ended.is_set():
        try:
            log.subscribe()
            asyncio.run(_keep_reading(log, handler, ended))
        except* (RedisError, LeaseLost):
            pass  # the join meets the same fault, and the daemon reports it
        except* Exception as errors:
            logger.error("%s starts again after %s", threading.current_thread().name, _trace(errors))
        ended.wait(_RETRY_SECONDS)


def _trace(error: BaseException) -> str:
    """Without its message, which may quote a record."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}"


async def _keep_reading(log: GradingConsumer, handler: Handler, ended: threading.Event) -> None:
    async with AsyncExitStack() as stack:
        handler.open(stack)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        running: set[asyncio.Task[None]] = set()
        while not ended.is_set():
            running = {task for task in running if not task.done()}
            room = min(handler.most_entries - len(running), _ENTRIES_PER_READ)
            if room <= 0:
                await asyncio.wait(running, timeout=_BLOCK_MS / 1000, return_when=asyncio.FIRST_COMPLETED)
                continue
            entries = await asyncio.to_thread(log.read, room, _BLOCK_MS)
            running |= {tasks.create_task(handler.handle(entry, records)) for entry, records in entries}
        for task in running:
            task.cancel()


async def write_patiently(writer: Log, instance: str, reward: Reward) -> Verdict:
    """A full Redis can still be read, so giving up would have the same answers graded over and over."""
    while True:
        with suppress(OutOfMemoryError):
            (verdict,) = await asyncio.to_thread(writer.append, [(instance, reward)])
            return verdict
        await asyncio.sleep(_RETRY_SECONDS)


def slot_index(record: Record, index: int) -> int | None:
    return index if len(record.outputs) > 1 else None


class Warnings:
    """Of each grader's failures, one in every few seconds is logged."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def warn(self, name: str, inference_id: str, failure: Failure) -> None:
        if time.monotonic() >= self._quiet_until.get(name, 0):
            self._quiet_until[name] = time.monotonic() + _LOG_SECONDS
            logger.warning("%r failed on %s: %s", name, inference_id, failure.reason)
