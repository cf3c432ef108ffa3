"""A control policy's action for a row, and its episodes."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from liveloop_core.config import EvaluationConfig
from liveloop_core.datasets import Prompt
from liveloop_core.graders.grades import Failure, Grade
from liveloop_core.graders.grading import Json
from liveloop_server.control.acting import Actions
from liveloop_server.control.policy import ControlPolicy
from liveloop_server.gates.patience import patiently
from liveloop_server.rest.acting import ActBody, read_steps

_LARGEST_RETURN = 1e18


async def answer_step(policy: ControlPolicy, row: Prompt, seed: int, version: int) -> Json:
    step = {name: value for name, value in row.options.items() if name != "metadata"}
    actions = await _act(policy, step | {"observation": row.content}, b"", version)
    seen = {"observation": row.content, "candidates": step.get("candidates")}
    return seen | {"id": actions.ids[0], "action": policy.sampler.spaces.plain_actions(actions.values)[0]}


class Episodes:
    """An environment runs on one thread from its making to its end, as some must."""

    def __init__(self, policy: ControlPolicy, config: EvaluationConfig) -> None:
        self._policy, self._config = policy, config
        self._worker = ThreadPoolExecutor(1, f"{policy.name}-evaluation")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[int]:
        yield self._config.episodes or 0

    async def grade(self, row: int, seed: int, version: int) -> Grade:
        spaces = self._policy.sampler.spaces
        game = _Game(str(self._policy.config.env), seed)
        try:
            await asyncio.wrap_future(self._worker.submit(game.begin))
            state = b""
            for number in range(self._config.max_steps):
                step = self._config.request | game.seen | {"episode_id": "evaluation", "step": number}
                actions = await patiently(partial(_act, self._policy, step, state, version))
                action = spaces.action.nest([part[0] for part in spaces.action_parts(actions.values)])
                if await asyncio.wrap_future(self._worker.submit(game.step, action)):
                    break
                state = actions.states[0]
        finally:
            self._worker.submit(game.close)
        return game.total if abs(game.total) <= _LARGEST_RETURN else Failure(f"its return is {game.total}")

    def name(self, row: int) -> str:
        return f"episode {row}"


class _Game:
    def __init__(self, name: str, seed: int) -> None:
        self._name, self._seed = name, seed
        self._env: gymnasium.Env[Any, Any] | None = None
        self.seen: Json = {}
        self.total = 0.0

    def begin(self) -> None:
        self._env = gymnasium.make(self._name)
        self.seen = _seen(*self._env.reset(seed=self._seed))

    def step(self, action: Any) -> bool:
        """Says whether it is over."""
        assert self._env
        observation, reward, terminated, truncated, info = self._env.step(action)
        self.seen = _seen(observation, info) | {"reward": float(reward)}
        self.total += float(reward)
        return bool(terminated or truncated) or not math.isfinite(self.total)

    def close(self) -> None:
        if self._env:
            self._env.close()


async def _act(policy: ControlPolicy, step: Json, state: bytes, version: int) -> Actions:
    """Greedy unless the step says otherwise: an action's noise cannot be seeded, and so not paired."""
    body = ActBody.check({"steps": [{"deterministic": True} | step], "capture": False})
    request = read_steps(body, policy)
    request.states[0] = state
    reply = await policy.act(request, version)
    if reply.errors:
        raise reply.errors[0]
    return reply.actions


def _seen(observation: Any, info: Json) -> Json:
    seen = {"observation": observation} | {key: info.get(key) for key in ("action_mask", "candidates")}
    if isinstance(seen["action_mask"], tuple):  # a MultiDiscrete's, as Gymnasium has it
        seen["action_mask"] = np.concatenate(seen["action_mask"], axis=None)
    return {name: _plain(value) for name, value in seen.items() if value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    return np.asarray(value).tolist()
