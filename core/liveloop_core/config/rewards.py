"""The `rewards` table."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from liveloop_core.config.section import Duration, Section

RewardName = Annotated[str, Field(min_length=1, max_length=64)]
RewardValue = Annotated[float, Field(ge=-1e12, le=1e12, allow_inf_nan=False)]


class RewardsConfig(Section):
    window: Duration = Field(3600.0, gt=0)
    """How long after a request its reward still counts."""
    missing: Literal["drop"] | RewardValue = "drop"
    """What silence is worth. With a number, every inference waits out the window."""
    settle: Duration = 0.0
    """How long a complete reward stays open to revision."""
    weights: dict[RewardName, RewardValue] = Field({}, max_length=16)
    """The reward names to wait for, with their weights; no other counts. Empty: the first name closes."""

    @field_validator("missing", mode="before")
    @classmethod
    def _drop_or_number(cls, value: object) -> object:
        if value != "drop" and type(value) not in (int, float):
            raise ValueError(f'must be "drop" or a number, not {value!r}')
        return value
