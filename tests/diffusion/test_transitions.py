"""Each rule against its published formula, in float64."""

import math

import diffusers
import pytest
import torch

from liveloop_core.config import NoiseConfig
from liveloop_core.errors import ConfigError
from liveloop_policies.diffusion.arguments import Unreplayable
from liveloop_policies.diffusion.levels import meaning_at
from liveloop_policies.diffusion.transitions import Rule, entropy, flow, log_density, mean_after


@pytest.fixture
def latents():
    return torch.randn(3, 1, 4, 6, 6, dtype=torch.float64)


@pytest.mark.parametrize("rule", ["sde", "cps"])
def test_flow_rules(rule, latents):
    x, v, z = latents
    for _ in range(50):
        after, sigma = sorted((0.05 + 0.9 * torch.rand(2)).tolist())
        eta, h = 0.1 + 0.9 * torch.rand(()).item(), sigma - after
        clean, noise = x - sigma * v, x + (1 - sigma) * v
        if rule == "sde":
            g = eta * math.sqrt(sigma / (1 - sigma))
            mean, deviation = x - h * (v + g**2 * noise / (2 * sigma)), g * math.sqrt(h)
        else:
            mean = (1 - after) * clean + after * math.cos(eta * math.pi / 2) * noise
            deviation = after * math.sin(eta * math.pi / 2)
        step, normal = flow(rule, eta, sigma, after), torch.distributions.Normal(mean, deviation)
        torch.testing.assert_close(mean_after(step, x, v), mean.float())
        sample = mean + deviation * z
        assert log_density(step, mean, sample).item() == pytest.approx(
            normal.log_prob(sample).mean().item(), abs=1e-4
        )
        assert entropy(step) == pytest.approx(normal.entropy().mean().item())


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("predicts", ["epsilon", "sample", "v_prediction"])
def test_ddim_is_the_schedulers_own_step(predicts, clip, latents):
    x, v, z = latents
    scheduler = diffusers.DDIMScheduler(prediction_type=predicts, clip_sample=clip)
    scheduler.set_timesteps(10)
    rule = Rule(NoiseConfig(noise=0.6, window=[0, 10]), scheduler)
    for index, timestep in enumerate(scheduler.timesteps[:8]):
        step = rule.transition(scheduler, index)
        expected = scheduler.step(v, timestep, x, eta=0.6, variance_noise=z).prev_sample
        torch.testing.assert_close(
            mean_after(step, x, v) + step.deviation * z, expected, atol=1e-4, rtol=1e-5
        )
    assert [rule.transition(scheduler, index) for index in (8, 9)] == [
        None,
        None,
    ]  # almost no noise, and none


@pytest.mark.parametrize("predicts", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("kind", ["EulerAncestralDiscrete", "DDPM"])
def test_ddim_with_all_its_noise_is_the_ancestral_step(kind, predicts, latents):
    x, v, _ = latents.float()
    settings = {"clip_sample": False} if kind == "DDPM" else {}
    scheduler = getattr(diffusers, f"{kind}Scheduler")(prediction_type=predicts, **settings)
    scheduler.set_timesteps(10)
    rule = Rule(NoiseConfig(window=[0, 10]), scheduler)
    z = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    for index, timestep in enumerate(scheduler.timesteps[:8]):
        step = rule.transition(scheduler, index)
        expected = scheduler.step(v, timestep, x, generator=torch.Generator().manual_seed(0)).prev_sample
        found = mean_after(step, x, v) + step.deviation * z
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


_SOLVERS = ["EulerDiscrete", "HeunDiscrete", "KDPM2Discrete", "DPMSolverMultistep", "UniPCMultistep"]
_RANDOM = ["EulerAncestralDiscrete", "KDPM2AncestralDiscrete", "LCM", "TCD"]
_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in (*_SOLVERS, *_RANDOM, "DEISMultistep", "DPMSolverSinglestep")),
        *((kind, {"prediction_type": "v_prediction"}) for kind in (*_SOLVERS, "LCM")),
        *((kind, {}) for kind in ("EDMEuler", "EDMDPMSolverMultistep", "FlowMatchHeunDiscrete")),
        ("EulerDiscrete", {"use_karras_sigmas": True}),
        ("DPMSolverMultistep", {"use_karras_sigmas": True}),
        ("DPMSolverMultistep", _FLOW),
        ("UniPCMultistep", _FLOW),
        ("FlowMatchEulerDiscrete", {"shift": 3.0}),
        ("PNDM", {"skip_prk_steps": True}),
        ("DDIM", {"clip_sample": False, "prediction_type": "sample"}),
    ],
)
def test_each_schedulers_levels_are_those_that_its_own_steps_pass_through(kind, settings):
    """With a denoiser that knows the picture, a solver keeps the same noise, and a sampler keeps its size."""
    scheduler = getattr(diffusers, f"{kind}Scheduler")(**settings)
    scheduler.set_timesteps(8)
    chance = torch.Generator().manual_seed(0)
    clean, noise = torch.randn(2, 1, 4, 32, 32, generator=chance)
    first = meaning_at(scheduler, 0)
    determinant = (
        first.clean_per_latent * first.noise_per_output - first.clean_per_output * first.noise_per_latent
    )
    latent = (first.noise_per_output * clean - first.clean_per_output * noise) / determinant
    for place, timestep in enumerate(scheduler.timesteps):
        level = meaning_at(scheduler, place)
        output = (clean - level.clean_per_latent * latent) / level.clean_per_output
        found = level.noise_per_latent * latent + level.noise_per_output * output
        if kind in _RANDOM:
            assert found.std().item() == pytest.approx(1, abs=0.06)
        elif level.sigma > 0.02:  # below it, rounding swamps the noise
            torch.testing.assert_close(found, noise, atol=0.02, rtol=0)
        options = {"generator": chance} if kind in _RANDOM else {}
        latent = scheduler.step(output, timestep, latent, **options)[0]
    assert (latent - clean).std() < 0.05


@pytest.mark.parametrize("kind", ["IPNDM", "CMStochasticIterative"])
def test_levels_that_are_not_known_are_not_guessed(kind):
    scheduler = getattr(diffusers, f"{kind}Scheduler")()
    scheduler.set_timesteps(4)
    with pytest.raises(Unreplayable):
        meaning_at(scheduler, 0)


def test_a_first_sigma_just_under_one_gives_a_usual_deviation():
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    scheduler.set_timesteps(10)
    assert 0.999 < scheduler.sigmas[0] < 1
    assert Rule(NoiseConfig(rule="sde"), scheduler).transition(scheduler, 0).deviation == pytest.approx(
        0.7, 0.01
    )


@pytest.mark.parametrize(
    ("scheduler", "rule", "words"),
    [
        (diffusers.PNDMScheduler(), "auto", "takes no stochastic steps"),
        (diffusers.DDIMScheduler(), "cps", "must be ddim"),
        (diffusers.DDIMScheduler(thresholding=True), "auto", "thresholding"),
    ],
)
def test_a_scheduler_that_no_rule_fits_is_named(scheduler, rule, words):
    with pytest.raises(ConfigError, match=words):
        Rule(NoiseConfig(rule=rule), scheduler)
