"""The liveloop client. It needs only httpx."""

from liveloop._client import AsyncClient, Client
from liveloop._types import (
    Acted,
    Action,
    Answer,
    Choice,
    Delta,
    LiveloopError,
    Logprob,
    Options,
    Receipt,
    RewardItem,
    Step,
)

__all__ = [
    "Acted",
    "Action",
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
    "Step",
]
