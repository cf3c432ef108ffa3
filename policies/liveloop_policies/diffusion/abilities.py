"""What a pipeline can be asked for. A request that it cannot meet is refused here, before any work."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

from liveloop_core.config import DiffusionConfig
from liveloop_core.errors import ConfigError, InvalidRequest

Size = tuple[int, int]  # width and height

MAX_SIDE = 8192
_OUR_ARGUMENTS = {
    *("prompt", "image", "width", "height", "num_frames", "num_inference_steps", "guidance_scale"),
    *("generator", "latents", "output_type", "return_dict", "batch_size", "sigmas", "timesteps"),
    *("num_images_per_prompt", "num_videos_per_prompt", "mask_image"),
    "caption_upsample_temperature",  # FLUX.2 would rewrite the prompt, by a chance that no seed fixes
}
# These are given a picture to look at, at its own size, and not one to start from. A signature does not say
# so, nor whether the picture may be left out, nor whether a list of them is one request's or a batch.
_REFERRING = {  # whether a picture is needed, and the most of them
    "Flux2Pipeline": (False, 10),
    "Flux2KleinPipeline": (False, 10),
    "Flux2KleinKVPipeline": (False, 10),
    "FluxKontextPipeline": (False, 1),
    "QwenImageEditPipeline": (True, 1),
    "QwenImageEditPlusPipeline": (True, 10),
    "ZImageOmniPipeline": (False, 10),
}
_TRIAL_SIDE = 64


def parse_size(text: str | None) -> Size | None:
    if text in (None, "auto"):
        return None
    width, height = map(int, str(text).split("x"))
    return width, height


@dataclass(frozen=True)
class Wish:
    """None is the policy's default."""

    prompt: str = ""
    negative_prompt: str | None = None
    size: Size | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    frames: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Plan:
    arguments: dict[str, Any]  # of the pipeline's call, but for the image and the generator
    size: Size | None
    steps: int
    frames: int


