"""The liveloop client. It needs only httpx."""

from liveloop._client import AsyncClient, Client
from liveloop._types import Answer, Choice, Delta, LiveloopError, Logprob, Options, Receipt, RewardItem

__all__ = [
    "Answer",
    "AsyncClient",
    "Choice",
    "Client",
    "Delta",
    "LiveloopError",
    "Logprob",
    "Options",
    "Receipt",
    "RewardItem",
]
