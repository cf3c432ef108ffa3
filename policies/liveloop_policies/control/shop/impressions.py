"""What was shown and what it earned: a row for each item, and from those the evidence for a fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from liveloop_core.log.ids import number_of
from liveloop_core.log.sides import is_often_silent
from liveloop_core.log.step_rows import Steps
from liveloop_policies.control.shop.delays import Arrivals, Delays, Floats
from liveloop_policies.control.spaces import Spaces
from liveloop_policies.training.buffer import NOBODY
from liveloop_policies.training.samples import Sample

Integers = npt.NDArray[np.int64]

_FENCE = 3  # times the amount that one in a hundred reaches
_HALF_WEIGHT_AGE = 6000  # clicks. The weight falls as one over the root of the age
_MISSES_PER_CLICK = 6  # that a fit reads; more would add little. Of the newest it reads up to four times that
_NEWEST = 300  # clicks
_CLICKS_PER_ERA = 48  # for each position
_USER_BURST = 32  # impressions
_TIMES_THE_MEAN = 4  # of the other users


def item_type(spaces: Spaces) -> np.dtype[np.void]:
    item = (spaces.candidate.width,)
    fields: list[Any] = [("key", "<i8"), ("created_ms", "<i8"), ("reward", "<f8"), ("position", "<i4")]
    fields += [("observation", "<f4", (spaces.observation.width,)), ("item", "<f4", item)]
    return np.dtype([*fields, ("other", "<f4", item), ("is_silent", "|b1")])


def items_shown(sample: Sample, step: np.void, kind: np.dtype[np.void], is_list: bool) -> Steps:
    """`other` is a candidate drawn evenly from the step's, which tells what the catalogue is like.

    A position that was not shown has a row too, whose reward is NaN. So a late report of one changes the rows
    where they lie, and does not make the buffer move all the others.
    """
    shown = step["action"].astype(np.intp) - is_list
    positions = np.flatnonzero(shown >= 0)
    rewards = np.zeros(len(shown))
    rewards[: len(sample.position_rewards)] = sample.position_rewards[: len(shown)]
    told = rewards[positions]
    rows = np.zeros(len(positions), kind)
    record = sample.answer.record
    key = number_of(record.id)
    offered = np.flatnonzero(step["action_mask"])
    for_the_page = (sample.reward or 0.0) - np.nansum(told)
    rows["key"] = key
    rows["created_ms"] = record.created_ms
    rows["reward"] = told + for_the_page / max(1, int(np.count_nonzero(~np.isnan(told))))
    rows["position"] = positions
    rows["observation"] = step["observation"]
    rows["item"] = step["candidates"][shown[positions]]
    rows["other"] = step["candidates"][offered[key % len(offered)]]
    rows["is_silent"] = sample.is_silent
    return rows


def are_comparable(rows: Steps, is_full: bool) -> npt.NDArray[np.bool_]:
    """Those that were shown. A full buffer also gets the late clicks of times whose misses it has let go."""
    are_shown: npt.NDArray[np.bool_] = ~np.isnan(rows["reward"])
    if is_full and rows["is_silent"].any():
        are_shown &= rows["created_ms"] >= rows["created_ms"][rows["is_silent"]].min()
    return are_shown


@dataclass(frozen=True)
class Evidence:
    """The rows that a fit reads. Amounts are counted in clicks, and so are ages."""

    rows: Steps
    outcomes: Floats  # above 0 for a gain, and below it for a loss
    weights: Floats
    are_typical: npt.NDArray[np.bool_]  # not of a user who has been cut to under half of the usual weight
    ages: Floats
    strata: Integers  # rows of one position in one era, which are compared with each other
    ripeness: Floats  # the share of clicks that comes within the row's age
    ranks: Floats  # of its click's delay among all; NaN where it has none, or that is not known
    clicks: float  # in all the rows that are kept
    rated: int  # impressions among those that have had a reward


def gather(rows: Steps, weights: Floats, users: Integers, delays: Delays, now_ms: int) -> Evidence | None:
    """None if the rows hold no signal."""
    order = np.argsort(rows["created_ms"], kind="stable")
    weights = weights[order]
    rewards = rows["reward"][order]
    is_silent = rows["is_silent"][order]
    waits = now_ms - rows["created_ms"][order]
    arrivals = Arrivals(delays, now_ms)
    if not _has_signal(rewards, is_silent, waits, arrivals):
        return None

    usual = rewards[is_silent][-1] if is_silent.any() else np.quantile(rewards, 0.5, method="lower")
    outcomes = _in_clicks(np.where(is_silent, 0.0, rewards - usual), users[order])
    sizes = np.abs(outcomes) * weights
    clicks = float(sizes.sum())
    if not clicks:
        return None
    # By weight, or one user's flood would make all that the others did seem long ago.
    later = weights.sum() - weights.cumsum()
    ages = clicks * later.clip(0) / max(later[0], 1e-9)
    positions = rows["position"][order].astype(np.int64)
    places = int(positions.max()) + 1
    # The oldest era takes the remainder, since one with hardly a click would teach nothing.
    eras = np.minimum(ages // (_CLICKS_PER_ERA * places), max(0, clicks // (_CLICKS_PER_ERA * places) - 1))

    # By its key, so that each fit reads much the same misses.
    lots = (rows["key"][order] // 7 + 0x9E3779B1 * positions) % (1 << 20) / (1 << 20)
    rate = _MISSES_PER_CLICK * np.count_nonzero(outcomes) / len(order)
    chances = np.where(outcomes == 0, np.minimum(1, rate * (1 + 3 * np.exp(-ages / _NEWEST))), 1)
    read = np.flatnonzero(lots < chances)
    kept = rows[order[read]]

    ripeness = np.ones(len(read))
    ranks = np.full(len(read), np.nan)
    if is_silent[-max(places, len(order) // 10) :].any():  # else every row has had its word
        ripeness = arrivals.share_within(waits[read])
        known = dict(zip(delays[:, 0].tolist(), arrivals.rank_of(delays[:, 2]).tolist(), strict=True))
        clicked = np.flatnonzero(outcomes[read])
        ranks[clicked] = [known.get(key, np.nan) for key in kept["key"][clicked].tolist()]
    return Evidence(
        rows=kept,
        outcomes=outcomes[read],
        weights=weights[read] / chances[read] / np.sqrt(1 + 3 * ages[read] / _HALF_WEIGHT_AGE),
        are_typical=weights[read] >= weights[read].max() / 2,
        ages=ages[read],
        strata=eras[read].astype(np.int64) * places + positions[read],
        ripeness=ripeness,
        ranks=ranks,
        clicks=clicks,
        rated=len(np.unique(rows["key"][~rows["is_silent"]])),
    )


def limit_users(weights: Floats, users: Integers, show: int) -> Floats:
    """Silence costs no say, so one who only asks could bury an item. Each unnamed impression is a person."""
    parties, places = np.unique(users, return_inverse=True)
    totals = np.bincount(places, weights)
    is_named = parties != NOBODY
    others = is_named.sum() - 1 + totals[~is_named].sum() / show
    if others < 2:  # there is no crowd to protect
        return weights
    allowed = _USER_BURST * show + _TIMES_THE_MEAN * (totals.sum() - totals) / others
    limited: Floats = weights * np.where(is_named, np.minimum(1, allowed / totals), 1)[places]
    return limited


def _has_signal(
    rewards: Floats, is_silent: npt.NDArray[np.bool_], waits: Integers, arrivals: Arrivals
) -> bool:
    """The same reward on every impression is none, though the youngest are still silent."""
    if is_silent.all():
        return False
    if np.ptp(rewards[~is_silent]) > 0:
        return True
    for share in (0.5, 0.95):
        old = is_silent[waits > 2 * arrivals.delay_at(share)]
        unexplained = old.sum() - (1 - share) * len(old)
        if is_often_silent(len(old) - unexplained, unexplained):
            return True
    return False


def _in_clicks(amounts: Floats, users: Integers) -> Floats:
    """Scaled so that their variance is about their mean, as that of clicks is. A wild one is tamed first."""
    at = np.flatnonzero(amounts)
    if not len(at):
        return amounts
    # Each user counts once, with their largest.
    _, parties = np.unique(np.where(users[at] == NOBODY, -1 - at, users[at]), return_inverse=True)
    largest = np.zeros(parties.max() + 1)
    np.maximum.at(largest, parties, np.abs(amounts[at]))
    fence = _FENCE * np.quantile(largest, 0.99, method="lower")
    tamed: Floats = amounts.clip(-fence, fence) / fence
    return tamed * float(np.abs(tamed).sum() / np.square(tamed).sum())
