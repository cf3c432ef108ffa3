"""What holds beside the gravest finding."""

import math
from collections import Counter
from collections.abc import Iterator

from liveloop_core.graders.grading import failed_count, graded_count
from liveloop_core.graders.tallies import FAILURES, MISSED, REPLIES, TEACHER, UNSUITED, Tally
from liveloop_core.log.fates import DELETED, GREEDY, LIMITED, OUTRUN, OVERRULED
from liveloop_core.log.shedding import SHED
from liveloop_core.units import format_duration, now_ms
from liveloop_server.monitoring.cures import advice_on_fates, larger_batches, window_of
from liveloop_server.monitoring.evidence import MANY, MOST, Evidence, share_of
from liveloop_server.monitoring.judge_and_teacher import notes_on_replies, notes_on_teacher
from liveloop_server.monitoring.launch import setting
from liveloop_server.monitoring.starvation import greedy_share

_FRESH_ROLLBACK = 1000  # rewards, for which one is mentioned
_NEEDS_NO_WORD = (DELETED, GREEDY, OUTRUN, LIMITED, OVERRULED)


def notes(evidence: Evidence) -> Iterator[str]:
    yield from _behind(evidence)
    yield from _shedding(evidence)
    yield from _left_out(evidence)
    yield from _failing_graders(evidence)
    yield from _judge_and_teacher(evidence)
    yield from _unread_hints(evidence)
    yield from _decline(evidence)
    yield from _resting(evidence)
    yield from _candidate(evidence)


def _behind(evidence: Evidence) -> Iterator[str]:
    if not evidence.is_behind:
        return
    text = f"The trainer is behind, with {evidence.books.counts['ready']} {evidence.kind} waiting"
    if evidence.outrun_share > MANY:
        text += f", and it skips {evidence.outrun_share:.0%} for fresher ones"
    remedy = "pace the simulator" if evidence.is_control else "give it a faster device"
    yield f"{text}: {remedy}, or set {larger_batches(evidence.config)}."


def _shedding(evidence: Evidence) -> Iterator[str]:
    if evidence.recent.counts[SHED]:
        yield "Redis is nearly full, so the oldest records go early and refuse feedback: raise its maxmemory."


def _left_out(evidence: Evidence) -> Iterator[str]:
    """Most of the traffic, while the rest may well be learned from."""
    advice = advice_on_fates(evidence)
    share, has_other_signal = greedy_share(evidence)
    if share > MOST and has_other_signal:
        yield f"{share:.0%} {advice[GREEDY]}."
    share = share_of(LIMITED, evidence.since_shift_in(LIMITED))
    if share > MANY:
        yield (
            f"{share:.0%} of the recent feedback is left out, as it comes from users who give far more than "
            f"the others: if you trust them, set {setting('train.max_user_share', 1.0)}."
        )
    for fate in evidence.recent.dropped:
        if fate in (*advice, *_NEEDS_NO_WORD):
            continue
        share = share_of(fate, evidence.since_shift_in(fate))
        if share > MOST:
            yield (
                f"{share:.0%} of the recent traffic is left out as `{fate}`: "
                f"{evidence.command('status', '--json')} has the trainer's report under `last_update`."
            )


def _failing_graders(evidence: Evidence) -> Iterator[str]:
    rewards = evidence.config.rewards
    for name in rewards.graders:
        counts = evidence.since_shift([failed_count(name)], [graded_count(name)]).counts
        if not counts[failed_count(name)]:
            continue
        is_judge = name in rewards.judges
        kind = "judge" if is_judge else "reward function"
        reason = evidence.grader_failures.get(name)
        last = f", last with: {reason.rstrip('.')}" if reason else ""
        share = f"{counts[failed_count(name)]} of {counts[graded_count(name)]} recent answers"
        cure = "Check its url, model and key_env" if is_judge else "Mend that, and restart the trainer"
        yield f"The {kind} {name!r} failed on {share}{last}. {cure}."


def _judge_and_teacher(evidence: Evidence) -> Iterator[str]:
    def lately(tally: Tally) -> Counter[str]:
        troubles = [f"{tally.name}:{outcome}" for outcome in (FAILURES, MISSED, UNSUITED)]
        return evidence.since_shift(troubles, [f"{tally.name}:{each}" for each in tally.outcomes]).counts

    yield from notes_on_replies(evidence.config, evidence.books.counts, lately(REPLIES), evidence.reports)
    yield from notes_on_teacher(evidence.config, evidence.books.counts, lately(TEACHER), evidence.reports)


def _unread_hints(evidence: Evidence) -> Iterator[str]:
    update = evidence.last_update or {}
    if update.get("hints") and not update.get("hint_trust"):
        yield (
            "The model shows no sign yet of reading written feedback, so only the rewards beside it teach: "
            "send a `value` with each."
        )


def _decline(evidence: Evidence) -> Iterator[str]:
    watch = evidence.watch
    if not watch:
        return
    undone = watch["last_rollback"]
    if undone and (watch["rests_for"] or watch["rewards"] - undone["rewards"] < _FRESH_ROLLBACK):
        yield (
            f"Version {undone['version']} was rolled back to version {undone['to']}, trainer included, as "
            f"{undone['reason']}."
        )
    comparison = watch["comparison"]
    if comparison and all(replica.failed_version != comparison["version"] for replica in evidence.replicas):
        yield (
            f"Version {comparison['version']} once earned {comparison['earned']:.3g}, so it serves half of "
            "the traffic, to show whether the model has become worse."
        )


def _resting(evidence: Evidence) -> Iterator[str]:
    if evidence.watch and evidence.watch["rests_for"]:
        yield (
            "Training has made the model worse several times in a row, so no new version is served for the "
            f"next {evidence.watch['rests_for']} rewards: check the rewards, and "
            f"{evidence.command('resume')} goes on."
        )


def _candidate(evidence: Evidence) -> Iterator[str]:
    trial = evidence.trial
    if not trial:
        return
    if trial["phase"] == "gates":
        yield f"Version {trial['candidate']} is at the gates."
        return
    text = f"Version {trial['candidate']} is a canary on {trial['share'] * 100:g}% of the traffic"
    seconds = trial["eta_seconds"]
    canary = evidence.config.release.canary
    if seconds is None and trial["waiting"] and evidence.config.rewards.window >= canary.timeout:
        yield f"{text}, and may time out before rewards are final: set {window_of(canary.timeout / 4)}."
    elif seconds is None:
        yield f"{text}, and waits for rewards to be final."
    elif now_ms() + seconds * 1000 > trial["timeout_ms"]:
        wider = setting("release.canary.margin", 2 * canary.margin or 0.02)
        yield f"{text}, and at this rate it will time out: raise release.canary.share, or set {wider}."
    else:
        unit = next((unit for unit in (86400, 3600, 60) if seconds >= 2 * unit), 1)
        yield f"{text}, and should be decided in about {format_duration(math.ceil(seconds / unit) * unit)}."
