"""Units whose time has come: closed, with their choices dropped or queued for a batch, or put off."""

from liveloop_core.config import PolicyConfig, RewardsConfig
from liveloop_core.log.due import DueUnits, JoinedEpisode, times_queued_again
from liveloop_core.log.finality import final_at, window_end
from liveloop_core.log.ids import CLOSED
from liveloop_core.log.revisions import Revision
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_trainer.join.groups import sealed_at
from liveloop_trainer.join.returns import settle
from liveloop_trainer.join.revising import revise

UNITS_PER_LOOK = 256
_UNITS_PER_CUT = 2048
# A unit is queued again at once so many times. Then its last word waits for the window's end, so that
# flipping a thumb buys no more updates.
PROMPT_REVISIONS = 2
_RETRY_MS = 500  # while its earlier word is being trained on


class Closing:
    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._units = DueUnits(lease, config)
        self._rewards = config.rewards

    def changes(self, now_ms: int) -> list[Change]:
        """One change for each of the next few things that are due."""
        due = self._units.read(now_ms, UNITS_PER_LOOK)
        decided = [self._decide(unit, episodes, now_ms) for unit, episodes in due.units.items()]
        return [*due.repairs, *decided, *due.expiries]

    def cut_short(self, count: int, logged_before_ms: int, now_ms: int) -> list[Change]:
        """Close the oldest units with the rewards that they have."""
        due = self._units.oldest(min(count, _UNITS_PER_CUT), now_ms)
        config = self._rewards.model_copy(update={"missing": "drop"})  # so early, silence says nothing
        closings = [
            self._units.close(unit, episodes, settle(episodes, config), now_ms)
            for unit, episodes in due.units.items()
            if not unit.startswith(CLOSED)
            and all(turn.logged_ms < logged_before_ms for episode in episodes for turn in episode.turns)
        ]
        return [*due.repairs, *closings]

    def _decide(self, unit: str, episodes: list[JoinedEpisode], now_ms: int) -> Change:
        if unit.startswith(CLOSED):
            return self._decide_again(unit, episodes, now_ms)
        final_ms = _closes_at(episodes, self._rewards)
        if final_ms > now_ms:
            change = self._units.put_off(unit, final_ms)
            self._units.mask_unshown(change, episodes)
            return change
        return self._units.close(unit, episodes, settle(episodes, self._rewards), now_ms)

    def _decide_again(self, unit: str, episodes: list[JoinedEpisode], now_ms: int) -> Change:
        config = self._rewards
        revision = revise(episodes, settle(episodes, config)) if _is_whole(episodes) else Revision()
        if revision.moves:
            final_ms = _final_at(episodes, config)
            if not revision.queued_ids and times_queued_again(episodes) >= PROMPT_REVISIONS:
                final_ms = max(window_end(episode.turns, config) for episode in episodes)
            if final_ms > now_ms:
                return self._units.put_off(unit, final_ms)
        change = self._units.revise(unit, episodes, revision, now_ms)
        return change or self._units.put_off(unit, now_ms + _RETRY_MS)


def _is_whole(episodes: list[JoinedEpisode]) -> bool:
    """The rewards of a hash that has expired would seem to be taken back."""
    has_episodes = all(episode.snapshot for episode in episodes if episode.id)
    return has_episodes and all(b"entry" in turn.snapshot for episode in episodes for turn in episode.turns)


def _closes_at(episodes: list[JoinedEpisode], config: RewardsConfig) -> int:
    """If nothing more arrives. A unit that a deletion has emptied closes at once."""
    headers = [turn.header for episode in episodes for turn in episode.turns]
    return max(sealed_at(headers, config), _final_at(episodes, config))


def _final_at(episodes: list[JoinedEpisode], config: RewardsConfig) -> int:
    """Once one member has a reward, the others wait for theirs, which are to be compared with it."""
    slots = [turn.slots for episode in episodes for turn in episode.turns]
    slots += [episode.slots for episode in episodes if episode.slots]
    is_unrated = not any(told.values for own in slots for told in own.feedback)
    finals = (final_at(own.turns, own.slots, config, teacher_suffices=is_unrated) for own in episodes)
    return max(finals, default=0)
