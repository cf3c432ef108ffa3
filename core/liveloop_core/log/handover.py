"""The logs of a workflow's stages, as the workflow writes and reads them."""

from collections.abc import Sequence

from liveloop_core.config import PolicyConfig
from liveloop_core.log.ledger import HANDED, lifetime_ms, withdraw_fate
from liveloop_core.log.ready import enqueue
from liveloop_core.privacy.fence import Guards, fenced, wait_at_fence
from liveloop_core.redis.connection import Redis
from liveloop_core.redis.keys import Keys
from liveloop_core.redis.transaction import Change, apply, read_each, read_hashes
from liveloop_proto.v1.ledger_pb2 import ReadyChoice, ReadyGroup


class StageLogs:
    def __init__(self, client: Redis, config: PolicyConfig) -> None:
        self._client = client
        self._config = config
        self._trained = {name: Keys(name) for name in config.trained_stages}

    def wait_at_fences(self) -> dict[str, Guards]:
        """By stage that is trained."""
        return {name: wait_at_fence(self._client, keys) for name, keys in self._trained.items()}

    def hand_over(self, stage: str, group: ReadyGroup, fence: Guards) -> bool:
        """Queue it, unless that was done before. False if a deletion has come since `fence`."""
        keys = self._trained[stage]
        hashes = [keys.inference(choice.inference_id) for choice in group.choices]
        number = group.revision + 1
        change = Change()
        for choice, key, fields in zip(
            group.choices, hashes, read_hashes(self._client, keys, hashes), strict=True
        ):
            mark = f"{HANDED}:{choice.index}"
            handed = fields.get(mark.encode())
            if b"closed" in fields or int(handed or 0) >= number:  # a deletion closes it
                return all(apply(self._client, keys, fenced(fence, Change())))
            change.expect(key, mark, handed)
            change.add("HSET", key, mark, number)
            fate = fields.get(b"fate:%d" % choice.index)
            if fate:  # that of an earlier word
                withdraw_fate(change, keys, choice.inference_id, choice.index, fate.decode())
                change.add("PERSIST", key)
            else:
                change.add("HINCRBY", keys.counts, "logged", 1)
        enqueue(change, keys, [group])
        # The empty change has only the fence's guards, which tells a deletion from a repeat.
        is_fence_intact, _ = apply(self._client, keys, fenced(fence, Change(), change))
        return is_fence_intact

    def undeleted(self, stage: str, choices: Sequence[ReadyChoice]) -> list[ReadyChoice]:
        """A deletion closes a stage's hashes before it takes the workflow's records."""
        keys = self._trained[stage]
        hashes = [keys.inference(choice.inference_id) for choice in choices]
        closed = read_each(self._client, keys, "HEXISTS", hashes, "closed")
        return [choice for choice, is_closed in zip(choices, closed, strict=True) if not is_closed]

    def longest_queue(self) -> int:
        """In groups."""
        return max((self._client.xlen(keys.ready) for keys in self._trained.values()), default=0)

    def fates_of(self, choice: ReadyChoice) -> list[str | None]:
        """In each stage that it was handed to. None where it still waits."""
        pipeline = self._client.pipeline(transaction=False)
        for keys in self._trained.values():
            key = keys.inference(choice.inference_id)
            pipeline.hmget(key, f"{HANDED}:{choice.index}", f"fate:{choice.index}")
        return [fate.decode() if fate else None for is_handed, fate in pipeline.execute() if is_handed]

    def release(self, group: ReadyGroup) -> None:
        """The workflow has read the group's fates, so the stages may forget them in due course."""
        pipeline = self._client.pipeline(transaction=False)
        for name in self._config.stage_names:
            for choice in group.choices:
                pipeline.pexpire(Keys(name).inference(choice.inference_id), lifetime_ms(self._config))
        pipeline.execute()
