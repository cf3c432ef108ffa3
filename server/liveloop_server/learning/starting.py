"""Queuing a file, or another policy's archive, for the trainer."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from liveloop_core.archive.examples import Example
from liveloop_core.archive.pending import wait_for_pending
from liveloop_core.config import ControlConfig, LanguageConfig
from liveloop_core.errors import Conflict, InvalidRequest, Unavailable
from liveloop_core.imports import demonstrations, staging
from liveloop_core.imports.deleted import without_deleted
from liveloop_core.imports.jobs import DELETED, Job, Jobs
from liveloop_core.imports.selection import descends
from liveloop_core.units import now_ms
from liveloop_core.versions.former import find_origin
from liveloop_policies.adoption import require_fit
from liveloop_server.admin import Json
from liveloop_server.admin_requests import Learn
from liveloop_server.learning.progress import describe, obstacle_to
from liveloop_server.policy import Policy

if TYPE_CHECKING:
    from liveloop_core.archive.reader import ArchiveReader
    from liveloop_policies.control.blueprint import Blueprint
    from liveloop_policies.language.sampler import LanguageSampler

MAX_FILE_BYTES = 128 << 20  # a serving replica holds its rows in memory
TRAINER_SECONDS = 5.0  # for one that is just starting

_ROWS_PER_PART = 512
_BYTES_PER_PART = 16 << 20  # of steps
_SAMPLED_ROWS = 32
_LEAST_IMITATED_STEPS = 8192
_MOST_IMITATED_STEPS = 250_000
_CLOCKS_MS = 60_000  # that of a trainer may be behind ours

_one_at_a_time = threading.Lock()


def file_limit(policy: Policy) -> tuple[int, str]:
    """In bytes, and what to say of a file that has more."""
    most = demonstrations.MAX_BYTES if isinstance(policy.config, ControlConfig) else MAX_FILE_BYTES
    return most, f"the file is larger than {most >> 20:,} MiB: split it"


def learn_file(policy: Policy, path: Path, asked: Learn) -> Json:
    """`path` has a scratch folder to itself."""
    if not isinstance(policy.config, LanguageConfig | ControlConfig):
        raise InvalidRequest(
            f"{policy.name} is a {policy.config.kind} policy, which learns only from what a model of its own "
            "kind has sampled: a file teaches language and control policies",
            code="wrong_kind",
        )
    _require_able(policy)
    job = Job(id="", staged=staging.new_folder(policy.name))
    is_queued = False
    try:
        with _one_at_a_time:
            job, notes = _stage_file(policy, job, path, asked)
            earlier = Jobs(policy.client, policy.name).find(job.id)
            if earlier and earlier.state != "ended":
                return describe(policy, earlier, notes)
            if earlier and _is_learned(policy, earlier):
                nothing = Job(id=earlier.id, state="ended")
                return describe(policy, nothing, [f"{asked.name} was learned from before, and counts once"])
            require_trainer(policy)
            queued = _queue(policy, job, earlier)
            is_queued = queued.staged == job.staged
            return describe(policy, queued, notes)
    finally:
        if not is_queued:
            with suppress(OSError):  # the trainer removes what is left behind
                policy.registry.store.delete_folder(job.staged)


def learn_from(policy: Policy, source: str) -> Json:
    from liveloop_core.archive.reader import ArchiveReader  # and pyarrow, which most replicas never need

    if source == policy.name:
        raise InvalidRequest(f"{source} cannot learn from itself", param="source")
    if policy.stages:
        message = f"{policy.name} is a workflow, and has no weights: name each of {', '.join(policy.stages)}"
        raise InvalidRequest(message, code="wrong_kind")
    _require_able(policy)
    store = policy.registry.store
    try:
        require_fit(policy.sampler.base, find_origin(policy.client, store, source))
        wait_for_pending(policy.client, source, TRAINER_SECONDS)
        listed_ms = now_ms()
        sequences = _worth_taking(ArchiveReader(store, source))
    except OSError as error:
        raise Unavailable(f"the store fails: {error}") from None
    if not sequences:
        raise Conflict(
            f"the archive of {source} is empty: it has had no feedback, or that is older than its "
            "archive.retention",
            code="empty_archive",
        )
    job = Job(
        id=f"from-{source}",
        source=source,
        origin=source,
        position=sequences.start,
        last_position=sequences.stop,
        origin_until_ms=listed_ms - _CLOCKS_MS,
    )
    earlier = Jobs(policy.client, policy.name).find(job.id)
    if earlier and earlier.state != "ended":
        return describe(policy, earlier)
    require_trainer(policy)
    return describe(policy, _queue(policy, job, earlier))


def require_trainer(policy: Policy) -> None:
    """Raises Conflict unless one runs, and is not paused."""
    deadline = time.monotonic() + TRAINER_SECONDS
    while True:
        obstacle = obstacle_to(policy)
        if not obstacle:
            return
        if obstacle.code == "paused" or time.monotonic() > deadline:
            raise Conflict(f"{obstacle.reason}. Nothing was done", code=obstacle.code)
        time.sleep(0.05)


def _require_able(policy: Policy) -> None:
    config = policy.config
    if not config.archive.retention:
        reason = 'archive.retention is "0s", and what is learned from has to be in the archive'
    elif not config.train.learning_rate:
        reason = "train.learning_rate is 0"
    elif config.train.strict_on_policy:
        reason = "train.strict_on_policy allows only its own newest answers"
    else:
        return
    raise Conflict(f"{policy.name} cannot learn from old feedback: {reason}", code="cannot_learn")


def _is_learned(policy: Policy, job: Job) -> bool:
    """Not if it made no version, or was rolled back."""
    version = job.version or job.earlier_version
    return version is not None and descends(policy.registry, policy.registry.release().head, version)


def _stage_file(policy: Policy, job: Job, path: Path, asked: Learn) -> tuple[Job, list[str]]:
    """The job with its name and its parts, and notes on how the file was read."""
    # What reads either kind takes seconds to import.
    if isinstance(policy.config, ControlConfig):
        from liveloop_server.learning.demonstrations import DemonstrationFile

        if asked.columns:
            raise InvalidRequest(f"{policy.name} is a control policy, whose files take no columns")
        file = DemonstrationFile(
            policy.name, policy.config, cast("Blueprint", policy.sampler), path, asked.name
        )
        job = _stage(policy, job, ([example] for example in file.examples()))
        return replace(job, id=file.digest, source=file.digest), file.notes
    from liveloop_server.learning.files import check_file

    checked = check_file(policy, cast("LanguageSampler", policy.sampler), path, asked)
    return _stage(
        policy, replace(job, id=checked.digest, source=checked.digest), checked.groups
    ), checked.notes


def _stage(policy: Policy, job: Job, groups: Iterable[list[Example]]) -> Job:
    store = policy.registry.store
    deleted = 0
    parts = 0
    try:
        for rows in _in_parts(groups):
            allowed = without_deleted(policy.client, policy.name, rows)
            deleted += len(rows) - len(allowed)
            staging.write_part(store, job.staged, parts, allowed)
            parts += 1
    except OSError as error:
        raise Unavailable(f"the store fails: {error}") from None
    return replace(job, last_position=parts, left_out={DELETED: deleted} if deleted else {})


def _in_parts(groups: Iterable[list[Example]]) -> Iterator[list[Example]]:
    part: list[Example] = []
    size = 0
    for group in groups:
        if len(part) >= _ROWS_PER_PART or size >= _BYTES_PER_PART:
            yield part
            part = []
            size = 0
        part += group
        size += sum(example.record.control.ByteSize() for example in group)
    yield part


def _worth_taking(archive: "ArchiveReader") -> range:
    """All rows, unless they are episodes. Those are imitated, and the newest show the policy as it is now."""
    sequences = archive.sequences()
    newest = archive.read(sequences[-_SAMPLED_ROWS:])
    steps = sum(map(demonstrations.steps_in, newest))
    if not steps:
        return sequences
    size = sum(row.record.control.ByteSize() for row in newest)
    wanted = max(len(sequences) // 4, _LEAST_IMITATED_STEPS * len(newest) // steps)
    most = min(
        _MOST_IMITATED_STEPS * len(newest) // steps, demonstrations.MAX_BYTES // 2 * len(newest) // size
    )
    return sequences[-max(1, min(wanted, most)) :]


def _queue(policy: Policy, job: Job, earlier: Job | None) -> Job:
    """After an earlier run, it takes what is new, and what a rollback has undone."""
    if earlier and earlier.start is not None:
        job = replace(job, start=earlier.start)
        if _is_learned(policy, earlier):
            version = earlier.version or earlier.earlier_version
            job = replace(job, origin_since_ms=earlier.origin_until_ms, earlier_version=version)
        else:
            job = replace(job, cursor=earlier.start, base=policy.registry.release().head)
    jobs = Jobs(policy.client, policy.name)
    return job if jobs.try_queue(job, earlier) else jobs.find(job.id) or job
