"""Noticing that an application has changed its system prompt, and not that its requests differ.

Each task has *usual* parts, which nearly all of its newest requests hold. A change is a new part that becomes
usual, or a usual one that vanishes. Lines about one user never become usual. A part counts once for coming
and once for going, so prompts that take turns are marked twice at most.
"""

import zlib
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from liveloop_core.monitoring.stored import Json

WINDOW = 16  # requests of one task
MAX_TASKS = 64

_NEARLY_ALL = 13
_SOME = 3
_LOOK_BACK = 4 * WINDOW  # requests, among which the moment of a change is looked for
_MAX_REMEMBERED = 256  # parts that have come, and that have gone, for each task
_MAX_WINDOWS = 4 * MAX_TASKS
# What is replaced again and again, as the day's offer is, stops being marked until it has stood for a while.
_MAX_IN_A_ROW = 3
_CALM_MS = 3 * 86_400_000
_SAME_DEPLOYMENT_MS = 3_600_000  # within which the changes of several tasks are one


class Prompt(NamedTuple):
    parts: frozenset[int]
    user: int | None  # their group, or None if the request names no user
    served_ms: int


@dataclass
class Habit:
    """Of one task."""

    usual: list[int]
    owner: int | None  # the user who sent nearly all of the requests that it was learned from
    came: list[int]
    went: list[int] = field(default_factory=list)
    newest: list[int] = field(default_factory=list)  # the parts that came with the last change
    changed_ms: int = 0
    in_a_row: int = 0


class PromptWatch:
    def __init__(self, habits: dict[str, Habit], marked_task: str = "", marked_ms: int = 0) -> None:
        self.has_news = False  # to store
        self._habits = OrderedDict(habits)  # by the task's digest, the last heard of last
        self._marked_task = marked_task
        self._marked_ms = marked_ms
        self._prompts: OrderedDict[str, deque[Prompt]] = OrderedDict()

    @classmethod
    def decode(cls, fields: Json | None) -> Self:
        if not fields:
            return cls({})
        habits = {task: Habit(**habit) for task, habit in fields["habits"].items()}
        return cls(habits, fields["marked_task"], fields["marked_ms"])

    def encode(self) -> Json:
        """What one user alone has sent is never stored, as a sentence can be guessed from its digest."""
        shared = {task: habit for task, habit in self._habits.items() if habit.owner is None}
        return {"habits": shared, "marked_task": self._marked_task, "marked_ms": self._marked_ms}

    def observe(self, task_name: str, prompt: Prompt) -> int | None:
        """Returns when the system prompt changed, if this request shows that it has."""
        task = f"{zlib.crc32(task_name.encode()):08x}"
        prompts = self._remember(task, prompt)
        if len(prompts) < WINDOW:
            return None
        window = list(prompts)[-WINDOW:]
        counts = Counter(part for each in window for part in each.parts)
        usual = {part for part, count in counts.items() if count >= _NEARLY_ALL}
        recurring = (part for part, count in counts.items() if _SOME <= count < _NEARLY_ALL)
        occasional = {part for part in recurring if not _is_one_users(part, window)}
        user, requests = Counter(each.user for each in window).most_common(1)[0]
        owner = user if requests >= _NEARLY_ALL else None

        habit = self._habits.get(task)
        if habit is None or habit.owner not in (None, owner):  # what one user sends may be their own
            self._keep(task, Habit(sorted(usual), owner, sorted(occasional)[:_MAX_REMEMBERED]))
            return None
        self._habits.move_to_end(task)
        if owner != habit.owner:
            return None
        came = usual.difference(habit.usual, habit.came)
        vanished = {part for part in habit.usual if not counts[part]}
        if not came and not vanished:
            return None

        changed_ms = _moment(prompts, came, vanished)
        replaced = set(habit.usual) - usual
        is_news = bool(came or vanished.difference(habit.went))
        is_same_place = not replaced or not replaced.isdisjoint(habit.newest)
        is_in_a_row = is_same_place and changed_ms - habit.changed_ms < _CALM_MS
        habit.in_a_row = habit.in_a_row + 1 if is_in_a_row else 1
        habit.changed_ms = changed_ms
        habit.newest = sorted(usual.difference(habit.usual))
        habit.came = _with(habit.came, came | occasional)
        habit.went = _with(habit.went, replaced)
        habit.usual = sorted(usual)
        self.has_news = True

        is_shared = task != self._marked_task and changed_ms - self._marked_ms < _SAME_DEPLOYMENT_MS
        if not is_news or is_shared or habit.in_a_row > _MAX_IN_A_ROW:
            return None
        self._marked_task = task
        self._marked_ms = changed_ms
        return changed_ms

    def _remember(self, task: str, prompt: Prompt) -> deque[Prompt]:
        prompts = self._prompts.setdefault(task, deque(maxlen=_LOOK_BACK))
        prompts.append(prompt)
        self._prompts.move_to_end(task)
        if len(self._prompts) > _MAX_WINDOWS:
            self._prompts.popitem(last=False)
        return prompts

    def _keep(self, task: str, habit: Habit) -> None:
        self._habits[task] = habit
        self._habits.move_to_end(task)
        if len(self._habits) > MAX_TASKS:
            self._habits.popitem(last=False)
        self.has_news = True


def _is_one_users(part: int, window: list[Prompt]) -> bool:
    senders = {prompt.user for prompt in window if part in prompt.parts}
    return len(senders) == 1 and None not in senders


def _moment(prompts: deque[Prompt], came: set[int], vanished: set[int]) -> int:
    """That of the first request with a new part, or else of the one after the last with an old part."""
    if came:
        return next(prompt.served_ms for prompt in prompts if prompt.parts & came)
    with_old = [at for at, prompt in enumerate(prompts) if prompt.parts & vanished]
    return prompts[with_old[-1] + 1 if with_old else 0].served_ms


def _with(known: list[int], parts: set[int]) -> list[int]:
    return [*known, *sorted(parts.difference(known))][-_MAX_REMEMBERED:]
