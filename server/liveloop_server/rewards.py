"""Taking rewards: each is addressed to its records, and answered with whether it can count."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, cast

from liveloop_core.config import ControlConfig, MediaConfig, PolicyConfig
from liveloop_core.errors import InvalidRequest, NotFound
from liveloop_core.log.addressing import addressed, count_choices
from liveloop_core.log.comparisons import PICK
from liveloop_core.log.finality import window_ms
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.names import name_digest
from liveloop_core.log.slots import MAX_FIELDS, NEXT_MESSAGE
from liveloop_core.log.verdicts import Verdict, overall
from liveloop_core.redis.errors import RedisError
from liveloop_core.units import format_duration, now_ms
from liveloop_policies.control.sampler import ControlSampler
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_server.exploration import is_logged
from liveloop_server.policy import Policy
from liveloop_server.reward_items import RewardItem as RewardItem
from liveloop_server.reward_items import check_rewards as check_rewards
from liveloop_server.service import Service

MAX_RECORDS = 16_384  # that one list may reach, where its ids are of requests with several prompts


@dataclass(frozen=True)
class Receipt:
    status: Literal["accepted", "spooled", "expired", "invalid_id"]
    reason: str | None = None
    detail: str | None = None


@dataclass(frozen=True)
class _Addressed:
    policy: Policy
    item: RewardItem
    rewards: list[Reward]
    lacks_gradient: bool = False


async def take_rewards(service: Service, items: list[RewardItem]) -> list[Receipt]:
    outcomes = []
    rewards: list[tuple[Policy, Reward]] = []
    for item in items:
        outcome = _address(service, item)
        outcomes.append(outcome)
        if isinstance(outcome, _Addressed):
            rewards += [(outcome.policy, reward) for reward in outcome.rewards]
        if len(rewards) > MAX_RECORDS:
            raise InvalidRequest(f"a list may reward the answers to at most {MAX_RECORDS} prompts")
    received_us = time.time_ns() // 1000
    for order, (_, reward) in enumerate(rewards):
        reward.received_us = received_us + order
    late = [(policy, reward) for policy, reward in rewards if reward.past_window]
    if late:
        await asyncio.wrap_future(service.outbox.send([]))
        await asyncio.to_thread(_allow_for_slow_answers, late)
    sent = service.outbox.send([(policy.name, reward) for policy, reward in rewards])
    verdicts = iter(await asyncio.wrap_future(sent))
    return [
        own if isinstance(own, Receipt) else _receipt(own, overall([next(verdicts) for _ in own.rewards]))
        for own in outcomes
    ]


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
    if inference and inference.is_comparison:
        refusal = _refuse_all_but_picks(item)
        item = item.model_copy(update={"name": PICK})
    else:
        refusal = _refuse_for_family(policy.config, item, inference) or _refuse_name(policy, item)
    if refusal:
        return refusal

    if item.request_id:  # the log finds out which request that is, now or once Redis is back
        name = name_digest(item.request_id)
        reward = Reward(request_name=name, slots=item.slots(), window_ms=window_ms(policy.config.rewards))
        return _Addressed(policy, item, [reward])
    if not inference:
        if not is_logged(policy.name, policy.config, item.episode_id):
            return _not_captured(policy)
        return _Addressed(policy, item, [Reward(episode_id=item.episode_id, slots=item.slots())])
    rewards = addressed(item.slots(), inference)
    if rewards is Verdict.UNKNOWN_INDEX and inference.positions:
        detail = f"this list has no position {item.index}: its positions are 0 to {inference.positions - 1}"
        return Receipt("invalid_id", "unknown_index", detail)
    if isinstance(rewards, Verdict):
        return _misfit(policy, item, rewards, f": n was {count_choices(inference)}")
    for reward in rewards:
        reward.past_window = _is_past_window(policy, inference.created_ms)
    return _Addressed(policy, item, rewards, inference.greedy and not _learns_when_greedy(policy))


def _learns_when_greedy(policy: Policy) -> bool:
    """As `has_gradient` will find in the record, which the join may not have read yet."""
    if isinstance(policy.config, ControlConfig):
        return bool(cast(ControlSampler, policy.sampler).spaces.choices)
    return not isinstance(policy.config, MediaConfig)


def _refuse_all_but_picks(item: RewardItem) -> Receipt | None:
    is_pick = item.chosen is not None and item.shown is None
    if is_pick or (item.discard and item.index is None):
        return None
    detail = "this is a comparison of two versions: send chosen, or discard to take that back"
    return Receipt("invalid_id", "takes_only_a_pick", detail)


def _refuse_for_family(
    config: PolicyConfig, item: RewardItem, inference: InferenceId | None
) -> Receipt | None:
    if item.replaced is not None and not isinstance(config, ControlConfig):
        detail = "replaced is for a control policy's step: send discard for an answer that was not shown"
        return Receipt("invalid_id", "not_replaceable", detail)
    if isinstance(config, MediaConfig):
        return _refuse_text(item, "a picture", "send a value, or a pick")
    if not isinstance(config, ControlConfig):
        return None
    if item.request_id:
        return Receipt("invalid_id", "malformed_id", "a control policy's step has no request_id: send its id")
    if not inference or inference.is_step:
        detail = "in an episode of a control policy, an action's reward belongs in the next step's `reward`"
        if item.replaced is not None:
            detail = "in an episode, what replaced an action belongs in the next step's `executed_action`"
        return Receipt("invalid_id", "belongs_in_next_step", detail)
    if inference.positions and item.chosen is not None:
        detail = "a ranked list takes no pick: send a value, with the clicked position as its index"
        return Receipt("invalid_id", "missing_index", detail)
    return _refuse_text(item, "a control policy", "send a value")


def _refuse_text(item: RewardItem, learner: str, advice: str) -> Receipt | None:
    if item.correction:
        detail = f"a correction is text, which {learner} cannot learn from: {advice}"
        return Receipt("invalid_id", "not_correctable", detail)
    if item.feedback:
        detail = f"feedback is text, which {learner} cannot learn from: leave it out, and {advice}"
        return Receipt("invalid_id", "takes_no_text", detail)
    if item.accepted_chars is not None:
        detail = f"accepted_chars counts characters, and {learner} has none: {advice}"
        return Receipt("invalid_id", "takes_no_text", detail)
    return None


def _refuse_name(policy: Policy, item: RewardItem) -> Receipt | None:
    if item.name == NEXT_MESSAGE:
        return Receipt(
            "invalid_id", "reserved_name", f"the name {NEXT_MESSAGE!r} is its judge's: use another"
        )
    if item.name == PICK:
        return Receipt("invalid_id", "reserved_name", f"the name {PICK!r} is a comparison's: use another")
    weights = policy.config.rewards.weights
    if weights and item.has_value and item.name not in weights:
        names = ", ".join(map(repr, weights))
        detail = f"the name {item.name!r} has no weight: {policy.name} takes {names}"
        return Receipt("invalid_id", "unknown_name", detail)
    return None


def _is_past_window(policy: Policy, since_ms: int) -> bool:
    return now_ms() - since_ms > policy.config.rewards.window * 1000


def _allow_for_slow_answers(late: list[tuple[Policy, Reward]]) -> None:
    """An id tells when its request began, but the window opens when the answer ends."""
    with suppress(RedisError):
        for policy, reward in late:
            logged_ms = policy.ledger.logged_ms(reward.inference_id)
            if logged_ms:
                reward.past_window = _is_past_window(policy, logged_ms)


def _not_captured(policy: Policy) -> Receipt:
    if policy.config.capture.rate < 1:  # which is no mistake of the client's
        return Receipt("accepted", "not_captured", "capture.rate left this out of the log, so it is not used")
    detail = "this request was made with capture off, so nothing was logged"
    return Receipt("invalid_id", "not_captured", detail)


def _misfit(policy: Policy, item: RewardItem, verdict: Verdict, choices: str = "") -> Receipt:
    if verdict is Verdict.NOT_CAPTURED:
        return _not_captured(policy)
    if verdict is Verdict.UNKNOWN_INDEX:
        highest = max(slot.index for slot in item.slots())
        return Receipt("invalid_id", "unknown_index", f"this request has no choice {highest}{choices}")
    what = "a correction" if item.correction else "accepted_chars"
    return Receipt("invalid_id", "missing_index", f"{what} needs an index{choices}")


def _receipt(sent: _Addressed, verdict: Verdict) -> Receipt:
    is_late = any(reward.past_window for reward in sent.rewards)
    if verdict in (Verdict.NOT_CAPTURED, Verdict.UNKNOWN_INDEX, Verdict.MISSING_INDEX):
        return _misfit(sent.policy, sent.item, verdict)
    if verdict is Verdict.PAST_WINDOW or (verdict is Verdict.SPOOLED and is_late):
        window = format_duration(sent.policy.config.rewards.window)
        return Receipt("expired", "past_window", f"the window of {window} has passed")
    if verdict is Verdict.CLOSED:
        detail = "the episode's window has passed or its id is in use again, or the answer was deleted"
        return Receipt("expired", "final", detail)
    if verdict is Verdict.SHED:
        return Receipt("expired", "final", "its record went early to make room: give Redis more memory")
    if verdict is Verdict.FULL:
        return Receipt("expired", "too_many_names", f"this target has used its {MAX_FIELDS} slots")
    if verdict is Verdict.UNCLAIMED:
        detail = "no request within the window has this request_id so far; it counts if one turns up"
        return Receipt("accepted", "unknown_request", detail)
    status: Literal["spooled", "accepted"] = "spooled" if verdict is Verdict.SPOOLED else "accepted"
    is_picture = isinstance(sent.policy.config, MediaConfig)
    if sent.lacks_gradient:
        detail = "no noise went into this continuous action, so its reward gives no gradient"
        if is_picture:
            detail = "nothing was kept to train on: see explore.share, and the policy's diagnosis"
        return Receipt(status, "not_trained_on", detail)
    if verdict is Verdict.UNTRAINABLE:
        detail = "the answer was never delivered"
        if is_picture and sent.item.request_id:
            detail += ", or nothing was kept to train on"
        return Receipt(status, "not_trained_on", detail)
    return Receipt(status)
