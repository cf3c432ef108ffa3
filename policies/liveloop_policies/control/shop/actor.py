"""The actor of a policy with candidates: the network's scores, and the click model's."""

import torch

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import first_steps, pick
from liveloop_policies.control.networks import PlainActor
from liveloop_policies.control.shop.model import ClickModel
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.steps import Columns

SHARPNESS = 30.0  # an item that is clicked 5% less often is chosen about a fifth as often
_OPTIMISM = 0.8  # deviations, by which an item that is little known gets its turn
_EXPLORED = 0.01  # at most, of the last place: whatever is known, it goes to any candidate


class ShopActor(PlainActor):
    """Until the click model has been fitted it is its network, which episodes and `ppo` train."""

    def __init__(self, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__(spaces, config)
        self.clicks = ClickModel(spaces)

    def step(self, columns: Columns, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        own, state = super().step(columns, state)
        return self._with_clicks(
            own, columns["observation"], columns["candidates"], columns["action_mask"]
        ), state

    def replay(self, columns: Columns, lengths: torch.Tensor) -> tuple[torch.Tensor, None]:
        own, _ = super().replay(columns, lengths)
        places = first_steps(lengths, columns["observation"].shape[1])
        inputs = (pick(columns[name], places) for name in ("observation", "candidates", "action_mask"))
        return self._with_clicks(own, *inputs), None

    def network_scores(self, observations: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
        """Of lone steps. Only their differences within a step mean anything."""
        columns = {
            "observation": observations,
            "pictures": torch.zeros(len(observations), 0, dtype=torch.uint8),
            "candidates": candidates,
            "action_mask": torch.ones(candidates.shape[:2], dtype=torch.bool),
        }
        return super().step(columns, torch.zeros(len(observations), self.state_size))[0]

    def _with_clicks(
        self, own: torch.Tensor, observations: torch.Tensor, candidates: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        model = self.clicks
        scores, doubts = model(observations, candidates)
        hopes = model.strength * SHARPNESS * (scores + _OPTIMISM * doubts)
        logs = self.actions(model.inherited * own.masked_fill(~mask, 0) + hopes, mask)
        # The last place's item sets the floor. One that the first set would drown the later places.
        offered = mask.sum(-1, keepdim=True).clamp(min=1)
        last_place = torch.minimum(offered, model.places.round().long()) - 1
        last = logs.detach().sort(-1, descending=True).values.gather(-1, last_place)
        floor = last + (model.strength * _EXPLORED / offered).clamp(min=1e-37).log()
        higher = torch.maximum(logs, floor)
        return self.actions(higher + ((logs - higher).exp() + (floor - higher).exp()).log(), mask)
