"""Estimators and losses: pure tensor functions, shared by every family."""

from dataclasses import dataclass
from typing import Literal

from liveloop_trainer.algorithms import losses


@dataclass(frozen=True)
class Algorithm:
    estimator: Literal["batch", "group", "gae", "vtrace"]
    loss: losses.LossFunction
    weighs_answers_alike: bool = False  # rather than actions

    @property
    def has_critic(self) -> bool:
        return self.estimator in ("gae", "vtrace")


# `grpo` and `cispo` differ only in the config's defaults: one step on a batch, or several.
_GROUP_CISPO = Algorithm("group", losses.cispo)

ALGORITHMS = {
    "auto": Algorithm("batch", losses.cispo),  # for what is not fitted by a likelihood
    "reinforce": Algorithm("batch", losses.cispo),
    "grpo": _GROUP_CISPO,
    "cispo": _GROUP_CISPO,
    "gspo": Algorithm("group", losses.gspo, weighs_answers_alike=True),
    "ppo": Algorithm("gae", losses.clipped_surrogate),
    "clicks": Algorithm(
        "gae", losses.clipped_surrogate
    ),  # for episodes; lone steps have an update of their own
    "vtrace": Algorithm("vtrace", losses.corrected_gradient),
    "flow_grpo": Algorithm("group", losses.clipped_surrogate),
    # Finished pictures have an update of their own. These are for any that were served with stochastic steps.
    "nft": Algorithm("group", losses.clipped_surrogate),
    "dpo": Algorithm("group", losses.clipped_surrogate),
    "hindsight": Algorithm("batch", losses.cispo),  # it has only imitated rows, which use neither
}
