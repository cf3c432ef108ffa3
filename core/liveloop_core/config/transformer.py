"""The tables of a Decision Transformer: its network, and how it is trained."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from liveloop_core.config.policies import POLICY_NAME
from liveloop_core.config.section import Section
from liveloop_core.config.train import ControlTrainConfig

MAX_WINDOWS = 65_536  # in one update


class TransformerConfig(Section):
    """All but the dropouts are part of version 0, so they cannot change once a policy has been served."""

    context: int = Field(4, ge=1, le=256)
    """The steps that an action depends on, its own included."""
    heads: int = Field(2, ge=1, le=64)
    """The number of attention heads. It must divide `hidden_size`."""
    max_episode_length: int = Field(1000, ge=1, le=65_536)
    """The number of timesteps that have an embedding. Later steps share the last one."""
    embedding_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the token embeddings, in training."""
    residual_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on what each layer adds to the residual stream."""
    attention_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the attention weights."""
    return_scale: float | None = Field(None, ge=1e-6, le=1e12)
    """Returns-to-go are divided by this. Unset: they are normalised as observations are."""
    predict_observations: bool = False
    """Add a head that is trained to predict the next observation."""
    predict_returns: bool = False
    """Add a head that is trained to predict the next return-to-go."""

    def describe(self) -> list[object]:
        """All that stored weights depend on."""
        sizes = [self.context, self.heads, self.max_episode_length, self.return_scale]
        return [*sizes, self.predict_observations, self.predict_returns]


class OfflineConfig(Section):
    policy: str | None = Field(None, pattern=f"^{POLICY_NAME}$")
    """A control policy in the same Redis, whose logged episodes are trained on first."""
    minari: str | None = Field(None, min_length=1, max_length=4096)
    """In place of `policy`, the folder of a Minari dataset. A relative one is looked for beside the
    config."""
    updates: int = Field(60, ge=1, le=1_000_000)
    """How many updates come before the policy's own traffic."""
    min_episodes: int = Field(1, ge=1)
    """The trainer waits until the source has this many episodes."""

    @property
    def source(self) -> str:
        """As messages name it, and a version's stored progress."""
        return f"the policy {self.policy}" if self.policy else f"the dataset {self.minari}"

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.policy) == bool(self.minari):
            raise ValueError("give either policy or minari")
        return self


class HindsightConfig(ControlTrainConfig):
    algorithm: Literal["hindsight"] = "hindsight"
    """The Decision Transformer's algorithm."""
    batch_size: int = Field(1024, ge=2, le=65536)
    """Steps of new episodes per update."""
    learning_rate: float = Field(4e-3, ge=0)
    """Adam's learning rate. At 0 the trainer only audits and reports."""
    passes: int = Field(1, ge=1, le=32)
    """Passes over the windows of an update."""
    minibatches: int = Field(32, ge=1, le=64)
    """Optimiser steps in a pass."""
    windows: int = Field(64, ge=1, le=4096)
    """Windows in each optimiser step. A window is up to `context` steps of an episode in the replay
    buffer."""
    replay_steps: int = Field(100_000, ge=1, le=10_000_000)
    """The steps that the replay buffer holds, up to 1 GiB. The buffer is stored with every version."""
    target_kl: float = Field(0.5, gt=0)
    """An update takes no further step once its KL, averaged over the tasks, passes 1.5 times this."""
    task_kl: float = Field(1.5, gt=0)
    """An update takes no further step once any one task's KL passes this."""
    reject_kl: float = Field(5.0, gt=0)
    """An update is rejected if its KL on any task passes this."""
    offline: OfflineConfig | None = None
    """Episodes to learn from before the policy's own."""

    def beside(self, folder: Path) -> Self:
        if not (self.offline and self.offline.minari):
            return self
        dataset = os.path.abspath(folder / os.path.expanduser(self.offline.minari))
        return self.model_copy(update={"offline": self.offline.model_copy(update={"minari": dataset})})

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if self.windows * self.minibatches > MAX_WINDOWS:
            raise ValueError(f"windows times minibatches must be at most {MAX_WINDOWS}")
        if self.strict_on_policy or self.kl_penalty or self.entropy_bonus or self.loss:
            raise ValueError("hindsight takes no strict_on_policy, kl_penalty, entropy_bonus or loss")
        return self
