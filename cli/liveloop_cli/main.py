"""The `liveloop` command. A subcommand is imported when it runs, for a bare install and a quick start."""

import argparse
import gc
import importlib
import io
import keyword
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from liveloop_cli.admin_arguments import add_admin_commands
from liveloop_cli.logs import daemon_log
from liveloop_cli.vllm_flags.parser import CommandParser, VllmFlags
from liveloop_core.errors import LiveloopError
from liveloop_core.redaction import redact
from liveloop_core.units import parse_duration

logger = logging.getLogger(__name__)

REFUSED = 2  # the exit status for a bad config or argument, which no restart would cure


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whatever the locale, which may be ASCII
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    os.environ.update(arguments.vllm_flags.environment)  # before the imports that read it
    for package in ("cli", "core", "policies", "server", "trainer"):
        logging.getLogger(f"liveloop_{package}").setLevel(logging.INFO)
    if "log_format" not in arguments:
        logging.basicConfig(format=f"%(asctime)s {arguments.command}: %(message)s", datefmt="%H:%M:%S")
        return _run(arguments, _complain)
    as_json = arguments.log_format == "json"
    with daemon_log(arguments.command, as_json):
        return _run(arguments, logger.error if as_json else _complain)


def _run(arguments: argparse.Namespace, complain: Callable[[str], None]) -> int:
    module, function = arguments.run
    if "url" in arguments:  # where rich is installed, httpx would import it for a command line of its own
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        getattr(_import_quickly(f"liveloop_cli.{module}"), function)(arguments)
    except ModuleNotFoundError as error:
        complain(f"`liveloop {arguments.command}` needs {error.name}: install liveloop[all]")
        return REFUSED
    except LiveloopError as error:
        complain(str(error))
        return REFUSED
    except (OSError, _client_error()) as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _import_quickly(module: str) -> ModuleType:
    gc.disable()  # what an import makes stays, so looking for garbage in it is wasted, now and at the exit
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _client_error() -> type[Exception]:
    """Only called once something is raised, so a command that needs no client does not import it."""
    import liveloop

    return liveloop.LiveloopError


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(version("liveloop"))
        parser.exit()


def _complain(message: str) -> None:
    print(f"liveloop: {redact(message)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "liveloop", description="A model server that learns from its own traffic."
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    parser.set_defaults(vllm_flags=VllmFlags())
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=CommandParser
    )

    def add(name: str, module: str, summary: str) -> CommandParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=(module, f"{name}_" if keyword.iskeyword(name) else name))
        return command

    up = _is_daemon(add("up", "up", "run Redis, a server and the trainer, and restart what dies"))
    _listens(up)
    _trains(up)
    _listens(_is_daemon(add("serve", "daemons", "run one server replica")))
    _trains(_is_daemon(add("train", "daemons", "run the trainer")))
    check = add("check", "check", "validate a config, and print it resolved as JSON")
    _has_state(check)
    _reports(check)
    _is_examination(add("doctor", "doctor.command", "check that a config fits and runs on this machine"))
    _is_rehearsal(
        add("rehearse", "rehearse.command", "play a labelled file as users, to see what is learned")
    )
    _is_demo(add("demo", "demos.command", "watch a model learn from simulated users"))
    _is_drive(add("drive", "drive.command", "send a file of prompts through a server, to be learned from"))
    add_admin_commands(lambda name, summary: add(name, "admin", summary))
    return parser


def _takes_config(command: argparse.ArgumentParser) -> None:
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument("config", nargs="?", type=Path, metavar="CONFIG", help="a TOML file")
    source.add_argument("--model", metavar="ID", help="a hub id or folder, served with every default")


def _has_state(command: CommandParser) -> None:
    command.take_model_or_config()
    command.add_argument(
        "--dir",
        type=Path,
        default=Path(".liveloop"),
        help="the folder for local state (default: %(default)s)",
    )
    command.add_argument(
        "--store", metavar="PATH_OR_URL", help="where weights and the archive are kept (default: DIR/store)"
    )


def _is_daemon(command: CommandParser) -> argparse.ArgumentParser:
    _has_state(command)
    command.add_argument(
        "--redis",
        metavar="URL",
        help="the Redis to use (default: LIVELOOP_REDIS_URL, else the one that `up` runs)",
    )
    command.add_argument(
        "--tls-cert", "--ssl-certfile", type=Path, metavar="FILE", help="accept only TLS, with this PEM chain"
    )
    command.add_argument(
        "--tls-key",
        "--ssl-keyfile",
        type=Path,
        metavar="FILE",
        help="the certificate's PEM key, with no passphrase",
    )
    command.add_argument(
        "--log-format",
        choices=["text", "json"],
        default="text",
        help="the format of log lines (default: text)",
    )
    return command


def _listens(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; beyond loopback it needs keys (default: %(default)s)",
    )
    command.add_argument(
        "--port",
        type=_port,
        default=8000,
        help="the port for REST and the dashboard; 0 takes a free one (default: %(default)s)",
    )
    command.add_argument(
        "--grpc-port",
        type=_port,
        default=50051,
        metavar="PORT",
        help="the port for gRPC; 0 takes a free one (default: %(default)s)",
    )


def _trains(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--metrics-port", type=_port, metavar="PORT", help="serve the trainer's /metrics on this port"
    )
    command.add_argument(
        "--metrics-host",
        default="127.0.0.1",
        metavar="HOST",
        help="the address for the trainer's /metrics (default: %(default)s)",
    )
    _reports(command)


def _reports(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--report-to",
        action="append",
        default=[],
        choices=["wandb", "mlflow", "tensorboard"],
        help="send training curves to this tracker, besides those in the config's report_to; may be repeated",
    )


