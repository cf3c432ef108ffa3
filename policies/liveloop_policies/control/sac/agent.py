"""SAC's gradient steps (Haarnoja et al. 2018), and all that they keep beside the actor."""

import copy
import math

import torch
from torch import nn

from liveloop_core.config.sac import SacConfig
from liveloop_policies.control.actor import Actor
from liveloop_policies.control.sac.networks import QNetworks
from liveloop_policies.control.sac.squashed import reparameterised
from liveloop_policies.control.sac.transitions import Minibatch
from liveloop_policies.control.steps import Columns
from liveloop_policies.weights import Tensors

_TARGET_RATE = 0.01
_TEMPERATURE_RATE = 5e-3
_LEAST_TEMPERATURE = 1e-5  # from lower still, it would take too long to come back
_MOST_RESCALING = 4.0  # a scale that has moved further was wrong, and so were the values


class Agent:
    """Values and the temperature are in units of `reward_scale`."""

    def __init__(self, actor: Actor, critics: QNetworks, config: SacConfig, temperature: float) -> None:
        self.critics = critics
        self.targets = copy.deepcopy(critics).requires_grad_(False)
        self.temperature = temperature
        self.reward_scale = 0.0  # until there has been a reward
        self.noise = torch.Generator()
        self._actor = actor
        self._discount = config.discount
        self._networks = nn.ModuleDict({"critics": critics, "targets": self.targets})
        self._weights = {
            name: {f"{name}.{key}": own for key, own in network.named_parameters() if own.requires_grad}
            for name, network in (("critics", critics), ("actor", actor))
        }
        self._adams = {
            name: torch.optim.Adam(weights.values(), config.critic_learning_rate, fused=True)
            for name, weights in self._weights.items()
        }
        self._leaders: list[torch.Tensor] = list(critics.parameters())
        self._followers: list[torch.Tensor] = list(self.targets.parameters())

    def observe(self, columns: Columns) -> None:
        self.critics.observe(columns)
        self.targets.observe(columns)

    def set_reward_scale(self, scale: float) -> None:
        """The values and the temperature stay what they were in the rewards' own units."""
        if self.reward_scale and scale:
            factor = min(max(self.reward_scale / scale, 1 / _MOST_RESCALING), _MOST_RESCALING)
            self.critics.rescale(factor)
            self.targets.rescale(factor)
            self.temperature *= factor
        self.reward_scale = scale

    def train_critics(self, batch: Minibatch) -> tuple[torch.Tensor, float]:
        """One step towards the soft Bellman target. Returns the encoded observations, and the loss."""
        with torch.no_grad():
            actions, logprobs = self._act(batch.following)
            following = self.targets(self.targets.encode(batch.following), actions).amin(0)
            following -= self.temperature * logprobs
            wanted = batch.rewards + self._discount * batch.goes_on * following
        encoded = self.critics.encode(batch.now)
        loss = (self.critics(encoded, batch.actions) - wanted).square().mean()
        _descend(self._adams["critics"], loss)
        with torch.no_grad():
            torch._foreach_lerp_(self._followers, self._leaders, _TARGET_RATE)
        return encoded.detach(), loss.item()

    def train_actor(self, batch: Minibatch, encoded: torch.Tensor, pulls: torch.Tensor, rate: float) -> None:
        """One step up the soft value, and one of the temperature towards an entropy of -1 a dimension.

        A step's pull is the inverse of the distance from its anchor at which Q's usual slope is matched.
        """
        actions, logprobs = self._act(batch.now)
        tried = actions.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(self.critics(encoded, tried).mean(0).sum(), tried)
        distances = (actions - batch.anchors).square().sum(-1)
        loss = self.temperature * logprobs - (slopes * actions).sum(-1)
        loss = loss + slopes.abs().mean() * pulls * distances / 2
        self._adams["actor"].param_groups[0]["lr"] = rate
        _descend(self._adams["actor"], loss.mean())
        lacking = logprobs.mean().item() / actions.shape[1] - 1
        self.temperature *= math.exp(_TEMPERATURE_RATE * min(max(lacking, -2), 2))
        self.temperature = max(self.temperature, _LEAST_TEMPERATURE)

    def state(self) -> Tensors:
        """A copy."""
        state = self._networks.state_dict()
        state["temperature"] = torch.tensor(self.temperature, dtype=torch.float64)
        state["reward_scale"] = torch.tensor(self.reward_scale, dtype=torch.float64)
        for network, adam in self._adams.items():
            for name, weight in self._weights[network].items():
                state |= {f"{name}:{part}": own for part, own in adam.state.get(weight, {}).items()}
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def restore(self, state: Tensors) -> None:
        """Into a new agent."""
        self._networks.load_state_dict({name: state[name] for name in self._networks.state_dict()})
        self.temperature = state["temperature"].item()
        self.reward_scale = state["reward_scale"].item()
        for network, adam in self._adams.items():
            for name, weight in self._weights[network].items():
                if f"{name}:step" in state:
                    adam.state[weight] = {
                        part: state[f"{name}:{part}"].to(weight.device, copy=True)
                        for part in ("step", "exp_avg", "exp_avg_sq")
                    }

    def _act(self, columns: Columns) -> tuple[torch.Tensor, torch.Tensor]:
        parameters, _ = self._actor.step(columns, torch.zeros(len(columns["observation"]), 0))
        return reparameterised(parameters, self.noise)


def _descend(adam: torch.optim.Adam, loss: torch.Tensor) -> None:
    loss.backward()
    adam.step()
    adam.zero_grad()
