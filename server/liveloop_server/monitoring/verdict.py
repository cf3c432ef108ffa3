"""How the live version stands against the base model, in a sentence and in numbers. Blocks."""

import math
from dataclasses import asdict, dataclass, field

import numpy as np

from liveloop_core.gates.canary.arms import HOLDBACK
from liveloop_core.gates.canary.experiment import read_tally
from liveloop_core.gates.canary.outcomes import REWARD
from liveloop_core.gates.canary.sequential import Interval, compare, growth_needed
from liveloop_core.gates.canary.tally import Tally
from liveloop_core.gates.canary.verdicts import MAX_HELD_BACK
from liveloop_core.gates.decline.comparison import MIN_UNITS
from liveloop_core.gates.lift.before_and_after import ALPHA, LEAST_BASE, Lift, measure
from liveloop_core.gates.lift.earnings import MAX_REWARDS, Earnings
from liveloop_core.monitoring.changes import CONFIG, SYSTEM_PROMPT, Changes
from liveloop_core.versions.decisions import Json
from liveloop_server.monitoring.evidence import Evidence
from liveloop_server.monitoring.launch import setting
from liveloop_server.policy import Policy

_MUCH = 1 / 3  # of the feedback is left out, and the sentence says so
_NEW_BASE = 200  # rewards, with which an eighth of the range of thumbs can show
_CHANGED = {CONFIG: "the config", SYSTEM_PROMPT: "the system prompt"}


@dataclass
class Verdict:
    sentence: str = ""
    outcome: str = "unknown"  # better, worse, undecided (with an interval), base (it is live) or unknown
    method: str = "before_after"  # or holdback
    versions: list[int] | None = None  # the first and the last that are pooled
    units: dict[str, int] = field(default_factory=dict)  # `served` and `base`
    reward: dict[str, float | None] = field(default_factory=dict)  # their means, and the interval
    more: int | None = None  # units that it will take to tell
    resolution: float | None = None
    changed: list[str] = field(default_factory=list)
    scale: list[float] | None = None  # the worst reward and the best

    def take(self, served: tuple[float, float], base: tuple[float, float], found: Interval | None) -> None:
        """Each side is a count and a mean."""
        sides = {"served": served, "base": base}
        self.units = {name: int(count) for name, (count, _) in sides.items()}
        self.reward = {name: mean if count else None for name, (count, mean) in sides.items()}
        self.reward |= found._asdict() if found else dict.fromkeys(Interval._fields)
        if found:
            self.outcome = "better" if found.low > 0 else "worse" if found.high < 0 else "undecided"


def describe_verdict(policy: Policy, evidence: Evidence, changes: Changes) -> Json:
    earnings = Earnings.read(policy.client, policy.name)
    earnings.catch_up(policy.registry, evidence.release.latest)
    has_holdback = policy.config.release.holdback.share
    tally = read_tally(policy.client, policy.name, HOLDBACK) if has_holdback else None
    return asdict(judge(evidence, earnings, tally, changes))


def judge(evidence: Evidence, earnings: Earnings, tally: Tally | None, changes: Changes) -> Verdict:
    live = evidence.release.version
    verdict = _by_holdback(evidence, earnings, tally) if tally and live else None
    if verdict is None:
        verdict = _before_and_after(evidence, measure(earnings, live, changes.latest_ms), earnings.silence)
    verdict.sentence = evidence.launch.with_place_of_settings(verdict.sentence)
    verdict.scale = earnings.ends()
    return verdict


def _by_holdback(evidence: Evidence, earnings: Earnings, tally: Tally) -> Verdict | None:
    """This period's evidence, or the last one's while only that tells. None while both have too little."""
    config = evidence.config.release.canary
    live = evidence.release.version

    def is_undone(version: int) -> bool:
        return not earnings.leads_to(live, np.array([version]))[0]

    periods = []
    served = tally.treated[REWARD]
    base = tally.control[REWARD]
    found = compare(served, base, config.alpha)
    if found and min(served.count, base.count) >= config.min_units and not is_undone(tally.number):
        verdict = Verdict(method=HOLDBACK)
        verdict.take((served.count, served.mean), (base.count, base.mean), found)
        growth = growth_needed(served, base, config.alpha, abs(found.difference))
        if verdict.outcome == "undecided" and growth and growth * tally.control.units <= MAX_HELD_BACK:
            verdict.more = _rounded((growth - 1) * (served.count + base.count))
        periods.append((verdict, found, "what was served in this period"))

    last = tally.before
    if last and "version" in last and not is_undone(last["version"]):
        units = last["units"]
        reward = last["reward"]
        if min(units.values()) >= config.min_units and reward["difference"] is not None:
            verdict = Verdict(method=HOLDBACK)
            found = Interval(reward["difference"], reward["low"], reward["high"])
            verdict.take((units["served"], reward["served"]), (units["base"], reward["base"]), found)
            periods.append((verdict, found, "what was served in the last period"))
    if not periods:
        return None

    verdict, found, subject = next((own for own in periods if own[0].outcome != "undecided"), periods[0])
    sentences = [_figures(verdict, f"{subject} earned", found, config.alpha)]
    sentences.append("This compares with a random holdback.")
    if verdict.more:
        sentences.append(f"About {verdict.more} more rated users or requests will tell, if that holds.")
    verdict.sentence = " ".join(sentences)
    return verdict


