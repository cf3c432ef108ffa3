"""The decisions on a decline: which versions are good, when to compare with one, and when to go back.

A fall in the trend only raises a suspicion. A comparison with the last good version settles it. If that
version's own reward has fallen as well, there was a *break*: the traffic or the rewards have changed, and
nothing tells whether they are honest. So the version that was good before a break stays kept, whatever later
ones seem to earn, and is compared with again whenever the reward lies below what it once earned.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from liveloop_core.formats import FORMAT, require_known
from liveloop_core.gates.canary.sequential import Moments
from liveloop_core.gates.decline.comparison import SMALLEST_LOSS, Comparison, Result
from liveloop_core.gates.decline.samples import Observation, Window, deviation, moments_of, z_score
from liveloop_core.gates.decline.trend import Trend
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.decisions import Json
from liveloop_proto.v1.version_pb2 import Release

WATCH = "watch"  # its name in the audit log, and among the experiments

LOOK_EVERY = 20  # rewards. By count and not by time, so that the same rewards give the same decisions
_PERIOD = 100  # rewards that vouch for a version
_SHORT_PERIOD = 40  # is enough for one that earns clearly more than the good one did
_MAX_BREAKS = 3
_ONE_SIDE = 0.9  # of the rewards are one value
_FIRST_PATIENCE = 500  # rewards from a break until the kept versions are tried again; it doubles

# The chance of a false rollback is a budget, which each comparison takes a share of and each reward refills.
# So any 100,000 rewards risk at most 0.025 + 0.025.
_BUDGET = 0.025
_REFILL = _BUDGET / 100_000
_SHARE_FOR_GOOD = 0.25
_SHARE_FOR_OLDER = 0.05

_FIRST_REST = 1000  # rewards, after the second rollback in a row; it doubles
_CALM = 20_000  # rewards with no rollback end a row


class Kept(NamedTuple):
    version: int
    earned: float  # its mean reward, back when it was good


class Ruling(NamedTuple):
    action: Literal["compared", "cleared", "rolled_back", "resumed"]
    reason: str
    evidence: Json
    restores: int | None = None  # the version to serve, and to train on from


@dataclass
class Watch:
    live: int = 0
    since_ms: int = 0  # what was served before this has been undone, and its late rewards do not count
    rewards: int = 0  # counted so far
    trend: Trend = field(default_factory=Trend)

    good: Kept | None = None
    nominee: int = 0  # becomes the good version if the rewards that it and later ones earn are no lower
    period: list[float] = field(default_factory=list)  # those rewards
    base: Kept | None = None
    breaks: list[Kept] = field(default_factory=list)  # what was good before each, oldest first
    beaten: list[int] = field(default_factory=list)  # those that are not tried again before the next break
    peak: Kept | None = None  # the best since the last break, against which small losses add up

    comparison: Comparison | None = None
    comparisons: int = 0
    queue: list[Kept] = field(default_factory=list)  # to be compared with next
    budget: float = _BUDGET
    patience: int = 0
    retry_at: int = 0  # a count of rewards, as are the next two; 0: never

    rest_until: int = 0
    restored_at: int = 0
    restored: Moments = field(default_factory=Moments)  # what the version that was last restored earned
    rollbacks_in_a_row: int = 0
    last_rollback: Json | None = None  # for the status
    silence: float | None = None  # what an unrated answer counts as, while the feedback has one side

    @classmethod
    def adopt(cls, release: Release) -> "Watch":
        """Where Redis has lost the watch, the store's copy of the release still names a good version."""
        watch = cls(live=release.version, comparisons=release.comparison.number)
        if release.good:
            watch.good = Kept(release.good[0], 0.0)  # what it earns is measured anew
        return watch

    def observe(self, seen: Observation, now_ms: int, *, may_restore: bool = True) -> list[Ruling]:
        """The caller carries the rulings out, and writes `into` the release what has changed."""
        comparison = self.comparison
        is_in_turn = seen.comparison == (comparison.number if comparison else 0)
        if seen.served_ms < self.since_ms or not is_in_turn or not self.trend.window.admit(seen):
            return []
        self.rewards += 1
        self.budget = min(_BUDGET, self.budget + _REFILL)
        if comparison:
            comparison.add(seen, now_ms)
        else:
            self._note(seen)
        if self.rewards % LOOK_EVERY:
            return []
        return self._judge(comparison, now_ms, may_restore) if comparison else self._look(now_ms)

    def follow(self, release: Release, now_ms: int) -> None:
        """Take in what people and other gates have decided. Their word stands."""
        if self.comparison and self.comparison.number != release.comparison.number:
            self.abandon()
        if not release.held:
            self.rest_until = 0
        if release.pinned:
            if release.version < self.live:  # its late rewards would pass for a fall, once the pin is lifted
                self.since_ms = now_ms
            return
        has_gone_back = release.version < self.live
        self.live = release.version
        usable = {0, *(version for version in release.good if version <= self.live or not has_gone_back)}
        self.breaks = [kept for kept in self.breaks if kept.version in usable]
        self.queue = [kept for kept in self.queue if kept.version in usable]
        if self.peak and self.peak.version not in usable:
            self.peak = None
        if self.good and self.good.version not in usable:
            self.good = None
        if has_gone_back:
            self.since_ms = now_ms
            self.retry_at = 0
            self.abandon()
        if has_gone_back or (self.trend.best.count and not self.good):
            self.trend.forget_past(Moments())
            self.trend.begin_again(Moments())
        if has_gone_back or self.nominee not in usable:
            self._nominate()

    def into(self, release: Release) -> Release:
        """What the servers and the collection of old versions need to know."""
        after = Release()
        after.CopyFrom(release)
        kept = filter(None, (self.good, self.peak, *self.breaks, *self.queue))
        needed = {self.nominee, *(each.version for each in kept)}
        after.held = bool(self.rest_until)
        if not self.comparison:
            after.ClearField("comparison")
        else:
            needed.add(self.comparison.version)
            after.comparison.number = self.comparison.number
            after.comparison.version = self.comparison.version
        after.good[:] = sorted(needed.intersection(release.stored))
        return after

    def count_silence(self, silence: float | None) -> bool:
        """Measure anew with this as an unrated answer's reward, or with none. Says whether it does.

        Where the rewards that it holds have two sides, it stays with them: the model has become so good that
        one side is rare, and a decline would bring that back.
        """
        counts = Counter(self.trend.window.rewards)
        has_two_sides = max(counts.values(), default=0) < _ONE_SIDE * (counts.total() - 1)
        if silence == self.silence or (self.silence is None and has_two_sides):
            return False
        self.silence = silence
        self.trend = Trend()
        self.good = self.good and Kept(self.good.version, 0.0)
        self.base = self.peak = self.comparison = None
        self.breaks = []
        self.queue = []
        self.retry_at = 0
        self.restored = Moments()
        self._nominate()
        return True

    def abandon(self) -> None:
        """End any comparison undecided. If the reward stays low, another begins."""
        self.comparison = None
        self.queue = []
        self.trend.begin_again(self.trend.best)

    def forget(self, version: int) -> None:
        """One that cannot be loaded."""
        self.breaks = [kept for kept in self.breaks if kept.version != version]
        if self.peak and self.peak.version == version:
            self.peak = None
        if self.good and self.good.version == version:
            self.good = Kept(0, self.good.earned)

    def _note(self, seen: Observation) -> None:
        if not self.good:
            self.good = Kept(self.live, seen.reward)
            self._nominate()
        self.trend.count()
        if seen.version >= self.nominee:
            self.period.append(seen.reward)

    def _look(self, now_ms: int) -> list[Ruling]:
        trend = self.trend
        # No comparison can check a fall of the good version itself.
        fallen = trend.look(must_be_sure=self.good is not None and self.good.version == self.live)
        if not self.good or not trend.best.count:
            return []
        if not self.base:
            self.base = Kept(0, trend.best.mean)
            self.good = Kept(self.good.version, trend.best.mean)
        if fallen:
            return self._suspect(Kept(self.good.version, trend.best.mean), fallen, now_ms)
        self._vouch(self.good)
        if 0 < self.rest_until <= self.rewards:
            return self._end_rest("the rest is over")
        if 0 < self.retry_at <= self.rewards and trend.fresh >= _PERIOD:
            self.patience *= 2
            self.retry_at = self.rewards + self.patience
            unbeaten = [kept for kept in (*self.breaks, self.base) if kept.version not in self.beaten]
            self.queue = sorted(unbeaten, key=lambda kept: -kept.earned)
            return self._compare_next(trend.recent, now_ms)
        return []

    def _vouch(self, good: Kept) -> None:
        if len(self.period) < _SHORT_PERIOD:
            return
        usual = self.trend.window.clipped()
        period = moments_of(np.array(self.period).clip(usual.min(), usual.max()))
        is_no_lower = period.mean >= self.trend.best.mean
        is_higher = (period.mean - good.earned) * period.count**0.5 > 3 * deviation(period, self.trend.best)
        is_full = period.count >= _PERIOD
        if is_no_lower and (is_full or is_higher):
            self.good = Kept(self.nominee, period.mean)
        if is_full or (is_no_lower and is_higher):
            self._nominate()

    def _nominate(self) -> None:
        self.nominee = self.live
        self.period = []

    def _suspect(self, good: Kept, fallen: Moments, now_ms: int) -> list[Ruling]:
        self.good = good
        self._nominate()
        if good.version != self.live:
            return [self._compare(good, fallen, _SHARE_FOR_GOOD, now_ms)]
        # The good version itself earns less, so there is nothing to compare.
        self._note_break(good)
        self.trend.begin_again(Moments())  # that stretch was picked for being low
        self.trend.recent = fallen
        rulings = self._end_rest("the rewards have changed") if self.rest_until else []
        return rulings + self._compare_next(fallen, now_ms)

    def _compare(self, kept: Kept, level: Moments, share: float, now_ms: int) -> Ruling:
        risk = self.budget * share
        self.budget -= risk
        self.comparisons += 1
        self.comparison = Comparison(self.comparisons, kept.version, kept.earned, risk, now_ms, now_ms)
        reason = f"the mean reward is {level.mean:.3g}, and was {kept.earned:.3g} with version {kept.version}"
        return Ruling("compared", reason, {"with": kept.version, "earned": kept.earned, "recent": level.mean})

    def _compare_next(self, level: Moments, now_ms: int) -> list[Ruling]:
        """With the next in the queue that once earned more than is earned now."""
        while self.queue:
            kept = self.queue.pop(0)
            if kept.version != self.live and kept.earned - level.mean > SMALLEST_LOSS * deviation(level):
                return [self._compare(kept, level, _SHARE_FOR_OLDER, now_ms)]
        return []

    def _judge(self, comparison: Comparison, now_ms: int, may_restore: bool) -> list[Ruling]:
        self.trend.window.trim()
        result = comparison.judge(self.trend.window.is_crowded)
        if not result.verdict:
            return []
        if not result.interval:  # too few users took part
            self.abandon()
            return [Ruling("cleared", "the comparison ends undecided", result.describe())]
        self.comparison = None
        rival = Kept(comparison.version, comparison.earned)
        is_good = rival == self.good
        is_break = is_good and self._sort_out(rival, result)
        self.trend.begin_again(result.earlier if is_good else self.trend.best)
        self._nominate()

        found = "{:+.3g} (from {:+.3g} to {:+.3g})".format(*result.interval)
        evidence = {"with": rival.version} | result.describe()
        if result.verdict == "no_worse":
            reason = f"it is not shown to earn less than version {rival.version} on the same traffic: {found}"
            return [Ruling("cleared", reason, evidence), *self._compare_next(result.live, now_ms)]
        reason = f"it earns less than version {rival.version} on the same traffic: {found}"
        if may_restore and not is_good:
            self._go_past_good(result.earlier)
        if may_restore:
            undone = {"version": self.live, "to": rival.version, "reason": reason}
            self.last_rollback = undone | {"time_ms": now_ms, "rewards": self.rewards}
            self._restore(rival.version, result.earlier, now_ms, is_own_fault=is_good and not is_break)
        else:
            self.queue = []
            self.trend.begin_again(result.live)
        ruling = Ruling("rolled_back", reason, evidence, rival.version)
        return [ruling, *self._compare_next(result.earlier, now_ms)]

    def _sort_out(self, good: Kept, result: Result) -> bool:
        """After a comparison with the good version, say what to try next. Returns whether it was a break."""
        if z_score(self.trend.best, result.earlier) > 3:
            self._note_break(good)
            return True
        if result.verdict == "no_worse":
            self.queue = [self.peak] if self.peak and self.peak.version != good.version else []
            self.peak = max(filter(None, (self.peak, good)), key=lambda kept: kept.earned)
        return False

    def _note_break(self, good: Kept) -> None:
        others = [kept for kept in self.breaks if kept.version != good.version]
        same = [kept for kept in self.breaks if kept.version == good.version]
        self.queue = others[::-1]
        if len(others) >= _MAX_BREAKS:  # the newest stays, and of the rest those that earned most
            others.remove(min(others[:-1], key=lambda kept: kept.earned))
        self.breaks = [*others, max([good, *same], key=lambda kept: kept.earned)]
        self.beaten = []
        self.peak = None
        self.trend.forget_past(self.trend.best)
        self.patience = _FIRST_PATIENCE
        self.retry_at = self.rewards + self.patience

    def _go_past_good(self, winner: Moments) -> None:
        """An older version has beaten the live one. The good one may be better still."""
        earns = self.trend.best.mean
        if self.good and earns > winner.mean:
            self.queue.insert(0, Kept(self.good.version, earns))
        elif self.good:
            self.beaten.append(self.good.version)

    def _restore(self, version: int, earns: Moments, now_ms: int, is_own_fault: bool) -> None:
        self.live = version
        self.since_ms = now_ms
        self.good = Kept(version, earns.mean)
        self.peak = None
        self._nominate()
        self.trend.forget_past(Moments())
        self.trend.begin_again(earns)
        if not is_own_fault:
            return
        # Training that only leads back here is given ever longer rests, so it takes ever less of the traffic.
        has_gained = self.restored.count and z_score(earns, self.restored) > 3
        if has_gained or self.rewards - self.restored_at > _CALM:
            self.rollbacks_in_a_row = 0
        self.rollbacks_in_a_row += 1
        if self.rollbacks_in_a_row > 1:
            self.rest_until = self.rewards + _FIRST_REST * 2 ** (self.rollbacks_in_a_row - 2)
        self.restored = earns
        self.restored_at = max(self.rewards, self.rest_until)

    def _end_rest(self, reason: str) -> list[Ruling]:
        """What was trained meanwhile has never met a user, so the trainer starts from the live version."""
        self.rest_until = 0
        self.restored_at = self.rewards
        return [Ruling("resumed", f"{reason}, and new versions are served again", {}, self.live)]

    def encode(self) -> str:
        fields = {"format": FORMAT, **vars(self)}
        if self.silence is None:  # a replica of an earlier release may yet take the watch over
            del fields["silence"]
        return json.dumps(fields, default=vars, separators=(",", ":"))

    @classmethod
    def decode(cls, text: bytes) -> "Watch":
        fields = json.loads(text)
        require_known("the watch", fields.pop("format"))
        trend = fields["trend"]
        trend["window"] = Window(**trend["window"])
        for name in ("first", "best", "former", "recent"):
            trend[name] = Moments(**trend[name])
        fields["trend"] = Trend(**trend)
        fields["restored"] = Moments(**fields["restored"])
        fields["comparison"] = fields["comparison"] and Comparison(**fields["comparison"])
        for name in ("good", "base", "peak"):
            fields[name] = fields[name] and Kept(*fields[name])
        for name in ("breaks", "queue"):
            fields[name] = [Kept(*kept) for kept in fields[name]]
        return cls(**fields)


def read_watch(client: Redis, instance: str) -> Watch | None:
    text = client.get(Keys(instance).experiment(WATCH))
    return Watch.decode(text) if text else None


def write_watch(lease: Lease, watch: Watch) -> None:
    lease.apply(Change(commands=[("SET", lease.keys.experiment(WATCH), watch.encode())]))
