"""Stochastic denoising steps. Every rule comes down to a `Transition`, which is all that replay needs."""

import math
from typing import Any

import torch

from liveloop_core.config import NoiseConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.diffusion.levels import Level, diffusion_meaning, flow_meaning, level_at
from liveloop_proto.v1.record_pb2 import Transition

USUAL_NOISE = {"cps": 0.8, "sde": 0.7, "ddim": 1.0}
_PURE_NOISE = 0.9995  # not 1, since UniPC begins just below it
_LEAST_DEVIATION = 0.01  # below it, rounding would swamp a log-probability
# These call the denoiser once for each level, and can begin at any.
_DDIM_FITS = {
    *("DDIMScheduler", "DDPMScheduler", "EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler"),
    *("DPMSolverMultistepScheduler", "DEISMultistepScheduler", "UniPCMultistepScheduler"),
}


def flow(rule: str, noise: float, sigma: float, next_sigma: float) -> Transition:
    """`sde` is Flow-GRPO's (arXiv 2505.05470), and `cps` preserves the coefficients (arXiv 2509.05952)."""
    if rule == "cps":
        share, deviation = (next_sigma * side(noise * math.pi / 2) for side in (math.cos, math.sin))
    else:
        length = sigma - next_sigma
        diffusion = noise**2 * sigma / (1 - (next_sigma if sigma > _PURE_NOISE else sigma))
        share, deviation = next_sigma - length * diffusion / (2 * sigma), math.sqrt(diffusion * length)
    step = flow_meaning(sigma)
    step.next_sigma = next_sigma
    step.clean_share = 1 - next_sigma
    step.noise_share = share
    step.deviation = deviation
    return step


def ddim(noise: float, level: Level, following: Level, predicts: str, clip: float) -> Transition:
    """Equations 12 and 16 of arXiv 2010.02502, for a latent that may be kept at another scale."""
    alpha = level.alpha
    next_alpha = following.alpha
    variance = noise**2 * (1 - next_alpha) / (1 - alpha) * max(0, 1 - alpha / next_alpha)
    step = diffusion_meaning(level, predicts)
    step.next_sigma = math.sqrt(1 - next_alpha)
    step.clip = clip
    step.clean_share = following.signal
    step.noise_share = following.scale * math.sqrt(max(0, 1 - next_alpha - variance))
    step.deviation = following.scale * math.sqrt(variance)
    return step


def mean_after(step: Transition, latent: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    latent, output = latent.float(), output.float()
    clean = step.clean_per_latent * latent + step.clean_per_output * output
    noise = step.noise_per_latent * latent + step.noise_per_output * output
    clean = clean.clamp(-step.clip, step.clip) if step.clip else clean
    return step.clean_share * clean + step.noise_share * noise


def log_density(step: Transition, mean: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Averaged over the elements: a sum over a million of them gives ratios of 0 or infinity."""
    squares = ((after.float() - mean) / step.deviation).square().mean()
    return -squares / 2 - math.log(step.deviation * math.sqrt(2 * math.pi))


def entropy(step: Transition) -> float:
    return math.log(step.deviation * math.sqrt(2 * math.pi * math.e))


class Rule:
    """A config's rule, for one kind of scheduler."""

    def __init__(self, config: NoiseConfig, scheduler: Any) -> None:
        kind, settings = type(scheduler).__name__, scheduler.config
        advice = 'set train.algorithm = "nft", which needs none'
        if kind == "FlowMatchEulerDiscreteScheduler" or settings.get("prediction_type") == "flow_prediction":
            rules = ["cps", "sde"]
        elif kind in _DDIM_FITS:
            rules = ["ddim"]
        else:
            raise ConfigError(f"its scheduler is a {kind}, which takes no stochastic steps: {advice}")
        if odd := next(filter(settings.get, ("thresholding", "invert_sigmas")), None):
            raise ConfigError(f"its scheduler sets {odd}, which stochastic steps cannot follow")
        self.name: str = rules[0] if config.rule == "auto" else config.rule
        if self.name not in rules:
            raise ConfigError(f"its scheduler is a {kind}, so explore.rule must be {' or '.join(rules)}")
        self.noise, self.window = config.noise or USUAL_NOISE[self.name], range(*config.window)

    def transition(self, scheduler: Any, index: int, skipped: int = 0) -> Transition | None:
        """None for a step that is to be the scheduler's own. Noise in the last would stay in the picture."""
        place = skipped + index  # in the schedule
        if index not in self.window or place >= len(scheduler.timesteps) - 1:
            return None
        if self.name == "ddim":
            step = self._ddim(scheduler, place)
        else:
            step = flow(self.name, self.noise, *scheduler.sigmas[place : place + 2].tolist())
        return step if step.deviation >= _LEAST_DEVIATION else None

    def _ddim(self, scheduler: Any, place: int) -> Transition:
        settings = scheduler.config
        if type(scheduler).__name__ == "DDIMScheduler":
            # It steps by an even stride, wherever the next timestep lies.
            stride = settings.num_train_timesteps // scheduler.num_inference_steps
            timestep = int(scheduler.timesteps[place]) - stride
            alpha = float(
                scheduler.alphas_cumprod[timestep] if timestep >= 0 else scheduler.final_alpha_cumprod
            )
            following = Level(math.sqrt(alpha), math.sqrt(1 - alpha))
        else:
            following = level_at(scheduler, place + 1)
        clip = settings.get("clip_sample_range", 0) if settings.get("clip_sample") else 0
        return ddim(self.noise, level_at(scheduler, place), following, settings.prediction_type, clip)
