"""The tables of a diffusion policy, and of a workflow of them."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from liveloop_core.config.policies import CaptureConfig, PolicyConfig
from liveloop_core.config.release import ReleaseConfig
from liveloop_core.config.section import Section
from liveloop_core.config.train import UpdateConfig
from liveloop_core.datasets import Captions, Dataset

SIZE = r"^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$"
MAX_STAGES = 8
# Past this a card is busy anyway, and a longer pass would only keep other requests waiting.
MAX_BATCH_PIXELS = 8 * 1024 * 1024

_SHARED_TABLES = ("train", "release")
_WORKFLOWS_OWN = ("canary", "holdback", "evaluation")  # its requests and rewards reach no stage's log
_FROM_FINISHED = ("nft", "dpo")
_DEFAULTS_OF_STEPS = {
    "batch_size": 32,
    "learning_rate": 1e-4,
    "target_kl": 0.02,
    "reject_kl": 0.15,
    "kl_penalty": 0.0,
}
# By table. These describe a policy gradient on stochastic steps, so whoever sets one gets that.
KEYS_OF_STEPS = {
    "explore": ("rule", "noise", "window"),
    "train": (
        "passes",
        "minibatches",
        "momentum",
        "clip_range",
        "kl_mask",
        "loss",
        "strict_on_policy",
        "max_importance_weight",
        "discount",
    ),
    "release": ("off_policy",),
}


def _sets_any(table: Any, keys: tuple[str, ...]) -> bool:
    return isinstance(table, dict) and not table.keys().isdisjoint(keys)


class MediaCaptureConfig(CaptureConfig):
    disk_gib: float = Field(20.0, ge=0.001)
    """The space that latents and pictures may take in the store. Finished videos may take as much again.
    Beyond it, the oldest are deleted."""


class ShareConfig(Section):
    share: float = Field(1.0, ge=0, le=1)
    """The share of requests that can be trained on. The rest keeps no latent and takes no stochastic step."""


class NoiseConfig(ShareConfig):
    rule: Literal["auto", "cps", "sde", "ddim"] = "auto"
    """How [noise enters a step](diffusion-training.md#stochastic-steps). `auto` is `cps` for flow matching,
    else `ddim`."""
    noise: float | None = Field(None, gt=0, le=1)
    """η. Unset: 0.8 for `cps`, 0.7 for `sde` and 1 for `ddim`."""
    window: list[Annotated[int, Field(ge=0)]] = Field([0, 3], min_length=2, max_length=2)
    """The first stochastic step, counted from 0, and the one after the last."""

    @field_validator("window")
    @classmethod
    def _holds_a_step(cls, window: list[int]) -> list[int]:
        if window[0] >= window[1]:
            raise ValueError("must hold a step: [0, 3] is the steps 0, 1 and 2")
        return window


class DiffusionTrainConfig(UpdateConfig):
    algorithm: Literal["nft", "dpo", "flow_grpo", "grpo", "reinforce"] = "nft"
    """See [training](diffusion-training.md#algorithms). The default is `flow_grpo` where a key of
    [stochastic steps](diffusion-training.md#stochastic-steps) is set."""
    replay: float = Field(4.0, ge=0, le=64)
    """In `nft` and `dpo`: the most times that a picture is trained on again, on average. 0 turns it off."""
    batch_size: int = Field(16, ge=2, le=65536)
    """Rewarded pictures or videos per update. The default is 32 with stochastic steps."""
    learning_rate: float = Field(3e-3, ge=0)
    """For Adam. In `nft` and `dpo` it is the most, and is lowered to suit `target_kl`. With stochastic steps
    the default is 1e-4. It is a tenth of either with `lora_rank = 0`. At 0 nothing is trained."""
    target_kl: float = Field(1.0, gt=0)
    """In `nft` and `dpo`: [how far](diffusion-training.md#how-far-an-update-goes) a full batch moves the
    model at the most, once its feedback has shown a direction. With stochastic steps the default is 0.02,
    and no step is taken past 1.5 times this."""
    reject_kl: float = Field(3.0, gt=0)
    """An update that moves any task further is undone. The default is 0.15 with stochastic steps."""
    kl_penalty: float = Field(0.05, ge=0)
    """The weight of the KL to the base model, which keeps noisy feedback from adding up. It costs one more
    forward pass. The default is 0 with stochastic steps, and with `lora_rank = 0`, where it takes a second
    copy of the denoiser."""
    clip_range: float = Field(1e-3, gt=0, lt=1)
    """How far from 1 a ratio still earns its advantage, in an update of several steps. It is narrow because
    a log-probability is a mean over the latent."""
    kl_mask: float = Field(0.5, gt=0)
    """A step whose KL per element from its behaviour policy passes this is left out as stale."""
    lora_rank: int = Field(16, ge=0, le=512)
    """The rank of the adapter on the denoiser's linear layers; its alpha is twice this. 0 trains the weights
    themselves."""
    layers: str = Field("", max_length=1024)
    """A regular expression. Only the layers whose names it is found in are trained."""
    micro_batch_steps: int = Field(1, ge=1, le=4096)
    """Denoising steps whose activations are in memory at once. More is faster for a small model."""
    gradient_checkpointing: bool = True
    """Compute a block's activations again for the backward pass, in place of keeping them."""
    entropy_bonus: float = Field(0.0, ge=0, le=0, exclude=True)
    correction_loss: Literal["supervised"] = Field("supervised", exclude=True)

    @property
    def trains_whole_model(self) -> bool:
        return not self.lora_rank

    @property
    def learns_from_finished(self) -> bool:
        """From the stock pipeline's output, and not from stochastic steps."""
        return self.algorithm in _FROM_FINISHED

    def _not_in_fingerprint(self) -> set[str]:
        return super()._not_in_fingerprint() | {"replay"}

    @field_validator("layers")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_depends_on_other_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if _sets_any(data, KEYS_OF_STEPS["train"]):
            data = {"algorithm": "flow_grpo"} | data
        takes_steps = data.get("algorithm", "nft") not in _FROM_FINISHED
        defaults = dict(_DEFAULTS_OF_STEPS) if takes_steps else {}
        if data.get("lora_rank") == 0:
            defaults |= {"learning_rate": 1e-5 if takes_steps else 3e-4, "kl_penalty": 0.0}
        return defaults | data


class MediaConfig(PolicyConfig):
    """What makes pictures or videos."""

    max_choices: int = Field(16, ge=1, le=128)
    """The largest `n`."""
    max_running: int = Field(8, ge=1, le=256)
    """Requests under way at once, each with all of its `n` choices. They
    [share the model](diffusion.md#sharing-the-model)."""
    max_queue: int = Field(64, ge=0)
    """Requests that may wait in the queue. Further ones get a 429."""
    capture: MediaCaptureConfig = MediaCaptureConfig()
    train: DiffusionTrainConfig = DiffusionTrainConfig()
    explore: ShareConfig = ShareConfig()

    @property
    def forgets_versions(self) -> bool:
        """A workflow's lineage walks through all of its stages' versions, which come slowly."""
        return False

    @property
    def dataset_type(self) -> type[Dataset]:
        return Captions

    @model_validator(mode="after")
    def _refuse_judges(self) -> Self:
        if self.rewards.judges:
            raise ValueError("a judge reads text, so pictures need a reward function")
        return self


class DiffusionConfig(MediaConfig):
    kind: Literal["diffusion"]
    """The model family."""
    model: str = Field(min_length=1)
    """A hub id, or a folder, of a diffusers pipeline with safetensors weights."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, else float32."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`auto` (CUDA, else MPS, else the CPU), `cpu`, `mps`, `cuda` or `cuda:N`. With `auto`, an NVIDIA card
    that PyTorch cannot use is an error."""
    quantization: Literal["auto", "none", "nf4"] = "auto"
    """`auto` [rounds the frozen denoisers to 4 bits](memory.md#pipelines) only where the server and the
    trainer would not fit on the cards otherwise. `none` never does. `nf4` always does, and needs a GPU."""
    size: str | None = Field(None, pattern=SIZE)
    """`WIDTHxHEIGHT`. This and the next three are for requests that leave them out. Unset: the pipeline's."""
    steps: int | None = Field(None, ge=1)
    """Denoising steps."""
    guidance_scale: float | None = Field(None, ge=0, le=100)
    """The guidance scale, as the pipeline understands it."""
    frames: int | None = Field(None, ge=1)
    """The frames of a video."""
    fps: int = Field(16, ge=1, le=240)
    """The rate at which a video plays."""
    arguments: dict[str, JsonValue] = Field({}, max_length=64)
    """Further arguments of the pipeline's call, such as `max_sequence_length` or `true_cfg_scale`."""
    max_pixels: int = Field(2048 * 2048, ge=1)
    """The most pixels in a picture or a frame."""
    max_frames: int = Field(161, ge=1)
    """The most frames of a video."""
    max_images: int = Field(10, ge=1, le=10)
    """The most pictures that an [edit](diffusion.md#edits) may send, where the pipeline takes several."""
    max_steps: int = Field(200, ge=1, le=1000)
    """The most denoising steps of a request."""
    max_batch: int = Field(8, ge=1, le=64)
    """Pictures or videos in one pass of the denoiser. At 1 a seed gives the same bits under any load."""
    explore: NoiseConfig = NoiseConfig()

    def batch_at(self, pixels: int) -> int:
        """The most pictures or videos in one pass, if each has so many pixels in all of its frames."""
        return max(1, min(self.max_batch, MAX_BATCH_PIXELS // pixels))

    @model_validator(mode="after")
    def _round_only_a_frozen_base(self) -> Self:
        if self.quantization == "nf4" and not self.train.lora_rank:
            raise ValueError('quantization = "nf4" needs an adapter, and train.lora_rank is 0')
        return self

    @property
    def has_large_versions(self) -> bool:
        return not self.train.lora_rank

    @property
    def adapter_settings(self) -> dict[str, str]:
        return {"lora_rank": str(self.train.lora_rank), "layers": json.dumps(self.train.layers)}

    @property
    def is_shardable(self) -> bool:
        return True

    @model_validator(mode="before")
    @classmethod
    def _follow_keys_of_steps(cls, data: Any) -> Any:
        train = data.get("train", {}) if isinstance(data, dict) else None
        if isinstance(train, dict) and any(
            _sets_any(data.get(name), keys) for name, keys in KEYS_OF_STEPS.items()
        ):
            return data | {"train": {"algorithm": "flow_grpo"} | train}
        return data


class WorkflowConfig(MediaConfig):
    kind: Literal["workflow"]
    """A chain of diffusion policies."""
    stages: list[str] = Field(min_length=2, max_length=MAX_STAGES)
    """The names of the policies, in order. Each after the first starts from the picture that the one before
    made."""
    frozen: list[str] = Field([], max_length=MAX_STAGES)
    """Stages that take no stochastic steps here, and that this workflow's rewards do not train."""

    @property
    def stage_names(self) -> list[str]:
        return self.stages

    @property
    def trained_stages(self) -> list[str]:
        return [name for name in self.stages if name not in self.frozen]

    @property
    def own_release(self) -> ReleaseConfig:
        """The stages see to the rest: when they are released, and for how long their weights are kept."""
        mode = "canary" if self.release.mode == "canary" else "auto"
        return self.release.model_copy(
            update={"mode": mode, "keep": 256, "min_interval": 0.0, "off_policy": None}
        )

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if len(set(self.stages)) < len(self.stages):
            raise ValueError("stages names a policy twice")
        if strangers := [name for name in self.frozen if name not in self.stages]:
            raise ValueError(f"frozen names {strangers[0]!r:.80}, which is not among the stages")
        return self


def _kept_back(name: str, table: dict[str, Any]) -> set[str]:
    if name != "release":
        return set()
    return {*_WORKFLOWS_OWN, *(["mode"] if table.get("mode") == "canary" else [])}


def hand_down(tables: dict[str, Any]) -> dict[str, Any]:
    """Give each stage the keys of its workflow's `train` and `release` that it does not set itself."""
    handed: dict[tuple[str, str], dict[str, Any]] = {}
    for table in tables.values():
        stages = table.get("stages") if isinstance(table, dict) and table.get("kind") == "workflow" else None
        for stage in stages if isinstance(stages, list) else ():
            its_table = tables.get(stage) if isinstance(stage, str) else None
            for name in _SHARED_TABLES if isinstance(its_table, dict) else ():
                given, own = table.get(name, {}), tables[stage].get(name, {})
                if isinstance(given, dict) and isinstance(own, dict):
                    known = handed.setdefault((stage, name), {})
                    for key in given.keys() - own.keys() - _kept_back(name, given):
                        if known.setdefault(key, given[key]) != given[key]:
                            raise ValueError(f"two workflows give {stage} another {name}.{key}: set it there")
    tables = dict(tables)
    for (stage, name), keys in handed.items():
        tables[stage] = tables[stage] | {name: keys | tables[stage].get(name, {})}
    return tables
