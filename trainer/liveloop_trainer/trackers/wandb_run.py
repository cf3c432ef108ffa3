"""Weights & Biases. Import it only in the worker: the library takes over its process's output and exit."""

from pathlib import Path

import wandb

from liveloop_trainer.trackers.runs import Bookmark, Point, Position


class WandbRun:
    def __init__(self, policy: str, run_id: str) -> None:
        self._run = wandb.init(
            project=wandb.setup().settings.project or "liveloop",
            id=run_id,
            name=policy,
            resume="allow",
            reinit="create_new",  # there is one for each policy
            config={"policy": policy},
        )
        self._bookmark = None
        if self._run.offline:
            self._bookmark = Bookmark(Path(self._run.settings.wandb_dir, f"liveloop-{run_id}.position"))
            self.position = self._bookmark.read()
        else:
            # The server's word, as what a killed trainer had logged may never have been uploaded.
            summary = self._run.summary
            self.position = Position(summary.get("_step", 0), round(summary.get("_timestamp", 0) * 1000))

    def log(self, points: list[Point]) -> None:
        for point in points:
            self._run.log(point.figures | {"_timestamp": point.time_ms / 1000}, step=point.step, commit=True)
        if self._bookmark:
            self._bookmark.move_to(points[-1])

    def close(self) -> None:
        self._run.finish()
