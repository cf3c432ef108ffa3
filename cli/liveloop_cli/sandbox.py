"""A `liveloop up` for simulated users, with a Redis, a store, ports and keys that are its own."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from liveloop import Client, LiveloopError
from liveloop_cli.embedded_redis import free_port
from liveloop_core.errors import ConfigError
from liveloop_core.redaction import conceal

MOST_FAILURES = 3  # of the trainer, before it is given up on
_STATE = ("up.lock", "redis", "store", "spool.sqlite")  # what the daemons leave in a state folder
_LOG = "up.log"
_LOG_TAIL = 2000  # characters


@dataclass(frozen=True)
class Sandbox:
    url: str
    grpc_url: str
    key: str
    log: Path

    def client(self, *, grpc: bool = False, timeout: float = 600.0) -> Client:
        url = self.grpc_url if grpc else self.url
        return Client(url, api_key=self.key, admin_key=self.key, reward_key=self.key, timeout=timeout)

    def trainer_restarts(self) -> int:
        """From the log, as a trainer may be back before the status shows that it was gone."""
        return self.log.read_bytes().count(b"up: the trainer ended with status")

    def log_tail(self) -> str:
        return self.log.read_text("utf-8", errors="replace")[-_LOG_TAIL:]


@contextmanager
def config_place(folder: Path | None, name: str) -> Iterator[Path]:
    """Where the config goes, in `folder` or a temporary one. The state will lie beside it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="liveloop-") as temporary:
            yield Path(temporary) / name
        return
    is_ours = (folder / name).exists() and (folder / _LOG).exists()
    if not is_ours and any((folder / part).exists() for part in (name, _LOG, *_STATE)):
        raise ConfigError(
            f"{folder} holds the state or the config of another liveloop, which must stay as it is: "
            "give --dir a new folder"
        )
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    yield folder.absolute() / name


@contextmanager
def running(place: Path, config: str) -> Iterator[Sandbox]:
    """Yields once the server and the trainer are ready."""
    place.write_text(config, "utf-8")
    port = grpc_port = free_port()
    while grpc_port == port:
        grpc_port = free_port()
    sandbox = Sandbox(
        url=f"http://127.0.0.1:{port}",
        grpc_url=f"grpc://127.0.0.1:{grpc_port}",
        key=secrets.token_hex(16),
        log=place.with_name(_LOG),
    )
    conceal(sandbox.key)
    command = [sys.executable, "-P", "-m", "liveloop_cli", "up", str(place)]
    command += [f"--dir={place.parent}", f"--port={port}", f"--grpc-port={grpc_port}"]
    with sandbox.log.open("wb") as output:
        up = subprocess.Popen(command, stdout=output, stderr=output, env=_environment(sandbox.key))
    try:
        _wait_until_ready(sandbox, up)
        yield sandbox
    except LiveloopError as error:
        if error.status is not None:
            raise
        raise LiveloopError(f"{error}. The log ends:\n{sandbox.log_tail()}") from None
    finally:
        up.terminate()
        up.wait()  # before its folder is removed


def _environment(key: str) -> dict[str, str]:
    """Whichever Redis and keys the environment names are the real site's."""
    own = {"LIVELOOP_API_KEY": key, "LIVELOOP_ADMIN_KEY": key}
    return {**os.environ, **own, "LIVELOOP_REWARD_KEY": "", "LIVELOOP_REDIS_URL": ""}


def _wait_until_ready(sandbox: Sandbox, up: subprocess.Popen[bytes]) -> None:
    with sandbox.client() as client:
        while up.poll() is None and sandbox.trainer_restarts() < MOST_FAILURES:
            with suppress(LiveloopError):
                if all(policy["replicas"] and policy["trainer_running"] for policy in client.policies()):
                    return
            time.sleep(0.2)
    raise ConfigError(f"`liveloop up` could not start:\n{sandbox.log_tail()}")
