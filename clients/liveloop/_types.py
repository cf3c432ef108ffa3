"""What the client takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    suffix: str
    user: str
    metadata: Mapping[str, str | int | bool]


class RewardItem(TypedDict, total=False):
    """One item of `POST /v1/rewards`."""

    id: str
    policy: str
    episode_id: str
    value: float
    name: str
    index: int
    chosen: int
    shown: Sequence[int]
    discard: bool


@dataclass(frozen=True, kw_only=True)
class Choice:
    text: str
    finish_reason: str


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
    """The next text of one choice in a stream."""

    id: str
    policy_version: int
    index: int
    text: str
    finish_reason: str | None


@dataclass(frozen=True, kw_only=True)
class Receipt:
    status: Literal["accepted", "spooled", "expired", "invalid_id"]
    reason: str | None = None
    detail: str | None = None
