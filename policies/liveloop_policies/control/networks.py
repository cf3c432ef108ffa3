"""MLP, LSTM and GRU policies. The actor and the critic share no weights, and each has a state of its own."""

import math

import torch
from torch import nn

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import Actor
from liveloop_policies.control.distributions import actions_for
from liveloop_policies.control.intake import Intake
from liveloop_policies.control.spaces import Flat, Spaces
from liveloop_policies.control.steps import Columns


class Body(nn.Module):
    def __init__(self, observed: Flat, config: ControlConfig) -> None:
        super().__init__()
        width, cell = config.hidden_size, {"lstm": nn.LSTM, "gru": nn.GRU}.get(config.network)
        self.intake = Intake(observed.leaves, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(config.layers - 1))
        self.cell = cell(width, width, batch_first=True) if cell else None
        self.state_size = width * {"lstm": 2, "gru": 1}.get(config.network, 0)
        for layer in (self.intake.linear, *self.layers):
            _initialise(layer, math.sqrt(2))

    def forward(self, observations: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From (episodes, steps, ...) and the state before them. An LSTM's is h, then c."""
        features = self.intake(observations).tanh()
        if isinstance(self.cell, nn.LSTM):
            remembered, after = self.cell(
                features, tuple(part[None].contiguous() for part in state.chunk(2, -1))
            )
            features, state = features + remembered, torch.cat(after, -1)[0]
        elif self.cell:
            remembered, after = self.cell(features, state[None].contiguous())
            features, state = features + remembered, after[0]
        for layer in self.layers:
            features = layer(features).tanh()
        return features, state


class PlainActor(Actor):
    def __init__(self, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__()
        self.body, self.actions = Body(spaces.observation, config), actions_for(spaces)
        self.state_size, width = self.body.state_size, config.hidden_size
        self.candidates = Intake.of_numbers(spaces.candidates[1], width) if config.candidates else None
        self.matcher = nn.Linear(2 * width, width) if config.candidates else None
        self.output = _initialise(nn.Linear(width, 1 if config.candidates else self.actions.inputs), 0.01)

    def step(self, columns: Columns, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features, state = self.body(columns["observation"][:, None], state)
        return self._parameters_of(features[:, 0], columns), state

    def replay(self, columns: Columns, lengths: torch.Tensor) -> tuple[torch.Tensor, None]:
        features, _ = self.body(columns["observation"], columns["state"][:, 0, : self.state_size])
        return self._parameters_of(features, columns), None

    def observe(self, columns: Columns) -> bool:
        is_first = self.body.intake.observe(columns["observation"])
        if self.candidates:
            is_first |= self.candidates.observe(columns["candidates"][columns["action_mask"]])
        return is_first

    def _parameters_of(self, features: torch.Tensor, columns: Columns) -> torch.Tensor:
        if not (self.candidates and self.matcher):
            return self.actions(self.output(features), columns["action_mask"])
        # One score for each candidate, from the same weights, so that their order and number do not matter.
        described = self.candidates(columns["candidates"]).tanh()
        pairs = torch.cat([described, described * features[..., None, :]], -1)
        return self.actions(self.output(self.matcher(pairs).tanh())[..., 0], columns["action_mask"])


class Critic(nn.Module):
    """Its tensors `output.*`, `scale` and `shift` are those of every critic."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__()
        self.reads = "critic_observation" if spaces.critic_observation.width else "observation"
        self.body = Body(getattr(spaces, self.reads), config)
        self.output = _initialise(nn.Linear(config.hidden_size, 1), 0)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, observations: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features, state = self.body(observations, state)
        return self.output(features)[..., 0] * self.scale + self.shift, state


def _initialise(layer: nn.Module, gain: float) -> nn.Module:
    assert isinstance(layer, nn.Linear)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
