"""From a row of the archive to a sample that can be trained on."""

from liveloop_core.archive.examples import Example
from liveloop_core.archive.reviews import kinds_in
from liveloop_policies.interfaces import Answer, Scorer
from liveloop_policies.training.samples import Credit, Sample
from liveloop_proto.v1.ledger_pb2 import ReadyChoice
from liveloop_trainer.batching.distillable import feedback_of, teacher_of
from liveloop_trainer.checks.screening import CORRECTING_ERRORS, fault_of
from liveloop_trainer.feedback.levels import Levels


def sample_of(example: Example, scorer: Scorer, levels: Levels | None = None) -> Sample | None:
    """Without the feedback that has no weight. None if that leaves none, or if it cannot be scored.

    A file's rating is put on the scale of `levels`, or one star would count as a thumb up.
    """
    answer = Answer(example.record, example.choice, was_sampled=not example.source)
    if fault_of(scorer, answer):
        return None
    reward = example.reward if example.reward_weight else None
    if levels and reward is not None and example.standing is not None:
        reward = levels.low + example.standing * (levels.high - levels.low)
    correction = _pair(answer, example.correction, scorer) if example.correction_weight else None
    # A row has these as they were sent, and so also what its batch left out.
    sent = ReadyChoice(inference_id=example.record.id, feedback=example.feedback, teacher=example.teacher)
    feedback = feedback_of(sent, answer) if example.feedback_weight else None
    teacher = teacher_of(sent, answer) if example.teacher_weight else None
    is_silence = example.is_silent and example.reward_weight > 0
    if all(own is None for own in (reward, correction, feedback, teacher)) and not is_silence:
        return None
    return Sample(
        answer,
        reward,
        example.group,
        example.episode,
        example.turn,
        example.unfinished,
        correction,
        corrected_by_teacher=example.corrected_by_teacher and correction is not None,
        feedback=feedback,
        teacher=teacher,
        reviewed=frozenset(kinds_in(example.review) if example.review is not None else ()),
        credit=Credit(example.is_rated, example.ratings_left, example.later_ratings, example.episode_reward),
        is_silent=example.is_silent,
        position_rewards=example.position_rewards,
        reward_weight=example.reward_weight,
        correction_weight=example.correction_weight,
        feedback_weight=example.feedback_weight,
        teacher_weight=example.teacher_weight,
    )


def _pair(answer: Answer, correction: str | None, scorer: Scorer) -> tuple[Answer, Answer] | None:
    if correction is None:
        return None
    try:
        pair = scorer.corrected(answer, correction)
    except CORRECTING_ERRORS:
        return None
    return None if fault_of(scorer, pair[0]) else pair
