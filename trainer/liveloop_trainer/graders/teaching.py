"""Showing logged answers to the teacher: the newest first, from a backlog of bounded size and age."""

import asyncio
import time
from collections import deque
from contextlib import AbstractContextManager, AsyncExitStack, suppress

from liveloop_core.config import PolicyConfig
from liveloop_core.config.graders import TeacherConfig
from liveloop_core.gates.canary.arms import draw
from liveloop_core.graders.grades import Failure
from liveloop_core.graders.tallies import (
    CORRECTED,
    MISSED,
    SCORED,
    TEACHER,
    UNSUITED,
    enter_what_teacher_lacks,
)
from liveloop_core.log.blocks import whole_records
from liveloop_core.log.finality import window_ms
from liveloop_core.log.grading_consumer import TEACHER_GROUP, GradingConsumer
from liveloop_core.log.writer import Log
from liveloop_core.redis.connection import entry_time_ms
from liveloop_core.redis.errors import OutOfMemoryError
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.units import now_ms
from liveloop_core.user_code import describe_discreetly
from liveloop_policies.chats import Chats
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.graders.api import ApiError, RefusedError
from liveloop_trainer.graders.reading import Warnings, reading
from liveloop_trainer.graders.teacher import Teacher

MAX_BACKLOG = 1024  # requests
_REST_SECONDS = 5.0  # of a turn after a failure, so that a short outage does not use up the backlog


def teaching(lease: Lease, config: PolicyConfig, chats: Chats | None) -> AbstractContextManager[None]:
    """On a thread, while the block runs."""
    log = GradingConsumer(lease, TEACHER_GROUP)
    own = config.taught_by
    handler = _Lessons(lease, log, own, window_ms(config.rewards), chats) if own and chats else None
    return reading(log, lease.instance, handler)


class _Backlog:
    """Turns at the teacher. The newest answers go first, as they are the closest to the policy."""

    def __init__(self, turns: int) -> None:
        self._free = turns
        self._waiting: deque[asyncio.Future[bool]] = deque()

    async def take_turn(self, seconds: float) -> bool:
        """False if newer ones have pushed it out, or have gone first for this long."""
        if self._free:
            self._free -= 1
            return True
        if len(self._waiting) >= MAX_BACKLOG:
            _settle(self._waiting.popleft(), False)
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._waiting.append(turn)
        deadline = loop.call_later(seconds, self._give_up, turn)
        try:
            return bool(await turn)
        finally:
            deadline.cancel()

    def end_turn(self) -> None:
        if self._waiting:
            _settle(self._waiting.pop(), True)
        else:
            self._free += 1

    def _give_up(self, turn: asyncio.Future[bool]) -> None:
        if turn in self._waiting:
            self._waiting.remove(turn)
            _settle(turn, False)


def _settle(future: asyncio.Future[bool], has_turn: bool) -> None:
    if not future.cancelled():  # as all are when the reader stops
        future.set_result(has_turn)


class _Lessons:
    def __init__(
        self, lease: Lease, log: GradingConsumer, config: TeacherConfig, window_ms: int, chats: Chats
    ) -> None:
        self._lease = lease
        self._log = log
        self._config = config
        self._window_ms = window_ms
        self._chats = chats
        self._writer = Log(lease.client, replicated=False)
        self._warnings = Warnings()
        # More than can wait, so that reading goes on, and the log is trimmed, whatever the teacher does.
        self.most_entries = config.concurrency + 2 * MAX_BACKLOG

    def open(self, stack: AsyncExitStack) -> None:
        self._backlog = _Backlog(self._config.concurrency)
        self._teacher = Teacher(self._config, self._chats)
        stack.push_async_callback(self._teacher.aclose)

    async def handle(self, entry: str, records: list[Record]) -> None:
        change = Change()
        rewards = []
        for record in filter(self._is_shown, records):
            outcome = await self._in_turn(entry, record, change)
            if isinstance(outcome, Failure):
                self._warnings.warn(TEACHER.name, record.id, outcome)
            if isinstance(outcome, Reward):
                rewards.append(outcome)
                outcome = SCORED if outcome.slots[0].HasField("teacher") else CORRECTED
            if outcome:
                TEACHER.enter(change, self._lease.keys, outcome)
        await asyncio.to_thread(self._finish, entry, change, rewards)

    def _is_shown(self, record: Record) -> bool:
        is_drawn = draw(f"{self._lease.instance}:teacher", record.id) < self._config.share
        return is_drawn and bool(_delivered(record))

    async def _in_turn(self, entry: str, record: Record, change: Change) -> Reward | Failure | str | None:
        # The log is trimmed only up to the oldest that waits, whose turn may never come.
        seconds_left = (entry_time_ms(entry) + self._window_ms - now_ms()) / 1000
        if not await self._backlog.take_turn(seconds_left):
            return MISSED
        pause = 0.0
        try:
            return await self._ask(entry, record, change)
        except ApiError as error:
            pause = 0.0 if isinstance(error, RefusedError) else _REST_SECONDS
            return Failure(str(error))
        finally:
            asyncio.get_running_loop().call_later(pause, self._backlog.end_turn)

    async def _ask(self, entry: str, stored: Record, change: Change) -> Reward | Failure | str | None:
        state = await asyncio.to_thread(self._log.answer_state, stored.id)
        if not state.is_logged or state.now_ms - entry_time_ms(entry) > self._window_ms:
            return MISSED
        record = await asyncio.to_thread(self._whole, stored)
        if record is None:
            return None
        asked_us = time.time_ns() // 1000
        try:
            slots: list[Slot] = await self._teacher.teach(record, _delivered(record))
        except ApiError:
            raise
        except Exception as error:  # or one strange record would be tried for ever
            return Failure(describe_discreetly(error))
        enter_what_teacher_lacks(change, self._lease.keys, self._teacher.lacks)
        return Reward(inference_id=record.id, received_us=asked_us, slots=slots) if slots else UNSUITED

    def _whole(self, record: Record) -> Record | None:
        """None if it was deleted while it waited: it must then not leave for the teacher."""
        if self._log.is_deleted(record):
            return None
        return next(iter(whole_records(self._lease.client, self._lease.keys, [record])), None)

    def _finish(self, entry: str, change: Change, rewards: list[Reward]) -> None:
        """Acknowledged first: a crash between the two loses one lesson, and never teaches one twice."""
        self._log.acknowledge(entry, change)
        with suppress(OutOfMemoryError):  # a full Redis has better uses for its room
            self._writer.append([(self._lease.instance, reward) for reward in rewards])


def _delivered(record: Record) -> list[int]:
    return [choice for choice, output in enumerate(record.outputs) if output.delivered]
