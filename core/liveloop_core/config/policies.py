"""What every policy's table has, and a language policy's."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from liveloop_core.config.archive import ArchiveConfig
from liveloop_core.config.graders import TeacherConfig
from liveloop_core.config.release import OWN_GUARDS, ReleaseConfig
from liveloop_core.config.rewards import RewardsConfig
from liveloop_core.config.sampling import SamplingConfig
from liveloop_core.config.section import Duration, Section
from liveloop_core.config.train import TrainConfig, UpdateConfig
from liveloop_core.datasets import Dataset

POLICY_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
MAX_TEMPLATE_CHARACTERS = 1 << 18

ToolCallParser = Literal[
    "auto", "hermes", "llama3_json", "mistral", "qwen3_coder", "glm45", "glm47", "gemma4", "openai", "lfm2",
    "olmo3", "phi4_mini", "deepseek_v3", "deepseek_v31", "deepseek_v41", "minicpm5", "inkling",
    "muse_glimmer", "hf",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "none", "think", "mistral", "gemma4", "openai_gptoss", "inkling", "muse_glimmer"
]


class CaptureConfig(Section):
    retention: Duration = Field(86400.0, gt=0)
    """How long a record or a stored response stays in Redis. A record that still waits to be trained on
    stays longer."""
    rate: float = Field(1.0, gt=0, le=1)
    """The share of episodes that is logged. The rest is served as with capture off, but its responses
    are stored."""


class ExploreConfig(Section):
    share: float = Field(0.0, ge=0, le=1)
    """The share of greedy requests that is sampled instead, so that other answers are tried."""
    temperature: float = Field(1.0, ge=0.01, le=100)
    """The temperature at which those requests are sampled."""


class Segmentation(NamedTuple):
    """How the steps that a policy streams are cut into the segments that it trains on."""

    length: int  # in steps, unless episodes are kept whole
    whole_episodes: bool = False  # each from its step 0, across versions, and never skipped for a fresher one


class PolicyConfig(Section):
    """What every family has."""

    rewards: RewardsConfig = RewardsConfig()
    capture: CaptureConfig = CaptureConfig()
    archive: ArchiveConfig = Field(ArchiveConfig(), validate_default=True)
    train: UpdateConfig
    release: ReleaseConfig = ReleaseConfig()

    @property
    def has_large_versions(self) -> bool:
        """Whether each is a whole large model, and so travels as a delta."""
        return False

    @property
    def adapter_settings(self) -> dict[str, str]:
        """The keys of `train` that shape a new adapter, with their values as TOML spells them."""
        return {}

    @property
    def is_shardable(self) -> bool:
        """Whether its model is divided among the ranks of a distributed trainer, or stays on the first."""
        return False

    @property
    def stage_names(self) -> list[str]:
        """The policies that are trained in its place, if it has no weights of its own."""
        return []

    @property
    def trained_stages(self) -> list[str]:
        """Those of them that its rewards train."""
        return []

    @property
    def other_names(self) -> list[str]:
        """What requests may call it, beside its own name."""
        return []

    @property
    def taught_by(self) -> TeacherConfig | None:
        """The larger model that it is distilled towards."""
        return None

    @property
    def segmentation(self) -> Segmentation | None:
        """None for a policy that logs only answers, whose rewards come by id."""
        return None

    @property
    def forgets_versions(self) -> bool:
        """Whether `release.remember` applies."""
        return True

    @property
    def dataset_type(self) -> type[Dataset]:
        """What reads a file of its requests."""
        return Dataset

    @property
    def own_release(self) -> ReleaseConfig:
        """As it applies to this policy's own versions."""
        return self.release

    @property
    def kept_versions(self) -> int:
        return self.own_release.keep or (8 if self.has_large_versions else 64)

    @field_validator("archive")
    @classmethod
    def _follow_capture(cls, archive: ArchiveConfig, info: ValidationInfo) -> ArchiveConfig:
        """Whoever sets `capture.retention` alone expects that nothing outlives it."""
        capture = info.data.get("capture")
        if capture and "retention" in capture.model_fields_set - archive.model_fields_set:
            return archive.keeping(capture.retention)
        return archive

    @model_validator(mode="after")
    def _check_next_message(self) -> Self:
        if self.rewards.next_message and not isinstance(self, LanguageConfig):
            raise ValueError("rewards.next_message needs a language policy")
        return self

    @model_validator(mode="after")
    def _check_release(self) -> Self:
        release, names = self.release, self.rewards.weights
        if self.train.strict_on_policy and (release.has_trials or release.holdback.share):
            raise ValueError(
                "train.strict_on_policy needs all traffic on the newest version: it does not go with a "
                "canary, a gate or a holdback"
            )
        for guard in release.canary.guards:
            if names and guard not in (*OWN_GUARDS, *names):
                raise ValueError(
                    f"release.canary.guards names {guard!r}, which rewards.weights lacks: a weight of 0 "
                    "admits a reward without training on it"
                )
        if release.evaluation:
            release.evaluation.require_fit(self)
        return self


