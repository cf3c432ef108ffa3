"""What the daemons do before any slow import, so that a mistake is reported at once."""

import os
import re
import signal
import socket
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from liveloop_cli.vllm_flags.parser import VllmFlags
from liveloop_cli.vllm_flags.table import SERVED_NAMES
from liveloop_core.config import Config, ControlConfig, config_for_model, load_config
from liveloop_core.errors import BadVersion, ConfigError
from liveloop_core.redaction import conceal_credentials, conceal_environment

REDIS_URL_FILE = "redis.url"


def read_config(arguments: Namespace) -> Config:
    if arguments.config:
        config = load_config(arguments.config)
    else:
        config = _config_from_flags(arguments.model, arguments.vllm_flags)
    conceal_environment(config)
    return config


def _config_from_flags(model: str, flags: VllmFlags) -> Config:
    table: dict[str, Any] = {}
    for key, value in flags.settings.items():
        section, _, name = key.rpartition(".")
        place = table.setdefault(section, {}) if section else table
        place[name] = value
    names = table.pop(SERVED_NAMES, [])
    try:
        return config_for_model(model, table, names)
    except ConfigError as error:
        message = str(error)
        for key, flag in flags.spelled.items():  # the user has typed flags, and has seen no config
            message = re.sub(rf"(config: )?policies\.\S+?\.{re.escape(key)}\b", flag, message)
        raise ConfigError(message) from None


def require_losses(config: Config) -> None:
    """Load and try each `train.loss` as the trainer will, without waiting for its model."""
    for name, policy in config.policies.items():
        if not policy.train.loss:
            continue
        from liveloop_trainer.algorithms.user_loss import load_loss  # it imports torch

        try:
            load_loss(policy.train)
        except ConfigError as error:
            raise ConfigError(f"policies.{name}.{error}") from None


def require_stored_fit(config: Config, location: str) -> None:
    """Refuse settings that the stored versions override. The store's copy of them will do, with no Redis."""
    from liveloop_core.versions.adapter_settings import require_in_effect
    from liveloop_core.versions.store import Store
    from liveloop_core.versions.stored import stored_head

    store = Store(location)
    for name, policy in config.policies.items():
        with suppress(OSError, BadVersion):  # a store that fails is reported by whoever needs it
            head = stored_head(store, name) if policy.adapter_settings else None
            if head:
                require_in_effect(policy, head)
        if isinstance(policy, ControlConfig) and policy.has_own_network:
            from liveloop_cli.control_checks import require_unchanged

            try:
                require_unchanged(name, policy, store)
            except ConfigError as error:
                raise ConfigError(f"policies.{name}: {error}") from None


def state_folder(arguments: Namespace) -> Path:
    folder: Path = arguments.dir
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot use {folder} as the state folder: {error.strerror}") from None
    return folder.resolve()


def given_redis_url(arguments: Namespace) -> str | None:
    conceal_credentials(url := arguments.redis or os.environ.get("LIVELOOP_REDIS_URL", ""))
    return url or None


def redis_url(arguments: Namespace) -> str:
    if url := given_redis_url(arguments):
        return url
    try:
        url = (state_folder(arguments) / REDIS_URL_FILE).read_text("utf-8").strip()
    except FileNotFoundError:
        raise ConfigError(f"give --redis URL, as no `liveloop up` runs a Redis in {arguments.dir}") from None
    conceal_credentials(url)
    return url


def store_location(arguments: Namespace) -> str:
    if "://" in (arguments.store or ""):
        conceal_credentials(arguments.store)
    return str(arguments.store or state_folder(arguments) / "store")


@contextmanager
def claim_ports(arguments: Namespace) -> Iterator[tuple[socket.socket, socket.socket]]:
    """REST's and gRPC's."""
    with (
        claim_port(arguments.host, arguments.port) as rest,
        claim_port(arguments.host, arguments.grpc_port, "--grpc-port") as grpc,
    ):
        yield rest, grpc


def claim_port(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Bound but not listening, so that callers are refused, not left hanging, while the models load."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    )
    with suppress(OSError):
        listener.bind((host, port))
        return listener
    # A last run's closed connections may linger. Not at first, as this lets another server bind the port too.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}; see {flag}") from None
    return listener


def listen(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # or closed connections block a restart
    try:
        listener.listen()
    except OSError as error:
        raise ConfigError(f"cannot listen on port {listener.getsockname()[1]}: {error.strerror}") from None


def server_url(host: str, port: int, has_tls: bool = False) -> str:
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


class Stop(threading.Event):
    """Set by SIGTERM or SIGINT. Before `defer` there is nothing to finish, so they end the process."""

    def __init__(self) -> None:
        super().__init__()
        self._is_deferred = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def defer(self) -> None:
        self._is_deferred = True

    def _handle(self, *_: object) -> None:
        if not self._is_deferred:
            os._exit(0)
        # From another thread, since the interrupted one may hold the event's lock.
        threading.Thread(target=self.set).start()
