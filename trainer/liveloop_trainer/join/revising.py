"""What the last word changes in a unit that has closed before. Pure functions."""

from liveloop_core.log.due import JoinedEpisode, Settlement
from liveloop_core.log.fates import NO_SIGNAL, TRAINED
from liveloop_core.log.revisions import Revision, Standing, Word, teaches_alone
from liveloop_proto.v1.ledger_pb2 import ReadyChoice


def revise(episodes: list[JoinedEpisode], settlement: Settlement) -> Revision:
    """`settlement` is what would become of the unit if it closed for the first time."""
    ready = {(choice.inference_id, choice.index): choice for choice in settlement.ready}
    dropped = {(inference_id, index): fate for inference_id, index, fate in settlement.dropped}
    revision = Revision()
    has_changed = False
    for turn in (turn for episode in episodes for turn in episode.turns):
        for index, reason in enumerate(turn.header.drop_reasons):
            standing = Standing.read(turn.id, index, turn.snapshot)
            blank = ReadyChoice(inference_id=turn.id, index=index, entry=turn.header.entry)
            choice = ready.get((turn.id, index), blank)
            word = _last_word(choice, standing)
            lesson = _not_learned_yet(choice, standing.learned or Word())
            unqueued_fate = TRAINED if standing.learned else dropped.get((turn.id, index), reason)
            fate = None if lesson else unqueued_fate
            is_changed = word != standing.word or fate not in (None, TRAINED, standing.fate)
            has_changed |= is_changed
            # Rewards that were all equal have taught nothing yet, and a changed one is compared with them.
            if is_changed or standing.fate in (None, NO_SIGNAL):
                revision.moves.append((standing, word, fate))
                revision.positions[turn.id] = tuple(choice.position_rewards)
                revision.ready += [lesson] if lesson else []
    return revision if has_changed else Revision()


def _last_word(choice: ReadyChoice, standing: Standing) -> Word:
    """Only a reward can be taken back. Anything else that was trained on can only be replaced."""
    word = Word.of(choice)
    learned = standing.learned or Word()
    return word._replace(
        edit=word.edit or learned.edit,
        note=word.note or learned.note,
        teacher=word.teacher or learned.teacher,
    )


def _not_learned_yet(choice: ReadyChoice, learned: Word) -> ReadyChoice | None:
    """So that each word counts once: a thumb down is not trained on again when an edit follows it."""
    word = Word.of(choice)
    lesson = ReadyChoice()
    lesson.CopyFrom(choice)
    if word.edit == learned.edit:
        lesson.ClearField("correction")
        lesson.ClearField("corrected_by_teacher")
    if word.note == learned.note:
        lesson.ClearField("feedback")
    if word.teacher == learned.teacher:
        lesson.ClearField("teacher")
    if word.reward == learned.reward:
        lesson.ClearField("reward")
        return lesson if teaches_alone(lesson) else None
    if learned.reward is not None:
        lesson.learned_reward = learned.reward
    return lesson
