"""Requests for pictures and videos."""

import base64
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from liveloop_core.config import SIZE
from liveloop_core.errors import InvalidRequest
from liveloop_policies.diffusion.abilities import Wish, parse_size
from liveloop_server.metadata import LabelledRequest
from liveloop_server.validation import METADATA_ONLY, Tolerant

MAX_PROMPT = 32_000  # characters, as at OpenAI
MAX_IMAGES = 16  # of an edit, likewise. Its pipeline may take fewer
MAX_EDIT_BYTES = 32 << 20  # of its body

# What OpenAI, diffusers and other servers take, and which would change the picture.
_NOT_TAKEN = """
    aspect_ratio cfg_scale clip_skip complexity duration fps frame_count frame_duration_ms guidance
    guidance_scale_2 height image image_url images lora mask num_frames num_images_per_prompt
    num_inference_steps prompt_2 resolution sampler scheduler sigmas strength style svg timesteps
    true_cfg_scale width
""".split()  # noqa: SIM905


def _file_in(given: Any) -> Any:
    if isinstance(given, dict) and given.keys() == {"image_url"}:
        given = given["image_url"]
    if not isinstance(given, str | dict):
        return given
    if isinstance(given, str):
        encoded = given.partition(";base64,")[2] if given.startswith("data:") else given
        with suppress(ValueError):
            return base64.b64decode("".join(encoded.split()), validate=True)
    raise ValueError("must be the file itself, in base64 or as a data: URL; nothing is fetched")


File = Annotated[bytes, BeforeValidator(_file_in)]
FileList = Annotated[
    list[File],
    Field(max_length=MAX_IMAGES),
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
]


class Files(NamedTuple):
    """Those that came with a request."""

    param: str  # that held the pictures
    images: list[bytes]
    mask: bytes | None = None


class MediaRequest(LabelledRequest, Tolerant):
    HARMLESS: ClassVar = {
        **{name: [] for name in (*_NOT_TAKEN, *METADATA_ONLY)},
        "quality": ["auto", "standard"],
        "background": ["auto", "opaque"],
        "partial_images": [0],
        "stream": [False],
    }

    model: str = Field(max_length=1024)
    prompt: str = Field("", max_length=MAX_PROMPT)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    n: int = Field(1, ge=1, le=2**31)
    size: str = Field("auto", pattern=f"^auto$|{SIZE}")
    steps: int | None = Field(None, ge=1, le=2**31)
    guidance_scale: float | None = Field(None, ge=0, le=100)
    seed: int | None = Field(None, ge=-(2**63), le=2**63 - 1)
    input_reference: File | None = Field(None, description="A PNG, JPEG or WebP file, in base64.")
    cache_salt: str = Field("", max_length=1024, description="It changes nothing: no prompt is cached.")

    def files(self) -> Files:
        return Files("input_reference", [] if self.input_reference is None else [self.input_reference])

    def wish(self) -> Wish:
        return Wish(self.prompt, self.negative_prompt, parse_size(self.size), self.steps, self.guidance_scale)


class ImageRequest(MediaRequest):
    HARMLESS: ClassVar = MediaRequest.HARMLESS | {"output_format": ["png"], "frames": [], "seconds": []}

    response_format: Literal["b64_json", "url"] = "b64_json"


class EditRequest(ImageRequest):
    HARMLESS: ClassVar = ImageRequest.HARMLESS | {
        name: [] for name in ("encrypted_edit_state", "input_fidelity", "markup", "previous_request_id")
    }

    image: FileList = Field([], description="PNG, JPEG or WebP files. A form may call each `image[]`.")
    images: FileList = Field([], description='The same in JSON, each as {"image_url": "data:..."}.')
    mask: File | None = Field(None, description="Transparent where the first picture is to be painted anew.")
    input_reference: SkipJsonSchema[File | None] = None

    @model_validator(mode="after")
    def _check_pictures(self) -> Self:
        if self.input_reference is not None or bool(self.image) == bool(self.images):
            raise InvalidRequest("an edit needs its pictures in image, or else in images", param="image")
        return self

    def files(self) -> Files:
        return Files("image" if self.image else "images", self.image or self.images, self.mask)


class VideoRequest(MediaRequest):
    HARMLESS: ClassVar = MediaRequest.HARMLESS | {"output_format": ["mp4"]}

    frames: int | None = Field(None, ge=1, le=2**31)
    seconds: float | None = Field(None, gt=0, le=86_400, strict=False)  # OpenAI's clients send it as text

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.frames and self.seconds:
            raise ValueError("give frames or seconds, not both")
        return self

    def wish(self) -> Wish:
        return replace(super().wish(), frames=self.frames, seconds=self.seconds)
