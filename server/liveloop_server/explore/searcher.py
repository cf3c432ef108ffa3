"""Where a replica's searches run: in itself while they are small, and else in a process of low priority.

A thread would hold the GIL, which a model that runs in PyTorch needs after every operation.
"""

import json
import logging
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

from liveloop_core.archive.lock import archive_folder
from liveloop_core.errors import LiveloopError, Overloaded, Unavailable
from liveloop_core.redis.connection import Redis
from liveloop_core.versions.store import Store
from liveloop_server.explore.finding import Found, find_page
from liveloop_server.explore.pacing import WAIT_SECONDS, Pacer
from liveloop_server.explore.query import Query
from liveloop_server.explore.searching import POLLED_SECONDS, is_plain
from liveloop_server.logged_steps import Json
from liveloop_server.stored_policy import StoredPolicy

logger = logging.getLogger(__name__)

# Beyond either, a search takes over a tenth of a second.
LARGE_LOG = 500  # entries
LARGE_ARCHIVE = 4 << 20
WATCHED_FROM_START = 32 << 20  # a smaller archive is indexed in under a second
# A tenth of a busy core. At 19 it would get a seventieth, and an operator would wait for half a minute.
NICENESS = 10


class Searcher:
    """Any thread may use it. What it sends is described in `worker.py`."""

    def __init__(self, client: Redis, store: Store) -> None:
        self._client = client
        self._store = store
        self._pacer = Pacer()
        self._large: set[str] = set()  # policies, which stay so
        self._turn = threading.Lock()  # to talk to the worker
        self._worker: subprocess.Popen[bytes] | None = None
        self._introduced: set[str] = set()  # the policies that it knows
        self._is_closed = False

    def watch_large(self, names: Iterable[str]) -> list[str]:
        """Have the largest archives indexed before anybody asks. Returns whose those are."""
        watched = []
        with suppress(OSError, Unavailable), self._turn:  # the first search tries again, and says why
            for name in names:
                if self._store.size_of_folder(archive_folder(name)) > WATCHED_FROM_START:
                    self._send({"watch": name})
                    watched.append(name)
        return watched

    def prepare(self, policy: StoredPolicy) -> None:
        """For its first search, in the background."""
        self._large.add(policy.name)
        threading.Thread(target=self._prepare, args=[policy], name="searcher", daemon=True).start()

    def find(self, policy: StoredPolicy, asked: Query) -> Found:
        is_newest = is_plain(asked.filter(), asked.place(policy.name))
        if policy.name not in self._large and _is_large(policy):
            self.prepare(policy)
        # The newest are few, and the dashboard's overview must not wait behind a search.
        if is_newest or policy.name not in self._large:
            return find_page(policy, asked, self._pacer)
        if not self._turn.acquire(timeout=WAIT_SECONDS):
            raise Overloaded("this replica is busy with other searches; retry later")
        try:
            return self._ask(policy, asked)
        finally:
            self._turn.release()

    def close(self) -> None:
        self._is_closed = True
        worker = self._worker
        if worker:
            worker.kill()  # which ends the turn of whoever waits for it
        with self._turn:
            self._stop()

    def _prepare(self, policy: StoredPolicy) -> None:
        from liveloop_core.archive.search import listing_of  # and pyarrow

        with suppress(OSError, LiveloopError):  # the first search tries again, and says why
            with self._turn:
                self._introduce(policy)
            listing_of(self._store, policy.name).files(POLLED_SECONDS)  # which opening an entry needs

    def _ask(self, policy: StoredPolicy, asked: Query) -> Found:
        self._introduce(policy)
        worker = self._send({"find": policy.name, "query": asked.model_dump(exclude_defaults=True)})
        assert worker.stdout
        line = worker.stdout.readline()
        if not line.endswith(b"\n"):
            raise self._lost()
        reply = json.loads(line)
        if "error" in reply:
            raise Unavailable(reply["error"], code=reply["code"])
        return Found.from_json(reply)

    def _introduce(self, policy: StoredPolicy) -> None:
        if self._worker and self._worker.poll() is not None:
            self._lost()
        if policy.name in self._introduced:
            return
        config = policy.config
        backend = getattr(policy.tokenizer, "backend_tokenizer", None)
        message = {
            "introduce": policy.name,
            "rewards": config.rewards.model_dump_json(exclude_unset=True),
            "stages": config.stage_names,
            "segments": config.segmentation,
            "revision": getattr(config, "revision", None),
            "tokenizer": None if backend is None else backend.to_str(),
        }
        self._send(message)
        self._introduced.add(policy.name)

    def _send(self, message: Json) -> "subprocess.Popen[bytes]":
        """To the worker, which is started if there is none."""
        if self._is_closed:
            raise Unavailable("this replica is stopping")
        messages = [message]
        try:
            if self._worker is None:
                python = [sys.executable, "-P", "-m", "liveloop_server.explore.worker"]
                command = ["nice", "-n", str(NICENESS), *python]
                self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                messages.insert(0, {"redis": self._client.url, "store": self._store.location})
            assert self._worker.stdin
            self._worker.stdin.writelines(json.dumps(own).encode() + b"\n" for own in messages)
            self._worker.stdin.flush()
        except BrokenPipeError:
            raise self._lost() from None
        except OSError as error:
            raise Unavailable(f"the process that searches cannot start: {error}") from None
        return self._worker

    def _lost(self) -> Unavailable:
        message = f"the process that searches has ended with the status {self._stop()}"
        if not self._is_closed:
            logger.warning(message)
        return Unavailable(f"{message}; the next search starts another")

    def _stop(self) -> int | None:
        worker = self._worker
        self._worker = None
        self._introduced.clear()
        if worker is None:
            return None
        with suppress(BrokenPipeError), worker:  # which closes its pipes
            worker.kill()
        return worker.wait()


def _is_large(policy: StoredPolicy) -> bool:
    from liveloop_core.archive.search import listing_of  # and pyarrow

    if policy.queries.length() > LARGE_LOG:
        return True
    try:
        files = listing_of(policy.registry.store, policy.name).files(POLLED_SECONDS)
    except OSError:  # the search says so
        return False
    has_long_chats = any(file.summary.chunks for file in files)  # whose prompts have to be decoded
    return has_long_chats or sum(file.size for file in files) > LARGE_ARCHIVE
