"""A bounded buffer of whole episodes with their hindsight returns, and training windows drawn from it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch

from liveloop_core.log.step_rows import Steps, describe
from liveloop_policies.control.demonstrations.records import MAX_MAGNITUDE
from liveloop_policies.interfaces import Answer
from liveloop_policies.weights import Tensors
from liveloop_proto.v1.record_pb2 import ControlInput, Output, Record

Indices = npt.NDArray[np.int64]

MAX_BYTES = 1 << 30
_KEPT = ("step", "target_return", "reward", "observation", "action", "action_mask")
_RETURN_BANDS = 16


@dataclass(frozen=True)
class RelabelledEpisode:
    """T + 1 rows. `target_return` is what the steps from there on really earned."""

    rows: Steps
    task: str
    # Of its id, by which a deletion finds it. Blank if it came through train.offline.
    digest: str = ""
    began_ms: int = 0
    user: str = ""  # a digest too
    fallbacks: Sequence[int] = ()  # rows whose action nobody chose: it is in the context, and is not imitated

    @property
    def steps(self) -> int:
        return len(self.rows) - 1

    @cached_property
    def total(self) -> float:
        return float(self.rows["target_return"][0])


def kept_type(row_type: np.dtype[np.void]) -> np.dtype[np.void]:
    return np.dtype([(name, row_type[name]) for name in _KEPT])


def relabel(logged: Steps, task: str) -> RelabelledEpisode | None:
    """An overridden action becomes the one that earned the return. None if a number is out of range."""
    rewards = logged["reward"][1:]
    numbers = (rewards, logged["observation"], logged["action"], logged["executed_action"])
    if not all((np.abs(part) <= MAX_MAGNITUDE).all() for part in numbers):
        return None
    rows = np.zeros(len(logged), kept_type(logged.dtype))
    for name in ("step", "observation", "action", "action_mask"):
        rows[name] = logged[name]
    rows["reward"][1:] = rewards
    rows["target_return"][:-1] = rewards[::-1].cumsum()[::-1]
    overridden = np.flatnonzero(logged["overridden"][1:])
    rows["action"][overridden] = logged["executed_action"][overridden + 1]
    rows["action_mask"][overridden] = True  # the caller was not bound by it
    if not (np.abs(rows["target_return"]) <= MAX_MAGNITUDE).all():
        return None
    return RelabelledEpisode(rows, task, fallbacks=np.flatnonzero(logged["fallback"][1:]).tolist())


@dataclass(frozen=True)
class ReplayBuffer:
    row_type: np.dtype[np.void]  # of the policy's logged steps
    max_steps: int
    episodes: tuple[RelabelledEpisode, ...] = ()  # oldest first

    @property
    def steps(self) -> int:
        return sum(episode.steps for episode in self.episodes)

    def adding(self, episodes: Iterable[RelabelledEpisode]) -> Self:
        """Memory stays bounded however many they are."""
        room = min(self.max_steps, MAX_BYTES // (2 * kept_type(self.row_type).itemsize))
        held = list(self.episodes)
        added = 0
        for episode in episodes:
            held.append(episode)
            added += len(episode.rows)
            if added > room:
                held = _worth_keeping(held, room)
                added = 0
        return type(self)(self.row_type, self.max_steps, tuple(_worth_keeping(held, room)))

    def without(self, deleted_ms: Mapping[str, float]) -> Self:
        """Given when some digests were deleted. An id that was used again afterwards is another episode's."""
        kept = (
            episode
            for episode in self.episodes
            if episode.began_ms > max(deleted_ms.get(episode.digest, -1), deleted_ms.get(episode.user, -1))
        )
        return type(self)(self.row_type, self.max_steps, tuple(kept))

    def draw(
        self, fresh: Sequence[RelabelledEpisode], count: int, context: int, seed: Sequence[int]
    ) -> list[Answer]:
        """A quarter from `fresh`, if any, a quarter from the best tenth of each task, the rest from all."""
        noise = np.random.default_rng(seed)
        best = []
        for episodes in _by_task(self.episodes):
            bar = sorted(episode.total for episode in episodes)[len(episodes) * 9 // 10]
            best += [episode for episode in episodes if episode.total >= bar]
        places = _places(fresh, count // 4, context, noise) + _places(best, count // 4, context, noise)
        places += _places(self.episodes, count - len(places), context, noise)
        kept = b"".join(episode.rows[part].tobytes() for episode, part in places)
        compact = np.frombuffer(kept, kept_type(self.row_type))
        rows = np.zeros(len(compact), self.row_type)
        for name in _KEPT:
            rows[name] = compact[name]
        blank = Record(dtype="float32", control=ControlInput(columns=describe(self.row_type)))
        windows = []
        start = 0
        for episode, part in places:
            length = part.stop - part.start
            window = _window(blank, rows[start : start + length], episode.task)
            skipped = (at - part.start for at in episode.fallbacks if part.start <= at < part.stop - 1)
            window.output.uncredited.extend(skipped)
            windows.append(window)
            start += length
        return windows

    def tensors(self) -> Tensors:
        index = [[len(episode.rows), episode.task] for episode in self.episodes]
        rows = b"".join(episode.rows.tobytes() for episode in self.episodes)
        return {
            "index": as_tensor(index),
            "rows": torch.from_numpy(np.frombuffer(rows, np.uint8).copy()),
            "origins": as_tensor(
                [[own.digest, own.began_ms, own.user, own.fallbacks] for own in self.episodes]
            ),
        }

    def restored(self, tensors: Tensors) -> Self:
        episodes = []
        start = 0
        if "rows" in tensors:
            rows = np.frombuffer(tensors["rows"].numpy(), kept_type(self.row_type))
            index = from_tensor(tensors["index"])
            origins = from_tensor(tensors["origins"]) if "origins" in tensors else [()] * len(index)
            for (length, task), origin in zip(index, origins, strict=True):
                episodes.append(RelabelledEpisode(rows[start : start + length].copy(), task, *origin))
                start += length
        return type(self)(self.row_type, self.max_steps, tuple(episodes))


def as_tensor(value: Any) -> torch.Tensor:
    """JSON, for a file that holds only tensors."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def from_tensor(tensor: torch.Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


def _by_task(episodes: Iterable[RelabelledEpisode]) -> list[list[RelabelledEpisode]]:
    tasks: dict[str, list[RelabelledEpisode]] = {}
    for episode in episodes:
        tasks.setdefault(episode.task, []).append(episode)
    return list(tasks.values())


def _worth_keeping(episodes: list[RelabelledEpisode], room: int) -> list[RelabelledEpisode]:
    """Tasks get equal room. The first in line is kept even if it is longer than all the room."""
    lengths = np.array([episode.steps for episode in episodes], np.int64)
    if lengths.sum() <= room:
        return episodes
    totals = np.array([e.total for e in episodes])
    tasks = np.array([e.task for e in episodes])
    queue = np.zeros(len(episodes))
    for task in np.unique(tasks):
        newest_first = np.flatnonzero(tasks == task)[::-1]
        queue[newest_first] = _steps_ahead(totals[newest_first], lengths[newest_first])
    order = np.lexsort((-totals, queue))
    count = max(1, int((lengths[order].cumsum() <= room).sum()))
    return [episodes[at] for at in sorted(order[:count])]


def _steps_ahead(totals: npt.NDArray[np.float64], lengths: Indices) -> npt.NDArray[np.float64]:
    """Each episode, newest first, waits in three queues, and this is its best place.

    The best episodes get half of the room and the newest a quarter. The last quarter is divided among bands
    of returns, since a low target works only while there are poor episodes to imitate.
    """

    def ahead(order: Indices, share: float) -> npt.NDArray[np.float64]:
        places = np.full(len(lengths), np.inf)
        places[order] = (lengths[order].cumsum() - lengths[order]) / share
        return places

    bands = np.digitize(totals, np.linspace(totals.min(), totals.max(), _RETURN_BANDS + 1)[1:-1])
    used = np.unique(bands)
    queues = [ahead(np.argsort(-totals, kind="stable"), 1 / 2), ahead(np.arange(len(lengths)), 1 / 4)]
    queues += [ahead(np.flatnonzero(bands == band), 1 / 4 / len(used)) for band in used]
    return np.asarray(np.min(queues, 0))


def _places(
    episodes: Sequence[RelabelledEpisode], count: int, context: int, noise: np.random.Generator
) -> list[tuple[RelabelledEpisode, slice]]:
    """Windows may hang over either end and are cut there, so that every step is as likely to be in one."""
    if not episodes:
        return []
    lengths = np.array([episode.steps for episode in episodes])
    choices = lengths + context - 1
    drawn = noise.choice(len(episodes), count, p=choices / choices.sum())
    ends = noise.integers(choices[drawn]) + 1
    starts = np.maximum(ends - context, 0).tolist()
    stops = (np.minimum(ends, lengths[drawn]) + 1).tolist()
    return [(episodes[at], slice(a, b)) for at, a, b in zip(drawn.tolist(), starts, stops, strict=True)]


def _window(blank: Record, rows: Steps, task: str) -> Answer:
    record = Record()
    record.CopyFrom(blank)
    record.control.rows = rows.tobytes()
    record.context.task = task
    record.outputs.append(Output(logprobs=[0.0] * (len(rows) - 1), delivered=len(rows) - 1))
    return Answer(record, was_sampled=False)
