from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListPoliciesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListPoliciesResponse(_message.Message):
    __slots__ = ("policies",)
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    policies: _containers.RepeatedCompositeFieldContainer[PolicyStatus]
    def __init__(self, policies: _Optional[_Iterable[_Union[PolicyStatus, _Mapping]]] = ...) -> None: ...

class GetPolicyRequest(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: str
    def __init__(self, policy: _Optional[str] = ...) -> None: ...

class PolicyStatus(_message.Message):
    __slots__ = ("policy", "version", "components", "released_version", "latest_version", "pinned", "replicas", "trainer_running", "inferences", "rewards", "last_update_json", "last_audit_json", "diagnosis", "graders", "backlog", "episodes", "stages_json", "mode", "paused", "trial_json", "holdback_json", "set_aside_json", "next_message", "teacher", "watch_json", "previous_version", "verdict_json", "changes_json", "reward_names", "holds_one_version")
    class Inferences(_message.Message):
        __slots__ = ("logged", "waiting", "trained", "dropped")
        class DroppedEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        LOGGED_FIELD_NUMBER: _ClassVar[int]
        WAITING_FIELD_NUMBER: _ClassVar[int]
        TRAINED_FIELD_NUMBER: _ClassVar[int]
        DROPPED_FIELD_NUMBER: _ClassVar[int]
        logged: int
        waiting: int
        trained: int
        dropped: _containers.ScalarMap[str, int]
        def __init__(self, logged: _Optional[int] = ..., waiting: _Optional[int] = ..., trained: _Optional[int] = ..., dropped: _Optional[_Mapping[str, int]] = ...) -> None: ...
    class Rewards(_message.Message):
        __slots__ = ("accepted", "too_late", "orphan")
        ACCEPTED_FIELD_NUMBER: _ClassVar[int]
        TOO_LATE_FIELD_NUMBER: _ClassVar[int]
        ORPHAN_FIELD_NUMBER: _ClassVar[int]
        accepted: int
        too_late: int
        orphan: int
        def __init__(self, accepted: _Optional[int] = ..., too_late: _Optional[int] = ..., orphan: _Optional[int] = ...) -> None: ...
    class Grader(_message.Message):
        __slots__ = ("answers", "failures", "last_failure")
        ANSWERS_FIELD_NUMBER: _ClassVar[int]
        FAILURES_FIELD_NUMBER: _ClassVar[int]
        LAST_FAILURE_FIELD_NUMBER: _ClassVar[int]
        answers: int
        failures: int
        last_failure: str
        def __init__(self, answers: _Optional[int] = ..., failures: _Optional[int] = ..., last_failure: _Optional[str] = ...) -> None: ...
    class NextMessage(_message.Message):
        __slots__ = ("read", "complaints", "thanks", "neither", "unsure", "failures", "missed", "unlinked", "waiting", "last_failure")
        READ_FIELD_NUMBER: _ClassVar[int]
        COMPLAINTS_FIELD_NUMBER: _ClassVar[int]
        THANKS_FIELD_NUMBER: _ClassVar[int]
        NEITHER_FIELD_NUMBER: _ClassVar[int]
        UNSURE_FIELD_NUMBER: _ClassVar[int]
        FAILURES_FIELD_NUMBER: _ClassVar[int]
        MISSED_FIELD_NUMBER: _ClassVar[int]
        UNLINKED_FIELD_NUMBER: _ClassVar[int]
        WAITING_FIELD_NUMBER: _ClassVar[int]
        LAST_FAILURE_FIELD_NUMBER: _ClassVar[int]
        read: int
        complaints: int
        thanks: int
        neither: int
        unsure: int
        failures: int
        missed: int
        unlinked: int
        waiting: int
        last_failure: str
        def __init__(self, read: _Optional[int] = ..., complaints: _Optional[int] = ..., thanks: _Optional[int] = ..., neither: _Optional[int] = ..., unsure: _Optional[int] = ..., failures: _Optional[int] = ..., missed: _Optional[int] = ..., unlinked: _Optional[int] = ..., waiting: _Optional[int] = ..., last_failure: _Optional[str] = ...) -> None: ...
    class Teacher(_message.Message):
        __slots__ = ("scored", "corrected", "unsuited", "failures", "missed", "waiting", "last_failure", "lacks")
        SCORED_FIELD_NUMBER: _ClassVar[int]
        CORRECTED_FIELD_NUMBER: _ClassVar[int]
        UNSUITED_FIELD_NUMBER: _ClassVar[int]
        FAILURES_FIELD_NUMBER: _ClassVar[int]
        MISSED_FIELD_NUMBER: _ClassVar[int]
        WAITING_FIELD_NUMBER: _ClassVar[int]
        LAST_FAILURE_FIELD_NUMBER: _ClassVar[int]
        LACKS_FIELD_NUMBER: _ClassVar[int]
        scored: int
        corrected: int
        unsuited: int
        failures: int
        missed: int
        waiting: int
        last_failure: str
        lacks: str
        def __init__(self, scored: _Optional[int] = ..., corrected: _Optional[int] = ..., unsuited: _Optional[int] = ..., failures: _Optional[int] = ..., missed: _Optional[int] = ..., waiting: _Optional[int] = ..., last_failure: _Optional[str] = ..., lacks: _Optional[str] = ...) -> None: ...
    class Backlog(_message.Message):
        __slots__ = ("ungraded_requests", "ready", "batch_size")
        UNGRADED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
        READY_FIELD_NUMBER: _ClassVar[int]
        BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
        ungraded_requests: int
        ready: int
        batch_size: int
        def __init__(self, ungraded_requests: _Optional[int] = ..., ready: _Optional[int] = ..., batch_size: _Optional[int] = ...) -> None: ...
    class Episodes(_message.Message):
        __slots__ = ("finished", "total_return", "recent_mean_return")
        FINISHED_FIELD_NUMBER: _ClassVar[int]
        TOTAL_RETURN_FIELD_NUMBER: _ClassVar[int]
        RECENT_MEAN_RETURN_FIELD_NUMBER: _ClassVar[int]
        finished: int
        total_return: float
        recent_mean_return: float
        def __init__(self, finished: _Optional[int] = ..., total_return: _Optional[float] = ..., recent_mean_return: _Optional[float] = ...) -> None: ...
    class ComponentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class GradersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PolicyStatus.Grader
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PolicyStatus.Grader, _Mapping]] = ...) -> None: ...
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_VERSION_FIELD_NUMBER: _ClassVar[int]
    LATEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    TRAINER_RUNNING_FIELD_NUMBER: _ClassVar[int]
    INFERENCES_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    LAST_UPDATE_JSON_FIELD_NUMBER: _ClassVar[int]
    LAST_AUDIT_JSON_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSIS_FIELD_NUMBER: _ClassVar[int]
    GRADERS_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    STAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    TRIAL_JSON_FIELD_NUMBER: _ClassVar[int]
    HOLDBACK_JSON_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_JSON_FIELD_NUMBER: _ClassVar[int]
    NEXT_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    WATCH_JSON_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_VERSION_FIELD_NUMBER: _ClassVar[int]
    VERDICT_JSON_FIELD_NUMBER: _ClassVar[int]
    CHANGES_JSON_FIELD_NUMBER: _ClassVar[int]
    REWARD_NAMES_FIELD_NUMBER: _ClassVar[int]
    HOLDS_ONE_VERSION_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    components: _containers.ScalarMap[str, int]
    released_version: int
    latest_version: int
    pinned: bool
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    trainer_running: bool
    inferences: PolicyStatus.Inferences
    rewards: PolicyStatus.Rewards
    last_update_json: str
    last_audit_json: str
    diagnosis: str
    graders: _containers.MessageMap[str, PolicyStatus.Grader]
    backlog: PolicyStatus.Backlog
    episodes: PolicyStatus.Episodes
    stages_json: str
    mode: str
    paused: bool
    trial_json: str
    holdback_json: str
    set_aside_json: str
    next_message: PolicyStatus.NextMessage
    teacher: PolicyStatus.Teacher
    watch_json: str
    previous_version: int
    verdict_json: str
    changes_json: str
    reward_names: _containers.RepeatedScalarFieldContainer[str]
    holds_one_version: bool
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ..., components: _Optional[_Mapping[str, int]] = ..., released_version: _Optional[int] = ..., latest_version: _Optional[int] = ..., pinned: bool = ..., replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ..., trainer_running: bool = ..., inferences: _Optional[_Union[PolicyStatus.Inferences, _Mapping]] = ..., rewards: _Optional[_Union[PolicyStatus.Rewards, _Mapping]] = ..., last_update_json: _Optional[str] = ..., last_audit_json: _Optional[str] = ..., diagnosis: _Optional[str] = ..., graders: _Optional[_Mapping[str, PolicyStatus.Grader]] = ..., backlog: _Optional[_Union[PolicyStatus.Backlog, _Mapping]] = ..., episodes: _Optional[_Union[PolicyStatus.Episodes, _Mapping]] = ..., stages_json: _Optional[str] = ..., mode: _Optional[str] = ..., paused: bool = ..., trial_json: _Optional[str] = ..., holdback_json: _Optional[str] = ..., set_aside_json: _Optional[str] = ..., next_message: _Optional[_Union[PolicyStatus.NextMessage, _Mapping]] = ..., teacher: _Optional[_Union[PolicyStatus.Teacher, _Mapping]] = ..., watch_json: _Optional[str] = ..., previous_version: _Optional[int] = ..., verdict_json: _Optional[str] = ..., changes_json: _Optional[str] = ..., reward_names: _Optional[_Iterable[str]] = ..., holds_one_version: bool = ...) -> None: ...

