"""The process that searches for a replica. It imports no torch, and ends with its input.

Each line is JSON. The first names Redis and the store. After it, `watch` has a policy's archive kept indexed,
`introduce` brings what is needed to search the policy, and `find` asks for a page. Only that gets a reply.
"""

import json
import logging
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from tokenizers import Tokenizer

from liveloop_core.archive import search
from liveloop_core.archive.files import File
from liveloop_core.archive.index_cache import IndexCache
from liveloop_core.config import RewardsConfig, Segmentation
from liveloop_core.errors import LiveloopError, Unavailable
from liveloop_core.redis.connection import connect
from liveloop_core.redis.errors import RedisError
from liveloop_core.versions.former import FormerConfig
from liveloop_core.versions.store import Store
from liveloop_policies.contents import Contents
from liveloop_server.explore.entries import Entries
from liveloop_server.explore.finding import find_page
from liveloop_server.explore.pacing import Pacer
from liveloop_server.explore.query import Query
from liveloop_server.logged_steps import Json
from liveloop_server.stored_policy import StoredPolicy

logger = logging.getLogger(__name__)

MAX_BYTES = 2 << 30  # of all policies' indexes together, and of the files that are read for one unasked
WATCH_SECONDS = 30.0

_FULL = 0.9  # of `MAX_BYTES`, from where only a search adds an index
_INDEXING_THREADS = 4


class _Decoder:
    """What `Contents` needs of a tokenizer, without the seconds that importing transformers takes."""

    def __init__(self, serialized: str) -> None:
        self._tokenizer = Tokenizer.from_str(serialized)

    def decode(self, tokens: list[int], skip_special_tokens: bool = False, **_: bool) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens))


class Worker:
    def __init__(self, redis_url: str, store: str) -> None:
        self._client = connect(redis_url)
        self._store = Store(store)
        self._pacer = Pacer()
        self._policies: dict[str, StoredPolicy] = {}
        self._wakers: dict[str, threading.Event] = {}  # of the threads that watch, by policy

    def handle(self, message: Json) -> Json | None:
        if "find" in message:
            return self._find(message["find"], message["query"])
        if "introduce" in message:
            self._introduce(message["introduce"], message)
        self._watch(message.get("introduce") or message["watch"])
        return None

    def look_at(self, name: str) -> None:
        """Forget what has left the archive, such as a deleted user's text, and index what has come."""
        self._pacer.forget_abandoned()
        policy = self._policies.get(name)  # without its tokenizer, long chats have to wait
        content_of = Entries(policy).contents if policy else Contents()
        archive = search.ArchiveSearch(search.listing_of(self._store, name), content_of)
        newest_first = archive.files[::-1]
        sizes = accumulate(file.size for file in newest_first)
        files = [file for file, size in zip(newest_first, sizes, strict=True) if size <= MAX_BYTES]

        def prepare(file: File) -> None:
            if search.CACHE.nbytes < _FULL * search.CACHE.max_bytes:
                archive.prepare(file, with_long_chats=policy is not None)

        with ThreadPoolExecutor(_INDEXING_THREADS) as pool:
            list(pool.map(prepare, files))

    def _find(self, name: str, query: Json) -> Json:
        try:
            return find_page(self._policies[name], Query.check(query), self._pacer).to_json()
        except LiveloopError as error:
            return {"error": str(error), "code": error.code}
        except RedisError as error:
            return {"error": f"Redis fails: {error}", "code": Unavailable.code}
        except Exception:  # ending would lose the indexes
            logger.exception("a search of %s has failed", name)
            return {
                "error": "the search has failed, and the replica's log says why",
                "code": Unavailable.code,
            }

    def _introduce(self, name: str, told: Json) -> None:
        config = FormerConfig.model_construct(  # type: ignore[call-arg]  # a search reads no other key
            rewards=RewardsConfig.model_validate_json(told["rewards"]),
            stages=told["stages"],
            segments=told["segments"] and Segmentation(*told["segments"]),
            revision=told["revision"],
        )
        policy = StoredPolicy(name, config, self._client, self._store, Path())
        if told["tokenizer"]:
            policy.tokenizer = _Decoder(told["tokenizer"])
        self._policies[name] = policy

    def _watch(self, name: str) -> None:
        if name not in self._wakers:
            self._wakers[name] = threading.Event()
            threading.Thread(target=self._keep_watch, args=[name], daemon=True).start()
        self._wakers[name].set()

    def _keep_watch(self, name: str) -> None:
        while True:
            self._wakers[name].wait(WATCH_SECONDS)
            self._wakers[name].clear()
            try:
                with suppress(OSError):  # of the store, which a search reports
                    self.look_at(name)
            except Exception:  # or deleted text would stay
                logger.exception("the archive of %s cannot be indexed", name)


def main() -> None:
    for own in (signal.SIGINT, signal.SIGTERM):  # they are for the replica, which may be finishing a search
        signal.signal(own, signal.SIG_IGN)
    search.CACHE = IndexCache(MAX_BYTES, keeps_texts=True)
    worker = None
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if worker is None:
            worker = Worker(message["redis"], message["store"])
            continue
        reply = worker.handle(message)
        if reply is not None:
            print(json.dumps(reply), flush=True)
    os._exit(0)  # without waiting for the indexing


if __name__ == "__main__":
    main()
