"""Keeping one user from dominating a batch, by the number of their rewards.

`parties` holds a number for each row: a user's is 0 or more, and that of a request with no user is below.
"""

from dataclasses import dataclass

import torch

_ROUNDING = 1e-9
_FAINTEST = 1e-4


@dataclass(frozen=True)
class Weighing:
    """Rows' weights under a fade, with no user above `share`."""

    weights: torch.Tensor
    parties: torch.Tensor
    share: float

    def limited(self, fade: torch.Tensor) -> torch.Tensor:
        """The others take up what a user loses, however faded they are."""
        faded = self.weights * fade.clamp(min=_FAINTEST)
        return faded * limit_shares(faded, self.parties, self.share).float()

    def among(self, is_taken: torch.Tensor) -> torch.Tensor:
        """No row gains weight, so that a sum over them is still evidence."""
        taken = self.weights * is_taken
        return taken * limit_shares(taken, self.parties, self.share).float().clamp(max=1)


def limit_shares(weights: torch.Tensor, parties: torch.Tensor, share: float) -> torch.Tensor:
    """A factor for each row, after which no user has more of the weight than max(share, 1 / parties).

    What those above the limit lose goes to all others in proportion, so the sum stays as it is.
    """
    held = dict(zip(*_totals(weights, parties), strict=True))
    whole = sum(held.values())
    limit = max(share, 1 / max(1, len(held)))
    factors = {}
    room = whole  # the weight that is left for those not yet cut
    rest = whole  # what they hold
    for party in sorted((party for party in held if party >= 0), key=lambda party: -held[party]):
        if held[party] * room / rest <= limit * whole * (1 + _ROUNDING):
            break
        factors[party] = limit * whole / held[party]
        room -= limit * whole
        rest -= held[party]
    others = room / rest if factors else 1.0
    return torch.tensor([factors.get(party, others) for party in parties.tolist()], dtype=torch.float64)


def _totals(weights: torch.Tensor, parties: torch.Tensor) -> tuple[list[int], list[float]]:
    """Of the parties that have any weight."""
    names, places = parties[weights > 0].unique(return_inverse=True)
    return names.tolist(), places.bincount(weights[weights > 0].double()).tolist()
