"""Errors whose message is meant for the person who caused them, and is shown without a traceback."""


class LiveloopError(Exception):
    code = "error"

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code or self.code


class ConfigError(LiveloopError):
    code = "invalid_config"


class InvalidRequest(LiveloopError):
    code = "invalid_request"


class NotFound(LiveloopError):
    code = "not_found"


class Conflict(LiveloopError):
    code = "conflict"


class BadVersion(Conflict):
    """Stored weights that must not be served or trained from."""

    code = "bad_version"


class UnknownFormat(LiveloopError):
    code = "unknown_format"


class Overloaded(LiveloopError):
    code = "overloaded"


class Unavailable(LiveloopError):
    code = "unavailable"


class NotOwner(OSError):
    """A folder of the store is another deployment's, or may be. To its callers the store then fails."""
