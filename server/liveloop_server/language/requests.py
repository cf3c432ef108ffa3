"""OpenAI's chat and completion requests, with vLLM's `top_k` and `repetition_penalty`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from liveloop_policies.language.prompts import Prompts
from liveloop_proto.v1.record_pb2 import Context, EpisodeEnd, TokenSampling
from liveloop_server.validation import Checked, Label

TokenCount = Annotated[int, Field(ge=1, le=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Lowered = BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool | str) else value)

_ENDINGS = {
    "false": EpisodeEnd.EPISODE_END_NONE,
    "true": EpisodeEnd.EPISODE_END_TERMINATED,
    "truncated": EpisodeEnd.EPISODE_END_TRUNCATED,
}


class Metadata(Checked):
    """Numbers and booleans may come as strings, as OpenAI demands. Other keys are the caller's own."""

    model_config = ConfigDict(extra="ignore", strict=False, coerce_numbers_to_str=True)

    episode_id: Label | None = None
    episode_end: Annotated[Literal["false", "true", "truncated"], Lowered] = "false"
    group_id: Label | None = None
    group_size: int | None = Field(None, ge=1, le=1024)
    task: Label | None = None
    capture: Annotated[Literal["false", "true"], Lowered] = "true"

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.episode_end != "false" and not self.episode_id:
            raise ValueError("episode_end needs an episode_id")
        if self.group_size and not self.group_id:
            raise ValueError("group_size needs a group_id")
        return self


class StreamOptions(Checked):
    HARMLESS: ClassVar = {"include_obfuscation": None, "continuous_usage_stats": None}

    include_usage: bool = False


class TextRequest(Checked):
    HARMLESS: ClassVar = {
        "store": None,
        "service_tier": None,
        "safety_identifier": None,
        "prompt_cache_key": None,
        "prompt_cache_retention": None,
        "best_of": [1],
        "echo": [False],
        "min_p": [0],
        "min_tokens": [0],
        "ignore_eos": [False],
        "response_format": [{"type": "text"}],
    }

    model: str = Field(max_length=1024)
    max_tokens: TokenCount | None = None
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), le=2**63 - 1)
    stop: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = Field("", max_length=256)
    metadata: Metadata = Metadata()

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report with each; None for no log-probabilities at all."""
        raise NotImplementedError

    @property
    def characters(self) -> int:
        raise NotImplementedError

    def token_ids(self, prompts: Prompts) -> list[int]:
        raise NotImplementedError

    def settings(self) -> TokenSampling:
        return TokenSampling(
            temperature=self.temperature,
            top_p=self.top_p or 1e-9,  # 0 keeps the likeliest token, but in a record 0 would read as unset
            top_k=max(self.top_k, 0),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
            max_tokens=self.max_tokens,
            stop=filter(None, self.stop),
        )

    def context(self) -> Context:
        labels = self.metadata.model_dump(include={"episode_id", "group_id", "group_size", "task"})
        return Context(**labels, episode_end=_ENDINGS[self.metadata.episode_end], user=self.user)


class TextPart(Checked):
    HARMLESS: ClassVar = {"cache_control": None}

    type: Literal["text"]
    text: str


class Message(Checked):
    # What a client sends back when it repeats an answer as it received it.
    HARMLESS: ClassVar = {"annotations": None, "refusal": None, "parsed": None, "tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]
    name: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _text_or_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be text or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class ChatRequest(TextRequest):
    HARMLESS: ClassVar = TextRequest.HARMLESS | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": None,
        "modalities": [["text"]],
    }

    messages: list[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def characters(self) -> int:
        return sum(len(part.text) for message in self.messages for part in message.content)

    def token_ids(self, prompts: Prompts) -> list[int]:
        return prompts.chat([message.for_template() for message in self.messages])

    def settings(self) -> TokenSampling:
        settings = super().settings()
        settings.max_tokens = self.max_completion_tokens or settings.max_tokens
        return settings


class CompletionRequest(TextRequest):
    prompt: str | list[int]
    suffix: str = ""
    max_tokens: TokenCount | None = 16
    logprobs: TopLogprobs | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError(
                    "several prompts are not supported, as a reward names one: send a request each"
                )
            prompt = prompt[0]
        if not isinstance(prompt, str | list) or (
            isinstance(prompt, list) and set(map(type, prompt)) - {int}
        ):
            raise ValueError("must be text or a list of token ids")
        return prompt

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def characters(self) -> int:
        return len(self.prompt) + len(self.suffix)

    def token_ids(self, prompts: Prompts) -> list[int]:
        return prompts.completion(self.prompt, self.suffix)
