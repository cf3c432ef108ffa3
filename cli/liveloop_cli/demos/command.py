"""`demo`: `up`, plus simulated users."""

import json
import sys
import time
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from liveloop_cli.demos import chat
from liveloop_cli.rehearse.rehearsal import run_rehearsal
from liveloop_cli.rehearse.settings import rehearsal_config
from liveloop_cli.sandbox import config_place, running
from liveloop_core.errors import ConfigError


def demo(arguments: Namespace) -> None:
    started = time.monotonic()
    if arguments.name != "chat" and (arguments.model or arguments.engine != "auto"):
        raise ConfigError("--model and --engine are for the chat demo")
    if arguments.name != "video" and arguments.out:
        raise ConfigError("--out is for the video demo")
    if not 0 <= arguments.seed < 2**63:
        raise ConfigError("--seed must be from 0 to 2**63 - 1")
    run = {"chat": _chat, "cartpole": _cartpole, "video": _video}[arguments.name]
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        with config_place(arguments.dir, "demo.toml") as place:
            result = run(arguments, place)
        result["seconds"] = round(time.monotonic() - started, 1)
        print(f"That took {result['versions']} versions and {result['seconds']:.0f} s.")
    if arguments.json:
        print(json.dumps(result))


def _chat(arguments: Namespace, place: Path) -> dict[str, Any]:
    plan = chat.plan(arguments.model, arguments.engine, arguments.seed, arguments.shuffle_rewards)
    print("Starting Redis, a server and the trainer. The first run downloads the model.", flush=True)
    with running(place, rehearsal_config(plan.name, plan.policy)) as sandbox:
        result = run_rehearsal(sandbox, plan, 420 if arguments.seconds is None else arguments.seconds)
    print(f"\n{result.describe()}")
    figures = result.as_json() | {"samples": result.curve[-1].answers}
    return {key: figures[key] for key in ("before", "after", "samples", "versions")}


def _cartpole(arguments: Namespace, place: Path) -> dict[str, Any]:
    from liveloop_cli.demos import cartpole

    print("Starting Redis, a server and the trainer.", flush=True)
    with running(place, cartpole.config(arguments.seed)) as sandbox:
        client = sandbox.client(grpc=True, timeout=30)
        session = cartpole.CartPoleDemo(client, arguments.seed, arguments.shuffle_rewards)
        result = session.run(100 if arguments.seconds is None else arguments.seconds)
    summary = "The mean return of new episodes went from {before:.0f} to {after:.0f}, with {samples} steps."
    print(summary.format_map(result))
    return result


def _video(arguments: Namespace, place: Path) -> dict[str, Any]:
    from liveloop_cli.demos import video

    out = arguments.out or Path("demo-clips")
    out.mkdir(parents=True, exist_ok=True)
    print("Building a Flux and a Wan from the real classes. They are toys, of 16 by 16 pixels.")
    print("Flux paints a colour, and Wan moves a light across it. Users like red, and a move to the right.")
    print("The warm-up takes about half a minute.", flush=True)
    config = video.build_toys(place.parent, arguments.seed)
    print("Starting Redis, a server and the trainer.", flush=True)
    with running(place, config) as sandbox:
        session = video.VideoDemo(sandbox.client(timeout=60), arguments.seed, arguments.shuffle_rewards, out)
        result = session.run(300 if arguments.seconds is None else arguments.seconds)
    summary = "The reward of held-out clips went from {before:.2f} to {after:.2f}, with {samples} clips."
    print(summary.format_map(result))
    return result