def _is_examination(command: CommandParser) -> None:
    command.take_model_or_config()
    command.add_argument(
        "--gpu-memory",
        type=_within(float, 1, 4096),
        metavar="GIB",
        help="only make the memory plan, for a card of this size, which need not be present",
    )
    command.add_argument("--json", action="store_true", help="end with the result as one line of JSON")


def _is_rehearsal(command: argparse.ArgumentParser) -> None:
    def add(flag: str, meaning: str, **settings: Any) -> None:
        meaning += " (default: %(default)s)" if "default" in settings else ""
        command.add_argument(flag, help=meaning, **settings)

    count = {"type": _within(int, 1, 10_000_000), "metavar": "N"}
    share = {"type": _within(float, 0, 1), "metavar": "SHARE"}
    _takes_config(command)
    add("train", "the rows that users send: CSV, JSONL or Parquet", type=Path, metavar="TRAIN")
    add(
        "--test",
        "the held-out rows (default: a seeded fifth of TRAIN's distinct inputs)",
        type=Path,
        metavar="FILE",
    )
    add("--input", "the column with a user's message", required=True, metavar="COLUMN")
    add("--label", "the column with the right answer", required=True, metavar="COLUMN")
    add("--policy", "the policy to train, if the config has several language policies")
    add(
        "--system",
        "the system prompt (default: one that lists the labels; none for free text)",
        metavar="TEXT",
    )
    add(
        "--score",
        "a function(answer, row) that scores from 0 to 1 (default: whether the answer equals the label)",
        metavar="FILE.py:NAME",
    )
    add("--max-tokens", "the most tokens of a free-text answer (default: from the longest label)", **count)
    add("--feedback", "what users send", choices=["thumb", "up", "edit", "text"], default="thumb")
    add("--feedback-rate", "the share of answers that get feedback", default=1.0, **share)
    add("--noise", "the share of feedback that is wrong", default=0.0, **share)
    add("--delay", "the longest wait before feedback, in simulated time", type=_duration, default="0s")
    add("--traffic", "requests in a simulated minute", type=_within(float, 0.001, 1e6), default=60.0)
    add("--users", "the number of simulated users", default=100, **count)
    add("--answers", "the number of answers in all (default: one pass over TRAIN)", **count)
    add("--temperature", "the temperature of the users' requests", type=_within(float, 0, 100), default=1.0)
    add("--test-rows", "the most held-out rows that are scored", default=500, **count)
    add("--score-every", "answers between two points of the curve (default: six points in all)", **count)
    add("--seed", "varies the held-out rows, the order, the users and the sampling", type=int, default=0)
    add(
        "--shuffle-rewards",
        "as a control, give each answer the feedback of another in its batch",
        action="store_true",
    )
    add("--dry-run", "read the files, show a request, and load no model", action="store_true")
    add("--dir", "keep the state here (default: a temporary folder)", type=Path)
    add("--json", "end with the result as one line of JSON", action="store_true")


def _is_demo(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "name",
        nargs="?",
        choices=["chat", "cartpole", "video"],
        default="chat",
        help="the demo to run (default: %(default)s)",
    )
    command.add_argument("--seed", type=int, default=0, help="varies the run (default: %(default)s)")
    command.add_argument(
        "--shuffle-rewards",
        action="store_true",
        help="as a control, send rewards that are unrelated to the answers",
    )
    command.add_argument(
        "--seconds", type=float, help="learn for at most this long (default: 420; cartpole 100; video 300)"
    )
    command.add_argument("--model", metavar="ID", help="another hub id or folder for the chat demo")
    command.add_argument(
        "--engine",
        choices=["auto", "transformers", "vllm"],
        default="auto",
        help="the chat demo's engine (default: %(default)s)",
    )
    command.add_argument(
        "--out", type=Path, metavar="DIR", help="where the video demo writes its clips (default: demo-clips)"
    )
    command.add_argument("--dir", type=Path, help="keep the state here (default: a temporary folder)")
    command.add_argument("--json", action="store_true", help="end with the result as one line of JSON")


def _is_drive(command: argparse.ArgumentParser) -> None:
    def count(flag: str, default: int | None, most: int, meaning: str) -> None:
        meaning += " (default: %(default)s)" if default else ""
        command.add_argument(flag, type=_within(int, 1, most), default=default, metavar="N", help=meaning)

    command.add_argument("file", type=Path, metavar="FILE.jsonl", help="one JSON object on each line")
    command.add_argument("--policy", help="the policy to ask, if the server has several")
    command.add_argument(
        "--field", metavar="NAME", help="the field with the prompt (default: messages, or prompt)"
    )
    command.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    count("--group-size", 8, 128, "answers to each prompt, up to 128")
    count("--epochs", 1, 1_000_000, "passes over the file")
    count("--concurrency", 8, 1000, "requests under way at once")
    count("--max-tokens", None, 2**31, "the most tokens of an answer, for lines that do not say")
    command.add_argument(
        "--temperature", type=_within(float, 0, 100), help="the temperature, for lines that do not say"
    )
    command.add_argument(
        "--seed", type=int, help="fixes the sampling, and varies the shuffle, whose seed is otherwise 0"
    )
    command.add_argument(
        "--no-shuffle",
        action="store_true",
        help="keep the file's order; otherwise each pass is shuffled anew",
    )
    command.add_argument("--no-pace", action="store_true", help="never wait for the trainer")
    command.add_argument(
        "--url", help="the server's REST address (default: LIVELOOP_URL, else http://127.0.0.1:8000)"
    )
    command.add_argument("--json", action="store_true", help="end with the result as one line of JSON")


def _within(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not from {low} to {high}")
        return value

    return number


def _duration(text: str) -> object:
    try:
        return parse_duration("0s" if text == "0" else text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
