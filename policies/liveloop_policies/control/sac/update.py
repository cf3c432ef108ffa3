"""One update of SAC from top to bottom: what is kept, the gradient steps, and the limit on their KL."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from statistics import fmean

import numpy as np
import torch

from liveloop_core.config import UpdateConfig
from liveloop_core.config.sac import SacConfig
from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.actor import ACTOR, Actor
from liveloop_policies.control.blueprint import Blueprint, tensors_of
from liveloop_policies.control.sac.agent import Agent
from liveloop_policies.control.sac.networks import QNetworks, SacActor
from liveloop_policies.control.sac.squashed import Squashed
from liveloop_policies.control.sac.transitions import Minibatch, Transitions, observed_columns, transitions_of
from liveloop_policies.training.batch import Recipe, TrainBatch
from liveloop_policies.training.own_update import OwnUpdate, Turn
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Tensors

MINIBATCH = 256
PREFIX = "sac/"  # of its tensors, among the optimiser's

_FEWEST_TRANSITIONS = 100
_MOST_CREDITED = 4096  # steps of one update that earn gradient steps, and that the normalisation is shown
_ACTOR_EVERY = 2  # gradient steps
_FIRST_TEMPERATURE = 0.1
_GUIDED_TEMPERATURE = 0.01  # where the actor is good from the start, and noise would only spoil it
# New Q networks are wrong, so a good actor is tied to its anchors, by a tether that doubles in length.
_FIRST_TETHER = 0.05  # of half an action's range
_SHOWN_DOUBLING = 1000  # live steps
_PRETRAINED_DOUBLING = 10_000
_PRETRAINED_WAIT = 1000  # gradient steps, in which only the Q networks learn
_PRETRAINED_RATE = 0.1  # times train.learning_rate at first. It grows with the tether
_MOST_DOUBLINGS = 30  # by then a tether holds nothing
_MOST_SHORTENINGS = 8


@dataclass
class Progress:
    gradient_steps: int = 0
    live_steps: int = 0
    live_steps_since_shown: int = 0  # since the last demonstrations came
    is_pretrained: int = 0  # the actor had learned elsewhere when these Q networks were new
    first_version: int = 0  # which that actor was


class SacRecipe(Recipe, OwnUpdate):
    def __init__(
        self, config: SacConfig, blueprint: Blueprint, actor: Actor, critics: QNetworks, has_weights: bool
    ) -> None:
        """`has_weights`: version 0 is no random network."""
        self.own_update = self
        self._config = config
        self._kl_limit = min(config.target_kl, config.reject_kl)
        self._blueprint = blueprint
        self._actor = actor
        self._first_critics = critics
        self._has_weights = has_weights
        self._start_afresh()

    def make_batch(self, samples: Sequence[Sample], config: UpdateConfig, version: int) -> TrainBatch:
        """Nothing is left for a policy gradient."""
        return TrainBatch()

    def steps_of(self, sample: Sample) -> Steps:
        assert isinstance(self._actor.actions, Squashed)
        return transitions_of(sample, self._blueprint.rows_of(sample.answer), self._actor.actions)

    def run(self, turn: Turn) -> bool:
        config = self._config
        agent = self.agent
        progress = self.progress
        if not (len(turn.traffic) or len(turn.copies)):
            return False
        if progress.is_pretrained and not progress.gradient_steps:
            progress.first_version = turn.version
        # Where its forerunners went, nothing tethers an imported actor. So their steps come back gradually.
        kept = Transitions(turn, MINIBATCH, progress.first_version, math.exp2(self._doublings()) - 1)
        if kept.count < _FEWEST_TRANSITIONS:
            return False
        before = tensors_of(self._actor.eval())

        # 1. What the new steps change before any gradient: the normalisation, and the scale of rewards.
        fresh = np.concatenate([self.steps_of(sample)[:-1] for sample in turn.fresh])
        seen = fresh[:: math.ceil(len(fresh) / _MOST_CREDITED)]
        agent.observe(observed_columns(seen))
        if kept.has_signal:
            if isinstance(self._actor, SacActor):
                self._actor.intake.is_settled = bool(progress.is_pretrained)
            self._actor.observe(observed_columns(seen))
        if turn.moved() < self._kl_limit / 2:  # then a shortening can leave the statistics whole
            before = tensors_of(self._actor)
        agent.set_reward_scale(kept.reward_scale)
        live = sum(sample.answer.output.delivered for sample in turn.fresh if sample.answer.was_sampled)
        progress.live_steps += live
        progress.live_steps_since_shown = progress.live_steps_since_shown + live if live else 0

        # 2. Gradient steps, in proportion to the steps in this batch. Those that were outrun earn none.
        agent.noise.manual_seed(turn.seed)
        losses = []
        for _ in range(math.ceil(config.replay_ratio * min(len(fresh), _MOST_CREDITED))):
            batch = kept.draw()
            encoded, loss = agent.train_critics(batch)
            losses.append(loss)
            progress.gradient_steps += 1
            is_waiting = progress.is_pretrained and progress.gradient_steps <= _PRETRAINED_WAIT
            if progress.gradient_steps % _ACTOR_EVERY == 0 and kept.has_signal and not is_waiting:
                agent.train_actor(batch, encoded, self._pulls(batch), self._actor_rate())
            if not math.isfinite(loss):
                raise FloatingPointError
            if turn.is_late():
                break

        # 3. A robot should not meet a sudden change. The Q networks keep all that they have learned.
        share = self._shorten(turn, before)
        turn.report.update(
            gradient_steps=len(losses),
            stop_reason="shortened" if share < 1 else "deadline" if turn.is_late() else "completed",
            q_loss=fmean(losses),
            temperature=agent.temperature,
            reward_scale=agent.reward_scale,
            shown_share=batch.is_shown.float().mean().item(),
        )
        return True

    def state(self) -> Tensors:
        counts = {name: torch.tensor(count) for name, count in asdict(self.progress).items()}
        return {PREFIX + name: tensor for name, tensor in (self.agent.state() | counts).items()}

    def restore(self, state: Tensors) -> None:
        own = {name.removeprefix(PREFIX): tensor for name, tensor in state.items() if name.startswith(PREFIX)}
        self._start_afresh()
        if own:
            self.agent.restore(own)
            self.progress = Progress(*(int(own.get(field.name, 0)) for field in fields(Progress)))

    def _start_afresh(self) -> None:
        """For the actor as it is now loaded, which may have been imported."""
        first = self._blueprint.base_tensors(ACTOR)
        is_first = all(torch.equal(tensor, first[name]) for name, tensor in tensors_of(self._actor).items())
        is_pretrained = self._has_weights or not is_first
        temperature = _GUIDED_TEMPERATURE if is_pretrained else _FIRST_TEMPERATURE
        self.agent = Agent(self._actor, copy.deepcopy(self._first_critics), self._config, temperature)
        self.progress = Progress(is_pretrained=int(is_pretrained))
        if not is_first:  # nor do the demonstrations from before an import hold it
            self.progress.live_steps_since_shown = _MOST_DOUBLINGS * _SHOWN_DOUBLING

    def _doublings(self) -> float:
        """Of a pretrained actor's tether."""
        return min(self.progress.live_steps / _PRETRAINED_DOUBLING, _MOST_DOUBLINGS)

    def _pulls(self, batch: Minibatch) -> torch.Tensor:
        progress = self.progress
        shown = 0.5 ** (progress.live_steps_since_shown / _SHOWN_DOUBLING)
        others = progress.is_pretrained * 0.5 ** self._doublings() * ~batch.is_earlier
        return torch.where(batch.is_shown, shown, others) / _FIRST_TETHER

    def _actor_rate(self) -> float:
        if not self.progress.is_pretrained:
            return self._config.learning_rate
        doublings = min(self._doublings(), -math.log2(_PRETRAINED_RATE))
        return self._config.learning_rate * _PRETRAINED_RATE * math.exp2(doublings)

    def _shorten(self, turn: Turn, before: Tensors) -> float:
        """Take back part of the actor's move while it is past the limit. Returns the share that is left."""
        limit = self._kl_limit
        after = tensors_of(self._actor)
        share = 1.0
        for _ in range(_MOST_SHORTENINGS):
            moved = turn.moved()
            if not moved > limit:
                break
            share *= max(0.25, 0.9 * math.sqrt(limit / moved))  # a KL grows about as the square of a step
            self._actor.load_state_dict(
                {
                    name: before[name].lerp(tensor, share) if tensor.is_floating_point() else tensor
                    for name, tensor in after.items()
                }
            )
        return share
