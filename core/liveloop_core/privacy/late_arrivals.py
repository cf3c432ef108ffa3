"""What was served before its user or episode was deleted, and reaches the log after that, as from a spool."""

from liveloop_core.config import PolicyConfig
from liveloop_core.log.consumer import Page
from liveloop_core.log.files import files_of
from liveloop_core.log.steps import holds_steps
from liveloop_core.privacy.erasing import (
    Erasure,
    drop_rewards,
    erase_files,
    erase_rewards,
    reward_targets,
)
from liveloop_core.privacy.fence import Guards, fenced
from liveloop_core.privacy.scrubbing import rewrite_files, scrub_streams
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Cursor, served_since
from liveloop_core.redis.transaction import Change, apply
from liveloop_core.versions.store import Store

_UNSCRUBBED = "unscrubbed"  # in the counts: erasures of these whose bytes Redis still holds


def erase_late_arrivals(
    lease: Lease, config: PolicyConfig, store: Store | None, page: Page, fence: Guards
) -> bool:
    """Says whether the page had any, in which case it must be read again."""
    client = lease.client
    keys = lease.keys
    tombstones = Tombstones.of(client, keys, [*(r for _, r in page.records), *(r for _, r in page.rewards)])
    records = [(entry, record) for entry, record in page.records if tombstones.cover(record)]
    rewards = {entry: reward for entry, reward in page.rewards if tombstones.cover(reward)}
    if not records and not rewards:
        return False

    change = Change()
    erasure = Erasure(client, keys, config, change)
    fields = dict(page.record_entries)
    for entry in dict(records):
        erasure.add(entry, fields[entry], tombstones, is_joined=False)
    for reward in rewards.values():
        erasure.add_episode(reward.episode_id)
    erasure.finish()
    drop_rewards(change, keys, list(rewards))
    change.add("HINCRBY", keys.counts, _UNSCRUBBED, 1)

    answers = [record for _, record in records if not holds_steps(record)]
    if store:  # first, since only the records say where their files are
        paths = {path for record in answers for path in files_of(record)}
        erase_files(client, keys, config, store, paths, tombstones)
    (is_applied,) = lease.apply(*fenced(fence, change))
    if is_applied and answers:
        start = served_since(min(record.created_ms for record in answers))
        targets = {key for record in answers for key in reward_targets(keys, record)}
        erase_rewards(client, keys, Cursor(client, keys.rewards, start), targets)
        # Again, as a scrubbing may have begun before those rewards went.
        lease.apply(Change(commands=[("HINCRBY", keys.counts, _UNSCRUBBED, 1)]))
    return True


def scrub_late_arrivals(client: Redis, instance: str) -> None:
    """If any were erased since the last time. It takes as long as a deletion."""
    keys = Keys(instance)
    erasures = client.hget(keys.counts, _UNSCRUBBED)
    if erasures is None:
        return
    scrub_streams(client, instance)
    rewrite_files(client, instance)
    change = Change(commands=[("HDEL", keys.counts, _UNSCRUBBED)])
    change.expect(keys.counts, _UNSCRUBBED, erasures)
    apply(client, keys, [change])
