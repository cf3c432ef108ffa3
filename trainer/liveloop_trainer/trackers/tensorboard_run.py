"""TensorBoard. A run is a folder, to which each start adds a file of events."""

import os
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from liveloop_trainer.trackers.runs import Bookmark, Point


class TensorboardRun:
    def __init__(self, policy: str, run_id: str) -> None:
        root = os.environ["TENSORBOARD_LOGGING_DIR"]
        if "://" in root:
            raise ValueError("TENSORBOARD_LOGGING_DIR must be a folder, and not a URL")
        folder = Path(root, f"{policy}-{run_id[:8]}").expanduser()
        self._writer = EventFileWriter(str(folder))
        self._bookmark = Bookmark(folder / "liveloop.position")
        self.position = self._bookmark.read()

    def log(self, points: list[Point]) -> None:
        for point in points:
            event = Event(step=point.step, wall_time=point.time_ms / 1000)
            for name, value in point.figures.items():
                event.summary.value.add(tag=name, simple_value=value)
            self._writer.add_event(event)
        self._writer.flush()
        self._bookmark.move_to(points[-1])

    def close(self) -> None:
        self._writer.close()
