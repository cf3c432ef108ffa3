"""An operator rates, corrects or withdraws an answer. Blocks."""

import time
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from liveloop_core.archive.examples import Example
from liveloop_core.archive.reviews import Reviews, reviewed
from liveloop_core.config import RewardValue
from liveloop_core.errors import Conflict, InvalidRequest
from liveloop_core.graders.grades import MAX_TEXT_CHARACTERS
from liveloop_core.log.comparisons import is_comparison
from liveloop_core.log.ids import InferenceId, number_of
from liveloop_core.units import format_duration, now_ms
from liveloop_proto.v1.archive_pb2 import Review
from liveloop_server.admin import Json
from liveloop_server.explore.entries import Entry
from liveloop_server.inferences import find_entry, look_up
from liveloop_server.policy import Policy
from liveloop_server.reward_items import MAX_CORRECTION_CHARACTERS, Index
from liveloop_server.service import Service
from liveloop_server.validation import Checked, Label


class ReviewRequest(Checked):
    policy: Label | None = Field(None, description="Whose list it is in, if that is not the one in its id.")
    index: Index | None = None
    value: RewardValue | None = None
    correction: str | None = Field(None, min_length=1, max_length=MAX_CORRECTION_CHARACTERS)
    feedback: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS)
    withdraw: bool = False

    @model_validator(mode="after")
    def _check_feedback(self) -> Self:
        if self.feedback is not None and not self.feedback.strip():
            self.feedback = None  # as a form sends a box that was left empty
        says_something = any(part is not None for part in (self.value, self.correction, self.feedback))
        if says_something == self.withdraw:
            raise ValueError("give any of value, correction and feedback, or else withdraw")
        return self


def review(service: Service, inference_id: str, asked: ReviewRequest) -> Json:
    policy, entry = find_entry(service, inference_id, asked.policy)
    index = _index(entry, asked)
    _require_fit(policy, entry, asked)
    sent = Review(
        time_us=time.time_ns() // 1000,
        reward=asked.value,
        correction=asked.correction,
        feedback=asked.feedback,
        withdrawn=asked.withdraw,
    )
    record = entry.record
    reviews = Reviews(policy.client, policy.name)
    if not policy.stages:  # whose versions are their own
        sent.MergeFrom(reviews.learned_so_far(record.id, index))
    example = Example(
        record=record, choice=index, source=entry.source, group=number_of(record.id), review=sent
    )
    reviews.send(policy.config, example, is_trained=not policy.stages)
    for stage in record.workflow.stages:
        if stage.instance in policy.config.trained_stages:
            Reviews(policy.client, stage.instance).send(policy.config, replace(example, record=stage))
    whole = reviewed(replace(example, review=entry.choices[index].review), sent).review
    assert whole is not None
    reviews.mark(record.id, index, whole)
    return look_up(service, inference_id, policy.name)


def _index(entry: Entry, asked: ReviewRequest) -> int:
    parsed = InferenceId.parse(entry.id)
    if not parsed or parsed.is_step:
        message = "a step of an episode takes no review: its reward is the next step's, as the caller sent it"
        raise InvalidRequest(message, param="id", code="belongs_in_next_step")
    kept = ", ".join(map(str, entry.choices))
    if asked.index is None and len(entry.choices) > 1:
        raise InvalidRequest(f"a review needs an index: one of {kept}", param="index", code="missing_index")
    index = next(iter(entry.choices)) if asked.index is None else asked.index
    if index not in entry.choices:
        message = f"this inference has no choice {index} that is kept, but only {kept}"
        raise InvalidRequest(message, param="index", code="unknown_index")
    return index


def _require_fit(policy: Policy, entry: Entry, asked: ReviewRequest) -> None:
    if is_comparison(entry.record) and not asked.withdraw:
        raise InvalidRequest("a comparison of two versions takes only a pick, at /v1/rewards", param="id")
    if (asked.correction or asked.feedback) and not entry.record.HasField("language"):
        message = (
            f"{policy.name} is a {policy.config.kind} policy, which cannot learn from text: send a value"
        )
        raise InvalidRequest(message, param="correction" if asked.correction else "feedback")
    for own in (policy, *(policy.stages[name] for name in policy.config.trained_stages)):
        retention = own.config.archive.retention
        if not retention or (not entry.source and entry.record.created_ms <= now_ms() - retention * 1000):
            raise Conflict(
                f"a review is kept in the archive of {own.name}, whose archive.retention of "
                f"{format_duration(retention)} is too short for this answer. Within rewards.window, "
                "/v1/rewards takes feedback for it",
                code="cannot_learn",
            )
