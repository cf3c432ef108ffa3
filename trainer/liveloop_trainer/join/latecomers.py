"""What was served before its user or episode was deleted, and reaches the log after that, as from a spool."""

from collections.abc import Sequence

from liveloop_core.config import PolicyConfig
from liveloop_core.log.steps import holds_steps
from liveloop_core.privacy.erasing import (
    Erasure,
    drop_rewards,
    erase_files,
    erase_rewards,
    files_of,
    reward_targets,
)
from liveloop_core.privacy.fence import Guards, fenced
from liveloop_core.privacy.tombstones import Tombstones
from liveloop_core.redis.lease import Lease
from liveloop_core.redis.streams import Cursor, Entry, served_since
from liveloop_core.redis.transaction import Change
from liveloop_core.versions.store import Store
from liveloop_proto.v1.ledger_pb2 import Reward
from liveloop_proto.v1.record_pb2 import Record


class Latecomers:
    def __init__(self, lease: Lease, config: PolicyConfig, store: Store | None) -> None:
        self._lease, self._client, self._keys = lease, lease.client, lease.keys
        self._config, self._store = config, store

    def drop(
        self,
        entries: Sequence[Entry],
        records: Sequence[tuple[str, Record]],
        rewards: Sequence[tuple[str, Reward]],
        fence: Guards,
    ) -> bool:
        """Says whether there were any among these arrivals, which must then be read again."""
        client, keys, change = self._client, self._keys, Change()
        tombstones = Tombstones.of(client, keys, [*(r for _, r in records), *(r for _, r in rewards)])
        late = [(entry, record) for entry, record in records if tombstones.cover(record)]
        late_rewards = {entry: reward for entry, reward in rewards if tombstones.cover(reward)}
        if not late and not late_rewards:
            return False
        erasure, fields = Erasure(client, keys, self._config, change), dict(entries)
        for entry in dict(late):
            erasure.add(entry, fields[entry], tombstones, is_joined=False)
        for reward in late_rewards.values():
            erasure.add_episode(reward.episode_id)
        erasure.finish()
        drop_rewards(change, keys, list(late_rewards))
        whole = [record for _, record in late if not holds_steps(record)]
        if self._store:
            erase_files(client, keys, self._store, {path for r in whole for path in files_of(r)}, tombstones)
        if self._lease.apply(*fenced(fence, change))[0] and whole:
            since = Cursor(client, keys.rewards, served_since(min(record.created_ms for record in whole)))
            erase_rewards(client, keys, since, {key for r in whole for key in reward_targets(keys, r)})
        return True
