"""Reading a request for pictures or videos. It may be a multipart form, in which a file needs no base64."""

import re
from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.types import Message

from liveloop_core.errors import InvalidRequest
from liveloop_server.media.requests import MAX_IMAGES
from liveloop_server.rest.bodies import read_body, read_json

Json = dict[str, Any]

_NOT_TEXT = ("n", "steps", "guidance_scale", "seed", "frames", "partial_images", "stream", "metadata")
_MAX_FIELDS = 128
_MAX_FILES = MAX_IMAGES + 2  # a mask, and one more so that the request's own check names the limit
_IN_LIST = re.compile(r"(images?)(?:\[\d*\])?(?:\[(.+)\])?")  # such as `image[]` or `images[][image_url]`
_IN_TABLE = re.compile(r"(metadata|input_reference|mask)\[(.*)\]")


async def read_fields(request: Request, limit: int) -> Any:
    """JSON, or a form, of up to so many bytes."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await read_json(request, limit=limit)
    body = await read_body(request, limit)

    async def receive() -> Message:
        return {"type": "http.request", "body": bytes(body)}

    fields: Json = {}
    limits = {"max_files": _MAX_FILES, "max_fields": _MAX_FIELDS, "max_part_size": limit}
    try:
        async with Request(request.scope, receive).form(**limits) as form:
            for name, value in form.multi_items():
                _enter(fields, name, await value.read() if isinstance(value, UploadFile) else value)
    except (ValueError, LookupError) as error:
        raise InvalidRequest(f"the body is not a valid form: {error}") from None
    return fields


def _enter(fields: Json, name: str, value: str | bytes) -> None:
    in_list = _IN_LIST.fullmatch(name)
    in_table = _IN_TABLE.fullmatch(name)
    if in_list:
        outer, key = in_list.groups()
        fields.setdefault(outer, []).append({key: value} if key else value)
    elif in_table:
        outer, key = in_table.groups()
        table = fields.setdefault(outer, {})
        if isinstance(value, bytes) or not isinstance(table, dict):
            raise InvalidRequest(f"{name:.80} must be text, with no {outer} beside it", param=outer)
        table[key] = value
    elif name in _NOT_TEXT:
        try:
            fields[name] = from_json(value)
        except ValueError:
            raise InvalidRequest(f"{name} cannot be {value!r:.80}", param=name) from None
    elif name in fields and name in ("input_reference", "mask"):
        raise InvalidRequest(f"the form has more than one {name}", param=name)
    else:
        fields[name] = value
