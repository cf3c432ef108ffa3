"""`up`: Redis, one server and the trainer on this machine."""

import fcntl
import os
import sys
import threading
from argparse import Namespace
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from liveloop_cli import startup
from liveloop_cli.embedded_redis import EmbeddedRedis
from liveloop_cli.main import REFUSED
from liveloop_cli.sharing import SERVER_ADDRESS, is_listening
from liveloop_cli.supervisor import Child, Supervisor
from liveloop_core.errors import ConfigError
from liveloop_core.redis.connection import connect, require_reachable
from liveloop_core.redis.errors import RedisError
from liveloop_core.versions.ownership import note_redis_folder, require_no_other_redis_folder
from liveloop_core.versions.store import Store
from liveloop_server.access import Access
from liveloop_server.tls import Tls
from liveloop_trainer.trackers.packages import chosen_trackers

_POLL_SECONDS = 0.1
_FIRST_TRIES = 3


def up(arguments: Namespace) -> None:
    stop = startup.Stop()
    config = startup.read_config(arguments)
    chosen_trackers(config.report_to, arguments.report_to)  # before a server loads its models in vain
    access = Access.from_environment()
    access.require_safe(arguments.host)
    Tls.checked(arguments.tls_cert, arguments.tls_key)
    with ExitStack() as stack:
        # The daemons' ports stay claimed until Redis has its own, or it might be given one of them.
        claims = stack.enter_context(ExitStack())
        # Chosen here, so that a restarted server comes back on the same ports.
        port, grpc_port = (
            claim.getsockname()[1] for claim in claims.enter_context(startup.claim_ports(arguments))
        )
        reports = _metrics_flags(arguments, access, claims)
        reports += [f"--report-to={name}" for name in arguments.report_to]
        folder = startup.state_folder(arguments)
        inherited = _lock(folder, stack)
        url = startup.given_redis_url(arguments)
        store = Store(startup.store_location(arguments))
        if not url:
            with suppress(OSError):  # a store that fails is reported by whoever needs it
                for name in config.policies:
                    require_no_other_redis_folder(store, name, folder / "redis")
        embedded = None if url else EmbeddedRedis(folder / "redis")
        stop.defer()
        supervisor = stack.enter_context(Supervisor(inherited))
        if embedded:
            redis = supervisor.start(
                Child(
                    "Redis",
                    embedded.command,
                    folder=embedded.folder,
                    stops_last=True,
                    prepare=embedded.remove_leftovers,
                )
            )
            _wait_for_redis(redis, embedded, stop)
            stack.callback(_publish_url(folder, url := embedded.url).unlink, missing_ok=True)
        claims.close()
        listening = ["--host", arguments.host, "--port", str(port), "--grpc-port", str(grpc_port)]
        environment = _environment(url) | {SERVER_ADDRESS: f"{arguments.host}:{port}"}
        daemons = [
            supervisor.start(Child("server", _command("serve", arguments) + listening, environment)),
            supervisor.start(Child("trainer", _command("train", arguments) + reports, environment)),
        ]
        has_served = False
        while not stop.wait(_POLL_SECONDS):
            supervisor.revive()
            if not has_served and is_listening(arguments.host, port):
                has_served = True
                if embedded:  # only now, as the server has not been refused the store
                    with suppress(OSError):
                        for name in config.policies:
                            note_redis_folder(store, name, embedded.folder)
            for daemon in daemons:
                # A fault at the start is the user's to mend. Later, serving goes on and restarts are tried.
                if daemon.exits == [REFUSED] or (len(daemon.exits) >= _FIRST_TRIES and not has_served):
                    raise ConfigError(f"the {daemon.name} could not start, for the reason above")


def _metrics_flags(arguments: Namespace, access: Access, claims: ExitStack) -> list[str]:
    if arguments.metrics_port is None:
        return []
    host = arguments.metrics_host
    access.require_safe(host)
    claim = claims.enter_context(startup.claim_port(host, arguments.metrics_port, "--metrics-port"))
    return [f"--metrics-host={host}", f"--metrics-port={claim.getsockname()[1]}"]


def _lock(folder: Path, stack: ExitStack) -> IO[bytes]:
    own, inherited = (
        stack.enter_context((folder / name).open("wb")) for name in ("up.lock", "children.lock")
    )
    try:
        fcntl.flock(own, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"another `liveloop up` runs in {folder}: stop it, or give another --dir") from None
    # After a `kill -9` the last run's children may linger, and two Redis servers must not share a file.
    fcntl.flock(inherited, fcntl.LOCK_EX)
    return inherited


def _wait_for_redis(child: Child, embedded: EmbeddedRedis, stop: threading.Event) -> None:
    with connect(embedded.url) as client:
        while not stop.is_set():
            with suppress(RedisError):
                require_reachable(client)
                return
            if child.exit_status is not None:
                raise ConfigError(f"Redis could not start: see {embedded.folder / 'redis.log'}")
            stop.wait(_POLL_SECONDS / 4)


def _publish_url(folder: Path, url: str) -> Path:
    """For further `serve` and `train` commands that are given the same folder."""
    path = folder / startup.REDIS_URL_FILE
    path.touch(0o600)
    path.write_text(url, "utf-8")
    return path


def _command(name: str, arguments: Namespace) -> list[str]:
    source = str(arguments.config.absolute()) if arguments.config else f"--model={arguments.model}"
    places = [f"--dir={startup.state_folder(arguments)}", f"--store={startup.store_location(arguments)}"]
    flags = [f"--log-format={arguments.log_format}"]
    if arguments.tls_cert:
        flags += [f"--tls-cert={arguments.tls_cert}", f"--tls-key={arguments.tls_key}"]
    flags += arguments.vllm_flags.for_daemons
    return [sys.executable, "-P", "-m", "liveloop_cli", name, source, *places, *flags]


def _environment(redis_url: str | None) -> dict[str, str]:
    """The URL holds a password, so it stays off the command line. Each daemon gets half of the cores."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return {"OMP_NUM_THREADS": str(max(1, cores // 2)), **os.environ, "LIVELOOP_REDIS_URL": redis_url or ""}
