"""Taking rewards: each is checked, turned into slots, and answered with whether it can count."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from liveloop_core.config import ControlConfig, MediaConfig, PolicyConfig, RewardName, RewardValue
from liveloop_core.errors import InvalidRequest, NotFound
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.slots import DEFAULT_NAME
from liveloop_core.log.writer import MAX_FIELDS, Verdict
from liveloop_core.redis.errors import RedisError
from liveloop_core.units import format_duration, now_ms
from liveloop_policies.control.sampler import ControlSampler
from liveloop_proto.v1.ledger_pb2 import Reward, Slot
from liveloop_server.exploration import is_logged
from liveloop_server.policy import Policy
from liveloop_server.service import Service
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
    value: Annotated[RewardValue, BeforeValidator(_number_for_boolean)] | None = None
    name: RewardName = DEFAULT_NAME
    index: Index | None = None
    chosen: Index | None = None
    shown: list[Index] | None = Field(None, max_length=256)
    correction: str | None = Field(None, min_length=1, max_length=MAX_CORRECTION_CHARACTERS)
    discard: bool = False

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if (self.id is None) == (self.episode_id is None) or (self.episode_id and not self.policy):
            raise ValueError("the target must be either id, or policy and episode_id")
        if sum(part is not None for part in (self.value, self.chosen, self.correction)) + self.discard != 1:
            raise ValueError("the feedback must be exactly one of value, chosen, correction and discard")
        if self.correction and self.episode_id:
            raise ValueError("a correction needs the id of the answer that it corrects")
        if self.correction and "name" in self.model_fields_set:
            raise ValueError("name does not go with correction")
        if self.episode_id and (self.index, self.chosen) != (None, None):
            raise ValueError("index and chosen need an id, as an episode has no choices")
        if self.chosen is not None and self.index is not None:
            raise ValueError("index does not go with chosen")
        if self.shown is not None and self.chosen not in self.shown:
            raise ValueError("shown must include chosen")
        return self


@dataclass(frozen=True)
class Receipt:
    status: Literal["accepted", "spooled", "expired", "invalid_id"]
    reason: str | None = None
    detail: str | None = None


@dataclass(frozen=True)
class _Addressed:
    policy: Policy
    reward: Reward
    lacks_gradient: bool = False


def check_rewards(data: Any) -> list[RewardItem]:
    """One malformed item refuses them all, so that the caller can send the same list again."""
    if not isinstance(data, list):
        return [RewardItem.check(data)]
    if len(data) > MAX_REWARDS:
        raise InvalidRequest(f"a list holds at most {MAX_REWARDS} rewards, not {len(data)}")
    return [RewardItem.check(item, f"[{at}]") for at, item in enumerate(data)]


async def take_rewards(service: Service, items: list[RewardItem]) -> list[Receipt]:
    outcomes = [_address(service, item) for item in items]
    addressed = [outcome for outcome in outcomes if isinstance(outcome, _Addressed)]
    received_us = time.time_ns() // 1000
    for order, item in enumerate(addressed):
        item.reward.received_us = received_us + order
    if late := [item for item in addressed if item.reward.past_window]:
        await asyncio.wrap_future(service.outbox.send([]))
        await asyncio.to_thread(_allow_for_slow_answers, late)
    sent = service.outbox.send([(item.policy.name, item.reward) for item in addressed])
    verdicts = iter(await asyncio.wrap_future(sent))
    return [o if isinstance(o, Receipt) else _receipt(o, next(verdicts)) for o in outcomes]


def _address(service: Service, item: RewardItem) -> _Addressed | Receipt:
    inference = None if item.id is None else InferenceId.parse(item.id)
    if item.id is not None and not inference:
        detail = "this is not an id that liveloop gave out"
        if re.match(r"ll(?!1-)[1-9][0-9]*-", item.id):
            detail = "this id is in a later format than this release reads: upgrade it"
        return Receipt("invalid_id", "malformed_id", detail)
    try:
        policy = service.find(inference.policy if inference else item.policy or "")
    except NotFound as error:
        return Receipt("invalid_id", "unknown_policy", str(error))
    if refusal := _refuse_for_family(policy.config, item, inference):
        return refusal
    weights = policy.config.rewards.weights
    if weights and not item.discard and not item.correction and item.name not in weights:
        names = ", ".join(map(repr, weights))
        detail = f"the name {item.name!r} has no weight: {policy.name} takes {names}"
        return Receipt("invalid_id", "unknown_name", detail)
    is_kept = inference.captured if inference else is_logged(policy.name, policy.config, item.episode_id)
    if not is_kept and policy.config.capture.rate < 1:  # which is no mistake of the client's
        return Receipt("accepted", "not_captured", "capture.rate left this out of the log, so it is not used")
    if not inference:
        return _Addressed(policy, Reward(episode_id=item.episode_id, slots=_slots(item, 0)))
    if not inference.captured:
        return Receipt(
            "invalid_id", "not_captured", "this request was made with capture off, so nothing was logged"
        )
    if (highest := max(item.index or 0, item.chosen or 0, *item.shown or ())) >= inference.choices:
        return Receipt(
            "invalid_id", "unknown_index", f"this request has no choice {highest}: n was {inference.choices}"
        )
    if item.correction and item.index is None and inference.choices > 1:
        return Receipt(
            "invalid_id", "missing_index", f"a correction needs an index: n was {inference.choices}"
        )
    past_window = _is_past_window(policy, inference.created_ms)
    reward = Reward(inference_id=item.id, slots=_slots(item, inference.choices), past_window=past_window)
    return _Addressed(policy, reward, inference.greedy and not _learns_when_greedy(policy))


def _learns_when_greedy(policy: Policy) -> bool:
    """As `has_gradient` will find in the record, which the join may not have read yet."""
    if isinstance(policy.config, ControlConfig):
        return bool(cast(ControlSampler, policy.sampler).spaces.choices)
    return not isinstance(policy.config, MediaConfig)


def _refuse_for_family(
    config: PolicyConfig, item: RewardItem, inference: InferenceId | None
) -> Receipt | None:
    if isinstance(config, MediaConfig) and item.correction:
        detail = "a correction is text, which a picture cannot learn from: send a value, or a pick"
        return Receipt("invalid_id", "not_correctable", detail)
    if not isinstance(config, ControlConfig):
        return None
    if not inference or inference.is_step:
        detail = "in an episode of a control policy, an action's reward belongs in the next step's `reward`"
        return Receipt("invalid_id", "belongs_in_next_step", detail)
    if item.correction:
        detail = "a correction is text, which a control policy cannot learn from: send a value"
        return Receipt("invalid_id", "not_correctable", detail)
    return None


def _slots(item: RewardItem, choices: int) -> list[Slot]:
    if item.chosen is None:
        index = None if choices == 1 else item.index  # one slot, whether or not the only choice is named
        if item.correction:
            return [Slot(index=index, correction=item.correction)]
        return [
            Slot(index=index, discard=True)
            if item.discard
            else Slot(index=index, name=item.name, value=item.value)
        ]
    return [
        Slot(index=index, name=item.name, value=index == item.chosen)
        if item.shown is None or index in item.shown
        else Slot(index=index, discard=True)
        for index in range(choices)
    ]


def _is_past_window(policy: Policy, since_ms: int) -> bool:
    return now_ms() - since_ms > policy.config.rewards.window * 1000


def _allow_for_slow_answers(late: list[_Addressed]) -> None:
    """An id tells when its request began, but the window opens when the answer ends."""
    with suppress(RedisError):
        for item in late:
            if logged_ms := item.policy.ledger.logged_ms(item.reward.inference_id):
                item.reward.past_window = _is_past_window(item.policy, logged_ms)


def _receipt(item: _Addressed, verdict: Verdict) -> Receipt:
    if verdict is Verdict.PAST_WINDOW or (verdict is Verdict.SPOOLED and item.reward.past_window):
        window = format_duration(item.policy.config.rewards.window)
        return Receipt("expired", "past_window", f"the window of {window} has passed")
    if verdict is Verdict.CLOSED:
        detail = "the episode's window has passed or its id is in use again, or the answer was deleted"
        return Receipt("expired", "final", detail)
    if verdict is Verdict.SHED:
        return Receipt("expired", "final", "its record went early to make room: give Redis more memory")
    if verdict is Verdict.FULL:
        return Receipt("expired", "too_many_names", f"this target has used its {MAX_FIELDS} slots")
    status: Literal["spooled", "accepted"] = "spooled" if verdict is Verdict.SPOOLED else "accepted"
    if item.lacks_gradient:
        detail = "no noise went into this picture or continuous action, so its reward gives no gradient"
        return Receipt(status, "not_trained_on", detail)
    if verdict is Verdict.UNTRAINABLE:
        return Receipt(status, "not_trained_on", "the answer was never delivered")
    return Receipt(status)
