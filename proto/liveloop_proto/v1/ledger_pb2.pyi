from liveloop_proto.v1 import record_pb2 as _record_pb2
from liveloop_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reward(_message.Message):
    __slots__ = ("format", "inference_id", "episode_id", "request_name", "received_us", "slots", "past_window", "gives_name", "window_ms")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_ID_FIELD_NUMBER: _ClassVar[int]
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_NAME_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_US_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    PAST_WINDOW_FIELD_NUMBER: _ClassVar[int]
    GIVES_NAME_FIELD_NUMBER: _ClassVar[int]
    WINDOW_MS_FIELD_NUMBER: _ClassVar[int]
    format: int
    inference_id: str
    episode_id: str
    request_name: str
    received_us: int
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    past_window: bool
    gives_name: str
    window_ms: int
    def __init__(self, format: _Optional[int] = ..., inference_id: _Optional[str] = ..., episode_id: _Optional[str] = ..., request_name: _Optional[str] = ..., received_us: _Optional[int] = ..., slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., past_window: bool = ..., gives_name: _Optional[str] = ..., window_ms: _Optional[int] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("index", "name", "value", "discard", "correction", "delivered", "text", "accepted_chars", "teacher", "replaced", "position")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_CHARS_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    index: int
    name: str
    value: float
    discard: bool
    correction: str
    delivered: bool
    text: str
    accepted_chars: int
    teacher: TeacherScores
    replaced: bool
    position: int
    def __init__(self, index: _Optional[int] = ..., name: _Optional[str] = ..., value: _Optional[float] = ..., discard: bool = ..., correction: _Optional[str] = ..., delivered: bool = ..., text: _Optional[str] = ..., accepted_chars: _Optional[int] = ..., teacher: _Optional[_Union[TeacherScores, _Mapping]] = ..., replaced: bool = ..., position: _Optional[int] = ...) -> None: ...

class TeacherScores(_message.Message):
    __slots__ = ("sampled", "top_k", "ids", "logprobs")
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    sampled: _containers.RepeatedScalarFieldContainer[float]
    top_k: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, sampled: _Optional[_Iterable[float]] = ..., top_k: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("format", "entry", "context", "drop_reasons", "created_ms", "cut_short", "rewardable")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    DROP_REASONS_FIELD_NUMBER: _ClassVar[int]
    CREATED_MS_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    REWARDABLE_FIELD_NUMBER: _ClassVar[int]
    format: int
    entry: str
    context: _record_pb2.Context
    drop_reasons: _containers.RepeatedScalarFieldContainer[str]
    created_ms: int
    cut_short: _containers.RepeatedScalarFieldContainer[int]
    rewardable: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, format: _Optional[int] = ..., entry: _Optional[str] = ..., context: _Optional[_Union[_record_pb2.Context, _Mapping]] = ..., drop_reasons: _Optional[_Iterable[str]] = ..., created_ms: _Optional[int] = ..., cut_short: _Optional[_Iterable[int]] = ..., rewardable: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadyGroup(_message.Message):
    __slots__ = ("format", "unit", "choices", "segment", "records", "revision", "silent")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    SILENT_FIELD_NUMBER: _ClassVar[int]
    format: int
    unit: str
    choices: _containers.RepeatedCompositeFieldContainer[ReadyChoice]
    segment: ReadySegment
    records: _containers.RepeatedCompositeFieldContainer[_record_pb2.Record]
    revision: int
    silent: _containers.RepeatedCompositeFieldContainer[ReadyChoice]
    def __init__(self, format: _Optional[int] = ..., unit: _Optional[str] = ..., choices: _Optional[_Iterable[_Union[ReadyChoice, _Mapping]]] = ..., segment: _Optional[_Union[ReadySegment, _Mapping]] = ..., records: _Optional[_Iterable[_Union[_record_pb2.Record, _Mapping]]] = ..., revision: _Optional[int] = ..., silent: _Optional[_Iterable[_Union[ReadyChoice, _Mapping]]] = ...) -> None: ...

class ReadySegment(_message.Message):
    __slots__ = ("episode_id", "task", "steps", "columns", "rows", "first_ms", "user", "metadata", "pieces")
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FIRST_MS_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    episode_id: str
    task: str
    steps: int
    columns: bytes
    rows: bytes
    first_ms: int
    user: str
    metadata: str
    pieces: _containers.RepeatedCompositeFieldContainer[_record_pb2.Piece]
    def __init__(self, episode_id: _Optional[str] = ..., task: _Optional[str] = ..., steps: _Optional[int] = ..., columns: _Optional[bytes] = ..., rows: _Optional[bytes] = ..., first_ms: _Optional[int] = ..., user: _Optional[str] = ..., metadata: _Optional[str] = ..., pieces: _Optional[_Iterable[_Union[_record_pb2.Piece, _Mapping]]] = ...) -> None: ...

class ReadyChoice(_message.Message):
    __slots__ = ("inference_id", "index", "entry", "episode", "reward", "step_reward", "turn", "unfinished", "correction", "learned_reward", "episode_reward", "ratings_left", "later_ratings", "feedback", "teacher", "corrected_by_teacher", "position_rewards")
    INFERENCE_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    STEP_REWARD_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    LEARNED_REWARD_FIELD_NUMBER: _ClassVar[int]
    EPISODE_REWARD_FIELD_NUMBER: _ClassVar[int]
    RATINGS_LEFT_FIELD_NUMBER: _ClassVar[int]
    LATER_RATINGS_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    CORRECTED_BY_TEACHER_FIELD_NUMBER: _ClassVar[int]
    POSITION_REWARDS_FIELD_NUMBER: _ClassVar[int]
    inference_id: str
    index: int
    entry: str
    episode: int
    reward: float
    step_reward: float
    turn: int
    unfinished: bool
    correction: str
    learned_reward: float
    episode_reward: float
    ratings_left: int
    later_ratings: float
    feedback: str
    teacher: TeacherScores
    corrected_by_teacher: bool
    position_rewards: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, inference_id: _Optional[str] = ..., index: _Optional[int] = ..., entry: _Optional[str] = ..., episode: _Optional[int] = ..., reward: _Optional[float] = ..., step_reward: _Optional[float] = ..., turn: _Optional[int] = ..., unfinished: bool = ..., correction: _Optional[str] = ..., learned_reward: _Optional[float] = ..., episode_reward: _Optional[float] = ..., ratings_left: _Optional[int] = ..., later_ratings: _Optional[float] = ..., feedback: _Optional[str] = ..., teacher: _Optional[_Union[TeacherScores, _Mapping]] = ..., corrected_by_teacher: bool = ..., position_rewards: _Optional[_Iterable[float]] = ...) -> None: ...

