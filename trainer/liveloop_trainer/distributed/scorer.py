"""Rank 0's view of a sharded model: a scorer like any other, whose micro-batch is a round of the ranks.

The ranks send their log-probabilities here, where the learner forms its loss. They get back the loss's
gradient with respect to those, and carry it on through the model.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from liveloop_core.errors import ConfigError
from liveloop_policies.interfaces import Answer, Scores
from liveloop_policies.micro_batches import Cost, positions
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_trainer.algorithms.ragged import actions_of
from liveloop_trainer.distributed.balance import Round, deal
from liveloop_trainer.distributed.part import MicroBatch, Part, differentiable
from liveloop_trainer.distributed.ranks import Ranks

Result = TypeVar("Result")


class ShardedScorer:
    def __init__(self, ranks: Ranks, policy: str) -> None:
        self._ranks = ranks
        self._policy = policy
        self.rank_count = ranks.link.ranks
        first, *others = self.call(Part.open)
        for rank, facts in enumerate(others, 1):
            differing = [name for name in first if facts[name] != first[name]]
            if differing:
                raise ConfigError(f"for {policy}, rank {rank} has another {differing[0]} than rank 0")
        own = ranks.parts[policy].scorer
        self._own = own
        self._is_full = ranks.parts[policy].config.has_large_versions
        self.base = own.base
        self.components = own.components
        self.dtype = own.dtype
        self.recipe = own.recipe
        self.knows_staleness = own.knows_staleness
        self.micro_batch_limit = own.micro_batch_limit
        self._leaves: list[list[torch.Tensor]] = []  # by rank: what the last loss was formed from

    def call(self, method: Callable[..., Result], *arguments: Any) -> list[Result]:
        return self.call_each(method, lambda _: arguments)

    def call_each(
        self, method: Callable[..., Result], arguments_of: Callable[[int], Sequence[Any]]
    ) -> list[Result]:
        return self._ranks.call(self._policy, method, arguments_of)

    def load(self, weights: Weights) -> None:
        """Of full weights, the other ranks are sent only their own rows."""
        self.call_each(Part.load, lambda rank: [Weights() if rank and self._is_full else weights])

    def weights(self) -> dict[str, ComponentWeights]:
        return self.call(Part.weights)[0]

    def probes(self) -> list[Record]:
        return self.call(Part.probes)[0]

    def whitened(self, answers: Sequence[Answer]) -> Weights:
        return self.call(Part.whitened, list(answers), self.micro_batch_limit)[0]

    def split(self, answers: Sequence[Answer]) -> list[list[int]]:
        return [[at for batch in each for at in positions(batch)] for each in self._deal(answers)]

    def score(
        self, answers: Sequence[Answer], *, base: bool = False, since: torch.Tensor | None = None
    ) -> Scores:
        lengths = torch.tensor([answer.output.delivered for answer in answers])
        rounds = self._deal(answers)
        with_gradient = torch.is_grad_enabled()
        dealt = [[_hand(each, rank) for each in rounds] for rank in range(self.rank_count)]

        def micro_batch(own: list[int]) -> MicroBatch:
            outline = None if since is None else since[actions_of(torch.tensor(own), lengths)]
            return [answers[at] for at in own], outline

        settings = self.micro_batch_limit, base, with_gradient
        scores = self.call_each(Part.score, lambda rank: [list(map(micro_batch, dealt[rank])), *settings])
        if with_gradient:
            self._leaves = [[leaf.requires_grad_() for leaf in differentiable(own)] for own in scores]
        order = [at for hands in dealt for hand in hands for at in hand]
        return _in_order([each for own in scores for each in own], order, lengths)

    def backward(self, loss: torch.Tensor) -> None:
        """Of a loss on the last scores that had a gradient."""
        loss.backward()
        leaves = self._leaves
        self._leaves = []
        self.call_each(Part.backward, lambda rank: [[leaf.grad for leaf in leaves[rank]]])

    def _deal(self, answers: Sequence[Answer]) -> list[Round]:
        return deal(self.costs(answers), self.micro_batch_limit, self.rank_count)

    # The rest needs no pass through the model.

    def costs(self, answers: Sequence[Answer]) -> list[Cost]:
        self._own.micro_batch_limit = self.micro_batch_limit
        return self._own.costs(answers)

    def base_tensors(self, component: str, dtype: str) -> Tensors:
        return self._own.base_tensors(component, dtype)

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return self._own.parameters()

    def fault(self, answer: Answer) -> str | None:
        return self._own.fault(answer)

    def observe(self, answers: Sequence[Answer]) -> bool:
        return False  # no shardable model normalises its inputs

    def corrected(self, answer: Answer, correction: str) -> tuple[Answer, Answer]:
        return self._own.corrected(answer, correction)

    def starting_critic(
        self, critic: Tensors, answers: Sequence[Answer], features: torch.Tensor
    ) -> tuple[Tensors, list[str]]:
        return self._own.starting_critic(critic, answers, features)

    def value_function(
        self, answers: Sequence[Answer], features: torch.Tensor, with_next: bool = False
    ) -> Callable[[Tensors], torch.Tensor]:
        return self._own.value_function(answers, features, with_next)


def _hand(batches: Round, rank: int) -> list[int]:
    """A rank that is left over must join the collectives all the same, so it repeats a cheap answer."""
    if rank < len(batches):
        return positions(batches[rank])
    return [min(batches[-1], key=lambda cost: cost.alone).position]


def _in_order(parts: Sequence[Scores], order: list[int], lengths: torch.Tensor) -> Scores:
    """`order` names the answer of each row. A repeat is left out, and so has a gradient of zero."""
    row_of = {at: row for row, at in reversed(list(enumerate(order)))}
    rows = torch.tensor([row_of[at] for at in range(len(lengths))])
    actions = actions_of(rows, lengths[order])
    scores = Scores.join(parts)
    losses = [part.own_loss for part in parts if part.own_loss is not None]
    return Scores(
        scores.logprobs[actions],
        scores.entropy[actions],
        scores.outline[actions],
        scores.moved[actions],
        scores.behaviour_kl[actions],
        scores.features[rows],
        torch.cat(losses)[actions] if losses else None,
    )
