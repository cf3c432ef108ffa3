"""Requests for pictures and videos."""

import base64
import binascii
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from liveloop_core.config import SIZE
from liveloop_policies.diffusion.abilities import Wish, parse_size
from liveloop_server.metadata import LabelledRequest

MAX_PROMPT = 32_000  # characters, as at OpenAI


class MediaRequest(LabelledRequest):
    model: str = Field(max_length=1024)
    prompt: str = Field("", max_length=MAX_PROMPT)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    n: int = Field(1, ge=1, le=2**31)
    size: str = Field("auto", pattern=f"^auto$|{SIZE}")
    steps: int | None = Field(None, ge=1, le=2**31)
    guidance_scale: float | None = Field(None, ge=0, le=100)
    seed: int | None = Field(None, ge=-(2**63), le=2**63 - 1)
    input_reference: bytes | None = Field(None, description="A PNG, JPEG or WebP file, in base64.")
    cache_salt: str = Field("", max_length=1024, description="It changes nothing: no prompt is cached.")

    @field_validator("input_reference", mode="before")
    @classmethod
    def _decode(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.keys() == {"image_url"}:
            given = given["image_url"]
        if not isinstance(given, str):
            return given
        encoded = given.partition(";base64,")[2] if given.startswith("data:") else given
        try:
            return base64.b64decode("".join(encoded.split()), validate=True)
        except (binascii.Error, ValueError):
            raise ValueError(
                "must be the file itself, in base64 or as a data: URL; nothing is fetched"
            ) from None

    def wish(self) -> Wish:
        return Wish(self.prompt, self.negative_prompt, parse_size(self.size), self.steps, self.guidance_scale)


class ImageRequest(MediaRequest):
    HARMLESS: ClassVar = {
        "quality": ["auto", "standard"],
        "background": ["auto", "opaque"],
        "moderation": None,
        "output_format": ["png"],
        "stream": [False],
    }

    response_format: Literal["b64_json", "url"] = "b64_json"


class VideoRequest(MediaRequest):
    frames: int | None = Field(None, ge=1, le=2**31)
    seconds: float | None = Field(None, gt=0, le=86_400, strict=False)  # OpenAI's clients send it as text

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.frames and self.seconds:
            raise ValueError("give frames or seconds, not both")
        return self

    def wish(self) -> Wish:
        return replace(super().wish(), frames=self.frames, seconds=self.seconds)
