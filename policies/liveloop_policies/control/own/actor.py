"""A user's module as an `Actor`. docs/own-network.md gives the contract."""

from typing import Any, Self

import numpy as np
import torch
from torch import nn

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import Actor, first_steps, pick
from liveloop_policies.control.distributions import Choices, actions_for
from liveloop_policies.control.own.outputs import BrokenContract, read_outputs, require_pair, require_rows
from liveloop_policies.control.parts import parts_of
from liveloop_policies.control.sac.squashed import Squashed
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.steps import Columns

_READ = ("observation", "pictures", "action_mask")


class OwnActor(Actor):
    file_prefix = "module."

    def __init__(self, module: nn.Module, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__()
        module.eval()  # which returns nothing where the module has a `train` of its own
        self.module = module
        self.state_size = getattr(module, "state_size", 0)
        self._observed = spaces.observation
        self._acted = spaces.action
        self._is_squashed = _is_squashed(module, spaces, config)
        self._choices = Choices(spaces.choices) if spaces.choices else None
        actions = Squashed(spaces) if self._is_squashed else actions_for(spaces)
        assert isinstance(actions, nn.Module)
        for part in actions.modules():
            if hasattr(part, "log_spread"):  # the module gives its own
                del part.log_spread
        self.actions = actions

    def train(self, mode: bool = True) -> Self:
        """Never: with dropout, or a batch's statistics, the trainer would not score what was served."""
        return super().train(False)

    def describe(self) -> list[Any]:
        """All that its stored tensors depend on, but for its code."""
        shapes = sorted((name, tuple(tensor.shape)) for name, tensor in self.module.state_dict().items())
        return [self.state_size, self._is_squashed, shapes]

    def heavy_layers(self) -> list[nn.Module]:
        return [self.module]

    def step(self, columns: Columns, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        batch = state.shape[0]
        # The module gets copies, since it may change its inputs in place.
        parts = parts_of(self._observed, columns["observation"], columns["pictures"])
        observation = self._observed.nest(parts)
        if self.state_size:
            returned, after = require_pair(self.module(observation, state.clone()), "(outputs, next state)")
            state = require_rows(after, batch, (self.state_size,), "the next state")
        else:
            returned = self.module(observation)

        outputs = read_outputs(returned, self._acted, batch)
        mask = columns["action_mask"]
        choices = [self._choices(torch.cat(outputs.logits, 1), mask)] if self._choices else []
        parameters = torch.cat([*choices, *outputs.means, *outputs.log_spreads], 1)
        return self.actions(parameters, mask) if self._is_squashed else parameters, state

    def replay(self, columns: Columns, lengths: torch.Tensor) -> tuple[torch.Tensor, None]:
        width = int(lengths.max())
        if not self.state_size:
            places = first_steps(lengths, width)
            steps = {name: pick(columns[name][:, :width], places) for name in _READ}
            return self.step(steps, torch.zeros(len(places), 0))[0], None

        # One step after another, as they were served. The module is never shown padding.
        going_on = torch.arange(len(lengths))
        state = columns["state"][:, 0, : self.state_size]
        found = []
        order = []
        for at in range(width):
            stays = lengths[going_on] > at
            going_on = going_on[stays]
            parameters, state = self.step({name: columns[name][going_on, at] for name in _READ}, state[stays])
            found.append(parameters)
            order.append(going_on * width + at)
        return torch.cat(found)[torch.cat(order).argsort()], None

    def observe(self, columns: Columns) -> bool:
        """Its normalisation is its own."""
        return False


def _is_squashed(module: nn.Module, spaces: Spaces, config: ControlConfig) -> bool:
    is_sac = config.train.algorithm == "sac"
    # Weights that were trained with no tanh would act differently behind one.
    is_squashed = bool(getattr(module, "squashed", is_sac and not config.weights))
    if is_sac and not is_squashed:
        raise BrokenContract("must have squashed = True for sac, which puts every sample through tanh")
    is_bounded = np.isfinite(spaces.high - spaces.low).all() and (spaces.low < spaces.high).all()
    if is_squashed and (spaces.choices or not is_bounded):
        raise BrokenContract("is squashed, which needs an action of boxes with finite bounds")
    return is_squashed
