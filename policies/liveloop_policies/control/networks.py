"""MLP, LSTM and GRU policies. The actor and the critic share no weights, and each has a state of its own."""

import math

import torch
from torch import nn

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import Actor, first_steps, pick
from liveloop_policies.control.devices import on_its_device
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

    @on_its_device
    def step(
        self, observations: torch.Tensor, state: torch.Tensor, pictures: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The features of one step of each episode, and the state after it. An LSTM's is h, then c."""
        features = self.intake(observations, pictures).tanh()
        if isinstance(self.cell, nn.LSTM):  # for one step, the whole layer takes twice as long
            after = torch.lstm_cell(features, state.chunk(2, -1), *self.cell.all_weights[0])
            features, state = features + after[0], torch.cat(after, -1)
        elif self.cell:
            state = torch.gru_cell(features, state, *self.cell.all_weights[0])
            features = features + state
        return self._finish(features), state

    def forward(
        self,
        observations: torch.Tensor,
        state: torch.Tensor,
        places: torch.Tensor,
        pictures: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The features at some places of padded episodes. Only a recurrent cell has to read the padding."""
        if not self.cell:
            seen = None if pictures is None else pick(pictures, places)
            return self._finish(self.intake(pick(observations, places), seen).tanh())
        features, is_lstm = self.intake(observations, pictures).tanh(), isinstance(self.cell, nn.LSTM)
        before = tuple(part[None].contiguous() for part in state.chunk(1 + is_lstm, -1))
        remembered, _ = self.cell(features, before if is_lstm else before[0])
        return self._finish(pick(features + remembered, places))

    def _finish(self, features: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            features = layer(features).tanh()
        return features


class PlainActor(Actor):
    def __init__(self, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__()
        self.body, self.actions = Body(spaces.observation, config), actions_for(spaces)
        self.state_size, width = self.body.state_size, config.hidden_size
        self.candidates = Intake(spaces.candidate.leaves, width) if config.candidates else None
        self.matcher = nn.Linear(2 * width, width) if config.candidates else None
        self.output = _initialise(nn.Linear(width, 1 if config.candidates else self.actions.inputs), 0.01)

    def step(self, columns: Columns, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features, state = self.body.step(columns["observation"], state, columns.get("pictures"))
        return self._parameters_of(features, columns["candidates"], columns["action_mask"]), state

    def replay(self, columns: Columns, lengths: torch.Tensor) -> tuple[torch.Tensor, None]:
        width = int(lengths.max())
        places, state = first_steps(lengths, width), columns["state"][:, 0, : self.state_size]
        features = self.body(columns["observation"][:, :width], state, places, columns["pictures"][:, :width])
        candidates, mask = (pick(columns[name][:, :width], places) for name in ("candidates", "action_mask"))
        return self._parameters_of(features, candidates, mask), None

    def observe(self, columns: Columns) -> bool:
        intake = self.body.intake
        if not (intake.count or self.candidates):
            # A random policy sees little of the world. At full size these would saturate on the rest.
            intake.linear.weight.data[:, : len(intake.mean)] /= 2
        is_first = intake.observe(columns["observation"])
        if self.candidates:
            is_first |= self.candidates.observe(columns["candidates"][columns["action_mask"]])
        return is_first

    def heavy_layers(self) -> list[nn.Module]:
        return [self.body]

    def _parameters_of(
        self, features: torch.Tensor, candidates: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        if not (self.candidates and self.matcher):
            return self.actions(self.output(features), mask)
        # One score for each candidate, from the same weights, so that their order and number do not matter.
        described = self.candidates(candidates).tanh()
        pairs = torch.cat([described, described * features[..., None, :]], -1)
        return self.actions(self.output(self.matcher(pairs).tanh())[..., 0], mask)


class Critic(nn.Module):
    """Its tensors `output.*`, `scale` and `shift` are those of every critic."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__()
        self.reads = "critic_observation" if spaces.critic_observation.leaves else "observation"
        self.sees = "critic_pictures" if spaces.critic_observation.leaves else "pictures"
        self.body = Body(getattr(spaces, self.reads), config)
        self.output = _initialise(nn.Linear(config.hidden_size, 1), 0)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))

    def step(
        self, observations: torch.Tensor, state: torch.Tensor, pictures: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        features, state = self.body.step(observations, state, pictures)
        return self._values_of(features), state

    def forward(
        self,
        observations: torch.Tensor,
        state: torch.Tensor,
        places: torch.Tensor,
        pictures: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._values_of(self.body(observations, state, places, pictures))

    def _values_of(self, features: torch.Tensor) -> torch.Tensor:
        values: torch.Tensor = self.output(features)[:, 0] * self.scale + self.shift
        return values


def _initialise(layer: nn.Module, gain: float) -> nn.Module:
    assert isinstance(layer, nn.Linear)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