def _before_and_after(evidence: Evidence, lift: Lift, silence: float | None) -> Verdict:
    live = evidence.release.version
    verdict = Verdict(versions=list(lift.versions) if lift.versions else None, resolution=lift.resolution)
    verdict.take((lift.recent.count, lift.recent.mean), (lift.base.count, lift.base.mean), lift.interval)
    noun = "episode" if (evidence.episodes or {}).get("finished") else "reward"
    noun = noun if silence is None else evidence.kind.removesuffix("s")
    of_base = _counted(int(lift.base.count), noun)
    if lift.more:
        verdict.more = _rounded(lift.more / max(1 - lift.left_out, 0.01))

    if not live:
        verdict.outcome = "base"
        earned = f"it earns {lift.base.mean:.3g} over {of_base}, which new versions are held against"
        sentences = [f"The base model is live: {earned if lift.base.count else f'it has no {noun}s yet'}."]
    elif lift.base.count < LEAST_BASE:
        since = " since the rewards' settings changed" if lift.is_redefined else ""
        sentences = [
            f"Cannot tell whether version {live} is better: the base model has {of_base}{since}.",
            _what_would_tell(evidence, lift, noun),
        ]
    elif lift.recent.count < MIN_UNITS:
        sentences = [
            f"Too early to tell: version {live} needs about {_counted(verdict.more or 1, f'more {noun}')} "
            "for a first comparison with the base model."
        ]
    elif not lift.interval:
        sentences = [
            f"Cannot tell whether version {live} is better: it and the base model have earned "
            f"{lift.base.mean:.3g} nearly every time. It takes rewards that differ."
        ]
    else:
        verdict.changed = lift.changed
        sentences = [_figures(verdict, _subject(lift, live), lift.interval, ALPHA), _caveat(lift)]
        if verdict.more:
            sentences.append(f"About {verdict.more} more {noun}s will tell, if that difference holds.")
        elif verdict.outcome == "undecided":
            smallest = f"With the base model's {of_base}, only a difference above {lift.resolution:.2g}"
            sentences += [f"{smallest} can show.", _what_would_tell(evidence, lift, noun)]

    if silence is not None:
        sentences.append(f"The feedback has one side, so unrated {evidence.kind} count as {silence:g}.")
    verdict.sentence = " ".join(filter(None, [*sentences, _whose_feedback(lift)]))
    return verdict


def _figures(verdict: Verdict, subject: str, found: Interval, alpha: float) -> str:
    undecided = "Too early to tell" if verdict.more else "No clear difference from the base model"
    answers = {"better": "Better than the base model", "worse": "Worse than the base model"}
    whose = "the base model's" if verdict.more else "its"
    # Two digits of the interval's width, and the same places throughout.
    places = min(12, max(0, 1 - math.floor(math.log10(max((found.high - found.low) / 2, 1e-12)))))
    served = f"{verdict.reward['served']:.{places}f}"
    base = f"{verdict.reward['base']:.{places}f}"
    difference, low, high = (f"{value:+.{places}f}" for value in found)
    return (
        f"{answers.get(verdict.outcome, undecided)}: {subject} {served} against {whose} {base}, a difference "
        f"of {difference} ({100 * (1 - alpha):g}% interval {low} to {high})."
    )


def _subject(lift: Lift, live: int) -> str:
    first, last = lift.versions or (live, live)
    if first != last:
        return f"versions {first} to {last} together earn"
    return f"version {live} earns" if last == live else f"version {last}, which {live} comes from, earns"


def _caveat(lift: Lift) -> str:
    if not lift.changed:
        return "This is before and after, so other traffic could explain it."
    changed = " and ".join(_CHANGED[what] for what in lift.changed)
    return f"This is before and after, and {changed} {'have' if lift.changed[1:] else 'has'} changed since."


def _whose_feedback(lift: Lift) -> str:
    if lift.users == 1:
        return "All of the feedback is one user's."
    if lift.users and lift.left_out > _MUCH:
        return "Only users who have rated both count."
    if lift.users:
        return "The feedback is from only a few users."
    if lift.left_out > _MUCH:
        return "One user gave much of the feedback, and counts only as much as the next busiest."
    return ""


def _what_would_tell(evidence: Evidence, lift: Lift, noun: str) -> str:
    """Serving the base model again needs no restart, and works with any number of users."""
    config = evidence.config
    # A holdback keeps whole users back, and so needs many.
    if config.release.holdback.share and not lift.users:
        least = config.release.canary.min_units
        return f"The holdback will tell, from when {least} of its users or requests have been rated."
    ways = []
    wanted = _rounded(max(_NEW_BASE, 3 * lift.base.count))
    if wanted <= MAX_REWARDS and not evidence.release.held:  # `resume` would end the rest
        ways.append(
            f"serve the base model for {wanted} {noun}s with {evidence.command('reload', 0)}, and then run "
            + " and ".join(_way_back(evidence))
        )
    can_hold_back = not (config.has_large_versions or config.train.strict_on_policy or lift.users)
    if can_hold_back and not (ways and evidence.launch.config_lines):
        ways.append(f"set {setting('release.holdback.share', 0.1)}")
    return f"To tell more, {'; or '.join(ways)}." if ways else ""


def _way_back(evidence: Evidence) -> list[str]:
    """From a pin on the base model to how things stand now."""
    release = evidence.release
    if release.pinned:
        return [evidence.command("reload", release.version)]
    commands = [evidence.command("resume")]
    if not evidence.config.own_release.follows_at_once:
        commands.append(evidence.command("promote", release.version))
    if release.paused:
        commands.append(evidence.command("pause"))
    return commands


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _rounded(count: float) -> int:
    """Up, to two digits."""
    step = int(10 ** max(0, len(str(int(count))) - 2))
    return max(1, math.ceil(count / step)) * step
