"""The arguments of the admin commands."""

import argparse
from collections.abc import Callable
from datetime import datetime
from pathlib import Path


def add_admin_commands(add: Callable[[str, str], argparse.ArgumentParser]) -> None:
    _is_admin(add("status", "show what is served, and whether it is learning"), policy="?")
    _is_admin(add("versions", "list a policy's versions"))
    reload = _is_admin(add("reload", "serve a version on every replica, and pin it until `resume`"))
    reload.add_argument("version", type=int, metavar="N", help="the version to serve")
    rollback = _is_admin(add("rollback", "serve an earlier version, and continue training from it"))
    rollback.add_argument(
        "--to", type=int, metavar="N", help="the version to go back to (default: the one released before)"
    )
    rollback.add_argument(
        "--stage",
        metavar="NAME",
        help="roll back only this stage of a workflow; N is then a version of the stage",
    )
    rollback.add_argument(
        "--pin",
        action="store_true",
        help="keep that version live until `resume`; otherwise a new one may replace it",
    )
    resume = _is_admin(add("resume", "lift the pin and the pause, and follow new versions again"))
    promote = _is_admin(add("promote", "serve the candidate, or the newest version, to everyone"))
    promote.add_argument(
        "version",
        nargs="?",
        type=int,
        metavar="N",
        help="the version to serve (default: the candidate, or the newest)",
    )
    for action in (reload, rollback, resume, promote):
        action.add_argument("--if-live", type=int, metavar="N", help="do nothing unless N is live")
        action.add_argument(
            "--if-candidate", type=int, metavar="N", help="do nothing unless N is the candidate; 0 for none"
        )
    _is_admin(add("pause", "stop training until `resume`; serving and logging go on"))
    _is_admin(add("decisions", "show the audit log"))
    lineage = _is_admin(add("lineage", "list the records that a version was trained on"))
    lineage.add_argument("version", type=int, metavar="N", help="the version to look up")
    log = _is_admin(add("log", "write the log to a file"))
    log.add_argument("file", type=Path, metavar="FILE", help="a new .jsonl or .parquet file")
    for flag, meaning in (("--since", "from"), ("--until", "up to")):
        log.add_argument(
            flag, type=_time_ms, metavar="TIME", help=f"only rows {meaning} this ISO 8601 date or time"
        )
    log.add_argument("--user", metavar="ID", help="only this user's rows")
    delete = _is_admin(add("delete", "remove the records of a user or an episode"))
    whose = delete.add_mutually_exclusive_group(required=True)
    whose.add_argument("--user", metavar="ID", help="the user to delete, as in `user` or `safety_identifier`")
    whose.add_argument("--episode", metavar="ID", help="the episode to delete, as in `episode_id`")
    delete.add_argument(
        "--retrain",
        action="store_true",
        help="also go back to a version that never learned from those records, and learn the rest again",
    )
    delete.add_argument(
        "--accept-loss",
        action="store_true",
        help="retrain even if the archive lacks some of what was learned",
    )
    _add_learn(_is_admin(add("learn", "learn from old logs, demonstrations or another policy's archive")))
    _is_admin(add("retire", "remove for good all that a policy has stored, once it has left the config"))
    importing = _is_admin(add("import", "store weights trained elsewhere as the next version"))
    importing.add_argument("folder", type=Path, metavar="DIR", help="a PEFT adapter or a whole checkpoint")
    exporting = _is_admin(add("export", "write a version as peft, transformers and vLLM load it"))
    exporting.add_argument("version", type=int, metavar="N", help="the version to write")
    exporting.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    form = exporting.add_mutually_exclusive_group()
    form.add_argument("--merged", action="store_true", help="merge an adapter into the base model")
    form.add_argument("--onnx", action="store_true", help="write a control policy's actor as policy.onnx")


def _add_learn(learn: argparse.ArgumentParser) -> None:
    learn.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="CSV, JSONL or Parquet; or a Minari dataset's folder or id",
    )
    learn.add_argument(
        "--from", dest="source", metavar="OTHER", help="learn from this policy's archive, in the same store"
    )
    columns = {
        "--input": "the prompts",
        "--output": "the answers",
        "--reward": "the ratings",
        "--correction": "the corrected answers",
        "--user": "who gave the feedback (default: `user` or `user_id`)",
    }
    for flag, meaning in columns.items():
        learn.add_argument(flag, metavar="COLUMN", help=f"a table's column for {meaning}")
    learn.add_argument("--system", metavar="TEXT", help="the system prompt of a table's rows")


def _is_admin(command: argparse.ArgumentParser, policy: str | None = None) -> argparse.ArgumentParser:
    command.add_argument("policy", nargs=policy, metavar="POLICY", help="the policy's name")
    command.add_argument("--url", help="the server (default: LIVELOOP_URL, else http://127.0.0.1:8000)")
    command.add_argument("--json", action="store_true", help="print the server's reply as JSON")
    return command


def _time_ms(text: str) -> int:
    try:
        return max(0, int(datetime.fromisoformat(text).timestamp() * 1000))
    except (ValueError, OverflowError, OSError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2030-01-31T08:00") from None
