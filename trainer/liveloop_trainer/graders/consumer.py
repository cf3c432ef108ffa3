"""Grading each record as it is logged. It is acknowledged once its rewards are written."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from typing import Protocol

from liveloop_core.config import FunctionConfig, JudgeConfig, RewardsConfig
from liveloop_core.errors import BadVersion
from liveloop_core.graders.functions import Function
from liveloop_core.graders.grades import Failure, Grade
from liveloop_core.graders.grading import Json, enter_grades, read_transcript, with_media
from liveloop_core.log.extras import JOB_MS, ask_for_extras
from liveloop_core.log.files import media_of, pictures_of
from liveloop_core.log.grading_consumer import GradingConsumer
from liveloop_core.log.records import has_gradient
from liveloop_core.log.unfilled import wait_for_extras
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import entry_time_ms, server_time_ms
from liveloop_core.redis.errors import LeaseLost, OutOfMemoryError, RedisError
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.store import Store
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_trainer.graders.judges import Judge

logger = logging.getLogger(__name__)

EXTRAS_MS = JOB_MS + 90_000  # how long a group waits for its extra samples to be taken and made
_BLOCK_MS = 100
_RETRY_SECONDS = 0.5
_LOG_SECONDS = 10.0
_BEHIND = Failure("the window ended first: raise its concurrency, or rewards.window")

Grades = dict[str, dict[int, Grade]]  # by reward name and choice


class Grader(Protocol):
    async def grade(self, answer: Json) -> Grade: ...

    async def aclose(self) -> None: ...


@contextmanager
def grading(lease: Lease, instance: str, config: RewardsConfig, store: Store | None = None) -> Iterator[None]:
    """Grade on a thread while the block runs. What is under way at its end is graded again next time."""
    log = GradingConsumer(lease)
    if not config.graders:
        log.unsubscribe()
        yield
        return
    log.subscribe()  # before the join can trim what is still to be graded
    consumer = _Consumer(lease, log, instance, config, store)
    thread = threading.Thread(target=consumer.run, name=f"{instance}-graders")
    thread.start()
    try:
        yield
    finally:
        consumer.ended.set()
        thread.join()


class _Consumer:
    def __init__(
        self, lease: Lease, log: GradingConsumer, instance: str, config: RewardsConfig, store: Store | None
    ) -> None:
        self.ended = threading.Event()
        self._lease = lease
        self._log = log
        self._instance = instance
        self._config = config
        self._store = store  # which holds pictures
        self._writer = Log(lease.client, replicated=False)  # grades that a fail-over loses are given again
        self._graders: dict[str, Grader] = {}
        self._quiet_until: dict[str, float] = {}
        self._tables: list[FunctionConfig | JudgeConfig] = [
            *config.functions.values(),
            *config.judges.values(),
        ]
        self._most_entries = 2 * max(table.concurrency for table in self._tables)

    def run(self) -> None:
        while not self.ended.is_set():
            try:
                self._log.subscribe()
                asyncio.run(self._consume())
            except* (RedisError, LeaseLost):
                pass  # the join meets the same fault, and the daemon reports it
            except* Exception:
                logger.exception("the graders of %s start again", self._instance)
            self.ended.wait(_RETRY_SECONDS)

    async def _consume(self) -> None:
        async with AsyncExitStack() as stack:
            self._graders = {name: Function(table) for name, table in self._config.functions.items()}
            self._graders |= {name: Judge(table) for name, table in self._config.judges.items()}
            for grader in self._graders.values():
                await stack.enter_async_context(aclosing(grader))
            await self._keep_reading(await stack.enter_async_context(asyncio.TaskGroup()))

    async def _keep_reading(self, tasks: asyncio.TaskGroup) -> None:
        running: set[asyncio.Task[None]] = set()
        while not self.ended.is_set():
            running = {task for task in running if not task.done()}
            if len(running) >= self._most_entries:
                await asyncio.wait(running, timeout=_BLOCK_MS / 1000, return_when=asyncio.FIRST_COMPLETED)
                continue
            entries = await asyncio.to_thread(self._log.read, self._most_entries - len(running), _BLOCK_MS)
            running |= {tasks.create_task(self._handle(entry, records)) for entry, records in entries}
        for task in running:
            task.cancel()

    async def _handle(self, entry: str, records: list[Record]) -> None:
        change = Change()
        for record in records:
            has_value = await self._grade_record(entry, record, change)
            if record.recipe:
                await self._decide_on_extras(entry, record, has_value, change)
        await asyncio.to_thread(self._log.acknowledge, entry, change)

    async def _grade_record(self, entry: str, record: Record, change: Change) -> bool:
        """Says whether some grader gave it a value."""
        choices = [index for index, output in enumerate(record.outputs) if _counts(record, output)]
        if not choices:
            return False
        # All grades are written together, so those of one choice tell.
        slots = [_slot(record, choices[0], name, None) for name in self._graders]
        state = await asyncio.to_thread(self._log.state, record, slots)
        if not state.is_open:
            return False
        if state.is_graded:
            return True  # by a trainer that died before it could acknowledge
        seconds_left = self._config.window - (state.now_ms - entry_time_ms(entry)) / 1000
        grades = await self._grade_choices(record, choices, seconds_left)
        await self._write(_reward(record, grades))
        for name, own in grades.items():
            enter_grades(change, self._lease.keys, name, list(own.values()))
        return any(isinstance(grade, float) for own in grades.values() for grade in own.values())

    async def _decide_on_extras(self, entry: str, record: Record, has_value: bool, change: Change) -> None:
        """More samples of a prompt are only worth their cost if the graders can score it."""
        now_ms = await asyncio.to_thread(server_time_ms, self._lease.client, self._lease.keys)
        if has_value:
            ask_for_extras(change, self._lease.keys, entry, record, now_ms)
        wait_for_extras(change, self._lease, record.id, now_ms + EXTRAS_MS if has_value else now_ms)

    async def _write(self, reward: Reward) -> None:
        """A full Redis can still be read, so giving up would have the same answers graded over and over."""
        while True:
            with suppress(OutOfMemoryError):
                await asyncio.to_thread(self._writer.append, [(self._instance, reward)])
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _grade_choices(self, record: Record, choices: Sequence[int], seconds: float) -> Grades:
        # Graders that are behind skip what they could not finish, or they would finish nothing in time.
        if seconds < min(max(table.timeout for table in self._tables), self._config.window / 2):
            return {name: dict.fromkeys(choices, _BEHIND) for name in self._graders}
        try:
            answers = read_transcript(record)
            if self._store and (pictures_of(record) or any(map(media_of, record.outputs))):
                answers = await asyncio.to_thread(with_media, answers, record, self._store)
        except (ValueError, LookupError, TypeError, BadVersion, OSError) as error:
            return {name: dict.fromkeys(choices, Failure(str(error))) for name in self._graders}
        async with asyncio.TaskGroup() as tasks:
            calls = {
                name: {at: tasks.create_task(self._grade(name, answers[at], seconds)) for at in choices}
                for name in self._graders
            }
        return {name: {at: call.result() for at, call in own.items()} for name, own in calls.items()}

    async def _grade(self, name: str, answer: Json, seconds: float) -> Grade:
        if answer["finish_reason"] == "cancelled":
            return None  # its client left, which is not the model's doing
        try:
            async with asyncio.timeout(seconds):
                grade = await self._graders[name].grade(answer)
        except TimeoutError:
            grade = _BEHIND
        except Exception as error:  # or one strange answer would be tried for ever
            grade = Failure(repr(error))
        if isinstance(grade, Failure) and time.monotonic() >= self._quiet_until.get(name, 0):
            self._quiet_until[name] = time.monotonic() + _LOG_SECONDS
            logger.warning("%r failed on %s: %s", name, answer["id"], grade.reason)
        return grade


def _counts(record: Record, output: Output) -> bool:
    """In an episode even a choice that cannot be trained on brings a reward for the turns before it."""
    if record.context.episode_id:
        return True
    if output.deterministic and not record.transcript:  # a server of an earlier release wrote none
        return False
    return bool(output.delivered) and has_gradient(record, output)


def _reward(record: Record, grades: Grades) -> Reward:
    """One write, so that the join never sees some of the graders' words without the others."""
    slots = [
        _slot(record, index, name, grade) for name, own in grades.items() for index, grade in own.items()
    ]
    return Reward(inference_id=record.id, received_us=time.time_ns() // 1000, slots=slots)


def _slot(record: Record, index: int, name: str, grade: Grade) -> Slot:
    target = index if len(record.outputs) > 1 else None
    if isinstance(grade, Failure):
        return Slot(index=target, name=name, discard=True)
    return Slot(index=target, name=name, value=grade)
