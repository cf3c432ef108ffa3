"""Graders: the reward functions, judges and teachers that give feedback which no user has sent."""

from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from liveloop_core.config.section import Duration, Section, VariableName
from liveloop_core.user_code import require_function_name, resolve_beside


class FunctionConfig(Section):
    call: str = Field(max_length=4096)
    """`file.py:function`, with a relative file looked for beside the config, or `module:function`."""
    timeout: Duration = Field(10.0, gt=0)
    """The time limit for one answer. After it, the function's process is killed and the answer is not trained
    on."""
    concurrency: int = Field(2, ge=1, le=256)
    """Answers graded at once, each in a process of its own."""
    memory_gib: float = Field(8.0, ge=0.125, le=65536)
    """The memory that each grading process may allocate, on Linux."""

    @field_validator("call")
    @classmethod
    def _names_a_function(cls, call: str) -> str:
        return require_function_name(call)

    def beside(self, folder: Path) -> Self:
        return self.model_copy(update={"call": resolve_beside(self.call, folder)})


def _require_http(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be http:// or https:// and a host")
    if parts.username or parts.password:
        raise ValueError("must hold no credentials: name a variable with key_env")
    return url


def _leave_the_question(request: dict[str, JsonValue]) -> dict[str, JsonValue]:
    taken = sorted(request.keys() & {"messages", "model", "stream"})
    if taken:
        raise ValueError(f"cannot set {taken[0]}")
    return request


Url = Annotated[str, Field(max_length=2048), AfterValidator(_require_http)]
RequestFields = Annotated[dict[str, JsonValue], Field(max_length=64), AfterValidator(_leave_the_question)]


class JudgeConfig(Section):
    url: Url
    """The base URL of an OpenAI-compatible API, such as `http://127.0.0.1:8001/v1`."""
    model: str = Field(min_length=1, max_length=1024)
    """The judge's model name at that API."""
    rubric: str = Field(min_length=1, max_length=65536)
    """What makes an answer good. The judge scores it from 0 to 10, and the reward is a tenth of that."""
    feedback: bool = False
    """Whether the judge also says in a sentence what is wrong, which is learned from as written feedback."""
    key_env: VariableName | None = None
    """The environment variable that holds the API's key. Only the trainer needs it."""
    request: RequestFields = Field({"temperature": 0})
    """Further fields of each request to the judge."""
    timeout: Duration = Field(60.0, gt=0)
    """The time limit for one answer, retries included."""
    concurrency: int = Field(8, ge=1, le=256)
    """Answers graded at once."""


class NextMessageConfig(Section):
    url: Url | None = None
    """The base URL of the judge's OpenAI-compatible API. Unset: the policy's own base model judges."""
    model: str | None = Field(None, min_length=1, max_length=1024)
    """The judge's model name at that API."""
    key_env: VariableName | None = None
    """The environment variable that holds the API's key. Only the trainer needs it."""
    request: RequestFields = Field({"temperature": 0, "logprobs": True, "max_tokens": 8})
    """Further fields of each request to the judge. With `logprobs`, its uncertain verdicts are ignored."""
    timeout: Duration = Field(60.0, gt=0)
    """The time limit for one request to the judge, retries included."""
    concurrency: int = Field(32, ge=1, le=256)
    """Replies read at once."""
    complaint: float = Field(0.0, ge=-1e12, le=1e12)
    """The reward of an answer that is complained of. Make it your thumb down, if you send rewards too."""
    thanks: float = Field(1.0, ge=-1e12, le=1e12)
    """The reward of an answer that is praised. Make it your thumb up."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.url is None) != (self.model is None):
            raise ValueError("a judge needs both a url and a model")
        if self.key_env and not self.url:
            raise ValueError("key_env needs a judge's url and model")
        if self.complaint >= self.thanks:
            raise ValueError("complaint must be a lower reward than thanks")
        return self


class TeacherConfig(Section):
    url: Url
    """The base URL of the [teacher's](teacher.md) OpenAI-compatible API, such as `http://127.0.0.1:8001/v1`."""
    model: str = Field(min_length=1, max_length=1024)
    """The teacher's model name at that API."""
    share: float = Field(1.0, gt=0, le=1)
    """The share of the logged requests that are sent to the teacher."""
    key_env: VariableName | None = None
    """The environment variable that holds the API's key. Only the trainer needs it."""
    request: RequestFields = Field({"temperature": 0})
    """Further fields of each request for the teacher's own answer, where its answers serve as corrections."""
    timeout: Duration = Field(60.0, gt=0)
    """The time limit for one request to the teacher, retries included."""
    concurrency: int = Field(8, ge=1, le=256)
    """Requests sent to the teacher at once."""
