"""A row of the archive, and the message that it is stored as."""

from dataclasses import dataclass, fields
from typing import Any, Self

from liveloop_core.log.comparisons import is_comparison
from liveloop_core.log.fates import EVICTED, INVALID, PARITY_FAILED, REJECTED
from liveloop_core.log.files import finished_files, pictures_of
from liveloop_core.log.ids import CLOSED, InferenceId, Key, number_of
from liveloop_proto.v1.archive_pb2 import ArchivedExample, Review
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, TeacherScores
from liveloop_proto.v1.record_pb2 import Record
from liveloop_proto.v1.tensor_pb2 import Blob

WEIGHTS = {kind: f"{kind}_weight" for kind in ("reward", "correction", "feedback", "teacher")}

_OPTIONAL = (*WEIGHTS, "trained_into", "episode_reward", "standing", "review")
_NEVER_REPLAYED = (EVICTED, INVALID, PARITY_FAILED, REJECTED)


@dataclass(frozen=True, kw_only=True)
class Example:
    """One choice of a record, or a segment of an episode."""

    sequence: int = -1  # given by the archive, in the order of arrival. A row that changes keeps it
    record: Record  # the archive keeps only this choice's output, and leaves the others blank
    choice: int = 0
    reward: float | None = None  # as it was sent; of a segment, the mean
    position_rewards: tuple[float, ...] = ()  # of a ranked list, as a `Sample` has them
    correction: str | None = None
    corrected_by_teacher: bool = False  # and by no user
    feedback: str | None = None  # written, or a hint that was read from the next message
    teacher: TeacherScores | None = None
    # What the limit on its user left of each.
    reward_weight: float = 1.0
    correction_weight: float = 1.0
    feedback_weight: float = 1.0
    teacher_weight: float = 1.0
    is_silent: bool = False  # it got no feedback, and stands for the other side of one-sided feedback
    source: str = ""  # of a copy: the file's digest, or the other policy. Its log-probabilities mean nothing
    standing: float | None = None  # of a file's rating: from 0 for that file's worst to 1 for its best
    fate: str = ""  # the last that it was given
    trained_into: int | None = None  # the last version that took it as fresh feedback
    archived_ms: int = 0  # given by the archive
    review: Review | None = None  # an operator's, whose feedback the fields above have

    # The archive decodes the record where these are empty.
    prompt: str = ""
    answer: str = ""
    options: tuple[str, ...] = ()

    # Its place among the others, as a `Sample` and its `Credit` have it.
    group: int = 0  # as `number_of` gives it, so that those of different batches differ
    episode: int = 0
    turn: int = 0
    unfinished: bool = False
    is_rated: bool = False
    ratings_left: int = 0
    later_ratings: float = 0.0
    episode_reward: float | None = None

    @property
    def key(self) -> Key:
        return self.record.id, self.choice

    @property
    def has_feedback(self) -> bool:
        return any(getattr(self, kind) is not None for kind in WEIGHTS)

    @property
    def is_judged(self) -> bool:
        """Whether it has feedback from anyone but a teacher, who speaks of good answers too."""
        is_edited = self.correction is not None and not self.corrected_by_teacher
        return not self.is_silent and (is_edited or self.reward is not None or self.feedback is not None)

    @property
    def is_limited(self) -> bool:
        """Whether the limit on its user has left some of its feedback no weight."""
        return not all(getattr(self, weight) for weight in WEIGHTS.values())

    @property
    def files_to_keep(self) -> list[Blob]:
        """What the archive copies. Conditioning takes megabytes, so not that of a row which cannot teach."""
        has_say = (self.reward is not None or self.is_silent) and self.reward_weight > 0
        if has_say and self.fate not in _NEVER_REPLAYED:
            return pictures_of(self.record) + finished_files(self.record.outputs[self.choice])
        return pictures_of(self.record)

    @property
    def kept_since_ms(self) -> int:
        """Its retention counts from the request. A copy's counts from its arrival, as old logs are old."""
        return self.archived_ms if self.source else self.record.created_ms or self.archived_ms

    @property
    def origins(self) -> set[str]:
        """The policy that served it and any that it was copied from. A deletion sent to either reaches it."""
        parsed = InferenceId.parse(self.record.id)
        return {self.source, self.record.policy, parsed.policy if parsed else ""} - {""}

    @classmethod
    def of_choice(cls, choice: ReadyChoice, record: Record, unit: str, **more: Any) -> Self:
        return cls(
            record=record,
            choice=choice.index,
            reward=choice.reward if choice.HasField("reward") else None,
            position_rewards=tuple(choice.position_rewards),
            correction=choice.correction if choice.HasField("correction") else None,
            corrected_by_teacher=choice.corrected_by_teacher,
            feedback=choice.feedback if choice.HasField("feedback") else None,
            teacher=choice.teacher if choice.HasField("teacher") else None,
            group=number_of(unit.removeprefix(CLOSED).removesuffix(":queued")),
            episode=choice.episode,
            turn=choice.turn,
            unfinished=choice.unfinished,
            is_rated=choice.HasField("step_reward"),
            ratings_left=choice.ratings_left,
            later_ratings=choice.later_ratings,
            episode_reward=choice.episode_reward if choice.HasField("episode_reward") else None,
            **more,
        )

    @classmethod
    def of_message(cls, message: ArchivedExample, **more: Any) -> Self:
        values = {name: getattr(message, name) for name in _STORED}
        values |= {name: None for name in _OPTIONAL if not message.HasField(name)}
        values["position_rewards"] = tuple(message.position_rewards)
        # An earlier release wrote no weights for the kinds of feedback that it did not know.
        values |= {WEIGHTS[kind]: 1.0 for kind in ("feedback", "teacher") if values[kind] is None}
        return cls(**values, **more)

    def to_message(self) -> ArchivedExample:
        message = ArchivedExample(**{name: getattr(self, name) for name in _STORED})
        for record in (message.record, *message.record.workflow.stages):
            for index, output in enumerate(record.outputs):
                if index != self.choice:
                    output.Clear()
        return message


_STORED = [field.name for field in fields(Example) if field.name in ArchivedExample.DESCRIPTOR.fields_by_name]


def weights_of(weight: float) -> dict[str, Any]:
    """The same for each kind of feedback, as arguments of an `Example`."""
    return dict.fromkeys(WEIGHTS.values(), weight)


def version_of(record: Record, choice: int) -> int:
    """The one that its request began on. Each answer of a comparison has its own."""
    spans = record.outputs[choice].spans
    return spans[0].version if spans and is_comparison(record) else record.version
