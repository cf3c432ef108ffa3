"""How much redder `google/ddpm-cifar10-32` paints after noisy picks among four, through `liveloop up`.

A user picks the reddest of four pictures, or one time in five any of them. The version that is served is
scored on held-out seeds, with capture off. With `--against`, that checkout serves, with the settings of its
own `examples/cifar`, which were tuned for this model. Otherwise nothing is set but the number of steps.
"""

import argparse
import base64
import json
import os
import random
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.peers.servers import POLICY, as_toml, listening, temporary_folder
from liveloop import Client
from liveloop.image_rewards import frames

SHOWN = 4
CARELESS = 0.2
USERS = 100
HELD_OUT = 32
ROW = 16
DEFAULTS = {"kind": "diffusion", "model": "google/ddpm-cifar10-32", "steps": 10}

Pictures = NDArray[np.float64]  # picture, row, column, channel; from 0 to 1


def read(files: list[bytes]) -> Pictures:
    answers = ({"media": base64.b64encode(file), "media_type": "image/png"} for file in files)
    return np.concatenate([frames(answer) for answer in answers]) / 255


def redness(pictures: Pictures) -> NDArray[np.float64]:
    red, green, blue = pictures.mean((1, 2)).T
    return np.asarray(red - (green + blue) / 2)


def held_out(client: Client, version: int) -> Pictures:
    options: dict[str, Any] = {"n": ROW, "metadata": {"capture": False}}
    seeds = range(0, HELD_OUT, ROW)
    made = [client.generate_images(f"{POLICY}@{version}", seed=seed, **options) for seed in seeds]
    return read([file for own in made for file in own.images])


def figures(before: Pictures, after: Pictures) -> dict[str, float]:
    """Variety is how far pictures differ once each has lost its mean colour, so flat ones have none."""

    def variety(pictures: Pictures) -> float:
        return float((pictures - pictures.mean((1, 2), keepdims=True)).std(0).mean())

    gains = redness(after) - redness(before)
    shapes = zip(before.mean(-1), after.mean(-1), strict=True)
    return {
        "gain": gains.mean(),
        "margin": 2 * gains.std(ddof=1) / len(gains) ** 0.5,
        "variety": variety(after) / variety(before),
        "likeness": float(np.mean([np.corrcoef(old.ravel(), new.ravel())[0, 1] for old, new in shapes])),
    }


def stored_bytes(state: Path) -> dict[str, int]:
    """All that is kept because of the traffic. Redis's is its append-only log of every write."""

    def size(pattern: str) -> int:
        return sum(file.stat().st_size for file in state.glob(pattern) if file.is_file())

    return {
        "samples": size(f"store/{POLICY}/samples/**/*"),
        "archive": size(f"store/{POLICY}/archive*/**/*"),
        "redis": size("redis/**/*"),
    }


def settle(client: Client, most_waiting: int) -> dict[str, Any]:
    while (status := client.status(POLICY))["inferences"]["waiting"] > most_waiting:
        time.sleep(0.5)
    return status


def run(client: Client, arguments: argparse.Namespace, state: Path) -> None:
    chance = random.Random(arguments.seed)
    rows = [held_out(client, 0)]
    for picks in range(1, max(arguments.at) + 1):
        user = f"user-{chance.randrange(USERS)}"
        made = client.generate_images(POLICY, n=SHOWN, seed=chance.randrange(2**20, 2**31), user=user)
        is_careless = chance.random() < CARELESS or arguments.shuffle_rewards
        chosen = chance.randrange(SHOWN) if is_careless else int(redness(read(made.images)).argmax())
        client.pick(made.id, chosen)
        # Users wait for a full batch's update, so that the result does not depend on the machine.
        settle(client, client.status(POLICY)["backlog"]["batch_size"] - 1)
        if picks in arguments.at:
            version = settle(client, 0)["latest_version"]
            while client.status(POLICY)["version"] != version:
                time.sleep(0.5)
            rows.append(held_out(client, version))
            result = {"picks": picks, "version": version} | figures(rows[0], rows[-1])
            print(json.dumps(result | {"bytes": stored_bytes(state)}), flush=True)
    sheet = np.vstack([np.hstack(list(row[:ROW])) for row in rows]).repeat(2, 0).repeat(2, 1)
    Image.fromarray((sheet * 255).round().astype(np.uint8)).save(arguments.out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at", type=int, nargs="+", default=[32], help="picks after which it is scored")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--algorithm")
    parser.add_argument("--quick", action="store_true", help="the same updates, in more memory and less time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shuffle-rewards", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("picks.png"))
    arguments = parser.parse_args()

    table: dict[str, Any] = dict(DEFAULTS)
    if arguments.against:
        packages = arguments.against.absolute().glob("*/liveloop*/__init__.py")
        os.environ["PYTHONPATH"] = os.pathsep.join(str(package.parents[1]) for package in packages)
        example = tomllib.loads((arguments.against / "examples/cifar/liveloop.toml").read_text())
        for name in ("explore", "train"):
            table |= {f"{name}.{key}": own for key, own in example["policies"]["cifar"][name].items()}
    if arguments.algorithm:
        table["train.algorithm"] = arguments.algorithm
    if arguments.quick:
        table |= {"train.micro_batch_steps": 8, "train.gradient_checkpointing": False}
    table["train.seed"] = arguments.seed
    with temporary_folder() as folder:
        config = folder / "liveloop.toml"
        config.write_text(as_toml(table))
        up = [sys.executable, "-m", "liveloop_cli", "up", str(config), "--grpc-port=0", f"--dir={folder}"]
        with listening(up) as server, Client(server.url, timeout=900) as client:
            run(client, arguments, folder)


if __name__ == "__main__":
    main()
