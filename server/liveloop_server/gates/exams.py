"""What a version is scored on: the rows of a file, graded by functions, or else episodes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol, cast

from liveloop_core.config import EvaluationConfig
from liveloop_core.datasets import Dataset, Prompt
from liveloop_core.gates.evaluation_sets import read_set
from liveloop_core.graders.functions import Function
from liveloop_core.graders.grades import Failure, Grade
from liveloop_core.graders.grading import Json
from liveloop_server.control.policy import ControlPolicy
from liveloop_server.gates.control import Episodes, answer_step
from liveloop_server.gates.patience import patiently
from liveloop_server.language.policy import LanguagePolicy
from liveloop_server.policy import Policy
from liveloop_server.service import Service

Answering = Callable[[Prompt, int, int], Awaitable[Json]]  # from a row, a seed and a version


class Exam(Protocol):
    def open(self) -> AbstractAsyncContextManager[int]:
        """Gives the number of rows, which can be graded within the block."""

    async def grade(self, row: int, seed: int, version: int) -> Grade: ...

    def name(self, row: int) -> str: ...


def exam_for(service: Service, policy: Policy, config: EvaluationConfig) -> Exam:
    """What reads text or makes pictures is imported only where it is needed: it takes seconds."""
    if isinstance(policy, ControlPolicy):
        if config.episodes:
            return Episodes(policy, config)
        return _File(policy, config, partial(answer_step, policy))
    if isinstance(policy, LanguagePolicy):
        from liveloop_server.gates.language import answer_prompt

        return _File(policy, config, partial(answer_prompt, service, policy.name))
    from liveloop_server.gates.media import Painter
    from liveloop_server.media.policy import MediaPolicy

    return _File(policy, config, Painter(cast(MediaPolicy, policy)).answer)


class _File:
    def __init__(self, policy: Policy, config: EvaluationConfig, answer: Answering) -> None:
        rewards = policy.config.rewards
        self._dataset_type = policy.config.dataset_type
        self._config = config
        self._answer = answer
        self._tables = config.functions or rewards.functions
        self._weights = dict.fromkeys(config.functions, 1.0) or rewards.weights
        self._rows: Dataset | None = None  # read once, or cached scores would be those of other rows
        self._functions: dict[str, Function] = {}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[int]:
        self._rows = self._rows or await asyncio.to_thread(read_set, self._dataset_type, self._config)
        self._functions = {name: Function(own) for name, own in self._tables.items() if self._weights[name]}
        async with AsyncExitStack() as stack:
            for function in self._functions.values():
                await stack.enter_async_context(aclosing(function))
            yield len(self._rows)

    async def grade(self, row: int, seed: int, version: int) -> Grade:
        prompt = self._row(row)
        prompt = replace(prompt, options=self._config.request | prompt.options)
        own = dict(prompt.options["metadata"])
        # The keys that a grader always gets, whatever the family.
        labels = {"index": 0, "task": own.pop("task", None), "episode_id": None, "episode_end": False}
        answer = await patiently(partial(self._answer, prompt, seed, version)) | labels | {"metadata": own}
        values = []
        for name, function in self._functions.items():
            grade = await function.grade(answer)
            if isinstance(grade, Failure):
                return Failure(f"{name} failed: {grade.reason}")
            values += [] if grade is None else [self._weights[name] * grade]
        return sum(values) if values else None

    def name(self, row: int) -> str:
        return f"line {self._row(row).line}"

    def _row(self, row: int) -> Prompt:
        assert self._rows
        return self._rows[row]