class Silence(_message.Message):
    __slots__ = ("format", "batches", "ratings", "kinds", "next_ms", "patience_ms", "rated", "unrated", "reward", "rewarded_ms", "logged_ms", "entries", "choices")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    RATINGS_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_MS_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_MS_FIELD_NUMBER: _ClassVar[int]
    RATED_FIELD_NUMBER: _ClassVar[int]
    UNRATED_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    REWARDED_MS_FIELD_NUMBER: _ClassVar[int]
    LOGGED_MS_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    format: int
    batches: int
    ratings: _containers.RepeatedCompositeFieldContainer[Rating]
    kinds: _containers.RepeatedScalarFieldContainer[int]
    next_ms: int
    patience_ms: int
    rated: float
    unrated: float
    reward: float
    rewarded_ms: int
    logged_ms: int
    entries: _containers.RepeatedScalarFieldContainer[str]
    choices: _containers.RepeatedCompositeFieldContainer[ReadyChoice]
    def __init__(self, format: _Optional[int] = ..., batches: _Optional[int] = ..., ratings: _Optional[_Iterable[_Union[Rating, _Mapping]]] = ..., kinds: _Optional[_Iterable[int]] = ..., next_ms: _Optional[int] = ..., patience_ms: _Optional[int] = ..., rated: _Optional[float] = ..., unrated: _Optional[float] = ..., reward: _Optional[float] = ..., rewarded_ms: _Optional[int] = ..., logged_ms: _Optional[int] = ..., entries: _Optional[_Iterable[str]] = ..., choices: _Optional[_Iterable[_Union[ReadyChoice, _Mapping]]] = ...) -> None: ...

class Rating(_message.Message):
    __slots__ = ("value", "rater", "delay_ms")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    RATER_FIELD_NUMBER: _ClassVar[int]
    DELAY_MS_FIELD_NUMBER: _ClassVar[int]
    value: float
    rater: int
    delay_ms: int
    def __init__(self, value: _Optional[float] = ..., rater: _Optional[int] = ..., delay_ms: _Optional[int] = ...) -> None: ...