class LanguageConfig(PolicyConfig):
    kind: Literal["language"]
    """The model family."""
    model: str = Field(min_length=1)
    """A hub id, or a folder with safetensors weights. A relative folder is looked for beside the config."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    aliases: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=64)
    """Further names that requests may give as their `model`."""
    engine: Literal["auto", "transformers", "vllm"] = "auto"
    """`auto` is `vllm` where it is installed and there is a CUDA device, else `transformers`. vLLM has no
    float32 LoRA on a GPU, so that goes to `transformers` too."""
    vllm: dict[str, JsonValue] = Field({})
    """vLLM's own engine arguments, such as `tensor_parallel_size` or `gpu_memory_utilization`."""
    generation_config: Literal["ignore", "auto"] = "auto"
    """With `auto`, as in `vllm serve`, the model's own sampling settings fill in what a request leaves out.
    They usually narrow the sampling, which slows learning. With `ignore`, only `sampling` does."""
    swap: Literal["drain", "in_flight"] = "drain"
    """With full weights: let running requests end first, or go on with them under the new version."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, else float32."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`auto` (CUDA, else MPS, else the CPU), `cpu`, `mps`, `cuda` or `cuda:N`. With `auto`, an NVIDIA card
    that PyTorch cannot use is an error. With `auto` and `cuda`, a second card goes to the trainer."""
    quantization: Literal["auto", "none"] = "auto"
    """What is done to the trainer's frozen base where two copies do not fit on a card. `auto`
    [keeps it in host memory](memory.md#where-two-copies-do-not-fit), and rounds no weight. With `none` it
    stays whole on the card, with a shorter context, or the policy is refused."""
    max_context: int | None = Field(None, ge=2)
    """Tokens in a prompt and its answer. Unset: the model's limit, or less if the cache holds less or
    [the plan](memory.md) could not train on as many."""
    rope_scaling: dict[str, JsonValue] | None = None
    """[YaRN](models.md#a-longer-context), for a longer context than the model's own, such as `{ rope_type =
    "yarn", factor = 4.0, original_max_position_embeddings = 32768 }`. It is a part of the base model."""
    cache_tokens: int | None = Field(None, ge=2)
    """The [cache's size](models.md#memory). Unset: on CUDA, what [the plan](memory.md) gives it; on other
    devices 2 GiB, up to 65,536 tokens or one context."""
    chat_template: str | None = Field(None, min_length=1, max_length=MAX_TEMPLATE_CHARACTERS)
    """A Jinja file, looked for beside the config, or the template itself. Unset: the model's own."""
    chat_template_kwargs: dict[str, JsonValue] = Field({}, max_length=64)
    """The template's variables where a request does not give them, such as `{ enable_thinking = false }`."""
    tool_call_parser: ToolCallParser = "auto"
    """[How the model writes tool calls](tools.md#formats). `auto` finds out from its chat template."""
    reasoning_parser: ReasoningParser = "auto"
    """[The markers](tools.md#reasoning) of what is returned as `reasoning`. `auto`: those in the chat
    template."""
    image_hosts: list[str] = Field([])
    """The hosts from which an `image_url` may be fetched. With none, pictures come only as data URLs."""
    max_running: int = Field(64, ge=1)
    """Sequences generated at once."""
    max_queue: int = Field(256, ge=0)
    """Sequences that may wait in the queue. Further requests get a 429."""
    sampling: SamplingConfig = SamplingConfig()
    train: TrainConfig = TrainConfig()
    explore: ExploreConfig = ExploreConfig()
    teacher: TeacherConfig | None = None
    """A [larger model](teacher.md) that the policy is distilled towards, on its own answers."""

    @property
    def other_names(self) -> list[str]:
        return self.aliases

    @property
    def taught_by(self) -> TeacherConfig | None:
        return self.teacher

    @property
    def has_large_versions(self) -> bool:
        return not self.train.lora_rank

    @property
    def adapter_settings(self) -> dict[str, str]:
        return {"lora_rank": str(self.train.lora_rank)}

    @property
    def is_shardable(self) -> bool:
        return True

    @model_validator(mode="before")
    @classmethod
    def _keep_the_policy_gradient_for_graders(cls, data: Any) -> Any:
        """Their rewards are plentiful and fresh, so a replay of old ones would only cost time."""
        if not isinstance(data, dict):
            return data
        rewards = data.get("rewards")
        train = data.get("train", {})
        has_graders = isinstance(rewards, dict) and (rewards.get("functions") or rewards.get("judges"))
        if has_graders and isinstance(train, dict):
            return data | {"train": {"algorithm": "reinforce"} | train}
        return data

    @field_validator("rope_scaling")
    @classmethod
    def _require_yarn(cls, given: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        """Dynamic kinds depend on what else is in a forward pass, so the trainer could not repeat them."""
        if given is None:
            return None
        scaling = {"rope_type" if key == "type" else key: value for key, value in given.items()}
        if scaling.get("rope_type") != "yarn":
            raise ValueError(f"rope_type must be 'yarn', not {scaling.get('rope_type')!r:.80}")
        factor = scaling.get("factor")
        if not isinstance(factor, int | float) or not 1 <= factor <= 1024:
            raise ValueError("factor must be a number from 1 to 1024")
        original = scaling.get("original_max_position_embeddings")
        if not isinstance(original, int) or not 2 <= original <= 2**24:
            raise ValueError("original_max_position_embeddings must be the model's context without scaling")
        return scaling | {"factor": float(factor)}

    @model_validator(mode="after")
    def _check_base_model_can_judge(self) -> Self:
        judge = self.rewards.next_message
        if judge and not judge.url and self.has_large_versions:
            raise ValueError(
                "rewards.next_message needs a judge's url and model where train.lora_rank is 0: "
                "with full weights, the base model is no longer in memory"
            )
        return self

    @model_validator(mode="after")
    def _check_room_for_extras(self) -> Self:
        if (extras := self.rewards.group_size - 1) > self.max_running:
            raise ValueError(f"rewards.group_size needs a max_running of at least {extras}")
        return self

    @model_validator(mode="after")
    def _check_room_for_two_versions(self) -> Self:
        if self.has_large_versions and (settings := self.release.side_by_side):
            raise ValueError(
                f"{settings[0]} needs two versions side by side, and an engine holds only one set of full "
                'weights: use LoRA, or release.off_policy and mode = "manual"'
            )
        return self
