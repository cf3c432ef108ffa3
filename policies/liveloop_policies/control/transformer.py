"""The Decision Transformer (Chen et al., 2021): an action from the last few steps, and the return wanted.

Each step is three tokens: return-to-go, observation, action. The action is read off the observation's token,
and the next observation and return-to-go off the action's.
"""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import linear, one_hot, pad

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import Actor, first_steps, pick
from liveloop_policies.control.attention import Attended, Noise, Stack
from liveloop_policies.control.distributions import Gaussian, Mixed, actions_for
from liveloop_policies.control.intake import Intake
from liveloop_policies.control.spaces import Flat, Spaces
from liveloop_policies.control.steps import Columns
from liveloop_policies.weights import Tensors

_KINDS, _OBSERVATION, _ACTION = 3, 1, 2  # of token, and two of their places in a step
_TOKENS_AT_ONCE = 8192
_ANY = (-np.inf, np.inf)


class Prediction(NamedTuple):
    """Shaped (episodes, T, ...). Those of a head are normalised, and None without it."""

    actions: torch.Tensor  # a distribution's parameters, or in a target the action itself
    observations: torch.Tensor | None
    returns: torch.Tensor | None


class DecisionTransformer(Actor):
    """Its state is the context: for each step, oldest first, a return-to-go, an observation and an action."""

    logs_state = False

    def __init__(self, spaces: Spaces, config: ControlConfig) -> None:
        super().__init__()
        self._config = table = config.transformer
        self._observed, width = spaces.observation, config.hidden_size
        self._widths = [1, spaces.observation.width, spaces.action.width]
        self._bounds = torch.tensor([_ANY, *_bounds(spaces.observation), *_bounds(spaces.action)]).T
        self.state_size, self.actions = table.context * sum(self._widths), actions_for(spaces)
        self._at_once = max(1, _TOKENS_AT_ONCE // (_KINDS * table.context))  # windows
        self.return_intake = Intake.of_numbers(1, width)
        self.return_intake.spread.fill_(table.return_scale or 1)
        self.observation_intake = Intake(spaces.observation.leaves, width)
        self.action_intake = Intake(spaces.action.leaves, width)
        self.timesteps = nn.Embedding(table.max_episode_length, width)
        self.stack = Stack(width, config.layers, table)
        self.output = nn.Linear(width, self.actions.inputs)
        self.observation_head = (
            nn.Linear(width, spaces.observation.encoded_width) if table.predict_observations else None
        )
        self.return_head = nn.Linear(width, 1) if table.predict_returns else None
        # A return-to-go may leave one step free and bind the next, so the spread depends on the step too.
        self.spread = nn.Parameter(torch.zeros(len(spaces.low), width)) if len(spaces.low) else None
        self.register_load_state_dict_pre_hook(_with_spread)
        for weight in (self.timesteps.weight, self.output.weight):
            nn.init.normal_(weight, std=0.02)
        nn.init.zeros_(self.output.bias)

    def step(self, columns: Columns, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        context = self._advance(columns, state)
        parts = zip(context.split(self._at_once), columns["step"].split(self._at_once), strict=True)
        features = torch.cat([self._attend(*part, slice(-2, -1)).features[:, 0] for part in parts])
        return self._distribution(features, columns["action_mask"]), context.flatten(1)

    def heavy_layers(self) -> list[nn.Module]:
        return [self.stack]

    def remember(self, state: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return torch.cat([state[:, : -actions.shape[1]], actions], 1)

    def attention(self, columns: Columns, state: torch.Tensor) -> list[torch.Tensor]:
        """T is `context`, and this step comes last. Rows and columns from before the episode are 0."""
        layers = self._attend(self._advance(columns, state), columns["step"], slice(None)).attention
        present = (self._steps_up_to(columns["step"]) >= 0).repeat_interleave(_KINDS, 1)
        return [weights * present[:, None, :, None] for weights in layers]

    def replay(self, columns: Columns, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        found = self.predict(columns, lengths)
        errors = [
            (guess - target).square().mean(-1)
            for guess, target in zip(found[1:], self.targets(columns)[1:], strict=True)
            if guess is not None and target is not None
        ]
        places = first_steps(lengths, found.actions.shape[1])
        return pick(found.actions, places), pick(torch.stack(errors).sum(0), places) if errors else None

    def predict(self, columns: Columns, lengths: torch.Tensor) -> Prediction:
        """From T + 1 rows, for T steps. The first row's `target_return` starts the countdown."""
        returns, actions = _returns_to_go(columns)[:, :-1], self._executed(columns)
        tokens = self._embed(returns, columns["observation"][:, :-1], actions, columns["step"][:, :-1])
        present = torch.arange(tokens.shape[1]) < lengths[:, None]
        features = self._read(tokens, present, self._noise(returns))
        observations, returns_to_go = (
            head(features[:, :, 1]) if head else None for head in (self.observation_head, self.return_head)
        )
        parameters = self._distribution(features[:, :, 0], columns["action_mask"][:, :-1])
        return Prediction(parameters, observations, returns_to_go)

    def targets(self, columns: Columns) -> Prediction:
        """The T actions, and the last T of the T + 1 observations and returns-to-go."""
        observations = returns = None
        if self.observation_head:
            observations = _encode(columns["observation"][:, 1:], self._observed, self.observation_intake)
        if self.return_head:
            returns = self.return_intake.normalise(_returns_to_go(columns)[:, 1:])
        return Prediction(columns["action"][:, :-1], observations, returns)

    def observe(self, columns: Columns) -> bool:
        """Of training windows, where every row's `target_return` is its return-to-go."""
        is_first = self.observation_intake.observe(columns["observation"])
        is_first |= self.action_intake.observe(self.actions.bounded(columns["action"]))
        if not self._config.return_scale:
            is_first |= self.return_intake.observe(columns["target_return"][:, None])
        return is_first

    def _distribution(self, features: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if self.spread is None:
            return self.actions(self.output(features), mask)
        shift = linear(features, self.spread)
        if isinstance(self.actions, Mixed):
            return self.actions.with_spread(self.output(features), mask, shift)
        assert isinstance(self.actions, Gaussian)
        return self.actions.with_spread(self.output(features), shift)

    def _advance(self, columns: Columns, state: torch.Tensor) -> torch.Tensor:
        """The context, with this step in it but not yet its action."""
        # A caller carried it, and one choice outside its space would fail the whole batch.
        context = state.unflatten(1, (self._config.context, -1)).nan_to_num().clamp(*self._bounds)
        before, observation, action = context[:, -1].split(self._widths, 1)
        action = torch.where(columns["overridden"][:, None] > 0, columns["executed_action"], action)
        is_first = columns["step"] == 0
        left = torch.where(is_first, columns["target_return"], before[:, 0] - columns["reward"])
        last = torch.cat([before, observation, action], 1)
        this = torch.cat([left[:, None], columns["observation"], torch.zeros_like(action)], 1)
        return torch.cat([context[:, :-1], last[:, None], this[:, None]], 1)[:, 1:]

    def _attend(self, context: torch.Tensor, step: torch.Tensor, wanted: slice) -> Attended:
        steps, (returns, observations, actions) = self._steps_up_to(step), context.split(self._widths, 2)
        tokens = self._embed(returns, observations, actions, steps).flatten(1, 2)
        attended: Attended = self.stack(tokens, (steps >= 0).repeat_interleave(_KINDS, 1), wanted, None)
        return attended

    def _steps_up_to(self, step: torch.Tensor) -> torch.Tensor:
        return step[:, None] + torch.arange(1 - self._config.context, 1)

    def _executed(self, columns: Columns) -> torch.Tensor:
        given = self.actions.bounded(columns["action"][:, :-1])
        return torch.where(columns["overridden"][:, 1:, None] > 0, columns["executed_action"][:, 1:], given)

    def _embed(
        self, returns: torch.Tensor, observations: torch.Tensor, actions: torch.Tensor, steps: torch.Tensor
    ) -> torch.Tensor:
        """Shaped (episodes, steps, kinds, width)."""
        kinds = (
            self.return_intake(returns),
            self.observation_intake(observations),
            self.action_intake(actions),
        )
        timesteps: torch.Tensor = self.timesteps(steps.clamp(0, self._config.max_episode_length - 1))
        return torch.stack(kinds, 2) + timesteps[:, :, None]

    def _read(self, tokens: torch.Tensor, present: torch.Tensor, noise: Noise) -> torch.Tensor:
        """The features of each step's observation and, for the heads, its action, as they were served.

        One pass reads an episode's first `context` steps. Each later step has a window of its own.
        """
        context, has_heads = self._config.context, bool(self.observation_head or self.return_head)
        wanted = slice(None) if has_heads else slice(_OBSERVATION, None, _KINDS)
        mask = present[:, :context].repeat_interleave(_KINDS, 1)
        first: torch.Tensor = self.stack(tokens[:, :context].flatten(1, 2), mask, wanted, noise).features
        first = first.unflatten(1, (-1, _KINDS))[:, :, _OBSERVATION:] if has_heads else first[:, :, None]
        if tokens.shape[1] <= context:
            return first
        features = pad(first, (0, 0, 0, 0, 0, tokens.shape[1] - context))
        wanted = slice(_OBSERVATION - _KINDS, None if has_heads else _ACTION - _KINDS)
        for part in present[:, context:].nonzero().split(self._at_once):
            episodes, ends = part[:, 0], part[:, 1] + context
            windows = tokens[episodes[:, None], self._steps_up_to(ends)].flatten(1, 2)
            mask = torch.ones(windows.shape[:2], dtype=torch.bool)
            features[episodes, ends] = self.stack(windows, mask, wanted, noise).features
        return features

    def _noise(self, returns: torch.Tensor) -> Noise:
        """Seeded by the inputs and the weights, so that an update repeats, from a checkpoint too."""
        if not self.training:
            return None
        content = returns.numpy().tobytes() + self.output.weight.detach().numpy().tobytes()
        return torch.Generator().manual_seed(zlib.crc32(content))


def _with_spread(network: DecisionTransformer, tensors: Tensors, *_: object) -> None:
    """Stored versions that have no such tensor act exactly as with zeros."""
    if network.spread is not None:
        tensors.setdefault("spread", torch.zeros_like(network.spread))


def _bounds(flat: Flat) -> list[tuple[float, float]]:
    return [
        bound
        for leaf in flat.leaves
        for bound in [(0.0, size - 1.0) for size in leaf.sizes] or [_ANY] * int(np.prod(leaf.shape))
    ]


def _returns_to_go(columns: Columns) -> torch.Tensor:
    """Shaped (episodes, T + 1, 1). One float32 subtraction after another rounds as serving did."""
    terms = torch.cat([columns["target_return"][:, :1], columns["reward"][:, 1:]], 1)
    return torch.from_numpy(np.subtract.accumulate(terms.numpy(), 1))[..., None]


def _encode(observations: torch.Tensor, flat: Flat, intake: Intake) -> torch.Tensor:
    """The normalised numbers, and then each discrete choice as a one-hot vector."""
    numbers = [observations[..., leaf.columns] for leaf in flat.leaves if not leaf.sizes]
    choices = [
        one_hot(observations[..., leaf.columns.start + at].long(), size).float()
        for leaf in flat.leaves
        for at, size in enumerate(leaf.sizes)
    ]
    normalised = [intake.normalise(torch.cat(numbers, -1))] if numbers else []
    return torch.cat([*normalised, *choices], -1)
