"""The `rewards` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from liveloop_core.config.graders import FunctionConfig, JudgeConfig, NextMessageConfig
from liveloop_core.config.section import Duration, Section

RewardName = Annotated[str, Field(min_length=1, max_length=64)]
NEXT_MESSAGE = "next_message"  # the name of the reward that is read from a reply
MAX_REWARD = 1e12
RewardValue = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD, allow_inf_nan=False)]


class RewardsConfig(Section):
    window: Duration = Field(3600.0, gt=0)
    """How long after a request its reward still counts."""
    missing: Literal["drop"] | RewardValue = "drop"
    """The reward of a fully delivered answer that gets no feedback. With a number, every answer waits until
    its window ends. With `drop`, such an answer is used only as the other side of [one-sided
    feedback](rewards.md#one-sided-feedback)."""
    settle: Duration = 0.0
    """How long a complete reward waits before it is trained on. It can be changed throughout the window."""
    weights: dict[RewardName, RewardValue] = Field({}, max_length=16)
    """The reward names to wait for, with their weights. Other names do not count. Empty: each function and
    judge has weight 1, and with none of those an answer is trained on after its first reward."""
    functions: dict[RewardName, FunctionConfig] = Field({}, max_length=16)
    """Python functions that reward every answer, by the name of their reward."""
    judges: dict[RewardName, JudgeConfig] = Field({}, max_length=16)
    """Language models that reward every answer, by the name of their reward."""
    next_message: NextMessageConfig | None = None
    """With `true`, or this table, a judge reads [the reply to each answer](next-message.md) as feedback."""
    group_size: int = Field(1, ge=1, le=128)
    """A request with fewer choices gets extra samples up to this many, which only functions and judges
    see."""

    @property
    def graders(self) -> list[str]:
        return [*self.functions, *self.judges]

    @field_validator("missing", mode="before")
    @classmethod
    def _drop_or_number(cls, value: object) -> object:
        if value != "drop" and type(value) not in (int, float):
            raise ValueError(f'must be "drop" or a number, not {value!r}')
        return value

    @field_validator("next_message", mode="before")
    @classmethod
    def _switch_or_table(cls, value: object) -> object:
        if isinstance(value, bool):
            return {} if value else None
        return value

    @model_validator(mode="before")
    @classmethod
    def _wait_for_every_grader(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("weights", {}) != {}:
            return data
        tables = [data[key] for key in ("functions", "judges") if isinstance(data.get(key), dict)]
        return data | {"weights": {name: 1.0 for table in tables for name in table}}

    @model_validator(mode="after")
    def _check_graders(self) -> Self:
        if both := sorted(self.functions.keys() & self.judges.keys()):
            raise ValueError(f"{both[0]!r} names both a function and a judge")
        if NEXT_MESSAGE in self.graders:
            raise ValueError(f"{NEXT_MESSAGE!r} is the reward that is read from replies: choose another name")
        if self.group_size > 1 and self.next_message:
            raise ValueError("group_size does not go with next_message: nobody replies to an extra sample")
        if unweighted := [name for name in self.graders if name not in self.weights]:
            raise ValueError(f"weights must name every function and judge, and lacks {unweighted[0]!r}")
        if self.group_size > 1 and not self.graders:
            raise ValueError("group_size needs a function or a judge to reward the extra samples")
        if self.group_size > 1 and (others := [name for name in self.weights if name not in self.graders]):
            raise ValueError(
                f"group_size does not go with the weight {others[0]!r}: no user sees an extra sample, "
                "so the group would compare unlike rewards"
            )
        return self
