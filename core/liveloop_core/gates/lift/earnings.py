"""The newest rewards of the base model, and of the versions since, as they are stored."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import numpy.typing as npt

from liveloop_core.gates.decline.samples import CROWD, Observation, Window, limits
from liveloop_core.monitoring.stored import read_field, write_field
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.registry import Registry
from liveloop_proto.v1.version_pb2 import Manifest

MAX_REWARDS = 2000  # of the base model, and of all others together
MAX_FORKS = 256

_FIELD = "earnings"
_COLUMNS = np.dtype(
    [("reward", "f8"), ("group", "u1"), ("version", "i8"), ("served_ms", "i8"), ("passed_over", "i8")]
)

Rows = npt.NDArray[np.void]


@dataclass
class Earned(Window):
    """A window that also knows what each reward was for."""

    versions: list[int] = field(default_factory=list)
    served_ms: list[int] = field(default_factory=list)
    passed_over: list[int] = field(default_factory=list)  # after each, so many that were not admitted
    forgotten: int = 0  # older ones, which have made room

    def add(self, seen: Observation) -> None:
        if not self.admit(seen):
            self.passed_over[-1] += 1
            return
        self.versions.append(seen.version)
        self.served_ms.append(seen.served_ms)
        self.passed_over.append(0)
        self.forgotten += len(self.rewards) > MAX_REWARDS
        for column in self._columns:
            del column[:-MAX_REWARDS]

    def rows(self) -> Rows:
        rows = np.empty(len(self.rewards), _COLUMNS)
        for name, column in zip(_COLUMNS.names or (), self._columns, strict=True):
            rows[name] = column
        return rows

    @property
    def _columns(self) -> tuple[list[float] | list[int], ...]:
        return self.rewards, self.groups, self.versions, self.served_ms, self.passed_over


@dataclass
class Earnings:
    base: Earned = field(default_factory=Earned)
    trained: Earned = field(default_factory=Earned)
    silence: float | None = None  # what an unrated answer counts as, while the feedback has one side
    rated_base: Earned = field(default_factory=Earned)  # meanwhile, what `base` was before
    known: int = 0  # the newest version whose parent has been looked at
    forks: list[list[int]] = field(default_factory=list)  # versions that follow not the last, with parents

    @classmethod
    def read(cls, client: Redis, instance: str) -> Self:
        fields = read_field(client, Keys(instance), _FIELD)
        if not fields:
            return cls()
        for name in ("base", "trained", "rated_base"):
            fields[name] = Earned(**fields[name])
        return cls(**fields)

    def write(self, change: Change, keys: Keys) -> None:
        write_field(change, keys, _FIELD, vars(self))

    def add(self, seen: Observation) -> None:
        (self.trained if seen.version else self.base).add(seen)

    def ends(self) -> list[float] | None:
        """The worst reward and the best, without outliers unless the others are all equal."""
        rows = np.concatenate([self.base.rows(), self.trained.rows()])
        if not len(rows):
            return None
        low, high = limits(rows["reward"], rows["group"], len(set(rows["group"])) >= CROWD)
        return [low, high] if low < high else [float(rows["reward"].min()), float(rows["reward"].max())]

    def measure_anew(self, silence: float | None, past: Iterable[Observation]) -> None:
        """`past` is what the log still holds, counted the new way. The base model may earn nothing more."""
        if self.silence is None:
            self.rated_base = self.base
        self.silence = silence
        self.base = Earned()
        self.trained = Earned()
        for seen in past:
            self.add(seen)
        if silence is None:
            self.base = max(self.base, self.rated_base, key=lambda earned: len(earned.rewards))
            self.rated_base = Earned()

    def catch_up(self, registry: Registry, latest: int) -> None:
        """With the versions that are new since it last did. Blocks."""
        first = max(self.known, latest - MAX_FORKS) + 1
        self.follow(registry.manifests_of(list(range(first, latest + 1))))
        self.known = max(self.known, latest)

    def follow(self, manifests: Iterable[Manifest]) -> None:
        """Take in new versions, oldest first. One that is imported owes nothing to those before."""
        for manifest in manifests:
            is_imported = json.loads(manifest.report or "{}").get("outcome") == "imported"
            parent = 0 if is_imported else manifest.parent
            if parent != manifest.version - 1:
                self.forks.append([manifest.version, parent])
        del self.forks[:-MAX_FORKS]

    def leads_to(self, live: int, versions: npt.NDArray[np.int64]) -> npt.NDArray[np.bool_]:
        """Which of them it is, or was trained from. Those that a rollback has undone are not."""
        found = np.zeros(len(versions), bool)
        newest = live
        for fork, parent in reversed(self.forks):
            if fork <= newest:
                found |= (fork <= versions) & (versions <= newest)
                newest = parent
        return found | (versions <= newest)