class ReplicaStatus(_message.Message):
    __slots__ = ("id", "version", "failed_version", "error", "held")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FAILED_VERSION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    id: str
    version: int
    failed_version: int
    error: str
    held: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[str] = ..., version: _Optional[int] = ..., failed_version: _Optional[int] = ..., error: _Optional[str] = ..., held: _Optional[_Iterable[int]] = ...) -> None: ...

class ListVersionsRequest(_message.Message):
    __slots__ = ("policy", "limit", "before")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    policy: str
    limit: int
    before: int
    def __init__(self, policy: _Optional[str] = ..., limit: _Optional[int] = ..., before: _Optional[int] = ...) -> None: ...

class ListVersionsResponse(_message.Message):
    __slots__ = ("versions",)
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedCompositeFieldContainer[VersionInfo]
    def __init__(self, versions: _Optional[_Iterable[_Union[VersionInfo, _Mapping]]] = ...) -> None: ...

class VersionInfo(_message.Message):
    __slots__ = ("version", "parent", "created_ms", "components", "bytes", "stored", "report_json", "stage_versions", "standing")
    class ComponentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class StageVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    CREATED_MS_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    REPORT_JSON_FIELD_NUMBER: _ClassVar[int]
    STAGE_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    version: int
    parent: int
    created_ms: int
    components: _containers.ScalarMap[str, int]
    bytes: int
    stored: bool
    report_json: str
    stage_versions: _containers.ScalarMap[str, int]
    standing: str
    def __init__(self, version: _Optional[int] = ..., parent: _Optional[int] = ..., created_ms: _Optional[int] = ..., components: _Optional[_Mapping[str, int]] = ..., bytes: _Optional[int] = ..., stored: bool = ..., report_json: _Optional[str] = ..., stage_versions: _Optional[_Mapping[str, int]] = ..., standing: _Optional[str] = ...) -> None: ...

