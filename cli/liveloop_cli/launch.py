"""What `serve` knows of how it was started, for the cures in its diagnosis."""

import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from liveloop_cli import startup
from liveloop_cli.sharing import SERVER_ADDRESS
from liveloop_core.config import Config
from liveloop_core.monitoring.settings import dotted, spell_key, spell_value
from liveloop_core.redaction import redact
from liveloop_server.monitoring.launch import Launch

_DEFAULT_URL = "http://127.0.0.1:8000"
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}  # for a host that stands for all
_TEMPLATE = "--chat-template="


def describe_launch(arguments: Namespace, config: Config, port: int) -> Launch:
    """Its paths are absolute, so that they hold in any folder."""
    host = _LOOPBACK.get(arguments.host, arguments.host)
    url = startup.server_url(host, port, arguments.tls_cert is not None)
    file = str(arguments.config.absolute()) if arguments.config else ""
    words = ["liveloop", "train", file or f"--model={_located(arguments.model)}"]
    words.append(f"--dir={startup.state_folder(arguments)}")
    needs = []
    if arguments.store:
        store = arguments.store if "://" in arguments.store else os.path.abspath(arguments.store)
        words.append(f"--store={redact(store)}")
        needs += ["with the store's credentials filled in"] if redact(store) != store else []
    redis_url = startup.given_redis_url(arguments)
    if redis_url and redact(redis_url) == redis_url:
        words.append(f"--redis={redis_url}")
    elif redis_url:
        needs.append("with LIVELOOP_REDIS_URL set to this server's Redis")
    words += map(_with_located_template, arguments.vllm_flags.for_daemons)
    return Launch(
        url="" if url == _DEFAULT_URL else url,
        config_file=file,
        config_lines=() if file else tuple(_config_lines(arguments, config)),
        is_supervised=SERVER_ADDRESS in os.environ,
        train_command=redact(shlex.join(words)),
        train_needs=" and ".join(needs),
    )


def _config_lines(arguments: Namespace, config: Config) -> Iterator[str]:
    """With the same name, so that the policy keeps its versions."""
    ((name, policy),) = config.policies.items()
    table = policy.model_dump(mode="json", exclude_defaults=True)
    if "chat_template" in table:  # its file, and not all of its text
        table["chat_template"] = _located(arguments.vllm_flags.settings["chat_template"])
    yield f"[{spell_key(('policies', name))}]"
    for path, value in dotted(table):
        yield redact(f"{spell_key(path)} = {spell_value(value)}")


def _with_located_template(flag: str) -> str:
    return _TEMPLATE + _located(flag.removeprefix(_TEMPLATE)) if flag.startswith(_TEMPLATE) else flag


def _located(name: str) -> str:
    """It may be no path, but a hub id or a template."""
    return str(Path(name).absolute()) if os.path.exists(name) else name
