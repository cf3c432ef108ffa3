from liveloop_proto.v1 import record_pb2 as _record_pb2
from liveloop_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Manifest(_message.Message):
    __slots__ = ("format", "instance", "version", "parent", "created_ms", "base", "components", "probes", "report", "optimizer", "stages", "optimizer_shards", "adapter_settings")
    class ComponentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Component
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Component, _Mapping]] = ...) -> None: ...
    class StagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class AdapterSettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    CREATED_MS_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_SHARDS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    format: int
    instance: str
    version: int
    parent: int
    created_ms: int
    base: Base
    components: _containers.MessageMap[str, Component]
    probes: _containers.RepeatedCompositeFieldContainer[_record_pb2.Record]
    report: str
    optimizer: _tensor_pb2.Blob
    stages: _containers.ScalarMap[str, int]
    optimizer_shards: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Blob]
    adapter_settings: _containers.ScalarMap[str, str]
    def __init__(self, format: _Optional[int] = ..., instance: _Optional[str] = ..., version: _Optional[int] = ..., parent: _Optional[int] = ..., created_ms: _Optional[int] = ..., base: _Optional[_Union[Base, _Mapping]] = ..., components: _Optional[_Mapping[str, Component]] = ..., probes: _Optional[_Iterable[_Union[_record_pb2.Record, _Mapping]]] = ..., report: _Optional[str] = ..., optimizer: _Optional[_Union[_tensor_pb2.Blob, _Mapping]] = ..., stages: _Optional[_Mapping[str, int]] = ..., optimizer_shards: _Optional[_Iterable[_Union[_tensor_pb2.Blob, _Mapping]]] = ..., adapter_settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Base(_message.Message):
    __slots__ = ("kind", "model", "hashes", "spaces")
    class HashesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    kind: str
    model: str
    hashes: _containers.ScalarMap[str, str]
    spaces: str
    def __init__(self, kind: _Optional[str] = ..., model: _Optional[str] = ..., hashes: _Optional[_Mapping[str, str]] = ..., spaces: _Optional[str] = ...) -> None: ...

class Component(_message.Message):
    __slots__ = ("version", "weights", "lora", "full")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    version: int
    weights: _tensor_pb2.Blob
    lora: Lora
    full: Full
    def __init__(self, version: _Optional[int] = ..., weights: _Optional[_Union[_tensor_pb2.Blob, _Mapping]] = ..., lora: _Optional[_Union[Lora, _Mapping]] = ..., full: _Optional[_Union[Full, _Mapping]] = ...) -> None: ...

class Lora(_message.Message):
    __slots__ = ("rank", "alpha")
    RANK_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    rank: int
    alpha: float
    def __init__(self, rank: _Optional[int] = ..., alpha: _Optional[float] = ...) -> None: ...

class Full(_message.Message):
    __slots__ = ("deltas", "base_dtype", "crc32")
    DELTAS_FIELD_NUMBER: _ClassVar[int]
    BASE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    deltas: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Blob]
    base_dtype: str
    crc32: int
    def __init__(self, deltas: _Optional[_Iterable[_Union[_tensor_pb2.Blob, _Mapping]]] = ..., base_dtype: _Optional[str] = ..., crc32: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("format", "version", "pinned", "head", "latest", "rewinds", "history", "stored", "trial", "trials", "judged", "paused", "vouched", "rests_until_ms", "lent", "nominee", "good", "comparison", "held", "past")
    class LentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Loan
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Loan, _Mapping]] = ...) -> None: ...
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    REWINDS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    JUDGED_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    VOUCHED_FIELD_NUMBER: _ClassVar[int]
    RESTS_UNTIL_MS_FIELD_NUMBER: _ClassVar[int]
    LENT_FIELD_NUMBER: _ClassVar[int]
    NOMINEE_FIELD_NUMBER: _ClassVar[int]
    GOOD_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    format: int
    version: int
    pinned: bool
    head: int
    latest: int
    rewinds: int
    history: _containers.RepeatedScalarFieldContainer[int]
    stored: _containers.RepeatedScalarFieldContainer[int]
    trial: Trial
    trials: int
    judged: int
    paused: bool
    vouched: int
    rests_until_ms: int
    lent: _containers.MessageMap[str, Loan]
    nominee: int
    good: _containers.RepeatedScalarFieldContainer[int]
    comparison: Comparison
    held: bool
    past: Past
    def __init__(self, format: _Optional[int] = ..., version: _Optional[int] = ..., pinned: bool = ..., head: _Optional[int] = ..., latest: _Optional[int] = ..., rewinds: _Optional[int] = ..., history: _Optional[_Iterable[int]] = ..., stored: _Optional[_Iterable[int]] = ..., trial: _Optional[_Union[Trial, _Mapping]] = ..., trials: _Optional[int] = ..., judged: _Optional[int] = ..., paused: bool = ..., vouched: _Optional[int] = ..., rests_until_ms: _Optional[int] = ..., lent: _Optional[_Mapping[str, Loan]] = ..., nominee: _Optional[int] = ..., good: _Optional[_Iterable[int]] = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ..., held: bool = ..., past: _Optional[_Union[Past, _Mapping]] = ...) -> None: ...

class Past(_message.Message):
    __slots__ = ("served", "rejected")
    SERVED_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    served: _containers.RepeatedScalarFieldContainer[int]
    rejected: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, served: _Optional[_Iterable[int]] = ..., rejected: _Optional[_Iterable[int]] = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("number", "version", "has_turn")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HAS_TURN_FIELD_NUMBER: _ClassVar[int]
    number: int
    version: int
    has_turn: bool
    def __init__(self, number: _Optional[int] = ..., version: _Optional[int] = ..., has_turn: bool = ...) -> None: ...

class Loan(_message.Message):
    __slots__ = ("versions",)
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, versions: _Optional[_Iterable[int]] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("number", "candidate", "began_ms", "share", "canary_ms", "gates")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    BEGAN_MS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    CANARY_MS_FIELD_NUMBER: _ClassVar[int]
    GATES_FIELD_NUMBER: _ClassVar[int]
    number: int
    candidate: int
    began_ms: int
    share: float
    canary_ms: int
    gates: str
    def __init__(self, number: _Optional[int] = ..., candidate: _Optional[int] = ..., began_ms: _Optional[int] = ..., share: _Optional[float] = ..., canary_ms: _Optional[int] = ..., gates: _Optional[str] = ...) -> None: ...
