"""Release decisions: pure functions from one release state to the next."""

import json
from collections.abc import Collection, Iterable

from liveloop_core.config import ReleaseConfig
from liveloop_core.errors import Conflict, NotFound
from liveloop_core.units import now_ms
from liveloop_core.versions.decisions import Finding
from liveloop_proto.v1.version_pb2 import Release, Trial

MAX_HISTORY = 256


def publish(release: Release, version: int, config: ReleaseConfig) -> Release:
    after = _copy(release)
    after.head = after.latest = version
    after.stored.append(version)
    return advance(after, config)


def advance(release: Release, config: ReleaseConfig) -> Release:
    """Serve the head, or make it the candidate, if it is due. Versions in between are passed over."""
    after = _copy(release)
    if not config.has_trials or (after.trial.share and config.mode != "canary"):  # the config has changed
        after.ClearField("trial")
    is_new = after.head != after.version and after.head > after.judged
    # A rest that is far longer than the interval stems from another config.
    is_resting = 0 < after.rests_until_ms - now_ms() < 2 * config.min_interval * 1000
    if not is_new or after.pinned or after.held or after.HasField("trial") or is_resting:
        return after
    if config.has_trials:
        after.trials += 1
        after.trial.CopyFrom(Trial(number=after.trials, candidate=after.head, began_ms=now_ms()))
    return promote(after, after.head, config) if config.follows_at_once else after


def pass_gate(release: Release, gate: str, finding: Finding) -> Release:
    after = _copy(release)
    found = {"reason": finding.reason, "evidence": finding.evidence}
    after.trial.gates = json.dumps(json.loads(release.trial.gates or "{}") | {gate: found})
    return after


def begin_canary(release: Release, share: float, began_ms: int) -> Release:
    after = _copy(release)
    after.trial.share = share
    after.trial.canary_ms = began_ms
    return after


def promote(release: Release, version: int, config: ReleaseConfig) -> Release:
    require_stored(release, version)
    after = _serving(skip(release), version)
    after.held = False
    after.head = max(release.head, version)  # undoing a rollback undoes the trainer's rewind too
    if config.min_interval:
        after.rests_until_ms = now_ms() + int(config.min_interval * 1000)
    return after


def skip(release: Release) -> Release:
    """End any trial for good. The trainer goes on from where it is."""
    after = _copy(release)
    after.judged = max(release.judged, release.trial.candidate)
    after.ClearField("trial")
    return after


def begin_period(release: Release, ended_well: bool) -> Release:
    """Of the comparison with the holdback."""
    after = _copy(release)
    after.vouched = release.nominee if ended_well else release.vouched
    after.nominee = release.version
    return after


def without_vouching(release: Release) -> Release:
    after = _copy(release)
    after.vouched = after.nominee = 0
    return after


def lend(release: Release, borrower: str, versions: Iterable[int]) -> Release:
    after = _copy(release)
    after.lent[borrower].versions[:] = versions
    return after


def with_pause(release: Release, paused: bool) -> Release:
    after = _copy(release)
    after.paused = paused
    return after


def unhalt(release: Release) -> Release:
    """Lift a pause, and a rest after rollbacks."""
    after = with_pause(release, False)
    after.held = False
    return after


def collect(release: Release, keep: int, in_use: Iterable[int]) -> Release:
    """Let go of all but the newest versions, the last released, and those in use."""
    after = _copy(release)
    needed = {*in_play(release), release.head, *in_use, *release.history[-keep:], *release.stored[-keep:]}
    needed.update(*(loan.versions for loan in release.lent.values()))
    after.stored[:] = [version for version in release.stored if version in needed]
    after.history[:] = [version for version in release.history if not version or version in needed]
    _forget_past(after, set(release.stored) - needed)
    return after


def in_play(release: Release) -> set[int]:
    """What is served or tried, and what a decline would go back to."""
    return {release.version, release.trial.candidate, release.vouched, release.nominee, *release.good}


def served(release: Release) -> int:
    """What replicas are to hold as their live version."""
    return release.comparison.version if release.comparison.has_turn else release.version


