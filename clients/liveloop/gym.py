"""Running a Gymnasium vector environment on a served policy. This module needs liveloop[gym]."""

import secrets
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, cast

from liveloop._client import Client
from liveloop._connecting import PASSING
from liveloop._types import Acted, Action, Json, LiveloopError, Step

try:
    import numpy as np
    from gymnasium.spaces import Dict, Space, Tuple
    from gymnasium.vector import AutoresetMode, VectorEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"liveloop.gym needs {error.name}: install liveloop[gym]", name=error.name
    ) from None

__all__ = ["Episode", "drive"]

_BATCHES_AHEAD = 2  # one that is trained on, and one that is ready for when that ends
_SHORTEST_POLL, _LONGEST_POLL = 0.03, 0.25  # seconds


@dataclass(frozen=True, kw_only=True)
class Episode:
    id: str
    env: int  # its place in the vector
    total_reward: float
    length: int
    terminated: bool  # or else it was cut short
    policy_version: int  # of its last action
    target_return: float | None


def drive(
    client: Client,
    policy: str,
    envs: VectorEnv[Any, Any, Any],
    *,
    steps: int | None = None,
    seed: int | None = None,
    deterministic: bool = False,
    capture: bool = True,
    pace: bool = True,
    task: str | None = None,
    critic_observation: str | None = None,
    target_return: float | Callable[[], float] | None = None,
    patience: float = 60.0,
) -> Generator[Episode, None, None]:
    """Reset `envs`, act in them for at most `steps` actions in all, and yield each episode that ends.

    `critic_observation` is a key of `info`, and so are `action_mask` and `candidates` where it has them.
    `patience` is how many seconds a failing server is tried for, and the longest wait for the trainer.
    However this stops, episodes under way are logged as truncated, and are not yielded.
    """
    caller = _Caller(client, policy, capture, pace and capture and not deterministic, patience)
    constants = {name: value for name, value in (("task", task), ("deterministic", deterministic)) if value}
    world = _World(envs, constants, critic_observation, target_return)
    world.reset(seed)
    try:
        while steps is None or world.actions_taken + len(world.playing) <= steps:
            finished, outgoing = world.finished, world.outgoing()
            world.step(caller.act(outgoing)[len(finished) :])
            yield from (episode for episode, _ in finished)
    except BaseException:  # it was closed or interrupted, or something failed
        if capture:
            with suppress(Exception):  # the client may have been closed first
                _Caller(client, policy, capture, False, 0).act(world.outgoing(is_last=True))
        raise
    _Caller(client, policy, capture, False, patience).act(world.outgoing(is_last=True))
    yield from (episode for episode, _ in world.finished)


@dataclass
class _Game:
    step: Json  # the next to be sent
    target_return: float | None
    total_reward: float = 0.0


class _World:
    """The environments, as the steps that they have for the server."""

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        constants: Json,
        critic_key: str | None,
        target_return: float | Callable[[], float] | None,
    ) -> None:
        self._envs, self._constants, self._target_return = envs, constants, target_return
        # The attribute comes first, since vectors of one kind of environment may share their metadata.
        mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._from_info = {"action_mask": "action_mask", "candidates": "candidates"}
        self._from_info |= {"critic_observation": critic_key} if critic_key else {}
        prefix = secrets.token_hex(8)
        self._ids = (f"{prefix}-{number}" for number in count())
        self._actions: list[Any] = [None] * envs.num_envs
        self.playing: dict[int, _Game] = {}  # by environment; one that resets on the next step is absent
        self.finished: list[tuple[Episode, Json]] = []  # with their last steps, which are yet to be sent
        self.actions_taken = 0

    def reset(self, seed: int | None) -> None:
        observations, info = self._envs.reset(seed=seed)
        for env in range(self._envs.num_envs):
            self._begin(env, observations, info)

    def outgoing(self, is_last: bool = False) -> list[Json]:
        steps = [game.step for game in self.playing.values()]
        if is_last:
            steps = [step | {"truncated": True} for step in steps if step["step"]]
        return [ending for _, ending in self.finished] + steps

    def step(self, actions: list[Action]) -> None:
        """An environment that only resets is given its last action again, and ignores it."""
        replies = dict(zip(self.playing, actions, strict=True))
        for env, reply in replies.items():
            self._actions[env] = reply.action
        self.finished, self.actions_taken = [], self.actions_taken + len(replies)
        observations, *outcomes, info = self._envs.step(_batch(self._actions, self._envs.action_space))
        rewards, terminated, truncated = (np.asarray(outcome).tolist() for outcome in outcomes)
        for env in range(self._envs.num_envs):
            if env not in replies:
                self._begin(env, observations, info)
                continue
            game, is_over = self.playing[env], terminated[env] or truncated[env]
            if is_over and self._mode is AutoresetMode.SAME_STEP:
                seen = self._seen(env, info["final_obs"], info.get("final_info", {}))
            else:
                seen = self._seen(env, observations, info)
            place = {"episode_id": game.step["episode_id"], "step": game.step["step"] + 1}
            game.step = seen | place | {"reward": rewards[env], "state": replies[env].state}
            game.total_reward += rewards[env]
            if is_over:
                self._finish(env, bool(terminated[env]), replies[env])
        self._restart([episode.env for episode, _ in self.finished], observations, info)

    def _restart(self, ended: list[int], observations: Any, info: Json) -> None:
        if ended and self._mode is AutoresetMode.DISABLED:
            mask = np.isin(np.arange(self._envs.num_envs), ended)
            observations, info = self._envs.reset(options={"reset_mask": mask})
        for env in [] if self._mode is AutoresetMode.NEXT_STEP else ended:
            self._begin(env, observations, info)

    def _begin(self, env: int, observations: Any, info: Json) -> None:
        target = self._target_return() if callable(self._target_return) else self._target_return
        place = {"episode_id": next(self._ids), "step": 0, "state": None, "target_return": target}
        self.playing[env] = _Game(self._seen(env, observations, info) | place, target)

    def _finish(self, env: int, terminated: bool, last: Action) -> None:
        game = self.playing.pop(env)
        episode = Episode(
            id=game.step["episode_id"],
            env=env,
            total_reward=game.total_reward,
            length=game.step["step"],
            terminated=terminated,
            policy_version=last.policy_version or 0,
            target_return=game.target_return,
        )
        self.finished.append((episode, game.step | {"terminated" if terminated else "truncated": True}))

    def _seen(self, env: int, observations: Any, info: Json) -> Json:
        step = {"observation": _part(observations, env, is_info=False), **self._constants}
        for name, key in self._from_info.items():
            if key in info and (f"_{key}" not in info or info[f"_{key}"][env]):
                step[name] = _part(info[key], env, is_info=True)
        if isinstance(step.get("action_mask"), tuple):  # a MultiDiscrete's, as Gymnasium has it
            step["action_mask"] = np.concatenate(step["action_mask"], axis=None)
        return step


