"""What a family's own update trains on, and which of it the versions' lineage has yet to name."""

from collections.abc import Collection, Iterable
from typing import cast

from liveloop_core.log.ids import Key, number_of
from liveloop_core.privacy.sources import Source, source_of
from liveloop_policies.training.buffer import NOBODY, ReplayBuffer
from liveloop_policies.training.own_update import OwnUpdate, key_of
from liveloop_policies.training.samples import Sample


class Keeper:
    """This one has only what updates have brought it. `following.py` has one that follows the archive."""

    def __init__(self, family: OwnUpdate, policy: str = "") -> None:
        self.family = family
        self.traffic = ReplayBuffer(family.max_steps)
        self.copies = ReplayBuffer(family.max_steps)
        self._policy = policy
        self._sources: dict[Key, Source] = {}  # of all that is held
        self._unnamed: set[Key] = set()

    def add_fresh(self, samples: Iterable[Sample]) -> None:
        """At the start of an update."""
        for sample in samples:
            self._put(sample)

    def refuse(self, samples: Iterable[Sample]) -> None:
        """What a guard has refused must not come back."""
        self._remove([key_of(sample) for sample in samples])

    def name(self, trained: Iterable[Sample]) -> list[Source]:
        """For the lineage of a version: what it may have replayed, unless an ancestor names that.

        So `delete --retrain` finds the first version that a user taught, though no file lists a whole buffer.
        It names the `trained` itself, but not a fresh sample that taught nothing, which may yet be replayed.
        """
        unnamed = self._unnamed.difference(map(key_of, trained))
        self._unnamed = set()
        return [self._sources[key] for key in sorted(unnamed)]

    def forget_names(self) -> None:
        """The learner goes on from other weights, whose ancestors may have named nothing."""
        self._unnamed = set(self._sources)

    def _put(self, sample: Sample, origin: str = "") -> None:
        """`origin` is where a copy came from."""
        key = key_of(sample)
        steps = self.family.steps_of(sample) if sample.reward is not None and sample.reward_weight else None
        if steps is None or not len(steps):
            self._remove([key])
            return
        answer = sample.answer
        if key not in self._sources:
            self._sources[key] = source_of(answer.record, answer.index, origin or self._policy)
            self._unnamed.add(key)
        buffer = self.traffic if answer.was_sampled else self.copies
        user = answer.record.context.user
        evicted = buffer.put(key, steps, sample.reward_weight, number_of(user) if user else NOBODY)
        self._drop_sources(cast(list[Key], evicted))

    def _remove(self, keys: Collection[Key]) -> None:
        self.traffic.remove(keys)
        self.copies.remove(keys)
        self._drop_sources(keys)

    def _drop_sources(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._sources.pop(key, None)
            self._unnamed.discard(key)
