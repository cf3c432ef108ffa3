"""Keeping what the status needs beside the books: their trail, and the changes that charts mark. Blocks."""

import math
import time

from liveloop_core.config import LanguageConfig
from liveloop_core.log.ledger import Books
from liveloop_core.monitoring.config_changes import announce_replica, report_servers
from liveloop_core.monitoring.prompt_follower import PromptFollower
from liveloop_core.monitoring.trail import REQUESTS, Mark, Trail, read_join
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_server.policy import Policy

_CONFIG_SECONDS = 1.0  # between two looks at the fleet's configs


class Observer:
    """Every replica runs one for each policy, and the one that holds the lease does most."""

    def __init__(self, policy: Policy, replica_id: str) -> None:
        self._policy = policy
        self._replica_id = replica_id
        self._looked = -math.inf
        self._term: _Term | None = None

    def step(self, lease: Lease | None) -> bool:
        """Says whether there is more to read at once. After a fault it begins again from what is stored."""
        policy = self._policy
        term = self._term
        self._term = None
        if time.monotonic() - self._looked >= _CONFIG_SECONDS:
            announce_replica(policy.client, policy.name, self._replica_id, policy.config)
            if lease:
                live = {self._replica_id, *(replica.id for replica in policy.replicas.live())}
                report_servers(policy.client, policy.name, live, policy.registry.release().version)
                self._looked = time.monotonic()
        if lease is None:
            return False
        if not term or term.lease is not lease:
            term = _Term(policy, lease)
        has_more = term.step()
        self._term = term
        return has_more


def read_trail(policy: Policy) -> tuple[Books, Trail, int]:
    """The books, the trail brought up to them, and the time."""
    trail = Trail.read(policy.client, policy.name)
    books, mark, is_joined = _look(policy)
    trail.follow(mark, is_joined)
    return books, trail, mark.time_ms


def _look(policy: Policy) -> tuple[Books, Mark, bool]:
    requests, is_joined = read_join(policy.client, policy.name)
    books = policy.ledger.books()
    return books, Mark(policy.queries.now_ms(), {**books.counts, REQUESTS: requests}), is_joined


class _Term:
    """For as long as one lease is held."""

    def __init__(self, policy: Policy, lease: Lease) -> None:
        self.lease = lease
        self._policy = policy
        self._trail = Trail.read(policy.client, policy.name)
        self._prompts: PromptFollower | None = None
        if isinstance(policy.config, LanguageConfig):
            self._prompts = PromptFollower(lease, policy.queries.now_ms() - 1000)

    def step(self) -> bool:
        _, mark, is_joined = _look(self._policy)
        if self._trail.follow(mark, is_joined):
            change = Change()
            self._trail.write(change, self.lease.keys)
            self.lease.apply(change)
        return bool(self._prompts and self._prompts.step(mark.time_ms))
