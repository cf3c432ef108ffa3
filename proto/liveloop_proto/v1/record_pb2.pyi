from liveloop_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EpisodeEnd(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EPISODE_END_NONE: _ClassVar[EpisodeEnd]
    EPISODE_END_TERMINATED: _ClassVar[EpisodeEnd]
    EPISODE_END_TRUNCATED: _ClassVar[EpisodeEnd]
EPISODE_END_NONE: EpisodeEnd
EPISODE_END_TERMINATED: EpisodeEnd
EPISODE_END_TRUNCATED: EpisodeEnd

class RecordBatch(_message.Message):
    __slots__ = ("format", "records")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    format: int
    records: _containers.RepeatedCompositeFieldContainer[Record]
    def __init__(self, format: _Optional[int] = ..., records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("id", "policy", "instance", "stage", "created_ms", "version", "context", "assignment", "dtype", "noise_id", "outputs", "transcript", "recipe", "turn", "shared", "language", "diffusion", "control", "workflow")
    ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CREATED_MS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NOISE_ID_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    DIFFUSION_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_FIELD_NUMBER: _ClassVar[int]
    id: str
    policy: str
    instance: str
    stage: int
    created_ms: int
    version: int
    context: Context
    assignment: Assignment
    dtype: str
    noise_id: int
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    transcript: str
    recipe: str
    turn: Turn
    shared: Shared
    language: LanguageInput
    diffusion: DiffusionInput
    control: ControlInput
    workflow: WorkflowInput
    def __init__(self, id: _Optional[str] = ..., policy: _Optional[str] = ..., instance: _Optional[str] = ..., stage: _Optional[int] = ..., created_ms: _Optional[int] = ..., version: _Optional[int] = ..., context: _Optional[_Union[Context, _Mapping]] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., dtype: _Optional[str] = ..., noise_id: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., transcript: _Optional[str] = ..., recipe: _Optional[str] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ..., shared: _Optional[_Union[Shared, _Mapping]] = ..., language: _Optional[_Union[LanguageInput, _Mapping]] = ..., diffusion: _Optional[_Union[DiffusionInput, _Mapping]] = ..., control: _Optional[_Union[ControlInput, _Mapping]] = ..., workflow: _Optional[_Union[WorkflowInput, _Mapping]] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("follows", "ends", "remembered_ms", "exchange", "system")
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    REMEMBERED_MS_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    follows: bytes
    ends: _containers.RepeatedScalarFieldContainer[bytes]
    remembered_ms: int
    exchange: str
    system: bytes
    def __init__(self, follows: _Optional[bytes] = ..., ends: _Optional[_Iterable[bytes]] = ..., remembered_ms: _Optional[int] = ..., exchange: _Optional[str] = ..., system: _Optional[bytes] = ...) -> None: ...

class Shared(_message.Message):
    __slots__ = ("prompt", "conversation", "transcript", "pieces")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    prompt: Chain
    conversation: Chain
    transcript: Chain
    pieces: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, prompt: _Optional[_Union[Chain, _Mapping]] = ..., conversation: _Optional[_Union[Chain, _Mapping]] = ..., transcript: _Optional[_Union[Chain, _Mapping]] = ..., pieces: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Chain(_message.Message):
    __slots__ = ("tip", "rest")
    TIP_FIELD_NUMBER: _ClassVar[int]
    REST_FIELD_NUMBER: _ClassVar[int]
    tip: bytes
    rest: bytes
    def __init__(self, tip: _Optional[bytes] = ..., rest: _Optional[bytes] = ...) -> None: ...

class ExtrasJob(_message.Message):
    __slots__ = ("format", "entry", "inference_id", "expires_ms")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_ID_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_MS_FIELD_NUMBER: _ClassVar[int]
    format: int
    entry: str
    inference_id: str
    expires_ms: int
    def __init__(self, format: _Optional[int] = ..., entry: _Optional[str] = ..., inference_id: _Optional[str] = ..., expires_ms: _Optional[int] = ...) -> None: ...

class Context(_message.Message):
    __slots__ = ("episode_id", "step", "episode_end", "group_id", "group_size", "task", "user", "user_alias", "request_id", "metadata")
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    EPISODE_END_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    USER_ALIAS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    episode_id: str
    step: int
    episode_end: EpisodeEnd
    group_id: str
    group_size: int
    task: str
    user: str
    user_alias: str
    request_id: str
    metadata: str
    def __init__(self, episode_id: _Optional[str] = ..., step: _Optional[int] = ..., episode_end: _Optional[_Union[EpisodeEnd, str]] = ..., group_id: _Optional[str] = ..., group_size: _Optional[int] = ..., task: _Optional[str] = ..., user: _Optional[str] = ..., user_alias: _Optional[str] = ..., request_id: _Optional[str] = ..., metadata: _Optional[str] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("arm", "arm_probability", "explore_probability", "trial", "comparison")
    ARM_FIELD_NUMBER: _ClassVar[int]
    ARM_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    EXPLORE_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    arm: str
    arm_probability: float
    explore_probability: float
    trial: int
    comparison: int
    def __init__(self, arm: _Optional[str] = ..., arm_probability: _Optional[float] = ..., explore_probability: _Optional[float] = ..., trial: _Optional[int] = ..., comparison: _Optional[int] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("logprobs", "values", "spans", "delivered", "deterministic", "finish_reason", "alternatives", "rewards", "uncredited", "characters", "language", "diffusion")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    UNCREDITED_FIELD_NUMBER: _ClassVar[int]
    CHARACTERS_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    DIFFUSION_FIELD_NUMBER: _ClassVar[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    values: _containers.RepeatedScalarFieldContainer[float]
    spans: _containers.RepeatedCompositeFieldContainer[VersionSpan]
    delivered: int
    deterministic: bool
    finish_reason: str
    alternatives: _containers.RepeatedCompositeFieldContainer[Alternatives]
    rewards: _containers.RepeatedScalarFieldContainer[float]
    uncredited: _containers.RepeatedScalarFieldContainer[int]
    characters: int
    language: LanguageOutput
    diffusion: DiffusionOutput
    def __init__(self, logprobs: _Optional[_Iterable[float]] = ..., values: _Optional[_Iterable[float]] = ..., spans: _Optional[_Iterable[_Union[VersionSpan, _Mapping]]] = ..., delivered: _Optional[int] = ..., deterministic: bool = ..., finish_reason: _Optional[str] = ..., alternatives: _Optional[_Iterable[_Union[Alternatives, _Mapping]]] = ..., rewards: _Optional[_Iterable[float]] = ..., uncredited: _Optional[_Iterable[int]] = ..., characters: _Optional[int] = ..., language: _Optional[_Union[LanguageOutput, _Mapping]] = ..., diffusion: _Optional[_Union[DiffusionOutput, _Mapping]] = ...) -> None: ...

class VersionSpan(_message.Message):
    __slots__ = ("start", "version")
    START_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    start: int
    version: int
    def __init__(self, start: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class Alternatives(_message.Message):
    __slots__ = ("ids", "logprobs", "complete")
    IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    complete: bool
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., complete: bool = ...) -> None: ...

class LanguageInput(_message.Message):
    __slots__ = ("prompt_token_ids", "sampling", "options", "conversation", "pictures", "pixels_digest")
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    PICTURES_FIELD_NUMBER: _ClassVar[int]
    PIXELS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling: TokenSampling
    options: _containers.RepeatedCompositeFieldContainer[Option]
    conversation: bytes
    pictures: _containers.RepeatedCompositeFieldContainer[Picture]
    pixels_digest: str
    def __init__(self, prompt_token_ids: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[TokenSampling, _Mapping]] = ..., options: _Optional[_Iterable[_Union[Option, _Mapping]]] = ..., conversation: _Optional[bytes] = ..., pictures: _Optional[_Iterable[_Union[Picture, _Mapping]]] = ..., pixels_digest: _Optional[str] = ...) -> None: ...

class Picture(_message.Message):
    __slots__ = ("file",)
    FILE_FIELD_NUMBER: _ClassVar[int]
    file: _tensor_pb2.Blob
    def __init__(self, file: _Optional[_Union[_tensor_pb2.Blob, _Mapping]] = ...) -> None: ...

class Option(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class TokenSampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "seed", "max_tokens", "stop", "grammar", "ignore_eos", "min_p", "min_tokens", "stop_token_ids", "allowed_token_ids", "bad_words")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    seed: int
    max_tokens: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    grammar: str
    ignore_eos: bool
    min_p: float
    min_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words: _containers.RepeatedCompositeFieldContainer[BadWord]
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., seed: _Optional[int] = ..., max_tokens: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., grammar: _Optional[str] = ..., ignore_eos: bool = ..., min_p: _Optional[float] = ..., min_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., bad_words: _Optional[_Iterable[_Union[BadWord, _Mapping]]] = ...) -> None: ...

class BadWord(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class LanguageOutput(_message.Message):
    __slots__ = ("token_ids", "supports", "option")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SUPPORTS_FIELD_NUMBER: _ClassVar[int]
    OPTION_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    supports: _containers.RepeatedCompositeFieldContainer[Support]
    option: int
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., supports: _Optional[_Iterable[_Union[Support, _Mapping]]] = ..., option: _Optional[int] = ...) -> None: ...

class Support(_message.Message):
    __slots__ = ("size", "ids")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    size: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, size: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DiffusionInput(_message.Message):
    __slots__ = ("prompt", "settings")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    settings: str
    def __init__(self, prompt: _Optional[str] = ..., settings: _Optional[str] = ...) -> None: ...

class WorkflowInput(_message.Message):
    __slots__ = ("stages",)
    STAGES_FIELD_NUMBER: _ClassVar[int]
    stages: _containers.RepeatedCompositeFieldContainer[Record]
    def __init__(self, stages: _Optional[_Iterable[_Union[Record, _Mapping]]] = ...) -> None: ...

class DiffusionOutput(_message.Message):
    __slots__ = ("steps", "media", "media_type", "sketch", "finished")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    MEDIA_TYPE_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[DenoisingStep]
    media: _tensor_pb2.Blob
    media_type: str
    sketch: _containers.RepeatedScalarFieldContainer[float]
    finished: Finished
    def __init__(self, steps: _Optional[_Iterable[_Union[DenoisingStep, _Mapping]]] = ..., media: _Optional[_Union[_tensor_pb2.Blob, _Mapping]] = ..., media_type: _Optional[str] = ..., sketch: _Optional[_Iterable[float]] = ..., finished: _Optional[_Union[Finished, _Mapping]] = ...) -> None: ...

class Finished(_message.Message):
    __slots__ = ("clean", "low", "step", "levels", "input_scales")
    CLEAN_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LEVELS_FIELD_NUMBER: _ClassVar[int]
    INPUT_SCALES_FIELD_NUMBER: _ClassVar[int]
    clean: _tensor_pb2.Tensor
    low: float
    step: float
    levels: _containers.RepeatedCompositeFieldContainer[DenoisingStep]
    input_scales: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, clean: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., low: _Optional[float] = ..., step: _Optional[float] = ..., levels: _Optional[_Iterable[_Union[DenoisingStep, _Mapping]]] = ..., input_scales: _Optional[_Iterable[float]] = ...) -> None: ...

class LatentPlace(_message.Message):
    __slots__ = ("shape", "axis", "start", "stop")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    axis: int
    start: int
    stop: int
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., axis: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class DenoisingStep(_message.Message):
    __slots__ = ("index", "component", "before", "after", "calls", "guided", "guidance", "transition", "mixing")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    GUIDED_FIELD_NUMBER: _ClassVar[int]
    GUIDANCE_FIELD_NUMBER: _ClassVar[int]
    TRANSITION_FIELD_NUMBER: _ClassVar[int]
    MIXING_FIELD_NUMBER: _ClassVar[int]
    index: int
    component: str
    before: _tensor_pb2.Tensor
    after: _tensor_pb2.Tensor
    calls: _containers.RepeatedCompositeFieldContainer[DenoiserCall]
    guided: int
    guidance: float
    transition: Transition
    mixing: Mixing
    def __init__(self, index: _Optional[int] = ..., component: _Optional[str] = ..., before: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., after: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., calls: _Optional[_Iterable[_Union[DenoiserCall, _Mapping]]] = ..., guided: _Optional[int] = ..., guidance: _Optional[float] = ..., transition: _Optional[_Union[Transition, _Mapping]] = ..., mixing: _Optional[_Union[Mixing, _Mapping]] = ...) -> None: ...

class Mixing(_message.Message):
    __slots__ = ("shape", "in_float32", "from_guided", "rescaling", "amount", "negated")
    class Rescaling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RESCALING_NONE: _ClassVar[Mixing.Rescaling]
        RESCALING_LAST_AXIS: _ClassVar[Mixing.Rescaling]
        RESCALING_DEVIATION: _ClassVar[Mixing.Rescaling]
        RESCALING_CAP: _ClassVar[Mixing.Rescaling]
    RESCALING_NONE: Mixing.Rescaling
    RESCALING_LAST_AXIS: Mixing.Rescaling
    RESCALING_DEVIATION: Mixing.Rescaling
    RESCALING_CAP: Mixing.Rescaling
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    IN_FLOAT32_FIELD_NUMBER: _ClassVar[int]
    FROM_GUIDED_FIELD_NUMBER: _ClassVar[int]
    RESCALING_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    NEGATED_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    in_float32: bool
    from_guided: bool
    rescaling: Mixing.Rescaling
    amount: float
    negated: bool
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., in_float32: bool = ..., from_guided: bool = ..., rescaling: _Optional[_Union[Mixing.Rescaling, str]] = ..., amount: _Optional[float] = ..., negated: bool = ...) -> None: ...

class DenoiserCall(_message.Message):
    __slots__ = ("tensors", "others", "rows", "latents")
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    class LatentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: LatentPlace
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[LatentPlace, _Mapping]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LATENTS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.MessageMap[str, _tensor_pb2.Tensor]
    others: str
    rows: int
    latents: _containers.MessageMap[str, LatentPlace]
    def __init__(self, tensors: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ..., others: _Optional[str] = ..., rows: _Optional[int] = ..., latents: _Optional[_Mapping[str, LatentPlace]] = ...) -> None: ...

class Transition(_message.Message):
    __slots__ = ("sigma", "next_sigma", "clean_per_latent", "clean_per_output", "noise_per_latent", "noise_per_output", "clip", "clean_share", "noise_share", "deviation")
    SIGMA_FIELD_NUMBER: _ClassVar[int]
    NEXT_SIGMA_FIELD_NUMBER: _ClassVar[int]
    CLEAN_PER_LATENT_FIELD_NUMBER: _ClassVar[int]
    CLEAN_PER_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    NOISE_PER_LATENT_FIELD_NUMBER: _ClassVar[int]
    NOISE_PER_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    CLEAN_SHARE_FIELD_NUMBER: _ClassVar[int]
    NOISE_SHARE_FIELD_NUMBER: _ClassVar[int]
    DEVIATION_FIELD_NUMBER: _ClassVar[int]
    sigma: float
    next_sigma: float
    clean_per_latent: float
    clean_per_output: float
    noise_per_latent: float
    noise_per_output: float
    clip: float
    clean_share: float
    noise_share: float
    deviation: float
    def __init__(self, sigma: _Optional[float] = ..., next_sigma: _Optional[float] = ..., clean_per_latent: _Optional[float] = ..., clean_per_output: _Optional[float] = ..., noise_per_latent: _Optional[float] = ..., noise_per_output: _Optional[float] = ..., clip: _Optional[float] = ..., clean_share: _Optional[float] = ..., noise_share: _Optional[float] = ..., deviation: _Optional[float] = ...) -> None: ...

class ControlInput(_message.Message):
    __slots__ = ("columns", "rows", "episode_ids", "tasks", "users", "metadata", "pieces", "features", "piece_bytes")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    EPISODE_IDS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    USERS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    rows: bytes
    episode_ids: _containers.RepeatedScalarFieldContainer[str]
    tasks: _containers.RepeatedScalarFieldContainer[str]
    users: _containers.RepeatedScalarFieldContainer[str]
    metadata: _containers.RepeatedScalarFieldContainer[str]
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    features: str
    piece_bytes: int
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., rows: _Optional[bytes] = ..., episode_ids: _Optional[_Iterable[str]] = ..., tasks: _Optional[_Iterable[str]] = ..., users: _Optional[_Iterable[str]] = ..., metadata: _Optional[_Iterable[str]] = ..., pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ..., features: _Optional[str] = ..., piece_bytes: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("name", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    data: bytes
    def __init__(self, name: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
