"""What recent versions earn, less what the base model earned while it was served.

The pool of recent rewards slides, so each time that it has been filled anew, luck gets another try. A
confidence sequence is for a sum that only grows, and would be left sooner or later. So the radius has two
terms. The largest of N normal errors is expected within sqrt(2 ln N) of their standard error, which pays for
the pool's N fillings so far. Around that, the base model's error and the pool's get an ordinary bound.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from liveloop_core.gates.canary.sequential import Interval, Moments
from liveloop_core.gates.decline.comparison import MIN_UNITS
from liveloop_core.gates.decline.samples import CROWD, GROUPS, limits, moments_of, z_score
from liveloop_core.gates.lift.earnings import MAX_REWARDS, Earnings, Rows
from liveloop_core.monitoring.changes import CONFIG, REWARDS, SYSTEM_PROMPT

ALPHA = 0.05
LEAST_BASE = 3  # rewards. Fewer could all be clipped as outliers

# Half of the error is for the looks so far, and the rest is left for those to come.
_Z = NormalDist().inv_cdf(1 - ALPHA / 4)
_WHOLE = 64  # up to so many rewards are all pooled. Of more, the newer half is
_STRETCHES = (40, 80, 160, 320, 640)
_BREAK_Z = 5.0  # so high that luck alone does not cut the pool short
_LEAD = 4  # by which the busiest user may be ahead of the next


@dataclass(frozen=True)
class Lift:
    recent: Moments
    base: Moments
    versions: tuple[int, int] | None  # the first and the last that are pooled
    users: int | None  # how many gave the feedback, if they are too few for a crowd
    left_out: float  # the share of the feedback that does not count, as one user gave too much of it
    changed: list[str]  # what has changed since the oldest of the rewards
    is_redefined: bool  # whether rewards have been given another meaning, which voids those before
    interval: Interval | None = None
    more: int | None = None  # rewards until it leaves out 0, if the difference stays. None if it never will
    resolution: float | None = None  # the smallest difference that any number of them could show


class Errors(NamedTuple):
    of_base: float  # the variance of its mean
    of_one: float  # of one recent reward
    reach: float  # from the lowest reward to the highest

    def radius(self, pooled: float, seen: float) -> float:
        """With so many rewards in the pool, of so many since the base model."""
        of_pool = self.of_one / pooled + (self.reach / pooled) ** 2
        # The pool is at least half of what is kept, so a reward renews at most 2 / kept of it.
        kept = min(seen, MAX_REWARDS)
        fillings = 1 + 2 * math.log(kept / MIN_UNITS) + 2 * (seen - kept) / kept
        return math.sqrt(2 * math.log(fillings) * of_pool) + _Z * math.sqrt(self.of_base + of_pool)


def measure(earnings: Earnings, live: int, changed_ms: dict[str, int]) -> Lift:
    """`changed_ms` is when each kind of change last took place."""
    trained = earnings.trained.rows()
    line, base = _comparable(
        trained[earnings.leads_to(live, trained["version"])], earnings.base.rows(), changed_ms
    )
    pool = _pool(line)
    heard = np.concatenate([pool, base])
    users = len(np.unique(heard["group"]))
    is_few = users < CROWD and len(heard) >= MIN_UNITS  # a few anonymous requests would pass for a few users
    if users >= CROWD:
        pool, base = _fair(pool, base)
    elif is_few:
        pool, base = _same_users(pool, base)
    both = np.concatenate([pool, base])
    if len(both):
        bounds = limits(both["reward"], both["group"], users >= CROWD)
        pool["reward"] = pool["reward"].clip(*bounds)
        base["reward"] = base["reward"].clip(*bounds)

    oldest_ms = both["served_ms"].min(initial=np.iinfo(np.int64).max)
    lift = Lift(
        recent=moments_of(pool["reward"]),
        base=moments_of(base["reward"]),
        versions=(int(pool["version"].min()), int(pool["version"].max())) if len(pool) else None,
        users=users if is_few else None,
        left_out=1 - len(both) / (len(heard) + int(heard["passed_over"].sum())) if len(heard) else 0.0,
        changed=[what for what in (CONFIG, SYSTEM_PROMPT) if changed_ms.get(what, 0) > oldest_ms],
        is_redefined=REWARDS in changed_ms,
    )
    if len(base) < LEAST_BASE or not live:
        return lift
    if len(pool) < MIN_UNITS:
        return replace(lift, more=MIN_UNITS - len(pool))
    if max(lift.recent.most, lift.base.most) == min(lift.recent.least, lift.base.least):
        return lift
    errors = _errors(lift, pool, base, users >= CROWD)
    return _with_interval(lift, errors, len(line) + earnings.trained.forgotten, live)


def _comparable(line: Rows, base: Rows, changed_ms: dict[str, int]) -> tuple[Rows, Rows]:
    """Never rewards of another meaning. And only those since the last change, where there are enough."""

    def since(time_ms: int) -> tuple[Rows, Rows]:
        return line[line["served_ms"] >= time_ms], base[base["served_ms"] >= time_ms]

    newest = since(max(changed_ms.values(), default=0))
    return newest if min(map(len, newest)) >= MIN_UNITS else since(changed_ms.get(REWARDS, 0))


def _pool(line: Rows) -> Rows:
    """The newer half, in whole versions, unless the very newest are clearly different."""
    if not len(line):
        return line
    ordered = line[np.argsort(line["version"], kind="stable")]
    size = max(len(line) // 2, min(len(line), _WHOLE))
    pool: Rows = ordered[ordered["version"] >= ordered["version"][-size]]
    rewards = pool["reward"].clip(*limits(pool["reward"], pool["group"], False))
    breaks = {
        stretch: abs(z_score(moments_of(rewards[-stretch:]), moments_of(rewards[:-stretch])))
        for stretch in _STRETCHES
        if stretch + MIN_UNITS <= len(pool)
    }
    clearest = max(breaks, key=breaks.__getitem__, default=None)
    return pool[-clearest:] if clearest and breaks[clearest] > _BREAK_Z else pool


def _fair(pool: Rows, base: Rows) -> tuple[Rows, Rows]:
    """In a crowd, the busiest user of each side keeps only as many rewards as the next, and the newest."""

    def capped(rows: Rows) -> Rows:
        sizes = np.bincount(rows["group"], minlength=GROUPS)
        runner_up, most = np.sort(sizes)[-2:]
        own = np.flatnonzero(rows["group"] == sizes.argmax())
        return np.delete(rows, own[: max(0, most - runner_up - _LEAD)])

    return capped(pool), capped(base)


def _same_users(pool: Rows, base: Rows) -> tuple[Rows, Rows]:
    """Among a few, one who has rated only one side would put their own strictness in place of a lift."""
    if not len(pool) or not len(base):
        return pool, base
    return pool[np.isin(pool["group"], base["group"])], base[np.isin(base["group"], pool["group"])]


def _design_effect(pool: Rows, base: Rows) -> float:
    """By what factor the variance grows, as the rewards of one user are alike.

    It is the jackknife's, which leaves out each user in turn. The sandwich's is too low with few users.
    """
    by_user = np.zeros(GROUPS)
    by_reward = 0.0
    for sign, side in ((1, pool), (-1, base)):
        deviations = side["reward"] - side["reward"].mean()
        others = len(side) - np.bincount(side["group"], minlength=GROUPS)
        by_user += sign * np.bincount(side["group"], deviations, GROUPS) / np.maximum(others, 1)
        by_reward += float(deviations @ deviations) / (len(side) - 1) ** 2
    users = len(np.union1d(pool["group"], base["group"]))
    return max(1.0, float(by_user @ by_user) / by_reward * (users - 1) / users) if by_reward else 1.0


def _errors(lift: Lift, pool: Rows, base: Rows, is_crowd: bool) -> Errors:
    sides = (lift.recent, lift.base)
    reach = max(side.most for side in sides) - min(side.least for side in sides)
    pooled = sum(side.squares for side in sides) / (len(pool) + len(base) - 2)
    recent_spread, base_spread = (max(pooled, side.squares / (side.count - 1)) for side in sides)
    design_effect = _design_effect(pool, base)
    of_base = design_effect * base_spread / len(base)
    sizes = np.bincount(base["group"])
    if len(base) < MIN_UNITS or (is_crowd and np.count_nonzero(sizes) < CROWD):
        # Too little to estimate a spread from, so it is the widest that fits, and a user counts once.
        voices = len(base) ** 2 / float(sizes @ sizes) if is_crowd else len(base)
        of_base = reach**2 / 4 / voices
    # A small side may not have met a rare outcome yet, so each is given the doubt of one such reward.
    return Errors(of_base + (reach / len(base)) ** 2, design_effect * recent_spread, reach)


def _with_interval(lift: Lift, errors: Errors, seen: int, live: int) -> Lift:
    pooled = int(lift.recent.count)
    is_at_rest = lift.versions == (live, live) and pooled > _WHOLE

    def more_for(needed: int) -> int:
        """While new versions come, the pool grows at half the pace of the feedback."""
        return needed - pooled if needed <= _WHOLE or is_at_rest else 2 * needed - min(seen, 2 * pooled)

    def radius_at(needed: int) -> float:
        return errors.radius(needed, seen + more_for(needed))

    difference = lift.recent.mean - lift.base.mean
    now = errors.radius(pooled, seen)
    largest = max(pooled, MAX_REWARDS // 2)
    low = max(difference - now, -errors.reach)
    high = min(difference + now, errors.reach)
    resolution = min(now, radius_at(largest), errors.reach)
    lift = replace(lift, interval=Interval(difference, low, high), resolution=resolution)
    if not resolution < abs(difference) <= now:
        return lift
    needed = pooled
    while needed < largest and radius_at(needed) >= abs(difference):
        needed = min(math.ceil(needed * 1.02), largest)
    return replace(lift, more=more_for(needed))
