from liveloop_proto.v1 import record_pb2 as _record_pb2
from liveloop_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reward(_message.Message):
    __slots__ = ("format", "inference_id", "episode_id", "received_us", "slots", "past_window")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_ID_FIELD_NUMBER: _ClassVar[int]
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_US_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    PAST_WINDOW_FIELD_NUMBER: _ClassVar[int]
    format: int
    inference_id: str
    episode_id: str
    received_us: int
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    past_window: bool
    def __init__(self, format: _Optional[int] = ..., inference_id: _Optional[str] = ..., episode_id: _Optional[str] = ..., received_us: _Optional[int] = ..., slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., past_window: bool = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("index", "name", "value", "discard", "correction")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    index: int
    name: str
    value: float
    discard: bool
    correction: str
    def __init__(self, index: _Optional[int] = ..., name: _Optional[str] = ..., value: _Optional[float] = ..., discard: bool = ..., correction: _Optional[str] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("format", "entry", "context", "drop_reasons", "created_ms")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    DROP_REASONS_FIELD_NUMBER: _ClassVar[int]
    CREATED_MS_FIELD_NUMBER: _ClassVar[int]
    format: int
    entry: str
    context: _record_pb2.Context
    drop_reasons: _containers.RepeatedScalarFieldContainer[str]
    created_ms: int
    def __init__(self, format: _Optional[int] = ..., entry: _Optional[str] = ..., context: _Optional[_Union[_record_pb2.Context, _Mapping]] = ..., drop_reasons: _Optional[_Iterable[str]] = ..., created_ms: _Optional[int] = ...) -> None: ...

class ReadyGroup(_message.Message):
    __slots__ = ("format", "unit", "choices")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    format: int
    unit: str
    choices: _containers.RepeatedCompositeFieldContainer[ReadyChoice]
    def __init__(self, format: _Optional[int] = ..., unit: _Optional[str] = ..., choices: _Optional[_Iterable[_Union[ReadyChoice, _Mapping]]] = ...) -> None: ...

class ReadyChoice(_message.Message):
    __slots__ = ("inference_id", "index", "entry", "episode", "reward", "step_reward", "turn", "unfinished", "correction")
    INFERENCE_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    STEP_REWARD_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    inference_id: str
    index: int
    entry: str
    episode: int
    reward: float
    step_reward: float
    turn: int
    unfinished: bool
    correction: str
    def __init__(self, inference_id: _Optional[str] = ..., index: _Optional[int] = ..., entry: _Optional[str] = ..., episode: _Optional[int] = ..., reward: _Optional[float] = ..., step_reward: _Optional[float] = ..., turn: _Optional[int] = ..., unfinished: bool = ..., correction: _Optional[str] = ...) -> None: ...

class UpdateCheckpoint(_message.Message):
    __slots__ = ("format", "fingerprint", "last_entry", "tensors", "progress")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LAST_ENTRY_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    format: int
    fingerprint: str
    last_entry: str
    tensors: _tensor_pb2.Blob
    progress: str
    def __init__(self, format: _Optional[int] = ..., fingerprint: _Optional[str] = ..., last_entry: _Optional[str] = ..., tensors: _Optional[_Union[_tensor_pb2.Blob, _Mapping]] = ..., progress: _Optional[str] = ...) -> None: ...
