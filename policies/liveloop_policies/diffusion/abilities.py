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
    *("num_images_per_prompt", "num_videos_per_prompt"),
}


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
        self._config, self._denoiser = config, denoiser
        parameters = inspect.signature(pipeline.__call__).parameters
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        if lacking := {"num_inference_steps", "generator", "output_type"} - parameters.keys():
            raise ConfigError(f"its pipeline takes no {min(lacking)}")
        if odd := [name for name in config.arguments if name in _OUR_ARGUMENTS or name not in parameters]:
            raise ConfigError(f"arguments cannot set {odd[0]!r:.80}")
        self.makes_video, self.needs_image = "num_frames" in parameters, "image" in parameters
        self._require_effect()
        self.fps = config.fps if self.makes_video else None
        self._scale = getattr(pipeline, "vae_scale_factor_spatial", getattr(pipeline, "vae_scale_factor", 1))
        self._frame_scale: int = getattr(pipeline, "vae_scale_factor_temporal", 1)
        self._multiple = self._side_multiple(pipeline)
        self._usual_size = self._pipelines_size(pipeline)
        self._fixed_size = None if "width" in parameters else self._usual_size
        self.own_size = parse_size(config.size) or self._fixed_size
        self._max_steps = min(config.max_steps, pipeline.scheduler.config.get("num_train_timesteps", 1000))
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
        wanted = {
            "prompt": wish.prompt,
            "negative_prompt": wish.negative_prompt,
            "num_inference_steps": steps,
            "guidance_scale": config.guidance_scale if wish.guidance_scale is None else wish.guidance_scale,
            "num_frames": frames,
            **dict(zip(("width", "height"), size or (), strict=False)),
        }
        # Flux guides by `true_cfg_scale` only if it is given a negative prompt, be it empty.
        blank = {"negative_prompt": ""} if self._setting("true_cfg_scale", 0) > 1 else {}
        given = {name: value for name, value in wanted.items() if value is not None and self.takes(name)}
        return Plan(blank | config.arguments | given, size, steps, frames)

    def _require_effect(self) -> None:
        ignored = [] if self.makes_video else ["frames", "fps", "max_frames"]
        ignored += [] if self.takes("guidance_scale") else ["guidance_scale"]
        for key in ignored:
            if getattr(self._config, key) != DiffusionConfig.model_fields[key].default:
                raise ConfigError(f"{key} has no effect on its pipeline: remove it")

    def _setting(self, name: str, otherwise: float) -> Any:
        return self._config.arguments.get(name, self._defaults.get(name, otherwise))

    def _size(self, wish: Wish) -> Size | None:
        if not (size := wish.size or self.own_size or self._usual_size):
            return None
        fault, settings = "", self._denoiser.config
        places = settings.get("rope_max_seq_len") or settings.get("pos_embed_max_size") or MAX_SIDE
        if self._fixed_size and size != self._fixed_size:
            fault = "the model makes only {}x{}".format(*self._fixed_size)
        elif any(side % self._multiple for side in size):
            fault = f"the model needs sides that are multiples of {self._multiple}"
        elif math.prod(size) > self._config.max_pixels:
            fault = f"max_pixels is {self._config.max_pixels}"
        elif max(size) > (longest := min(MAX_SIDE, places * self._scale * self._patch())):
            fault = f"no side may pass {longest}"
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

    def _patch(self) -> int:
        patch = self._denoiser.config.get("patch_size") or 1
        return int(patch if isinstance(patch, int) else patch[-1])

    def _side_multiple(self, pipeline: Any) -> int:
        """Pipelines round other sizes down, or fail on them in mid-run."""
        packing = 2 if hasattr(pipeline, "_pack_latents") else 1
        demanded = 16 if type(pipeline).__name__.startswith("Wan") else 1
        return math.lcm(self._scale * self._patch() * packing, demanded)

    def _pipelines_size(self, pipeline: Any) -> Size | None:
        if isinstance(width := self._defaults.get("width"), int):
            return width, self._defaults["height"]
        side = getattr(pipeline, "default_sample_size", self._denoiser.config.get("sample_size"))
        if not side:
            return None
        height, width = (side, side) if isinstance(side, int) else side[-2:]
        return width * self._scale, height * self._scale
