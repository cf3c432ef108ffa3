"""The trainer's side of a control policy. An answer is a segment of an episode, or a lone step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.func import functional_call
from torch.nn.functional import pad

from liveloop_core.config import ControlConfig
from liveloop_policies.control.actor import ACTOR, Actor, first_steps, pick
from liveloop_policies.control.blueprint import Blueprint, tensors_of
from liveloop_policies.control.devices import placed_like
from liveloop_policies.control.hindsight.recipe import HindsightRecipe
from liveloop_policies.control.intake import STATISTICS
from liveloop_policies.control.planes import Planes
from liveloop_policies.control.recipe import ControlRecipe
from liveloop_policies.control.steps import EXCLUDED, Columns
from liveloop_policies.critic import CRITIC
from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.training.batch import Recipe
from liveloop_policies.training.probes import scored_probes
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import Record

_MICRO_BATCH_STEPS = 8192
_PASS_STEPS = 400  # a pass through a network costs as much as so many steps in it
_MICRO_BATCH_BYTES = 16 << 20  # of pictures, which are four times as large as floats
_PROBE_STEPS = 4
_PROBE_CANDIDATES = 8
# A bandit that is sure of its best item tries no other, and so never finds that one has become better.
_LEAST_ENTROPY = 0.1  # nats: about one choice in 50 is another
_LEAST_ENTROPY_WEIGHT = 0.3


class Replay(NamedTuple):
    """One row per action."""

    parameters: torch.Tensor
    logprobs: torch.Tensor
    logged: torch.Tensor
    own_loss: torch.Tensor | None


def replay(actor: Actor, columns: Columns, lengths: torch.Tensor) -> Replay:
    """A recurrent network starts from the state stored with the first step: truncated backpropagation."""
    parameters, own_loss = actor.replay(columns, lengths)
    places = first_steps(lengths, columns["action"].shape[1])
    logprobs = actor.actions.logprob(parameters, pick(columns["action"], places))
    return Replay(parameters, logprobs, pick(columns["distribution"], places), own_loss)


class ControlScorer(Blueprint):
    knows_staleness = True

    def __init__(self, config: ControlConfig) -> None:
        super().__init__(config)
        self.actor, self._critic_network = self.networks(Weights())
        # The entropy of a mixed action has a Gaussian part, which may be negative.
        self._keeps_exploring = not len(self.spaces.low) and not config.train.entropy_bonus
        is_hindsight = config.train.algorithm == "hindsight"
        self.recipe: Recipe = HindsightRecipe(config, self) if is_hindsight else ControlRecipe(self)

    def load(self, weights: Weights) -> None:
        self.fill(self.actor, ACTOR, weights)

    def weights(self) -> dict[str, ComponentWeights]:
        return {ACTOR: ComponentWeights(tensors_of(self.actor))}

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return {name: own for name, own in self.actor.named_parameters() if own.requires_grad}

    def split(self, answers: Sequence[Answer]) -> list[list[int]]:
        """Longest first, since a micro-batch is padded to its longest."""
        lengths = [answer.output.delivered for answer in answers]
        order = sorted(range(len(answers)), key=lambda at: -lengths[at])
        most = min(_MICRO_BATCH_STEPS, _MICRO_BATCH_BYTES // max(1, self.spaces.picture_bytes))
        batches = []
        while order:
            count = max(1, most // (lengths[order[0]] + 1))
            if self.state_size:  # with none, nothing reads the padding
                count = _worth_one_pass([lengths[at] for at in order[:count]])
            batches.append(order[:count])
            order = order[count:]
        return batches

    def observe(self, answers: Sequence[Answer]) -> bool:
        return self.actor.observe(self.taken(answers))

    def score(
        self, answers: Sequence[Answer], *, base: bool = False, since: torch.Tensor | None = None
    ) -> Scores:
        actor = self._actor if base else self.actor
        found = replay(actor.train(torch.is_grad_enabled()), *self.pad(answers))  # dropout is for gradients
        outline = found.parameters.detach()
        if since is not None and self.spaces.candidates[0]:  # each micro-batch has the room that it needs
            since = pad(since, (0, outline.shape[1] - since.shape[1]))
            since = since.masked_fill(outline < EXCLUDED / 2, EXCLUDED)
        entropy = actor.actions.entropy(found.parameters)
        own_loss = found.own_loss
        is_lone = [answer.was_sampled and not answer.output.rewards for answer in answers]
        if self._keeps_exploring and any(is_lone):
            lengths = torch.tensor([answer.output.delivered for answer in answers])
            lacking = (_LEAST_ENTROPY - entropy).clamp(min=0) * torch.tensor(is_lone).repeat_interleave(
                lengths
            )
            own_loss = _LEAST_ENTROPY_WEIGHT * lacking
        return Scores(
            found.logprobs,
            entropy,
            outline,
            moved=outline.new_zeros(len(outline)) if since is None else actor.actions.kl(since, outline),
            behaviour_kl=actor.actions.kl(found.logged, outline),
            features=outline.new_zeros(len(answers), 0),
            own_loss=own_loss,
        )

    def corrected(self, answer: Answer, correction: str) -> tuple[Answer, Answer]:
        raise TypeError("only text can be corrected")

    def starting_critic(
        self, critic: Tensors, answers: Sequence[Answer], features: torch.Tensor
    ) -> tuple[Tensors, list[str]]:
        assert self._critic_network
        given = Weights(0, {CRITIC: ComponentWeights(critic)} if critic else {})
        network = self.fill(self._critic_network, CRITIC, given)
        # It is fitted next, so its weights can keep their size as the spreads grow, and never saturate.
        intake = network.body.intake
        weight = intake.linear.weight.detach().clone()
        intake.observe(self.taken(answers)[network.reads])
        intake.linear.weight.data.copy_(weight)
        return tensors_of(network), [f"body.intake.{name}" for name in STATISTICS]

    def value_function(
        self, answers: Sequence[Answer], features: torch.Tensor, with_next: bool = False
    ) -> Callable[[Tensors], torch.Tensor]:
        network = self._critic_network
        assert network
        columns, lengths = self.pad(answers)
        counts = lengths + with_next
        observations = columns[network.reads]
        pictures = columns[network.sees]
        states = columns["state"][:, 0, self.actor.state_size :]
        parts = []
        places = []
        for some in map(torch.tensor, self.split(answers)):
            width = int(counts[some].max())
            taken = first_steps(counts[some], width)
            parts.append((observations[some, :width], states[some], taken, pictures[some, :width]))
            places.append(some.repeat_interleave(counts[some]))
        order = torch.cat(places).argsort(stable=True)

        def values_of(critic: Tensors) -> torch.Tensor:
            critic = placed_like(critic, network)
            values = [functional_call(network, critic, part, tie_weights=False) for part in parts]
            return torch.cat(values).index_select(0, order)

        return values_of

    def probes(self) -> list[Record]:
        """Every manifest holds them, so they have few candidates, and one plane for each picture."""
        rows = np.zeros(_PROBE_STEPS + 1, self.row_type)
        noise = np.random.default_rng(0)
        rows["step"] = range(len(rows))
        rows["action_mask"][:, : _PROBE_CANDIDATES if self.spaces.candidates[0] else None] = True
        self.spaces.candidate.fill_randomly(rows["candidates"][:, :_PROBE_CANDIDATES], None, noise)
        observed = self.spaces.observation
        observed.fill_randomly(
            rows["observation"], rows["pictures"] if observed.picture_bytes else None, noise
        )
        for planes in map(Planes, observed.of_kind("picture")):
            planes.put([noise.bytes(planes.size)] * planes.count * len(rows), rows["pictures"])
        with torch.no_grad():  # an action far from the likely ones would magnify every rounding error
            columns, lengths = self.pad([Answer(self.segment_record(rows))])
            likeliest = self.actor.actions.likeliest(replay(self.actor.eval(), columns, lengths).parameters)
        rows["action"][:-1] = likeliest.numpy()
        if not self.spaces.choices:
            rows["action"][:-1] += 0.01 * np.minimum(self.spaces.high / 2 - self.spaces.low / 2, 1)
        return scored_probes(self, [self.segment_record(rows)])


def _worth_one_pass(lengths: list[int]) -> int:
    """How many of these falling lengths go together: all, unless a second pass would spare more padding."""
    spared = [(lengths[0] - length) * (len(lengths) - at) for at, length in enumerate(lengths)]
    return spared.index(max(spared)) if max(spared) > _PASS_STEPS else len(lengths)
