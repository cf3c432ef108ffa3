"""What recent versions earn, less what the base model earned while it was served.

The base model's rewards stop coming, so the error of their mean is drawn once, and gets an ordinary bound.
The recent mean is looked at again and again, and gets the canary's confidence sequence. The two radii add as
independent errors do. One sequence for both would be a third wider, for looks that never take place.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from liveloop_core.gates.canary.sequential import Interval, Moments, mixture_radius
from liveloop_core.gates.decline.comparison import MIN_UNITS
from liveloop_core.gates.decline.samples import CROWD, GROUPS, limits, moments_of, z_score
from liveloop_core.gates.lift.earnings import MAX_REWARDS, Earnings, Rows
from liveloop_core.monitoring.changes import CONFIG, REWARDS, SYSTEM_PROMPT

ALPHA = 0.05

_BASE_Z = NormalDist().inv_cdf(1 - ALPHA / 4)  # for half of the error, on both sides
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
    if len(base) < MIN_UNITS or not live:
        return lift
    if len(pool) < MIN_UNITS:
        return replace(lift, more=MIN_UNITS - len(pool))
    if max(lift.recent.most, lift.base.most) == min(lift.recent.least, lift.base.least):
        return lift
    return _with_interval(lift, _design_effect(pool, base), len(line), live)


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
    pool = ordered[ordered["version"] >= ordered["version"][-size]]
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
    """By what factor the variance grows, as the rewards of one user are alike. It is the sandwich's."""
    shifts = np.concatenate(
        [
            (pool["reward"] - pool["reward"].mean()) / len(pool),
            (base["reward"].mean() - base["reward"]) / len(base),
        ]
    )
    groups = np.concatenate([pool["group"], base["group"]])
    by_group = np.bincount(groups, shifts)
    users = len(np.unique(groups))
    if users < 2 or not shifts.any():
        return 1.0
    return max(1.0, float(by_group @ by_group / (shifts @ shifts)) * users / (users - 1))


def _with_interval(lift: Lift, design_effect: float, in_line: int, live: int) -> Lift:
    recent = lift.recent
    base = lift.base
    pooled = (recent.squares + base.squares) / (recent.count + base.count - 2)
    reach = max(recent.most, base.most) - min(recent.least, base.least)

    def variance(side: Moments, count: float) -> float:
        # A small side may not have met a rare outcome yet, so it is given the doubt of one such reward.
        return design_effect * max(pooled, side.squares / (side.count - 1)) / count + (reach / count) ** 2

    def radius(count: float) -> float:
        of_base = _BASE_Z * math.sqrt(variance(base, base.count))
        return math.hypot(of_base, mixture_radius(variance(recent, count), count, ALPHA))

    difference = recent.mean - base.mean
    now = radius(recent.count)
    largest = max(recent.count, MAX_REWARDS // 2)
    interval = Interval(difference, max(difference - now, -reach), min(difference + now, reach))
    lift = replace(lift, interval=interval, resolution=radius(largest))
    if not radius(largest) < abs(difference) <= now:
        return lift

    needed = recent.count
    while radius(needed) >= abs(difference):
        needed = math.ceil(needed * 1.02)
    # While new versions come, the pool grows at half the pace of the feedback.
    is_at_rest = lift.versions == (live, live) and recent.count > _WHOLE
    more = needed - recent.count
    if needed > _WHOLE and not is_at_rest:
        more = 2 * needed - min(in_line, 2 * recent.count)
    return replace(lift, more=int(more))
