"""What a status says of feedback that nobody sent: the replies that a judge read, and a teacher's lessons."""

from collections import Counter
from collections.abc import Iterator

from liveloop_core.config import PolicyConfig
from liveloop_core.graders.grading import Json, ungraded_requests
from liveloop_core.graders.tallies import (
    CORRECTED,
    FAILURES,
    MISSED,
    READINGS,
    REPLIES,
    SCORED,
    TEACHER,
    TEACHER_LACKS,
    UNSUITED,
)
from liveloop_core.log.grading_consumer import REPLIES_GROUP, TEACHER_GROUP
from liveloop_core.log.links import AMBIGUOUS, LINKED
from liveloop_server.policy import Policy

_MANY = 0.1


def waiting(policy: Policy) -> dict[str, int]:
    """By reader. Ask before the books are read, so that a request which moves on in between is not missed."""
    is_on = {REPLIES_GROUP: policy.config.rewards.next_message, TEACHER_GROUP: policy.config.taught_by}
    return {group: ungraded_requests(policy.client, policy.name, group) for group in is_on if is_on[group]}


def describe(counts: Counter[str], reports: Json, backlog: dict[str, int]) -> Json:
    """The status's `next_message` and `teacher`. Each is None where it is off."""
    status: Json = {"next_message": None, "teacher": None}
    if REPLIES_GROUP in backlog:
        tally = REPLIES.read(counts)
        status["next_message"] = {
            "read": sum(tally[reading] for reading in READINGS),
            **tally,
            "unlinked": counts[AMBIGUOUS],
            "waiting": backlog[REPLIES_GROUP],
            "last_failure": REPLIES.last_failure(reports),
        }
    if TEACHER_GROUP in backlog:
        status["teacher"] = {
            **TEACHER.read(counts),
            "waiting": backlog[TEACHER_GROUP],
            "last_failure": TEACHER.last_failure(reports),
            "lacks": reports.get(TEACHER_LACKS),
        }
    return status


def notes_on_replies(
    config: PolicyConfig, counts: Counter[str], recent: Counter[str], reports: Json
) -> Iterator[str]:
    judge = config.rewards.next_message
    if not judge:
        return
    tally = REPLIES.read(counts)
    read = sum(tally[reading] for reading in READINGS)
    if read:
        complaints = tally["complaints"]
        kind = "was a complaint" if complaints == 1 else "were complaints"
        yield f"{read} {'reply' if read == 1 else 'replies'} read, {complaints} {kind}."

    lately = REPLIES.read(recent)
    given = sum(lately.values())
    if lately[FAILURES]:
        last = _last(REPLIES.last_failure(reports))
        cure = "Check the url, model and key_env of" if judge.url else "Name a judge's url and model in"
        yield (
            f"The judge of replies failed on {lately[FAILURES]} of {given} recent ones, which teach "
            f"nothing{last}. {cure} rewards.next_message."
        )
    if lately[MISSED] > _MANY * given:
        yield (
            f"{lately[MISSED]} of {given} recent replies were not read within the window: raise "
            "rewards.next_message.concurrency, or name a faster judge."
        )
    if recent[AMBIGUOUS] > _MANY * recent[LINKED]:
        yield (
            f"{recent[AMBIGUOUS]} recent replies are not read, as equal chats with no user may be different "
            "people's: send `user` with each request."
        )


def notes_on_teacher(
    config: PolicyConfig, counts: Counter[str], recent: Counter[str], reports: Json
) -> Iterator[str]:
    if not config.taught_by:
        return
    tally = TEACHER.read(counts)
    if tally[SCORED]:
        yield f"The teacher has scored the answers to {tally[SCORED]} requests."
    if tally[CORRECTED]:
        lacks = reports.get(TEACHER_LACKS)
        reason = f", as {lacks}" if lacks else ""
        yield f"{tally[CORRECTED]} of the teacher's own answers serve as corrections{reason}."

    lately = TEACHER.read(recent)
    given = sum(lately.values())
    if lately[FAILURES]:
        yield (
            f"The teacher failed on {lately[FAILURES]} of {given} recent requests"
            f"{_last(TEACHER.last_failure(reports))}. Check that it runs, and teacher.url, model and key_env."
        )
    elif lately[MISSED] > _MANY * given:
        yield (
            f"The teacher is behind, and missed {lately[MISSED]} of {given} recent requests: lower "
            "teacher.share, or raise teacher.concurrency."
        )
    if 2 * lately[UNSUITED] > given:
        yield (
            f"The teacher had nothing for {lately[UNSUITED]} of {given} recent requests: it is shown no "
            "pictures, and its own answer counts only for a plain chat, if it ends within max_tokens. "
            "Raise that, or send plain chats."
        )


def _last(reason: str | None) -> str:
    return f", last with: {reason.rstrip('.')}" if reason else ""
