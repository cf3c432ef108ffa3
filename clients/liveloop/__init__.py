"""The liveloop client. It needs only httpx."""

from liveloop._async_client import AsyncClient
from liveloop._client import Client
from liveloop._types import (
    Acted,
    Action,
    Answer,
    Choice,
    CompareOptions,
    Conditions,
    Delta,
    Filters,
    Images,
    LiveloopError,
    Logprob,
    MediaOptions,
    Named,
    Options,
    Receipt,
    RewardItem,
    Step,
    Video,
)

__all__ = [
    "Acted",
    "Action",
    "Answer",
    "AsyncClient",
    "Choice",
    "Client",
    "CompareOptions",
    "Conditions",
    "Delta",
    "Filters",
    "Images",
    "LiveloopError",
    "Logprob",
    "MediaOptions",
    "Named",
    "Options",
    "Receipt",
    "RewardItem",
    "Step",
    "Video",
]
