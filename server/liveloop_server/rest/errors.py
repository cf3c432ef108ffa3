"""Every failure in OpenAI's envelope, or in Anthropic's for a client of its API."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from liveloop_core import errors
from liveloop_core.config import describe_problem
from liveloop_core.redaction import redact
from liveloop_core.redis.errors import RedisError
from liveloop_server.access import Forbidden, Unauthenticated
from liveloop_server.language.anthropic.errors import anthropic_envelope

_STATUSES = {
    errors.InvalidRequest: 400,
    Unauthenticated: 401,
    Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.UnknownFormat: 409,
    errors.Overloaded: 429,
    errors.Unavailable: 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_CODES = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    409: {"x-should-retry": "false"},  # OpenAI's clients retry a 409 unless told not to
    429: {"Retry-After": "1"},
    500: {"Connection": "close"},  # as uvicorn will, and a client must not be sending on it by then
    503: {"Retry-After": "1"},
}


def envelope(status: int, message: str, code: str, param: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def explain(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        # The place begins with "query" or "path", which is no part of the parameter's name.
        param = ".".join(str(part)[:80] for part in problem["loc"][1:])
        error = errors.InvalidRequest(describe_problem(problem), param=param or None)
    elif isinstance(error, RedisError):
        error = errors.Unavailable(f"Redis fails: {error}")
    elif isinstance(error, ClientDisconnect):
        error = errors.InvalidRequest("the body was cut short")
    if isinstance(error, HTTPException):
        return error.status_code, envelope(
            error.status_code, error.detail, _CODES.get(error.status_code, "error")
        )
    if isinstance(error, errors.LiveloopError):
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        # These quote the caller, who could test guesses at a secret if they were masked.
        message = str(error) if status in (400, 404) else redact(str(error))
        return status, envelope(status, message, error.code, error.param)
    return 500, envelope(500, f"the server failed with {type(error).__name__}: see its log", "internal_error")


def speaks_anthropic(request: Request) -> bool:
    """Both APIs have /v1/models, where only the header tells."""
    path: str = request.scope["path"]
    is_named = path.startswith("/v1/models") and "anthropic-version" in request.headers
    return is_named or path.startswith("/v1/messages")


def answer_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        status, body = explain(error)
        if speaks_anthropic(request):
            body = anthropic_envelope(status, body)
        return JSONResponse(body, status, getattr(error, "headers", None) or _HEADERS.get(status))

    expected = (errors.LiveloopError, RequestValidationError, HTTPException, RedisError, ClientDisconnect)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, respond)
