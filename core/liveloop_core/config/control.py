"""The tables of a control policy."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from liveloop_core.config.clicks import NEEDS, ClicksConfig, has_picture, is_a_shop
from liveloop_core.config.policies import CaptureConfig, PolicyConfig, Segmentation
from liveloop_core.config.sac import HIDDEN_SIZE, NO_MEMORY, SacConfig
from liveloop_core.config.section import Duration
from liveloop_core.config.spaces import CandidatesConfig, SpaceConfig
from liveloop_core.config.train import ControlTrainConfig
from liveloop_core.config.transformer import HindsightConfig, TransformerConfig
from liveloop_core.datasets import Dataset, Observations
from liveloop_core.user_code import require_function_name, resolve_beside

_BUILT_IN_NETWORKS = ("mlp", "lstm", "gru", "decision_transformer")


class ControlCaptureConfig(CaptureConfig):
    retention: Duration = Field(120.0, gt=0)
    """How long a step can be looked up. It is short, as a simulator logs thousands a second."""


class ControlConfig(PolicyConfig):
    kind: Literal["control"]
    """The model family."""
    env: str | None = Field(None, min_length=1)
    """A Gymnasium id, read only for its spaces."""
    observation_space: SpaceConfig | None = None
    """This space replaces the one that `env` has."""
    action_space: SpaceConfig | None = None
    """This space replaces the one that `env` has."""
    critic_observation_space: SpaceConfig | None = None
    """What the critic reads in place of the observation. It may hold what the actor must not see."""
    candidates: CandidatesConfig | None = None
    """In place of an action space: each step describes some candidates, and the action is one's index."""
    network: str = Field("mlp", max_length=4096)
    """`mlp`, `lstm`, `gru` or `decision_transformer`. Or [an actor of your own](own-network.md):
    `file.py:Class`, with a relative file looked for beside the config, or `module:Class`."""
    weights: str | None = Field(None, min_length=1, max_length=4096)
    """A safetensors file with the actor's tensors, which are then version 0. A relative one is looked for
    beside the config. Unset: version 0 is drawn from `train.seed`."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto` is a CUDA card, if there is one, for pictures or an actor of a million weights, else the CPU."""
    hidden_size: int = Field(64, ge=1, le=4096)
    """The width of every layer, by default 128 for `sac`. Beside an actor of your own, this and `layers` are
    the critic's."""
    layers: int = Field(2, ge=1, le=16)
    """Hidden layers. A recurrent cell comes after the first."""
    max_queue: int = Field(65_536, ge=1)
    """Steps that may wait for an action. Further requests get a 429."""
    transformer: TransformerConfig = TransformerConfig()
    capture: ControlCaptureConfig = ControlCaptureConfig()
    train: HindsightConfig | SacConfig | ClicksConfig | ControlTrainConfig = ControlTrainConfig()

    _first_spaces: str = PrivateAttr("")

    @property
    def first_spaces(self) -> str:
        """JSON: those of its version 0, as the store has them. Empty: they are today's."""
        return self._first_spaces

    def begun_with(self, spaces: str) -> Self:
        continued = self.model_copy()
        continued._first_spaces = spaces
        return continued

    @property
    def dataset_type(self) -> type[Dataset]:
        return Observations

    @property
    def segmentation(self) -> Segmentation:
        return Segmentation(self.train.segment_length, whole_episodes=self.train.algorithm == "hindsight")

    @property
    def has_own_network(self) -> bool:
        return self.network not in _BUILT_IN_NETWORKS

    def beside(self, folder: Path) -> Self:
        """With relative files looked for in this folder."""
        weights = self.weights and os.path.abspath(folder / os.path.expanduser(self.weights))
        return self.model_copy(update={"network": resolve_beside(self.network, folder), "weights": weights})

    @field_validator("network")
    @classmethod
    def _names_a_network(cls, network: str) -> str:
        try:
            return network if network in _BUILT_IN_NETWORKS else require_function_name(network)
        except ValueError:
            names = ", ".join(map(repr, _BUILT_IN_NETWORKS))
            raise ValueError(f'must be {names} or "file.py:Class", not {network!r:.200}') from None

    @field_validator("train", mode="before")
    @classmethod
    def _take_the_algorithms_keys(cls, table: Any) -> Any:
        algorithm = str(table.get("algorithm")) if isinstance(table, dict) else ""
        tables: dict[str, type[ControlTrainConfig]] = {
            "hindsight": HindsightConfig,
            "sac": SacConfig,
            "clicks": ClicksConfig,
        }
        return tables.get(algorithm, ControlTrainConfig).model_validate(table)

    @model_validator(mode="before")
    @classmethod
    def _widen_for_sac(cls, data: Any) -> Any:
        train = data.get("train") if isinstance(data, dict) else None
        is_sac = isinstance(train, dict) and train.get("algorithm") == "sac"
        return {"hidden_size": HIDDEN_SIZE} | data if is_sac else data

    @model_validator(mode="before")
    @classmethod
    def _choose_the_networks_algorithm(cls, data: Any) -> Any:
        is_transformer = isinstance(data, dict) and data.get("network") == "decision_transformer"
        if is_transformer and isinstance(train := data.get("train", {}), dict):
            return data | {"train": {"algorithm": "hindsight"} | train}
        if isinstance(data, dict) and is_a_shop(data):
            return data | {"train": {"algorithm": "clicks"} | data.get("train", {})}
        return data

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if not self.env and not (self.observation_space and (self.action_space or self.candidates)):
            raise ValueError("give env, or observation_space with action_space or candidates")
        if self.action_space and self.candidates:
            raise ValueError("give action_space or candidates, not both")
        if (self.network == "decision_transformer") != (self.train.algorithm == "hindsight"):
            raise ValueError('network = "decision_transformer" and train.algorithm = "hindsight" go together')
        if self.has_own_network and self.candidates:
            raise ValueError("a network of your own takes an action_space, and no candidates")
        if self.rewards.functions or self.rewards.judges:
            raise ValueError("reward functions and judges read text, which a control policy has none of")
        return self

    @model_validator(mode="after")
    def _check_clicks(self) -> Self:
        can_fit = self.candidates and self.observation_space and not has_picture(self.observation_space)
        if self.train.algorithm == "clicks" and not can_fit:
            raise ValueError(NEEDS)
        return self

    @model_validator(mode="after")
    def _check_sac(self) -> Self:
        if self.train.algorithm == "sac" and self.network in ("lstm", "gru"):
            raise ValueError(NO_MEMORY)
        if self.train.algorithm == "sac" and not self.archive.retention:
            raise ValueError('train.algorithm = "sac" trains on the archive: set archive.retention above 0')
        return self

    @model_validator(mode="after")
    def _check_transformer(self) -> Self:
        if self.network != "decision_transformer":
            if self.transformer != TransformerConfig():
                raise ValueError('the table transformer needs network = "decision_transformer"')
        elif self.candidates or self.critic_observation_space:
            raise ValueError("a decision_transformer takes no candidates, and has no critic to observe more")
        elif self.hidden_size % self.transformer.heads:
            raise ValueError("transformer.heads must divide hidden_size")
        return self
