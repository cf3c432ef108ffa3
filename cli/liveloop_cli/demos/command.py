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

from liveloop import Client, LiveloopError
from liveloop_cli.demos import chat
from liveloop_cli.embedded_redis import free_port
from liveloop_core.errors import ConfigError


def demo(arguments: Namespace) -> None:
    started = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with ExitStack() as stack:
        folder = arguments.dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="liveloop-")))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "demo.toml").write_text(
            chat.config(arguments.model, arguments.engine, arguments.seed), "utf-8"
        )
        print("Starting Redis, a server and the trainer. The first run downloads the model.", flush=True)
        url, key = stack.enter_context(_running(folder))
        session = chat.ChatDemo(url, key, arguments.seed, arguments.shuffle_rewards)
        result = asyncio.run(session.run(arguments.seconds))
    result["seconds"] = round(time.monotonic() - started, 1)
    print(
        f"Held-out accuracy went from {result['before']:.0%} to {result['after']:.0%}, "
        f"with {result['samples']} answers and {result['versions']} versions, in {result['seconds']:.0f} s."
    )
    if arguments.json:
        print(json.dumps(result))


@contextmanager
def _running(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields the server's URL and key. It has a Redis of its own, whatever the environment names."""
    port, key, log = free_port(), secrets.token_hex(16), folder / "up.log"
    url = f"http://127.0.0.1:{port}"
    environment = os.environ | {"LIVELOOP_API_KEY": key, "LIVELOOP_ADMIN_KEY": key, "LIVELOOP_REDIS_URL": ""}
    command = [sys.executable, "-P", "-m", "liveloop_cli", "up", str(folder.absolute() / "demo.toml")]
    command += [f"--dir={folder}", f"--port={port}", "--grpc-port=0"]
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
        return all(policy["replicas"] for policy in client.policies())
    return False
