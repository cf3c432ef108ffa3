"""Drawing the other side of one-sided feedback: unrated answers of the same period as a batch's."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from liveloop_core.config import PolicyConfig
from liveloop_core.log import sides
from liveloop_core.log.comparisons import names_comparison
from liveloop_core.log.finality import window_ms
from liveloop_core.log.ledger import lifetime_ms
from liveloop_core.log.silence import LEAST_AGE_MS, SilenceLog, kind_of, may_infer_silence
from liveloop_core.privacy.fence import wait_at_fence
from liveloop_core.privacy.subjects import USER, Subject
from liveloop_core.redis.connection import entry_time_ms, server_time_ms
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_proto.v1.ledger_pb2 import Rating, ReadyChoice, ReadyGroup, Silence
from liveloop_proto.v1.record_pb2 import Record

_QUIET_MS = 5000  # with no feedback at all, after which a client is taken to have sent what it had
_LONGEST_WAIT_MS = 120_000  # of a batch for its silent answers
_LONGEST_BUSY_WAIT_MS = 30_000  # while feedback still comes, and so queues behind it
_LOOK_AGAIN_MS = 1000  # while none does
_LEAST_ENTRIES = 512  # that are looked at, if the period has so many
_ENTRIES_PER_RATED = 4
_COUNTED = 512  # of the answers that earlier batches have looked at
_MAX_KINDS = 256


class TooEarly(Exception):
    """The batch should stay in the queue: most of its silent answers are too young to be drawn."""


class Rated(NamedTuple):
    record: Record
    choice: ReadyChoice

    @property
    def logged_ms(self) -> int:
        return entry_time_ms(self.choice.entry)


class _Unrated(NamedTuple):
    choice: ReadyChoice
    user: str


class SilenceDrawer:
    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._lease = lease
        self._config = config
        self._log = SilenceLog(lease, config)
        self._waiting_since_ms = 0
        self._looked_ms = 0  # at a batch that then had to wait

    @property
    def is_one_sided(self) -> bool:
        return sides.silence_reward(self._log.committed().ratings) is not None

    @property
    def is_drawing(self) -> bool:
        """Unlike a constant reward, which has one side too, this feedback has left answers unrated."""
        return self._log.committed().HasField("reward")

    def draw(self, groups: Mapping[str, ReadyGroup], records: Mapping[str, Record]) -> Silence | None:
        """What the state becomes with this batch, and in `choices` its silent answers. None: it stays.

        Until that is committed, the same groups get the same answers again. Raises TooEarly.
        """
        # A pick brings its own other side, and must not pass for a sign that the users' feedback has two.
        choices = [
            choice
            for group in groups.values()
            for choice in group.choices
            if not names_comparison(choice.inference_id)
        ]
        has_edits = any(map(_needs_no_other_side, choices))
        rated = [
            Rated(records[choice.inference_id], choice)
            for choice in choices
            if choice.HasField("reward") and choice.inference_id in records
        ]
        if not rated or not may_infer_silence(self._config.rewards):
            return None
        while True:
            fence = wait_at_fence(self._lease.client, self._lease.keys)
            drawn = self._log.drawn()
            if drawn.entries == list(groups):
                return drawn
            drawn = self._draw_or_wait(rated, has_edits)
            drawn.entries.extend(groups)
            if not drawn.choices or self._log.keep_drawn(drawn, fence):
                return drawn

    def interrupted(self) -> Silence:
        """The draw that was last made and not committed. Blank if there is none, or it took no answers."""
        return self._log.drawn()

    def commit(self, change: Change, drawn: Silence) -> None:
        self._log.commit(change, drawn)

    def _draw_or_wait(self, rated: list[Rated], has_edits: bool) -> Silence:
        """A client that asks for many answers and then clicks on some fills batches before any is ripe.

        A batch with edits, or the like, teaches as it is.
        """
        now_ms = self._now_ms()
        if now_ms < self._looked_ms + _LOOK_AGAIN_MS and not self._log.has_feedback_since(self._looked_ms):
            raise TooEarly
        is_quiet = not self._log.has_feedback_since(now_ms - _QUIET_MS)
        rewarded_ms = self._log.rewarded_ms([own.record for own in rated])
        drawn = self._draw(rated, rewarded_ms, now_ms, is_quiet)
        if has_edits or not self._is_starved(drawn, rated, rewarded_ms, now_ms):
            self._waiting_since_ms = 0
            return drawn
        # The batches of one burst share one wait, so that steady traffic is not held up again and again.
        if min(rewarded_ms) > self._waiting_since_ms + _LONGEST_WAIT_MS or not self._waiting_since_ms:
            self._waiting_since_ms = now_ms
        if now_ms >= self._waiting_since_ms + (_LONGEST_WAIT_MS if is_quiet else _LONGEST_BUSY_WAIT_MS):
            return drawn
        self._looked_ms = now_ms if is_quiet else 0
        raise TooEarly

    def _now_ms(self) -> int:
        return server_time_ms(self._lease.client, self._lease.keys)

    def _is_starved(self, drawn: Silence, rated: list[Rated], rewarded_ms: list[int], now_ms: int) -> bool:
        """Whether over twice as many could be drawn after the longest wait, if no more feedback came."""
        if 2 * len(drawn.choices) >= sides.SILENT_PER_RATED * len(rated):
            return False
        later = self._draw(rated, rewarded_ms, now_ms + _LONGEST_WAIT_MS, is_quiet=True)
        return len(later.choices) > 2 * len(drawn.choices)

    def _draw(self, rated: list[Rated], rewarded_ms: list[int], now_ms: int, is_quiet: bool) -> Silence:
        before = self._log.committed()
        fresh = [rating_of(own, ms) for own, ms in zip(rated, rewarded_ms, strict=True)]
        state = self._following(before, rated, fresh, rewarded_ms)
        ratings = state.ratings
        first_ms, last_ms = self._period(state, rated, before.next_ms, now_ms, is_quiet)
        has_looked = len(ratings) >= sides.LEAST_RATINGS
        state.next_ms = max(before.next_ms or first_ms, last_ms + 1 if has_looked else 0)

        reward = sides.silence_reward(ratings)
        if reward is None:
            return state
        earlier = min(1.0, _COUNTED / max(1.0, before.rated + before.unrated))
        state.rated = before.rated * earlier
        state.unrated = before.unrated * earlier
        if first_ms <= last_ms:
            self._choose(state, rated, first_ms, last_ms, reward)
        if state.choices or before.HasField("reward"):
            state.reward = reward
        return state

    def _following(
        self, before: Silence, rated: list[Rated], fresh: list[Rating], rewarded_ms: list[int]
    ) -> Silence:
        """The state with a batch's ratings, and nothing drawn yet."""
        ratings = sides.latest([*before.ratings, *fresh])
        kinds = [*before.kinds, *(kind_of(own.record, own.choice.index) for own in rated)]
        return Silence(
            batches=before.batches + 1,
            ratings=ratings,
            kinds=list(dict.fromkeys(reversed(kinds)))[:_MAX_KINDS][::-1],
            patience_ms=max(sides.patience_ms(ratings), sides.patience_ms(fresh)),
            rewarded_ms=max(before.rewarded_ms, *rewarded_ms),
            logged_ms=max(before.logged_ms, *(own.logged_ms for own in rated)),
        )

    def _period(
        self, state: Silence, rated: list[Rated], next_ms: int, now_ms: int, is_quiet: bool
    ) -> tuple[int, int]:
        """It goes on from the last batch's, or is this one's own if that is taken out of turn.

        It lies between rated answers, so a client that rewards its newest answers first passes over none.
        """
        logged = sorted(own.logged_ms for own in rated)
        early_ms = logged[len(logged) // 10]  # a few very late rewards must not stretch it
        first_ms = min(next_ms, early_ms) if next_ms else logged[0]
        # While feedback still comes, its delays may be growing, so ages are measured up to what is known.
        clock_ms = now_ms if is_quiet else state.rewarded_ms
        # Under a short retention an answer must be ripe well before the log lets go of it.
        usual_ms = state.patience_ms // 2
        patience_ms = min(state.patience_ms, (usual_ms + lifetime_ms(self._config)) // 2)
        ripe_ms = max(clock_ms - patience_ms, now_ms - window_ms(self._config.rewards))
        # Answers that were logged together have no order, so the rest of them may be about to be rewarded.
        passed_ms = state.logged_ms if is_quiet else state.logged_ms - 1
        return first_ms, min(logged[-1], passed_ms, ripe_ms - 1, now_ms - LEAST_AGE_MS)

    def _choose(self, state: Silence, rated: list[Rated], first_ms: int, last_ms: int, reward: float) -> None:
        """Fills in the state's counts and choices."""
        chance = random.Random(f"{self._config.train.seed}:{state.batches}")
        kinds = set(state.kinds)
        counts = Counter[bool]()
        unused = []
        entries = max(_LEAST_ENTRIES, _ENTRIES_PER_RATED * len(rated))
        for own in self._log.sample(first_ms, last_ms, entries, chance):
            if kind_of(own.record, own.choice) not in kinds:
                continue
            counts[own.is_rated] += 1
            if not own.is_rated and own.drawn_by in (None, state.batches):
                choice = ReadyChoice(
                    inference_id=own.record.id, index=own.choice, entry=own.entry, reward=reward
                )
                unused.append(_Unrated(choice, own.record.context.user))
        state.rated += counts[True]
        state.unrated += counts[False]
        if not sides.is_often_silent(state.rated, state.unrated):
            return
        ratio = min(
            sides.SILENT_PER_RATED, counts[False] / counts[True] if counts[True] else sides.SILENT_PER_RATED
        )
        chance.shuffle(unused)
        state.choices.extend(self._without_floods(unused, rated)[: round(ratio * len(rated))])

    def _without_floods(self, unused: Sequence[_Unrated], rated: list[Rated]) -> list[ReadyChoice]:
        """Silence costs no say, so a user who only sends requests could otherwise supply all of one side."""
        if self._config.train.max_user_share == 1:
            return [own.choice for own in unused]
        given = Counter(own.record.context.user for own in rated)
        taken = Counter[str]()
        kept = []
        for choice, user in unused:
            taken[user] += 1
            if not user or taken[user] <= sides.SILENT_PER_RATED * (given[user] + 1):
                kept.append(choice)
        return kept


def _needs_no_other_side(choice: ReadyChoice) -> bool:
    """A small model may learn nothing from a text, so the reward beside one must still get its chance."""
    is_only_text = choice.HasField("feedback") and not choice.HasField("reward")
    return is_only_text or choice.HasField("correction") or choice.HasField("teacher")


def rating_of(rated: Rated, rewarded_ms: int) -> Rating:
    user = rated.record.context.user
    rater = 1 + int(Subject(USER, user).digest[:4], 16) if user else 0
    return Rating(value=rated.choice.reward, rater=rater, delay_ms=max(0, rewarded_ms - rated.logged_ms))
