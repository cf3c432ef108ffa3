"""What the admin calls take, on either transport."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from liveloop_server.release.conditions import Conditions
from liveloop_server.validation import Checked, Label

Version = Annotated[int, Field(ge=0, lt=2**32)]
Time = Annotated[int, Field(ge=0, lt=2**62)]


class Reload(Conditions):
    version: Version


class Promote(Conditions):
    version: Version | None = None


class Rollback(Conditions):
    to: Version | None = None
    stage: Label | None = None
    pin: bool = False


class ExportLog(Checked, strict=False):
    format: Literal["jsonl", "parquet"] = "jsonl"
    since_ms: Time | None = None
    until_ms: Time | None = None
    user: Label | None = None


class Delete(Checked):
    user: Label | None = None
    episode_id: Label | None = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if (self.user is None) == (self.episode_id is None):
            raise ValueError("give either user or episode_id")
        return self


class Retrain(Delete):
    accept_loss: bool = False


class LearnFrom(Checked):
    source: Label


class Learn(Checked):
    name: Label = "file.jsonl"
    input: Label | None = None
    output: Label | None = None
    reward: Label | None = None
    correction: Label | None = None
    user: Label | None = None
    system: str | None = Field(None, max_length=16_384)

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.input, self.output, self.reward, self.correction, self.user) if name]

    @model_validator(mode="after")
    def _names_a_table(self) -> Self:
        if (self.columns or self.system) and not (self.input and (self.output or self.correction)):
            raise ValueError("a table needs its input column named, and its output or its correction")
        if self.reward and not self.output:
            raise ValueError("a reward needs the output column, which has the answers that were rated")
        if len({name.casefold() for name in self.columns}) < len(self.columns):
            raise ValueError("one column is named twice")
        return self