def with_turn(release: Release, has_turn: bool) -> Release:
    after = _copy(release)
    after.comparison.has_turn = has_turn
    return after


def without_comparison(release: Release) -> Release:
    """For a version that a person brings, which must not answer for the evidence against others."""
    after = _copy(release)
    after.ClearField("comparison")
    return after


def require_stored(release: Release, version: int) -> None:
    if version and version not in release.stored:
        message = (
            f"the weights of version {version} have been collected: release.keep says how many stay, "
            "and a retraining removes those that it undoes"
        )
        raise NotFound(message, code="version_collected")


def pin(release: Release, version: int) -> Release:
    require_stored(release, version)
    after = _serving(release, version)
    after.pinned = True
    after.ClearField("trial")
    after.ClearField("comparison")
    return after


def resume(release: Release, config: ReleaseConfig) -> Release:
    after = _serving(release, release.head if config.follows_at_once else release.version)
    after.pinned = False
    return after


def previous(release: Release) -> int:
    """Before any promotion, the only thing to undo is the trial."""
    if not release.history and release.HasField("trial"):
        return release.version
    if not release.history:
        raise Conflict(f"nothing was released before version {release.version}; name a version with `to`")
    return release.history[-1]


def roll_back(release: Release, version: int) -> Release:
    """Serve `version` and train on from it. What came after leaves the history, so the next goes further."""
    require_stored(release, version)
    after = _serving(skip(release), version)
    history = list(release.history)
    kept = history[: history.index(version)] if version in history else [v for v in history if v < version]
    after.history[:] = kept
    unlisted = {*history, *release.past.served, release.version} - {*kept, version, 0}
    rejected = {*release.past.rejected, release.trial.candidate, *(v for v in unlisted if v > version)}
    after.past.served[:] = sorted(v for v in unlisted if v < version)
    after.past.rejected[:] = sorted(rejected - {version, 0})
    after.past.SetInParent()  # even if it is empty, or the next start would work it out again
    after.head = version
    after.rewinds += 1
    after.good[:] = [v for v in release.good if v <= version]
    if version != release.version or version < release.comparison.version:
        after.ClearField("comparison")
    after.vouched, after.nominee = (v if v <= version else 0 for v in (release.vouched, release.nominee))
    return after


def withdraw(release: Release, versions: Collection[int], head: int, config: ReleaseConfig) -> Release:
    """Nothing can bring these back, as they are no longer stored. Training goes on from `head`."""

    def others(numbers: Iterable[int]) -> list[int]:
        return [number for number in numbers if number not in versions]

    after = skip(release) if release.trial.candidate in versions else _copy(release)
    after.head = head
    after.rewinds += 1
    after.stored[:] = others(release.stored)
    after.history[:] = others(release.history)
    after.good[:] = others(release.good)
    _forget_past(after, versions)
    after.vouched, after.nominee = (0 if v in versions else v for v in (release.vouched, release.nominee))
    for loan in after.lent.values():
        loan.versions[:] = others(loan.versions)
    if release.version in versions:
        # Where a version has to earn its traffic, the head may not have.
        is_free = config.follows_at_once and not (release.pinned or release.held)
        after.version = head if is_free else next(reversed(after.history), 0)
        after.history[:] = [number for number in after.history if number != after.version]
        _forget_past(after, {after.version})
    if release.version in versions or release.comparison.version in versions:
        after.ClearField("comparison")
    return after


def _copy(release: Release) -> Release:
    after = Release()
    after.CopyFrom(release)
    return after


def _serving(release: Release, version: int) -> Release:
    after = _copy(release)
    if version != release.version:
        after.version = version
        history = [*(v for v in release.history if v != version), release.version]
        after.history[:] = history[-MAX_HISTORY:]
        _forget_past(after, {version})
        if len(history) > MAX_HISTORY:
            after.past.served.extend(v for v in history[:-MAX_HISTORY] if v)
    return after


def _forget_past(release: Release, versions: Collection[int]) -> None:
    """In place."""
    if release.HasField("past"):
        release.past.served[:] = [v for v in release.past.served if v not in versions]
        release.past.rejected[:] = [v for v in release.past.rejected if v not in versions]
