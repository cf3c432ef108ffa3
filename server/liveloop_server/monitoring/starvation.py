"""Findings on traffic and rewards that give the trainer nothing to learn from, the gravest first."""

import math
from collections.abc import Iterator

from liveloop_core.graders.grading import failed_count
from liveloop_core.log.fates import GREEDY, NO_REWARD, NO_SIGNAL, TRAINED, UNDELIVERED
from liveloop_core.log.finality import window_ms
from liveloop_core.log.ledger import Books, fate_count
from liveloop_core.log.silence import may_infer_silence
from liveloop_core.monitoring.trail import QUEUED
from liveloop_core.units import format_duration
from liveloop_server.monitoring.cures import POST_REWARDS, advice_on_fates, window_of
from liveloop_server.monitoring.evidence import MOST, Evidence, queued, share_of

_ACCEPTED = "rewards:accepted"
_TOO_LATE = "rewards:too_late"
_LEAST_UNHEARD = 32  # requests
_UNLIKELY_GAP = 14  # times the usual one between rewards, which chance passes once in a million
_USUAL_SPAN = 500  # answers, over which that is measured
_PATIENCE = 1.5  # times the longest delay of the newest rewards
_AWAITING_SILENCE = "Unrated answers become the other side once later ones have been rewarded."
_VARY_REWARDS = "reward good answers and bad ones differently"


def of_traffic(evidence: Evidence) -> Iterator[str]:
    if not evidence.books.counts["logged"]:
        yield "No requests have been logged yet."
    advice = advice_on_fates(evidence)
    share, has_other_signal = greedy_share(evidence)
    if share > MOST and not has_other_signal:
        yield f"{share:.0%} {advice[GREEDY]}."
    share, _ = evidence.since_shift_on_arrival(fate_count(UNDELIVERED))
    if share > MOST:
        yield f"{share:.0%} {advice[UNDELIVERED]}."
    share, _ = evidence.since_shift_on_arrival("repeated_seed")
    if share > MOST:
        yield f"{share:.0%} of requests repeat a prompt with the same seed, so nothing new is tried: vary it."


def of_rewards(evidence: Evidence) -> Iterator[str]:
    window = evidence.config.rewards.window
    counts = evidence.since_shift([_TOO_LATE], [_TOO_LATE, _ACCEPTED]).counts
    if counts[_TOO_LATE] > counts[_ACCEPTED]:
        yield (
            f"Most rewards arrive after the window of {format_duration(window)}: send them sooner, or set "
            f"{window_of(4 * window)}."
        )
    if _has_orphans(evidence):
        yield "Most rewards name an episode or inference that was never logged: check the ids."
    yield from _feedback_has_stopped(evidence)
    yield from _last_batch(evidence)
    advice = advice_on_fates(evidence)
    for fate in evidence.recent.dropped:
        if fate in advice and fate not in (GREEDY, UNDELIVERED):
            yield from _most_are_dropped(evidence, fate, advice[fate])


def greedy_share(evidence: Evidence) -> tuple[float, bool]:
    """And whether the rest still teaches. 0 where it is no fault: a greedy text only awaits its feedback."""
    if GREEDY not in advice_on_fates(evidence) or (evidence.is_control and evidence.learns_from_silence):
        return 0.0, True
    share, books = evidence.since_shift_on_arrival(fate_count(GREEDY))
    if books is evidence.recent:
        return share, bool(books.counts[TRAINED] or evidence.books.counts["ready"])
    # The last of the other kind may have come just after the mark at which these books begin.
    since_queued = evidence.books.counts["logged"] - evidence.trail.queued.logged
    return share, since_queued < books.counts["logged"] / 2


def _has_orphans(evidence: Evidence) -> bool:
    """They are counted a window later, by when the ids may have been put right."""
    counts = evidence.recent.counts
    if counts["rewards:orphan"] <= counts[_ACCEPTED] * MOST:
        return False
    books = evidence.since_shift(QUEUED, [_ACCEPTED])
    return books is evidence.recent or queued(books) <= books.counts[_ACCEPTED] * MOST


