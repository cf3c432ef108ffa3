"""Kept steps in memory, as one record array, for a family that trains on thousands in every update."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

import numpy as np
import numpy.typing as npt

from liveloop_core.log.step_rows import Steps

MAX_BYTES = 1 << 30
NOBODY = -1  # the user of a step that names none

_LABELS = np.dtype([("weight", "<f4"), ("user", "<i8")])
_SPARE = 1.25  # times what it holds, so that the steps are moved only now and then


class ReplayBuffer:
    """An example's steps lie together and in order. Beyond either limit, the oldest examples go."""

    def __init__(self, max_steps: int, max_bytes: int = MAX_BYTES) -> None:
        self._max_steps = max_steps
        self._max_bytes = max_bytes
        self._places: OrderedDict[Hashable, range] = OrderedDict()
        self._steps: Steps = np.empty(0, [])
        self._labels = np.empty(0, _LABELS)
        self._start = 0
        self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    @property
    def steps(self) -> Steps:
        """Oldest first. A view, which is good until the next change. While empty it may have no columns."""
        return self._steps[self._start : self._end]

    @property
    def weights(self) -> npt.NDArray[np.float32]:
        """Of each step: what the limit on its user has left of it, up to 1."""
        return self._labels["weight"][self._start : self._end]

    @property
    def users(self) -> npt.NDArray[np.int64]:
        """Of each step: a number for its user."""
        return self._labels["user"][self._start : self._end]

    def limit(self, steps: Steps) -> int:
        """How many such steps it holds at most."""
        return min(self._max_steps, self._max_bytes // steps.itemsize)

    def put(self, key: Hashable, steps: Steps, weight: float = 1.0, user: int = NOBODY) -> list[Hashable]:
        """In the place of any example with that key. Returns the keys of those that made room."""
        evicted = []
        if key in self._places and len(self._places[key]) != len(steps):
            self.remove([key])
        if key not in self._places:
            while self._places and len(self) + len(steps) > self.limit(steps):
                oldest, place = self._places.popitem(last=False)
                evicted.append(oldest)
                self._start = place.stop
            if self._end + len(steps) > len(self._steps):
                self._move(np.arange(self._start, self._end), steps.dtype, len(steps))
            self._places[key] = range(self._end, self._end + len(steps))
            self._end += len(steps)
        place = self._places[key]
        self._steps[place.start : place.stop] = steps
        self._labels[place.start : place.stop] = weight, user
        return evicted

    def remove(self, keys: Iterable[Hashable]) -> None:
        """Those that it holds. It copies all the others, so remove many at once."""
        gone = [self._places.pop(key) for key in set(keys) if key in self._places]
        if not gone:
            return
        stays = np.arange(self._end) >= self._start
        for place in gone:
            stays[place.start : place.stop] = False
        self._move(np.flatnonzero(stays), self._steps.dtype, 0)

    def _move(self, held: npt.NDArray[np.intp], dtype: np.dtype[np.void], coming: int) -> None:
        """The steps at these places go to the start of a new array, which has room for more."""
        size = int(_SPARE * (len(held) + coming)) + 1
        steps = np.empty(size, dtype)
        labels = np.empty(size, _LABELS)
        if len(held):
            np.take(self._steps, held, out=steps[: len(held)], mode="clip")  # "raise" would copy them twice
            labels[: len(held)] = self._labels[held]
        self._steps = steps
        self._labels = labels
        self._start = 0
        self._end = 0
        for key, place in self._places.items():
            self._places[key] = range(self._end, self._end + len(place))
            self._end += len(place)
