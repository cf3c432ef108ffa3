"""The way from a request to the log, off its critical path: to Redis, or to the spool while Redis is down."""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from redis import RedisError

from liveloop_core.connection import Redis
from liveloop_core.errors import Overloaded, Unavailable
from liveloop_core.log import Log, Verdict
from liveloop_core.steps import count_inferences
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.spool import Item, Spool

logger = logging.getLogger(__name__)

MAX_QUEUED = 10_000
_ITEMS_PER_WRITE = 256
_REPLAY_SECONDS = 0.5

Parcel = tuple[Sequence[Item], Future[list[Verdict]]]


class Outbox:
    def __init__(self, client: Redis, spool: Spool) -> None:
        self._client, self._log, self._spool = client, Log(client), spool
        self._queue: SimpleQueue[Parcel | None] = SimpleQueue()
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
        future: Future[list[Verdict]] = Future()
        future.set_running_or_notify_cancel()  # what a caller stops waiting for is still written
        if self._queue.qsize() < MAX_QUEUED:
            self._queue.put((items, future))
        else:
            self._count_lost(items)
            future.set_exception(Overloaded("the log's queue is full; retry soon"))
        return future

    def trouble(self) -> str | None:
        """Why what this replica sends is not reaching Redis, if it is not."""
        return self._last_failure if self._redis_is_down else None

    def close(self) -> None:
        self._queue.put(None)
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._spool.close()

    def _write(self) -> None:
        while True:
            parcels: list[Parcel] = []
            count = 0
            while (parcel := self._queue.get()) is not None:
                parcels.append(parcel)
                count += len(parcel[0])
                if count >= _ITEMS_PER_WRITE or self._queue.empty():
                    break
            self._deliver(parcels)
            if parcel is None:
                return

    def _deliver(self, parcels: list[Parcel]) -> None:
        items = [item for contents, _ in parcels for item in contents]
        try:
            verdicts = iter(self._keep(items) if items else [])
        except Exception as error:  # a full spool, most often; callers must never be left waiting
            self._count_lost(items)
            for _, future in parcels:
                future.set_exception(Unavailable(f"Redis is down and the spool takes no more: {error}"))
            return
        for contents, future in parcels:
            future.set_result([next(verdicts) for _ in contents])

    def _keep(self, items: list[Item]) -> list[Verdict]:
        if not self._redis_is_down:
            try:
                return self._log.append(items)
            except RedisError as error:
                logger.warning("Redis fails, so records and rewards go to the spool: %s", error)
                self._redis_is_down, self._last_failure = True, str(error)
        self._spool.add(items)
        return [Verdict.SPOOLED] * len(items)

    def _count_lost(self, items: Sequence[Item]) -> None:
        with self._lost_lock:
            for instance, item in items:
                if isinstance(item, Record):
                    if not self._lost:
                        logger.error("records are being lost: neither Redis nor the spool takes them")
                    self._lost[instance] += count_inferences(item)

    def _replay(self) -> None:
        while not self._closing.is_set():
            try:
                if self._replay_some():
                    continue
            except RedisError:
                pass  # the writer reports the outage
            except Exception:
                logger.exception("the spool cannot be replayed")
            self._closing.wait(_REPLAY_SECONDS)

    def _replay_some(self) -> bool:
        if items := self._spool.oldest(_ITEMS_PER_WRITE):
            self._log.append(list(items.values()))
            self._spool.remove_through(max(items))
        if self._redis_is_down and self._client.ping():
            logger.info("Redis is back, and the spool is replayed")
            self._redis_is_down = False
        with self._lost_lock:
            lost = self._lost.copy()
        for instance, choices in lost.items():
            self._log.count_lost(instance, choices, "spool_full")
            with self._lost_lock:
                self._lost -= Counter({instance: choices})
        return bool(items)
