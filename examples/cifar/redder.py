"""Teach google/ddpm-cifar10-32 to paint redder pictures, by asking it for pictures.

    liveloop up examples/cifar/liveloop.toml
    python examples/cifar/redder.py

The config's reward function grades them. This writes pictures from the same seeds before and after.
"""

import argparse
import base64
import time
from pathlib import Path

import numpy as np
from PIL import Image

from liveloop import Client
from liveloop.image_rewards import frames, redness

POLICY, GROUP, ROW = "cifar", 8, 16


def held_out(client: Client, version: int) -> list[dict[str, object]]:
    """With capture off these are never trained on."""
    options = {"n": ROW, "metadata": {"capture": False}}
    made = (client.generate_images(f"{POLICY}@{version}", seed=seed, **options) for seed in (0, ROW))
    return [{"media": base64.b64encode(png), "media_type": "image/png"} for own in made for png in own.images]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("cifar.png"))
    arguments = parser.parse_args()
    with Client() as client:
        before = held_out(client, 0)
        for request in range(1, arguments.requests + 1):
            client.generate_images(POLICY, n=GROUP, seed=1000 * request)
            ahead = GROUP if request < arguments.requests else 0
            while (status := client.status(POLICY))["inferences"]["waiting"] > ahead:
                time.sleep(0.5)
            print(f"request {request}: {status['diagnosis']}", flush=True)
        after = held_out(client, status["latest_version"])
    scores = np.array([[redness(answer) for answer in own] for own in (before, after)])
    gains = scores[1] - scores[0]
    margin = 2 * gains.std(ddof=1) / len(gains) ** 0.5
    first, last = scores.mean(1)
    print(f"Redness went from {first:.2f} to {last:.2f}: {gains.mean():+.2f} ± {margin:.2f}.")
    rows = [np.hstack([frames(answer)[0] for answer in own[:ROW]]) for own in (before, after)]
    Image.fromarray(np.vstack(rows).repeat(2, 0).repeat(2, 1)).save(arguments.out)


if __name__ == "__main__":
    main()
