"""The way from a request to the log: to Redis, or to the spool while Redis is down."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from liveloop_core.errors import Overloaded, Unavailable
from liveloop_core.log.steps import count_inferences, holds_steps
from liveloop_core.log.writer import Log, Verdict
from liveloop_core.privacy.deletion import Edit
from liveloop_core.redis.connection import Redis, require_reachable
from liveloop_core.redis.errors import OutOfMemoryError, RedisError
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.spool import Item, Spool
from liveloop_server.tracing import note_rewards

logger = logging.getLogger(__name__)

MAX_QUEUED = 10_000
_ITEMS_PER_WRITE = 256
_GATHER_SECONDS = 0.025  # steps of episodes share a write, as no reply waits for theirs
_REPLAY_SECONDS = 0.5
_LAST_REPLAY_SECONDS = 10.0
_REDIS_SECONDS, _DISK_SECONDS = 0.25, 1.0  # how long a reply waits for the one, and then for the other


@dataclass(eq=False)
class _Parcel:
    items: Sequence[Item]
    written: Future[list[Verdict]] = field(default_factory=Future)
    is_spooled: bool = False

    @property
    def can_wait(self) -> bool:
        return bool(self.items) and all(isinstance(it, Record) and holds_steps(it) for _, it in self.items)


class Outbox:
    def __init__(
        self, client: Redis, spool: Spool, is_retired: Callable[[str], bool] = lambda _: False
    ) -> None:
        self._is_retired = is_retired
        self._client, self._log, self._spool = client, Log(client), spool
        self._queue: SimpleQueue[_Parcel | None] = SimpleQueue()
        self._answers: dict[_Parcel, None] = {}  # unwritten records that a reward can name, in order
        self._answers_lock, self._spooling = threading.Lock(), threading.Lock()
        self._replay_limit = _ITEMS_PER_WRITE
        self._replaying = threading.Lock()
        self._early_spooler = ThreadPoolExecutor(1, "early-spool")
        self._lost: Counter[str] = Counter()  # inferences, by instance
        self._lost_lock = threading.Lock()
        self._redis_is_down, self._last_failure, self._closing = False, "", threading.Event()
        # Only the replayer waits on a Redis that is down, so that the writer never falls behind.
        self._threads = [
            threading.Thread(target=self._write, name="outbox", daemon=True),
            threading.Thread(target=self._replay, name="spool", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def send(self, items: Sequence[Item]) -> Future[list[Verdict]]:
        """Never blocks. The future ends once these, and all sent before them, are in Redis or the spool."""
        parcel = _Parcel(items)
        parcel.written.set_running_or_notify_cancel()  # what a caller stops waiting for is still written
        note_rewards(items, parcel.written)
        if self._queue.qsize() >= MAX_QUEUED:
            self._count_lost(items)
            parcel.written.set_exception(Overloaded("the log's queue is full; retry soon"))
            return parcel.written
        with self._answers_lock:
            if any(isinstance(item, Record) and not holds_steps(item) for _, item in items):
                self._answers[parcel] = None
            self._queue.put(parcel)
        return parcel.written

    async def secure(self) -> None:
        """Wait until the answers sent so far would outlive this process. It never fails.

        Call it before a reply ends, as another replica may accept a reward from then on.
        """
        with self._answers_lock:
            last = next(reversed(self._answers), None)
        if last and not await _ends_within(_REDIS_SECONDS, last.written):
            await _ends_within(_DISK_SECONDS, self._early_spooler.submit(self._spool_answers))

    def edit_spool(self, instance: str, edit: Edit) -> None:
        """Between two replays, so that each item is either edited here or in Redis already."""
        with self._replaying:
            self._spool.edit(instance, edit)

    def trouble(self) -> str | None:
        """Why what this replica sends is not reaching Redis, if it is not."""
        return self._last_failure if self._redis_is_down else None

    def close(self) -> None:
        self._queue.put(None)
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._early_spooler.shutdown()
        # A replica that is stopped may never see its disk again.
        deadline = time.monotonic() + _LAST_REPLAY_SECONDS
        while time.monotonic() < deadline and self._try_to_replay():
            pass
        self._spool.close()

    def _write(self) -> None:
        while True:
            parcels: list[_Parcel] = []
            parcel, count = self._queue.get(), 0
            due = time.monotonic() + _GATHER_SECONDS
            with suppress(Empty):
                while parcel:
                    parcels.append(parcel)
                    if (count := count + len(parcel.items)) >= _ITEMS_PER_WRITE:
                        break
                    due = due if parcel.can_wait else 0
                    parcel = self._queue.get(timeout=max(0, due - time.monotonic()))
            self._deliver(parcels)
            if parcel is None:
                return

    def _deliver(self, parcels: list[_Parcel]) -> None:
        try:
            verdicts = iter(self._keep(parcels))
        except Exception as error:  # a full spool, most often; callers must never be left waiting
            with self._spooling:
                self._forget(parcels)
            for parcel in parcels:
                self._count_lost([] if parcel.is_spooled else parcel.items)
                parcel.written.set_exception(
                    Unavailable(f"Redis is down and the spool takes no more: {error}")
                )
            return
        self._forget(parcels)
        for parcel in parcels:
            parcel.written.set_result([next(verdicts) for _ in parcel.items])

    def _keep(self, parcels: list[_Parcel]) -> list[Verdict]:
        if not (items := [item for parcel in parcels for item in parcel.items]):
            return []
        if not self._redis_is_down:
            try:
                return self._log.append(items)
            except RedisError as error:
                logger.warning("Redis fails, so records and rewards go to the spool: %s", error)
                self._redis_is_down, self._last_failure = True, str(error)
        with self._spooling:
            self._add_to_spool(parcels)
        return [Verdict.SPOOLED] * len(items)

    def _spool_answers(self) -> None:
        """The writer still sends them to Redis, where a second copy changes nothing."""
        with self._spooling, suppress(sqlite3.Error):
            with self._answers_lock:
                parcels = list(self._answers)
            self._add_to_spool(parcels)

    def _add_to_spool(self, parcels: list[_Parcel]) -> None:
        self._spool.add([item for parcel in parcels if not parcel.is_spooled for item in parcel.items])
        for parcel in parcels:
            parcel.is_spooled = True

    def _forget(self, parcels: list[_Parcel]) -> None:
        with self._answers_lock:
            for parcel in parcels:
                self._answers.pop(parcel, None)

    def _count_lost(self, items: Sequence[Item]) -> None:
        with self._lost_lock:
            for instance, item in items:
                if isinstance(item, Record):
                    if not self._lost:
                        logger.error("records are being lost: neither Redis nor the spool takes them")
                    self._lost[instance] += count_inferences(item)

    def _replay(self) -> None:
        while not self._closing.is_set():
            if not self._try_to_replay():
                self._closing.wait(_REPLAY_SECONDS)

    def _try_to_replay(self) -> bool:
        try:
            with self._replaying:
                return self._replay_some()
        except OutOfMemoryError:
            self._replay_limit = max(1, self._replay_limit // 2)  # so many may never fit at once
        except RedisError:
            pass  # the writer reports the outage
        except Exception:
            logger.exception("the spool cannot be replayed")
        return False

    def _replay_some(self) -> bool:
        if items := self._spool.oldest(self._replay_limit):
            # This spool may have been away when a policy was retired, and would bring its keys back.
            retired = set(filter(self._is_retired, {instance for instance, _ in items.values()}))
            self._log.append([item for item in items.values() if item[0] not in retired])
            self._spool.remove_through(max(items))
            self._replay_limit = min(_ITEMS_PER_WRITE, 2 * self._replay_limit)
        if self._redis_is_down:
            require_reachable(self._client)
            logger.info("Redis is back, and the spool is replayed")
            self._redis_is_down = False
        with self._lost_lock:
            lost = self._lost.copy()
        for instance, choices in lost.items():
            self._log.count_lost(instance, choices, "spool_full")
            with self._lost_lock:
                self._lost -= Counter({instance: choices})
        return bool(items)


async def _ends_within(seconds: float, future: Future[Any]) -> bool:
    """In whatever way."""
    with suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(seconds):
            await asyncio.wrap_future(future)
    return future.done()
