"""The `train` table of a policy with candidates, whose lone steps teach a click model."""

from typing import Any, Literal

from pydantic import Field

from liveloop_core.config.spaces import SpaceConfig
from liveloop_core.config.train import ControlTrainConfig

NEEDS = 'train.algorithm = "clicks" needs candidates, and an observation_space with no picture'
# These describe a policy gradient, so whoever sets one gets that.
_GRADIENT_KEYS = ("loss", "strict_on_policy", "kl_penalty", "entropy_bonus")


class ClicksConfig(ControlTrainConfig):
    algorithm: Literal["clicks"] = "clicks"
    """Lone steps teach [a click model](shop.md). Steps of episodes are trained on as by `ppo`."""
    reject_kl: float = Field(0.5, gt=0)
    """An update of the click model is shortened until it moves no task further, for each place of a list."""


def is_a_shop(policy: dict[str, Any]) -> bool:
    """Whether `clicks` is the default for this table, which has not been checked yet."""
    train = policy.get("train", {})
    if not isinstance(train, dict) or any(train.get(key) for key in _GRADIENT_KEYS):
        return False
    try:
        observed = SpaceConfig.model_validate(policy.get("observation_space"))
    except ValueError:
        return False
    return bool(policy.get("candidates")) and not has_picture(observed)


def has_picture(space: SpaceConfig) -> bool:
    return space.type == "picture" or any(map(has_picture, [*space.spaces.values(), *space.parts]))
