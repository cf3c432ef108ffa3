"""SAC's actor, and its pair of Q networks. Both have layer norm and ReLU."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn.functional import layer_norm

from liveloop_core.config import ControlConfig
from liveloop_core.config.sac import NO_MEMORY
from liveloop_core.errors import ConfigError
from liveloop_policies.control.actor import Actor, first_steps, pick
from liveloop_policies.control.intake import Intake
from liveloop_policies.control.sac.squashed import LOG_SPREADS, Squashed
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.steps import Columns

MEMBERS = 2

_FIRST_LOG_SPREAD = -0.2  # which fills the box about evenly
_WIDEST = 1e30  # some environments give the largest float for a bound that they lack


def require_bounded_box(spaces: Spaces) -> None:
    if spaces.choices or spaces.candidates[0]:
        raise ConfigError('train.algorithm = "sac" needs continuous actions: use "ppo" for discrete ones')
    reach = spaces.high / 2 - spaces.low / 2
    if not np.all((reach > 0) & (reach < _WIDEST)):
        raise ConfigError('train.algorithm = "sac" needs a finite low, below a finite high, for each action')


def require_no_memory(actor: Actor) -> None:
    if actor.state_size:
        raise ConfigError(NO_MEMORY)


class RunningIntake(Intake):
    """Its weights stay as the statistics change, and the KL guard sees what that does to the policy.

    SAC's first batch is a few seconds of one episode. Weights that kept the function as it was would stay
    fitted to that narrow range, and soon be far too large.
    """

    is_settled = False  # it has learned elsewhere, so new statistics must not change what it computes

    @torch.no_grad()
    def observe(self, flat: torch.Tensor) -> bool:
        if self.is_settled:
            return super().observe(flat)
        own = [
            weight for weight in (self.linear.weight, self.linear.bias, self.missing) if weight is not None
        ]
        before = [weight.clone() for weight in own]
        super().observe(flat)
        for weight, old in zip(own, before, strict=True):
            weight.copy_(old)
        return True


class SacActor(Actor):
    def __init__(self, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.actions = Squashed(spaces)
        self.intake = RunningIntake(spaces.observation.leaves, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(config.layers - 1))
        self.output = nn.Linear(width, self.actions.inputs)
        with torch.no_grad():
            self.output.weight.mul_(0.01)
            self.output.bias.zero_()

    def step(self, columns: Columns, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = _activated(self.intake(columns["observation"], columns["pictures"]))
        for layer in self.layers:
            features = _activated(layer(features))
        mean, spread = self.output(features).chunk(2, -1)
        # A smooth bound, as a deviation that had met a hard one would get no gradient to bring it back.
        least, most = LOG_SPREADS
        first = math.log((_FIRST_LOG_SPREAD - least) / (most - _FIRST_LOG_SPREAD))
        log_spread = least + (most - least) * (spread + first).sigmoid()
        return torch.cat([mean, log_spread], -1), state

    def replay(self, columns: Columns, lengths: torch.Tensor) -> tuple[torch.Tensor, None]:
        places = first_steps(lengths, columns["observation"].shape[1])
        taken = {name: pick(columns[name], places) for name in ("observation", "pictures")}
        return self.step(taken, torch.zeros(len(places), 0))[0], None

    def observe(self, columns: Columns) -> bool:
        return self.intake.observe(columns["observation"])

    def heavy_layers(self) -> list[nn.Module]:
        return [self.intake]


class QNetworks(nn.Module):
    """All members in each matrix product. They share only a picture's convolutions and a category's table.

    Layer norm bounds what they can make of an action that no step has tried.
    """

    def __init__(self, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__()
        width = config.hidden_size
        is_privileged = bool(spaces.critic_observation.leaves)
        observed = spaces.critic_observation if is_privileged else spaces.observation
        self.reads = (
            ("critic_observation", "critic_pictures") if is_privileged else ("observation", "pictures")
        )
        self.intake = RunningIntake(observed.leaves, MEMBERS * width)
        actions = spaces.action.width
        self.action_weight = _drawn(MEMBERS, actions, width, inputs=actions + self.intake.linear.in_features)
        sizes = [*[width] * (config.layers - 1), 1]
        self.weights = nn.ParameterList(_drawn(MEMBERS, width, size, inputs=width) for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(MEMBERS, 1, size) for size in sizes)

    def encode(self, columns: Columns) -> torch.Tensor:
        """The observations' term of the first layer, shaped (members, steps, width)."""
        encoded: torch.Tensor = self.intake(*(columns[name] for name in self.reads))
        return torch.unflatten(encoded, 1, (MEMBERS, -1)).transpose(0, 1)

    def forward(self, encoded: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Shaped (members, steps). Actions are from -1 to 1."""
        outputs = torch.baddbmm(encoded, actions.expand(MEMBERS, -1, -1), self.action_weight)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            outputs = torch.baddbmm(bias, _activated(outputs), weight)
        return outputs[..., 0]

    def observe(self, columns: Columns) -> None:
        self.intake.observe(columns[self.reads[0]])

    @torch.no_grad()
    def rescale(self, factor: float) -> None:
        """Multiply every value."""
        self.weights[-1].mul_(factor)
        self.biases[-1].mul_(factor)


def _activated(outputs: torch.Tensor) -> torch.Tensor:
    return layer_norm(outputs, outputs.shape[-1:]).relu()


def _drawn(*shape: int, inputs: int) -> nn.Parameter:
    """As `nn.Linear` draws its weights."""
    return nn.Parameter((2 * torch.rand(shape) - 1) / math.sqrt(inputs))
