"""Calls and their results, with no I/O, so that neither the clients nor the transports can drift apart."""

import base64
import time
from collections.abc import Iterator, Sequence
from typing import Any, cast

from liveloop._transport import Call, encode
from liveloop._types import (
    Acted,
    Action,
    Answer,
    Choice,
    CompareOptions,
    Delta,
    Images,
    Json,
    LiveloopError,
    Logprob,
    MediaOptions,
    Messages,
    Named,
    Options,
    Receipt,
    RewardItem,
    Video,
)

REWARDS_PER_CALL = 1024
_BYTES_PER_CALL = 7 << 20  # a server takes 8 MiB


def call(method: str, **fields: Any) -> Call:
    return Call(method, fields)


def chat_call(model: str, messages: Messages, options: Options) -> Call:
    return Call("Chat", {"model": model, "messages": messages, **options})


def complete_call(model: str, prompt: str | Sequence[int], options: Options) -> Call:
    fields: Json = {"model": model, "prompt": prompt, **options}
    # This route has one number where chat has a switch and a number.
    wanted, alternatives = fields.pop("logprobs", None), fields.pop("top_logprobs", None)
    if isinstance(wanted, bool | None):
        wanted = alternatives or (0 if wanted else None)
    return Call("Complete", fields | {"logprobs": wanted})


def media_call(method: str, model: str, prompt: str, options: MediaOptions) -> Call:
    fields: Json = {"model": model, "prompt": prompt, **options}
    return Call(method, _with_encoded_reference(fields))


def edit_call(
    model: str, image: bytes | Sequence[bytes], prompt: str, mask: bytes | None, options: MediaOptions
) -> Call:
    files = image if isinstance(image, list | tuple) else [image]
    fields = media_call("EditImages", model, prompt, options).fields
    fields["images"] = [_encoded(file, "image") for file in files]
    if mask is not None:
        fields["mask"] = _encoded(mask, "mask")
    return Call("EditImages", fields)


def compare_call(policy: str, prompt: str | None, options: CompareOptions) -> Call:
    return Call("Compare", _with_encoded_reference({"policy": policy, "prompt": prompt, **options}))


def _with_encoded_reference(fields: Json) -> Json:
    file = fields.get("input_reference")
    if file is None:
        return fields
    return fields | {"input_reference": _encoded(file, "input_reference")}


def _encoded(file: object, param: str) -> str:
    if not isinstance(file, bytes | bytearray):
        raise LiveloopError(f"{param} must be a file's bytes", status=400, param=param)
    return base64.b64encode(file).decode()


def video_pauses() -> Iterator[float]:
    """Between two looks at a job: a tenth of the wait so far, within bounds."""
    began = time.monotonic()
    while True:
        yield min(2.0, max(0.02, (time.monotonic() - began) / 10))


def reward_calls(items: Sequence[RewardItem]) -> list[Call]:
    parts: list[list[RewardItem]] = []
    room = 0
    for item in items:
        size = len(encode(item))
        if size > room or len(parts[-1]) == REWARDS_PER_CALL:
            parts.append([])
            room = _BYTES_PER_CALL
        parts[-1].append(item)
        room -= size
    return [call("SendRewards", rewards=part) for part in parts]


def target_of(id: str | Named) -> Json:
    return {"policy": id.policy, "request_id": id.request_id} if isinstance(id, Named) else {"id": id}


def reward_item(**fields: Any) -> RewardItem:
    return cast(RewardItem, {name: value for name, value in fields.items() if value is not None})


def read_answer(body: Json) -> Answer:
    return Answer(
        id=body["id"],
        policy_version=body["policy_version"],
        choices=[
            Choice(**_content(choice), finish_reason=choice["finish_reason"]) for choice in body["choices"]
        ],
        prompt_tokens=body["usage"]["prompt_tokens"],
        completion_tokens=body["usage"]["completion_tokens"],
    )


def read_deltas(chunk: Json) -> Iterator[Delta]:
    for choice in chunk["choices"]:
        content = _content(choice)
        if any(content.values()) or choice["finish_reason"]:
            yield Delta(
                id=chunk["id"],
                policy_version=chunk["policy_version"],
                index=choice["index"],
                finish_reason=choice["finish_reason"],
                **content,
            )


def read_images(body: Json) -> Images:
    files = body.get("images") or [base64.b64decode(image["b64_json"]) for image in body["data"]]
    return Images(**_versioned(body), images=files)


def read_comparison(body: Json) -> Json:
    """With each picture or video as a file's bytes."""
    answers = [
        answer | {"media": answer["media"] and base64.b64decode(answer["media"])}
        for answer in body["answers"]
    ]
    return body | {"answers": answers}


def read_video(body: Json) -> Video:
    error = (body["error"] or {}).get("message")
    return Video(**_versioned(body), status=body["status"], progress=body["progress"], error=error)


def _versioned(body: Json) -> Json:
    stages = body.get("stage_versions") or {}
    return {"id": body["id"], "policy_version": body["policy_version"], "stage_versions": stages}


def read_acted(body: Json) -> Acted:
    backlog = body.get("backlog")
    return Acted(
        steps=list(map(_action, body["steps"])),
        backlog=backlog["steps"] / backlog["batch_size"] if backlog else None,
    )


def _action(step: Json) -> Action:
    if error := step.get("error"):
        return Action(
            error=LiveloopError(error["message"], status=400, code=error["code"], param=error["param"])
        )
    return Action(
        id=step["id"],
        action=step["action"],
        logprob=step["logprob"],
        policy_version=step["policy_version"],
        state=step.get("state"),
        attention=step.get("attention"),
    )


def read_receipts(body: list[Json]) -> list[Receipt]:
    return [
        Receipt(status=item["status"], reason=item.get("reason"), detail=item.get("detail")) for item in body
    ]


def _content(choice: Json) -> Json:
    message = choice.get("message") or choice.get("delta") or {}
    return {
        "text": choice.get("text") or message.get("content") or "",
        "reasoning": message.get("reasoning") or "",
        "tool_calls": message.get("tool_calls") or [],
        "logprobs": _logprobs(choice.get("logprobs") or {}),
    }


def _logprobs(found: Json) -> list[Logprob]:
    if "tokens" in found:
        rows = zip(found["tokens"], found["token_logprobs"], found["top_logprobs"], strict=True)
        return [Logprob(token=token, logprob=logprob, top=top) for token, logprob, top in rows]
    return [
        Logprob(
            token=entry["token"],
            logprob=entry["logprob"],
            top={other["token"]: other["logprob"] for other in entry["top_logprobs"]},
        )
        for entry in found.get("content") or []
    ]
