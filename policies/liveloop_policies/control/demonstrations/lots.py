"""As many runs as are worked on at once, and the windows that are cut from them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from liveloop_policies.control.actor import Actor, first_steps, pick
from liveloop_policies.control.demonstrations.runs import Run
from liveloop_policies.control.steps import Columns, as_columns

Places = npt.NDArray[np.int64]

_MAX_BYTES = 128 << 20
_PASS_BYTES = 8 << 20


class Windows(NamedTuple):
    """Consecutive steps, padded as `Actor.replay` takes them."""

    columns: Columns
    lengths: torch.Tensor
    weights: torch.Tensor

    def of_actions(self, padded: torch.Tensor) -> torch.Tensor:
        return pick(padded, first_steps(self.lengths, padded.shape[1]))


class Lot:
    def __init__(self, runs: Sequence[Run], most_steps: int, window: int, noise: np.random.Generator) -> None:
        """Of runs drawn at random, until it has so many steps. A window has up to `window` of them."""
        order = noise.permutation(len(runs))
        most_steps = min(most_steps, _MAX_BYTES // runs[0].rows.itemsize)
        count = 1 + np.searchsorted(np.cumsum([runs[at].steps for at in order]), most_steps)
        taken = [runs[at] for at in order[:count]]
        self.is_whole = len(taken) == len(runs)
        self._window = window
        self._pass_steps = max(window, _PASS_BYTES // runs[0].rows.itemsize)
        rows = np.concatenate([run.rows for run in taken])
        self._columns = as_columns(rows)
        self._weights = torch.from_numpy(np.concatenate([run.weights for run in taken]))
        self._steps = np.array([run.steps for run in taken])
        self._firsts = np.cumsum(self._steps + 1) - self._steps - 1
        self._owners = np.repeat(np.arange(len(taken)), self._steps + 1)
        self._imitated = self._weights.nonzero()[:, 0].numpy()

    def steps(self) -> Columns:
        """Those that are imitated."""
        return self._at(self._imitated)

    @torch.no_grad()
    def remember(self, actor: Actor) -> None:
        """Give each step the memory that the actor would bring to it, from zeros at the start of its run."""
        if not (actor.state_size and actor.logs_state):
            return
        states = self._columns["state"][:, : actor.state_size]
        for step in range(int(self._steps.max())):
            places = self._firsts[self._steps > step] + step
            columns = self._at(places)
            _, state = actor.step(columns, states[places])
            states[places + 1] = actor.remember(state, columns["action"])

    def draw(self, count: int, noise: np.random.Generator) -> Windows:
        """Each holds a step that is imitated. One that hangs over either end of its run is cut there."""
        places = noise.choice(self._imitated, count)
        starts = places - noise.integers(self._window, size=count)
        return self._windows(np.maximum(starts, self._firsts[self._owners[places]]), starts + self._window)

    def tiles(self) -> Iterator[Windows]:
        """Every step once."""
        runs = zip(self._firsts, self._steps, strict=True)
        starts = np.concatenate([np.arange(first, first + steps, self._window) for first, steps in runs])
        count = self._pass_steps // self._window
        for at in range(0, len(starts), count):
            yield self._windows(starts[at : at + count], starts[at : at + count] + self._window)

    def _windows(self, starts: Places, ends: Places) -> Windows:
        ends = np.minimum(ends, (self._firsts + self._steps)[self._owners[starts]])
        lengths = ends - starts
        places = np.minimum(starts[:, None] + np.arange(lengths.max() + 1), ends[:, None])
        return Windows(self._at(places), torch.from_numpy(lengths), self._weights[places])

    def _at(self, places: Places) -> Columns:
        return {name: torch.from_numpy(column.numpy()[places]) for name, column in self._columns.items()}
