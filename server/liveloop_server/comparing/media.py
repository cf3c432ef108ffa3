"""Two versions of a diffusion policy or a workflow, on one prompt and the same noise."""

import asyncio
import base64
import json
from typing import Any

from liveloop_core.config import WorkflowConfig
from liveloop_core.errors import InvalidRequest
from liveloop_core.log.ids import InferenceId
from liveloop_policies.diffusion.media import MP4, PNG
from liveloop_proto.v1.record_pb2 import Record
from liveloop_server.comparing.pairs import Pair, Side, as_one
from liveloop_server.comparing.requests import Compare
from liveloop_server.media.making import Making
from liveloop_server.media.policy import REFERENCES, MediaPolicy
from liveloop_server.media.requests import ImageRequest, MediaRequest, VideoRequest

_LOGGED_NAMES = {"steps": "num_inference_steps", "frames": "num_frames"}


async def media_pair(
    policy: MediaPolicy, asked: Compare, source: Record | None, versions: tuple[int, int]
) -> Pair:
    for name in ("system", "temperature", "max_tokens"):
        if getattr(asked, name) is not None:
            raise InvalidRequest(f"{name} is for text, which {policy.name} does not write", param=name)
    if source and asked.input_reference is None and had_references(source):
        message = "that request came with a picture, which is not kept, so it needs input_reference"
        raise InvalidRequest(message, param="input_reference")
    fields = fields_of(policy, source) if source else {"prompt": asked.prompt}
    request = request_for(policy, fields | {"seed": asked.seed, "input_reference": asked.input_reference})
    differing = _stages_that_differ(policy, versions)
    unpickable = None
    if any(own.config.train.strict_on_policy for own in (policy, *policy.stages.values())):
        unpickable = "train.strict_on_policy lets no other version's picture be trained on"
    elif not differing:
        unpickable = "the two versions differ in no stage that is trained"
    is_logged = unpickable is None

    own_id = InferenceId(policy.name, captured=is_logged)
    async with policy.making_each(request, versions, own_id, differing if is_logged else ()) as works:
        sides = [await _side(policy, work) for work in works]
    if not is_logged:
        return Pair(sides, None, unpickable)
    record = as_one(*(_record(policy, work) for work in works))
    if any(output.deterministic for output in record.outputs):
        has_steps = any(stage.explores and stage.sampler.rule for stage in works[0].order.stages)
        lack = "explore.window leaves no step to chance" if has_steps else "the pipeline keeps no latent"
        unpickable = f"{lack}, so a pick would give no gradient"
    elif sides[0].media == sides[1].media:
        unpickable = "the two answers are the same"
    return Pair(sides, record, unpickable)  # even then, since a deletion finds its files by its record


def request_for(policy: MediaPolicy, fields: dict[str, Any]) -> MediaRequest:
    return (VideoRequest if policy.fps else ImageRequest).check(fields | {"model": policy.name})


def had_references(source: Record) -> bool:
    """Whether it came with pictures that its pipeline could have done without."""
    return REFERENCES in json.loads((source.workflow.stages or [source])[0].diffusion.settings or "{}")


def fields_of(policy: MediaPolicy, source: Record) -> dict[str, Any]:
    """Those of the request that a record is of, but for its image, which is not kept."""
    inputs = [own.diffusion for own in source.workflow.stages or [source]]
    settings = [json.loads(own.settings or "{}") for own in inputs]
    last = settings[-1]
    fields = {"prompt": inputs[-1].prompt, "seed": settings[0].get("seed")}
    if "width" in last:
        fields["size"] = f"{last['width']}x{last['height']}"
    if any(sampler.abilities.takes("negative_prompt") for sampler in policy.samplers.values()):
        fields["negative_prompt"] = next(filter(None, (own.get("negative_prompt") for own in settings)), None)
    for name in ("steps", "guidance_scale", "frames"):
        pairs = zip(settings, _logged_names(policy, name), strict=False)
        values = {own[logged] for own, logged in pairs if logged in own}
        if len(values) == 1:  # else each stage had its own default, and gets it again
            fields[name] = values.pop()
    return fields


def _logged_names(policy: MediaPolicy, field: str) -> list[str]:
    """What each stage's record calls that field of a request. Qwen-Image has its own name for guidance."""
    return [_LOGGED_NAMES.get(field, sampler.abilities.guidance_name) for sampler in policy.samplers.values()]


def _stages_that_differ(policy: MediaPolicy, versions: tuple[int, int]) -> list[str]:
    """Only these learn: a stage that is the same in both earns no credit."""
    frozen = policy.config.frozen if isinstance(policy.config, WorkflowConfig) else []
    first, second = map(policy.weights_of, versions)
    return [name for name in first if first[name].version != second[name].version and name not in frozen]


async def _side(policy: MediaPolicy, work: Making) -> Side:
    files = await policy.run(work)
    file = files[0] if files else await asyncio.to_thread(policy.registry.store.get, work.blobs[0])
    return Side(
        work.order.version,
        finish_reason="stop",
        media=base64.b64encode(file).decode(),
        media_type=MP4 if policy.fps else PNG,
        stage_versions=policy.stage_versions(work.order).get("stage_versions"),
    )


def _record(policy: MediaPolicy, work: Making) -> Record:
    work.is_delivered = True
    record = work.record(is_workflow=bool(policy.stages))
    record.version = work.order.version
    return record