class Abilities:
    def __init__(self, pipeline: Any, denoiser: Any, config: DiffusionConfig) -> None:
        self._config = config
        self._denoiser = denoiser
        parameters = inspect.signature(pipeline.__call__).parameters
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        if lacking := {"num_inference_steps", "generator", "output_type"} - parameters.keys():
            raise ConfigError(f"its pipeline takes no {min(lacking)}")
        if odd := [name for name in config.arguments if name in _OUR_ARGUMENTS or name not in parameters]:
            raise ConfigError(f"arguments cannot set {odd[0]!r:.80}")
        self.makes_video = "num_frames" in parameters
        self.takes_image = "image" in parameters
        self.takes_mask = "mask_image" in parameters
        kind = type(pipeline).__name__
        self.image_is_reference = kind in _REFERRING
        self.needs_image, images = _REFERRING.get(kind, (self.takes_image, int(self.takes_image)))
        self.max_images = min(images, config.max_images)
        # Qwen-Image takes a `guidance_scale` only for the sake of distilled models, and otherwise ignores it.
        is_true = self._defaults.get("true_cfg_scale", 1) > 1 and not denoiser.config.get("guidance_embeds")
        self.guidance_name = "true_cfg_scale" if is_true else "guidance_scale"
        self._markers = _markers_of(pipeline)
        self._require_effect(images)
        self.fps = config.fps if self.makes_video else None
        self._scale = getattr(pipeline, "vae_scale_factor_spatial", getattr(pipeline, "vae_scale_factor", 1))
        self._frame_scale: int = getattr(pipeline, "vae_scale_factor_temporal", 1)
        self.multiple = self._side_multiple(pipeline)
        self.longest_side = min(MAX_SIDE, self._places() * self._scale * self._patch())
        self.max_pixels = config.max_pixels
        self.usual_size = self._pipelines_size(pipeline)
        follows_image = self.needs_image and hasattr(pipeline, "vae")
        self.fixed_size = None if "width" in parameters or follows_image else self.usual_size
        self.own_size = parse_size(config.size) or self.fixed_size
        schedule = pipeline.scheduler.config
        self._max_steps = min(config.max_steps, schedule.get("num_train_timesteps", 1000))
        self._min_steps = 2 if schedule.get("shift_terminal") else 1  # stretching one step divides 0 by 0
        try:
            self.plan(Wish())
        except InvalidRequest as error:
            raise ConfigError(f"its defaults cannot be served, so set {error.param}: {error}") from None

    def takes(self, name: str) -> bool:
        """Flux accepts a negative prompt, and ignores it without `true_cfg_scale`."""
        is_ignored = name == "negative_prompt" and self._setting("true_cfg_scale", 2) <= 1
        return name in self._defaults and not is_ignored

    def guidances(self, plan: Plan) -> list[float]:
        settings = self._defaults | plan.arguments
        named = (value for name, value in settings.items() if "guidance" in name or "cfg" in name)
        return [float(value) for value in named if isinstance(value, int | float)]

    def plan(self, wish: Wish) -> Plan:
        config, size, frames = self._config, self._size(wish), self._frames(wish)
        steps = wish.steps or config.steps or self._defaults["num_inference_steps"]
        if steps > self._max_steps:
            raise InvalidRequest(f"steps is {steps}, and the limit is {self._max_steps}", param="steps")
        if steps < self._min_steps:
            raise InvalidRequest(f"the model needs at least {self._min_steps} steps", param="steps")
        self._require_plain("prompt", wish.prompt)
        self._require_plain("negative_prompt", wish.negative_prompt or "")
        guidance = config.guidance_scale if wish.guidance_scale is None else wish.guidance_scale
        wanted = {
            "prompt": wish.prompt,
            "negative_prompt": wish.negative_prompt,
            "num_inference_steps": steps,
            self.guidance_name: guidance,
            "num_frames": frames,
            **dict(zip(("width", "height"), size or (), strict=False)),
        }
        if size and "max_area" not in config.arguments:
            wanted["max_area"] = math.prod(size)  # to which Kontext scales any size
        given = {name: value for name, value in wanted.items() if value is not None and self.takes(name)}
        arguments: dict[str, Any] = config.arguments | given
        # `true_cfg_scale` guides only if there is a negative prompt, be it empty.
        if (self._defaults | arguments).get("true_cfg_scale", 0) > 1:
            arguments.setdefault("negative_prompt", "")
        return Plan(arguments, size, steps, frames)

    def small_plan(self) -> Plan:
        """The policy's defaults, at a size that costs next to nothing."""
        usual = self.plan(Wish())
        side = math.ceil(_TRIAL_SIDE / self.multiple) * self.multiple
        width, height = usual.size or (side, side)
        size = self.fixed_size or (min(side, width), min(side, height))
        return self.plan(Wish("a trial", size=size, frames=min(usual.frames, 1 + self._frame_scale)))

    def _require_plain(self, param: str, text: str) -> None:
        for marker in self._markers:
            if marker in text:
                message = f"{param} holds {marker}, which the model's text encoder would not read as text"
                raise InvalidRequest(message, param=param)

    def _require_effect(self, images: int) -> None:
        ignored = [] if self.makes_video else ["frames", "fps", "max_frames"]
        ignored += [] if images > 1 else ["max_images"]
        ignored += [] if self.takes("guidance_scale") else ["guidance_scale"]
        for key in ignored:
            if getattr(self._config, key) != DiffusionConfig.model_fields[key].default:
                raise ConfigError(f"{key} has no effect on its pipeline: remove it")

    def _setting(self, name: str, otherwise: float) -> Any:
        return self._config.arguments.get(name, self._defaults.get(name, otherwise))

    def _size(self, wish: Wish) -> Size | None:
        if not (size := wish.size or self.own_size or self.usual_size):
            return None
        fault = ""
        if self.fixed_size and size != self.fixed_size:
            fault = "the model makes only {}x{}".format(*self.fixed_size)
        elif any(side % self.multiple for side in size):
            fault = f"the model needs sides that are multiples of {self.multiple}"
        elif math.prod(size) > self.max_pixels:
            fault = f"max_pixels is {self.max_pixels}"
        elif max(size) > self.longest_side:
            fault = f"no side may pass {self.longest_side}"
        if fault:
            raise InvalidRequest("size is {}x{}, but {}".format(*size, fault), param="size")
        return size

    def _frames(self, wish: Wish) -> int:
        if not self.makes_video:
            return 1
        frames: int = wish.frames or self._config.frames or self._defaults["num_frames"]
        scale, param = self._frame_scale, "seconds" if wish.seconds else "frames"
        if wish.seconds:
            frames = 1 + scale * max(1, round((wish.seconds * self._config.fps - 1) / scale))
        places = self._denoiser.config.get("rope_max_seq_len", MAX_SIDE)
        if frames > (most := min(self._config.max_frames, (places - 1) * scale + 1)):
            raise InvalidRequest(f"that is {frames} frames, and the limit is {most}", param=param)
        if (frames - 1) % scale:
            message = f"frames is {frames}, but the model makes 1 more than a multiple of {scale}"
            raise InvalidRequest(message, param=param)
        return frames

    def _places(self) -> int:
        """Along a side, in the denoiser's table of positions."""
        settings = self._denoiser.config
        by_axis = settings.get("axes_lens") or [MAX_SIDE]
        return int(settings.get("rope_max_seq_len") or settings.get("pos_embed_max_size") or by_axis[-1])

    def _patch(self) -> int:
        settings = self._denoiser.config
        patch = settings.get("patch_size") or settings.get("all_patch_size") or 1
        return int(patch if isinstance(patch, int) else patch[-1])

    def _side_multiple(self, pipeline: Any) -> int:
        """Pipelines round other sizes down, or fail on them in mid-run."""
        # Flux packs its latents into patches and says that its patch is 1. Qwen-Image does, and says 2.
        patch = max(self._patch(), 2 if hasattr(pipeline, "_pack_latents") else 1)
        demanded = 16 if type(pipeline).__name__.startswith("Wan") else 1
        return math.lcm(self._scale * patch, demanded)

    def _pipelines_size(self, pipeline: Any) -> Size | None:
        if isinstance(width := self._defaults.get("width"), int):
            return width, self._defaults["height"]
        if type(pipeline).__name__.startswith("ZImage"):
            return 1024, 1024  # which only the body of its call says
        side = getattr(pipeline, "default_sample_size", self._denoiser.config.get("sample_size"))
        if not side:
            return None
        height, width = (side, side) if isinstance(side, int) else side[-2:]
        return width * self._scale, height * self._scale


def _markers_of(pipeline: Any) -> list[str]:
    """The tokens with which a language model's chat template frames the prompt, and marks pictures."""
    tokenizer: Any = getattr(pipeline, "tokenizer", None)
    if not (getattr(tokenizer, "chat_template", None) and hasattr(tokenizer, "added_tokens_decoder")):
        return []
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
