"""The admin API from a shell."""

import json
import sys
import time
from argparse import Namespace
from typing import Any

from liveloop import Client, Conditions, LiveloopError
from liveloop_cli.catching_up import ProgressLines, describe_outcome


def status(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        policies = [client.status(arguments.policy)] if arguments.policy else client.policies()
    reply = policies[0] if arguments.policy else {"policies": policies}
    _show(arguments, reply, "\n\n".join(map(_describe_status, policies)))


def versions(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        found = client.versions(arguments.policy)
    rows = [("version", "parent", "made", "samples", "reward", "kl", "parity"), *map(_version_row, found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    _show(arguments, {"versions": found}, "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows))


def reload(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        reply = client.reload(arguments.policy, arguments.version, **_conditions(arguments))
    _show_release(arguments, reply)


def rollback(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        reply = client.rollback(
            arguments.policy,
            to=arguments.to,
            stage=arguments.stage,
            pin=arguments.pin,
            **_conditions(arguments),
        )
    _show_release(arguments, reply)


def resume(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        _show_release(arguments, client.resume(arguments.policy, **_conditions(arguments)))


def promote(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        reply = client.promote(arguments.policy, arguments.version, **_conditions(arguments))
    _show_release(arguments, reply)


def pause(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        _show_release(arguments, client.pause(arguments.policy))


def decisions(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        found = client.decisions(arguments.policy)
    _show(arguments, {"decisions": found}, "\n".join(map(_describe_decision, found)) or "no decisions yet")


def lineage(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        reply = client.lineage(arguments.policy, arguments.version)
    ids = dict.fromkeys(inference["id"] for inference in reply["inferences"] + reply["replayed"])
    _show(
        arguments, reply, "\n".join(ids) or f"version {arguments.version} was trained on no logged inference"
    )


def log(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        path = client.export_log(
            arguments.policy,
            arguments.file,
            since_ms=arguments.since,
            until_ms=arguments.until,
            user=arguments.user,
        )
    _show(arguments, {"files": [str(path)]}, str(path))


def delete(arguments: Namespace) -> None:
    if arguments.accept_loss and not arguments.retrain:
        raise LiveloopError("--accept-loss goes with --retrain")
    whose = {"user": arguments.user, "episode_id": arguments.episode}
    with Client(arguments.url) as client:
        if arguments.retrain:
            reply = client.retrain(
                arguments.policy, **whose, accept_loss=arguments.accept_loss, on_progress=ProgressLines()
            )
        else:
            reply = client.delete(arguments.policy, **whose)
    learners = ", ".join(reply["versions"]) or "none"
    lines = [f"{reply['deleted']} inferences deleted; versions trained on them: {learners}"]
    lines += map(describe_outcome, reply.get("catch_ups", ()))
    _show(arguments, reply, "\n".join(lines))


def learn(arguments: Namespace) -> None:
    names = ("input", "output", "reward", "correction", "user", "system")
    table = {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}
    if (arguments.file is None) == (arguments.source is None):
        raise LiveloopError("give either FILE or --from OTHER")
    if arguments.source is not None and table:
        raise LiveloopError(f"--{next(iter(table))} goes with a FILE, and not with --from")
    with Client(arguments.url) as client:
        if arguments.file:
            print(f"checking {arguments.file}", file=sys.stderr)
            reply = client.learn(arguments.policy, arguments.file, **table, on_progress=ProgressLines())
        else:
            reply = client.learn_from(arguments.policy, arguments.source, on_progress=ProgressLines())
    _show(arguments, reply, describe_outcome(reply))


def retire(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        reply = client.retire(arguments.policy)
    _show(arguments, reply, f"{reply['policy']} is retired: its log, versions and files are gone")


def import_(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        reply = client.import_version(arguments.policy, arguments.folder)
    state = "and released" if reply["released"] else "and not served yet: `liveloop status` says why"
    _show(arguments, reply, f"{reply['policy']}: version {reply['version']} is stored, {state}")


def export(arguments: Namespace) -> None:
    with Client(arguments.url) as client:
        paths = client.export_version(
            arguments.policy,
            arguments.version,
            arguments.folder,
            merged=arguments.merged,
            onnx=arguments.onnx,
        )
    _show(arguments, {"files": list(map(str, paths))}, "\n".join(map(str, paths)))


def _conditions(arguments: Namespace) -> Conditions:
    return {"if_live": arguments.if_live, "if_candidate": arguments.if_candidate}


def _show(arguments: Namespace, reply: dict[str, Any], text: str) -> None:
    print(json.dumps(reply) if arguments.json else text)


def _show_release(arguments: Namespace, reply: dict[str, Any]) -> None:
    _show(arguments, reply, f"{reply['policy']}: {_describe_release(reply)}")


def _describe_release(reply: dict[str, Any]) -> str:
    replicas = f"{len(reply['replicas'])} replica{'' if len(reply['replicas']) == 1 else 's'}"
    pinned, paused = " (pinned)" * reply["pinned"], ", training paused" * reply.get("paused", False)
    return f"version {reply['version']}{pinned} on {replicas}{paused}"


def _describe_decision(decision: dict[str, Any]) -> str:
    return f"{_local_time(decision['time_ms'])}  {decision['text']}"


def _local_time(time_ms: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time_ms / 1000))


def _describe_status(status: dict[str, Any]) -> str:
    books = status["inferences"]
    fates = [f"{books[fate]} {fate}" for fate in ("logged", "waiting", "trained")]
    fates += [f"{count} dropped as {reason}" for reason, count in books["dropped"].items()]
    sentence = (status.get("verdict") or {}).get("sentence")
    release = f"{_describe_release(status)}; the latest is {status['latest_version']}"
    stages = ", ".join(f"{name}@{stage['version']}" for name, stage in (status["stages"] or {}).items())
    good = _describe_watch(status.get("watch"))
    lines = [sentence, release, stages, ", ".join(fates), good, status["diagnosis"]]
    return f"{status['policy']}: " + "\n  ".join(filter(None, lines))


def _describe_watch(watch: dict[str, Any] | None) -> str:
    if not watch or watch["good_version"] is None:
        return ""
    return f"the last good version is {watch['good_version']}"


def _version_row(version: dict[str, Any]) -> tuple[str, ...]:
    report = version["report"] or {}
    figures = [report.get(name) for name in ("samples", "reward_mean", "kl", "parity_error")]
    return (
        str(version["version"]),
        "-" if version["parent"] is None else str(version["parent"]),
        _local_time(version["created_ms"]),
        *(
            "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
            for value in figures
        ),
    )
