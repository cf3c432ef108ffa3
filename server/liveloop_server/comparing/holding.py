"""Holding two versions for a while, without taking the places of those that callers name as policy@N."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakKeyDictionary

from liveloop_core.config import ControlConfig
from liveloop_core.errors import Conflict, InvalidRequest, Overloaded, Unavailable
from liveloop_server.comparing.requests import Changes
from liveloop_server.policy import Policy

MAX_AT_ONCE = 2  # for each policy, as every one holds two versions in memory

_under_way = WeakKeyDictionary[Policy, int]()  # used only on the event loop


def versions_of(policy: Policy, asked: Changes) -> tuple[int, int]:
    """Raises unless this policy can hold the two."""
    if isinstance(policy.config, ControlConfig):
        message = f"{policy.name} is a control policy, which takes no prompt: a canary compares its versions"
        raise InvalidRequest(message, param="policy", code="wrong_kind")
    if policy.sampler.holds_one_version:
        message = f"{policy.name} trains its full weights (lora_rank = 0), so it holds one version at a time"
        raise Conflict(message, param="policy", code="cannot_compare")
    second = policy.versions.live if asked.b is None else asked.b
    if second is None:
        raise Unavailable(f"{policy.name} has no version loaded yet; retry soon")
    if asked.a == second:
        raise InvalidRequest(f"a and b are both version {second}: name two that differ", param="b")
    return asked.a, second


@asynccontextmanager
async def holding(policy: Policy, versions: tuple[int, int]) -> AsyncIterator[None]:
    """Raises NotFound for one that was never made, or is no longer stored."""
    if _under_way.get(policy, 0) >= MAX_AT_ONCE:
        raise Overloaded(f"{policy.name} is making {MAX_AT_ONCE} comparisons already; retry soon")
    holds = ExitStack()

    def load() -> None:
        for version in versions:
            policy.versions.manifest(version)  # one that a retraining has withdrawn may still be held
        for version in versions:
            holds.enter_context(policy.versions.kept(version))

    def release(_: object = None) -> None:
        holds.close()
        _under_way[policy] -= 1

    _under_way[policy] = _under_way.get(policy, 0) + 1
    loading = asyncio.ensure_future(asyncio.to_thread(load))
    try:
        await asyncio.shield(loading)
        yield
    finally:
        if loading.done():
            release()
        else:  # the caller has left, but a thread cannot be stopped
            loading.add_done_callback(release)
