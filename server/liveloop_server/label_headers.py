"""Headers that say what a request's `user`, `metadata` and `request_id` do. Any client can set a header."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from liveloop_core.errors import InvalidRequest

EPISODE = "X-Liveloop-Episode"
USER = "X-Liveloop-User"
TASK = "X-Liveloop-Task"
CAPTURE = "X-Liveloop-Capture"
REQUEST_ID = "X-Request-Id"
MAX_CHARACTERS = 256

_NAMES = {name.lower().encode(): name for name in (EPISODE, USER, TASK, CAPTURE, REQUEST_ID)}


@dataclass(frozen=True)
class LabelHeaders:
    """Each is empty where its header is absent."""

    episode_id: str = ""
    user: str = ""
    task: str = ""
    request_id: str = ""
    capture: bool = True  # off if either the header or the body says so

    @classmethod
    def read(cls, headers: Iterable[tuple[bytes, bytes]]) -> Self:
        """From lower-case names, and values as they were sent."""
        given: dict[str, set[bytes]] = {name: set() for name in _NAMES.values()}
        for name, value in headers:
            if name in _NAMES and value:
                given[_NAMES[name]].add(value)
        try:
            request_id = _only(REQUEST_ID, given)
        except InvalidRequest:
            request_id = ""  # proxies set this one unasked, so it must never fail a request
        capture = _only(CAPTURE, given).lower() or "true"
        if capture not in ("true", "false"):
            raise InvalidRequest(f"the header {CAPTURE} must be true or false", param=CAPTURE)
        return cls(
            _only(EPISODE, given), _only(USER, given), _only(TASK, given), request_id, capture == "true"
        )

    def require_agreement(self, episode_id: str | None, user: str, task: str | None) -> None:
        """With the body's. A gateway may set either, so if one won, its caller could pose as another user."""
        for header, own, param, other in (
            (EPISODE, self.episode_id, "metadata.episode_id", episode_id),
            (USER, self.user, "user", user),
            (TASK, self.task, "metadata.task", task),
        ):
            if own and other and own != other:
                message = f"the header {header} and the body's {param} differ: send only one, or the same"
                raise InvalidRequest(message, param=param)


def _only(header: str, given: dict[str, set[bytes]]) -> str:
    if len(given[header]) > 1:
        raise InvalidRequest(f"the header {header} is given twice, with different values", param=header)
    try:
        value = next(iter(given[header]), b"").decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"the header {header} must be in UTF-8", param=header) from None
    if len(value) > MAX_CHARACTERS:
        raise InvalidRequest(f"the header {header} may hold {MAX_CHARACTERS} characters", param=header)
    return value
