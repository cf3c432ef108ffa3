import json
import random

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from liveloop_cli.demos import routing, taste, warm_up
from liveloop_policies.diffusion.media import encode_mp4
from tests.diffusion.pipelines import build, played
from tests.processes import run


def test_held_out_messages_are_never_sent_as_traffic():
    chance = random.Random(0)
    traffic = {routing.random_ticket(chance).text for _ in range(20_000)}
    held_out = {ticket.text for ticket in routing.held_out_tickets()}
    shown = {message["content"] for message in routing.Ticket("", "").messages}
    assert len(held_out) == 75
    assert not held_out & (traffic | shown)


@pytest.mark.parametrize(
    ("answer", "reward"),
    [(" Billing\n", 1), ("to billing", 0.5), ("shipping", 0.1), ("billing, shipping", 0), ("", 0)],
)
def test_the_reward(answer, reward):
    assert routing.Ticket("text", "billing").reward(answer) == reward


def test_the_demo_runs_to_its_end(folder, tmp_path):
    """On a tiny model, which cannot learn the task. `scripts/demo` is the learning run."""
    result = run(
        "demo", "chat", "--json", "--model", folder, "--seconds", 2, cwd=tmp_path, TMPDIR=str(tmp_path)
    )
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout.splitlines()[-1])
    assert set(summary) == {"before", "after", "samples", "versions", "seconds"}
    assert summary["samples"] > 0
    assert not list(tmp_path.glob("*liveloop*"))


@pytest.mark.long
def test_the_cartpole_demo_learns(tmp_path):
    """With no limit of time, it ends once it balances the pole or has used its steps."""
    done = run("demo", "cartpole", "--json", "--seconds", "inf", cwd=tmp_path, TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["before"] < 50 and result["after"] > 300 and result["samples"] <= 100_000
    assert f"version {result['versions']} is being served" in done.stderr


@pytest.mark.long
def test_the_video_demo_runs_to_its_end(tmp_path):
    """On random toys, and for a moment. `scripts/demo video` is the learning run."""
    for kind in ("flux", "wan"):
        build(kind, tmp_path / f"toy-{kind}")
    done = run("demo", "video", "--json", "--seconds", 5, "--dir", tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["samples"] > 0 and result["stages"].keys() == {"still", "motion"}
    assert result["stages"]["motion"].keys() >= {"alone", "gain", "grad_norm_min", "ratio_min", "ratio_max"}
    rewards = {name: result[name] for name in ("before", "after")}
    rewards |= {name: stage["alone"] for name, stage in result["stages"].items()}
    for name, reward in rewards.items():
        assert reward == pytest.approx((result["redness"][name] + result["drift"][name]) / 2, abs=2e-3)
    assert len(played((tmp_path / "demo-clips" / "after-0.mp4").read_bytes())) == 5
    with Image.open(tmp_path / "demo-clips" / "last-frames.png") as sheet:
        assert sheet.width > 8 * 64 and sheet.height > 4 * 64


@pytest.mark.parametrize("colour", [(200, 50, 50), (50, 125, 200)])
@pytest.mark.parametrize(
    ("speed", "light", "drift"), [(0.5, 40, 0.5), (-0.75, 40, -0.75), (0, 40, 0), (2, 40, 1), (1, 2, 0)]
)
def test_colour_and_motion_are_scored_apart(colour, speed, light, drift):
    columns = np.arange(16) - speed * np.arange(5)[:, None]
    pixels = np.full((5, 16, 16, 3), colour) - light * np.cos(2 * np.pi * columns / 16)[:, None, :, None]
    score = taste.score([encode_mp4(pixels.round().astype(np.uint8), 5)])
    assert score.drift == pytest.approx(drift, abs=0.03)
    assert score.redness == pytest.approx(np.dot(colour, (1, -0.5, -0.5)) / 255, abs=0.02)


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_the_warm_up_saves_a_pipeline_whose_latents_mean_what_it_teaches(kind, tmp_path, monkeypatch):
    fit, losses = warm_up._fit, []

    def fit_briefly(model, loss, steps, rate):
        fit(model, lambda: losses.append(loss()) or losses[-1], 12, rate)

    monkeypatch.setattr(warm_up, "_fit", fit_briefly)
    warm_up.build(kind, tmp_path / "toy", 0, ["a wall"])
    assert losses[-1] < losses[0] and (tmp_path / "toy" / "model_index.json").exists()

    loader = {"flux": diffusers.AutoencoderKL, "wan": diffusers.AutoencoderKLWan}[kind]
    vae = loader.from_pretrained(tmp_path / "toy" / "vae").requires_grad_(False)
    colours = torch.linspace(-0.5, 0.5, 12).view(4, 3)
    latents = warm_up._flat(colours) if kind == "flux" else warm_up._clips(colours)
    pixels = vae.decode(latents * warm_up._DEVIATION).sample
    added = pixels.flatten(2).mean(2) - colours  # by the light, which is white
    assert added.std(1).max() < 0.002 and added.abs().max() < 0.05
    if kind == "wan":
        a, b, c, d = latents[:, 3, 1, 0].T  # the light along a row of each last frame
        speeds = torch.atan2(c + d - a - b, b + c - a - d) / (np.pi / 2)
        clips = (127.5 * (pixels + 1)).round().permute(0, 2, 3, 4, 1).byte().numpy()
        assert [taste.drift(clip) for clip in clips] == pytest.approx(speeds.tolist(), abs=0.1)
