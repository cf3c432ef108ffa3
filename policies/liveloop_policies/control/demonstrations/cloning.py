"""Behaviour cloning: the likelihood of the demonstrated actions, for as long as held-out episodes gain.

The actions are blurred first, so that the policy which fits them best still explores.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import Actor
from liveloop_policies.control.blueprint import tensors_of
from liveloop_policies.control.demonstrations.lots import Lot, Windows
from liveloop_policies.control.demonstrations.runs import Run, split
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.control.steps import EXCLUDED

_LEAST_SPREAD = 0.2  # of a continuous action, as a share of half its range. Version 0 has 0.6
_OTHER_CHOICES = 0.05  # the share of discrete actions that are left to chance
_SQUASHED_REACH = 0.97  # tanh never reaches a bound, and a target there would widen the deviation without end

_RATE = 3e-3
_SLOWER = 0.3
_PLATEAUS = 2  # after each the rate falls, and after the last the fit ends
_PATIENCE = 8  # rounds
_LEAST_GAIN = 0.005  # nats an action, in a round
_WORTH_SERVING = 0.02  # nats an action, in all
_MOST_ROUNDS = 200
_ROUND_PASSES = 8  # over the data
_ROUND_STEPS = (10, 100)  # the fewest and the most
_MINIBATCH = 256  # actions
_LEAST_WINDOWS = 16
_LOT_STEPS = 32_768
_HELD_OUT_STEPS = 8192
_RUN_STEPS = 2048


class Score(NamedTuple):
    """On the held-out episodes."""

    loss: float  # nats an action
    agreement: float | None  # the share of steps whose likeliest discrete action is the demonstrated one
    error: float | None  # of the likeliest continuous action: the mean, as a share of its range


class Cloned(NamedTuple):
    before: Score
    after: Score  # the same, unless the actor has changed
    steps: int  # of the optimiser
    held_out: int  # episodes


class Cloning:
    """It trains the actor in place. That is worth serving only if `run` says that it has gained."""

    def __init__(self, actor: Actor, spaces: Spaces, config: ControlConfig, version: int) -> None:
        self._actor = actor
        self._noise = np.random.default_rng([config.train.seed, version])
        self._max_grad_norm = config.train.max_grad_norm
        self._window = _window_of(actor, config)
        self._is_squashed = config.train.algorithm == "sac"
        self._choices = spaces.action.columns_of("choices")
        self._numbers = spaces.action.columns_of("numbers")
        self._low = torch.from_numpy(spaces.low)
        self._high = torch.from_numpy(spaces.high)
        reach = self._high / 2 - self._low / 2
        self._reach = torch.where((reach > 0) & (reach < 1e30), reach, 1)
        self._trained = [parameter for parameter in actor.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.Adam(self._trained, _RATE, fused=True)

    def run(self, runs: Sequence[Run], is_late: Callable[[], bool]) -> Cloned:
        """Raises ValueError if there is nothing to hold out, and FloatingPointError."""
        actor = self._actor
        runs = [part for run in runs for part in run.cut(_RUN_STEPS) if part.weights.any()]
        seen, unseen = split(runs, self._noise) if runs else ([], [])
        if not seen:
            raise ValueError("it takes two actions to imitate, since some are held out")
        held_out = Lot(unseen, _HELD_OUT_STEPS, self._window, self._noise)
        episodes = len({run.record.context.episode_id for run in unseen})
        before = self._score(held_out)

        # 1. The statistics. Unless they are the first, the policy stays as it is.
        actor.observe(Lot(runs, _LOT_STEPS, self._window, self._noise).steps())

        # 2. Rounds of steps. At a plateau the best weights come back, and go on at a lower rate.
        actions = sum(run.steps for run in seen)
        round_steps = int(np.clip(_ROUND_PASSES * actions / _MINIBATCH, *_ROUND_STEPS))
        lot = None
        best = self._score(held_out)
        best_tensors = tensors_of(actor)
        best_rate = rate = _RATE
        best_round = waited = plateaus = 0
        for number in range(1, _MOST_ROUNDS + 1):
            lot = self._take_steps(seen, lot, [rate] * round_steps)
            score = self._score(held_out)
            waited = 0 if score.loss < best.loss - _LEAST_GAIN else waited + 1
            if score.loss < best.loss:
                best = score
                best_tensors = tensors_of(actor)
                best_rate = rate
                best_round = number
            if waited == _PATIENCE:
                actor.load_state_dict(best_tensors)
                rate *= _SLOWER
                plateaus += 1
                waited = 0
            if plateaus == _PLATEAUS or is_late():
                break
        steps = number * round_steps
        if not best.loss < before.loss - _WORTH_SERVING:
            return Cloned(before, before, steps, episodes)

        # 3. Demonstrations are few, so the held-out ones are learned too: as many steps again, ever slower.
        actor.load_state_dict(best_tensors)
        lot = None
        for rates in np.linspace(best_rate, 0, best_round * round_steps, endpoint=False).reshape(
            -1, round_steps
        ):
            if not is_late():
                lot = self._take_steps(runs, lot, rates.tolist())
                steps += round_steps
        if not self._score(held_out).loss <= best.loss + _WORTH_SERVING:
            actor.load_state_dict(best_tensors)
        return Cloned(before, best, steps, episodes)

    def _take_steps(self, runs: Sequence[Run], lot: Lot | None, rates: list[float]) -> Lot:
        """`lot` is that of the round before, which serves again if it holds every run."""
        if lot is None or not lot.is_whole:
            lot = Lot(runs, _LOT_STEPS, self._window, self._noise)
        lot.remember(self._actor.eval())
        self._actor.train()
        choosing = torch.Generator().manual_seed(int(self._noise.integers(2**63)))
        for rate in rates:
            windows = lot.draw(max(_LEAST_WINDOWS, _MINIBATCH // self._window), self._noise)
            parameters, own_loss = self._actor.replay(windows.columns, windows.lengths)
            losses = self._losses(parameters, windows, choosing)
            weights = windows.of_actions(windows.weights)
            loss = weights @ (losses if own_loss is None else losses + own_loss) / weights.sum()
            self._optimizer.zero_grad()
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(self._trained, self._max_grad_norm).isfinite():
                raise FloatingPointError
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
        return lot

    def _losses(self, parameters: torch.Tensor, windows: Windows, choosing: torch.Generator) -> torch.Tensor:
        """For each action: the cross-entropy with a distribution around it."""
        distribution = self._actor.actions
        actions = windows.of_actions(windows.columns["action"])
        targets = self._on_either_side(actions, parameters) if self._numbers else [actions]
        losses = -torch.stack([distribution.logprob(parameters, target) for target in targets]).mean(0)
        if self._choices:
            mask = windows.of_actions(windows.columns["action_mask"])
            even = parameters.detach().clone()
            even[:, : mask.shape[1]] = torch.where(mask, 0.0, EXCLUDED)
            other = distribution.draw(even, choosing)
            other[:, self._numbers] = actions[:, self._numbers]
            losses = (1 - _OTHER_CHOICES) * losses - _OTHER_CHOICES * distribution.logprob(parameters, other)
        # An action that the mask rules out has no weight, and a loss of 1e30.
        return torch.where(windows.of_actions(windows.weights) > 0, losses, 0)

    def _on_either_side(self, actions: torch.Tensor, parameters: torch.Tensor) -> list[torch.Tensor]:
        """A Gaussian that fits both has the mean that fits the action, and at least the least deviation."""
        wanted = actions[:, self._numbers]
        blur = _LEAST_SPREAD * self._reach
        if not self._is_squashed:
            # An action on a bound was clipped, so any mean beyond that bound is right.
            mean = self._actor.actions.likeliest(parameters.detach())[:, self._numbers]
            above = torch.maximum(mean, self._high + blur)
            below = torch.minimum(mean, self._low - blur)
            wanted = torch.where(wanted >= self._high, above, torch.where(wanted <= self._low, below, wanted))
        targets = []
        for side in (wanted - blur, wanted + blur):
            margin = (1 - _SQUASHED_REACH) * self._reach if self._is_squashed else -math.inf
            target = actions.clone()
            target[:, self._numbers] = side.clamp(self._low + margin, self._high - margin)
            targets.append(target)
        return targets

    @torch.no_grad()
    def _score(self, lot: Lot) -> Score:
        actor = self._actor.eval()
        lot.remember(actor)
        choosing = torch.Generator().manual_seed(0)  # the same choices each time, so that rounds compare
        totals = torch.zeros(4, dtype=torch.float64)
        for windows in lot.tiles():
            parameters, _ = actor.replay(windows.columns, windows.lengths)
            likeliest = actor.actions.bounded(actor.actions.likeliest(parameters))
            gaps = (likeliest - windows.of_actions(windows.columns["action"])).abs()
            figures = [
                self._losses(parameters, windows, choosing),
                (gaps[:, self._choices] == 0).all(1),
                (gaps[:, self._numbers] / (2 * self._reach)).mean(1),
                torch.ones(len(gaps)),
            ]
            totals += torch.stack(figures).double() @ windows.of_actions(windows.weights).double()
        loss, agreement, error = (totals[:-1] / totals[-1]).tolist()
        return Score(loss, agreement if self._choices else None, error if self._numbers else None)


def _window_of(actor: Actor, config: ControlConfig) -> int:
    """How many steps a gradient reaches back."""
    if config.network == "decision_transformer":
        return config.transformer.context
    return config.train.segment_length if actor.state_size else 1
