"""`demo`: `up`, plus simulated users."""

import asyncio
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from liveloop import Client, LiveloopError
from liveloop_cli.demos import chat
from liveloop_cli.embedded_redis import free_port
from liveloop_core.errors import ConfigError


def demo(arguments: Namespace) -> None:
    started = time.monotonic()
    if arguments.name != "chat" and (arguments.model or arguments.engine != "auto"):
        raise ConfigError("--model and --engine are for the chat demo")
    if arguments.name != "video" and arguments.out:
        raise ConfigError("--out is for the video demo")
    if not 0 <= arguments.seed < 2**63:
        raise ConfigError("--seed must be from 0 to 2**63 - 1")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with ExitStack() as stack:
        folder = arguments.dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="liveloop-")))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        run = {"chat": _chat, "cartpole": _cartpole, "video": _video}[arguments.name]
        result, summary = run(arguments, folder)
    result["seconds"] = round(time.monotonic() - started, 1)
    print(f"{summary.format_map(result)} and {result['versions']} versions, in {result['seconds']:.0f} s.")
    if arguments.json:
        print(json.dumps(result))


def _chat(arguments: Namespace, folder: Path) -> tuple[dict[str, Any], str]:
    print("Starting Redis, a server and the trainer. The first run downloads the model.", flush=True)
    with _running(folder, chat.config(arguments.model, arguments.engine, arguments.seed)) as (url, key):
        session = chat.ChatDemo(url, key, arguments.seed, arguments.shuffle_rewards)
        result = asyncio.run(session.run(420 if arguments.seconds is None else arguments.seconds))
    return result, "Held-out accuracy went from {before:.0%} to {after:.0%}, with {samples} answers"


def _cartpole(arguments: Namespace, folder: Path) -> tuple[dict[str, Any], str]:
    from liveloop_cli.demos import cartpole

    print("Starting Redis, a server and the trainer.", flush=True)
    with _running(folder, cartpole.config(arguments.seed), grpc_port := free_port()) as (_, key):
        url = f"grpc://127.0.0.1:{grpc_port}"
        session = cartpole.CartPoleDemo(url, key, arguments.seed, arguments.shuffle_rewards)
        result = session.run(100 if arguments.seconds is None else arguments.seconds)
    return (
        result,
        "The mean return of new episodes went from {before:.0f} to {after:.0f}, with {samples} steps",
    )


def _video(arguments: Namespace, folder: Path) -> tuple[dict[str, Any], str]:
    from liveloop_cli.demos import video

    (out := arguments.out or Path("demo-clips")).mkdir(parents=True, exist_ok=True)
    print(
        "Building a Flux and a Wan from the real classes. They are toys: 16 by 16 pixels of one flat colour."
    )
    print("Their warm-up takes about a minute.", flush=True)
    config = video.build_toys(folder, arguments.seed)
    print("Starting Redis, a server and the trainer.", flush=True)
    with _running(folder, config) as (url, key):
        session = video.VideoDemo(url, key, arguments.seed, arguments.shuffle_rewards, out)
        result = session.run(300 if arguments.seconds is None else arguments.seconds)
    return result, "The redness of held-out clips went from {before:.2f} to {after:.2f}, with {samples} clips"


@contextmanager
def _running(folder: Path, config: str, grpc_port: int = 0) -> Iterator[tuple[str, str]]:
    """Yields the server's URL and key. It has a Redis of its own, whatever the environment names."""
    (folder / "demo.toml").write_text(config, "utf-8")
    while (port := free_port()) == grpc_port:
        pass
    key, log = secrets.token_hex(16), folder / "up.log"
    url = f"http://127.0.0.1:{port}"
    environment = os.environ | {"LIVELOOP_API_KEY": key, "LIVELOOP_ADMIN_KEY": key, "LIVELOOP_REDIS_URL": ""}
    command = [sys.executable, "-P", "-m", "liveloop_cli", "up", str(folder.absolute() / "demo.toml")]
    command += [f"--dir={folder}", f"--port={port}", f"--grpc-port={grpc_port}"]
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment) as up,
    ):
        try:
            with Client(url, admin_key=key) as client:
                while not _is_ready(client):
                    if up.poll() is not None:
                        raise ConfigError(
                            f"the demo could not start:\n{log.read_text(errors='replace')[-2000:]}"
                        )
                    time.sleep(0.2)
            yield url, key
        finally:
            up.terminate()


def _is_ready(client: Client) -> bool:
    with suppress(LiveloopError):
        return all(policy["replicas"] and policy["trainer_running"] for policy in client.policies())
    return False
