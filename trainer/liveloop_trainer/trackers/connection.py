"""The trainer's end of a worker.

A client runs in a process of its own. There it cannot hold the trainer's interpreter or its exit, and it sees
neither the trainer's command line and output nor its `LIVELOOP_*` variables.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from liveloop_core.redaction import conceal, conceal_credentials, redact

logger = logging.getLogger(__name__)

_MAX_LINE = 2000  # characters of what a client prints, in one entry of the log
_SECRETS = ("WANDB_API_KEY", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN")

# What the clients would gather and send unasked. These are variables, since some are read on import.
_PRIVATE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_DOCKER": "",  # or it would ask Kubernetes for the image
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_HOST": "",
    "WANDB_LABEL_DISABLE": "true",
    "WANDB_PROGRAM": "liveloop",
    "WANDB_SAGEMAKER_DISABLE": "true",  # or a job's hyperparameters would be sent
    "WANDB_SAVE_CODE": "false",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",  # which also probe a cloud's metadata server
    "WANDB_X_SAVE_REQUIREMENTS": "false",
}


class TrackerFailure(Exception):
    pass


class WorkerEnded(TrackerFailure):
    """All of its runs must be opened again."""


class Connection:
    """The worker starts with the first request, and again after it has ended."""

    def __init__(self, tracker: str, folder: Path) -> None:
        """`folder` is for what a tracker keeps on this machine, unless its own variables name another."""
        self._tracker = tracker
        self._folder = folder
        self._worker: subprocess.Popen[str] | None = None
        conceal(*(os.environ.get(name, "") for name in _SECRETS))
        conceal_credentials(os.environ.get("MLFLOW_TRACKING_URI", ""))

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """Blocks, for as long as the worker allows itself."""
        self._worker = self._worker or self._start()
        requests = cast(IO[str], self._worker.stdin)
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=requests, flush=True)
        line = cast(IO[str], self._worker.stdout).readline()
        if not line:
            status = self.close()
            is_late = status == -signal.SIGALRM
            raise WorkerEnded("it does not answer" if is_late else f"its client ended with status {status}")
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise TrackerFailure(reply["error"])
        return reply

    def close(self) -> int | None:
        """Lets the worker finish its runs, and returns its exit status."""
        worker = self._worker
        if not worker:
            return None
        for pipe in (worker.stdin, worker.stdout):
            with suppress(BrokenPipeError):
                cast(IO[str], pipe).close()
        status = worker.wait()
        self._worker = None
        return status

    def kill(self) -> None:
        """From any thread."""
        worker = self._worker
        if worker:
            worker.kill()

    def _start(self) -> "subprocess.Popen[str]":
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "liveloop_trainer.trackers.worker", self._tracker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_environment(self._folder),
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that Ctrl-C leaves it to send the last update
        )
        threading.Thread(target=_relay, args=[worker.stderr], name="tracker-log", daemon=True).start()
        return worker


def _environment(folder: Path) -> dict[str, str]:
    defaults = {
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the feed tries again, and says why
        "TENSORBOARD_LOGGING_DIR": str(folder / "tensorboard"),
        "WANDB_DIR": str(folder),
        "WANDB_QUIET": "true",
    }
    given = {
        name: value
        for name, value in os.environ.items()
        if value and not name.startswith(("LIVELOOP_", "OTEL_"))
    }
    return defaults | given | _PRIVATE


def _relay(output: IO[str]) -> None:
    with output:
        while line := output.readline(_MAX_LINE):
            if line.strip():
                logger.info("%s", redact(line.strip()))
