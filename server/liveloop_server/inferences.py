"""Opening one inference, from the log or else the archive. Every function blocks."""

import math
from typing import Any, cast

from google.protobuf.json_format import MessageToDict

from liveloop_core.errors import BadVersion, InvalidRequest, NotFound
from liveloop_core.log.ids import InferenceId
from liveloop_core.log.ledger import ChoiceState
from liveloop_proto.v1.record_pb2 import Output, Record, TokenSampling
from liveloop_server.admin import Json
from liveloop_server.control.describing import describe_step
from liveloop_server.control.policy import ControlPolicy
from liveloop_server.explore.chats import describe_chat
from liveloop_server.explore.entries import Choice, Entries, Entry, reading_archive
from liveloop_server.language.policy import LanguagePolicy
from liveloop_server.logged_labels import labels, own_metadata
from liveloop_server.logged_media import describe_media
from liveloop_server.policy import Policy
from liveloop_server.service import Service

_UNKNOWN = "no such inference: it was never logged, or is past its retention"
_SHOWN_IF_SET = ("min_p", "min_tokens", "stop_token_ids", "allowed_token_ids", "bad_words")
_NOT_KEPT = Choice(ChoiceState("", None, {}, None)).to_json() | {"fate": None}


def look_up(service: Service, inference_id: str, policy: str | None = None) -> Json:
    owner, entry = find_entry(service, inference_id, policy)
    record = entry.record
    states = [_state(entry, index) for index in range(len(record.outputs))]
    first = states[next(iter(entry.choices), 0)]
    shown = {name: first[name] for name in ("reward", "fate", "trained_into")}
    shown |= {"metadata": own_metadata(record), "source": entry.source or None}
    shown |= {"archived": entry.is_archived, "output": output_of(owner)}
    if isinstance(owner, ControlPolicy):
        step = describe_step(record, owner.sampler)
        if step is None:
            raise NotFound(_UNKNOWN, param="id")
        return {"id": entry.id, "policy": owner.name} | step | shown | {"review": first["review"]}
    if isinstance(owner, LanguagePolicy):
        shown |= _text(owner, entry, states)
    else:
        shown |= describe_media(owner, record, states)
    return heading(record) | {"request_id": record.context.request_id or None} | shown


def content(
    service: Service, inference_id: str, index: int, policy: str | None = None, picture: int | None = None
) -> tuple[bytes, str]:
    """A picture or video that was made, or else one of a chat's pictures; and its media type."""
    owner, entry = find_entry(service, inference_id, policy)
    outputs = entry.record.outputs
    pictures = entry.record.language.pictures
    if picture is not None:
        if picture >= len(pictures):
            raise InvalidRequest(f"its request has {len(pictures)} pictures, from 0 on", param="picture")
        file = pictures[picture].file
        media_type = "image/png"
    else:
        if index >= len(outputs):
            raise InvalidRequest(f"this inference has no choice {index}: n was {len(outputs)}", param="index")
        file = outputs[index].diffusion.media
        media_type = outputs[index].diffusion.media_type
    if not media_type:
        raise NotFound("this inference delivered no picture or video", param="id")
    try:
        with reading_archive():
            return owner.registry.store.get(file), media_type
    except BadVersion:
        raise NotFound("its file has expired, or was not stored whole", param="id") from None


def find_entry(service: Service, inference_id: str, policy: str | None = None) -> tuple[Policy, Entry]:
    """`policy` is for a copy, whose id names the policy that it came from."""
    service.outbox.send([]).result()  # so that a caller sees its own requests
    parsed = InferenceId.parse(inference_id)
    if not parsed:
        raise NotFound(_UNKNOWN, param="id")
    owner = service.find(policy) if policy else service.policies.get(parsed.policy)
    if owner and parsed.is_several:
        message = f"each of its prompts is logged under its choices' own id, the first as {parsed.parts()[0]}"
        raise InvalidRequest(message, param="id")
    entry = Entries(owner).find(inference_id) if owner else None
    if not owner or not entry:
        raise NotFound(_UNKNOWN, param="id")
    return owner, entry


def output_of(policy: Policy) -> str:
    if isinstance(policy, LanguagePolicy | ControlPolicy):
        return "text" if isinstance(policy, LanguagePolicy) else "action"
    return "video" if cast(Any, policy).fps else "image"


def heading(record: Record) -> Json:
    return {
        "id": record.id,
        "policy": record.policy,
        "policy_version": record.version,
        "created_ms": record.created_ms,
        "arm": record.assignment.arm,
        **labels(record),
    }


def _state(entry: Entry, index: int) -> Json:
    state = entry.choices[index].to_json() if index in entry.choices else _NOT_KEPT
    media_type = entry.record.outputs[index].diffusion.media_type or None
    return {"index": index, "text": None, "media_type": media_type} | state


def _text(policy: LanguagePolicy, entry: Entry, states: list[Json]) -> Json:
    record = entry.record
    request = record.language

    def decode(tokens: Any, is_answer: bool = True) -> str:
        options = {"skip_special_tokens": is_answer, "clean_up_tokenization_spaces": False}
        return str(policy.tokenizer.decode(list(tokens), **options))

    choices = []
    for index, output in enumerate(record.outputs):
        text = decode(output.language.token_ids) if index in entry.choices else None
        choices.append(_choice(output, bool(request.options)) | states[index] | {"text": text})
    return {
        "prompt_text": decode(request.prompt_token_ids, is_answer=False),
        **describe_chat(policy, record),
        "pictures": len(request.pictures),
        "prompt_token_ids": list(request.prompt_token_ids),
        "sampling": _sampling(request.sampling),
        "options": [
            {"token_ids": list(own.token_ids), "text": decode(own.token_ids)} for own in request.options
        ],
        "choices": choices,
    }


def _sampling(settings: TokenSampling) -> Json:
    fields = MessageToDict(
        settings, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    shown = {name: value for name, value in fields.items() if value or name not in _SHOWN_IF_SET}
    return shown | {"seed": settings.seed if settings.HasField("seed") else None}


def _choice(output: Output, has_options: bool) -> Json:
    return {
        "token_ids": list(output.language.token_ids),
        "logprobs": list(output.logprobs),
        "delivered": output.delivered,
        "finish_reason": output.finish_reason,
        "versions": [{"start": span.start, "version": span.version} for span in output.spans],
        "value": output.values[0] if output.values and math.isfinite(output.values[0]) else None,
        "option": output.language.option if has_options and output.logprobs else None,
        "distribution": [
            {"option": option, "logprob": logprob}
            for logged in (output.alternatives if has_options else ())
            for option, logprob in zip(logged.ids, logged.logprobs, strict=True)
        ],
    }
