"""Rank 0's view of an optimiser whose state stays on the ranks.

Where the learner would hold a copy of that state it holds a ticket, a tensor with a number. Each rank keeps
its rows under that number for as long as the ticket exists.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch

from liveloop_core.errors import ConfigError
from liveloop_core.versions.store import Store
from liveloop_policies.interfaces import Scorer
from liveloop_policies.weights import Tensors, read_tensors, write_tensors
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_trainer.distributed.part import Part, State
from liveloop_trainer.distributed.ranks import Ranks
from liveloop_trainer.distributed.scorer import ShardedScorer
from liveloop_trainer.learner.checkpoint import Checkpointer
from liveloop_trainer.learner.optimizer import AnyOptimizer
from liveloop_trainer.learner.shards import share_of
from liveloop_trainer.learner.update import Learner

_TICKET = "kept by the ranks"


def sharded_learner(ranks: Ranks, policy: str) -> Learner:
    """Has every rank load its share of the model."""
    scorer = ShardedScorer(ranks, policy)
    return Learner(scorer, ranks.parts[policy].config.train, ShardedCheckpointer(scorer))


class ShardedCheckpointer(Checkpointer):
    def __init__(self, scorer: ShardedScorer) -> None:
        self._scorer = scorer
        self._numbers = count()
        self._tickets: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def optimizer(self, scorer: Scorer, state: Tensors, momentum: float, is_compact: bool) -> AnyOptimizer:
        self.hand_over(Part.start_optimizer, state, momentum, is_compact)
        return _Optimizers(self._scorer, self)

    def write(self, store: Store, folder: str, state: Tensors) -> tuple[Blob, list[Blob]]:
        rest = dict(state)
        shards = self._scorer.call(Part.write, int(rest.pop(_TICKET)), folder)
        for rank, shard in enumerate(shards):
            if not store.exists(shard.path):
                raise ConfigError(f"rank 0 cannot see what rank {rank} stores: give all ranks one --store")
        return write_tensors(store, folder, rest), shards

    def read(self, store: Store, blob: Blob, shards: Sequence[Blob]) -> Tensors:
        return read_tensors(store, blob) | (self.keep(Part.read, list(shards)) if shards else {})

    def keep(self, method: Callable[..., None], *arguments: Any) -> Tensors:
        """A ticket for the state that `method` makes."""
        self._scorer.call(Part.keep_only, list(self._tickets))
        number = next(self._numbers)
        self._scorer.call(method, number, *arguments)
        ticket = torch.tensor(number)
        self._tickets[number] = ticket
        return {_TICKET: ticket}

    def hand_over(self, method: Callable[..., None], state: Tensors, *arguments: Any) -> None:
        """`state` has a ticket, or else is whole, as one process stored it."""

        def state_of(rank: int) -> State:
            if _TICKET in state:
                return int(state[_TICKET])
            return {name: share_of(tensor, rank, self._scorer.rank_count) for name, tensor in state.items()}

        self._scorer.call_each(method, lambda rank: [state_of(rank), *arguments])


class _Optimizers:
    def __init__(self, scorer: ShardedScorer, checkpointer: ShardedCheckpointer) -> None:
        self._scorer = scorer
        self._checkpointer = checkpointer

    def state(self) -> Tensors:
        return self._checkpointer.keep(Part.keep_state)

    def checkpoint(self) -> Tensors:
        return self._checkpointer.keep(Part.keep_checkpoint)

    def resume(self, checkpoint: Tensors) -> None:
        self._checkpointer.hand_over(Part.resume, checkpoint)

    def accumulate(self, loss: torch.Tensor) -> None:
        self._scorer.backward(loss)

    def reset_momentum(self) -> None:
        self._scorer.call(Part.reset_momentum)

    def discard(self) -> None:
        self._scorer.call(Part.discard)

    def step(self, rate: float, max_grad_norm: float) -> float:
        return self._scorer.call(Part.step, rate, max_grad_norm)[0]

    def take_back(self, share: float) -> None:
        self._scorer.call(Part.take_back, share)

    def is_finite(self) -> bool:
        return self._scorer.call(Part.is_finite)[0]
