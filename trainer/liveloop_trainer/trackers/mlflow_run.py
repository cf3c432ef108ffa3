"""MLflow, by its low-level client, which unlike `start_run` notes no user, source or commit."""

import os

from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag
from mlflow.exceptions import MlflowException

from liveloop_trainer.trackers.runs import Point, Position

_RUN = "liveloop.run"
_POSITION = "liveloop.position"


class MlflowRun:
    def __init__(self, policy: str, run_id: str) -> None:
        try:
            self._client = MlflowClient()
        except MlflowException as error:  # its default, a local database, needs more than the extra has
            raise ValueError(f"check MLFLOW_TRACKING_URI: {error}") from None
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._named_experiment()
        # MLflow makes up its runs' ids, so ours is a tag.
        found = self._client.search_runs([experiment], f"tags.`{_RUN}` = '{run_id}'", max_results=1)
        if found:
            run = found[0]
            self._client.update_run(run.info.run_id, "RUNNING")
        else:
            tags = {_RUN: run_id, "liveloop.policy": policy}
            run = self._client.create_run(experiment, tags=tags, run_name=policy)
        self._id = run.info.run_id
        self.position = Position(*map(int, run.data.tags.get(_POSITION, "").split()))

    def log(self, points: list[Point]) -> None:
        metrics = [
            Metric(name, value, point.time_ms, point.step)
            for point in points
            for name, value in point.figures.items()
        ]
        position = RunTag(_POSITION, f"{points[-1].step} {points[-1].time_ms}")
        self._client.log_batch(self._id, metrics, tags=[position], synchronous=True)

    def close(self) -> None:
        self._client.set_terminated(self._id)

    def _named_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "liveloop"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))