class ListEventsRequest(_message.Message):
    __slots__ = ("policy", "limit", "after", "before")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    policy: str
    limit: int
    after: str
    before: str
    def __init__(self, policy: _Optional[str] = ..., limit: _Optional[int] = ..., after: _Optional[str] = ..., before: _Optional[str] = ...) -> None: ...

class ListEventsResponse(_message.Message):
    __slots__ = ("events_json",)
    EVENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    events_json: str
    def __init__(self, events_json: _Optional[str] = ...) -> None: ...

class GetInferenceRequest(_message.Message):
    __slots__ = ("id", "policy")
    ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    id: str
    policy: str
    def __init__(self, id: _Optional[str] = ..., policy: _Optional[str] = ...) -> None: ...

class LoggedInference(_message.Message):
    __slots__ = ("id", "policy", "policy_version", "created_ms", "episode_id", "episode_end", "group_id", "task", "user", "reward", "fate", "trained_into", "choices", "sampling_json", "prompt_token_ids", "options", "step", "observation_json", "critic_observation_json", "candidates_json", "action_mask", "state", "action_json", "sampled_action_json", "logprob", "value", "prompt", "stages_json", "arm", "request_id", "metadata_json", "source", "archived", "output", "prompt_text", "messages_json", "tools_json", "pictures", "steps", "review_json")
    class Choice(_message.Message):
        __slots__ = ("token_ids", "logprobs", "delivered", "finish_reason", "versions", "fate", "reward", "rewards", "trained_into", "correction", "value", "option", "distribution", "steps_json", "feedback", "index", "text", "media_type", "review_json", "noise_levels")
        class RewardsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: float
            def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
        TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
        LOGPROBS_FIELD_NUMBER: _ClassVar[int]
        DELIVERED_FIELD_NUMBER: _ClassVar[int]
        FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
        VERSIONS_FIELD_NUMBER: _ClassVar[int]
        FATE_FIELD_NUMBER: _ClassVar[int]
        REWARD_FIELD_NUMBER: _ClassVar[int]
        REWARDS_FIELD_NUMBER: _ClassVar[int]
        TRAINED_INTO_FIELD_NUMBER: _ClassVar[int]
        CORRECTION_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        OPTION_FIELD_NUMBER: _ClassVar[int]
        DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
        STEPS_JSON_FIELD_NUMBER: _ClassVar[int]
        FEEDBACK_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        MEDIA_TYPE_FIELD_NUMBER: _ClassVar[int]
        REVIEW_JSON_FIELD_NUMBER: _ClassVar[int]
        NOISE_LEVELS_FIELD_NUMBER: _ClassVar[int]
        token_ids: _containers.RepeatedScalarFieldContainer[int]
        logprobs: _containers.RepeatedScalarFieldContainer[float]
        delivered: int
        finish_reason: str
        versions: _containers.RepeatedCompositeFieldContainer[LoggedInference.Span]
        fate: str
        reward: float
        rewards: _containers.ScalarMap[str, float]
        trained_into: int
        correction: str
        value: float
        option: int
        distribution: _containers.RepeatedCompositeFieldContainer[LoggedInference.Chance]
        steps_json: str
        feedback: str
        index: int
        text: str
        media_type: str
        review_json: str
        noise_levels: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., delivered: _Optional[int] = ..., finish_reason: _Optional[str] = ..., versions: _Optional[_Iterable[_Union[LoggedInference.Span, _Mapping]]] = ..., fate: _Optional[str] = ..., reward: _Optional[float] = ..., rewards: _Optional[_Mapping[str, float]] = ..., trained_into: _Optional[int] = ..., correction: _Optional[str] = ..., value: _Optional[float] = ..., option: _Optional[int] = ..., distribution: _Optional[_Iterable[_Union[LoggedInference.Chance, _Mapping]]] = ..., steps_json: _Optional[str] = ..., feedback: _Optional[str] = ..., index: _Optional[int] = ..., text: _Optional[str] = ..., media_type: _Optional[str] = ..., review_json: _Optional[str] = ..., noise_levels: _Optional[_Iterable[float]] = ...) -> None: ...
    class Option(_message.Message):
        __slots__ = ("token_ids", "text")
        TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        token_ids: _containers.RepeatedScalarFieldContainer[int]
        text: str
        def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., text: _Optional[str] = ...) -> None: ...
    class Chance(_message.Message):
        __slots__ = ("option", "logprob")
        OPTION_FIELD_NUMBER: _ClassVar[int]
        LOGPROB_FIELD_NUMBER: _ClassVar[int]
        option: int
        logprob: float
        def __init__(self, option: _Optional[int] = ..., logprob: _Optional[float] = ...) -> None: ...
    class Span(_message.Message):
        __slots__ = ("start", "version")
        START_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        start: int
        version: int
        def __init__(self, start: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSION_FIELD_NUMBER: _ClassVar[int]
    CREATED_MS_FIELD_NUMBER: _ClassVar[int]
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    EPISODE_END_FIELD_NUMBER: _ClassVar[int]
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    FATE_FIELD_NUMBER: _ClassVar[int]
    TRAINED_INTO_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_JSON_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_JSON_FIELD_NUMBER: _ClassVar[int]
    CRITIC_OBSERVATION_JSON_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_JSON_FIELD_NUMBER: _ClassVar[int]
    ACTION_MASK_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ACTION_JSON_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_ACTION_JSON_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    STAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ARCHIVED_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TEXT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_JSON_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    PICTURES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    REVIEW_JSON_FIELD_NUMBER: _ClassVar[int]
    id: str
    policy: str
    policy_version: int
    created_ms: int
    episode_id: str
    episode_end: str
    group_id: str
    task: str
    user: str
    reward: float
    fate: str
    trained_into: int
    choices: _containers.RepeatedCompositeFieldContainer[LoggedInference.Choice]
    sampling_json: str
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    options: _containers.RepeatedCompositeFieldContainer[LoggedInference.Option]
    step: int
    observation_json: str
    critic_observation_json: str
    candidates_json: str
    action_mask: _containers.RepeatedScalarFieldContainer[bool]
    state: _containers.RepeatedScalarFieldContainer[float]
    action_json: str
    sampled_action_json: str
    logprob: float
    value: float
    prompt: str
    stages_json: str
    arm: str
    request_id: str
    metadata_json: str
    source: str
    archived: bool
    output: str
    prompt_text: str
    messages_json: str
    tools_json: str
    pictures: int
    steps: int
    review_json: str
    def __init__(self, id: _Optional[str] = ..., policy: _Optional[str] = ..., policy_version: _Optional[int] = ..., created_ms: _Optional[int] = ..., episode_id: _Optional[str] = ..., episode_end: _Optional[str] = ..., group_id: _Optional[str] = ..., task: _Optional[str] = ..., user: _Optional[str] = ..., reward: _Optional[float] = ..., fate: _Optional[str] = ..., trained_into: _Optional[int] = ..., choices: _Optional[_Iterable[_Union[LoggedInference.Choice, _Mapping]]] = ..., sampling_json: _Optional[str] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., options: _Optional[_Iterable[_Union[LoggedInference.Option, _Mapping]]] = ..., step: _Optional[int] = ..., observation_json: _Optional[str] = ..., critic_observation_json: _Optional[str] = ..., candidates_json: _Optional[str] = ..., action_mask: _Optional[_Iterable[bool]] = ..., state: _Optional[_Iterable[float]] = ..., action_json: _Optional[str] = ..., sampled_action_json: _Optional[str] = ..., logprob: _Optional[float] = ..., value: _Optional[float] = ..., prompt: _Optional[str] = ..., stages_json: _Optional[str] = ..., arm: _Optional[str] = ..., request_id: _Optional[str] = ..., metadata_json: _Optional[str] = ..., source: _Optional[str] = ..., archived: bool = ..., output: _Optional[str] = ..., prompt_text: _Optional[str] = ..., messages_json: _Optional[str] = ..., tools_json: _Optional[str] = ..., pictures: _Optional[int] = ..., steps: _Optional[int] = ..., review_json: _Optional[str] = ...) -> None: ...

class ListInferencesRequest(_message.Message):
    __slots__ = ("policy", "limit", "cursor", "sort", "q", "task", "user", "episode_id", "metadata", "version", "trained_into", "fate", "min_reward", "max_reward", "since_ms", "until_ms")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    SORT_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TRAINED_INTO_FIELD_NUMBER: _ClassVar[int]
    FATE_FIELD_NUMBER: _ClassVar[int]
    MIN_REWARD_FIELD_NUMBER: _ClassVar[int]
    MAX_REWARD_FIELD_NUMBER: _ClassVar[int]
    SINCE_MS_FIELD_NUMBER: _ClassVar[int]
    UNTIL_MS_FIELD_NUMBER: _ClassVar[int]
    policy: str
    limit: int
    cursor: str
    sort: str
    q: str
    task: str
    user: str
    episode_id: str
    metadata: _containers.RepeatedScalarFieldContainer[str]
    version: int
    trained_into: int
    fate: str
    min_reward: float
    max_reward: float
    since_ms: int
    until_ms: int
    def __init__(self, policy: _Optional[str] = ..., limit: _Optional[int] = ..., cursor: _Optional[str] = ..., sort: _Optional[str] = ..., q: _Optional[str] = ..., task: _Optional[str] = ..., user: _Optional[str] = ..., episode_id: _Optional[str] = ..., metadata: _Optional[_Iterable[str]] = ..., version: _Optional[int] = ..., trained_into: _Optional[int] = ..., fate: _Optional[str] = ..., min_reward: _Optional[float] = ..., max_reward: _Optional[float] = ..., since_ms: _Optional[int] = ..., until_ms: _Optional[int] = ...) -> None: ...

class ListInferencesResponse(_message.Message):
    __slots__ = ("inferences_json", "next_cursor", "complete", "output")
    INFERENCES_JSON_FIELD_NUMBER: _ClassVar[int]
    NEXT_CURSOR_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    inferences_json: str
    next_cursor: str
    complete: bool
    output: str
    def __init__(self, inferences_json: _Optional[str] = ..., next_cursor: _Optional[str] = ..., complete: bool = ..., output: _Optional[str] = ...) -> None: ...

class DownloadInferenceRequest(_message.Message):
    __slots__ = ("id", "index", "policy", "picture")
    ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    PICTURE_FIELD_NUMBER: _ClassVar[int]
    id: str
    index: int
    policy: str
    picture: int
    def __init__(self, id: _Optional[str] = ..., index: _Optional[int] = ..., policy: _Optional[str] = ..., picture: _Optional[int] = ...) -> None: ...

class ReviewInferenceRequest(_message.Message):
    __slots__ = ("id", "policy", "index", "value", "correction", "feedback", "withdraw")
    ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    FEEDBACK_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    id: str
    policy: str
    index: int
    value: float
    correction: str
    feedback: str
    withdraw: bool
    def __init__(self, id: _Optional[str] = ..., policy: _Optional[str] = ..., index: _Optional[int] = ..., value: _Optional[float] = ..., correction: _Optional[str] = ..., feedback: _Optional[str] = ..., withdraw: bool = ...) -> None: ...

class FileChunk(_message.Message):
    __slots__ = ("data", "media_type")
    DATA_FIELD_NUMBER: _ClassVar[int]
    MEDIA_TYPE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    media_type: str
    def __init__(self, data: _Optional[bytes] = ..., media_type: _Optional[str] = ...) -> None: ...

class CompareRequest(_message.Message):
    __slots__ = ("policy", "a", "b", "prompt", "system", "inference_id", "seed", "temperature", "max_tokens", "input_reference")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_ID_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INPUT_REFERENCE_FIELD_NUMBER: _ClassVar[int]
    policy: str
    a: int
    b: int
    prompt: str
    system: str
    inference_id: str
    seed: int
    temperature: float
    max_tokens: int
    input_reference: str
    def __init__(self, policy: _Optional[str] = ..., a: _Optional[int] = ..., b: _Optional[int] = ..., prompt: _Optional[str] = ..., system: _Optional[str] = ..., inference_id: _Optional[str] = ..., seed: _Optional[int] = ..., temperature: _Optional[float] = ..., max_tokens: _Optional[int] = ..., input_reference: _Optional[str] = ...) -> None: ...

class CompareResponse(_message.Message):
    __slots__ = ("id", "policy", "seed", "same", "unpickable", "answers_json")
    ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SAME_FIELD_NUMBER: _ClassVar[int]
    UNPICKABLE_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_JSON_FIELD_NUMBER: _ClassVar[int]
    id: str
    policy: str
    seed: int
    same: bool
    unpickable: str
    answers_json: str
    def __init__(self, id: _Optional[str] = ..., policy: _Optional[str] = ..., seed: _Optional[int] = ..., same: bool = ..., unpickable: _Optional[str] = ..., answers_json: _Optional[str] = ...) -> None: ...

class ListChangesRequest(_message.Message):
    __slots__ = ("policy", "a", "b")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    policy: str
    a: int
    b: int
    def __init__(self, policy: _Optional[str] = ..., a: _Optional[int] = ..., b: _Optional[int] = ...) -> None: ...

class ListChangesResponse(_message.Message):
    __slots__ = ("policy", "a", "b", "measure", "measured", "cut_short", "inferences_json")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    INFERENCES_JSON_FIELD_NUMBER: _ClassVar[int]
    policy: str
    a: int
    b: int
    measure: str
    measured: int
    cut_short: bool
    inferences_json: str
    def __init__(self, policy: _Optional[str] = ..., a: _Optional[int] = ..., b: _Optional[int] = ..., measure: _Optional[str] = ..., measured: _Optional[int] = ..., cut_short: bool = ..., inferences_json: _Optional[str] = ...) -> None: ...

class ListHistoryResponse(_message.Message):
    __slots__ = ("history_json",)
    HISTORY_JSON_FIELD_NUMBER: _ClassVar[int]
    history_json: str
    def __init__(self, history_json: _Optional[str] = ...) -> None: ...

class ListDecisionsResponse(_message.Message):
    __slots__ = ("decisions_json",)
    DECISIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    decisions_json: str
    def __init__(self, decisions_json: _Optional[str] = ...) -> None: ...

class GetLineageRequest(_message.Message):
    __slots__ = ("policy", "version")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class Lineage(_message.Message):
    __slots__ = ("policy", "version", "parent", "inferences_json", "replayed_json")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    INFERENCES_JSON_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_JSON_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    parent: int
    inferences_json: str
    replayed_json: str
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ..., parent: _Optional[int] = ..., inferences_json: _Optional[str] = ..., replayed_json: _Optional[str] = ...) -> None: ...

