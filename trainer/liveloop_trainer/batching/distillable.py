"""What of a choice's feedback can be distilled, which takes an answer that is made of tokens."""

import logging
import math

from liveloop_core.log.slots import MAX_TEACHER_ENTRIES
from liveloop_policies.interfaces import Answer
from liveloop_policies.training.samples import delivered_length
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, TeacherScores

logger = logging.getLogger(__name__)


def feedback_of(choice: ReadyChoice, answer: Answer) -> str | None:
    """A reward function may comment on a picture too."""
    return choice.feedback if choice.feedback and delivered_length(answer) else None


def teacher_of(choice: ReadyChoice, answer: Answer) -> TeacherScores | None:
    if not choice.HasField("teacher"):
        return None
    scores = choice.teacher
    tokens = len(scores.sampled)
    entries = tokens * scores.top_k
    is_whole = len(scores.ids) == entries and len(scores.logprobs) == entries
    fits = 0 < tokens <= delivered_length(answer) and entries + tokens <= MAX_TEACHER_ENTRIES
    if is_whole and fits and all(logprob < math.inf for logprob in (*scores.sampled, *scores.logprobs)):
        return scores
    logger.warning("the teacher's scores of %s do not fit it, and are left out", choice.inference_id)
    return None
