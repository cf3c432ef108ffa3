"""How noisy a scheduler's latent is at a step, and what the denoiser's output means there."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from liveloop_policies.diffusion.arguments import Unreplayable
from liveloop_proto.v1.record_pb2 import Transition

Pair = tuple[float, float]  # the coefficients of the latent and of the output


@dataclass(frozen=True)
class Level:
    """The latent is `signal` * clean + `spread` * noise."""

    signal: float
    spread: float

    @property
    def scale(self) -> float:
        """The latent's deviation, were the clean one's 1."""
        return math.hypot(self.signal, self.spread)

    @property
    def alpha(self) -> float:
        """DDPM's cumulative one: the signal's share of the variance."""
        return (self.signal / self.scale) ** 2


def is_flow(scheduler: Any) -> bool:
    is_named = type(scheduler).__name__.startswith("FlowMatch")
    return is_named or scheduler.config.get("prediction_type") == "flow_prediction"


def level_at(scheduler: Any, place: int) -> Level:
    """`place` counts the scheduler's timesteps."""
    if is_flow(scheduler):
        if scheduler.config.get("invert_sigmas"):
            raise Unreplayable("its scheduler sets invert_sigmas")
        sigma = float(scheduler.sigmas[place])
        return Level(1 - sigma, sigma)
    if hasattr(scheduler, "_sigma_to_alpha_sigma_t"):  # DPM-Solver and its kin
        signal, spread = scheduler._sigma_to_alpha_sigma_t(scheduler.sigmas[place].double())
        return Level(float(signal), float(spread))
    if hasattr(scheduler, "sigmas") and hasattr(scheduler, "scale_model_input"):  # Euler and its kin
        return Level(1, _added_sigma(scheduler, place))
    if hasattr(scheduler, "alphas_cumprod"):
        alpha = float(scheduler.alphas_cumprod[int(scheduler.timesteps[place])])
        return Level(math.sqrt(alpha), math.sqrt(1 - alpha))
    raise Unreplayable(f"the noise levels of a {type(scheduler).__name__} are not known")


def meaning_at(scheduler: Any, place: int) -> Transition:
    """Only `sigma`, and how the clean latent and the noise follow from the latent and the output."""
    level = level_at(scheduler, place)
    if is_flow(scheduler):
        return flow_meaning(level.spread)
    if hasattr(scheduler, "precondition_outputs"):  # EDM, where the clean latent is linear in the two
        units = torch.eye(2, dtype=torch.float64)
        clean = scheduler.precondition_outputs(units[0], units[1], level.spread).tolist()
        noise = ((1 - clean[0]) / level.spread, -clean[1] / level.spread)
        return _meaning(level.spread / level.scale, clean, noise)
    return diffusion_meaning(level, scheduler.config.get("prediction_type"))


def flow_meaning(sigma: float) -> Transition:
    return _meaning(sigma, (1, -sigma), (1, 1 - sigma))


def diffusion_meaning(level: Level, predicts: str | None) -> Transition:
    signal, spread, scale = level.signal, level.spread, level.scale
    clean: Pair
    noise: Pair
    if predicts == "epsilon":
        clean = (1 / signal, -spread / signal) if signal else (0, 0)
        noise = (0, 1)
    elif predicts == "sample":
        clean = (0, 1)
        noise = (1 / spread, -signal / spread)
    elif predicts == "v_prediction":
        clean = (signal / scale**2, -spread / scale)
        noise = (spread / scale**2, signal / scale)
    else:
        raise Unreplayable(f"its scheduler's prediction_type is {predicts!r:.80}")
    return _meaning(spread / scale, clean, noise)


def _meaning(sigma: float, clean: Pair, noise: Pair) -> Transition:
    return Transition(
        sigma=sigma,
        clean_per_latent=clean[0],
        clean_per_output=clean[1],
        noise_per_latent=noise[0],
        noise_per_output=noise[1],
    )


def _added_sigma(scheduler: Any, place: int) -> float:
    """Some solvers take every other step at a level between two of their sigmas."""
    if getattr(scheduler, "mid_point_sigma", None) is not None:
        return float(scheduler.mid_point_sigma)
    if not hasattr(scheduler, "sigmas_interpol") or place % 2 == 0:
        return float(scheduler.sigmas[place])
    is_ancestral = hasattr(scheduler, "sigmas_up")
    return float(scheduler.sigmas_interpol[place - 1 if is_ancestral else place])
