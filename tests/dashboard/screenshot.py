"""The README's picture: `liveloop up` learns CartPole through canaries, and is caught during one."""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import gymnasium
from PIL import Image

from liveloop.gym import drive
from liveloop_cli.sandbox import running
from tests.dashboard.browsing import chromium, press

CONFIG = """
[policies.pole]
kind = "control"
env = "CartPole-v1"
train.target_kl = 0.003 # small steps, as the trainer runs ahead of what is served

[policies.pole.release]
mode = "canary"
canary = { share = 0.4, margin = 5, min_units = 10 }
holdback = { share = 0.1, margin = 5 }
"""
WORTH_SHOWING = 60  # the live version's return


def is_telling(status):
    """Some versions have been promoted, and the evidence on the next is half way in."""
    reward = status["trial"]["metrics"]["reward"] if status["trial"] else {}
    return (
        reward.get("low") is not None
        and reward["live"] > WORTH_SHOWING
        and reward["high"] > -2 * reward["low"]
    )


def photograph(url, key, path):
    """Says whether the canary was still running."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 900}, device_scale_factor=1.5)
        page.goto(url)
        page.get_by_label("Admin key").fill(key)
        press(page, "Open")
        page.locator("#reward .chart").wait_for()
        page.mouse.move(0, 0)
        box = page.locator("#updates").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1280, "height": box["y"] + box["height"] + 15}
        page.screenshot(path=path, clip=clip, full_page=True)
        Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
        return page.locator("#trial .interval").count() > 0


def main(path):
    with (
        tempfile.TemporaryDirectory() as folder,
        running(Path(folder) / "liveloop.toml", CONFIG) as sandbox,
        sandbox.client() as client,
        closing(gymnasium.make_vec("CartPole-v1", 16)) as envs,
        closing(drive(client, "pole", envs, steps=1_000_000, seed=0)) as episodes,
    ):
        look_at = 0
        for _ in episodes:
            if time.monotonic() > look_at:
                look_at = time.monotonic() + 0.5
                if is_telling(client.status("pole")) and photograph(sandbox.url, sandbox.key, path):
                    return
    sys.exit("the run ended with no canary worth showing")


if __name__ == "__main__":
    main(sys.argv[1])
