"""Graders: the reward functions and judges that reward answers with no user's help."""

from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator

from liveloop_core.config.section import Duration, Section, VariableName
from liveloop_core.user_code import require_function_name, resolve_beside


class FunctionConfig(Section):
    call: str = Field(max_length=4096)
    """`file.py:function`, with a relative file looked for beside the config, or `module:function`."""
    timeout: Duration = Field(10.0, gt=0)
    """For one answer. Past it the function's process is killed, and the answer is not trained on."""
    concurrency: int = Field(2, ge=1, le=256)
    """Answers graded at once, each in a process of its own."""
    memory_gib: float = Field(8.0, ge=0.125, le=65536)
    """What each of those processes may allocate, on Linux."""

    @field_validator("call")
    @classmethod
    def _names_a_function(cls, call: str) -> str:
        return require_function_name(call)

    def beside(self, folder: Path) -> Self:
        return self.model_copy(update={"call": resolve_beside(self.call, folder)})


class JudgeConfig(Section):
    url: str = Field(max_length=2048)
    """The base URL of an OpenAI-compatible API, such as `http://127.0.0.1:8001/v1`."""
    model: str = Field(min_length=1, max_length=1024)
    """The judge's name there."""
    rubric: str = Field(min_length=1, max_length=65536)
    """What makes an answer good. The judge scores it from 0 to 10, and the reward is a tenth of that."""
    key_env: VariableName | None = None
    """The environment variable that holds the API's key. Only the trainer needs it."""
    request: dict[str, JsonValue] = Field({"temperature": 0}, max_length=64)
    """Further fields of each request to the judge."""
    timeout: Duration = Field(60.0, gt=0)
    """For one answer, retries included."""
    concurrency: int = Field(8, ge=1, le=256)
    """Answers graded at once."""

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be http:// or https:// and a host")
        if parts.username or parts.password:
            raise ValueError("must hold no credentials: name a variable with key_env")
        return url

    @field_validator("request")
    @classmethod
    def _leaves_the_question(cls, request: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(request.keys() & {"messages", "model", "stream"}):
            raise ValueError(f"cannot set {taken[0]}")
        return request
