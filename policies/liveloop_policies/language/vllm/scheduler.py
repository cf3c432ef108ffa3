"""In vLLM's engine process: its scheduler, changed for probes, options and the cache's scopes.

Probes run while it is paused. Otherwise new weights could be probed only after the waiting requests had
begun to sample from them. An option takes only its prompt from the cache, as a cached token is not scored.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler

from liveloop_policies.language.vllm import PROBE, SCOPE, SHARED_LENGTH


class ProbingScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        look_up = self.kv_cache_manager.get_computed_blocks
        self.kv_cache_manager.get_computed_blocks = lambda request: look_up(_cacheable_part(request))
        block_keys = kv_cache_utils.generate_block_hash_extra_keys
        kv_cache_utils.generate_block_hash_extra_keys = partial(_scoped_keys, block_keys)
        if parent := multiprocessing.parent_process():
            os.setpgid(0, 0)  # Ctrl-C is for the server, which drains its requests and then stops us
            threading.Thread(target=_end_with, args=(parent,), name="orphan-watch", daemon=True).start()

    def get_num_unfinished_requests(self) -> int:
        return self._probes_to_run() or int(super().get_num_unfinished_requests())

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        if not self._probes_to_run():
            return super().schedule(*arguments, **options)
        # A pause clears the cache, which sends every running request back to wait.
        held = [request for request in self.waiting if not request.request_id.startswith(PROBE)]
        self.waiting.remove_requests(held)
        self.set_pause_state(PauseState.UNPAUSED)
        try:
            return super().schedule(*arguments, **options)
        finally:
            self.set_pause_state(PauseState.PAUSED_ALL)
            for request in reversed(held):
                self.waiting.prepend_request(request)

    def _probes_to_run(self) -> int:
        if self.pause_state != PauseState.PAUSED_ALL:
            return 0
        return sum(name.startswith(PROBE) for name in self.requests)


class ProbingAsyncScheduler(ProbingScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


class _Altered:
    """A request as if some of its attributes had other values."""

    def __init__(self, request: Any, **values: Any) -> None:
        self._request = request
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def _cacheable_part(request: Any) -> Any:
    length = (request.sampling_params.extra_args or {}).get(SHARED_LENGTH)
    return _Altered(request, num_tokens=length) if length else request


def _scoped_keys(block_keys: Callable[..., Any], request: Any, start: int, end: int, *rest: Any) -> Any:
    """What a block's hash covers besides its tokens. vLLM's own salt always applies from the first block."""
    salt, shared = (request.sampling_params.extra_args or {}).get(SCOPE, ("", 0))
    if end <= shared:
        return block_keys(_Altered(request, cache_salt=salt), start, end, *rest)
    keys, next_input = block_keys(request, start, end, *rest)
    return (*(keys or ()), ("owner", request.cache_salt)), next_input


def _end_with(parent: BaseProcess) -> None:
    """A server that is killed would leave this process holding the GPU that its successor needs."""
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
