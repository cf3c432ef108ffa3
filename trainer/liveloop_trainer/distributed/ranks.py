"""Rank 0 gives commands, one at a time whichever thread they come from, and every rank carries them out."""

import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch

from liveloop_core.config import Config
from liveloop_core.errors import BadVersion, ConfigError, UnknownFormat
from liveloop_core.versions.store import Store
from liveloop_trainer.distributed.link import Abandoned, Link, RankLost
from liveloop_trainer.distributed.part import Part

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_BEAT_SECONDS = 1.0
_BEAT, _LOADED, _END = "beat", "loaded", "end"  # commands that concern no policy
# Rank 0 raises the first of these that a failure is, so that it is dealt with as in one process.
_FAILURES = (torch.OutOfMemoryError, BadVersion, ConfigError, UnknownFormat, OSError, RuntimeError)


class _Reply(NamedTuple):
    result: Any = None
    failure: int | None = None  # its place in _FAILURES
    reason: str = ""
    was_abandoned: bool = False
    asks_to_stop: bool = False


class Ranks:
    def __init__(self, config: Config, store: Store, stop: threading.Event) -> None:
        self.link = Link()
        self._stop = stop
        self.parts = {
            name: Part(policy, store, self.link)
            for name, policy in config.policies.items()
            if policy.is_shardable
        }
        self._turn = threading.Lock()

    def call(
        self, policy: str, method: Callable[..., Result], arguments_of: Callable[[int], Sequence[Any]]
    ) -> list[Result]:
        """A method of the policy's Part on every rank, with that rank's arguments."""
        replies = self._command(lambda rank: (method.__name__, policy, arguments_of(rank)))
        for rank, reply in enumerate(replies):
            if reply.failure is not None:
                raise _FAILURES[reply.failure](f"rank {rank}: {reply.reason}" if rank else reply.reason)
        if replies[0].was_abandoned:
            raise RuntimeError("the ranks took different ways through the model")
        return [reply.result for reply in replies]

    def announce_loaded(self) -> None:
        self._command(lambda _: (_LOADED, "", ()))

    @contextmanager
    def leading(self) -> Iterator[None]:
        """The beat keeps idle ranks from timing out, and brings word of one that is dead or told to stop."""
        has_ended = threading.Event()

        def beat() -> None:
            with suppress(RankLost):
                while not has_ended.wait(_BEAT_SECONDS):
                    self._command(lambda _: (_BEAT, "", ()))
            self._stop.set()

        beating = threading.Thread(target=beat, name="ranks-beat")
        beating.start()
        try:
            yield
        finally:
            has_ended.set()
            beating.join()
            self._command(lambda _: (_END, "", ()))

    def follow(self, on_loaded: Callable[[], None]) -> None:
        """Until rank 0 ends, even after a signal: the update that it finishes needs every rank."""
        name = ""
        try:
            while name != _END:
                name, policy, arguments = self.link.scatter(lambda _: None)
                if name == _LOADED:
                    on_loaded()
                self.link.gather(self._carry_out(name, policy, arguments))
        except RankLost:
            if not self._stop.wait(_BEAT_SECONDS):  # a signal ends rank 0 at once while it loads
                raise

    def _command(self, command_for: Callable[[int], tuple[str, str, Sequence[Any]]]) -> list[_Reply]:
        with self._turn:
            own = self._carry_out(*self.link.scatter(command_for))
            replies = [_Reply(*reply) for reply in self.link.gather(own)]
        if any(reply.asks_to_stop for reply in replies):
            self._stop.set()
        return replies

    def _carry_out(self, name: str, policy: str, arguments: Sequence[Any]) -> _Reply:
        if not policy:
            return _Reply(asks_to_stop=self._stop.is_set())
        try:
            with self.link.work():
                if policy not in self.parts:
                    raise ConfigError(f"its config has no such model as rank 0's {policy}")
                return _Reply(getattr(self.parts[policy], name)(*arguments))
        except Abandoned:
            reply = _Reply(was_abandoned=True)
        except Exception as error:
            reply = self._describe(error)
        if policy in self.parts:
            self.parts[policy].settle()
        gc.collect()  # of what the failed pass held
        return reply

    def _describe(self, error: Exception) -> _Reply:
        for at, kind in enumerate(_FAILURES):
            if isinstance(error, kind):
                return _Reply(failure=at, reason=str(error))
        logger.error("rank %d failed", self.link.rank, exc_info=error)
        return _Reply(failure=_FAILURES.index(RuntimeError), reason=repr(error))


@contextmanager
def joined(config: Config, store: Store, stop: threading.Event) -> Iterator[Ranks]:
    """Raises ConnectionError once a rank is lost. Whatever restarts the job then starts all of them."""
    try:
        ranks = Ranks(config, store, stop)
        try:
            yield ranks
        finally:
            ranks.link.close()
    except RankLost as loss:
        raise ConnectionError(str(loss)) from loss
