"""A policy's data. This module imports no torch, so a process without models can use it."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from liveloop_core.config import PolicyConfig
from liveloop_core.log.ledger import Ledger
from liveloop_core.log.queries import LogQueries
from liveloop_core.redis.connection import Redis
from liveloop_core.versions.registry import Registry
from liveloop_core.versions.store import Store


class StoredPolicy:
    """What a policy has in Redis and the store, whether or not it is served."""

    def __init__(self, name: str, config: PolicyConfig, client: Redis, store: Store, folder: Path) -> None:
        self.name = name
        self.config = config
        self.folder = folder
        self.client = client
        self.registry = Registry(client, store, name)
        self.ledger = Ledger(client, name)
        self.queries = LogQueries(client, name)
        self.stages: Mapping[str, StoredPolicy] = {}  # of a workflow, in order

    @cached_property
    def tokenizer(self) -> Any:
        """That of its base model. None if that is gone, or has been replaced."""
        from liveloop_policies.language.checkpoint import tokenizer_of  # it takes seconds to import

        return tokenizer_of(self.registry.manifest(0).base, getattr(self.config, "revision", None))
