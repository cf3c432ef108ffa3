"""An update that has the archive to draw on."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from liveloop_core.archive.examples import Example
from liveloop_core.archive.reader import ArchiveReader
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import Sample
from liveloop_trainer.archiving.samples import sample_of
from liveloop_trainer.checks.guards import PARITY_FAILED, REJECTED
from liveloop_trainer.learner.result import UpdateResult
from liveloop_trainer.learner.steps import Journal
from liveloop_trainer.learner.update import Learner
from liveloop_trainer.replay.draw import draw_sequences, nearest_first

_MOST_READS = 8  # times the examples that are wanted: rows may be gone, or a limited user's
_STRAY_SHARE = 0.1
REFUSED = (REJECTED, PARITY_FAILED)


class Replayer:
    def __init__(self, learner: Learner, archive: ArchiveReader, is_in_head: Callable[[int], bool]) -> None:
        """`is_in_head` says whether the weights in training hold a version's update."""
        self._is_in_head = is_in_head
        self._learner = learner
        self._archive = archive

    def learn(self, samples: Sequence[Sample], journal: Journal, before: int | None = None) -> UpdateResult:
        """`before` is a sequence. No row from there on is replayed."""
        return self._learner.update(samples, journal, lambda count: self.draw(count, samples, before))

    def draw(self, count: int, fresh: Sequence[Sample], before: int | None = None) -> list[Sample]:
        """Up to so many kept examples, other than these."""
        sequences = self._archive.sequences()
        if before is not None:
            sequences = range(sequences.start, min(before, sequences.stop))
        learner = self._learner
        seed = f"{learner.config.seed}:{learner.weights.version}:{sequences.stop}"
        candidates = draw_sequences(sequences, _MOST_READS * count, seed)
        candidates = nearest_first(candidates, sequences, round(learner.config.replays * len(fresh)))
        # A thumb that has changed is in the batch, and its row still has the earlier word.
        taken = {(sample.answer.record.id, sample.answer.index) for sample in fresh}
        levels = learner.feedback.scale.levels
        is_in_head = cache(self._is_in_head)

        def is_wanted(example: Example) -> bool:
            # What a guard has refused, or a rollback has undone, must not come back this way.
            is_undone = not all(map(is_in_head, versions_of(example)))
            return not (is_undone or example.fate in REFUSED or example.key in taken)

        kept: list[Sample] = []
        while candidates and len(kept) < count:
            wanted = max(count - len(kept), count // 4)
            examples = self._archive.read(candidates[:wanted])
            del candidates[:wanted]
            for example in filter(is_wanted, examples):
                if sample := sample_of(example, learner.scorer, levels):
                    kept.append(replace(sample, age=len(fresh) + sequences[-1] - example.sequence))
        if _has_two_sides([*fresh, *kept]):  # then silence no longer stands for either
            kept = [
                replace(sample, reward=None, is_silent=False) if sample.is_silent else sample
                for sample in kept
                if sample.teacher or not sample.is_silent
            ]
        return kept[:count]


def versions_of(example: Example) -> set[int]:
    """Those that it stands or falls with. One that taught nothing when fresh goes with those that made it."""
    if example.trained_into is not None:
        return {example.trained_into}
    return set() if example.source else Answer(example.record, example.choice).versions


def _has_two_sides(samples: Sequence[Sample]) -> bool:
    """By the users' own rewards."""
    rated = (sample for sample in samples if not (sample.is_silent or sample.is_rated_by_operator))
    given = Counter(sample.reward for sample in rated if sample.reward is not None)
    others = given.total() - max(given.values(), default=0)
    return others > _STRAY_SHARE * given.total()
