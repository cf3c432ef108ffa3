"""Reading JSON bodies, and describing them in the OpenAPI document."""

import codecs
from functools import cache
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from pydantic import TypeAdapter
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from liveloop_core.errors import InvalidRequest
from liveloop_server.label_headers import LabelHeaders
from liveloop_server.metadata import LabelledRequest

MAX_BODY_BYTES = 8 << 20

Labelled = TypeVar("Labelled", bound=LabelledRequest)

_definitions: dict[str, Any] = {}


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"the body is larger than {limit} bytes")
    return body


async def read_json(request: Request, *, empty: Any = None, limit: int = MAX_BODY_BYTES) -> Any:
    """Whatever the content type says, since `curl -d` calls JSON a form."""
    body = await read_body(request, limit)
    if not body and empty is not None:
        return empty
    try:
        return from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}", code="invalid_json") from None


async def read_labelled(request: Request, kind: type[Labelled]) -> Labelled:
    """A generation's body, with the labels in its headers."""
    return kind.check_labelled(await read_json(request), LabelHeaders.read(request.headers.raw))


def takes(kind: Any, *, required: bool = True, as_form: bool = False) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    media_types = ["application/json", "multipart/form-data"] if as_form else ["application/json"]
    content = {media_type: {"schema": _schema_of(kind)} for media_type in media_types}
    return {"requestBody": {"required": required, "content": content}}


@cache
def _schema_of(kind: Any) -> dict[str, Any]:
    """Once for all of a process's applications, as it is half the work of making one."""
    schema = TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")
    _definitions.update(schema.pop("$defs", {}))
    return schema


def document_bodies(app: FastAPI) -> None:
    """Once the document is asked for, as making it would slow every start."""
    make = app.openapi

    def with_bodies() -> dict[str, Any]:
        (document := make()).setdefault("components", {}).setdefault("schemas", {}).update(_definitions)
        return document

    app.openapi = with_bodies  # type: ignore[method-assign]
