"""What the sampler and the scorer need from a control network."""

import torch
from torch import nn

from liveloop_policies.control.distributions import Actions
from liveloop_policies.control.encoders import PictureEncoder
from liveloop_policies.control.steps import Columns

ACTOR = "actor"


def first_steps(counts: torch.Tensor, width: int) -> torch.Tensor:
    """Where so many steps of each episode lie, among episodes that are padded to `width` and flattened."""
    return (torch.arange(width) < counts[:, None]).flatten().nonzero()[:, 0]


def pick(padded: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return padded.flatten(0, 1).index_select(0, places)


class Actor(nn.Module):
    """Columns are shaped (episodes, ...) for one step, and (episodes, steps, ...) for a replay."""

    actions: Actions
    state_size = 0  # what the caller carries from step to step; zeros at step 0
    logs_state = True  # False where a replay of the episode rebuilds it
    file_prefix = ""  # of its tensors' names, which users' files leave out

    def step(self, columns: Columns, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The distribution's parameters, and the state that `remember` completes."""
        raise NotImplementedError

    def remember(self, state: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """The next step's state, given the actions that the caller is about to get."""
        return state

    def replay(self, columns: Columns, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The parameters of every action, the episodes laid end to end, and any loss of the network's own.

        An episode has `length` actions. The row after them, if there is one, holds their last reward.
        """
        raise NotImplementedError

    def observe(self, columns: Columns) -> bool:
        """Add steps to the normalisation. Says whether that changed what the network computes."""
        raise NotImplementedError

    def heavy_layers(self) -> list[nn.Module]:
        """Those that may run on a card. See `devices.py`."""
        return [part for part in self.modules() if isinstance(part, PictureEncoder)]

    def attention(self, columns: Columns, state: torch.Tensor) -> list[torch.Tensor]:
        """Of each layer in this step, for a network that has any."""
        return []
