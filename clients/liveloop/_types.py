"""What the client takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

Json = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]


class LiveloopError(Exception):
    """The server refused a call, or could not be reached; then `status` is None."""

    def __init__(
        self, message: str, *, status: int | None = None, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Options(TypedDict, total=False):
    """Fields of a generation request, as in the REST API."""

    max_tokens: int
    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    min_tokens: int
    allowed_token_ids: Sequence[int]
    bad_words: Sequence[str]
    truncate_prompt_tokens: int
    truncation_side: Literal["left", "right"]
    priority: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    logprobs: bool
    top_logprobs: int
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    response_format: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    reasoning_effort: str
    chat_template_kwargs: Mapping[str, Any]
    suffix: str
    user: str
    safety_identifier: str
    request_id: str
    cache_salt: str
    shared_messages: int
    metadata: Mapping[str, str | int | bool]


class MediaOptions(TypedDict, total=False):
    """Fields of a request for pictures or videos, as in the REST API."""

    n: int
    size: str
    steps: int
    guidance_scale: float
    negative_prompt: str
    seed: int
    input_reference: bytes  # a PNG, JPEG or WebP file
    frames: int
    seconds: float
    user: str
    safety_identifier: str
    request_id: str
    metadata: Mapping[str, str | int | bool]


class CompareOptions(TypedDict, total=False):
    """Fields of a comparison, as in the REST API."""

    a: int  # by default the base model
    b: int | None  # by default the live version
    system: str
    inference_id: str  # in place of a prompt: ask what this inference was asked
    seed: int
    temperature: float
    max_tokens: int
    input_reference: bytes  # a PNG, JPEG or WebP file


class Conditions(TypedDict, total=False):
    """What must still be so for an action on a release. Otherwise nothing is done, and the error is a 409."""

    if_live: int | None
    if_candidate: int | None  # 0: that no trial is under way
    if_pinned: bool | None
    if_standing: str | None  # of the version that the action would serve


class Filters(TypedDict, total=False):
    """Which inferences to list, and in what order, as in the REST API."""

    q: str | None  # text to search for
    task: str | None
    user: str | None
    episode_id: str | None
    fate: str | None
    version: int | None
    trained_into: int | None
    min_reward: float | None
    max_reward: float | None
    since_ms: int | None
    until_ms: int | None
    metadata: Mapping[str, Any] | None  # of the caller's own keys
    sort: Literal["newest", "worst", "best"]


@dataclass(frozen=True)
class Named:
    """In place of an id: the request that was made with this `request_id`."""

    policy: str
    request_id: str


class RewardItem(TypedDict, total=False):
    """One item of `POST /v1/rewards`."""

    id: str
    policy: str
    episode_id: str
    request_id: str
    value: float
    name: str
    index: int
    chosen: int
    shown: Sequence[int]
    correction: str
    accepted_chars: int
    feedback: str
    discard: bool
    replaced: bool


class Step(TypedDict, total=False):
    """One step of `POST /v1/policies/{policy}/act`. Arrays may be lists, or NumPy's."""

    observation: Any
    episode_id: str
    step: int
    state: str | None  # without this key, the client passes back the state itself
    reward: float
    executed_action: Any
    fallback: bool
    terminated: bool
    truncated: bool
    action_mask: Any
    critic_observation: Any
    candidates: Any
    task: str
    user: str
    metadata: Mapping[str, Any]
    deterministic: bool
    target_return: float
    attention: bool


@dataclass(kw_only=True, slots=True)
class Action:
    """The answer to a step. With an `error` it holds nothing else."""

    id: str | None = None
    action: Any = None  # a number, or lists and dicts as its space has them; None once the episode has ended
    logprob: float | None = None
    policy_version: int | None = None
    state: str | None = None  # for the episode's next step
    attention: list[Any] | None = None  # by layer, head, query and key
    error: LiveloopError | None = None


@dataclass(frozen=True, kw_only=True)
class Acted:
    steps: list[Action]
    backlog: float | None  # the batches that wait for the trainer; None while it or Redis is down


@dataclass(frozen=True, kw_only=True)
class Logprob:
    token: str
    logprob: float
    top: dict[str, float]  # the likeliest tokens in its place


@dataclass(frozen=True, kw_only=True)
class Choice:
    text: str
    finish_reason: str
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)  # in OpenAI's shape
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def message(self) -> Json:
        """To append to the conversation."""
        extras = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


@dataclass(frozen=True, kw_only=True)
class Answer:
    id: str
    policy_version: int
    choices: list[Choice]
    prompt_tokens: int
    completion_tokens: int

    @property
    def text(self) -> str:
        """Of the first choice."""
        return self.choices[0].text


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The next part of one choice in a stream."""

    id: str
    policy_version: int
    index: int
    text: str
    finish_reason: str | None
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)  # OpenAI's fragments, which join by `index`
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Images:
    id: str
    policy_version: int
    stage_versions: dict[str, int]  # empty unless a workflow made them
    images: list[bytes] = field(repr=False)  # PNG files


@dataclass(frozen=True, kw_only=True)
class Video:
    """A job, as it stood when it was asked about."""

    id: str
    policy_version: int
    stage_versions: dict[str, int]  # empty unless a workflow makes it
    status: Literal["queued", "in_progress", "completed", "failed", "cancelled"]
    progress: int  # from 0 to 100
    error: str | None  # why it failed

    @property
    def has_ended(self) -> bool:
        return self.status not in ("queued", "in_progress")


@dataclass(frozen=True, kw_only=True)
class Receipt:
    status: Literal["accepted", "spooled", "expired", "invalid_id"]
    reason: str | None = None
    detail: str | None = None
