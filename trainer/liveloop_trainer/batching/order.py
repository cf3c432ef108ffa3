"""Which end of the queue the next batch comes from.

A trainer that is behind takes the newest groups, for as long as they keep coming as fast as it learns. What
it has passed over is then taken oldest first, so that a backlog ends on its later feedback, not its earlier.
"""

from collections import deque

from liveloop_core.redis.connection import entry_position

# Feedback is plentiful once so many of the newest have been trained on with no break, or twice as many have
# come meanwhile. What was passed over is then skipped, since it would teach what has ceased to be true.
PLENTY = 4096
_BATCHES_IN_ORDER = 2  # a trainer with no more waiting keeps up
_BATCHES_KEPT = 4  # with plenty, a group is skipped once so many later batches have been taken
_MOST_FRESH = 1024  # as many as one list of rewards brings


class Order:
    """Sizes are in answers. One thread at a time."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._in_order = _BATCHES_IN_ORDER * batch_size
        self._plenty = max(PLENTY, _BATCHES_KEPT * batch_size)
        self._starts = deque[str](maxlen=_BATCHES_KEPT)  # the first entries of the last batches of the newest
        self.rest()

    def rest(self) -> None:
        """The trainer was idle or paused, so what has come meanwhile does not show that it is too slow."""
        self._left: int | None = None  # in the queue, after the last batch
        self._fresh = self._in_order  # how many may still be taken from the newest end
        self._newest_taken = 0
        self._arrived = 0  # while the trainer was behind
        self._starts.clear()
        self._last_size = 0  # of the last batch, if it was of the newest

    def takes_newest(self, waiting: int) -> bool:
        arrived = 0 if self._left is None else max(0, waiting - self._left)
        self._left = waiting
        if waiting <= self._in_order:
            self._fresh = self._in_order
            return False
        most = max(_MOST_FRESH, self._in_order)
        self._fresh = min(self._fresh + arrived, most)
        self._arrived += min(arrived, most)  # so that one burst, as from a spool, is no flood
        return self._fresh >= self._batch_size

    def note_batch(self, first_entry: str, size: int, is_newest: bool) -> None:
        if self._left is not None:
            self._left -= size
        self._last_size = size if is_newest else 0
        if is_newest:
            self._fresh -= size
            self._newest_taken += size
            self._starts.append(first_entry)

    def forget_batch(self) -> None:
        """The last was not trained on. A flood that is dropped must not get others' feedback skipped."""
        if self._last_size:
            self._fresh += self._last_size
            self._newest_taken -= self._last_size
            self._arrived -= self._last_size
            self._starts.pop()
            self._last_size = 0

    @property
    def outrun_before(self) -> str | None:
        """The entry before which groups are to be skipped, if any are."""
        if self._newest_taken < self._plenty and self._arrived < 2 * self._plenty:
            return None
        return min(self._starts, key=entry_position, default=None)
