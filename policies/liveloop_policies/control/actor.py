"""What the sampler and the scorer need from a control network."""

import torch
from torch import nn

from liveloop_policies.control.distributions import Actions
from liveloop_policies.control.steps import Columns

ACTOR = "actor"


class Actor(nn.Module):
    """Columns are shaped (episodes, ...) for one step, and (episodes, steps, ...) for a replay."""

    actions: Actions
    state_size = 0  # what the caller carries from step to step; zeros at step 0
    logs_state = True  # False where a replay of the episode rebuilds it

    def step(self, columns: Columns, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The distribution's parameters, and the state that `remember` completes."""
        raise NotImplementedError

    def remember(self, state: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """The next step's state, given the actions that the caller is about to get."""
        return state

    def replay(self, columns: Columns, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The parameters at every step, and any loss of the network's own at each.

        An episode has `length` actions. The row after them, if there is one, holds their last reward.
        """
        raise NotImplementedError

    def observe(self, columns: Columns) -> bool:
        """Add steps to the normalisation. Says whether that changed what the network computes."""
        raise NotImplementedError

    def attention(self, columns: Columns, state: torch.Tensor) -> list[torch.Tensor]:
        """Of each layer in this step, for a network that has any."""
        return []
