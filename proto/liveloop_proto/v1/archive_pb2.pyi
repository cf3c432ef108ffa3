from liveloop_proto.v1 import ledger_pb2 as _ledger_pb2
from liveloop_proto.v1 import record_pb2 as _record_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ArchivedExample(_message.Message):
    __slots__ = ("format", "record", "choice", "reward", "correction", "reward_weight", "correction_weight", "is_silent", "source", "fate", "trained_into", "archived_ms", "group", "episode", "turn", "unfinished", "is_rated", "ratings_left", "later_ratings", "episode_reward", "standing", "feedback", "feedback_weight", "teacher", "teacher_weight", "corrected_by_teacher", "review", "position_rewards")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    REWARD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    IS_SILENT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FATE_FIELD_NUMBER: _ClassVar[int]
    TRAINED_INTO_FIELD_NUMBER: _ClassVar[int]
    ARCHIVED_MS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    IS_RATED_FIELD_NUMBER: _ClassVar[int]
    RATINGS_LEFT_FIELD_NUMBER: _ClassVar[int]
    LATER_RATINGS_FIELD_NUMBER: _ClassVar[int]
    EPISODE_REWARD_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    TEACHER_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    CORRECTED_BY_TEACHER_FIELD_NUMBER: _ClassVar[int]
    REVIEW_FIELD_NUMBER: _ClassVar[int]
    POSITION_REWARDS_FIELD_NUMBER: _ClassVar[int]
    format: int
    record: _record_pb2.Record
    choice: int
    reward: float
    correction: str
    reward_weight: float
    correction_weight: float
    is_silent: bool
    source: str
    fate: str
    trained_into: int
    archived_ms: int
    group: int
    episode: int
    turn: int
    unfinished: bool
    is_rated: bool
    ratings_left: int
    later_ratings: float
    episode_reward: float
    standing: float
    feedback: str
    feedback_weight: float
    teacher: _ledger_pb2.TeacherScores
    teacher_weight: float
    corrected_by_teacher: bool
    review: Review
    position_rewards: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, format: _Optional[int] = ..., record: _Optional[_Union[_record_pb2.Record, _Mapping]] = ..., choice: _Optional[int] = ..., reward: _Optional[float] = ..., correction: _Optional[str] = ..., reward_weight: _Optional[float] = ..., correction_weight: _Optional[float] = ..., is_silent: bool = ..., source: _Optional[str] = ..., fate: _Optional[str] = ..., trained_into: _Optional[int] = ..., archived_ms: _Optional[int] = ..., group: _Optional[int] = ..., episode: _Optional[int] = ..., turn: _Optional[int] = ..., unfinished: bool = ..., is_rated: bool = ..., ratings_left: _Optional[int] = ..., later_ratings: _Optional[float] = ..., episode_reward: _Optional[float] = ..., standing: _Optional[float] = ..., feedback: _Optional[str] = ..., feedback_weight: _Optional[float] = ..., teacher: _Optional[_Union[_ledger_pb2.TeacherScores, _Mapping]] = ..., teacher_weight: _Optional[float] = ..., corrected_by_teacher: bool = ..., review: _Optional[_Union[Review, _Mapping]] = ..., position_rewards: _Optional[_Iterable[float]] = ...) -> None: ...

class Review(_message.Message):
    __slots__ = ("time_us", "reward", "correction", "feedback", "withdrawn", "unlearned", "fate", "learned_reward", "learned_into")
    TIME_US_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    UNLEARNED_FIELD_NUMBER: _ClassVar[int]
    FATE_FIELD_NUMBER: _ClassVar[int]
    LEARNED_REWARD_FIELD_NUMBER: _ClassVar[int]
    LEARNED_INTO_FIELD_NUMBER: _ClassVar[int]
    time_us: int
    reward: float
    correction: str
    feedback: str
    withdrawn: bool
    unlearned: _containers.RepeatedScalarFieldContainer[str]
    fate: str
    learned_reward: float
    learned_into: int
    def __init__(self, time_us: _Optional[int] = ..., reward: _Optional[float] = ..., correction: _Optional[str] = ..., feedback: _Optional[str] = ..., withdrawn: bool = ..., unlearned: _Optional[_Iterable[str]] = ..., fate: _Optional[str] = ..., learned_reward: _Optional[float] = ..., learned_into: _Optional[int] = ...) -> None: ...

class ArchiveChange(_message.Message):
    __slots__ = ("format", "kind", "example")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_SETTLED: _ClassVar[ArchiveChange.Kind]
        KIND_CHANGED: _ClassVar[ArchiveChange.Kind]
        KIND_FOUND: _ClassVar[ArchiveChange.Kind]
        KIND_REVIEWED: _ClassVar[ArchiveChange.Kind]
        KIND_REVIEW_LEARNED: _ClassVar[ArchiveChange.Kind]
    KIND_SETTLED: ArchiveChange.Kind
    KIND_CHANGED: ArchiveChange.Kind
    KIND_FOUND: ArchiveChange.Kind
    KIND_REVIEWED: ArchiveChange.Kind
    KIND_REVIEW_LEARNED: ArchiveChange.Kind
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    format: int
    kind: ArchiveChange.Kind
    example: ArchivedExample
    def __init__(self, format: _Optional[int] = ..., kind: _Optional[_Union[ArchiveChange.Kind, str]] = ..., example: _Optional[_Union[ArchivedExample, _Mapping]] = ...) -> None: ...