def _batch(actions: list[Any], space: Space[Any]) -> Any:
    """Each environment's action, as the vector's space has them."""
    if isinstance(space, Dict):
        return {key: _batch([action[key] for action in actions], part) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_batch([action[at] for action in actions], part) for at, part in enumerate(space.spaces))
    return np.array(actions, space.dtype)


def _part(batch: Any, env: int, is_info: bool) -> Any:
    """One environment's. It is a copy, since a vector may write its next result over the last."""
    if isinstance(batch, Mapping):  # in `info` each key has a mask beside it, named with an underscore
        masks = {f"_{key}" for key in batch} if is_info else ()
        return {key: _part(part, env, is_info) for key, part in batch.items() if key not in masks}
    if isinstance(batch, tuple) and not isinstance(batch[0], str):  # a Text is batched as a tuple too
        return tuple(_part(part, env, is_info) for part in batch)
    return _copy(batch[env])


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, tuple):
        return tuple(map(_copy, value))
    return {key: _copy(part) for key, part in value.items()} if isinstance(value, Mapping) else value


class _Caller:
    """Calls `act` until it is heard, in requests that fit, and no faster than the trainer learns."""

    def __init__(self, client: Client, policy: str, capture: bool, pace: bool, patience: float) -> None:
        self._client, self._policy, self._capture = client, policy, capture
        self._pace, self._patience = pace, patience
        self._most, self._backlog = 4096, 0.0

    def act(self, steps: list[Json]) -> list[Action]:
        if self._pace:
            self._wait_for_trainer()
        actions: list[Action] = []
        while some := steps[len(actions) : len(actions) + self._most]:
            try:
                actions += self._send(some).steps
            except LiveloopError as error:
                if error.code not in ("too_many_steps", "too_large") or len(some) == 1:
                    raise
                self._most = len(some) // 2
        for action in actions:
            if action.error:
                raise action.error
        return actions

    def _wait_for_trainer(self) -> None:
        """A slow trainer is asked about less often, as on one machine each question takes time from it."""
        started = time.monotonic()
        while self._backlog >= _BATCHES_AHEAD and (waited := time.monotonic() - started) < self._patience:
            time.sleep(min(_SHORTEST_POLL + waited / 8, _LONGEST_POLL))
            self._send([])

    def _send(self, steps: list[Json]) -> Acted:
        """A step is safe to repeat: the state that comes back tells the trainer which try was acted on."""
        deadline, pause = time.monotonic() + self._patience, 0.05
        while True:
            try:
                reply = self._client.act(self._policy, cast(list[Step], steps), capture=self._capture)
            except LiveloopError as error:
                if error.status not in PASSING or time.monotonic() + pause > deadline:
                    raise
                time.sleep(pause)
                pause = min(2 * pause, 1.0)
            else:
                self._backlog = reply.backlog or 0.0
                return reply
