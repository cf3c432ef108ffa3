"""Adam, with a state that is plain named tensors, so that it is stored as safetensors."""

import torch

from liveloop_policies.weights import Tensors

# No momentum: served traffic already lags the weights, and momentum on top of that lag overshoots.
BETAS = (0.0, 0.99)


class Optimizer:
    def __init__(self, parameters: dict[str, torch.nn.Parameter], state: Tensors) -> None:
        """An empty state starts afresh."""
        self._parameters = parameters
        self._adam = torch.optim.Adam(parameters.values(), betas=BETAS, fused=True)
        self._adam.zero_grad()
        for name, parameter in parameters.items():
            if f"{name}:step" in state:
                self._adam.state[parameter] = {
                    "step": state[f"{name}:step"].to(parameter.device, copy=True),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": state[f"{name}:exp_avg_sq"].to(parameter.device, copy=True),
                }

    def state(self) -> Tensors:
        """A copy. Without momentum the first moment is the last gradient, which no later step reads."""
        return {
            f"{name}:{part}": moments[part].to("cpu", copy=True)
            for name, parameter in self._parameters.items()
            if (moments := self._adam.state.get(parameter))
            for part in ("step", "exp_avg_sq")
        }

    def step(self, rate: float, max_grad_norm: float) -> float:
        """Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), max_grad_norm)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()
        return norm.item()

    def is_finite(self) -> bool:
        with torch.no_grad():
            return bool(torch.nn.utils.get_total_norm(list(self._parameters.values())).isfinite())
