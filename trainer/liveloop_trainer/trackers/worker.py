"""The process that holds one tracker's client. It answers each line of JSON on its input with one.

A request with a `run` opens that for its `policy`, and is answered with the `position`. One with `points`
logs them. Either may be answered with an `error`, after which the run must be opened again.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from typing import Any

from liveloop_trainer.trackers.runs import Point, Run

# The alarm ends this process wherever a client hangs, even once the trainer is gone.
_REQUEST_SECONDS = 300
_CLOSE_SECONDS = 30


def main(tracker: str) -> None:
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # what a client prints must not pass for a reply
    runs: dict[str, Run] = {}
    with suppress(BrokenPipeError):
        for line in sys.stdin:
            signal.alarm(_REQUEST_SECONDS)
            try:
                reply = _answer(tracker, json.loads(line), runs)
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"[:1000]}
            print(json.dumps(reply), file=replies, flush=True)
            signal.alarm(0)
    signal.alarm(_CLOSE_SECONDS)
    for run in runs.values():
        with suppress(Exception):
            run.close()


def _answer(tracker: str, request: dict[str, Any], runs: dict[str, Run]) -> dict[str, Any]:
    policy = request["policy"]
    if "points" in request:
        runs[policy].log([Point(*fields) for fields in request["points"]])
        return {}
    if policy in runs:
        with suppress(Exception):  # most often, it is opened again because it has failed
            runs.pop(policy).close()
    runs[policy] = _open_run(tracker, policy, request["run"])
    return {"position": runs[policy].position}


def _open_run(tracker: str, policy: str, run_id: str) -> Run:
    if tracker == "wandb":
        from liveloop_trainer.trackers.wandb_run import WandbRun

        return WandbRun(policy, run_id)
    if tracker == "mlflow":
        from liveloop_trainer.trackers.mlflow_run import MlflowRun

        return MlflowRun(policy, run_id)
    from liveloop_trainer.trackers.tensorboard_run import TensorboardRun

    return TensorboardRun(policy, run_id)


if __name__ == "__main__":
    main(sys.argv[1])
