"""Who may find a request's tokens in an engine's cache. A hit tells them what the request said."""

import hashlib
import json
import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class CacheScope:
    """The first `shared` tokens are a hit under the same `salt`, and the rest for the same `owner` too."""

    salt: str = ""
    owner: str = ""
    shared: int = 0


def scope_of(shared: int, salt: str, user_names: set[str], episode_id: str | None) -> CacheScope:
    if user_names:  # all of them, as one may name the application and the other its customer
        owner = _digest(salt, "user", *sorted(user_names))
    elif salt:  # as in vLLM, whoever knows a salt is trusted with what was asked under it
        owner = _digest(salt, "anyone")
    elif episode_id:
        owner = _digest(salt, "episode", episode_id)
    else:  # two requests that name nobody may be two people's
        owner = secrets.token_hex(16)
    return CacheScope(_digest(salt) if salt else "", owner, shared)


def _digest(*parts: str) -> str:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()
