"""Cutting pictures into planes, each one channel of one frame.

A stack of frames repeats all but its newest from step to step. Planes show that along whichever axis the
frames are stacked, so nobody has to say which it is.
"""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from liveloop_policies.control.spaces import Leaf

Pixels = npt.NDArray[np.uint8]


class Planes:
    """Of one picture in a row's column."""

    def __init__(self, leaf: Leaf) -> None:
        self._columns = leaf.columns
        shape = leaf.shape
        first = leaf.height_axis
        self._before = math.prod(shape[:first])
        self.size = math.prod(shape[first : first + 2])
        self._after = math.prod(shape[first + 2 :])
        self.count = self._before * self._after

    def cut(self, column: Pixels) -> Pixels:
        """Shaped (rows, planes, bytes)."""
        pictures = column[:, self._columns].reshape(len(column), self._before, self.size, self._after)
        return np.ascontiguousarray(pictures.swapaxes(2, 3)).reshape(len(column), self.count, self.size)

    def put(self, planes: Sequence[bytes], column: Pixels) -> None:
        """Those of every row, in order. Raises ValueError unless they fit."""
        shape = (len(column), self._before, self._after, self.size)
        pictures = np.frombuffer(b"".join(planes), np.uint8).reshape(shape).swapaxes(2, 3)
        column[:, self._columns] = pictures.reshape(len(column), self.count * self.size)
