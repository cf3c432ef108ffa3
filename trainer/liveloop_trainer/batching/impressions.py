"""Silence for a model that knows how late feedback comes: every unrated step, at once, with its age.

If its reward comes after all, that takes its place in the archive. So nothing waits for a window to close.
"""

from collections.abc import Iterable
from dataclasses import replace

from liveloop_core.log import sides
from liveloop_core.log.silence import LEAST_AGE_MS, kind_of
from liveloop_core.redis.connection import entry_time_ms
from liveloop_policies.training.samples import Sample
from liveloop_proto.v1.ledger_pb2 import ReadyGroup, Silence
from liveloop_trainer.batching.silence import Rated, SilenceDrawer, rating_of
from liveloop_trainer.join.returns import position_rewards

MAX_IMPRESSIONS = 16_384  # for one batch. Any more are the next one's


class ImpressionDrawer(SilenceDrawer):
    def timed(self, samples: list[Sample], groups: Iterable[ReadyGroup], drawn: Silence) -> list[Sample]:
        """With how long each rated one waited for its feedback, and each silent one has waited so far."""
        choices = [*drawn.choices, *(choice for group in groups for choice in group.choices)]
        logged_ms = {choice.inference_id: entry_time_ms(choice.entry) for choice in choices}
        rated = [sample.answer.record for sample in samples if not sample.is_silent]
        until_ms = dict(zip((own.id for own in rated), self._log.rewarded_ms(rated), strict=True))
        timed = []
        for sample in samples:
            name = sample.answer.record.id
            waited_ms = until_ms.get(name, drawn.next_ms + LEAST_AGE_MS) - logged_ms[name]
            timed.append(replace(sample, waited_ms=max(0, waited_ms)))
        return timed

    def _draw_or_wait(self, rated: list[Rated], has_edits: bool) -> Silence:
        before = self._log.committed()
        rewarded_ms = self._log.rewarded_ms([own.record for own in rated])
        fresh = [rating_of(own, ms) for own, ms in zip(rated, rewarded_ms, strict=True)]
        for rating in fresh:  # sales of any amount are all one side
            rating.value = (rating.value > 0) - (rating.value < 0)
        state = self._following(before, rated, fresh, rewarded_ms)
        state.next_ms = before.next_ms
        if len(state.ratings) < sides.LEAST_RATINGS:
            return state

        last_ms = self._now_ms() - LEAST_AGE_MS
        reward = sides.silence_reward(state.ratings)
        if reward is None:
            state.next_ms = last_ms + 1
            return state
        logged, state.next_ms = self._log.in_order(before.next_ms, last_ms, MAX_IMPRESSIONS)
        kinds = set(state.kinds)
        for own in logged:
            if not own.is_rated and kind_of(own.record, own.choice) in kinds:
                choice = state.choices.add(inference_id=own.record.id, entry=own.entry, reward=reward)
                choice.position_rewards.extend(position_rewards({}, own.unshown, self._config.rewards))
        if state.choices or before.HasField("reward"):
            state.reward = reward
        return state
