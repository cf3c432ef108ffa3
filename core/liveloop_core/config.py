"""The TOML config. `scripts/config-doc` writes docs/config.md from these classes."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from liveloop_core.errors import ConfigError
from liveloop_core.units import format_duration, parse_duration

MAX_CONFIG_BYTES = 1 << 20
POLICY_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
_YEAR = 365 * 86400

Duration = Annotated[
    float, Field(ge=0, le=_YEAR), BeforeValidator(parse_duration), PlainSerializer(format_duration)
]
RewardName = Annotated[str, Field(min_length=1, max_length=64)]
RewardValue = Annotated[float, Field(ge=-1e12, le=1e12, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(key, cls.model_fields, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}; {hint}")
        return data


class RewardsConfig(Section):
    window: Duration = Field(3600.0, gt=0)
    """How long after a request its reward still counts."""
    missing: Literal["drop"] | RewardValue = "drop"
    """What silence is worth. With a number, every inference waits out the window."""
    settle: Duration = 0.0
    """How long a complete reward stays open to revision."""
    weights: dict[RewardName, RewardValue] = Field({}, max_length=16)
    """The reward names to wait for, with their weights; no other counts. Empty: the first name closes."""

    @field_validator("missing", mode="before")
    @classmethod
    def _drop_or_number(cls, value: object) -> object:
        if value != "drop" and type(value) not in (int, float):
            raise ValueError(f'must be "drop" or a number, not {value!r}')
        return value


class CaptureConfig(Section):
    retention: Duration = Field(86400.0, gt=0)
    """How long a record stays in Redis. One that still waits to be trained on stays longer."""


class TrainConfig(Section):
    algorithm: Literal["reinforce", "grpo"] = "reinforce"
    """What an answer is compared with: its batch, or its group where it has one."""
    batch_size: int = Field(32, ge=2, le=65536)
    """Rewarded answers per update."""
    max_wait: Duration = 60.0
    """After this long a smaller batch is trained on, at a rate scaled down to its size."""
    learning_rate: float = Field(1e-4, ge=0)
    """For Adam; with `lora_rank = 0` the default is 1e-5. At 0 the trainer only audits and reports."""
    lora_rank: int = Field(16, ge=0, le=512)
    """The rank of the adapter on every linear layer; its alpha is twice this. 0 trains all weights."""
    micro_batch_tokens: int = Field(2048, ge=1)
    """Tokens per forward pass, a shared prefix counted once. A longer sequence goes alone."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Gradients are clipped to this norm."""
    max_importance_weight: float = Field(2.0, ge=1)
    """The cap on a token's importance weight."""
    kl_mask: float = Field(0.5, gt=0)
    """An answer whose mean KL per token from its behaviour policy passes this is dropped as `stale`."""
    kl_penalty: float = Field(0.0, ge=0)
    """The weight of the KL to the base model. It costs one more forward pass."""
    entropy_bonus: float = Field(0.05, ge=0)
    """The weight of the bonus that keeps sampling from collapsing."""
    entropy_cap: float = Field(0.7, ge=0)
    """A token earns the bonus only while its entropy, in nats, is below this."""
    reject_kl: float = Field(1.0, gt=0)
    """An update that moves the policy further than this, in mean KL per token, is undone."""
    parity_limit: float | None = Field(None, gt=0)
    """The largest `parity_error` to train under. Unset: 0.001 in float32, 0.1 in half precision.
    A larger one, as a quantised engine needs, also applies to probes."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the adapter's first weights."""

    @model_validator(mode="before")
    @classmethod
    def _slow_down_for_full_weights(cls, data: Any) -> Any:
        is_full = isinstance(data, dict) and data.get("lora_rank") == 0
        return {"learning_rate": 1e-5} | data if is_full else data


class ReleaseConfig(Section):
    mode: Literal["auto", "manual"] = "auto"
    """Whether a new version is served at once, or only after `liveloop reload`."""
    keep: int | None = Field(None, ge=1, le=256)
    """How many of the newest versions, and of those last served, keep their weights. Unset: 64 adapters,
    or 8 of full weights."""


