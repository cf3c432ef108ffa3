"""vLLM's `AsyncLLM` on an event loop of its own, restarted when it dies or hangs."""

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from liveloop_core.config import LanguageConfig
from liveloop_core.errors import BadVersion, ConfigError, InvalidRequest, LiveloopError, Unavailable
from liveloop_policies.interfaces import Answer
from liveloop_policies.language.checkpoint import Checkpoint
from liveloop_policies.language.engine import Job
from liveloop_policies.language.lora import component_of
from liveloop_policies.language.teacher_forcing import delivered_tokens
from liveloop_policies.language.vllm.arguments import engine_arguments, prepare_environment
from liveloop_policies.language.vllm.jobs import Jobs
from liveloop_policies.language.vllm.process import DIED, POLL_SECONDS, EngineProcess
from liveloop_policies.language.vllm.sampling import Sampling
from liveloop_policies.language.vllm.versions import Versions
from liveloop_policies.weights import Tensors, Weights

logger = logging.getLogger(__name__)
T = TypeVar("T")

_CLOSED = "the model is shutting down"
_LONGEST_WAIT = 30.0  # between attempts to restart


class VllmEngine:
    is_hung = False  # its process is killed and started again

    def __init__(self, checkpoint: Checkpoint, config: LanguageConfig) -> None:
        self._arguments = engine_arguments(checkpoint, config)
        prepare_environment(checkpoint.device)
        self._is_on_cpu = checkpoint.device.type != "cuda"
        self._is_full = not config.train.lora_rank
        self._versions = Versions(checkpoint, None if self._is_full else self._arguments["max_lora_rank"])
        self._loop = asyncio.new_event_loop()
        sampling = Sampling(checkpoint.config.vocab_size, checkpoint.end_token_ids())
        self._jobs = Jobs(self._loop, sampling, config.max_running + config.max_queue)
        self._jobs.version = 0 if self._is_full else None
        self._is_paused = self._closed = False
        self._closing = threading.Lock()  # so that nothing is posted behind the shutdown
        self._changing = asyncio.Lock()  # one change at a time, and none during a restart
        self._background: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()
        try:
            self._call(self._start_first)
        except BaseException:
            self.close()
            raise
        fitted = self._process.llm.model_config.max_model_len
        self.max_context: int = min(fitted, checkpoint.context_limit() or fitted)
        self._arguments["max_model_len"] = fitted  # a restart must not settle for less

    @property
    def is_ready(self) -> bool:
        return not self._closed and self._process.is_alive

    def load(self, weights: Weights) -> None:
        if weights.version in self._versions.adapters:
            raise BadVersion(f"version {weights.version} is already loaded")
        self._require_open()
        component = component_of(weights) or self._versions.stand_in_for_base()
        adapter = self._versions.write_adapter(component) if component else None

        async def add() -> None:
            try:
                if adapter:
                    await self._versions.add_adapter(self._process, adapter)
            except BaseException:
                await self._versions.remove_adapter(self._process, adapter)
                raise
            self._versions.adapters[weights.version] = adapter

        self._change(add)

    def unload(self, version: int) -> None:
        async def remove(adapter: Any) -> None:
            # vLLM would die of a request whose adapter has gone, even one that is about to be aborted.
            await self._jobs.wait_for_users(adapter)
            async with self._changing:
                await self._versions.remove_adapter(self._process, adapter)

        async def forget() -> None:
            if adapter := self._versions.adapters.pop(version, None):
                self._spawn(remove(adapter))

        self._call(forget)

    def stage(self, tensors: Tensors) -> None:
        self._change(lambda: self._versions.stage(tensors))

    @contextmanager
    def paused(self) -> Iterator[None]:
        async def pause() -> None:
            self._is_paused = True
            await self._process.pause()

        async def resume() -> None:
            self._is_paused = False
            await self._process.resume()

        try:
            self._change(pause)
            yield
        finally:
            with suppress(Unavailable):  # its successor starts unpaused
                self._change(resume)

    def replace(self, version: int, tensors: Tensors) -> None:
        async def overwrite() -> None:
            self._jobs.swaps += 1
            before = self._jobs.version, self._versions.full
            # First, so that going back to the old weights takes effect even if the process is dead.
            self._jobs.version, self._versions.full = version, tensors
            try:
                await self._versions.overwrite(self._process, tensors)
            except BadVersion:
                if not self._process.is_alive:  # of these tensors, so its successor must not get them
                    self._jobs.version, self._versions.full = before
                    self._jobs.fail_all(DIED)
                    await self._start()
                raise

        self._change(overwrite)

    def logprobs(self, answers: Sequence[Answer], version: int) -> list[float]:
        async def score(answer: Answer) -> list[float]:
            prompt = answer.record.language.prompt_token_ids
            found = await self._process.score([*prompt, *delivered_tokens(answer)], self._adapter(version))
            return found[len(prompt) - 1 :]

        async def score_all() -> list[float]:
            return [logprob for found in await asyncio.gather(*map(score, answers)) for logprob in found]

        return self._change(score_all)

    def submit(self, jobs: Sequence[Job]) -> None:
        if any(job.pictures for job in jobs):
            message = 'image_url is not supported on vLLM: set engine = "transformers" for this policy'
            raise InvalidRequest(message, param="messages", code="unsupported_parameter")
        with self._closing:
            self._require_open()
            if not (process := self._process).is_alive:
                raise Unavailable(DIED)
            self._jobs.submit(process, [(job, self._adapter(job.version)) for job in jobs])

    def cancel(self, job: Job) -> None:
        self._jobs.cancel(job)

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._versions.close()

    def _adapter(self, version: int) -> Any:
        return None if self._is_full else self._versions.adapters[version]

    def _require_open(self) -> None:
        if self._closed:
            raise Unavailable(_CLOSED)

    def _call(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        with self._closing:
            self._require_open()
            future = asyncio.run_coroutine_threadsafe(function(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise Unavailable(_CLOSED) from None

    def _change(self, function: Callable[[], Awaitable[T]]) -> T:
        async def in_turn() -> T:
            async with self._changing:
                return await function()

        return self._call(in_turn)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := self._loop.create_task(work))
        task.add_done_callback(self._background.discard)

    async def _start_first(self) -> None:
        try:
            await self._start()
        except LiveloopError:
            raise
        except Exception as error:
            raise ConfigError(f"vLLM did not start, and its log above says why: {str(error)[:300]}") from None
        self._spawn(self._keep_alive())

    async def _start(self) -> None:
        process = EngineProcess(self._arguments, self._is_on_cpu)
        try:
            if self._is_paused:
                await process.pause()
            await self._versions.restore(process)
        except BaseException:
            process.stop()
            raise
        self._process = process

    async def _keep_alive(self) -> None:
        while True:
            while self._process.is_alive:
                await asyncio.sleep(POLL_SECONDS)
            logger.error("vLLM's engine has died: the requests under way fail, and it is being restarted")
            self._jobs.fail_all(DIED)
            self._process.stop()
            wait = 1.0
            while not await self._try_restart():
                await asyncio.sleep(wait)
                wait = min(2 * wait, _LONGEST_WAIT)

    async def _try_restart(self) -> bool:
        try:
            async with self._changing:
                if not self._process.is_alive:
                    await self._start()
        except Exception:
            logger.exception("vLLM's engine did not restart; trying again")
            return False
        logger.info("vLLM's engine has restarted")
        return True

    async def _shut_down(self) -> None:
        self._jobs.fail_all(_CLOSED)
        for task in self._background:
            task.cancel()
        if hasattr(self, "_process"):
            self._process.stop()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
