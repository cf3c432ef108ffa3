"""Keys that the rest of a policy's table leaves without effect. A file that sets one is refused."""

import os
from collections.abc import Iterator
from functools import reduce
from typing import Any

from liveloop_core.config.diffusion import KEYS_OF_STEPS, DiffusionConfig, DiffusionTrainConfig
from liveloop_core.config.policies import LanguageConfig, PolicyConfig
from liveloop_core.config.sac import UNUSED_KEYS
from liveloop_core.config.train import DEFAULTS_BY_ALGORITHM, UpdateConfig

# Dotted keys with spaces between them, and what they need that this policy lacks.
Ignored = Iterator[tuple[str, str]]

_CRITIC_KEYS = "train.critic_learning_rate train.critic_epochs train.critic_check_every train.critic_holdout"
_SEVERAL_STEPS = "an update of several steps: raise train.passes or train.minibatches"


def ignored_keys(policy: PolicyConfig, is_stage: bool) -> list[str]:
    """A sentence for each. A key at its default asks for nothing, so what `check` prints reads back."""
    rules = [*_of_release(policy), *_of_family(policy, is_stage)]
    if policy.rewards.missing != "drop":
        rules.append(("rewards.settle", 'rewards.missing = "drop": with a number, all wait out the window'))
    if not policy.stage_names:  # a workflow's `train` is judged in its stages
        rules += _of_training(policy.train)
    found = {key: need for keys, need in rules for key in keys.split() if _is_changed(policy, key)}
    return [f"{key} has no effect: remove it, as it needs {need}" for key, need in found.items()]


def _is_changed(policy: PolicyConfig, key: str) -> bool:
    *tables, name = key.split(".")
    section: Any = reduce(getattr, tables, policy)
    if name not in section.model_fields_set:
        return False
    field = type(section).model_fields[name]
    default = getattr(type(section)(), name) if field.validate_default else field.default
    if isinstance(section, DiffusionTrainConfig):  # whose defaults depend on these two
        default = getattr(
            DiffusionTrainConfig(algorithm=section.algorithm, lora_rank=section.lora_rank), name
        )
    return bool(getattr(section, name) != default)


def _of_training(train: UpdateConfig) -> Ignored:
    algorithm = "ppo" if train.algorithm == "clicks" else train.algorithm  # which trains its episodes
    if algorithm == "sac":
        yield (
            " ".join(f"train.{key}" for key in UNUSED_KEYS),
            'a policy gradient, such as "ppo", and not "sac"',
        )
        return
    is_from_finished = isinstance(train, DiffusionTrainConfig) and train.learns_from_finished
    has_critic = algorithm in ("ppo", "vtrace")
    if not has_critic:
        yield _CRITIC_KEYS, 'a critic, which train.algorithm = "ppo" and "vtrace" have'
    if algorithm != "ppo":
        yield "train.gae_lambda", 'train.algorithm = "ppo"'
    if algorithm != "vtrace":
        yield "train.max_value_weight", 'train.algorithm = "vtrace"'
    if train.is_one_step:
        yield "train.task_kl train.checkpoint_interval", _SEVERAL_STEPS
        if not is_from_finished:
            yield "train.target_kl", _SEVERAL_STEPS
        if not has_critic:
            yield "train.momentum", _SEVERAL_STEPS
    if algorithm == "hindsight":
        keys = "train.discount train.kl_mask train.max_importance_weight train.segment_length"
        yield keys, "an algorithm that weighs rewards, and hindsight imitates whole episodes"
    if train.loss:  # which is given the table, and may read the rest
        return
    if algorithm not in ("ppo", "gspo", "flow_grpo"):
        yield "train.clip_range", "a loss that clips: that of ppo, gspo or flow_grpo"
    elif train.is_one_step and train.clip_range != DEFAULTS_BY_ALGORITHM.get(algorithm, {}).get("clip_range"):
        yield "train.clip_range", _SEVERAL_STEPS
    if not train.entropy_bonus:
        yield "train.entropy_cap", "a train.entropy_bonus above 0"


def _of_release(policy: PolicyConfig) -> Ignored:
    release = policy.release
    if release.mode != "canary":
        keys = "release.canary.share release.canary.margin release.canary.timeout release.canary.on_timeout"
        yield f"{keys} release.canary.guards", 'release.mode = "canary"'
    if not release.holdback.share:
        yield "release.holdback.margin release.holdback.period", "a release.holdback.share above 0"
    if release.evaluation and not release.evaluation.episodes:
        yield "release.evaluation.max_steps", "release.evaluation.episodes"
    if not policy.forgets_versions:
        yield "release.remember", "a language or a control policy: others keep every manifest"


def _of_family(policy: PolicyConfig, is_stage: bool) -> Ignored:
    if isinstance(policy, LanguageConfig | DiffusionConfig) and os.path.isdir(policy.model):
        yield "revision", "a model from the hub, and this one is a folder"
    if isinstance(policy, LanguageConfig):
        if policy.engine == "transformers":
            yield "vllm", 'engine = "vllm"'
        if policy.train.lora_rank:
            yield "swap", "full weights, with train.lora_rank = 0: an adapter is added with no pause"
        if not policy.explore.share:
            yield "explore.temperature", "an explore.share above 0"
    if isinstance(policy, DiffusionConfig):
        yield "train.correction_weight", "corrections, which are text"
        if policy.train.learns_from_finished:
            keys = " ".join(f"{table}.{key}" for table, own in KEYS_OF_STEPS.items() for key in own)
            yield keys, 'stochastic steps, which train.algorithm = "flow_grpo" takes'
        else:
            yield "train.replay", 'train.algorithm = "nft" or "dpo"'
        if not (policy.explore.share or is_stage):  # a workflow explores its stages by a share of its own
            yield "explore.rule explore.noise explore.window", "an explore.share above 0"
