"""Acting on time, for a loop that cannot wait: a late or failed answer gives way to a fallback action."""

import logging
import secrets
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Self, cast

from liveloop._client import Client
from liveloop._connecting import PASSING
from liveloop._types import Action, Json, LiveloopError, Step

__all__ = ["Command", "Controller"]

logger = logging.getLogger(__name__)

# A request outlasts its deadline, so that a new connection can be made. One that hangs holds up the next.
_PATIENCE_SECONDS = 1.0
_MAX_UNSENT_ENDS = 8
_ROUTINE_MISSES = 10  # of the deadline in a row, beyond which the log is told
_CARRIED_OVER = ("state", "reward", "executed_action")  # from tick to tick, so a refusal would repeat itself


@dataclass(frozen=True, kw_only=True)
class Command:
    """What to do in this tick."""

    action: Any
    policy_version: int | None = None  # None for the fallback
    error: LiveloopError | None = None  # why it is the fallback


@dataclass
class _Place:
    """Where an episode stands: the step to ask for, and all that has happened since the last answer."""

    episode_id: str = field(default_factory=lambda: secrets.token_hex(12))
    step: int = 0
    state: str | None = None
    reward: float | None = None
    executed_action: Any = None
    fallback: bool = False

    def fields(self) -> Json:
        if not self.step:  # no action came before it
            return {"episode_id": self.episode_id, "step": 0, "state": None}
        return vars(self) | {"fallback": self.fallback or None}


class Controller:
    """The episodes of one robot, one after another. Use it from one thread.

    A step whose answer misses its deadline is asked for again in the next tick, with the newer observation.
    So an episode has no gap, however long the server was away, and a recurrent policy keeps its memory.
    """

    def __init__(
        self,
        client: Client,
        policy: str,
        *,
        deadline: float,
        user: str | None = None,
        task: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """`deadline` is the longest that `act` and `end` wait, in seconds."""
        if not 0 < deadline <= 3600:
            raise ValueError(f"deadline must be above 0 and at most 3,600 seconds, not {deadline}")
        self._client = client
        self._policy = policy
        self._deadline = deadline
        self._patience = max(deadline, _PATIENCE_SECONDS)
        self._labels = {"user": user, "task": task, "metadata": metadata}
        self._place = _Place()
        self._unsent_ends: deque[Step] = deque(maxlen=_MAX_UNSENT_ENDS)
        self._failures = 0  # in a row
        self._has_warned = False  # of those
        # No transport's timeout bounds a whole call, from the name's lookup to the last byte. A thread does.
        self._sender = ThreadPoolExecutor(1, "liveloop-controller")

    @property
    def episode_id(self) -> str:
        return self._place.episode_id

    def act(self, observation: Any, *, fallback: Any, reward: float | None = None, **more: Any) -> Command:
        """`reward` is for the tick before. `more` are other fields of a step, such as `action_mask`."""
        if more.keys() & {"terminated", "truncated"}:
            raise TypeError("act takes no terminated or truncated: call end")
        step = self._step(observation, reward, more)
        try:
            answer = self._send([step], self._deadline)[0]
            if answer.error:
                raise answer.error
        except LiveloopError as error:
            self._fall_back(fallback, error)
            return Command(action=fallback, error=error)
        self._failures = 0
        self._has_warned = False
        self._place = _Place(self.episode_id, self._place.step + 1, answer.state)
        return Command(action=answer.action, policy_version=answer.policy_version)

    def override(self, action: Any) -> None:
        """An operator did this in place of the last command. The policy learns from it."""
        self._place.executed_action = deepcopy(action)

    def end(
        self, observation: Any, *, reward: float | None = None, terminated: bool = False, **more: Any
    ) -> None:
        """Unless `terminated`, the episode was cut short. The next `act` begins another."""
        ending = "terminated" if terminated else "truncated"
        step = self._step(observation, reward, more | {ending: True})
        if self._place.step:
            self._unsent_ends.append(step)
        self._place = _Place()
        self._send_ends(self._deadline)

    def close(self) -> None:
        """It waits up to a second or a deadline for each request that is left. The client stays open."""
        self._send_ends(2 * self._patience)
        self._unsent_ends.clear()
        self._sender.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, observation: Any, reward: float | None, more: Json) -> Step:
        place = self._place
        kept = sorted(more.keys() & vars(place).keys())
        if kept:
            raise TypeError(f"a Controller sends {kept[0]} itself. Report an operator's action with override")
        if reward is not None:
            place.reward = (place.reward or 0.0) + float(reward)
        # A copy, as the caller may fill its buffers anew while a late request still reads them.
        step = deepcopy(self._labels | more | {"observation": observation}) | place.fields()
        return cast(Step, {name: own for name, own in step.items() if own is not None or name == "state"})

    def _send(self, steps: list[Step], seconds: float) -> list[Action]:
        """The ends of earlier episodes go along until they are heard, since they hold the last rewards."""
        ends = list(self._unsent_ends)
        request = self._sender.submit(self._client.act, self._policy, [*ends, *steps], timeout=self._patience)
        try:
            answers = request.result(seconds).steps
        except TimeoutError:
            request.cancel()  # if it still waits behind an earlier one
            raise LiveloopError(f"no answer within {seconds:g} s", code="deadline") from None
        except LiveloopError as error:
            if error.status not in (*PASSING, 500):  # they may be what was refused
                self._unsent_ends.clear()
            raise
        except Exception as error:  # as for a value that cannot be sent, or an answer that is not liveloop's
            self._unsent_ends.clear()
            raise LiveloopError(f"the request failed: {error!r:.300}") from error
        self._unsent_ends.clear()
        for answer in answers[: len(ends)]:
            if answer.error:
                logger.warning("%s refuses the end of an episode: %s", self._policy, answer.error)
        return answers[len(ends) :]

    def _send_ends(self, seconds: float) -> None:
        if self._unsent_ends:
            try:
                self._send([], seconds)
            except LiveloopError as error:
                logger.info("the end of an episode has not reached %s: %s", self._policy, error)

    def _fall_back(self, action: Any, error: LiveloopError) -> None:
        self._failures += 1
        is_routine = error.code == "deadline" and self._failures <= _ROUTINE_MISSES
        if not is_routine and not self._has_warned:
            self._has_warned = True
            logger.warning("%s gives no action, so the fallback runs: %s", self._policy, error)
        if (error.param or "").partition(".")[0] in _CARRIED_OVER:
            self._place = _Place()
            return
        self._place.executed_action = deepcopy(action)
        self._place.fallback = True
