"""The log as rows: one for each choice or step, with the same columns in every family."""

import math
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from liveloop_core.archive.examples import version_of
from liveloop_core.archive.pending import wait_for_pending
from liveloop_core.log.files import picture_paths
from liveloop_core.log.ids import Key
from liveloop_core.log.pieces import planes_of
from liveloop_core.log.steps import holds_steps, labels_at
from liveloop_proto.v1.ledger_pb2 import TeacherScores
from liveloop_proto.v1.record_pb2 import Output, Record
from liveloop_server.admin import Json
from liveloop_server.explore.entries import Entries, Entry
from liveloop_server.logged_labels import labels, own_metadata, parse_metadata
from liveloop_server.logged_steps import StepOutcomeTable, rows_in, steps_in
from liveloop_server.stored_policy import StoredPolicy

COLUMNS = {
    "id": "text",
    "index": "integer",
    "policy": "text",
    "version": "integer",
    "stage_versions": "integer by name",
    "created_ms": "integer",
    "arm": "text",
    "arm_probability": "number",
    "explore_probability": "number",
    "trial": "integer",
    "user": "text",
    "user_alias": "text",
    "task": "text",
    "group_id": "text",
    "episode_id": "text",
    "step": "integer",
    "episode_end": "text",
    "request_id": "text",
    "metadata": "JSON",
    "follows": "text",
    "follows_index": "integer",
    "prompt": "text",
    "text": "text",
    "media": "text",
    "prompt_token_ids": "integers",
    "token_ids": "integers",
    "option_token_ids": "lists of integers",
    "observation": "numbers",
    "pictures": "text",
    "action": "numbers",
    "executed_action": "numbers",
    "fallback": "boolean",
    "logprobs": "numbers",
    "finish_reason": "text",
    "reward": "number",
    "rewards": "number by name",
    "correction": "text",
    "feedback": "text",
    "teacher_logprobs": "numbers",
    "teacher_top_token_ids": "lists of integers",
    "teacher_top_logprobs": "lists of numbers",
    "reviewed_ms": "integer",
    "fate": "text",
    "trained_into": "integer",
}

_ARCHIVING_SECONDS = 2.0  # for the rows of the last batch


def log_rows(
    policy: StoredPolicy, scratch: Path, since_ms: int | None, until_ms: int | None
) -> Iterator[Json]:
    """What was served from `since_ms` on and before `until_ms`, in the order of the log."""
    first_ms = since_ms or 0
    end_ms = math.inf if until_ms is None else until_ms
    entries = Entries(policy)
    teaching = _Teaching(policy)
    with closing(StepOutcomeTable(scratch)) as outcomes:
        for note in policy.queries.step_outcomes(first_ms):
            outcomes.add(note)
        for records in policy.queries.record_pages(first_ms, end_ms):
            tombstones = policy.queries.tombstones(records)
            links = policy.queries.links(records)
            scores = teaching.of(records)
            for entry in entries.logged(records):
                record = entry.record
                rows: Iterable[Json] = ()
                if holds_steps(record):
                    rows = _steps(record, set(tombstones.rows(record)), outcomes)
                elif not tombstones.cover(record):
                    rows = _choices(policy, entry, scores)
                heading = dict.fromkeys(COLUMNS) | _heading(record)
                if record.id in links:
                    link = links[record.id]
                    heading |= {"follows": link.inference_id, "follows_index": link.choice}
                yield from (heading | row for row in rows)


def _heading(record: Record) -> Json:
    context = record.context
    assignment = record.assignment
    return {
        **{name: getattr(record, name) for name in ("id", "policy", "version", "created_ms")},
        **{name: getattr(assignment, name) for name in ("arm", "arm_probability", "explore_probability")},
        **labels(record),
        "user_alias": context.user_alias or None,
        "request_id": context.request_id or None,
        "metadata": own_metadata(record) or None,
        "trial": assignment.trial or None,
        "step": context.step if context.HasField("step") else None,
        "stage_versions": {stage.instance: stage.version for stage in record.workflow.stages} or None,
    }


