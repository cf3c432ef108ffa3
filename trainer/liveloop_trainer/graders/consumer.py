"""Grading each record as it is logged. It is acknowledged once its rewards are written."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from typing import Protocol

from liveloop_core.config import FunctionConfig, JudgeConfig, RewardsConfig
from liveloop_core.errors import BadVersion
from liveloop_core.graders.functions import Function
from liveloop_core.graders.grades import Failure, Grade, Review
from liveloop_core.graders.grading import Json, enter_grades, read_transcript, with_media
from liveloop_core.log.blocks import whole_records
from liveloop_core.log.extras import JOB_MS, ask_for_extras
from liveloop_core.log.files import media_of, pictures_of
from liveloop_core.log.grading_consumer import GradingConsumer
from liveloop_core.log.records import has_gradient
from liveloop_core.log.unfilled import wait_for_extras
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import entry_time_ms, server_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.user_code import describe_discreetly
from liveloop_core.versions.store import Store
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_trainer.graders.judges import Judge
from liveloop_trainer.graders.reading import Warnings, reading, slot_index, write_patiently

EXTRAS_MS = JOB_MS + 90_000  # how long a group waits for its extra samples to be taken and made
_BEHIND = Review(Failure("the window ended first: raise its concurrency, or rewards.window"))

Grades = dict[str, dict[int, Review]]  # by reward name and choice


class Grader(Protocol):
    async def review(self, answer: Json) -> Review: ...

    async def aclose(self) -> None: ...


def grading(
    lease: Lease, instance: str, config: RewardsConfig, store: Store | None = None
) -> AbstractContextManager[None]:
    """Grade on a thread while the block runs. What is under way at its end is graded again next time."""
    log = GradingConsumer(lease)
    return reading(log, instance, _Graders(lease, log, instance, config, store) if config.graders else None)


class _Graders:
    def __init__(
        self, lease: Lease, log: GradingConsumer, instance: str, config: RewardsConfig, store: Store | None
    ) -> None:
        self._lease = lease
        self._log = log
        self._instance = instance
        self._config = config
        self._store = store  # which holds pictures
        self._writer = Log(lease.client, replicated=False)  # grades that a fail-over loses are given again
        self._graders: dict[str, Grader] = {}
        self._warnings = Warnings()
        self._tables: list[FunctionConfig | JudgeConfig] = [
            *config.functions.values(),
            *config.judges.values(),
        ]
        self.most_entries = 2 * max(table.concurrency for table in self._tables)

    def open(self, stack: AsyncExitStack) -> None:
        self._graders = {name: Function(table) for name, table in self._config.functions.items()}
        self._graders |= {name: Judge(table) for name, table in self._config.judges.items()}
        for grader in self._graders.values():
            stack.push_async_callback(grader.aclose)

    async def handle(self, entry: str, records: list[Record]) -> None:
        change = Change()
        for record in await asyncio.to_thread(whole_records, self._lease.client, self._lease.keys, records):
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
        await write_patiently(self._writer, self._instance, _reward(record, grades))
        for name, own in grades.items():
            enter_grades(change, self._lease.keys, name, [review.grade for review in own.values()])
        return any(isinstance(review.grade, float) for own in grades.values() for review in own.values())

    async def _decide_on_extras(self, entry: str, record: Record, has_value: bool, change: Change) -> None:
        """More samples of a prompt are only worth their cost if the graders can score it."""
        now_ms = await asyncio.to_thread(server_time_ms, self._lease.client, self._lease.keys)
        if has_value:
            ask_for_extras(change, self._lease.keys, entry, record, now_ms)
        wait_for_extras(change, self._lease, record.id, now_ms + EXTRAS_MS if has_value else now_ms)

    async def _grade_choices(self, record: Record, choices: Sequence[int], seconds: float) -> Grades:
        # Graders that are behind skip what they could not finish, or they would finish nothing in time.
        if seconds < min(max(table.timeout for table in self._tables), self._config.window / 2):
            return {name: dict.fromkeys(choices, _BEHIND) for name in self._graders}
        try:
            answers = read_transcript(record)
            if self._store and (pictures_of(record) or any(map(media_of, record.outputs))):
                answers = await asyncio.to_thread(with_media, answers, record, self._store)
        except (ValueError, LookupError, TypeError, BadVersion, OSError) as error:
            return {name: dict.fromkeys(choices, Review(Failure(str(error)))) for name in self._graders}
        async with asyncio.TaskGroup() as tasks:
            calls = {
                name: {at: tasks.create_task(self._grade(name, answers[at], seconds)) for at in choices}
                for name in self._graders
            }
        return {name: {at: call.result() for at, call in own.items()} for name, own in calls.items()}

    async def _grade(self, name: str, answer: Json, seconds: float) -> Review:
        if answer["finish_reason"] == "cancelled":
            return Review(None)  # its client left, which is not the model's doing
        try:
            async with asyncio.timeout(seconds):
                review = await self._graders[name].review(answer)
        except TimeoutError:
            review = _BEHIND
        except Exception as error:  # or one strange answer would be tried for ever
            review = Review(Failure(describe_discreetly(error)))
        if isinstance(review.grade, Failure):
            self._warnings.warn(name, answer["id"], review.grade)
        return review


def _counts(record: Record, output: Output) -> bool:
    """In an episode even a choice that cannot be trained on brings a reward for the turns before it."""
    if record.context.episode_id:
        return True
    if output.deterministic and not record.transcript:  # a server of an earlier release wrote none
        return False
    return bool(output.delivered) and has_gradient(record, output)


def _reward(record: Record, grades: Grades) -> Reward:
    """One write, so that the join never sees some of the graders' words without the others."""
    slots = []
    for name, own in grades.items():
        for index, review in own.items():
            slots.append(_slot(record, index, name, review.grade))
            if review.feedback:
                slots.append(Slot(index=slot_index(record, index), name=name, text=review.feedback))
    return Reward(inference_id=record.id, received_us=time.time_ns() // 1000, slots=slots)


def _slot(record: Record, index: int, name: str, grade: Grade) -> Slot:
    target = slot_index(record, index)
    if isinstance(grade, Failure):
        return Slot(index=target, name=name, discard=True)
    return Slot(index=target, name=name, value=grade)
