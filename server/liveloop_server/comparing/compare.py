"""One prompt, put to two versions. The answers are logged as two choices, so that a pick is a reward."""

import asyncio
import json
import secrets
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, cast

from liveloop_core.errors import NotFound
from liveloop_core.log.comparisons import COMPARED
from liveloop_core.log.ids import InferenceId
from liveloop_proto.v1.record_pb2 import Assignment, Context, Record
from liveloop_server.admin import Json
from liveloop_server.comparing.holding import holding, versions_of
from liveloop_server.comparing.pairs import Pair
from liveloop_server.comparing.requests import Compare
from liveloop_server.explore.entries import Entries
from liveloop_server.language.policy import LanguagePolicy
from liveloop_server.policy import Policy
from liveloop_server.service import Service

if TYPE_CHECKING:
    from liveloop_server.media.policy import MediaPolicy


async def compare(service: Service, policy: Policy, asked: Compare) -> Json:
    versions = versions_of(policy, asked)
    # Before its source is read, so that a deletion which is sent meanwhile covers it.
    own_id = InferenceId(policy.name, choices=2, is_comparison=True)
    source = None
    if asked.inference_id is not None:
        source = await asyncio.to_thread(_source, service, policy, asked.inference_id)
    if asked.seed is None:
        asked = asked.model_copy(update={"seed": _seed_for(source)})

    async with holding(policy, versions):
        pair = await _pair(policy, asked, source, versions)
    if pair.record:
        _label(pair.record, own_id, source.context if source else Context())
        await asyncio.wrap_future(service.outbox.send([(policy.name, pair.record)]))
    first, second = (replace(side, version=0, stage_versions=None) for side in pair.sides)
    return {
        "id": None if pair.unpickable else str(own_id),
        "policy": policy.name,
        "seed": asked.seed,
        "same": first == second,
        "unpickable": pair.unpickable,
        "answers": list(map(asdict, pair.sides)),
    }


async def _pair(policy: Policy, asked: Compare, source: Record | None, versions: tuple[int, int]) -> Pair:
    # Either is slow to import, and a server may need only the other.
    if isinstance(policy, LanguagePolicy):
        from liveloop_server.comparing.text import text_pair

        return await text_pair(policy, asked, source, versions)
    from liveloop_server.comparing.media import media_pair

    return await media_pair(cast("MediaPolicy", policy), asked, source, versions)


def _source(service: Service, policy: Policy, inference_id: str) -> Record:
    """Blocks."""
    service.outbox.send([]).result()  # so that a caller finds its own requests
    entry = Entries(policy).find(inference_id)
    if entry is None:
        message = f"{policy.name} has no such inference: it was never logged, was deleted, or has expired"
        raise NotFound(message, param="inference_id")
    return entry.record


def _seed_for(source: Record | None) -> int:
    """A logged picture's own, so that it is that picture which is made again."""
    settings = (source.workflow.stages or [source])[0].diffusion.settings if source else ""
    seed: int = json.loads(settings or "{}").get("seed", -1)
    return seed if 0 <= seed < 2**32 else secrets.randbits(32)


def _label(record: Record, own_id: InferenceId, source: Context) -> None:
    """The prompt stays its user's and its episode's, so that a deletion of either takes the comparison."""
    record.instance = own_id.policy
    for own in (record, *record.workflow.stages):
        own.id = str(own_id)
        own.created_ms = own_id.created_ms
        own.policy = own_id.policy
        own.assignment.CopyFrom(Assignment(arm=COMPARED, arm_probability=1, explore_probability=1))
        for name in ("user", "user_alias", "episode_id", "task"):
            setattr(own.context, name, getattr(source, name))