def _choices(policy: StoredPolicy, entry: Entry, scores: Mapping[Key, TeacherScores]) -> Iterator[Json]:
    record = entry.record
    asked, answer = _content(policy, record)
    for index, choice in entry.choices.items():
        output = record.outputs[index]
        own = {"index": index, "logprobs": _numbers(output.logprobs), "finish_reason": output.finish_reason}
        own |= {
            "version": version_of(record, index),
            "reviewed_ms": choice.review and choice.review.time_us // 1000,
        }
        taught = scores.get((record.id, index))
        if taught is not None:
            own["teacher_logprobs"] = _numbers(taught.sampled)
            own["teacher_top_token_ids"] = _by_token(list(taught.ids), taught.top_k)
            own["teacher_top_logprobs"] = _by_token(_numbers(taught.logprobs), taught.top_k)
        yield asked | answer(output) | own | asdict(choice.state)


def _by_token(values: list[Any], width: int) -> list[list[Any]] | None:
    return [values[start : start + width] for start in range(0, len(values), width)] if width else None


def _content(policy: StoredPolicy, record: Record) -> tuple[Json, Callable[[Output], Json]]:
    """What was asked, and how to show an answer."""
    if record.HasField("control"):
        return next((_step(record, row) for row in rows_in(record)), {}), lambda _: {}
    if not record.HasField("language"):
        prompt = (record, *record.workflow.stages)[-1].diffusion.prompt
        return {"prompt": prompt}, lambda output: {"media": output.diffusion.media.path or None}
    tokens = list(record.language.prompt_token_ids)

    def decode(ids: list[int], **options: bool) -> Any:
        if policy.tokenizer is None:
            return None
        return policy.tokenizer.decode(ids, clean_up_tokenization_spaces=False, **options)

    def answer(output: Output) -> Json:
        own = list(output.language.token_ids)
        return {"token_ids": own, "text": decode(own, skip_special_tokens=True)}

    options = [list(option.token_ids) for option in record.language.options] or None
    asked = {"prompt": decode(tokens), "prompt_token_ids": tokens, "option_token_ids": options}
    return asked | {"media": picture_paths(record)}, answer


def _steps(record: Record, deleted: set[int], outcomes: StepOutcomeTable) -> Iterator[Json]:
    """An episode's last row was given no action, so it is no inference: it only marks the end."""
    names = record.control.episode_ids
    steps = list(steps_in(record, (place for place in range(len(names)) if place not in deleted)))
    known = outcomes.of(steps)
    for step in steps:
        row = step.row
        at = step.place
        labelled = labels_at(record, at)
        own = _step(record, row) | {
            "id": step.id,
            "index": 0,
            "episode_id": names[at],
            "step": int(row["step"]),
        }
        own |= {"version": int(row["version"]), "task": labelled.task or None, "user": labelled.user or None}
        own |= {"metadata": parse_metadata(labelled.metadata) or None}
        if row["overridden"]:  # as it was sent, and so about the action before
            own["executed_action"] = _numbers(row["executed_action"].tolist())
            own["fallback"] = "fallback" in (row.dtype.names or ()) and bool(row["fallback"])
        if step.is_end:
            yield own | {"episode_end": "terminated" if row["terminated"] else "truncated", "action": None}
            continue
        yield own | {
            "logprobs": _numbers([float(row["logprob"])]),
            "explore_probability": 0.0 if step.is_greedy else record.assignment.explore_probability,
            **asdict(known[step.attempt]),
        }


def _step(record: Record, row: np.void) -> Json:
    """Its pictures are their planes, end to end, in base64."""
    pictures = b64encode(b"".join(planes_of(record.control, row.tobytes()))).decode() or None
    return {name: _numbers(row[name].tolist()) for name in ("observation", "action")} | {"pictures": pictures}


def _numbers(values: Iterable[float]) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values]  # JSON has no NaN


class _Teaching:
    """A teacher's scores leave Redis with the answer's fate, and are then in the archive alone."""

    def __init__(self, policy: StoredPolicy) -> None:
        self._policy = policy

    @cached_property
    def _entries(self) -> Entries:
        wait_for_pending(self._policy.client, self._policy.name, _ARCHIVING_SECONDS)
        return Entries(self._policy)

    def of(self, records: Sequence[Record]) -> dict[Key, TeacherScores]:
        texts = {record.id: record for record in records if record.HasField("language")}
        found = {}
        for (name, index), scores in self._policy.queries.teacher_scores(list(texts.values())).items():
            if scores is None:
                row = self._entries.rows(name, texts[name].created_ms).get(index)
                scores = row.teacher if row else None
            if scores is not None:
                found[name, index] = scores
        return found
