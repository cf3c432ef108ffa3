"""`rehearse`: checking all that was given, and then running it."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from liveloop_cli.rehearse.files import read_task
from liveloop_cli.rehearse.rehearsal import Plan, run_rehearsal
from liveloop_cli.rehearse.settings import caveats, choose_policy, rehearsal_config
from liveloop_cli.rehearse.users import Users
from liveloop_cli.sandbox import config_place, running
from liveloop_cli.startup import read_config

_SCORED_AT = (1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of the answers, since most is learned early


def rehearse(arguments: Namespace) -> None:
    started = time.monotonic()
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        plan = read_plan(arguments)
        result = _describe_task(plan) if arguments.dry_run else _run(arguments, plan)
    if arguments.json:
        print(json.dumps(result | {"seconds": round(time.monotonic() - started, 1)}))


def read_plan(arguments: Namespace) -> Plan:
    """Prints what was read, and whatever the user should know before waiting for the result."""
    if arguments.config:
        arguments.config = arguments.config.absolute()  # its paths must hold in a copy that lies elsewhere
    name, policy = choose_policy(read_config(arguments), arguments.policy)
    notes: list[str] = []
    task = read_task(arguments, notes)
    users = Users(
        answers=arguments.answers or len(task.train),
        count=arguments.users,
        per_minute=arguments.traffic,
        temperature=arguments.temperature,
        feedback=arguments.feedback,
        feedback_rate=arguments.feedback_rate,
        noise=arguments.noise,
        delay=arguments.delay,
        shuffled=arguments.shuffle_rewards,
        seed=arguments.seed,
    )
    choice = task.options.get("structured_outputs")
    kind = f"a choice among {len(choice['choice'])} labels" if choice else "free text"
    print(f"Users send {len(task.train):,} rows, and {len(task.test):,} are held out. An answer is {kind}.")
    for note in [*notes, *caveats(policy, users)]:
        print(f"Note: {note}.")
    return Plan(name, policy, task, users, _scored_at(users.answers, arguments.score_every))


def _scored_at(answers: int, every: int | None) -> Sequence[int]:
    if every:
        return range(every, answers, every)
    return [round(share * answers) for share in _SCORED_AT]


def _describe_task(plan: Plan) -> dict[str, Any]:
    task = plan.task
    request = {"messages": task.messages(task.train[0]), **task.options}
    print(f"The first row is sent as {json.dumps(request)}")
    return {"train_rows": len(task.train), "test_rows": len(task.test), "request": request}


def _run(arguments: Namespace, plan: Plan) -> dict[str, Any]:
    with config_place(arguments.dir, "rehearsal.toml") as place:
        print("Starting Redis, a server and the trainer.", flush=True)
        with running(place, rehearsal_config(plan.name, plan.policy)) as sandbox:
            result = run_rehearsal(sandbox, plan)
    print(f"\n{result.describe()}")
    return result.as_json()
