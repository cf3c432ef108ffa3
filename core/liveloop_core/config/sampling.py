"""What a request for text gets where it says nothing of how to sample."""

from pydantic import Field

from liveloop_core.config.section import Section


class SamplingConfig(Section):
    temperature: float | None = Field(None, ge=0, le=100)
    """For a request that leaves it out. Unset: the model's own, by `generation_config`, or else 1."""
    top_p: float | None = Field(None, ge=0, le=1)
    """For a request that leaves it out. Unset: the model's own, or else 1."""
    top_k: int | None = Field(None, ge=-1, le=2**31)
    """For a request that leaves it out. Unset: the model's own, or else 0, which keeps every token."""
    min_p: float | None = Field(None, ge=0, le=1)
    """For a request that leaves it out. Unset: the model's own, or else 0."""
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    """For a request that leaves it out. Unset: the model's own, or else 1."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """For a request that leaves it out. Unset: the model's own, or else 0."""
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    """For a request that leaves it out. Unset: the model's own, or else 0."""
    max_tokens: int | None = Field(None, ge=1, le=2**31)
    """The most tokens of any answer, even where a request asks for more. The model's own `max_new_tokens`
    limits only a request that names no number."""
