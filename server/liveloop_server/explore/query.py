"""What a list of inferences is asked for with, and the cursor by which it goes on."""

import base64
import hashlib
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from liveloop_core.archive.filters import Filter, Rank, Sort, fold, label
from liveloop_core.errors import InvalidRequest
from liveloop_server.admin_requests import Time, Version
from liveloop_server.validation import Checked, Label


class Query(Checked, strict=False):
    q: str = Field("", max_length=256, description="Plain text, in any case.")
    task: Label | None = None
    user: Label | None = None
    episode_id: Label | None = None
    metadata: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=8, description="KEY=VALUE")
    version: Version | None = None
    trained_into: Version | None = None
    fate: Label | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    since_ms: Time | None = None
    until_ms: Time | None = None
    sort: Sort = "newest"
    limit: int = Field(20, ge=1, le=100)
    cursor: str = Field("", max_length=1024)

    @classmethod
    def matters(cls, name: str, value: Any) -> bool:
        """A form sends a box that was left empty."""
        return value != "" and super().matters(name, value)

    @field_validator("metadata")
    @classmethod
    def _check_pairs(cls, pairs: list[str]) -> list[str]:
        if any(pair and "=" not in pair for pair in pairs):
            raise ValueError("write each as KEY=VALUE")
        return list(filter(None, pairs))

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for low, high in (("min_reward", "max_reward"), ("since_ms", "until_ms")):
            ends = getattr(self, low), getattr(self, high)
            if None not in ends and ends[0] > ends[1]:
                raise ValueError(f"{low} is above {high}")
        return self

    def filter(self) -> Filter:
        named = {"task": self.task, "user": self.user, "episode_id": self.episode_id}
        labels = {label(name, value) for name, value in named.items() if value}
        return Filter(
            text=fold(self.q.strip()),
            labels=frozenset(labels | {label("metadata", pair) for pair in self.metadata}),
            fate=self.fate,
            version=self.version,
            trained_into=self.trained_into,
            min_reward=self.min_reward,
            max_reward=self.max_reward,
            since_ms=self.since_ms or 0,
            until_ms=Filter.until_ms if self.until_ms is None else self.until_ms,
            sort=self.sort,
        )

    def place(self, policy: str) -> "Cursor":
        """Where the page begins."""
        own = self.model_dump_json(exclude={"limit", "cursor"})
        query = hashlib.blake2b(f"{policy} {own}".encode(), digest_size=6).hexdigest()
        if not self.cursor:
            return Cursor(query=query)
        try:
            cursor = Cursor.model_validate_json(base64.urlsafe_b64decode(self.cursor + "=="))
        except ValueError:
            raise InvalidRequest("cursor is not a next_cursor that this route gave", param="cursor") from None
        if cursor.query != query:
            message = "cursor belongs to another list: send the same policy, filters and sort with it"
            raise InvalidRequest(message, param="cursor")
        return cursor


class Cursor(Checked, strict=False):
    """It holds a place and no state, so any replica can go on from it."""

    query: str  # a digest
    reward: float = 0.0  # these three are the rank of the last inference that was listed
    created_ms: Time | None = None
    nonce: int = Field(0, ge=0, lt=2**64)
    entry: str = Field("+", pattern=r"^(\+|[0-9]{1,19}-[0-9]{1,19})$")  # the log has no later one to list
    search: str = Field("", max_length=32)  # the name of one that has not finished

    @property
    def after(self) -> Rank | None:
        return None if self.created_ms is None else Rank(self.reward, -self.created_ms, -self.nonce)

    def past(self, rank: Rank, entry: str) -> "Cursor":
        return Cursor(
            query=self.query, reward=rank.reward, created_ms=-rank.age, nonce=-rank.tie, entry=entry
        )

    def encode(self) -> str:
        text = self.model_dump_json(exclude_defaults=True)
        return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
