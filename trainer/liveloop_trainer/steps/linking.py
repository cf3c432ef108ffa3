"""Linking the steps of one episode, which come in any order and some in several tries. No I/O.

A step is *confirmed* when a row of the next step says which try the caller received. A *run* is an unbroken
chain of confirmed steps: a whole episode, unless rows are missing.
"""

from collections.abc import Iterable

from liveloop_core.log.fates import NO_REWARD, RETRIED
from liveloop_core.log.step_rows import Row
from liveloop_proto.v1.ledger_pb2 import OpenEpisode
from liveloop_trainer.steps.segmenting import Segmenter

MAX_TRIES = 16  # of one step
MAX_EARLY_ROWS = 512  # that wait for a gap before them to be filled
MAX_EARLY_BYTES = 8 << 20


class EpisodeLinker:
    """Hands each confirmed step to the segmenter. `OpenEpisode` in `ledger.proto` explains its state."""

    def __init__(self, stored: OpenEpisode, segmenter: Segmenter) -> None:
        self.segmenter = segmenter
        self._results = segmenter.results
        self._first = stored.first_step
        self._step = stored.step
        self._last = stored.last_attempt
        self._last_ms = stored.last_ms
        self._since_ms = stored.since_ms
        self._is_over = stored.is_over
        self._return = stored.return_so_far
        self._was_sampled = stored.was_sampled
        layout = segmenter.layout
        self._max_early = max(1, min(MAX_EARLY_ROWS, MAX_EARLY_BYTES // layout.weight))
        rows = layout.rows(stored.loose_rows, list(stored.loose_ms)) if stored.loose_ms else []
        self._tries = rows[: stored.tries]  # of `_step`
        self._early: dict[int, list[Row]] = {}  # by step
        self._early_count = 0
        for row in rows[stored.tries :]:
            self._hold(row)

    def add(self, row: Row) -> None:
        if row.deterministic and not row.ends:
            self._results.outcomes.greedy += 1
        if not self._place(row):
            self._hold(row)
            if row.step <= 1:
                self._notice_restart()
        if self._early:
            self._catch_up()
            while self._early_count > self._max_early:
                self._skip_gap()

    def abandon(self) -> None:
        """Nothing more will come."""
        while self._early:
            self._skip_gap()
        self._break_off()

    def store(self) -> OpenEpisode:
        for row in self._release_all():
            if self._is_late(row):
                self._drop_late(row)
            else:
                self._hold(row)
        loose = self._tries + [row for rows in self._early.values() for row in rows]
        return OpenEpisode(
            first_step=self._first,
            step=self._step,
            last_attempt=self._last,
            last_ms=self._last_ms,
            since_ms=self._since_ms,
            is_over=self._is_over,
            return_so_far=self._return,
            was_sampled=self._was_sampled,
            tries=len(self._tries),
            loose_rows=b"".join([row.data for row in loose]),
            loose_ms=[row.created_ms for row in loose],
        )

    def _place(self, row: Row) -> bool:
        """Says whether the row could be dealt with."""
        is_next = row.step == self._step + 1 and row.created_ms >= self._since_ms
        taken = self._received(row) if is_next else None
        if taken:
            self._confirm(taken, row)
        elif self._is_late(row):
            self._drop_late(row)
            return True
        elif self._is_over and not row.step:
            self._begin(0)
        elif not self._is_try(row):
            return False
        elif self._tries and self._step > self._first:
            # A caller that missed its deadline asks again, with what it has earned meanwhile too.
            self._return += row.reward - self._tries[-1].reward
        if row.terminated or row.truncated:  # not `ends`, which would cost a call for every step
            self._end(row)
            return True
        self._tries.append(row)
        if len(self._tries) > MAX_TRIES:
            self._results.drop(self._tries.pop(0), RETRIED)
        return True

    def _received(self, following: Row) -> Row | None:
        """The try whose action came before this row."""
        if not following.follows:
            return _latest(self._tries)
        for row in self._tries:
            if row.attempt == following.follows:
                return row
        return None

    def _is_try(self, row: Row) -> bool:
        return row.step == self._step and (not self._last or row.follows in (0, self._last))

    def _is_late(self, row: Row) -> bool:
        """A low step that is newer than the run may belong to the id's next use, so it is not late yet."""
        if row.created_ms < self._since_ms or (row.step < self._step and row.created_ms < self._last_ms):
            return True
        return self._is_over and row.step > 0 and self._is_try(row)

    def _drop_late(self, row: Row) -> None:
        self._results.drop(row, NO_REWARD if row.step < self._first else RETRIED)

    def _confirm(self, taken: Row, following: Row) -> None:
        if taken.step > self._first:
            self._return += taken.reward - self._tries[-1].reward  # which the return holds so far
        self._close_tries(taken)
        if not taken.step and self._since_ms:
            self._since_ms = max(self._since_ms, taken.created_ms)
        self._step = following.step
        self._last = taken.attempt
        self._last_ms = taken.created_ms
        self._return += following.reward
        self._was_sampled |= not taken.deterministic
        self._results.outcomes.rewards[taken.attempt] = following.reward
        self.segmenter.add(taken, following)

    def _close_tries(self, kept: Row | None) -> None:
        for row in self._tries:
            if row is not kept:
                self._results.drop(row, RETRIED)
        self._tries = []

    def _end(self, row: Row) -> None:
        self.segmenter.cut(row)
        self._close_tries(None)
        if self._was_sampled and not self._first:
            self._results.returns.append(self._return)
        self._is_over = True
        self._since_ms = row.created_ms

    def _break_off(self) -> None:
        """The run goes no further. Its last step is only something to bootstrap from."""
        last = _latest(self._tries)
        if last:
            self.segmenter.cut(last)
            self._results.drop(last, NO_REWARD)
        self._close_tries(last)

    def _begin(self, step: int) -> None:
        self._break_off()
        self._first = self._step = step
        self._last = 0
        self._is_over = False
        self._return = 0.0
        self._was_sampled = False

    def _notice_restart(self) -> None:
        """The id is used again though it never ended. A step 0 alone could be a slow try, so it takes two."""
        openers = [row.attempt for row in self._early.get(0, ()) if not self._is_late(row)]
        if openers and any(row.follows in (0, *openers) for row in self._early.get(1, ())):
            self._since_ms = max(self._since_ms, self._last_ms)
            self._begin(0)

    def _skip_gap(self) -> None:
        """Stop waiting for what is missing, and begin a new run at the lowest step that has come."""
        for step in [step for step in self._early if step < self._step]:
            for row in self._release(step):
                self._drop_late(row)
        if self._early:
            self._begin(min(self._early))
            self._catch_up()

    def _catch_up(self) -> None:
        """Place the rows that came early, for as long as one makes way for another."""
        before = None
        while before != self._early_count:
            before = self._early_count
            for step in (0,) if self._is_over else (self._step, self._step + 1):
                for row in self._release(step):
                    if not self._place(row):
                        self._hold(row)

    def _hold(self, row: Row) -> None:
        self._early.setdefault(row.step, []).append(row)
        self._early_count += 1

    def _release(self, step: int) -> list[Row]:
        rows = self._early.pop(step, [])
        self._early_count -= len(rows)
        return rows

    def _release_all(self) -> Iterable[Row]:
        return [row for step in list(self._early) for row in self._release(step)]


def _latest(tries: list[Row]) -> Row | None:
    if len(tries) > 1:
        return max(reversed(tries), key=lambda row: row.created_ms)
    return tries[0] if tries else None
