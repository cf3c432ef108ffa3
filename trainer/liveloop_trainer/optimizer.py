"""Adam in float32, with a state that is plain named tensors, so that it is stored as safetensors."""

import torch

from liveloop_policies.weights import Tensors

_SQUARES_DECAY = 0.99


class Optimizer:
    """A half-precision parameter follows a float32 master, since most steps are too small to change it."""

    def __init__(
        self, parameters: dict[str, torch.nn.Parameter], state: Tensors, momentum: float = 0.0
    ) -> None:
        self._parameters, self._momentum = parameters, momentum
        self.load(state)

    def load(self, state: Tensors) -> None:
        """An empty state starts afresh."""
        self._masters: Tensors = {}
        self._followers: Tensors = {}
        for name, parameter in self._parameters.items():
            parameter.grad, self._masters[name] = None, parameter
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
        parts = ("step", "exp_avg_sq", *["exp_avg"] * (with_momentum and self._momentum > 0))
        held = {f"{name}:master": self._masters[name] for name in self._followers}
        for name, master in self._masters.items():
            if moments := self._adam.state.get(master):
                held |= {f"{name}:{part}": moments[part] for part in parts}
        return {name: tensor.to("cpu", copy=True) for name, tensor in held.items()}

    def accumulate(self, loss: torch.Tensor) -> None:
        """Add one micro-batch's gradient, in float32."""
        loss.backward()
        for name, follower in self._followers.items():
            if follower.grad is not None:
                master = self._masters[name]
                master.grad = (
                    follower.grad.float() if master.grad is None else master.grad.add_(follower.grad)
                )
                follower.grad = None

    def come_to_rest(self) -> None:
        for moments in self._adam.state.values():
            moments["exp_avg"].zero_()

    def discard(self) -> None:
        """Forget the gradient."""
        self._adam.zero_grad()

    @torch.no_grad()
    def step(self, rate: float, max_grad_norm: float) -> float:
        """Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self._masters.values(), max_grad_norm)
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
        return bool(torch.nn.utils.get_total_norm(list(self._masters.values())).isfinite())

    def _follow(self) -> None:
        for name, follower in self._followers.items():
            follower.copy_(self._masters[name])
