"""One rank's Adam, over its own rows of every parameter."""

import torch
from torch.distributed.tensor import DTensor

from liveloop_policies.weights import Tensors
from liveloop_trainer.distributed.link import Link
from liveloop_trainer.distributed.sharding import local_part
from liveloop_trainer.learner.optimizer import Optimizer
from liveloop_trainer.learner.shards import share_of


class RowsOptimizer(Optimizer):
    """A parameter that is whole on every rank, as an adapter's are, is still stepped in shares."""

    def __init__(
        self,
        parameters: dict[str, torch.nn.Parameter],
        state: Tensors,
        momentum: float,
        is_compact: bool,
        link: Link,
    ) -> None:
        self._link = link
        self._rank = link.rank
        self._sharded = {name: each for name, each in parameters.items() if isinstance(each, DTensor)}
        self._whole = {name: each for name, each in parameters.items() if name not in self._sharded}
        rows = {
            name: local_part(each) if name in self._sharded else self._own_rows(each.detach())
            for name, each in parameters.items()
        }
        own_parameters = {name: torch.nn.Parameter(own) for name, own in rows.items()}
        super().__init__(own_parameters, state, momentum, is_compact)
        self.discard()

    def take_gradient(self) -> None:
        """After each backward pass, in which FSDP has summed the ranks' gradients."""
        for name, parameter in self._sharded.items():
            if parameter.grad is not None:
                rows = self._parameters[name]
                gradient = local_part(parameter.grad)
                parameter.grad = None
                rows.grad = gradient if rows.grad is None else rows.grad.add_(gradient)
        self._pass_to_masters()

    def discard(self) -> None:
        super().discard()
        for parameter in (*self._sharded.values(), *self._whole.values()):
            parameter.grad = None

    def resume(self, checkpoint: Tensors) -> None:
        super().resume(checkpoint)
        self._exchange_rows()

    def step(self, rate: float, max_grad_norm: float) -> float:
        self._sum_whole_gradients()
        norm = super().step(rate, max_grad_norm)
        self._exchange_rows()
        return norm

    def take_back(self, share: float) -> None:
        super().take_back(share)
        self._exchange_rows()

    def _norm(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        square = super()._norm(tensors).to("cpu", torch.float64).square()
        return self._link.add_up(square.view(1))[0].sqrt().float()

    def _sum_whole_gradients(self) -> None:
        """As in one process, a parameter that no pass has reached gets none."""
        if not self._whole:
            return
        reached = self._link.add_up(torch.tensor([int(p.grad is not None) for p in self._whole.values()]))
        gradients = {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for (name, parameter), ranks in zip(self._whole.items(), reached.tolist(), strict=True)
            if ranks
        }
        for name, gradient in self._sums(gradients).items():
            self._masters[name].grad = self._own_rows(gradient)
            self._whole[name].grad = None

    @torch.no_grad()
    def _exchange_rows(self) -> None:
        """Each rank has its own rows among zeros, so the sum is exact."""
        padded = {name: torch.zeros_like(parameter) for name, parameter in self._whole.items()}
        for name, tensor in padded.items():
            self._own_rows(tensor).copy_(self._parameters[name])
        for name, tensor in self._sums(padded).items():
            self._whole[name].copy_(tensor)

    def _sums(self, tensors: Tensors) -> Tensors:
        """Over the ranks, in float32 and in one collective."""
        if not tensors:
            return {}
        flat = self._link.add_up(torch.cat([tensor.flatten().float() for tensor in tensors.values()]))
        parts = flat.split([tensor.numel() for tensor in tensors.values()])
        return {name: part.view(tensors[name].shape) for name, part in zip(tensors, parts, strict=True)}

    def _own_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return share_of(tensor, self._link.rank, self._link.ranks)
