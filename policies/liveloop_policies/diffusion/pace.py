"""How far updates may go, by the evidence that what has been learned is what users want.

Fresh pictures are a held-out set. If those that the model favours more than the base does are the ones that
get rewarded, the feedback has a direction. Under pure noise they are not, whatever was learned.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch

from liveloop_policies.training.trajectories import has_spread
from liveloop_policies.weights import Tensors

_FADE = 0.986  # with each picture, so that the last 70 or so count
_CONVINCING = 2.0  # standard errors
_STATE = "pace/evidence"


@dataclass(frozen=True)
class Evidence:
    total: float = 0.0
    variance: float = 0.0  # of the total, if rewards are noise

    @property
    def errors(self) -> float:
        """The total, in standard errors."""
        return self.total / math.sqrt(max(self.variance, 1.0))

    @property
    def pace(self) -> float:
        """From a quarter to 1. It doubles with each standard error."""
        return math.pow(2, min(max(self.errors, 0.0), _CONVINCING) - _CONVINCING)

    def after(self, gains: torch.Tensor, advantages: torch.Tensor, weight: float) -> Self:
        """With pictures that were compared. A gain is how much better one is denoised than by the base."""
        if not (gains.isfinite().all() and has_spread(gains) and has_spread(advantages)):
            return self
        # Over all orders of the rewards, a correlation has the mean 0 and the variance 1 / freedom.
        correlation = torch.corrcoef(torch.stack([gains.double(), advantages.double()]))[0, 1].item()
        freedom = len(gains) - 1
        fade = _FADE ** len(gains)
        return type(self)(
            fade * self.total + weight * freedom * correlation,
            fade**2 * self.variance + weight**2 * freedom,
        )

    def state(self) -> Tensors:
        return {_STATE: torch.tensor([self.total, self.variance], dtype=torch.float64)}

    @classmethod
    def restored(cls, state: Tensors) -> Self:
        return cls(*state[_STATE].tolist()) if _STATE in state else cls()
