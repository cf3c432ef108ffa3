"""Each rule against its published formula, in float64."""

import math

import diffusers
import pytest
import torch

from liveloop_core.config import NoiseConfig
from liveloop_core.errors import ConfigError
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
        (diffusers.EulerDiscreteScheduler(), "auto", "DDIM or a flow-matching"),
        (diffusers.DDIMScheduler(), "cps", "must be ddim"),
        (diffusers.DDIMScheduler(thresholding=True), "auto", "thresholding"),
    ],
)
def test_a_scheduler_that_no_rule_fits_is_named(scheduler, rule, words):
    with pytest.raises(ConfigError, match=words):
        Rule(NoiseConfig(rule=rule), scheduler)
