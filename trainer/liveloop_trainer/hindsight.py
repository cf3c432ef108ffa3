"""The Decision Transformer's learner: it imitates episodes, given the returns that they turned out to have.

The replay buffer is part of the optimiser's state, so it is committed and rolled back with a version.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace

import torch

from liveloop_core.config import ControlConfig, HindsightConfig
from liveloop_core.errors import ConfigError
from liveloop_core.privacy.tombstones import EPISODE, Subject, deleted_until
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_policies.control.hindsight.replay import Episode, Replay, as_tensor, from_tensor, relabel
from liveloop_policies.control.scorer import ControlScorer
from liveloop_policies.training.samples import Sample
from liveloop_policies.weights import Tensors, Weights
from liveloop_trainer.algorithms.advantages import standardise
from liveloop_trainer.learner.progress import Journal
from liveloop_trainer.learner.result import PUBLISHED, UpdateResult
from liveloop_trainer.learner.update import Learner

_STATE = "hindsight/"


@dataclass(frozen=True)
class Study:
    """How far offline training has come."""

    source: str = ""
    episodes: int = 0  # that were read
    steps: int = 0
    updates_done: int = 0


class HindsightLearner(Learner):
    scorer: ControlScorer

    def __init__(self, config: ControlConfig) -> None:
        assert isinstance(config.train, HindsightConfig)
        scorer, self.train, self._context = ControlScorer(config), config.train, config.transformer.context
        self.replay = Replay(scorer.row_type, config.train.replay_steps)
        self._refusals = 0
        super().__init__(scorer, config.train)

    def restore(self, weights: Weights, optimizer_state: Tensors) -> None:
        super().restore(weights, optimizer_state)
        own = {name.removeprefix(_STATE): t for name, t in optimizer_state.items() if name.startswith(_STATE)}
        self.replay = self.replay.restored(own)
        self.study = Study(**from_tensor(own["study"])) if own else Study()

    def optimizer_state(self) -> Tensors:
        own = self.replay.tensors() | {"study": as_tensor(asdict(self.study))}
        return super().optimizer_state() | {_STATE + name: tensor for name, tensor in own.items()}

    def take_in(self, source: str, episodes: Iterable[Episode], at_least: int = 1) -> None:
        """Begin offline training. The next version is the first to hold these episodes."""
        count = steps = 0

        def counted(episode: Episode) -> Episode:
            nonlocal count, steps
            count, steps = count + 1, steps + len(episode.rows) - 1
            return episode

        replay = self.replay.adding(map(counted, episodes))
        if count < at_least:
            raise ConfigError(f"it has {count} finished episodes, and min_episodes is {at_least}")
        self.replay, self.study = replay, Study(source, count, steps)

    def forget_deleted(self, client: Redis, keys: Keys) -> bool:
        """Says whether the replay buffer has lost episodes. The next version is the first without them."""
        before = self.replay.episodes
        self.replay = self.replay.without(deleted_until(client, keys, [e.digest for e in before if e.digest]))
        return len(self.replay.episodes) < len(before)

    def rehearse(self, journal: Journal | None = None) -> UpdateResult:
        """An offline update: from the replay buffer alone, whatever its returns, at a falling rate."""
        assert self.train.offline
        updates = self.train.offline.updates
        update = self._imitate([], 1 - self.study.updates_done / updates, journal)
        if update.outcome == PUBLISHED:
            self.study = replace(self.study, updates_done=self.study.updates_done + 1)
        update.report["offline"] = asdict(self.study) | {"updates": updates}
        return replace(update, fates=[])

    def update(self, samples: Sequence[Sample], journal: Journal | None = None) -> UpdateResult:
        """Each sample is a whole episode. One is `trained` once it has entered the replay buffer."""
        found = [self._episode(sample) for sample in samples]
        fresh = [episode for episode in found if isinstance(episode, Episode)]
        if self._has_signal(fresh):
            steps = sum(len(episode.rows) - 1 for episode in fresh)
            update = self._imitate(fresh, min(1.0, steps / self.train.batch_size), journal)
        else:
            update = UpdateResult("no_signal" if fresh else "invalid", ["no_signal"])
        if totals := [episode.total for episode in fresh]:
            update.report["returns"] = {
                "mean": sum(totals) / len(totals),
                "min": min(totals),
                "max": max(totals),
            }
        return replace(update, fates=[each if isinstance(each, str) else update.fates[0] for each in found])

    def _episode(self, sample: Sample) -> Episode | str:
        """Or its fate."""
        rows = self.scorer.rows_of(sample.answer)
        if rows["deterministic"][: sample.answer.output.delivered].any():
            return "greedy"
        if len(rows) == 1:  # a lone step, rewarded by its id
            rows = rows.repeat(2)
            rows["reward"], rows["overridden"] = sample.reward or 0, False
        if not (episode := relabel(rows, sample.answer.task)):
            return "invalid"
        record = sample.answer.record
        digest = Subject(EPISODE, name).digest if (name := record.context.episode_id) else ""
        return replace(episode, digest=digest, began_ms=record.created_ms)

    def _has_signal(self, fresh: list[Episode]) -> bool:
        """Imitating its own samples only makes a policy drift, unless their returns tell it something."""
        for task in {episode.task for episode in fresh}:
            totals = [episode.total for episode in fresh if episode.task == task]
            known = [episode.total for episode in self.replay.episodes if episode.task == task]
            nearest = [min(known, key=lambda total: abs(total - totals[0]))] if known else []
            if standardise(torch.tensor(totals + nearest, dtype=torch.float64)).any():
                return True
        return False

    def _imitate(self, fresh: list[Episode], share: float, journal: Journal | None) -> UpdateResult:
        train, replay = self.train, self.replay.adding(fresh)
        # With no new episodes, the same windows would be refused again.
        seed = [train.seed, self.weights.version, 0 if fresh else self._refusals]
        windows = replay.draw(fresh, train.windows * train.minibatches, self._context, seed)
        # The rate follows the share of a batch that is new, and not the number of windows.
        self.config = train.model_copy(update={"learning_rate": train.learning_rate * share, "batch_size": 1})
        update = super().update([Sample(w, None, correction=(w, w)) for w in windows], journal)
        self._refusals = 0 if update.outcome == PUBLISHED else self._refusals + 1
        if update.outcome == PUBLISHED:
            self.replay = replay
        update.report["replay"] = {"episodes": len(self.replay.episodes), "steps": self.replay.steps}
        return replace(update, details={})
