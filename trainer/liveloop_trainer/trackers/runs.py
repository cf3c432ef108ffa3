"""What the three trackers have in common. A run is one policy's curves in one of them."""

import json
from pathlib import Path
from typing import NamedTuple, Protocol


class Point(NamedTuple):
    """One update."""

    step: int
    time_ms: int
    figures: dict[str, float]


class Position(NamedTuple):
    """Of the last point that a run has. Each run knows its own, so a new one is sent all that is kept."""

    step: int = 0
    time_ms: int = 0


class Run(Protocol):
    position: Position  # when it was opened

    def log(self, points: list[Point]) -> None: ...

    def close(self) -> None: ...


class Bookmark:
    """A position, beside files of events that would otherwise have to be read through at each start."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Position:
        """At worst, points are sent twice."""
        try:
            step, time_ms = json.loads(self._path.read_bytes())
            return Position(int(step), int(time_ms))
        except (FileNotFoundError, ValueError, TypeError):
            return Position()

    def move_to(self, point: Point) -> None:
        unfinished = self._path.with_suffix(".new")
        unfinished.write_text(json.dumps([point.step, point.time_ms]), "utf-8")
        unfinished.replace(self._path)
