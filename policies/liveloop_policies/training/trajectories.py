"""How a batch's decisions follow each other in episodes, and what each earned."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch

from liveloop_policies.training.samples import Sample

_RELATIVE_NOISE = 1e-6
_ABSOLUTE_NOISE = 1e-12


class StepRewards(NamedTuple):
    table: torch.Tensor  # where an episode was cut short, its last cell includes the bootstrapped value
    residuals: torch.Tensor  # per decision: what it earned beyond the mean of its cell


class Trajectories(ABC):
    """Each decision has a cell in a time-major table, of shape (steps, episodes), as GAE and V-trace take.

    Several may share a cell, as the choices of one turn do. It then holds their mean.
    """

    # Whether rewards come at every step. Then the critic has something to learn even when the actor has not,
    # and a part of a long episode can be held out from it.
    is_dense: ClassVar[bool] = False
    is_warm_up = False  # the actor waits until the critic has been fitted to enough steps

    def __init__(
        self,
        samples: Sequence[Sample],
        decisions: torch.Tensor,
        rewards: torch.Tensor,
        cells: tuple[torch.Tensor, torch.Tensor],
    ) -> None:
        """A sample for each rewarded row, and how many decisions it has. The rest is per decision."""
        self.samples = samples
        self.decisions = decisions
        self.rewards = rewards
        self.steps, self.columns = cells
        blank = torch.zeros(int(self.steps.max()) + 1, int(self.columns.max()) + 1, dtype=torch.float64)
        self._counts = blank.index_put(cells, blank.new_ones(()), accumulate=True)
        self.goes_on = following(self._counts) > 0

    @property
    def groups(self) -> list[int]:
        """Per decision, as is the next."""
        return torch.tensor([s.group for s in self.samples]).repeat_interleave(self.decisions).tolist()

    @property
    def episodes(self) -> list[int]:
        """Within its group."""
        return torch.tensor([s.episode for s in self.samples]).repeat_interleave(self.decisions).tolist()

    def lay_out(self, per_decision: torch.Tensor) -> torch.Tensor:
        cells = (self.steps, self.columns)
        sums = torch.zeros_like(self._counts).index_put(cells, per_decision.double(), accumulate=True)
        return sums / self._counts.clamp(min=1)

    def pick(self, table: torch.Tensor) -> torch.Tensor:
        return table[self.steps, self.columns]

    def value_offset(self, values: torch.Tensor, discount: float) -> float:
        """What all of the critic's values are too low by, where the batch can tell."""
        return 0.0

    @abstractmethod
    def action_counts(self, lengths: torch.Tensor) -> torch.Tensor:
        """The actions in each decision, given those in each row."""

    @abstractmethod
    def decision_values(self, values: torch.Tensor) -> torch.Tensor:
        """Of the critic's values, those of the states in which the decisions were taken."""

    @abstractmethod
    def step_rewards(self, weights: torch.Tensor, values: torch.Tensor, discount: float) -> StepRewards:
        """`weights` are the decisions' parts of the baseline."""

    @abstractmethod
    def has_signal(self) -> bool:
        """Whether the rewards can tell one action from another. A critic's errors would pass for that too."""


class Turns(Trajectories):
    """Each sample is one decision, and its reward is all that it answers for, undiscounted."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        turns: dict[tuple[int, int], set[int]] = {}
        for sample in samples:
            turns.setdefault((sample.group, sample.episode), set()).add(sample.turn)
        places = {
            (*episode, turn): (step, column)
            for column, (episode, its_turns) in enumerate(turns.items())
            for step, turn in enumerate(sorted(its_turns))
        }
        steps, columns = torch.tensor([places[s.group, s.episode, s.turn] for s in samples]).T
        returns = torch.tensor([sample.reward for sample in samples], dtype=torch.float64)
        super().__init__(samples, torch.ones_like(steps), returns, (steps, columns))

    def action_counts(self, lengths: torch.Tensor) -> torch.Tensor:
        return lengths

    def decision_values(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def step_rewards(self, weights: torch.Tensor, values: torch.Tensor, discount: float) -> StepRewards:
        means = self.lay_out(self.rewards)
        # Differences of returns, so the reward of a turn that cannot be trained on goes to the one before.
        table = means - following(means)
        if discount < 1:  # without one, a value that feeds on itself would grow for ever
            # Nobody sees the state after the last turn, so that turn's own value stands in for it.
            unfinished = torch.tensor([sample.unfinished for sample in self.samples])
            is_cut = self.lay_out(unfinished) * ~self.goes_on
            table = table + discount * is_cut * self.lay_out(values)
            # A far result fades to the usual one. Faded to 0, an early turn would train like a thumb down.
            last = weights.double() * ~self.pick(self.goes_on)
            usual = last @ self.rewards / last.sum() if last.any() else self.rewards.mean()
            table = table + (1 - discount) * usual * self.goes_on
        return StepRewards(table, self.rewards - self.pick(means))

    def has_signal(self) -> bool:
        return has_spread(self.rewards)


def following(table: torch.Tensor) -> torch.Tensor:
    """In each cell what the next step's holds, and 0 after the last."""
    return torch.cat([table[1:], torch.zeros_like(table[:1])])


def has_spread(values: torch.Tensor, weights: torch.Tensor | None = None) -> bool:
    """Whether those that have any weight differ by more than rounding error. NaN does."""
    weights = torch.ones_like(values) if weights is None else weights
    counted = weights > 0
    if not counted.any():
        return False
    values = values.double()
    mean = (weights.double() / weights.double().sum()) @ values
    noise = max(_RELATIVE_NOISE * values[counted].abs().max().item(), _ABSOLUTE_NOISE)
    return not (values[counted] - mean).abs().max() <= noise