class UpdateCheckpoint(_message.Message):
    __slots__ = ("format", "fingerprint", "last_entry", "tensors", "progress", "shards", "first_entry")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LAST_ENTRY_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ENTRY_FIELD_NUMBER: _ClassVar[int]
    format: int
    fingerprint: str
    last_entry: str
    tensors: _tensor_pb2.Blob
    progress: str
    shards: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Blob]
    first_entry: str
    def __init__(self, format: _Optional[int] = ..., fingerprint: _Optional[str] = ..., last_entry: _Optional[str] = ..., tensors: _Optional[_Union[_tensor_pb2.Blob, _Mapping]] = ..., progress: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[_tensor_pb2.Blob, _Mapping]]] = ..., first_entry: _Optional[str] = ...) -> None: ...

class OpenEpisode(_message.Message):
    __slots__ = ("format", "task", "columns", "first_step", "step", "last_attempt", "last_ms", "since_ms", "is_over", "return_so_far", "was_sampled", "loose_rows", "loose_ms", "tries", "segment_length", "segment_version", "segment_rows", "segment_ms", "user", "metadata")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LAST_ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    LAST_MS_FIELD_NUMBER: _ClassVar[int]
    SINCE_MS_FIELD_NUMBER: _ClassVar[int]
    IS_OVER_FIELD_NUMBER: _ClassVar[int]
    RETURN_SO_FAR_FIELD_NUMBER: _ClassVar[int]
    WAS_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    LOOSE_ROWS_FIELD_NUMBER: _ClassVar[int]
    LOOSE_MS_FIELD_NUMBER: _ClassVar[int]
    TRIES_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_VERSION_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_MS_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    format: int
    task: str
    columns: bytes
    first_step: int
    step: int
    last_attempt: int
    last_ms: int
    since_ms: int
    is_over: bool
    return_so_far: float
    was_sampled: bool
    loose_rows: bytes
    loose_ms: _containers.RepeatedScalarFieldContainer[int]
    tries: int
    segment_length: int
    segment_version: int
    segment_rows: bytes
    segment_ms: int
    user: str
    metadata: str
    def __init__(self, format: _Optional[int] = ..., task: _Optional[str] = ..., columns: _Optional[bytes] = ..., first_step: _Optional[int] = ..., step: _Optional[int] = ..., last_attempt: _Optional[int] = ..., last_ms: _Optional[int] = ..., since_ms: _Optional[int] = ..., is_over: bool = ..., return_so_far: _Optional[float] = ..., was_sampled: bool = ..., loose_rows: _Optional[bytes] = ..., loose_ms: _Optional[_Iterable[int]] = ..., tries: _Optional[int] = ..., segment_length: _Optional[int] = ..., segment_version: _Optional[int] = ..., segment_rows: _Optional[bytes] = ..., segment_ms: _Optional[int] = ..., user: _Optional[str] = ..., metadata: _Optional[str] = ...) -> None: ...

class StepOutcomes(_message.Message):
    __slots__ = ("format", "rewarded", "rewards", "fates", "version")
    class Fate(_message.Message):
        __slots__ = ("fate", "attempts")
        FATE_FIELD_NUMBER: _ClassVar[int]
        ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
        fate: str
        attempts: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, fate: _Optional[str] = ..., attempts: _Optional[_Iterable[int]] = ...) -> None: ...
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    REWARDED_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    FATES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    format: int
    rewarded: _containers.RepeatedScalarFieldContainer[int]
    rewards: _containers.RepeatedScalarFieldContainer[float]
    fates: _containers.RepeatedCompositeFieldContainer[StepOutcomes.Fate]
    version: int
    def __init__(self, format: _Optional[int] = ..., rewarded: _Optional[_Iterable[int]] = ..., rewards: _Optional[_Iterable[float]] = ..., fates: _Optional[_Iterable[_Union[StepOutcomes.Fate, _Mapping]]] = ..., version: _Optional[int] = ...) -> None: ...

class EpisodeReturns(_message.Message):
    __slots__ = ("format", "finished", "total", "recent")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    format: int
    finished: int
    total: float
    recent: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, format: _Optional[int] = ..., finished: _Optional[int] = ..., total: _Optional[float] = ..., recent: _Optional[_Iterable[float]] = ...) -> None: ...
