"""What an operator may ask of two versions."""

from typing import Self

from pydantic import Field, model_validator

from liveloop_server.validation import Checked

MAX_PROMPT_CHARACTERS = 1 << 20
MAX_ANSWER_TOKENS = 4096
DEFAULT_ANSWER_TOKENS = 256


class Changes(Checked):
    a: int = Field(0, ge=0, lt=2**32)
    b: int | None = Field(None, ge=0, lt=2**32, description="By default the live version.")


class Compare(Changes):
    prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    system: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    inference_id: str | None = Field(None, max_length=1024, description="One whose prompt is asked again.")
    seed: int | None = Field(None, ge=0, lt=2**32)
    temperature: float | None = Field(None, ge=0, le=100, description="For text. By default 0.")
    max_tokens: int | None = Field(None, ge=1, le=MAX_ANSWER_TOKENS)
    input_reference: str | None = Field(None, description="The image to start from, in base64.")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.prompt is None) == (self.inference_id is None):
            raise ValueError("give exactly one of prompt and inference_id")
        if self.system and self.inference_id:
            raise ValueError("system does not go with inference_id, whose conversation is asked as it was")
        return self
