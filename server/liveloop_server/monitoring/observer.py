"""Keeping what the status needs beside the books: their trail, and the changes that charts mark. Blocks."""

import math
import time

from liveloop_core.config import LanguageConfig
from liveloop_core.gates.decline.samples import group_of
from liveloop_core.gates.decline.sampling import Allowance, Tail, is_watched
from liveloop_core.log.ledger import Books
from liveloop_core.log.records import readable_records
from liveloop_core.monitoring.changes import SYSTEM_PROMPT, Changes
from liveloop_core.monitoring.config_changes import announce_replica, report_servers
from liveloop_core.monitoring.prompt_changes import Prompt, PromptWatch
from liveloop_core.monitoring.prompt_parts import read_parts
from liveloop_core.monitoring.stored import read_field, write_field
from liveloop_core.monitoring.trail import REQUESTS, Mark, Trail, read_join
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.transaction import Change
from liveloop_server.policy import Policy

_CONFIG_SECONDS = 1.0  # between two looks at the fleet's configs
_PROMPTS_PER_SECOND = 50  # beyond them it reads a sample
_PROMPTS_AT_ONCE = 1000
_PROMPTS = "system_prompts"  # their field of the hash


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
    trail = Trail.read(policy.client, Keys(policy.name))
    books, mark, is_joined = _look(policy)
    trail.follow(mark, is_joined)
    return books, trail, mark.time_ms


def _look(policy: Policy) -> tuple[Books, Mark, bool]:
    requests, is_joined = read_join(policy.client, Keys(policy.name))
    books = policy.ledger.books()
    return books, Mark(policy.queries.now_ms(), {**books.counts, REQUESTS: requests}), is_joined


class _Term:
    """For as long as one lease is held."""

    def __init__(self, policy: Policy, lease: Lease) -> None:
        self.lease = lease
        self._policy = policy
        self._trail = Trail.read(policy.client, lease.keys)
        self._prompts = PromptWatch.decode(read_field(policy.client, lease.keys, _PROMPTS))
        self._records = Tail(policy.client, lease.keys.records, b"batch", policy.queries.now_ms() - 1000)
        self._allowance = Allowance(_PROMPTS_PER_SECOND, _PROMPTS_AT_ONCE)

    def step(self) -> bool:
        _, mark, is_joined = _look(self._policy)
        if self._trail.follow(mark, is_joined):
            change = Change()
            self._trail.write(change, self.lease.keys)
            self.lease.apply(change)
        if isinstance(self._policy.config, LanguageConfig):
            self._store_prompts(self._read_prompts(mark.time_ms))
        return self._records.is_behind

    def _read_prompts(self, now_ms: int) -> list[int]:
        """Returns the times of changes."""
        if self._allowance.is_spent:
            self._records.skip(now_ms)
            return []
        entries = self._records.read(now_ms)
        self._allowance.spend(len(entries))
        times = []
        for record in (record for _, data in entries for record in readable_records(data)):
            if is_watched(record) and record.turn.HasField("system"):
                user = group_of(record.context.user) if record.context.user else None
                prompt = Prompt(read_parts(record.turn.system), user, record.created_ms)
                times.append(self._prompts.observe(record.context.task, prompt))
        return [time_ms for time_ms in times if time_ms is not None]

    def _store_prompts(self, changed_ms: list[int]) -> None:
        keys = self.lease.keys
        while self._prompts.has_news:
            change = Change()
            write_field(change, keys, _PROMPTS, self._prompts.encode())
            if changed_ms:
                changes = Changes.read_for_update(self._policy.client, keys, change)
                for time_ms in changed_ms:
                    changes.add(SYSTEM_PROMPT, time_ms, [])
                changes.write(change, keys)
            self._prompts.has_news = not self.lease.apply(change)[0]
