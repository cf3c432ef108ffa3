"""What the evidence says of a canary, and of the holdback."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from liveloop_core.config import CanaryConfig, GuardConfig, ReleaseConfig
from liveloop_core.gates.canary.outcomes import REWARD, guard_metric
from liveloop_core.gates.canary.sequential import Interval, compare, growth_needed
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.units import format_duration
from liveloop_core.versions.decisions import Finding, Json

MAX_UNITS = 1_000_000  # a canary that has seen so many has timed out
MAX_HELD_BACK = 2000  # in a period, so that a long good run cannot hide a late decline
MAX_PERIODS = 7  # that the comparison goes on for undecided, where it does not hear those who come back

_ON_TIMEOUT: dict[str, Literal["pass", "skip", "rollback"]] = {
    "promote": "pass",
    "skip": "skip",
    "rollback": "rollback",
}
_CANARY_SIDES = ("candidate", "live")
_HOLDBACK_SIDES = ("served", "base")


class Verdict(NamedTuple):
    name: str  # better, no_worse, worse, vetoed or timed_out
    action: Literal["pass", "skip", "rollback"]
    reason: str


def judge_canary(tally: Tally, config: CanaryConfig, seconds: float) -> Verdict | None:
    """`seconds` is how long it has had traffic."""
    reward = _interval(tally, REWARD, config)
    if reward and reward.high < 0:
        return Verdict("worse", "rollback", f"its reward is lower: {_spell(reward)}")
    for name, guard, found in _guards(tally, config):
        if _is_past(guard, found.high, found.low):
            return Verdict("vetoed", "rollback", f"the guard {name!r} vetoes it: {_spell(found)}")
    doubt = next(_guards_in_doubt(tally, config), None)
    if reward and reward.low > 0 and not doubt:
        return Verdict("better", "pass", f"its reward is higher: {_spell(reward)}")
    if reward and reward.low > -config.margin and not doubt:
        return Verdict(
            "no_worse", "pass", f"it loses less than the margin of {config.margin:g}: {_spell(reward)}"
        )
    if seconds >= config.timeout or tally.treated.units + tally.control.units >= MAX_UNITS:
        spent = format_duration(config.timeout) if seconds >= config.timeout else f"{MAX_UNITS} units"
        action = _ON_TIMEOUT[config.on_timeout]
        reason = f"it is undecided after {spent}"
        if doubt:
            action = "skip" if action == "pass" else action
            reason += f", with the mean of the guard {doubt!r} past its limit"
        return Verdict("timed_out", action, reason)
    return None


def as_finding(verdict: Verdict, tally: Tally, config: CanaryConfig) -> Finding:
    return Finding(verdict.action, verdict.reason, {"verdict": verdict.name} | describe_canary(tally, config))


def judge_holdback(tally: Tally, config: ReleaseConfig, seconds: float) -> Verdict | None:
    """Any verdict ends the period. The tally covers `seconds` of traffic."""
    lift = _interval(tally, REWARD, config.canary)
    margin = config.holdback.margin
    is_full = tally.control.units >= MAX_HELD_BACK or tally.treated.units >= MAX_UNITS
    if lift and lift.high < -margin:
        return Verdict("worse", "rollback", f"what is served earns less than the base model: {_spell(lift)}")
    if lift and lift.low > -margin and (is_full or seconds >= config.holdback.period):
        return Verdict("no_worse", "pass", f"the lift over the base model is {_spell(lift)}")
    is_deaf = tally.repeats > tally.treated.units + tally.control.units
    is_over = is_full or (is_deaf and seconds >= MAX_PERIODS * config.holdback.period)
    return Verdict("timed_out", "skip", "the period ends undecided") if is_over else None


def describe_canary(tally: Tally, config: CanaryConfig) -> Json:
    metrics = {REWARD: _figures(tally, REWARD, config.alpha, _CANARY_SIDES)}
    for metric in map(guard_metric, config.guards):
        metrics[metric] = _figures(tally, metric, config.alpha / len(config.guards), _CANARY_SIDES)
    return {"units": _units(tally, _CANARY_SIDES), "margin": config.margin, "metrics": metrics}


def describe_lift(tally: Tally, config: CanaryConfig) -> Json:
    lift = _figures(tally, REWARD, config.alpha, _HOLDBACK_SIDES)
    return {"units": _units(tally, _HOLDBACK_SIDES), "reward": lift}


def seconds_to_verdict(tally: Tally, config: CanaryConfig) -> float | None:
    """If traffic, spread and difference stay as they are. None while there is too little to go by."""
    sides = tally.treated[REWARD], tally.control[REWARD]
    found = compare(*sides, config.alpha)
    if not found:
        return None
    distance = max(found.difference + config.margin, -found.difference)  # to the nearer verdict
    growth = growth_needed(*sides, config.alpha, distance)
    if growth is None:
        return None
    growth = max(growth, config.min_units / min(side.count for side in sides))
    return (growth - 1) * max(0, tally.through_ms - tally.began_ms) / 1000


def _interval(tally: Tally, metric: str, config: CanaryConfig, tests: int = 1) -> Interval | None:
    treated = tally.treated[metric]
    control = tally.control[metric]
    has_enough = min(treated.count, control.count) >= config.min_units
    return compare(treated, control, config.alpha / tests) if has_enough else None


def _guards(tally: Tally, config: CanaryConfig) -> Iterator[tuple[str, GuardConfig, Interval]]:
    for name, guard in config.guards.items():
        found = _interval(tally, guard_metric(name), config, len(config.guards))
        if found:
            yield name, guard, found


def _guards_in_doubt(tally: Tally, config: CanaryConfig) -> Iterator[str]:
    """However few units have their metric: a rare reward may lag far behind the main one."""
    for name, guard in config.guards.items():
        treated = tally.treated[guard_metric(name)]
        control = tally.control[guard_metric(name)]
        difference = treated.mean - control.mean
        if treated.count and control.count and _is_past(guard, difference, difference):
            yield name


def _is_past(guard: GuardConfig, at_most: float, at_least: float) -> bool:
    has_dropped = guard.max_drop is not None and at_most < -guard.max_drop
    return has_dropped or (guard.max_rise is not None and at_least > guard.max_rise)


def _spell(found: Interval) -> str:
    return f"{found.difference:+.3g} (from {found.low:+.3g} to {found.high:+.3g})"


def _units(tally: Tally, names: tuple[str, str]) -> Json:
    return dict(zip(names, (tally.treated.units, tally.control.units), strict=True))


def _figures(tally: Tally, metric: str, alpha: float, names: tuple[str, str]) -> Json:
    sides = tally.treated[metric], tally.control[metric]
    means = {name: side.mean if side.count else None for name, side in zip(names, sides, strict=True)}
    found = compare(*sides, alpha)
    return means | (found._asdict() if found else dict.fromkeys(Interval._fields))
