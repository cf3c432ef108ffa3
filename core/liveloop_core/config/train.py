"""The `train` table."""

from typing import Any, Literal

from pydantic import Field, model_validator

from liveloop_core.config.section import Duration, Section


class TrainConfig(Section):
    algorithm: Literal["reinforce", "grpo"] = "reinforce"
    """What an answer is compared with: its batch, or its group where it has one."""
    batch_size: int = Field(32, ge=2, le=65536)
    """Rewarded answers per update."""
    max_wait: Duration = 60.0
    """After this long a smaller batch is trained on, at a rate scaled down to its size."""
    learning_rate: float = Field(1e-4, ge=0)
    """For Adam; with `lora_rank = 0` the default is 1e-5. At 0 the trainer only audits and reports."""
    lora_rank: int = Field(16, ge=0, le=512)
    """The rank of the adapter on every linear layer; its alpha is twice this. 0 trains all weights."""
    micro_batch_tokens: int = Field(2048, ge=1)
    """Tokens per forward pass, a shared prefix counted once. A longer sequence goes alone."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Gradients are clipped to this norm."""
    max_importance_weight: float = Field(2.0, ge=1)
    """The cap on a token's importance weight."""
    kl_mask: float = Field(0.5, gt=0)
    """An answer whose mean KL per token from its behaviour policy passes this is dropped as `stale`."""
    kl_penalty: float = Field(0.0, ge=0)
    """The weight of the KL to the base model. It costs one more forward pass."""
    entropy_bonus: float = Field(0.05, ge=0)
    """The weight of the bonus that keeps sampling from collapsing."""
    entropy_cap: float = Field(0.7, ge=0)
    """A token earns the bonus only while its entropy, in nats, is below this."""
    reject_kl: float = Field(1.0, gt=0)
    """An update that moves the policy further than this, in mean KL per token, is undone."""
    parity_kl: float | None = Field(None, gt=0)
    """No batch is trained on while, in any task, the server and the trainer differ by more than this in KL.
    Unset: 1e-4 in float32, 0.01 in half precision. A larger one, as a quantised engine needs, also
    loosens the probes."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the adapter's first weights."""

    @model_validator(mode="before")
    @classmethod
    def _slow_down_for_full_weights(cls, data: Any) -> Any:
        is_full = isinstance(data, dict) and data.get("lora_rank") == 0
        return {"learning_rate": 1e-5} | data if is_full else data
