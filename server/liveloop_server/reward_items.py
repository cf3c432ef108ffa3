"""What a caller may send as a reward."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from liveloop_core.config import RewardName, RewardValue
from liveloop_core.errors import InvalidRequest
from liveloop_core.graders.grades import MAX_TEXT_CHARACTERS
from liveloop_core.log.slots import DEFAULT_NAME
from liveloop_proto.v1.ledger_pb2 import Slot
from liveloop_server.validation import Checked, Label

MAX_REWARDS = 1024
MAX_CORRECTION_CHARACTERS = 65_536

Index = Annotated[int, Field(ge=0, le=2**31)]


def _number_for_boolean(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


class RewardItem(Checked):
    id: str | None = Field(None, max_length=1024)
    policy: Label | None = None
    episode_id: Label | None = None
    request_id: Label | None = None
    value: Annotated[RewardValue, BeforeValidator(_number_for_boolean)] | None = None
    name: RewardName = DEFAULT_NAME
    index: Index | None = None
    chosen: Index | None = None
    shown: list[Index] | None = Field(None, max_length=256)
    correction: str | None = Field(None, min_length=1, max_length=MAX_CORRECTION_CHARACTERS)
    accepted_chars: Index | None = Field(None, description="In Unicode code points.")
    feedback: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS)
    discard: bool = False
    replaced: bool | None = Field(None, description="Something else was shown in place of a step's action.")

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        targets = sum(part is not None for part in (self.id, self.episode_id, self.request_id))
        if targets != 1 or (self.id is None and not self.policy):
            raise ValueError("the target must be either id, or policy and episode_id or request_id")
        if self.correction and self.episode_id:
            raise ValueError("a correction needs the id of the answer that it corrects")
        if self.accepted_chars is not None and self.episode_id:
            raise ValueError("accepted_chars needs the id of the answer that was accepted")
        if self.episode_id and (self.index, self.chosen) != (None, None):
            raise ValueError("index and chosen need an id, as an episode has no choices")
        return self

    @model_validator(mode="after")
    def _check_feedback(self) -> Self:
        if self.feedback is not None and not self.feedback.strip():
            self.feedback = None  # as a form sends a box that was left empty
        rating = self.feedback if self.value is None else self.value
        parts = (rating, self.chosen, self.correction, self.accepted_chars, self.replaced)
        if sum(part is not None for part in parts) + self.discard != 1:
            raise ValueError(
                "the feedback must be exactly one of value, chosen, correction, accepted_chars, replaced and "
                "discard, or some text in feedback, alone or with value"
            )
        if self.correction and "name" in self.model_fields_set:
            raise ValueError("name does not go with correction")
        if self.replaced is not None and "name" in self.model_fields_set:
            raise ValueError("name does not go with replaced")
        if self.chosen is not None and self.index is not None:
            raise ValueError("index does not go with chosen")
        if self.shown is not None and self.chosen not in self.shown:
            raise ValueError("shown must include chosen")
        return self

    @property
    def has_value(self) -> bool:
        return any(part is not None for part in (self.value, self.chosen, self.accepted_chars))

    def slots(self) -> list[Slot]:
        """As `addressed` takes them."""
        if self.chosen is not None:
            others = Slot(name=self.name, value=0) if self.shown is None else Slot(discard=True)
            shown = self.shown or [self.chosen]
            return [others, *(Slot(index=at, name=self.name, value=at == self.chosen) for at in shown)]
        if self.correction:
            return [Slot(index=self.index, correction=self.correction)]
        if self.replaced is not None:
            return [Slot(index=self.index, replaced=self.replaced)]
        if self.discard:
            return [Slot(index=self.index, discard=True)]
        if self.accepted_chars is not None:
            return [Slot(index=self.index, name=self.name, accepted_chars=self.accepted_chars)]
        slots = [] if self.value is None else [Slot(index=self.index, name=self.name, value=self.value)]
        if self.feedback:
            slots.append(Slot(index=self.index, name=self.name, text=self.feedback))
        return slots


def check_rewards(data: Any) -> list[RewardItem]:
    """One malformed item refuses them all, so that the caller can send the same list again."""
    if not isinstance(data, list):
        return [RewardItem.check(data)]
    if len(data) > MAX_REWARDS:
        raise InvalidRequest(f"a list holds at most {MAX_REWARDS} rewards, not {len(data)}")
    return [RewardItem.check(item, f"[{at}]") for at, item in enumerate(data)]
