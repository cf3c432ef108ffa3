"""Units whose time has come: closed, with their choices dropped or queued for a batch, or put off."""

from liveloop_core.config import PolicyConfig, RewardsConfig
from liveloop_core.log.due import DueUnits, JoinedEpisode
from liveloop_core.log.finality import final_at
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_trainer.join.groups import sealed_at
from liveloop_trainer.join.returns import settle

UNITS_PER_LOOK = 256


class Closing:
    def __init__(self, lease: Lease, config: PolicyConfig) -> None:
        self._units = DueUnits(lease, config)
        self._rewards = config.rewards

    def changes(self, now_ms: int) -> list[Change]:
        """One change for each of the next few things that are due."""
        due = self._units.read(now_ms, UNITS_PER_LOOK)
        decided = [self._decide(unit, episodes, now_ms) for unit, episodes in due.units.items()]
        return [*due.repairs, *decided, *due.expiries]

    def _decide(self, unit: str, episodes: list[JoinedEpisode], now_ms: int) -> Change:
        final_ms = _closes_at(episodes, self._rewards)
        if final_ms > now_ms:
            return self._units.put_off(unit, final_ms)
        return self._units.close(unit, episodes, settle(episodes, self._rewards), now_ms)


def _closes_at(episodes: list[JoinedEpisode], config: RewardsConfig) -> int:
    """If nothing more arrives. A unit that a deletion has emptied closes at once."""
    headers = [turn.header for episode in episodes for turn in episode.turns]
    finals = [final_at(episode.turns, episode.slots, config) for episode in episodes]
    return max([sealed_at(headers, config), *finals])