class PolicyConfig(Section):
    """What every family has."""

    rewards: RewardsConfig = RewardsConfig()
    capture: CaptureConfig = CaptureConfig()
    train: TrainConfig = TrainConfig()
    release: ReleaseConfig = ReleaseConfig()

    @property
    def kept_versions(self) -> int:
        return self.release.keep or (64 if self.train.lora_rank else 8)


class LanguageConfig(PolicyConfig):
    kind: Literal["language"]
    """The model family."""
    model: str = Field(min_length=1)
    """A hub id, or a folder with safetensors weights. A relative folder is looked for beside the config."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    engine: Literal["auto", "transformers", "vllm"] = "auto"
    """`auto` is `vllm` where it is installed and there is a CUDA device, else `transformers`. vLLM has no
    float32 LoRA on a GPU, so that goes to `transformers` too."""
    vllm: dict[str, JsonValue] = {}
    """vLLM's own engine arguments, such as `tensor_parallel_size` or `gpu_memory_utilization`."""
    generation_config: Literal["ignore", "auto"] = "ignore"
    """With `auto`, as in `vllm serve`, the model's own sampling settings fill in what a request leaves out.
    They usually narrow the sampling, which slows learning."""
    swap: Literal["drain", "in_flight"] = "drain"
    """With full weights: let running requests end first, or go on with them under the new version."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, else float32."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`auto` (CUDA, else MPS, else the CPU), `cpu`, `mps`, `cuda` or `cuda:N`."""
    max_context: int | None = Field(None, ge=2)
    """Tokens in a prompt and its answer. Unset: the model's limit, or what the cache holds if less."""
    cache_tokens: int | None = Field(None, ge=2)
    """The transformers engine's cache size. Unset: 40% of free CUDA memory, or 2 GiB on other devices."""
    tool_call_parser: Literal["auto", "hermes", "llama3_json", "mistral"] = "auto"
    """How the model writes tool calls. `auto` finds out from its chat template."""
    reasoning_parser: Literal["auto", "think", "none"] = "auto"
    """Whether a `<think>` block is returned as `reasoning`. `auto`: if the chat template has such blocks."""
    max_running: int = Field(64, ge=1)
    """Sequences generated at once."""
    max_queue: int = Field(256, ge=0)
    """Sequences that may wait beyond those. Further requests get a 429."""


class Config(Section):
    policies: dict[str, LanguageConfig] = Field(min_length=1, max_length=64)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.policies:
            if not re.fullmatch(POLICY_NAME, name):
                raise ValueError(f"the policy name {name!r} must be 1 to 64 letters, digits, '.', '_' or '-'")
        return self


def load_config(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_CONFIG_BYTES} bytes")
        data = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:  # tomllib's own, an endless integer, endless nesting
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    return _find_folders(parse_config(data, str(path)), path.parent)


def config_for_model(model: str) -> Config:
    """One language policy with every default, named after the model."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(model).resolve().name).lstrip("._-")[:64] or "model"
    return _find_folders(parse_config({"policies": {name: {"kind": "language", "model": model}}}), Path())


def parse_config(data: dict[str, Any], source: str = "config") -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise ConfigError(f"{source}: " + "; ".join(map(describe_problem, error.errors()))) from None


def describe_problem(problem: ErrorDetails) -> str:
    place = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "literal_error":
        message += f", not {problem['input']!r:.80}"
    return f"{place}: {message}" if place else message


def _find_folders(config: Config, beside: Path) -> Config:
    def resolved(policy: LanguageConfig) -> LanguageConfig:
        # Unlike pathlib, os.path does not raise on an unknown user or an overlong name.
        folder = beside / os.path.expanduser(policy.model)
        return policy.model_copy(update={"model": str(folder.resolve())}) if os.path.isdir(folder) else policy

    return Config(policies={name: resolved(policy) for name, policy in config.policies.items()})
