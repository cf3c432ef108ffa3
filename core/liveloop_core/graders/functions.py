"""Reward functions. Each call runs in a worker process, since only a process can be stopped at any time."""

import asyncio
import json
import math
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping
from contextlib import aclosing, suppress

from liveloop_core.config import Config, FunctionConfig
from liveloop_core.datasets import Json
from liveloop_core.errors import ConfigError
from liveloop_core.graders.grades import MAX_TEXT_CHARACTERS, Failure, Grade, Review
from liveloop_core.units import format_duration

_IMPORT_SECONDS = 300.0
_LARGEST_REWARD = 1e12
_LONGEST_LINE = 16 * MAX_TEXT_CHARACTERS  # JSON spells a character in up to 12 bytes


class _Broken(Exception):
    """The worker can grade no more."""


class Function:
    def __init__(self, config: FunctionConfig) -> None:
        self._config = config
        self._turns = asyncio.Semaphore(config.concurrency)
        self._workers: set[Process] = set()
        self._idle: list[Process] = []

    async def grade(self, answer: Json) -> Grade:
        return (await self.review(answer)).grade

    async def review(self, answer: Json) -> Review:
        async with self._turns:
            try:
                reply = await self._call(await self._idle_worker(), answer)
            except _Broken as error:
                return Review(Failure(str(error)))
        if "error" in reply:
            return Review(Failure(reply["error"]))
        value = reply["value"]
        if value is not None and not abs(value) <= _LARGEST_REWARD:
            shown = "a huge value" if math.isfinite(value) else value  # a long one may be a user's
            return Review(Failure(f"it returned {shown}, which is not a finite number within ±1e12"))
        return Review(value, reply["feedback"])

    async def fault(self) -> str | None:
        """Why the function cannot be loaded, if it cannot."""
        try:
            await self._start()
        except _Broken as error:
            return str(error)
        return None

    async def aclose(self) -> None:
        await asyncio.gather(*map(self._kill, list(self._workers)))

    async def _idle_worker(self) -> Process:
        while self._idle and self._idle[-1].returncode is not None:
            await self._kill(self._idle.pop())
        return self._idle.pop() if self._idle else await self._start()

    async def _start(self) -> Process:
        config = self._config
        memory_bytes = int(config.memory_gib * 2**30)
        arguments = [config.call, str(config.timeout), str(memory_bytes)]
        try:
            worker = await asyncio.create_subprocess_exec(
                *[sys.executable, "-u", "-P", "-m", "liveloop_core.graders.function_worker", *arguments],
                stdin=PIPE,
                stdout=PIPE,
                limit=_LONGEST_LINE,
                # A function may run what the model wrote, which has no use for the keys or Redis's password.
                env={name: value for name, value in os.environ.items() if not name.startswith("LIVELOOP_")},
                start_new_session=True,  # so that what it starts is killed with it
            )
        except OSError as error:
            raise _Broken(f"its process cannot start: {error}") from None
        self._workers.add(worker)
        error_text = (await self._exchange(worker, b"", _IMPORT_SECONDS)).get("error")
        if error_text:
            await self._kill(worker)
            raise _Broken(error_text)
        return worker

    async def _call(self, worker: Process, answer: Json) -> Json:
        reply = await self._exchange(worker, json.dumps(answer).encode() + b"\n", self._config.timeout)
        if reply.get("is_spent"):
            await self._kill(worker)
        else:
            self._idle.append(worker)
        return reply

    async def _exchange(self, worker: Process, line: bytes, seconds: float) -> Json:
        """Unless it returns, the worker is killed."""
        assert worker.stdin and worker.stdout
        try:
            async with asyncio.timeout(seconds):
                worker.stdin.write(line)
                await worker.stdin.drain()
                return dict(json.loads(await worker.stdout.readline()))
        except TimeoutError:
            await self._kill(worker)
            raise _Broken(f"it took longer than {format_duration(seconds)}") from None
        except (ConnectionError, ValueError):
            with suppress(TimeoutError):
                await asyncio.wait_for(worker.wait(), 1)
            await self._kill(worker)
            raise _Broken(f"its process ended with status {worker.returncode}") from None
        except BaseException:
            await self._kill(worker)
            raise

    async def _kill(self, worker: Process) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
        # A descendant that left the group may hold the pipe open, which `wait` would wait for.
        with suppress(TimeoutError):
            await asyncio.wait_for(worker.wait(), 1)
        self._workers.discard(worker)


def require_functions(config: Config) -> None:
    """Import each function as the trainer will, so that a mistake is named at once."""
    for policy, own in config.policies.items():
        require_loadable(own.rewards.functions, f"policies.{policy}.rewards")


def require_loadable(functions: Mapping[str, FunctionConfig], table: str) -> None:
    async def fault(function: FunctionConfig) -> str | None:
        async with aclosing(Function(function)) as grader:
            return await grader.fault()

    for name, function in functions.items():
        reason = asyncio.run(fault(function))
        if reason:
            raise ConfigError(f"{table}.functions.{name}: cannot load {function.call}: {reason}")