class ExportLogRequest(_message.Message):
    __slots__ = ("policy", "format", "since_ms", "until_ms", "user")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SINCE_MS_FIELD_NUMBER: _ClassVar[int]
    UNTIL_MS_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    policy: str
    format: str
    since_ms: int
    until_ms: int
    user: str
    def __init__(self, policy: _Optional[str] = ..., format: _Optional[str] = ..., since_ms: _Optional[int] = ..., until_ms: _Optional[int] = ..., user: _Optional[str] = ...) -> None: ...

class DeleteRecordsRequest(_message.Message):
    __slots__ = ("policy", "user", "episode_id")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    policy: str
    user: str
    episode_id: str
    def __init__(self, policy: _Optional[str] = ..., user: _Optional[str] = ..., episode_id: _Optional[str] = ...) -> None: ...

class DeleteRecordsResponse(_message.Message):
    __slots__ = ("policy", "deleted", "versions")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    policy: str
    deleted: int
    versions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, policy: _Optional[str] = ..., deleted: _Optional[int] = ..., versions: _Optional[_Iterable[str]] = ...) -> None: ...

class LearnRequest(_message.Message):
    __slots__ = ("policy", "size", "data", "name", "input", "output", "reward", "correction", "user", "system")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    CORRECTION_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    policy: str
    size: int
    data: bytes
    name: str
    input: str
    output: str
    reward: str
    correction: str
    user: str
    system: str
    def __init__(self, policy: _Optional[str] = ..., size: _Optional[int] = ..., data: _Optional[bytes] = ..., name: _Optional[str] = ..., input: _Optional[str] = ..., output: _Optional[str] = ..., reward: _Optional[str] = ..., correction: _Optional[str] = ..., user: _Optional[str] = ..., system: _Optional[str] = ...) -> None: ...

