"""A sentence on whether a policy is learning, and if not, why and what to do."""

from collections.abc import Iterator

from liveloop_core.log.fates import TRAINED
from liveloop_core.units import format_duration
from liveloop_server.monitoring import faults, starvation
from liveloop_server.monitoring.cures import POST_REWARDS, window_of
from liveloop_server.monitoring.evidence import Evidence
from liveloop_server.monitoring.notes import notes

_SHORT_WINDOW = 600  # seconds


def diagnose(evidence: Evidence) -> str:
    """The first finding, from the gravest down, and then what holds beside it."""
    return evidence.launch.with_place_of_settings(" ".join([_gravest(evidence), *notes(evidence)]))


def _gravest(evidence: Evidence) -> str:
    for findings in (faults.faults, _offline, starvation.of_traffic, starvation.of_rewards, faults.held_back):
        finding = next(findings(evidence), None)
        if finding:
            return finding
    if evidence.books.counts[TRAINED]:
        return _training(evidence)
    return _control_waiting(evidence) if evidence.is_control else _waiting(evidence)


def _offline(evidence: Evidence) -> Iterator[str]:
    study = (evidence.last_update or {}).get("offline")
    if not study:
        return
    read = f"{study['episodes']} episodes of {study['source']}"
    if study["updates_done"] < study["updates"]:
        yield f"Training offline on {read}: {study['updates_done']} of {study['updates']} updates are done."
    elif not evidence.books.counts["logged"]:
        yield f"Trained offline on {read}. No requests have been logged yet."


def _training(evidence: Evidence) -> str:
    """It is called learning only where the reward has risen beyond chance."""
    kind = evidence.kind
    facts = (
        f"{evidence.books.counts[TRAINED]} {kind} trained on, and version {evidence.release.version} is live."
    )
    if evidence.learns_from_silence:
        facts += f" The feedback has one side, so unrated {kind} are the other."
    mean = (evidence.episodes or {}).get("recent_mean_return")
    if mean is not None:
        facts += f" Recent episodes return {mean:.4g} on average."
    trend = evidence.watch["trend"] if evidence.watch else {"direction": None}
    if trend["direction"]:
        word = "Learning" if trend["direction"] == "risen" else "Training"
        change = f"The mean reward has {trend['direction']} from {trend['from']:.3g} to {trend['to']:.3g}."
        return f"{word}: {facts} {change}"
    return f"Training: {facts} No change in the reward is shown so far."


def _control_waiting(evidence: Evidence) -> str:
    counts = evidence.books.counts
    train = evidence.config.train
    if counts["ready"]:
        return f"Waiting for a batch: {counts['ready']} of {train.batch_size} steps are ready."
    whole = "its episode ends" if train.algorithm == "hindsight" else "its segment is whole"
    return (
        f"No step is ready yet: one of an episode waits until {whole}, and one with no episode for a reward "
        "that is posted to /v1/rewards with its id."
    )


def _waiting(evidence: Evidence) -> str:
    counts = evidence.books.counts
    config = evidence.config
    if counts["ready"]:
        return (
            f"Waiting for a batch: {counts['ready']} of {config.train.batch_size} rewarded answers are ready."
        )
    window = format_duration(config.rewards.window)
    if config.rewards.missing != "drop":
        first = "" if counts["rewards:accepted"] else f"{_no_feedback_yet(evidence)} "
        sooner = f": to learn sooner, set {window_of(_SHORT_WINDOW)}"
        return (
            f"{first}Silence has a value, so each answer waits out the window of {window} before it is "
            f"trained on{sooner if config.rewards.window > _SHORT_WINDOW else ''}."
        )
    if not counts["rewards:accepted"]:
        return _no_feedback_yet(evidence)
    return (
        f"Rewards have arrived, and wait for other names, an episode's end, a group or the {window} window."
    )


def _no_feedback_yet(evidence: Evidence) -> str:
    config = evidence.config
    if config.rewards.graders:
        return "No answer has been graded yet."
    if config.taught_by:
        return "The teacher has taught nothing yet."
    if config.rewards.next_message:
        return "No reply has been read as a complaint or as thanks yet."
    return f"No rewards have arrived yet: {POST_REWARDS}."
