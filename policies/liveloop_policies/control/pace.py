"""What a control policy's updates take from its history: a warm-up, a rate and a bound on rewards."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import torch

from liveloop_core.config import UpdateConfig
from liveloop_policies.weights import Tensors

_PREFIX = "pace/"
_WARM_UP_HORIZONS = 50
_MOST_WARM_UP = 20_000  # steps
# Adam's first steps move every weight by the whole rate, which is far too much for a wide or a sure network.
_FIRST_SHARE = 1 / 32
# What an update has done shows only when its episodes end, which may be many updates later.
_FIRST_KL_SHARE = 1 / 16
_KL_DOUBLING = 25_000  # steps
_LEAST_SHARE = 1 / 1024
_REWARD_GROWTH = 100
_EARLIER_DISCOUNT = 0.98


@dataclass(frozen=True)
class Pace:
    discount: float  # that the critic was fitted for
    warm_up: float = 0.0  # steps of episodes from which only the critic is still to learn
    rate_share: float = 1.0  # of train.learning_rate
    largest_reward: float = 0.0  # in size, as it was counted
    kl_share: float = 1.0  # of the usual aim, for updates on episodes

    @classmethod
    def of_trained_actor(cls, config: UpdateConfig) -> Self:
        """It has something to lose, and a new critic's errors would pass for advantages."""
        horizon = 1 / (1 - config.discount) if config.discount < 1 else math.inf
        warm_up = min(_MOST_WARM_UP, round(_WARM_UP_HORIZONS * horizon))
        return cls(config.discount, warm_up, _FIRST_SHARE, kl_share=_FIRST_KL_SHARE)

    @classmethod
    def from_state(cls, state: Tensors) -> Self | None:
        keys = {field.name: _PREFIX + field.name for field in fields(cls)}
        if keys["discount"] not in state:
            # Adam's state with no pace is from a release that stored none.
            return cls(_EARLIER_DISCOUNT) if "output.weight:step" in state else None
        return cls(**{name: state[key].item() for name, key in keys.items() if key in state})

    def state(self) -> Tensors:
        return {_PREFIX + name: torch.tensor(own, dtype=torch.float64) for name, own in asdict(self).items()}

    @property
    def reward_bound(self) -> float:
        """One wild reward would be bootstrapped from for long. A real one is whole after a few have come."""
        return _REWARD_GROWTH * self.largest_reward or math.inf

    def after_rewards(self, rewards: torch.Tensor) -> Self:
        """Those of a batch's steps of episodes."""
        largest = max(self.largest_reward, rewards.abs().max().item())
        warm_up = max(0.0, self.warm_up - len(rewards))
        kl_share = (
            self.kl_share if self.warm_up else min(1.0, self.kl_share * 2 ** (len(rewards) / _KL_DOUBLING))
        )
        return replace(self, warm_up=warm_up, largest_reward=largest, kl_share=kl_share)

    def after_steps(self, report: Mapping[str, Any], config: UpdateConfig, in_episodes: bool) -> Self:
        """The rate follows the KL, so that an update takes most of its steps and still moves."""
        kl = report.get("kl")
        if kl is None or not report["learning_rate"]:
            return self
        # A small batch has a lower rate, and is meant to move less.
        fullness = report["learning_rate"] / (config.learning_rate * self.rate_share)
        kl_share = self.kl_share if in_episodes else 1.0
        aim = kl_share * config.target_kl * fullness**2 / 2
        is_cut_short = (
            report["stop_reason"].endswith("_kl") and 2 * report["passes_completed"] < config.passes
        )
        if not kl <= config.reject_kl:
            factor = 1 / 4
        elif is_cut_short:
            factor = 1 / 1.5
        else:
            least = 1.0 if kl_share == 1 else 0.5
            factor = min(2.0, max(least, math.sqrt(aim / max(kl, 1e-12))))
        return replace(self, rate_share=min(1.0, max(_LEAST_SHARE, self.rate_share * factor)))