class LearnFromRequest(_message.Message):
    __slots__ = ("policy", "source")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    policy: str
    source: str
    def __init__(self, policy: _Optional[str] = ..., source: _Optional[str] = ...) -> None: ...

class RetrainRequest(_message.Message):
    __slots__ = ("policy", "user", "episode_id", "accept_loss")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_LOSS_FIELD_NUMBER: _ClassVar[int]
    policy: str
    user: str
    episode_id: str
    accept_loss: bool
    def __init__(self, policy: _Optional[str] = ..., user: _Optional[str] = ..., episode_id: _Optional[str] = ..., accept_loss: bool = ...) -> None: ...

class RetrainResponse(_message.Message):
    __slots__ = ("policy", "deleted", "versions", "withdrawn", "catch_ups")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    CATCH_UPS_FIELD_NUMBER: _ClassVar[int]
    policy: str
    deleted: int
    versions: _containers.RepeatedScalarFieldContainer[str]
    withdrawn: _containers.RepeatedScalarFieldContainer[str]
    catch_ups: _containers.RepeatedCompositeFieldContainer[CatchUp]
    def __init__(self, policy: _Optional[str] = ..., deleted: _Optional[int] = ..., versions: _Optional[_Iterable[str]] = ..., withdrawn: _Optional[_Iterable[str]] = ..., catch_ups: _Optional[_Iterable[_Union[CatchUp, _Mapping]]] = ...) -> None: ...

