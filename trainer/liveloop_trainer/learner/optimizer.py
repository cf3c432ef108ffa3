"""Adam in float32, with a state that is plain named tensors, so that it is stored as safetensors."""

from typing import Protocol

import torch

from liveloop_policies.weights import Tensors

_SQUARES_DECAY = 0.99
WEIGHT = "weight/"  # in a checkpoint, beside the optimiser's state


class AnyOptimizer(Protocol):
    """What an update needs of an Optimizer, in whichever processes that runs."""

    def state(self) -> Tensors: ...

    def checkpoint(self) -> Tensors: ...

    def resume(self, checkpoint: Tensors) -> None: ...

    def accumulate(self, loss: torch.Tensor) -> None: ...

    def reset_momentum(self) -> None: ...

    def discard(self) -> None: ...

    def step(self, rate: float, max_grad_norm: float) -> float: ...

    def take_back(self, share: float) -> None: ...

    def is_finite(self) -> bool: ...


class Optimizer:
    """A half-precision parameter follows a float32 master, since most steps are too small to change it."""

    def __init__(
        self, parameters: dict[str, torch.nn.Parameter], state: Tensors, momentum: float = 0.0
    ) -> None:
        self._parameters = parameters
        self._momentum = momentum
        self.load(state)

    def load(self, state: Tensors) -> None:
        """An empty state starts afresh."""
        self._masters: Tensors = {}
        self._followers: Tensors = {}
        for name, parameter in self._parameters.items():
            parameter.grad = None
            self._masters[name] = parameter
            if parameter.dtype != torch.float32:
                start = state.get(f"{name}:master", parameter.detach())
                self._masters[name] = start.to(parameter.device, torch.float32, copy=True)
                self._followers[name] = parameter
        self._adam = torch.optim.Adam(
            self._masters.values(), betas=(self._momentum, _SQUARES_DECAY), fused=True
        )
        for name, master in self._masters.items():
            if f"{name}:step" in state:
                self._adam.state[master] = {
                    "step": state[f"{name}:step"].to(master.device, copy=True),
                    "exp_avg": state.get(f"{name}:exp_avg", torch.zeros_like(master)).to(
                        master.device, copy=True
                    ),
                    "exp_avg_sq": state[f"{name}:exp_avg_sq"].to(master.device, copy=True),
                }

    def state(self, with_momentum: bool = False) -> Tensors:
        """A copy. Momentum ends with its update: traffic lags the weights, and more lag overshoots."""
        parts = ["step", "exp_avg_sq"]
        if with_momentum and self._momentum > 0:
            parts.append("exp_avg")
        held = {f"{name}:master": self._masters[name] for name in self._followers}
        for name, master in self._masters.items():
            moments = self._adam.state.get(master)
            if moments:
                held |= {f"{name}:{part}": moments[part] for part in parts}
        return {name: tensor.to("cpu", copy=True) for name, tensor in held.items()}

    def checkpoint(self) -> Tensors:
        """A copy of the state in mid-update, with those weights that do not follow from a master."""
        weights = {
            WEIGHT + name: weight.detach().to("cpu", copy=True)
            for name, weight in self._parameters.items()
            if name not in self._followers
        }
        return weights | self.state(with_momentum=True)

    @torch.no_grad()
    def resume(self, checkpoint: Tensors) -> None:
        self.load(checkpoint)
        for name, weight in self._parameters.items():
            if name in self._followers:
                weight.copy_(self._masters[name])
            elif WEIGHT + name in checkpoint:  # not if the network has gained it since that was stored
                weight.copy_(checkpoint[WEIGHT + name])

    def accumulate(self, loss: torch.Tensor) -> None:
        """Add one micro-batch's gradient, in float32."""
        loss.backward()
        self._pass_to_masters()

    def reset_momentum(self) -> None:
        for moments in self._adam.state.values():
            moments["exp_avg"].zero_()

    def discard(self) -> None:
        """Forget the gradient, and what a backward pass that failed has left."""
        for tensor in (*self._masters.values(), *self._followers.values()):
            tensor.grad = None

    @torch.no_grad()
    def step(self, rate: float, max_grad_norm: float) -> float:
        """Returns the gradient's norm before clipping."""
        norm = self._norm([master.grad for master in self._masters.values() if master.grad is not None])
        torch.nn.utils.clip_grads_with_norm_(self._masters.values(), max_grad_norm, norm)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()
        self._follow()
        return norm.item()

    @torch.no_grad()
    def take_back(self, share: float) -> None:
        """Undo part of a step with no momentum, which is worked out again to spare a copy."""
        group = self._adam.param_groups[0]
        for master, moments in self._adam.state.items():
            spread = (moments["exp_avg_sq"] / (1 - _SQUARES_DECAY ** moments["step"])).sqrt() + group["eps"]
            master.addcdiv_(moments["exp_avg"], spread, value=share * group["lr"])
        self._follow()

    @torch.no_grad()
    def is_finite(self) -> bool:
        return bool(self._norm(list(self._masters.values())).isfinite())

    def _pass_to_masters(self) -> None:
        for name, follower in self._followers.items():
            if follower.grad is not None:
                master = self._masters[name]
                master.grad = (
                    follower.grad.float() if master.grad is None else master.grad.add_(follower.grad)
                )
                follower.grad = None

    def _norm(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.get_total_norm(tensors)

    def _follow(self) -> None:
        for name, follower in self._followers.items():
            follower.copy_(self._masters[name])
