"""A network's first layer: it encodes an observation, and normalises it by statistics kept in the version."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.functional import one_hot

from liveloop_policies.control.spaces import Leaf

STATISTICS = ("count", "mean", "spread")  # not trained
_MAX_DEVIATIONS = 10
_MAX_INPUT = 1e6  # in deviations; one that overflowed would make every gradient of its batch NaN


class Intake(nn.Module):
    count: torch.Tensor
    mean: torch.Tensor
    spread: torch.Tensor

    def __init__(self, leaves: Sequence[Leaf], outputs: int) -> None:
        super().__init__()
        numbers = [
            at for leaf in leaves if not leaf.sizes for at in range(leaf.columns.start, leaf.columns.stop)
        ]
        self._choices = [
            (leaf.columns.start + at, size) for leaf in leaves for at, size in enumerate(leaf.sizes)
        ]
        self._numbers = torch.tensor(numbers, dtype=torch.long) if self._choices else slice(None)
        self.linear = nn.Linear(len(numbers) + sum(size for _, size in self._choices), outputs)
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(len(numbers)))
        self.register_buffer("spread", torch.ones(len(numbers)))

    @classmethod
    def of_numbers(cls, inputs: int, outputs: int) -> "Intake":
        return cls([Leaf((), (inputs,), slice(0, inputs))], outputs)

    def forward(self, flat: torch.Tensor) -> torch.Tensor:
        encoded = self.normalise(flat[..., self._numbers])
        if self._choices:
            choices = [one_hot(flat[..., column].long(), size) for column, size in self._choices]
            encoded = torch.cat([encoded, *choices], -1)
        outputs: torch.Tensor = self.linear(encoded)
        return outputs

    def normalise(self, numbers: torch.Tensor) -> torch.Tensor:
        return ((numbers - self.mean) / self.spread).clamp(-_MAX_INPUT, _MAX_INPUT)

    @torch.no_grad()
    def observe(self, flat: torch.Tensor) -> bool:
        """Add rows to the statistics, and change the weights so that the layer computes what it did.

        Says whether these were the first. Then the weights stay, as they were drawn for normalised inputs.
        """
        numbers, is_first = flat[:, self._numbers].double(), not self.count
        if not numbers.numel():
            return False
        # One wild reading would otherwise squash its feature for good.
        centre, usual = self._estimate(numbers) if is_first else (self.mean, self.spread.double())
        numbers = numbers.clamp(centre - _MAX_DEVIATIONS * usual, centre + _MAX_DEVIATIONS * usual)
        share = len(numbers) / (self.count.item() + len(numbers))
        gap = numbers.mean(0) - self.mean
        variance = (1 - share) * (self.spread.double() ** 2 + share * gap**2) + share * numbers.var(
            0, correction=0
        )
        mean, spread = (self.mean + share * gap).float(), variance.sqrt().float()
        spread = self._unless_constant(mean, spread)
        if not is_first:
            weight = self.linear.weight[:, : len(mean)]
            self.linear.bias.add_(weight @ ((mean - self.mean) / self.spread))
            weight *= spread / self.spread
        self.count += len(numbers)
        self.mean.copy_(mean)
        self.spread.copy_(spread)
        return is_first

    def _estimate(self, numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A mean and a deviation on which the hundredth at either end has no pull."""
        count = len(numbers)
        ends = count // 100 + (count >= 10)
        tamed = numbers.clamp(numbers.kthvalue(ends + 1, 0).values, numbers.kthvalue(count - ends, 0).values)
        return tamed.mean(0), self._unless_constant(tamed.mean(0), tamed.std(0, correction=0))

    def _unless_constant(self, mean: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        return torch.where(spread > 1e-6 * mean.abs() + 1e-20, spread, self.spread)
