"""The table in docs/diffusion.md: whether each tiny pipeline serves, is replayed, and learns through `up`.

One `liveloop up` serves each pipeline twice, with the default algorithm. Each request is for four pictures,
which are rewarded for their redness. The control gets the same four rewards in a random order. A gain is that
of the served version on held-out seeds, in standard deviations of the original's reward.
"""

import argparse
import base64
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peers.servers import listening, temporary_folder
from liveloop import Client
from liveloop.image_rewards import redness
from liveloop_cli.demos.warm_up import pass_channels_through
from liveloop_core.versions.store import Store
from tests.diffusion.pipelines import PROMPT, Rig, build, gap, stock, table
from tests.diffusion.tiny import TABLE

SHOWN = 4
BATCH = 16  # pictures, as by default
HELD_OUT = 32
PATIENCE = 600  # seconds, for an update
# These change what an update costs a tiny model, and not what it learns.
CHEAP = {"micro_batch_steps": 8, "gradient_checkpointing": False}


def make_fit_to_learn(pipeline: Any) -> None:
    pass_channels_through(pipeline.vae)  # a random one would hide what the latents do
    if hasattr(pipeline, "unet"):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            teach_to_denoise(pipeline)


def teach_to_denoise(pipeline: Any, steps: int = 200, rows: int = 16) -> None:
    """Latents that are plain noise, which is what a random flow model already makes.

    A random model of the noise takes none away. So its error is the same for every picture, and no picture
    could teach it more than another.
    """
    pipeline.vae.register_to_config(scaling_factor=1.0)
    with torch.no_grad():
        text, no_text, pooled, not_pooled = pipeline.encode_prompt(PROMPT)
    texts = torch.cat([text, no_text]).repeat(rows // 2, 1, 1)
    added = {
        "text_embeds": torch.cat([pooled, not_pooled]).repeat(rows // 2, 1),
        "time_ids": torch.tensor([16.0, 16, 0, 0, 16, 16]).repeat(rows, 1),
    }
    optimizer = torch.optim.Adam(pipeline.unet.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        timesteps = torch.randint(1000, (rows,))
        latents = torch.randn(rows, 4, 4, 4)
        best = latents * (1 - pipeline.scheduler.alphas_cumprod[timesteps]).sqrt().view(-1, 1, 1, 1)
        found = pipeline.unet(latents, timesteps, texts, added_cond_kwargs=added).sample
        optimizer.zero_grad()
        (found - best).square().mean().backward()
        optimizer.step()
        schedule.step()


def in_process(folder: Path, store: Store) -> dict[str, Any]:
    """Parity is of stochastic steps under a random adapter, from batches that differ on the two sides."""
    rig = Rig(folder, store, algorithm="nft")
    found: dict[str, Any] = {"is_stock": np.array_equal(rig.answer(0)[1], stock(folder, 0))}
    for dtype in ("float32", "bfloat16"):
        rig = Rig(folder, store, dtype=dtype, train=CHEAP)
        weights = rig.shaken()
        rig.scorer.load(weights)
        made = rig.answers([rig.run(seed, weights) for seed in range(SHOWN)])
        found[dtype] = gap(rig.scorer, [answer for answer, _ in made])
    return found


def policy_table(name: str, folder: Path, seed: int) -> str:
    settings = table(folder)
    settings["train"] = CHEAP | {"seed": seed}  # which names no algorithm
    lines = [f"[policies.{name}]"]
    for key, value in settings.items():
        own = value if isinstance(value, dict) else {"": value}
        lines += [f"{key}.{inner}".rstrip(".") + f" = {json.dumps(own[inner])}" for inner in own]
    return "\n".join(lines)


def ask(client: Client, model: str, count: int, **options: Any) -> tuple[str, list[float]]:
    """The request's id, and the redness of each choice."""
    if model.startswith("wan"):
        job = client.video(client.create_video(model, PROMPT, n=count, **options).id, wait=True)
        id, kind = job.id, "video/mp4"
        files = [client.video_content(id, index=index) for index in range(count)]
    else:
        made = client.generate_images(model, PROMPT, n=count, **options)
        id, kind, files = made.id, "image/png", made.images
    return id, [redness({"media": base64.b64encode(file), "media_type": kind}) for file in files]


def held_out(client: Client, policy: str) -> list[float]:
    made = (
        ask(client, policy, 16, seed=seed, metadata={"capture": False}) for seed in range(0, HELD_OUT, 16)
    )
    return [reward for _, rewards in made for reward in rewards]


def reward_a_batch(client: Client, policy: str, chance: random.Random) -> None:
    for _ in range(BATCH // SHOWN):
        user = f"user-{chance.randrange(100)}"
        id, rewards = ask(client, policy, SHOWN, seed=chance.randrange(2**20, 2**31), user=user)
        if policy.endswith("-shuffled"):
            chance.shuffle(rewards)
        for index, reward in enumerate(rewards):
            client.reward(id, reward, index=index)


def settle(client: Client, policy: str) -> None:
    """Wait until all is trained on and served, so that the result does not depend on the machine."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        status = client.status(policy)
        if not status["inferences"]["waiting"] and status["version"] == status["latest_version"]:
            return
        time.sleep(0.3)
    sys.exit(f"{policy} has not been trained in {PATIENCE} s: {status}")


def gains(client: Client, policies: list[str], rounds: int, seed: int) -> dict[str, float]:
    chance = random.Random(seed)
    before = {policy: held_out(client, policy) for policy in policies if not policy.endswith("-shuffled")}
    for _ in range(rounds):
        for policy in policies:
            reward_a_batch(client, policy, chance)
        for policy in policies:
            settle(client, policy)
    found = {}
    for policy in policies:
        first = before[policy.removesuffix("-shuffled")]
        found[policy] = float((np.mean(held_out(client, policy)) - np.mean(first)) / np.std(first, ddof=1))
        print(f"{policy} serves version {client.status(policy)['version']}", file=sys.stderr)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TABLE), default=list(TABLE))
    parser.add_argument("--rounds", type=int, default=6, help=f"of {BATCH // SHOWN} requests")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    with temporary_folder() as root:
        store = Store(str(root / "parity"))
        checks = {}
        tables = {}
        for kind in arguments.only:
            folder = build(kind, root / "models" / kind, make_fit_to_learn)
            checks[kind] = in_process(folder, store)
            for name in (kind, f"{kind}-shuffled"):
                tables[name] = policy_table(name, folder, arguments.seed)
        config = root / "liveloop.toml"
        config.write_text("\n\n".join(tables.values()))
        up = [sys.executable, "-m", "liveloop_cli", "up", str(config), "--grpc-port=0", f"--dir={root}"]
        with listening(up) as server, Client(server.url, timeout=PATIENCE) as client:
            gained = gains(client, list(tables), arguments.rounds, arguments.seed)

    print("| pipeline | serves the stock picture | parity, float32 | parity, bfloat16 | gain | shuffled |")
    print("|---|---|---|---|---|---|")
    for kind, own in checks.items():
        cells = [kind, "yes" if own["is_stock"] else "NO", f"{own['float32']:.0e}", f"{own['bfloat16']:.0e}"]
        cells += [f"{gained[name]:+.1f}" for name in (kind, f"{kind}-shuffled")]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
