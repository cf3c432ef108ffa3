"""The `train` table of a control policy that learns by soft actor-critic."""

from typing import Literal

from pydantic import Field

from liveloop_core.config.train import ControlTrainConfig

HIDDEN_SIZE = 128  # its default
NO_MEMORY = 'train.algorithm = "sac" trains on single steps, so its network can have no memory: use "mlp"'


class SacConfig(ControlTrainConfig):
    algorithm: Literal["sac"] = "sac"
    """[Soft actor-critic](sac.md), for continuous actions."""
    batch_size: int = Field(128, ge=2, le=65536)
    """New steps per update."""
    segment_length: int = Field(16, ge=1, le=4096)
    """An episode reaches the trainer in pieces of up to so many steps."""
    replay_ratio: float = Field(1.0, gt=0, le=64)
    """Gradient steps for each new step. A trainer that falls behind takes fewer."""
    discount: float = Field(0.99, ge=0, lt=1)
    """What a reward one step later is worth."""
    learning_rate: float = Field(1e-3, ge=0)
    """The actor's learning rate. At 0 the trainer only audits and reports."""
    critic_learning_rate: float = Field(1e-3, gt=0)
    """The learning rate of the Q networks."""
    target_kl: float = Field(5.0, gt=0)
    """An update that has moved any task further than this is shortened."""
    reject_kl: float = Field(10.0, gt=0)
    """An update is rejected if its KL on any task still passes this after it was shortened."""


_INHERITED_IN_USE = {"max_wait", "parity_kl", "deadline", "max_user_share", "seed"}
UNUSED_KEYS = sorted(SacConfig.model_fields.keys() - SacConfig.__annotations__.keys() - _INHERITED_IN_USE)
