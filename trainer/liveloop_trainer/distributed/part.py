"""One rank's part of one policy. Every rank is told to call the same method, each with its own arguments."""

from collections.abc import Sequence
from dataclasses import fields
from typing import cast

import torch

from liveloop_core.config import PolicyConfig
from liveloop_core.versions.store import Store
from liveloop_policies.families import for_several_ranks, make_scorer
from liveloop_policies.interfaces import Answer, Scores, Whitening
from liveloop_policies.micro_batches import DivisibleScorer
from liveloop_policies.weights import ComponentWeights, Tensors, Weights
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.tensor_pb2 import Blob
from liveloop_trainer.distributed.link import Link
from liveloop_trainer.distributed.optimizer import RowsOptimizer
from liveloop_trainer.distributed.sharding import Sharded
from liveloop_trainer.learner.shards import read_shards, write_shard

MicroBatch = tuple[list[Answer], torch.Tensor | None]  # with the outline that movement is measured from
State = int | Tensors  # the number of one that is kept here, or this rank's rows


def differentiable(scores: Sequence[Scores]) -> list[torch.Tensor]:
    found = (
        tensor for each in scores for tensor in (each.logprobs, each.entropy, each.outline, each.own_loss)
    )
    return [tensor for tensor in found if tensor is not None]


class Part:
    scorer: DivisibleScorer
    _optimizer: RowsOptimizer

    def __init__(self, config: PolicyConfig, store: Store, link: Link) -> None:
        self.config = config
        self._store = store
        self._link = link
        self._placement = Sharded(link)
        self._outputs: list[torch.Tensor] = []  # of the passes whose backward pass is to come
        self._kept: dict[int, Tensors] = {}

    def open(self) -> dict[str, str]:
        """Loads the model, and returns what must be the same on every rank."""
        config = for_several_ranks(self.config)
        self.scorer = cast(DivisibleScorer, make_scorer(config, self._store, self._placement))
        self.settle()
        model = str(sorted(self.scorer.base.hashes.items()))
        return {
            "model": model,
            "dtype": self.scorer.dtype,
            "train table": self.config.train.model_dump_json(),
        }

    def settle(self) -> None:
        """Forget any pass that is under way. The gradient so far stays."""
        self._outputs = []
        self._placement.settle()

    def load(self, weights: Weights) -> None:
        self.settle()
        self.scorer.load(weights)

    def weights(self) -> dict[str, ComponentWeights]:
        weights = self.scorer.weights()
        return {} if self._link.rank else weights

    def probes(self) -> list[Record]:
        probes = self.scorer.probes()
        self.settle()
        return probes

    def whitened(self, answers: list[Answer], limit: int) -> Weights:
        self.scorer.micro_batch_limit = limit
        weights = cast(Whitening, self.scorer).whitened(answers)
        self.settle()
        return Weights() if self._link.rank else weights

    def score(self, batches: list[MicroBatch], limit: int, base: bool, with_gradient: bool) -> list[Scores]:
        self.settle()
        self.scorer.micro_batch_limit = limit
        with torch.set_grad_enabled(with_gradient):
            scores = [self.scorer.score(answers, base=base, since=since) for answers, since in batches]
        if with_gradient:
            self._outputs = differentiable(scores)
        else:
            self.settle()
        return list(map(_on_cpu, scores))

    def backward(self, gradients: list[torch.Tensor | None]) -> None:
        """`gradients` are the loss's, with respect to what `score` gave."""
        pairs = [
            (output, gradient.to(output))
            for output, gradient in zip(self._outputs, gradients, strict=True)
            if gradient is not None and output.requires_grad
        ]
        torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
        self.settle()
        self._optimizer.take_gradient()

    def start_optimizer(self, state: State, momentum: float, is_compact: bool) -> None:
        if hasattr(self, "_optimizer"):
            del self._optimizer  # or two would be in memory at once
        parameters = self.scorer.parameters()
        self._optimizer = RowsOptimizer(parameters, self._rows(state), momentum, is_compact, self._link)

    def resume(self, checkpoint: State) -> None:
        self._optimizer.resume(self._rows(checkpoint))

    def reset_momentum(self) -> None:
        self._optimizer.reset_momentum()

    def discard(self) -> None:
        self._optimizer.discard()

    def step(self, rate: float, max_grad_norm: float) -> float:
        return self._optimizer.step(rate, max_grad_norm)

    def take_back(self, share: float) -> None:
        self._optimizer.take_back(share)

    def is_finite(self) -> bool:
        return self._optimizer.is_finite()

    def keep_only(self, numbers: list[int]) -> None:
        self._kept = {number: self._kept[number] for number in numbers if number in self._kept}

    def keep_state(self, number: int) -> None:
        self._kept[number] = self._optimizer.state()

    def keep_checkpoint(self, number: int) -> None:
        self._kept[number] = self._optimizer.checkpoint()

    def read(self, number: int, shards: list[Blob]) -> None:
        self._kept[number] = read_shards(self._store, shards, self._link.rank, self._link.ranks)

    def write(self, number: int, folder: str) -> Blob:
        state = self._kept[number]
        names = sorted(name for name, tensor in state.items() if tensor.ndim)
        rows = self._link.add_up(torch.tensor([len(state[name]) for name in names], dtype=torch.int64))
        return write_shard(self._store, folder, state, dict(zip(names, rows.tolist(), strict=True)))

    def _rows(self, state: State) -> Tensors:
        return self._kept[state] if isinstance(state, int) else state


def _on_cpu(scores: Scores) -> Scores:
    tensors = (getattr(scores, field.name) for field in fields(scores))
    return Scores(*(tensor.detach().cpu() for tensor in tensors if tensor is not None))
