"""The columns of the archive's files. `example` holds a whole row, and the others show it to people."""

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from liveloop_core.archive.contents import ContentOf
from liveloop_core.archive.examples import WEIGHTS, Example, version_of
from liveloop_core.formats import decode, encode
from liveloop_core.log.chains import tips
from liveloop_core.log.files import finished_files, picture_paths
from liveloop_proto.v1.archive_pb2 import ArchivedExample

Table = Any  # pyarrow has no annotations

_NUMBERS = pa.list_(pa.float32())
_TOKENS = pa.list_(pa.uint32())

SCHEMA = pa.schema(
    {
        "sequence": pa.int64(),
        "id": pa.string(),
        "index": pa.int32(),
        "policy": pa.string(),
        "version": pa.int64(),
        "created_ms": pa.int64(),
        "kept_since_ms": pa.int64(),
        "source": pa.string(),
        "user": pa.string(),
        "user_alias": pa.string(),
        "task": pa.string(),
        "group_id": pa.string(),
        "episode_id": pa.string(),
        "step": pa.int64(),
        "metadata": pa.string(),
        "prompt": pa.string(),
        "prompt_end": pa.string(),
        "answer": pa.string(),
        "options": pa.list_(pa.string()),
        "prompt_token_ids": _TOKENS,
        "token_ids": _TOKENS,
        "media": pa.string(),
        "observations": _NUMBERS,
        "actions": _NUMBERS,
        "logprobs": _NUMBERS,
        "reward": pa.float64(),
        "step_rewards": pa.list_(pa.float64()),
        "position_rewards": pa.list_(pa.float64()),
        "correction": pa.string(),
        "corrected_by_teacher": pa.bool_(),
        "feedback": pa.string(),
        "teacher_logprobs": _NUMBERS,
        **dict.fromkeys(WEIGHTS.values(), pa.float64()),
        "is_silent": pa.bool_(),
        "is_reviewed": pa.bool_(),
        "fate": pa.string(),
        "trained_into": pa.int64(),
        "example": pa.binary(),
        "tensors": pa.list_(pa.string()),
        "tips": pa.list_(pa.binary()),
    }
)
EXAMPLE_COLUMNS = ["sequence", "example", "prompt", "answer", "options"]  # what `examples_in` reads
EMPTY = pa.Table.from_pydict({name: [] for name in SCHEMA.names}, SCHEMA)


def table_of(examples: Sequence[Example], content_of: ContentOf) -> Table:
    return pa.Table.from_pylist([_row(example, content_of) for example in examples], SCHEMA)


def position_cells(rewards: Sequence[float]) -> list[float | None] | None:
    """As the column has them: null for a position that was not shown."""
    return [None if math.isnan(reward) else reward for reward in rewards] or None


def examples_in(table: Table) -> list[Example]:
    """With their records as they are stored. `Folder.examples` makes those whole."""
    return [
        Example.of_message(
            decode(ArchivedExample, row["example"]),
            sequence=row["sequence"],
            prompt=row["prompt"] or "",
            answer=row["answer"] or "",
            options=tuple(row["options"] or ()),
        )
        for row in table.select(EXAMPLE_COLUMNS).to_pylist()
    ]


def _row(example: Example, content_of: ContentOf) -> dict[str, Any]:
    record = example.record
    context = record.context
    output = record.outputs[example.choice]
    content = content_of(record, example.choice)
    is_sharing = record.HasField("shared")  # then `prompt` is only its end, as `sharing.py` leaves it
    return content._asdict() | {
        "sequence": example.sequence,
        "id": record.id,
        "index": example.choice,
        "policy": record.policy or None,
        "version": version_of(record, example.choice),
        "created_ms": record.created_ms,
        "kept_since_ms": example.kept_since_ms,
        "source": example.source or None,
        "user": context.user or None,
        "user_alias": context.user_alias or None,
        "task": context.task or None,
        "group_id": context.group_id or None,
        "episode_id": context.episode_id or None,
        "step": context.step if context.HasField("step") else None,
        "metadata": context.metadata or None,
        "prompt": None if is_sharing else example.prompt or content.prompt,
        "prompt_end": (example.prompt or None) if is_sharing else None,
        "prompt_token_ids": None if is_sharing else content.prompt_token_ids,
        "answer": example.answer or content.answer,
        "options": example.options or content.options,
        "media": picture_paths(record) or content.media,  # a picture that no row names here is removed
        "logprobs": output.logprobs[:],
        "reward": example.reward,
        "step_rewards": output.rewards[:] or None,
        "position_rewards": position_cells(example.position_rewards),
        "correction": example.correction,
        "corrected_by_teacher": example.corrected_by_teacher,
        "feedback": example.feedback or None,
        "teacher_logprobs": example.teacher.sampled[:] if example.teacher is not None else None,
        **{weight: getattr(example, weight) for weight in WEIGHTS.values()},
        "is_silent": example.is_silent,
        "is_reviewed": example.review is not None,
        "fate": example.fate or None,
        "trained_into": example.trained_into,
        "example": encode(example.to_message(), is_sharing=is_sharing),
        "tensors": sorted({file.path for file in finished_files(output)}) or None,  # as with `media`
        "tips": tips(record) or None,
    }
