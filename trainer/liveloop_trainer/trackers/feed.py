"""Following each policy's history in Redis, and sending it on.

Training never hears of a tracker. The history, which is bounded, is the only queue, so a tracker that has
been down is sent what it missed.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from liveloop_core.log.queries import LogQueries
from liveloop_core.redaction import redact
from liveloop_core.redis.connection import Redis, entry_time_ms
from liveloop_core.redis.errors import RedisError
from liveloop_core.versions.registry import Registry
from liveloop_trainer.trackers.connection import Connection, WorkerEnded
from liveloop_trainer.trackers.curves import figures_of
from liveloop_trainer.trackers.runs import Point, Position

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
CLOSE_SECONDS = 10.0
_LONGEST_PAUSE = 300.0
_POINTS_PER_REQUEST = 50  # MLflow takes 1,000 figures in one write
_LAST_SEQUENCE = 2**64 - 1  # of the entries that a stream can have in one millisecond


@dataclass(frozen=True)
class _Term:
    """One spell in which this trainer has a policy's lease. Another may have sent its points in between."""

    number: int
    run_id: str


class Trackers:
    """Only the trainer that holds a policy's lease sends its curves, or a standby would send them twice."""

    def __init__(self) -> None:
        self.terms: dict[str, _Term] = {}
        self._numbers = count()

    def lead(self, registry: Registry) -> None:
        # Version 0 outlives restarts and a loss of Redis, and is new once a retired name is used again.
        origin = f"{registry.instance}@{registry.manifest(0).created_ms}"
        run_id = hashlib.sha256(origin.encode()).hexdigest()[:16]
        self.terms[registry.instance] = _Term(next(self._numbers), run_id)

    def stand_by(self, policy: str) -> None:
        self.terms.pop(policy, None)


@contextmanager
def reporting(names: Iterable[str], client: Redis, folder: Path) -> Iterator[Trackers]:
    """A thread for each tracker. At the end they get a moment to send what is left."""
    trackers = Trackers()
    closing = threading.Event()
    connections = {name: Connection(name, folder) for name in names}
    feeds = [_Feed(name, connection, client, trackers.terms) for name, connection in connections.items()]
    threads = [threading.Thread(target=own.run, args=[closing], name="tracker", daemon=True) for own in feeds]
    for thread in threads:
        thread.start()
    try:
        yield trackers
    finally:
        closing.set()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        for connection in connections.values():
            connection.kill()


@dataclass
class _Progress:
    """Of one policy, in one tracker."""

    opened_in: _Term | None = None  # None: its run is not open
    step: int = 0
    entry: str = "0-0"  # the last of the history that has been dealt with
    failure: str = ""
    pause: float = 0.0
    retry_at: float = 0.0


class _Feed:
    def __init__(self, name: str, connection: Connection, client: Redis, terms: Mapping[str, _Term]) -> None:
        self._name = name
        self._connection = connection
        self._client = client
        self._terms = terms
        self._progress: dict[str, _Progress] = {}

    def run(self, closing: threading.Event) -> None:
        while True:
            is_last = closing.is_set()  # read first, so that a last round begins after the last update
            # A list, so that each policy has its turn.
            sent = [self._try_to_send(policy, term) for policy, term in dict(self._terms).items()]
            if any(sent):
                continue
            if is_last:
                break
            closing.wait(POLL_SECONDS)
        self._connection.close()

    def _try_to_send(self, policy: str, term: _Term) -> bool:
        """Says whether there may be more to send."""
        progress = self._progress.setdefault(policy, _Progress())
        if time.monotonic() < progress.retry_at:
            return False
        try:
            has_sent = self._send(policy, term, progress)
        except RedisError:
            return False  # the trainer reports it
        except Exception as error:
            self._note_failure(policy, progress, error)
            return False
        if progress.failure:
            logger.info("%s takes the curves of %s again", self._name, policy)
        progress.failure = ""
        progress.pause = 0.0
        return has_sent

    def _send(self, policy: str, term: _Term, progress: _Progress) -> bool:
        history = partial(LogQueries(self._client, policy).events, "history", _POINTS_PER_REQUEST)
        entries = history(progress.entry)
        # At once at the start, so that a wrong setting shows. But a trainer that is stuck takes its lease
        # twice a second, and that is no reason to open a run again.
        if progress.opened_in is None or (entries and progress.opened_in != term):
            position = Position(*self._connection.ask({"policy": policy, "run": term.run_id})["position"])
            progress.opened_in = term
            progress.step = position.step
            progress.entry = f"{position.time_ms}-{_LAST_SEQUENCE}"
            entries = history(progress.entry)
        if not entries:
            return False
        points: list[Point] = []
        for entry in entries:
            figures = figures_of(entry)
            if figures:
                points.append(Point(progress.step + len(points) + 1, entry_time_ms(entry["id"]), figures))
        if points:
            self._connection.ask({"policy": policy, "points": points})
        progress.step += len(points)
        progress.entry = entries[-1]["id"]
        return True

    def _note_failure(self, policy: str, progress: _Progress, error: Exception) -> None:
        for lost in self._progress.values() if isinstance(error, WorkerEnded) else [progress]:
            lost.opened_in = None
        progress.pause = min(_LONGEST_PAUSE, 2 * progress.pause or POLL_SECONDS)
        progress.retry_at = time.monotonic() + progress.pause
        failure = redact(str(error))
        if failure != progress.failure:
            logger.warning(
                "the curves of %s wait for %s, and training goes on: %s", policy, self._name, failure
            )
        progress.failure = failure