def _feedback_has_stopped(evidence: Evidence) -> Iterator[str]:
    """For longer than its usual rarity and its usual delay explain."""
    trail = evidence.trail
    rewards = evidence.config.rewards
    if not trail.rewarded.total:
        return
    heard = trail.rewarded.logged
    if rewards.missing == "drop":  # steps of episodes bring their rewards with them
        heard = max(heard, trail.queued.logged)
    earlier = [mark.counts for mark in trail.marks if mark.counts.get("logged", 0) <= heard - _USUAL_SPAN]
    start = earlier[-1] if earlier else {}
    rewarded = (trail.rewarded.total - start.get(_ACCEPTED, 0)) / max(len(rewards.weights), 1)
    usual_gap = (heard - start.get("logged", 0)) / max(rewarded, 1)
    least = max(_LEAST_UNHEARD * evidence.request_size, _UNLIKELY_GAP * usual_gap)
    unheard = evidence.books.counts["logged"] - heard
    if unheard < least:
        return

    delay_ms = evidence.longest_delay_ms()
    patience_ms = min(math.inf if delay_ms is None else _PATIENCE * delay_ms, window_ms(rewards))
    overdue = (mark for mark in trail.marks if mark.time_ms <= evidence.now_ms - patience_ms)
    if any(mark.counts.get("logged", 0) - heard >= least for mark in overdue):
        cure = "check that the graders return numbers" if rewards.graders else POST_REWARDS
        yield f"The last {unheard} {evidence.kind} have had no rewards, so they teach nothing: {cure}."


def _last_batch(evidence: Evidence) -> Iterator[str]:
    update = evidence.last_update
    if not update or update["outcome"] != NO_SIGNAL or update["reward_max"] is None:
        return
    low = update["reward_min"]
    high = update["reward_max"]
    rewards = evidence.config.rewards
    has_trained = evidence.books.counts[TRAINED]
    # Whether only one kind of reward seems ever to be sent, as against a batch that was simply all right.
    is_one_sided = not has_trained and may_infer_silence(rewards)
    if low == high == rewards.missing:
        yield (
            f"Every reward is {high:g}, which is what silence is worth, so there is nothing to compare. "
            f"Send rewards of another value: {POST_REWARDS}."
        )
    elif evidence.is_control:
        spread = f"was {high:g}" if low == high else f"lay between {low:g} and {high:g}"
        awaits_silence = low == high and evidence.recent.counts[_ACCEPTED] and is_one_sided
        cure = _AWAITING_SILENCE if awaits_silence else "Check that rewards are sent, and differ."
        yield f"The last batch taught nothing: the reward per step {spread}. {cure}"
    # Rewards that differ only by rounding count as equal, as they do for the trainer.
    elif not math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-11):
        yield (
            "The answers within each group get the same reward, so there is nothing to compare: use prompts "
            "that the model gets right only at times, or a finer reward."
        )
    elif is_one_sided:
        yield f"Every reward is {high:g}: nothing to compare so far. {_AWAITING_SILENCE}"
    elif has_trained:
        yield f"Every reward of the last batch was {high:g}, so it had nothing to teach."
    else:
        yield f"Every reward is {high:g}, so there is nothing to compare: {_VARY_REWARDS}."


def _most_are_dropped(evidence: Evidence, fate: str, advice: str) -> Iterator[str]:
    books = evidence.since_shift_in(fate)
    if fate == NO_REWARD:
        yield from _most_are_unrewarded(evidence, books, advice)
        return
    share = share_of(fate, books)
    release = evidence.release
    graders = evidence.config.rewards.graders
    if share <= MOST:
        return
    if fate == "stale" and (evidence.is_behind or release.held or release.comparison.number):
        return  # that is the cause, and it has a sentence of its own
    if fate == "stale" and release.head != release.version:
        cure = evidence.command("resume") if release.pinned else evidence.command("promote", release.head)
        yield (
            f"{share:.0%} of the traffic is stale, as the trainer is at version {release.head} while "
            f"{release.version} is served: it learns again once a newer one is, as after {cure}."
        )
    elif fate == "ungraded" and any(books.counts[failed_count(name)] for name in graders):
        yield f"{share:.0%} of answers lack a grader's reward, and so are not trained on: mend the grader."
    else:
        yield f"{share:.0%} {advice}."


def _most_are_unrewarded(evidence: Evidence, books: Books, advice: str) -> Iterator[str]:
    rewards = evidence.config.rewards
    if evidence.learns_from_silence or rewards.next_message or evidence.config.taught_by:
        return  # silence teaches, most replies say nothing, and a teacher may be shown only a share
    is_automatic = evidence.is_control or bool(rewards.graders)
    # Silence is entered a window late, when the site may be asleep, or between two deliveries of rewards.
    is_asleep = books.counts["logged"] < books.settled * MOST
    if is_asleep or not (is_automatic or books.counts["rewards:accepted"]):
        books = evidence.recent
    share = share_of(NO_REWARD, books)
    if share <= MOST or (queued(books) and not is_automatic):  # people rate only a few answers
        return
    if rewards.graders:
        yield (
            f"{share:.0%} of answers get no reward, as the graders have no opinion on them: have them "
            "return a number."
        )
    elif rewards.weights and not evidence.is_control:
        names = " or ".join(map(repr, rewards.weights))
        yield f"{share:.0%} of answers get no reward named {names} in time: send that as its `name`."
    else:
        yield f"{share:.0%} {advice}."
