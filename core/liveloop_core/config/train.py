"""The `train` table."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from liveloop_core.config.section import Duration, Section
from liveloop_core.user_code import require_function_name, resolve_beside

_SEVERAL_STEPS = {"passes": 2, "minibatches": 4}
DEFAULTS_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    "ppo": _SEVERAL_STEPS,
    "cispo": _SEVERAL_STEPS,
    "gspo": _SEVERAL_STEPS | {"clip_range": 0.02},
}


class UpdateConfig(Section):
    """What every family has, with the defaults for language."""

    algorithm: str
    loss: str | None = Field(None, max_length=4096)
    """[A loss of your own](losses.md), in place of the algorithm's: `file.py:function`, with a relative file
    looked for beside the config, or `module:function`."""
    batch_size: int = Field(32, ge=2, le=65536)
    """Rewarded answers per update."""
    max_wait: Duration = 60.0
    """After this long a smaller batch is trained on, in fewer or shorter steps."""
    learning_rate: float = Field(1e-4, ge=0)
    """Adam's learning rate. The default is a tenth of this with `lora_rank = 0`, and a quarter for `ppo`,
    `cispo` and `gspo`. At 0 the trainer only audits and reports."""
    passes: int = Field(1, ge=1, le=32)
    """Passes over each batch. The default is 2 for `ppo`, `cispo` and `gspo`."""
    minibatches: int = Field(1, ge=1, le=64)
    """Optimiser steps in a pass. The default is 4 for `ppo`, `cispo` and `gspo`."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """Adam's momentum between the steps of one update. None is carried into the next update."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Gradients are clipped to this norm."""
    clip_range: float = Field(0.2, gt=0, lt=1)
    """How far a probability ratio may be from 1 before `ppo` or `gspo` clips it. The default for `gspo` is
    0.02."""
    discount: float = Field(1.0, ge=0, le=1)
    """How much of a result reaches an unrated turn, for each turn that lies between them."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """In `ppo`: from 0, where a turn is judged by the critic's next value, to 1, by the rewards alone."""
    max_importance_weight: float = Field(2.0, ge=1)
    """The cap on an importance weight in the policy's gradient."""
    max_value_weight: float = Field(1.0, ge=1)
    """In `vtrace`: the cap on an importance weight in the critic's targets."""
    kl_mask: float = Field(0.5, gt=0)
    """An answer whose mean KL per token from its behaviour policy passes this is dropped as `stale`."""
    strict_on_policy: bool = False
    """Reject a batch that has answers from any version but the one being trained, rather than correct for
    their age."""
    kl_penalty: float = Field(0.0, ge=0)
    """The weight of the KL to the base model. It costs one more forward pass."""
    entropy_bonus: float = Field(0.05, ge=0)
    """The weight of the bonus that keeps sampling from collapsing."""
    entropy_cap: float = Field(0.7, ge=0)
    """A token earns the bonus only while its entropy, in nats, is below this."""
    correction_loss: Literal["supervised", "preference"] = "supervised"
    """Whether a user's edit is imitated, or preferred to the answer that it replaced."""
    correction_weight: float = Field(1.0, gt=0)
    """The weight of a user's edit in the loss. A rewarded answer has weight 1."""
    target_kl: float = Field(0.02, gt=0)
    """An update takes no further step once its KL, averaged over the tasks, passes 1.5 times this."""
    task_kl: float = Field(0.06, gt=0)
    """An update takes no further step once any one task's KL passes this."""
    reject_kl: float = Field(0.15, gt=0)
    """An update is rejected if its KL on any task passes this."""
    parity_kl: float | None = Field(None, gt=0)
    """No batch is trained on while, in any task, the server and the trainer differ by more than this in KL.
    Unset: 1e-4 in float32, 0.01 in half precision, where the KL is first scaled to a temperature of 1.
    A larger one, as a quantised engine needs, also loosens the probes."""
    deadline: Duration = Field(1800.0, gt=0)
    """After this long an update ends with the steps that it has taken."""
    checkpoint_interval: Duration = 60.0
    """How often an update of several steps is saved, so that a restart goes on where it stopped."""
    critic_learning_rate: float = Field(3e-4, gt=0)
    """The learning rate of the critic, in `ppo` and `vtrace`."""
    critic_epochs: int = Field(200, ge=1, le=10_000)
    """The most epochs that the critic is trained for in one update."""
    critic_check_every: int = Field(25, ge=1)
    """Epochs between two checks of the critic on held-out episodes."""
    critic_holdout: int = Field(5, ge=2)
    """One in this many episodes of each task is held out."""
    max_user_share: float = Field(0.25, gt=0, le=1)
    """The largest share of a batch that [one user or one request](training.md#one-users-weight) may have. At
    1 nobody is limited, within a batch or across batches."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the first weights of the adapter and the critic, and the shuffles."""

    @property
    def is_one_step(self) -> bool:
        return self.passes == self.minibatches == 1

    @property
    def trains_whole_model(self) -> bool:
        """A pretrained one's own weights, and not an adapter or a small network."""
        return False

    @property
    def fits_thumbs(self) -> bool:
        """Whether thumbs on sampled answers go to the likelihood, and not to the policy gradient."""
        return False

    @property
    def replays(self) -> float:
        return 0.0

    @property
    def counts_steps(self) -> bool:
        """Whether `batch_size` is in steps, and not in answers."""
        return False

    @field_validator("loss")
    @classmethod
    def _names_a_function(cls, loss: str | None) -> str | None:
        return None if loss is None else require_function_name(loss)

    def beside(self, folder: Path) -> Self:
        """With relative files looked for in this folder."""
        return self.model_copy(update={"loss": resolve_beside(self.loss, folder)}) if self.loss else self

    def fingerprint(self) -> str:
        """The settings that an interrupted update must find unchanged, if it is to go on."""
        return self.model_dump_json(exclude=self._not_in_fingerprint())

    def _not_in_fingerprint(self) -> set[str]:
        # A key that a release adds must not change it at its default, or an upgrade would cost an update.
        later = {"max_user_share", "loss"}
        at_default = {key for key in later if getattr(self, key) == UpdateConfig.model_fields[key].default}
        return {"deadline", "checkpoint_interval"} | at_default