class GetCatchUpRequest(_message.Message):
    __slots__ = ("policy", "id")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    policy: str
    id: str
    def __init__(self, policy: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class CatchUp(_message.Message):
    __slots__ = ("policy", "id", "state", "examples", "seen", "fates", "left_out", "version", "served", "obstacle", "reason", "notes")
    class FatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LeftOutEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    POLICY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    FATES_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SERVED_FIELD_NUMBER: _ClassVar[int]
    OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    policy: str
    id: str
    state: str
    examples: int
    seen: int
    fates: _containers.ScalarMap[str, int]
    left_out: _containers.ScalarMap[str, int]
    version: int
    served: bool
    obstacle: str
    reason: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, policy: _Optional[str] = ..., id: _Optional[str] = ..., state: _Optional[str] = ..., examples: _Optional[int] = ..., seen: _Optional[int] = ..., fates: _Optional[_Mapping[str, int]] = ..., left_out: _Optional[_Mapping[str, int]] = ..., version: _Optional[int] = ..., served: bool = ..., obstacle: _Optional[str] = ..., reason: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class RetireRequest(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: str
    def __init__(self, policy: _Optional[str] = ...) -> None: ...

class RetireResponse(_message.Message):
    __slots__ = ("policy", "retired")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    policy: str
    retired: bool
    def __init__(self, policy: _Optional[str] = ..., retired: bool = ...) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: str
    def __init__(self, policy: _Optional[str] = ...) -> None: ...

class PromoteRequest(_message.Message):
    __slots__ = ("policy", "version", "if_live", "if_candidate", "if_pinned", "if_standing")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IF_LIVE_FIELD_NUMBER: _ClassVar[int]
    IF_CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    IF_PINNED_FIELD_NUMBER: _ClassVar[int]
    IF_STANDING_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    if_live: int
    if_candidate: int
    if_pinned: bool
    if_standing: str
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ..., if_live: _Optional[int] = ..., if_candidate: _Optional[int] = ..., if_pinned: bool = ..., if_standing: _Optional[str] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ("policy", "version", "if_live", "if_candidate", "if_pinned", "if_standing")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IF_LIVE_FIELD_NUMBER: _ClassVar[int]
    IF_CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    IF_PINNED_FIELD_NUMBER: _ClassVar[int]
    IF_STANDING_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    if_live: int
    if_candidate: int
    if_pinned: bool
    if_standing: str
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ..., if_live: _Optional[int] = ..., if_candidate: _Optional[int] = ..., if_pinned: bool = ..., if_standing: _Optional[str] = ...) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("policy", "to", "stage", "pin", "if_live", "if_candidate", "if_pinned", "if_standing")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    IF_LIVE_FIELD_NUMBER: _ClassVar[int]
    IF_CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    IF_PINNED_FIELD_NUMBER: _ClassVar[int]
    IF_STANDING_FIELD_NUMBER: _ClassVar[int]
    policy: str
    to: int
    stage: str
    pin: bool
    if_live: int
    if_candidate: int
    if_pinned: bool
    if_standing: str
    def __init__(self, policy: _Optional[str] = ..., to: _Optional[int] = ..., stage: _Optional[str] = ..., pin: bool = ..., if_live: _Optional[int] = ..., if_candidate: _Optional[int] = ..., if_pinned: bool = ..., if_standing: _Optional[str] = ...) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = ("policy", "if_live", "if_candidate", "if_pinned", "if_standing")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    IF_LIVE_FIELD_NUMBER: _ClassVar[int]
    IF_CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    IF_PINNED_FIELD_NUMBER: _ClassVar[int]
    IF_STANDING_FIELD_NUMBER: _ClassVar[int]
    policy: str
    if_live: int
    if_candidate: int
    if_pinned: bool
    if_standing: str
    def __init__(self, policy: _Optional[str] = ..., if_live: _Optional[int] = ..., if_candidate: _Optional[int] = ..., if_pinned: bool = ..., if_standing: _Optional[str] = ...) -> None: ...

class ReleaseStatus(_message.Message):
    __slots__ = ("policy", "version", "pinned", "replicas", "paused")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    pinned: bool
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    paused: bool
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ..., pinned: bool = ..., replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ..., paused: bool = ...) -> None: ...

class ImportVersionRequest(_message.Message):
    __slots__ = ("policy", "size", "data")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    policy: str
    size: int
    data: bytes
    def __init__(self, policy: _Optional[str] = ..., size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class ImportVersionResponse(_message.Message):
    __slots__ = ("policy", "version", "released")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    released: bool
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ..., released: bool = ...) -> None: ...

class ExportVersionRequest(_message.Message):
    __slots__ = ("policy", "version", "merged", "onnx")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MERGED_FIELD_NUMBER: _ClassVar[int]
    ONNX_FIELD_NUMBER: _ClassVar[int]
    policy: str
    version: int
    merged: bool
    onnx: bool
    def __init__(self, policy: _Optional[str] = ..., version: _Optional[int] = ..., merged: bool = ..., onnx: bool = ...) -> None: ...

class ExportVersionChunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...
