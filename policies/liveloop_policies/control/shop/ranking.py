"""An ordered list without repeats, by the Plackett-Luce model: each place is a softmax over what is left.

The parameters are the candidates' log-probabilities for the first place. In an action, a place holds its
candidate's index plus 1, or 0 if no candidate was left for it. Without `show` the action is one index.
There may be any number of candidates, and a logged list may have any length.
"""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.functional import pad

EXCLUDED = -1e30  # finite, so that p * log p is 0 where p is 0
_LOWEST = -1e20  # of a candidate that is allowed


class Ranking(nn.Module):
    inputs = 1  # a score for each candidate

    def __init__(self, show: int) -> None:
        super().__init__()
        self._show = show

    def forward(self, outputs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return outputs.masked_fill(~mask, EXCLUDED).log_softmax(-1)

    def draw(self, parameters: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
        return self.likeliest(_perturbed(parameters, noise))

    def likeliest(self, parameters: torch.Tensor) -> torch.Tensor:
        return self._best(parameters).float() if self._show else parameters.argmax(-1, keepdim=True).float()

    def logprob(self, parameters: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Of the whole list."""
        if not self._show and actions.shape[-1] == 1:
            actions = actions + 1
        places = torch.stack(list(self._places(parameters, actions)), -2)
        chosen = places.gather(-1, (actions.long() - 1).clamp(min=0)[..., None])[..., 0]
        return (chosen * (actions > 0)).sum(-1)

    def entropy(self, parameters: torch.Tensor) -> torch.Tensor:
        """For each place, on average. It is estimated as `kl` is."""
        actions = self._typical(parameters)
        entropies = [-(own.exp() * own).sum(-1) for own in self._places(parameters, actions)]
        return _mean_over_places(entropies, actions)

    def kl(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """For each place, on average, as a text's is for each token.

        The sum over all lists is out of reach. This is exact at each place, given the places above it in one
        list that is drawn from `first`. So it has no bias, and is 0 only if the two distributions are equal.
        """
        actions = self._typical(first)
        pairs = zip(self._places(first, actions), self._places(second, actions), strict=True)
        distances = [(own.exp() * (own - other)).sum(-1).clamp(min=0) for own, other in pairs]
        return _mean_over_places(distances, actions)

    def bounded(self, actions: torch.Tensor) -> torch.Tensor:
        return actions

    def _typical(self, parameters: torch.Tensor) -> torch.Tensor:
        """With the same noise each time, so that a guard gives the same verdict again."""
        return self._best(_perturbed(parameters.detach(), torch.Generator().manual_seed(0)))

    def _best(self, parameters: torch.Tensor) -> torch.Tensor:
        places = max(1, self._show)
        best = pad(parameters, (0, places), value=EXCLUDED).topk(places, -1)
        return torch.where(best.values > _LOWEST, best.indices + 1, 0)

    def _places(self, parameters: torch.Tensor, actions: torch.Tensor) -> Iterator[torch.Tensor]:
        """Each place's log-probabilities, given the list's earlier places."""
        numbers = torch.arange(1, parameters.shape[-1] + 1)
        for place in range(actions.shape[-1]):
            yield parameters.log_softmax(-1)
            parameters = parameters.masked_fill(numbers == actions[..., place, None], EXCLUDED)


def _perturbed(parameters: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
    """With Gumbel noise. Sorting by that is the same as drawing place by place."""
    uniform = torch.rand(parameters.shape, generator=noise, dtype=torch.float64).clamp(min=1e-300)
    return parameters - (-uniform.log()).log().to(parameters.device)


def _mean_over_places(values: list[torch.Tensor], actions: torch.Tensor) -> torch.Tensor:
    is_filled = actions > 0
    return torch.where(is_filled, torch.stack(values, -1), 0).sum(-1) / is_filled.sum(-1).clamp(min=1)
