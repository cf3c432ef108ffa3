"""How late clicks come, so that an impression counts as a miss only as far as its click would have come.

If a share F(t) of all clicks comes within t, then an item's own share is F(t) ** exp(pace). Its pace is
fitted with the click model, so an item whose clicks are slow is not taken for one that has few.
"""

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
Delays = npt.NDArray[np.int64]  # a row for each click: its impression's key, when that was, and the delay

MAX_DELAYS = 4096
_LEAST_SHARE = 0.01


def with_more(known: Delays, fresh: Delays) -> Delays:
    """Those of the newest impressions, and in the order in which they came."""
    both = np.concatenate([known, fresh])
    return both[np.sort(np.argsort(both[:, 1], kind="stable")[-MAX_DELAYS:])]


class Arrivals:
    """Lynden-Bell's estimate of F, which allows for the slow clicks that young impressions are still owed."""

    def __init__(self, delays: Delays, now_ms: int) -> None:
        self._delays = np.sort(delays[:, 2])
        ages = np.sort(np.maximum(now_ms - delays[:, 1], delays[:, 2]))
        # For each delay, the clicks that came within it, of impressions that are at least so old. One more
        # is counted, or the first few clicks could make the share 0.
        at_risk = np.arange(2, len(ages) + 2) - np.searchsorted(ages, self._delays)
        self._shares = np.append(np.cumprod((1 - 1 / at_risk)[::-1])[::-1], 1.0)

    def share_within(self, waits_ms: npt.NDArray[np.int64]) -> Floats:
        shares: Floats = self._shares[np.searchsorted(self._delays, waits_ms, "right")]
        return shares.clip(_LEAST_SHARE)

    def rank_of(self, delays_ms: npt.NDArray[np.int64]) -> Floats:
        """From 0 for the quickest click to 1. Equal delays get the middle of their span."""
        return (self.share_within(delays_ms - 1) + self.share_within(delays_ms)) / 2

    def delay_at(self, share: float) -> int:
        """Within which so many of the clicks come."""
        at = np.searchsorted(self._shares[1:], share)
        return int(self._delays[at]) if len(self._delays) else 0
