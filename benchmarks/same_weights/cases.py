"""The policies that are compared, each with its traffic."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.same_weights import traffic
from benchmarks.same_weights.traffic import Json, Round
from tests.diffusion import pipelines
from tests.tiny_models import build_tiny_model

UPDATES = 5

_WHOLE_BATCHES = {"max_wait": "1h"}
_SEVERAL_STEPS = {"passes": 2, "minibatches": 2, "momentum": 0.5}
_DISCRETE = {"type": "discrete", "n": 3}
_BOX = {"type": "box", "shape": [2], "low": -1, "high": 1}


@dataclass(frozen=True)
class Case:
    name: str
    table: Json  # its policy's config
    play: Callable[[Round], None]
    stages: dict[str, Json] = field(default_factory=dict)  # a workflow's, which are what is trained
    teacher: dict[str, Json] = field(default_factory=dict)  # the policy whose log is trained on offline
    logs_values: bool = True  # vLLM does not
    changes_a_reward: bool = False  # on one side, so the weights must differ

    @property
    def tables(self) -> dict[str, Json]:
        return {self.name: self.table} | self.stages | self.teacher

    @property
    def runs_last(self) -> bool:
        """While a trainer reads a base model, torch's default dtype is that model's, on every thread."""
        return self.table.get("dtype") == "bfloat16"

    @property
    def trained(self) -> list[str]:
        return list(self.stages) or [self.name]


def make_cases(folder: Path, ranks: int) -> list[Case]:
    """And the tiny models that they name. Control policies are never divided among ranks."""
    language = _language(build_tiny_model(folder / "llama"))
    diffusion = _diffusion(pipelines.build("flux", folder / "flux"), pipelines.build("wan", folder / "wan"))
    return [*(_control() if ranks == 1 else []), *language, *diffusion]


def _language(model: Path) -> list[Case]:
    def table(algorithm: str, dtype: str = "float32", **train: object) -> Json:
        usual = {"algorithm": algorithm, "batch_size": traffic.ANSWERS, "lora_rank": 2, "learning_rate": 1e-3}
        policy = {"kind": "language", "model": str(model), "device": "cpu", "dtype": dtype}
        return policy | {"cache_tokens": 4096, "train": _WHOLE_BATCHES | usual | train}

    critic = {"critic_epochs": 20, "critic_check_every": 5, "critic_holdout": 3, "discount": 0.9}
    full = {"lora_rank": 0, "learning_rate": 1e-4}
    preference = {"correction_loss": "preference", "correction_weight": 2}
    return [
        Case("reinforce", table("reinforce"), traffic.single_answers),
        Case("reinforce-users", table("reinforce", kl_penalty=0.1), traffic.dominant_user),
        Case("reinforce-stale", table("reinforce", kl_mask=1e-6), traffic.old_answers),
        Case("reinforce-edits", table("reinforce"), traffic.corrections),
        Case("reinforce-full-bfloat16", table("reinforce", "bfloat16", **full), traffic.dominant_user),
        Case("reinforce-shortened", table("reinforce", reject_kl=2e-5), traffic.single_answers),
        Case("reinforce-strict", table("reinforce", strict_on_policy=True), traffic.mishaps),
        Case("grpo-turns", table("grpo", discount=0.9), traffic.conversations),
        Case("grpo-users", table("grpo"), traffic.dominant_user),
        Case("grpo-options", table("grpo", kl_penalty=0.1), traffic.options),
        Case("ppo-turns", table("ppo", **critic), traffic.conversations),
        Case("ppo-no-values", table("ppo", **critic), traffic.conversations, logs_values=False),
        Case("ppo-preferences", table("ppo", **critic, **preference), traffic.corrections),
        Case("vtrace-turns", table("vtrace", **critic), traffic.conversations),
        Case("vtrace-mishaps", table("vtrace", kl_mask=1e-7, **critic), traffic.mishaps),
        Case("cispo-full", table("cispo", **full, **_SEVERAL_STEPS), traffic.groups),
        Case("gspo-stale", table("gspo", kl_mask=1e-6, target_kl=2e-5), traffic.old_answers),
        Case("changed-reward", table("reinforce"), traffic.single_answers, changes_a_reward=True),
    ]


def _control() -> list[Case]:
    steps = sum(traffic.EPISODE_LENGTHS)

    def table(network: str, actions: Json, **train: object) -> Json:
        usual = {
            "batch_size": steps + traffic.LONE_STEPS,
            "passes": 2,
            "minibatches": 4,
        }
        spaces = {"observation_space": {"type": "box", "shape": [3]}, "action_space": actions}
        policy = {"kind": "control", "network": network, "hidden_size": 8, "capture": {"retention": "1h"}}
        return policy | spaces | {"train": _WHOLE_BATCHES | usual | train}

    def imitator(actions: Json, **train: object) -> Json:
        transformer = {"max_episode_length": 16, "residual_dropout": 0.1, "predict_observations": True}
        return table("decision_transformer", actions, windows=8, **train) | {"transformer": transformer}

    short = {"segment_length": 4}
    discrete = partial(traffic.episodes_and_lone_steps, overrides=0)
    box = partial(traffic.episodes_and_lone_steps, overrides=[0.5, -0.5])
    offline = {"policy": "teacher", "updates": UPDATES, "min_episodes": len(traffic.EPISODE_LENGTHS)}
    teacher = {"teacher": table("mlp", _BOX, batch_size=4096)}
    return [
        Case("hindsight-offline", imitator(_BOX, offline=offline), traffic.episodes, teacher=teacher),
        Case("hindsight-online", imitator(_DISCRETE), partial(discrete, target_return=4)),
        Case("ppo-mlp-discrete", table("mlp", _DISCRETE, algorithm="ppo", **short), discrete),
        Case("ppo-lstm-box", table("lstm", _BOX, algorithm="ppo", entropy_bonus=0.01, **short), box),
        Case("ppo-critic-only", table("mlp", _BOX, batch_size=steps, **short), traffic.sometimes_endless),
        Case("vtrace-mlp-box", table("mlp", _BOX, algorithm="vtrace", **short), box),
        Case("vtrace-gru-discrete", table("gru", _DISCRETE, algorithm="vtrace", **short), discrete),
    ]


def _diffusion(flux: Path, wan: Path) -> list[Case]:
    usual = _WHOLE_BATCHES | {"batch_size": traffic.PICTURES, "lora_rank": 2, "learning_rate": 1e-3}
    usual |= {"micro_batch_steps": 3}

    def table(model: Path, **train: object) -> Json:
        return dict(pipelines.table(model, device="cpu", explore={"window": [0, 2]}, train=usual | train))

    stages = {"still": table(flux), "motion": table(wan)}
    workflow = {"kind": "workflow", "stages": list(stages), "train": usual}
    full = {"lora_rank": 0, "learning_rate": 1e-4}
    return [
        Case("image-flow_grpo-steps", table(flux, kl_penalty=0.1, **_SEVERAL_STEPS), traffic.pictures),
        Case("image-grpo", table(flux, algorithm="grpo", kl_penalty=0.1), traffic.one_group_of_pictures),
        Case(
            "image-reinforce-full", table(flux, algorithm="reinforce", **full), traffic.one_group_of_pictures
        ),
        Case("image-reinforce", table(flux, algorithm="reinforce"), traffic.pictures),
        Case("workflow", workflow, traffic.videos, stages=stages),
    ]