class TrainConfig(UpdateConfig):
    algorithm: Literal["auto", "reinforce", "grpo", "ppo", "vtrace", "cispo", "gspo"] = "auto"
    """See [training](training.md#algorithms). `auto` fits thumbs by their [likelihood](replay.md), and is
    `reinforce` for other rewards. The default is `reinforce` where there are reward functions or judges."""
    replay: float = Field(4.0, ge=0, le=64)
    """The most times that an example is [replayed](replay.md), on average. 0 turns it off."""
    lora_rank: int = Field(16, ge=0, le=512)
    """The rank of the adapter on every linear layer; its alpha is twice this. 0 trains all weights."""
    micro_batch_tokens: int = Field(2048, ge=1)
    """Tokens per forward pass, a shared prefix counted once. A longer sequence goes alone, with the earlier
    turns that it contains. On a GPU [the plan](memory.md) may change the default, and it is halved when
    memory runs out."""
    gradient_checkpointing: bool | None = None
    """Compute a block's activations again for the backward pass, in place of keeping them. Unset: on a GPU,
    unless [the plan](memory.md) finds room to spare."""

    @property
    def trains_whole_model(self) -> bool:
        return not self.lora_rank

    @property
    def fits_thumbs(self) -> bool:
        # These keys describe a policy gradient, so whoever sets one gets that.
        has_gradient_keys = self.loss or self.strict_on_policy or self.kl_penalty or self.discount < 1
        return self.algorithm == "auto" and self.is_one_step and not has_gradient_keys

    @property
    def replays(self) -> float:
        return self.replay

    def fingerprint(self) -> str:
        """Only a policy gradient is saved in mid-update, and `auto`'s is that of `reinforce`."""
        if self.algorithm == "auto":
            return self.model_copy(update={"algorithm": "reinforce"}).fingerprint()
        return super().fingerprint()

    def _not_in_fingerprint(self) -> set[str]:
        return super()._not_in_fingerprint() | {"gradient_checkpointing", "replay"}

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_depends_on_other_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        defaults = DEFAULTS_BY_ALGORITHM.get(str(data.get("algorithm")), {})
        rate = (1e-5 if data.get("lora_rank") == 0 else 1e-4) / defaults.get("minibatches", 1)
        return {"learning_rate": rate} | defaults | data


class ControlTrainConfig(UpdateConfig):
    algorithm: Literal["ppo", "vtrace", "sac", "clicks", "hindsight"] = "ppo"
    """[`sac`](sac.md) needs the fewest steps, for continuous actions. [`clicks`](shop.md) is the default with
    `candidates`, and `hindsight` is the Decision Transformer's."""
    batch_size: int = Field(1024, ge=2, le=65536)
    """Steps per update."""
    max_wait: Duration = 10.0
    """After this long a smaller batch is trained on, at a rate scaled down to its size."""
    learning_rate: float = Field(1e-3, ge=0)
    """Adam's highest learning rate. It is [lowered](control-training.md#the-rate) while updates move the
    policy too far. At 0 the trainer only audits and reports."""
    passes: int = Field(8, ge=1, le=32)
    """Passes over each batch."""
    minibatches: int = Field(4, ge=1, le=64)
    """Optimiser steps in a pass. A minibatch holds whole segments."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """Adam's momentum between the steps of one update. None is carried into the next update."""
    segment_length: int = Field(32, ge=1, le=4096)
    """An episode is trained on in pieces of up to so many steps. Backpropagation reaches no further."""
    discount: float = Field(0.995, ge=0, le=1)
    """What a reward one step later is worth. The default looks about 200 steps ahead."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """In `ppo`: from 0, where a step is judged by the critic's next value, to 1, by the rewards alone."""
    kl_mask: float = Field(0.5, gt=0)
    """A segment whose mean KL per step from its behaviour policy passes this is dropped as `stale`."""
    entropy_bonus: float = Field(0.0, ge=0)
    """The weight of a bonus that keeps the policy exploring."""
    entropy_cap: float = Field(1e6, ge=0)
    """A step earns the bonus only while its entropy, in nats, is below this."""
    target_kl: float = Field(0.03, gt=0)
    """An update takes no further step once its KL, averaged over the tasks, passes 1.5 times this."""
    critic_learning_rate: float = Field(5e-3, gt=0)
    """The critic's learning rate."""
    critic_epochs: int = Field(50, ge=1, le=10_000)
    """The most steps that the critic is fitted for in one update, each on up to 512 steps of the batch."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds version 0 and the shuffles, so it cannot change once a policy has been served."""
    correction_loss: Literal["supervised"] = Field("supervised", exclude=True)
    correction_weight: float = Field(1.0, ge=1, le=1, exclude=True)

    @property
    def counts_steps(self) -> bool:
        return True
