"""The click model. Its score is the logarithm of how much more often than usual an item is clicked.

    score = appeal(item) + appeal(shopper) + factors(item) . factors(shopper) + a hidden layer on both

Each term reads a few columns of two linear maps, the towers. Every weight has a Gaussian prior.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import silu

from liveloop_policies.control.shop.tower import Prior, Tower
from liveloop_policies.control.spaces import Spaces

_RANK = 12
_WIDTH = 16

MEMORIES = (math.inf, 1200.0, 200.0)  # in clicks: how far back each column of the appeal reaches
OUTPUT_SPREAD = 0.15 / math.sqrt(_WIDTH)


def _columns(appeal: tuple[float, float, float], pace: float, factors: float, hidden: float) -> torch.Tensor:
    return torch.tensor([*appeal, pace, *[factors] * _RANK, *[hidden] * _WIDTH])


# A shopper's factors start at random, and an item's at zero. So their product begins as a linear regression.
_SHOPPER = Prior(
    numbers=_columns((0.3, 0.01, 0.01), 0.3, 0.4, 0.7),
    labels=_columns((0.2, 0.01, 0.01), 0.3, 0.4, 0.3),
    drawn=_columns((0, 0, 0), 0, 1.0, 0.8),
)
_ITEM = Prior(
    numbers=_columns((0.3, 0.05, 0.05), 0.5, 0.35 / math.sqrt(_RANK), 0.7),
    labels=_columns((0.25, 0.1, 0.3), 0.5, 0.05 / math.sqrt(_RANK), 0.2),
    drawn=_columns((0, 0, 0), 0, 0, 0.8),
)


class Terms(NamedTuple):
    """A tower's columns."""

    appeal: torch.Tensor  # lasting, of late, and just now
    pace: torch.Tensor  # how late clicks come; see delays.py
    factors: torch.Tensor
    hidden: torch.Tensor

    @classmethod
    def of(cls, columns: torch.Tensor) -> "Terms":
        return cls(*columns.split([len(MEMORIES), 1, _RANK, _WIDTH], -1))


class ClickModel(nn.Module):
    """It has buffers and no parameters, so a policy gradient on episodes leaves it alone."""

    output: torch.Tensor  # of the hidden layer
    inherited: torch.Tensor  # the weight of the network's own scores in the policy
    strength: torch.Tensor  # of this model in the policy: 0 until it has been fitted, and then up to 1
    places: torch.Tensor  # of the lists that it explores for. A version keeps its policy when `show` changes

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.shopper = Tower(spaces.observation, _SHOPPER, "shopper")
        self.item = Tower(spaces.candidate, _ITEM, "item")
        for name, tensor in _initial().items():
            self.register_buffer(name, tensor)

    def forward(
        self, observations: torch.Tensor, candidates: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each candidate's score today, and the deviation of its appeal."""
        shoppers = Terms.of(self.shopper(self.shopper.encode(observations))[..., None, :])
        encoded = self.item.encode(candidates)
        return score(shoppers, Terms.of(self.item(encoded)), self.output, 1.0), self.item.doubt(encoded)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **more: Any) -> None:
        """A version from before there was a click model keeps its policy."""
        for name, tensor in _initial().items():
            state_dict.setdefault(prefix + name, tensor)
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


def score(shoppers: Terms, items: Terms, output: torch.Tensor, recency: torch.Tensor | float) -> torch.Tensor:
    """`recency` is how much each column of the appeal counted at the time."""
    appeal = ((shoppers.appeal + items.appeal) * recency).sum(-1)
    taste = (shoppers.factors * items.factors).sum(-1)
    return appeal + taste + silu(shoppers.hidden + items.hidden) @ output


def _initial() -> dict[str, torch.Tensor]:
    return {
        "output": torch.zeros(_WIDTH),
        "inherited": torch.ones(()),
        "strength": torch.zeros(()),
        "places": torch.ones(()),
    }
